"""STID (Shao et al., 2022): an MLP on one sensor's window, with embeddings of the sensor, the time and the weekday."""

import torch
from torch import Tensor, nn

from accel_trainer.tasks.traffic.config import ForecasterConfig
from accel_trainer.tasks.traffic.models.shape import Shape


class Stid(nn.Module):
    def __init__(self, config: ForecasterConfig, shape: Shape) -> None:
        super().__init__()
        self.shape, self.clock_inputs = shape, config.clock_inputs
        size = config.width or 32
        self.window = nn.Linear(shape.input_length * (shape.input_channels + 2 * config.clock_inputs), size)
        self.sensor, self.slot, self.weekday = (nn.Embedding(n, size) for n in (shape.sensors, shape.slots_per_day, 7))
        for table in (self.sensor, self.slot, self.weekday):
            nn.init.xavier_uniform_(table.weight)
        width = 4 * size
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Dropout(config.dropout), nn.Linear(width, width))
            for _ in range(config.layers or 3)
        )
        self.head = nn.Linear(width, shape.outputs)

    def forward(self, inputs: Tensor, time_of_day: Tensor, weekday: Tensor) -> Tensor:
        if self.clock_inputs:
            inputs = torch.cat([inputs, time_of_day[..., None], weekday[..., None] / 7], 3)
        slot = self.shape.slot(time_of_day[:, -1])
        window = self.window(inputs.transpose(1, 2).flatten(2))
        sensor = self.sensor.weight.expand(len(inputs), -1, -1)
        hidden = torch.cat([window, sensor, self.slot(slot), self.weekday(weekday[:, -1])], 2)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.shape.as_forecast(self.head(hidden))
