"""A gated MLP on each sensor's window, in which sensors also exchange a few channels over a learned graph."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_trainer.tasks.traffic.config import ForecasterConfig
from accel_trainer.tasks.traffic.models.shape import Shape

HARMONICS = 4
MESSAGE_WIDTH = 16


def _norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def _zeroed(module: nn.Module) -> nn.Module:
    for parameter in module.parameters():
        nn.init.zeros_(parameter)
    return module


class Exchange(nn.Module):
    def __init__(self, sensors: int, width: int, node_dim: int) -> None:
        super().__init__()
        self.receivers, self.senders = (nn.Parameter(0.3 * torch.randn(sensors, node_dim)) for _ in range(2))
        self.send, self.receive = nn.Linear(width, MESSAGE_WIDTH), _zeroed(nn.Linear(MESSAGE_WIDTH, width))

    def forward(self, hidden: Tensor) -> Tensor:
        """(batch, sensors, width) to the same."""
        return hidden + self.receive((self.receivers @ self.senders.T).softmax(1) @ self.send(_norm(hidden)))


class Block(nn.Module):
    def __init__(self, sensors: int, width: int, dropout: float) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(sensors, width))
        self.gate, self.up = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width)
        self.dropout, self.down = nn.Dropout(dropout), _zeroed(nn.Linear(2 * width, width))

    def forward(self, hidden: Tensor) -> Tensor:
        x = _norm(hidden) * (1 + self.gain)
        return hidden + self.down(self.dropout(F.silu(self.gate(x)) * self.up(x)))


class Mixer(nn.Module):
    def __init__(self, config: ForecasterConfig, shape: Shape, anchors: list[int] | None) -> None:
        """`anchors` are the input channels that are also forecast; the output is then a change from their mean."""
        super().__init__()
        self.shape, self.anchors, width = shape, anchors, config.width or 64
        self.window = nn.Linear(3 * shape.input_length * shape.input_channels, width)
        self.sensor = nn.Parameter(0.1 * torch.randn(shape.sensors, width))
        self.waves = nn.Linear(2 * HARMONICS, width)
        self.slot, self.weekday = _zeroed(nn.Embedding(shape.slots_per_day, width)), _zeroed(nn.Embedding(7, width))
        self.blocks = nn.Sequential(Block(shape.sensors, width, config.dropout))
        for _ in range((config.layers or 3) - 1):
            self.blocks.append(Exchange(shape.sensors, width, config.node_dim or 32))
            self.blocks.append(Block(shape.sensors, width, config.dropout))
        self.head = _zeroed(nn.Linear(width, shape.outputs))

    def forward(self, inputs: Tensor, observed: Tensor, time_of_day: Tensor, weekday: Tensor) -> Tensor:
        level, now = inputs.mean(1, keepdim=True), time_of_day[:, -1, :1]
        features = torch.cat([inputs, 2 * (inputs - level), ~observed], 1).transpose(1, 2).flatten(2)
        angles = 2 * math.pi * now[..., None] * torch.arange(1, HARMONICS + 1, device=now.device)
        clock = self.waves(torch.cat([angles.sin(), angles.cos()], 2))
        clock = clock + self.slot(self.shape.slot(now)) + self.weekday(weekday[:, -1, :1])
        forecast = self.shape.as_forecast(self.head(_norm(self.blocks(self.window(features) + self.sensor + clock))))
        return forecast if self.anchors is None else forecast + torch.stack([level[..., a] for a in self.anchors], 3)
