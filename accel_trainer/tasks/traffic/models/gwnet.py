"""Graph WaveNet (Wu et al., 2019): gated, dilated convolutions over time, with diffusion over road and learned graphs.

Activations are (batch, steps, sensors, channels). The authors' weights that never reach the output are left out.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_trainer.tasks.traffic.models.forecaster import Forecaster, Shape

SKIP_WIDTH = 8  # Times the width.
END_WIDTH = 16


@dataclass(frozen=True, kw_only=True)
class Settings:
    width: int = 32
    layers: int = 8  # More are added if these would not cover the window.
    node_dim: int = 10
    order: int  # Hops along each support.
    dropout: float


def dilations(layers: int, input_length: int) -> list[int]:
    found: list[int] = []
    while len(found) < layers or 1 + sum(found) < input_length:
        found.append(1 + len(found) % 2)
    return found


def transitions(graph: Tensor) -> Tensor:
    """Along and against the edges: (2, sensors, sensors), whose rows sum to 1, or to 0 where no edge leaves."""
    weights = torch.stack([graph, graph.T])
    degrees = weights.sum(2, keepdim=True)
    return torch.where(degrees > 0, weights / degrees, 0.0)


class GraphStep(nn.Module):
    def __init__(self, settings: Settings, supports: int) -> None:
        super().__init__()
        self.order = settings.order
        self.mix = nn.Linear((1 + supports * settings.order) * settings.width, settings.width)
        self.dropout = nn.Dropout(settings.dropout)
        self.norm = nn.BatchNorm1d(settings.width)

    def forward(self, gated: Tensor, residual: Tensor, supports: list[Tensor]) -> Tensor:
        hops = [gated]
        for support in supports:
            hop = gated
            for _ in range(self.order):
                hop = torch.einsum("vw,btvc->btwc", support, hop)
                hops.append(hop)
        x = self.dropout(self.mix(torch.cat(hops, 3))) + residual
        return self.norm(x.flatten(0, 2)).view(x.shape)


class Layer(nn.Module):
    def __init__(self, settings: Settings, dilation: int, supports: int, is_last: bool) -> None:
        super().__init__()
        self.dilation = dilation
        self.filter_and_gate = nn.Linear(2 * settings.width, 2 * settings.width)
        self.skip = nn.Linear(settings.width, SKIP_WIDTH * settings.width)
        self.graph_step = None if is_last else GraphStep(settings, supports)

    def forward(self, x: Tensor, supports: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The next layer's input, and what goes straight to the head: (batch, sensors, skip width)."""
        later = x[:, self.dilation :]
        content, gate = self.filter_and_gate(torch.cat([x[:, : -self.dilation], later], 3)).chunk(2, 3)
        gated = content.tanh() * gate.sigmoid()
        skip = self.skip(gated[:, -1])
        if self.graph_step is None:
            return later, skip
        return self.graph_step(gated, later, supports), skip


class GraphWaveNet(nn.Module):
    """Graph WaveNet. Without a road graph it uses the learned one alone."""

    roads: Tensor

    def __init__(self, settings: Settings, shape: Shape, graph: Tensor | None) -> None:
        super().__init__()
        self.shape = shape
        self.register_buffer("roads", torch.empty(0) if graph is None else transitions(graph), persistent=False)
        self.sources = nn.Parameter(torch.randn(shape.sensors, settings.node_dim))
        self.targets = nn.Parameter(torch.randn(shape.sensors, settings.node_dim))
        self.start = nn.Linear(shape.input_channels + 1, settings.width)

        steps = dilations(settings.layers, shape.input_length)
        self.padding = 1 + sum(steps) - shape.input_length
        self.layers = nn.ModuleList(
            Layer(settings, dilation, len(self.roads) + 1, is_last=number == len(steps))
            for number, dilation in enumerate(steps, 1)
        )
        self.end = nn.Linear(SKIP_WIDTH * settings.width, END_WIDTH * settings.width)
        self.head = nn.Linear(END_WIDTH * settings.width, shape.outputs)

    def forward(self, inputs: Tensor, time_of_day: Tensor) -> Tensor:
        supports = [*self.roads, (self.sources @ self.targets.T).relu().softmax(1)]
        x = torch.cat([inputs, time_of_day[..., None]], 3)
        x = self.start(F.pad(x, (0, 0, 0, 0, self.padding, 0)))
        skips = []
        for layer in self.layers:
            x, skip = layer(x, supports)
            skips.append(skip)
        hidden = self.end(torch.stack(skips).sum(0).relu()).relu()
        return self.shape.as_forecast(self.head(hidden))


FORECASTER = Forecaster(GraphWaveNet, Settings)
