"""A gated MLP on each sensor's window, in which sensors also exchange a few channels over a learned graph."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_trainer.tasks.traffic.models.forecaster import Forecaster, Shape
from accel_trainer.tasks.traffic.series import DAYS_PER_WEEK

HARMONICS = 4
MESSAGE_WIDTH = 16
FEATURES_PER_READING = 3  # The reading, how far it is from the window's mean, and whether it is missing.


@dataclass(frozen=True, kw_only=True)
class Settings:
    width: int = 64
    layers: int = 3
    node_dim: int = 32
    dropout: float


def _norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def _zeroed(module: nn.Module) -> nn.Module:
    for parameter in module.parameters():
        nn.init.zeros_(parameter)
    return module


class Exchange(nn.Module):
    """Each sensor takes in a weighted mean of all sensors' messages."""

    def __init__(self, sensors: int, width: int, node_dim: int) -> None:
        super().__init__()
        self.receivers = nn.Parameter(0.3 * torch.randn(sensors, node_dim))
        self.senders = nn.Parameter(0.3 * torch.randn(sensors, node_dim))
        self.send = nn.Linear(width, MESSAGE_WIDTH)
        self.receive = _zeroed(nn.Linear(MESSAGE_WIDTH, width))

    def forward(self, hidden: Tensor) -> Tensor:
        """The input and the output are both (batch, sensors, width)."""
        graph = (self.receivers @ self.senders.T).softmax(1)
        messages = self.send(_norm(hidden))
        return hidden + self.receive(graph @ messages)


class Block(nn.Module):
    """A SwiGLU block, whose norm has a gain for each sensor."""

    def __init__(self, sensors: int, width: int, dropout: float) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(sensors, width))
        self.gate = nn.Linear(width, 2 * width)
        self.up = nn.Linear(width, 2 * width)
        self.dropout = nn.Dropout(dropout)
        self.down = _zeroed(nn.Linear(2 * width, width))

    def forward(self, hidden: Tensor) -> Tensor:
        """The input and the output are both (batch, sensors, width)."""
        normed = _norm(hidden) * (1 + self.gain)
        gated = F.silu(self.gate(normed)) * self.up(normed)
        return hidden + self.down(self.dropout(gated))


class Mixer(nn.Module):
    """If the channels that it forecasts are inputs too, it forecasts the change from their mean over the window."""

    def __init__(self, settings: Settings, shape: Shape, graph: Tensor | None) -> None:
        super().__init__()
        self.shape = shape
        width = settings.width
        self.window = nn.Linear(FEATURES_PER_READING * shape.input_length * shape.input_channels, width)
        self.sensor = nn.Parameter(0.1 * torch.randn(shape.sensors, width))
        self.waves = nn.Linear(2 * HARMONICS, width)
        self.slot = _zeroed(nn.Embedding(shape.slots_per_day, width))
        self.weekday = _zeroed(nn.Embedding(DAYS_PER_WEEK, width))
        self.blocks = nn.Sequential(Block(shape.sensors, width, settings.dropout))
        for _ in range(settings.layers - 1):
            self.blocks.append(Exchange(shape.sensors, width, settings.node_dim))
            self.blocks.append(Block(shape.sensors, width, settings.dropout))
        self.head = _zeroed(nn.Linear(width, shape.outputs))

    def forward(self, inputs: Tensor, observed: Tensor, time_of_day: Tensor, weekday: Tensor) -> Tensor:
        level = inputs.mean(1, keepdim=True)
        features = torch.cat([inputs, 2 * (inputs - level), ~observed], 1)
        features = features.transpose(1, 2).flatten(2)
        # All the sensors of a window have the same clock, so the first one's serves.
        clock = self._embed_clock(time_of_day[:, -1, :1], weekday[:, -1, :1])
        hidden = self.blocks(self.window(features) + self.sensor + clock)
        forecast = self.shape.as_forecast(self.head(_norm(hidden)))
        if self.shape.outputs_in_inputs is None:
            return forecast
        return forecast + torch.stack([level[..., channel] for channel in self.shape.outputs_in_inputs], 3)

    def _embed_clock(self, time_of_day: Tensor, weekday: Tensor) -> Tensor:
        """Embed a time of day and a weekday, each (batch, 1), as (batch, 1, width)."""
        harmonics = torch.arange(1, HARMONICS + 1, device=time_of_day.device)
        angles = 2 * math.pi * time_of_day[..., None] * harmonics
        waves = self.waves(torch.cat([angles.sin(), angles.cos()], 2))
        return waves + self.slot(self.shape.slot(time_of_day)) + self.weekday(weekday)


FORECASTER = Forecaster(Mixer, Settings, is_light=True, refined_by_default=True)
