"""Carrying weights over to another set of sensors."""

import logging

import torch
from torch import Tensor, nn

from accel_trainer.tasks.traffic.network import changed_sensors
from accel_trainer.tasks.traffic.series import listed

log = logging.getLogger(__name__)


def for_other_sensors(
    weights: dict[str, Tensor], before: list[str], now: list[str], model: nn.Module, with_one_more: nn.Module
) -> dict[str, Tensor]:
    """A shared sensor keeps its weights, and a new one starts from the mean of all.

    `model` is built for `now`. The axes that run over sensors are those that are longer in `with_one_more`.
    """
    gone, new = changed_sensors(before, now)
    log.warning(
        "%d sensor(s) keep their weights. New: %s. Gone: %s.",
        len(now) - len(new),
        listed(new) or "none",
        listed(gone) or "none",
    )
    place_of = {sensor: place for place, sensor in enumerate(before)}
    places = torch.tensor([place_of.get(sensor, len(before)) for sensor in now])
    larger = with_one_more.state_dict()
    carried = dict(weights)
    for name, own in model.state_dict().items():
        for axis, (size, larger_size) in enumerate(zip(own.shape, larger[name].shape, strict=True)):
            stored = carried.get(name)
            if larger_size == size + 1 and stored is not None and stored.shape[axis : axis + 1] == (len(before),):
                mean = stored.float().mean(axis, keepdim=True).to(stored.dtype)
                carried[name] = torch.cat([stored, mean], axis).index_select(axis, places)
    return carried
