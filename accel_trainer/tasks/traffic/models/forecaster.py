"""What a model's file declares, and how the task finds, checks and builds the model from that."""

import dataclasses
import importlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from accel_trainer import UsageError, build_user_model
from accel_trainer.tasks.traffic.models import is_pretrained, is_users_own
from accel_trainer.tasks.traffic.series import Floats, slots_per_day

if TYPE_CHECKING:  # The settings look up a model's traits here.
    from accel_trainer.tasks.traffic.config import ForecasterConfig, SeriesConfig

log = logging.getLogger(__name__)

# A time of day is a float32 fraction, which may have been rounded down into the slot before.
_SLOT_MARGIN = 1e-3


@dataclass(frozen=True)
class Shape:
    """The sizes that the data gives a model."""

    sensors: int
    input_length: int = 12
    horizon: int = 12
    input_channels: int = 1
    output_channels: int = 1
    slots_per_day: int = 288
    #: For each output channel, its place among the input channels. None unless all of them are inputs too.
    outputs_in_inputs: tuple[int, ...] | None = None

    @classmethod
    def of(cls, data: "SeriesConfig", sensors: int, interval: int) -> Self:
        return cls(
            sensors=sensors,
            input_length=data.input_length,
            horizon=data.horizon,
            input_channels=len(data.input_channels),
            output_channels=len(data.output_channels),
            slots_per_day=slots_per_day(interval),
            outputs_in_inputs=data.outputs_in_inputs,
        )

    @property
    def outputs(self) -> int:
        """How many numbers one sensor's forecast has."""
        return self.horizon * self.output_channels

    def slot(self, time_of_day: Tensor) -> Tensor:
        """Fractions of a day to indices below `slots_per_day`."""
        slots = (time_of_day * self.slots_per_day + _SLOT_MARGIN).long()
        return slots.clamp(max=self.slots_per_day - 1)

    def as_forecast(self, flat: Tensor) -> Tensor:
        """(batch, sensors, outputs) to (batch, horizon, sensors, channels)."""
        return flat.unflatten(2, (self.horizon, self.output_channels)).transpose(1, 2)

    def checked(self, output: object, batch: int) -> Tensor:
        """A model's output as a forecast. With one channel, its last axis is optional."""
        expected = (batch, self.horizon, self.sensors, self.output_channels)
        if isinstance(output, Tensor) and expected in (output.shape, (*output.shape, 1)):
            return output.reshape(expected)
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise UsageError(f"The model returned {found}, not (batch, horizon, sensors, channels): {expected}.")


class MinInput(NamedTuple):
    steps: int
    reason: str  # Follows "the model, which ..." in the message.


@dataclass(frozen=True)
class Forecaster:
    """A kind of model. It maps scaled (batch, steps, sensors, channels) to scaled (batch, horizon, sensors, channels).

    Its `forward` may also name any of the inputs in forward.py.
    """

    #: Called with the settings, the Shape and the road graph, which is (sensors, sensors) or None.
    model: Callable[[Any, Shape, Any], nn.Module]
    #: A dataclass. A field takes the value of the --model flag of its name, unless that is None or there is none.
    settings: type
    needs_graph: bool = False
    #: Whether a sensor's forecast depends on that sensor's inputs alone. None if that is not known.
    treats_sensors_apart: bool | None = False
    #: Whether it takes so little memory that evaluation can use batches far larger than training's.
    is_light: bool = False
    min_input: MinInput | None = None
    #: Whether it gets the head of head.py, and the days before, without being asked for anything that needs them.
    refined_by_default: bool = False
    #: Whether, if so, it forecasts departures from the usual week. That suits no model which adds a level of its own.
    learns_departures: bool = False

    def check(self, name: str, data: "SeriesConfig") -> None:
        """Refuse the --data flags that this model cannot work with."""
        if data.sampling == "pairs" and self.treats_sensors_apart is False:
            raise UsageError(f"--data.sampling pairs is for models that treat sensors apart, and {name} mixes them.")
        if self.min_input is not None and data.input_length < self.min_input.steps:
            steps, reason = self.min_input
            raise UsageError(f"--data.input-length must be at least {steps} for {name}, which {reason}.")

    def warn_of_unused_flags(self, config: "ForecasterConfig") -> None:
        used = {
            "name",
            "quantiles",
            "average_with",
            "history",
            *(field.name for field in dataclasses.fields(self.settings)),
        }
        given = [field.name for field in dataclasses.fields(config) if getattr(config, field.name) != field.default]
        if unused := [f"--model.{name.replace('_', '-')}" for name in given if name not in used]:
            log.warning("%s does not use %s.", config.name, ", ".join(unused))

    def build(self, config: "ForecasterConfig", shape: Shape, graph: Floats | None) -> nn.Module:
        if self.needs_graph and graph is None:
            raise UsageError(f"--model.name {config.name} needs a road graph. Give one with --data.graph.")
        weights = None if graph is None else torch.tensor(graph)
        return self.model(self._settings_from(config), shape, weights)

    def _settings_from(self, config: "ForecasterConfig") -> Any:
        own = {field.name for field in dataclasses.fields(self.settings)}
        flags = dataclasses.asdict(config)
        return self.settings(**{name: value for name, value in flags.items() if name in own and value is not None})


def find_forecaster(name: str) -> Forecaster:
    """The forecaster that --model.name asks for."""
    if is_users_own(name):
        return Forecaster(partial(_users_model, name), _NoSettings, treats_sensors_apart=None)
    return importlib.import_module(f"{__package__}.{'pretrained' if is_pretrained(name) else name}").FORECASTER


@dataclass(frozen=True)
class _NoSettings:
    """A user's factory is given no --model flags."""


def _users_model(name: str, settings: _NoSettings, shape: Shape, graph: Tensor | None) -> nn.Module:
    return build_user_model(
        name,
        sensors=shape.sensors,
        input_length=shape.input_length,
        horizon=shape.horizon,
        input_channels=shape.input_channels,
        output_channels=shape.output_channels,
        slots_per_day=shape.slots_per_day,
        graph=graph,
    )
