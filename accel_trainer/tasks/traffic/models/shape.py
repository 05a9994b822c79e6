"""The sizes that the data gives a model."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Shape:
    sensors: int
    input_length: int = 12
    horizon: int = 12
    input_channels: int = 1
    output_channels: int = 1
    slots_per_day: int = 288

    @property
    def outputs(self) -> int:
        return self.horizon * self.output_channels

    def slot(self, time_of_day: Tensor) -> Tensor:
        slots = self.slots_per_day
        return (time_of_day * slots + 1e-3).long().clamp(max=slots - 1)  # The fraction may have been rounded down.

    def as_forecast(self, flat: Tensor) -> Tensor:
        """(batch, sensors, outputs) to (batch, horizon, sensors, channels)."""
        return flat.unflatten(2, (self.horizon, self.output_channels)).transpose(1, 2)
