"""Calling a forecaster on a batch: it is given the inputs that it names, and its output is put in raw units."""

import inspect
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accel_trainer.tasks.traffic.config import TrafficConfig
from accel_trainer.tasks.traffic.data.model_inputs import ModelInputs, Prepared
from accel_trainer.tasks.traffic.data.network import Network
from accel_trainer.tasks.traffic.models import is_pretrained
from accel_trainer.tasks.traffic.models.forecaster import Shape
from accel_trainer.tasks.traffic.models.pretrained import Partner, Pretrained, unwrapped
from accel_trainer.tasks.traffic.scoring import intervals

#: What a model's forward may name, besides its first argument.
EXTRAS = ("observed", "time_of_day", "weekday", "targets", "step")
_EXTRAS_ATTRIBUTE = "_forecaster_extras"
#: The mean lies above the median by about this, times the root of the level in deviations, for each unit of the head's.
SKEW_UNIT = 0.1
LEAST_LEVEL = 0.01
#: The mean has weights of its own, so a small share changes nothing for it, and keeps it out of the gradient's norm.
SHARE_OF_THE_MEAN = 1e-4


class Forecast(NamedTuple):
    """A forecast in raw units."""

    point: Tensor  # (batch, horizon, sensors, channels)
    quantiles: Tensor | None = None  # The same, with a last axis of quantiles.
    mean: Tensor | None = None  # Like `point`, which is the median.
    averaged: tuple[Tensor, Tensor] | None = None  # The model's `point` and the pretrained one's, in an average.
    further_loss: Tensor | None = None  # In training, a sum that teaches what the loss of the others does not.

    def moved_to(self, point: Tensor) -> "Forecast":
        shift = point - self.point
        quantiles = None if self.quantiles is None else self.quantiles + shift[..., None]
        return Forecast(point, quantiles, None if self.mean is None else self.mean + shift)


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
        self.is_pretrained = is_pretrained(config.model.name)
        self.partner: Partner | None = None
        if config.model.average_with is not None:
            self.partner = Partner(config.model.average_with, network.features.commit, shape.horizon)
        self.register_buffer("least", least)
        self.register_buffer("most", most)

    @property
    def output_std(self) -> Tensor:
        return self.model_inputs.std[self.model_inputs.output_channels]

    def add_what_validation_sets(self, model: nn.Module, sensors: int) -> None:
        """Give a new model its buffers for the calibration of intervals, and for the weight in an average."""
        features = self.model_inputs.features
        levels = len(self.levels)
        sizes = {
            "calibration": (self.shape.horizon, levels),
            "calibration_by_sensor": (sensors, levels) if features.newcomers else None,
            "calibration_by_time": (sensors, intervals.PARTS_OF_A_DAY, levels)
            if features.calibrates_each_sensor
            else None,
        }
        for name, size in sizes.items():
            if size is not None and levels:
                model.register_buffer(name, torch.ones(size))
        if self.partner is not None:
            model.register_buffer("partner_weight", torch.tensor([0.5]))

    def forward(
        self, model: nn.Module, batch: dict[str, Tensor], step: int | None = None, calibrated: bool = True
    ) -> Forecast:
        """With a training `step` the model sees targets, and the forecast is neither calibrated nor limited."""
        device = batch["readings"].device
        if self.least.device != device:
            self.to(device)
        if self.is_pretrained:
            forecast = self._by_a_pretrained_model(model, batch, is_training=step is not None)
        else:
            forecast = self._by_a_model_of_ours(model, batch, step)
        point, distances, mean, _, further_loss = forecast
        if step is not None:  # Detached, so that learning the quantiles does not pull the forecast about.
            quantiles = None if distances is None else point.detach()[..., None] + distances
            return Forecast(point, quantiles, further_loss=further_loss)

        point = point.clamp(self.least, self.most)
        averaged = None
        if self.partner is not None:
            averaged = point, self.partner.forecast(batch).clamp(self.least, self.most)
            point = torch.lerp(*averaged, model.get_buffer("partner_weight"))
            mean = None if mean is None else mean + point - averaged[0]
        mean = None if mean is None else mean.clamp(self.least, self.most)
        if distances is None:
            return Forecast(point, None, mean, averaged)
        if not calibrated:
            return Forecast(point, point[..., None] + distances, mean, averaged)
        distances = intervals.calibrated(distances, self._factors(model, batch["time"]), self.levels)
        quantiles = (point[..., None] + distances).clamp(self.least[:, None], self.most[:, None])
        return Forecast(point, quantiles, mean, averaged)

    def _factors(self, model: nn.Module, time: Tensor) -> Tensor:
        """What the quantiles' distances are multiplied by. It broadcasts to (batch, horizon, sensors, quantiles)."""
        if not hasattr(model, "calibration"):  # A pretrained forecaster outside any run.
            return torch.ones(1, device=time.device)
        factors = model.get_buffer("calibration")[:, None]
        features = self.model_inputs.features
        if features.calibrates_each_sensor:
            part = intervals.part_of_the_day(time[:, -self.shape.horizon :])
            sensors = torch.arange(self.shape.sensors, device=time.device)
            factors = (
                factors
                * model.get_buffer("calibration_by_time").flatten(0, 1)[sensors * intervals.PARTS_OF_A_DAY + part]
            )
        if features.newcomers:
            factors = torch.where(self.model_inputs.is_new[:, None], model.get_buffer("calibration_by_sensor"), factors)
        return factors

    def _by_a_model_of_ours(self, model: nn.Module, batch: dict[str, Tensor], step: int | None) -> Forecast:
        """Its `quantiles` are their distances from the point."""
        model_inputs = self.model_inputs
        gains: Tensor | float = 1.0
        if model_inputs.features.newcomers:
            batch, gains = model_inputs.at_the_usual_level(batch)
        prepared = model_inputs(batch, training=step is not None)
        if prepared.gains is not None:
            gains = gains * prepared.gains

        extras = self._extras(model, batch, prepared, step)
        spreads = skew = None
        if prepared.context is None:
            scaled = self.shape.checked(model(prepared.inputs, **extras), len(prepared.inputs))
        else:
            scaled, spreads, skew = model(prepared.inputs, prepared.context, **extras)
        point = (scaled * self.output_std + model_inputs.mean[model_inputs.output_channels]) * gains

        distances = None
        if spreads is not None and self.levels:
            distances = intervals.distances(spreads * (self.output_std * gains)[..., None], self.levels)
        if skew is None:
            return Forecast(point, distances)
        median = point.detach()
        unit = SKEW_UNIT * self.output_std * (median.abs() / self.output_std + LEAST_LEVEL).sqrt()
        if step is None:
            return Forecast(point, distances, median + skew * unit)
        errors = torch.where(batch["scored"], (batch["truth"] - median) / unit - skew, 0.0)
        return Forecast(point, distances, further_loss=SHARE_OF_THE_MEAN * errors.square().sum())

    def _extras(
        self, model: nn.Module, batch: dict[str, Tensor], prepared: Prepared, step: int | None
    ) -> dict[str, Any]:
        names = _extras_of(model)
        offered: dict[str, Any] = {**prepared._asdict(), "step": step, "targets": None}
        if step is not None and "targets" in names:
            scaled = self.model_inputs.scaled(batch["truth"], self.model_inputs.output_channels)
            offered["targets"] = torch.where(batch["scored"], scaled, torch.nan)
        return {name: offered[name] for name in names}

    def _by_a_pretrained_model(self, model: nn.Module, batch: dict[str, Tensor], is_training: bool) -> Forecast:
        """Its `quantiles` are their distances from the point. All of the model's own quantiles go on being trained."""
        own: Pretrained = unwrapped(model)
        quantiles = model(batch["history"], batch.get("holiday"), self.shape.horizon)
        point = own.at_levels(quantiles, [intervals.MEDIAN])[..., 0]
        distances = own.at_levels(quantiles, self.levels) - point.detach()[..., None] if self.levels else None
        if not is_training:
            return Forecast(point, distances, own.mean_of(quantiles))
        losses = torch.where(batch["scored"], intervals.pinball(quantiles, batch["truth"], own.levels), 0.0)
        return Forecast(point, distances, further_loss=losses.sum())


def _limits(network: Network, config: TrafficConfig, channel: int) -> tuple[float, float]:
    if config.data.limits:
        least, most, *_ = (*config.data.limits, math.inf)
        return least, most
    never_negative = network.features.never_negative
    return (0.0 if never_negative and never_negative[channel] else -math.inf), math.inf
