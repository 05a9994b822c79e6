"""The sizes that the data gives a model."""

from dataclasses import dataclass

from torch import Tensor

from accel_trainer import UsageError

# A time of day is a float32 fraction, which may have been rounded down into the slot before.
_SLOT_MARGIN = 1e-3


@dataclass(frozen=True)
class Shape:
    sensors: int
    input_length: int = 12
    horizon: int = 12
    input_channels: int = 1
    output_channels: int = 1
    slots_per_day: int = 288
    #: For each output channel, its place among the input channels. None unless all of them are inputs too.
    outputs_in_inputs: tuple[int, ...] | None = None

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
