"""STID (Shao et al., 2022): an MLP on one sensor's window, with embeddings of the sensor, the time and the weekday."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from accel_trainer.tasks.traffic.models.forecaster import Forecaster, Shape
from accel_trainer.tasks.traffic.series import DAYS_PER_WEEK


@dataclass(frozen=True, kw_only=True)
class Settings:
    width: int = 32  # Of each of the four embeddings.
    layers: int = 3
    dropout: float
    clock_inputs: bool  # Whether the time of day and the weekday are input channels too.


def _block(width: int, dropout: float) -> nn.Module:
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, width))


class Stid(nn.Module):
    def __init__(self, settings: Settings, shape: Shape, graph: Tensor | None) -> None:
        super().__init__()
        self.shape = shape
        self.clock_inputs = settings.clock_inputs
        channels = shape.input_channels
        if settings.clock_inputs:
            channels += 2

        self.window = nn.Linear(shape.input_length * channels, settings.width)
        self.sensor = nn.Embedding(shape.sensors, settings.width)
        self.slot = nn.Embedding(shape.slots_per_day, settings.width)
        self.weekday = nn.Embedding(DAYS_PER_WEEK, settings.width)
        for table in (self.sensor, self.slot, self.weekday):
            nn.init.xavier_uniform_(table.weight)

        hidden_width = 4 * settings.width
        self.blocks = nn.ModuleList(_block(hidden_width, settings.dropout) for _ in range(settings.layers))
        self.head = nn.Linear(hidden_width, shape.outputs)

    def forward(self, inputs: Tensor, time_of_day: Tensor, weekday: Tensor) -> Tensor:
        if self.clock_inputs:
            inputs = torch.cat([inputs, time_of_day[..., None], weekday[..., None] / DAYS_PER_WEEK], 3)
        embeddings = [
            self.window(inputs.transpose(1, 2).flatten(2)),
            self.sensor.weight.expand(len(inputs), -1, -1),
            self.slot(self.shape.slot(time_of_day[:, -1])),
            self.weekday(weekday[:, -1]),
        ]
        hidden = torch.cat(embeddings, 2)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.shape.as_forecast(self.head(hidden))


FORECASTER = Forecaster(
    Stid, Settings, treats_sensors_apart=True, is_light=True, refined_by_default=True, learns_departures=True
)
