"""Calling a forecaster on a batch: it is given the inputs that it names, and its output is put in raw units."""

import inspect
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accel_trainer.tasks.traffic.config import TrafficConfig
from accel_trainer.tasks.traffic.data.model_inputs import ModelInputs
from accel_trainer.tasks.traffic.data.network import Network
from accel_trainer.tasks.traffic.models.forecaster import Shape
from accel_trainer.tasks.traffic.scoring import intervals

#: What a model's forward may name, besides its first argument.
EXTRAS = ("observed", "time_of_day", "weekday", "targets", "step")
_EXTRAS_ATTRIBUTE = "_forecaster_extras"


class Forecast(NamedTuple):
    """A forecast in raw units."""

    point: Tensor  # (batch, horizon, sensors, channels)
    quantiles: Tensor | None = None  # The same, with a last axis of quantiles.


def note_extras(model: nn.Module) -> None:
    """Record on a new model which EXTRAS it names. Autocast, DDP and compilation will hide its signature."""
    parameters = inspect.signature(model.forward).parameters
    setattr(model, _EXTRAS_ATTRIBUTE, [name for name in EXTRAS if name in parameters])


def _extras_of(model: nn.Module) -> list[str]:
    for module in model.modules():  # From the outermost wrapper inwards.
        if hasattr(module, _EXTRAS_ATTRIBUTE):
            return getattr(module, _EXTRAS_ATTRIBUTE)
    raise TypeError("A forecaster must come from the task's build_model, or be passed to note_extras.")


class ForwardPass(nn.Module):
    least: Tensor  # (output channels,)
    most: Tensor

    def __init__(self, network: Network, config: TrafficConfig, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.levels = config.model.quantiles
        self.model_inputs = ModelInputs(network, config.data, shape)
        limits = [_limits(network, config, channel) for channel in config.data.output_channels]
        least, most = torch.tensor(limits).T
        self.register_buffer("least", least)
        self.register_buffer("most", most)

    @property
    def output_std(self) -> Tensor:
        return self.model_inputs.std[self.model_inputs.output_channels]

    def forward(
        self, model: nn.Module, batch: dict[str, Tensor], step: int | None = None, calibrated: bool = True
    ) -> Forecast:
        """With a training `step` the model sees targets, and the forecast is neither calibrated nor limited."""
        device = batch["readings"].device
        if self.least.device != device:
            self.to(device)
        model_inputs = self.model_inputs
        outputs = model_inputs.output_channels
        training = step is not None
        newcomers = model_inputs.features.newcomers
        gains: Tensor | None = None
        if newcomers:
            batch, gains = model_inputs.at_the_usual_level(batch)
        prepared = model_inputs(batch, training)

        names = _extras_of(model)
        offered: dict[str, Any] = {**prepared._asdict(), "step": step, "targets": None}
        if training and "targets" in names:
            offered["targets"] = torch.where(batch["scored"], model_inputs.scaled(batch["truth"], outputs), torch.nan)
        extras = {name: offered[name] for name in names}
        if prepared.context is None:
            scaled = self.shape.checked(model(prepared.inputs, **extras), len(prepared.inputs))
        else:
            scaled, spreads = model(prepared.inputs, prepared.context, **extras)

        point = scaled * self.output_std + model_inputs.mean[outputs]
        if gains is not None:
            point = point * gains
        if not self.levels:
            return Forecast(point if training else point.clamp(self.least, self.most))
        distances = intervals.distances(spreads * self.output_std[:, None], self.levels)
        if gains is not None:
            distances = distances * gains[..., None]
        if training:  # Detached, so that learning the quantiles does not pull the forecast about.
            return Forecast(point, point.detach()[..., None] + distances)
        point = point.clamp(self.least, self.most)
        if not calibrated:
            return Forecast(point, point[..., None] + distances)
        factors = model.get_buffer("calibration")[:, None]
        if newcomers:
            factors = torch.where(model_inputs.is_new[:, None], model.get_buffer("calibration_by_sensor"), factors)
        distances = intervals.calibrated(distances, factors, self.levels)
        return Forecast(point, (point[..., None] + distances).clamp(self.least[:, None], self.most[:, None]))


def _limits(network: Network, config: TrafficConfig, channel: int) -> tuple[float, float]:
    if config.data.limits:
        least, most, *_ = (*config.data.limits, math.inf)
        return least, most
    never_negative = network.features.never_negative
    return (0.0 if never_negative and never_negative[channel] else -math.inf), math.inf
