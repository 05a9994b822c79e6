"""A small network after any forecaster, which brings in what is known of each step ahead.

It is shown references: what is usual at that time, and the readings of earlier days. It weighs them against the
model's forecast, by how well each has matched the window, and by the calendar and the covariates.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_trainer.tasks.traffic.models.forecaster import Shape

#: Differences between forecasts are small in scaled units.
MAGNIFICATION = 4.0
FIRST_SPREAD = 0.1
#: How near a step ahead is to the window is told as numbers that fade over so many steps.
FADING_STEPS = (1, 2, 4, 8)


@dataclass(frozen=True)
class ContextSizes:
    width: int  # The head's own.
    references: int
    of_window: int
    of_step: int
    has_mean: bool = False


class Context(NamedTuple):
    """What the head is shown: scaled, with the features first. An axis of sensors or channels may have length 1."""

    references: Tensor  # (batch, references, horizon, sensors, channels). The first is what is usual.
    of_window: Tensor  # (batch, features, sensors, channels)
    of_step: Tensor  # (batch, horizon, sensors, features), with the features last.


class Refined(NamedTuple):
    forecast: Tensor  # (batch, horizon, sensors, channels)
    spreads: Tensor  # (batch, horizon, sensors, channels, quantiles): each one's distance from the next further in.
    skew: Tensor | None  # (batch, horizon, sensors, channels): the mean's distance from the forecast, in `skew_unit`s.


class Head(nn.Module):
    nearness: Tensor

    def __init__(self, shape: Shape, sizes: ContextSizes, quantiles: int) -> None:
        super().__init__()
        width = sizes.width
        self.outputs = [1, sizes.references, quantiles]
        self.candidates = nn.Linear(1 + sizes.references, width)
        self.window = nn.Linear(sizes.of_window, width, bias=False)
        self.step = nn.Linear(sizes.of_step, width, bias=False)
        self.sensor = nn.Embedding(shape.sensors, shape.output_channels * width)
        self.ahead = nn.Linear(len(FADING_STEPS), width, bias=False)
        self.horizon_bias = nn.Parameter(torch.zeros(shape.horizon, 1, width))
        self.hidden = nn.Linear(width, width)
        self.out = nn.Linear(width, sum(self.outputs))
        self.skew = nn.Parameter(torch.zeros(width + 1)) if sizes.has_mean else None
        for parameter in (self.sensor.weight, self.out.weight, self.out.bias):
            nn.init.zeros_(parameter)
        fading = torch.exp(-torch.arange(shape.horizon)[:, None] / torch.tensor(FADING_STEPS))
        self.register_buffer("nearness", 2 * fading, persistent=False)

    def forward(self, forecast: Tensor, context: Context) -> Refined:
        forecast = forecast[..., None]
        differences = context.references.movedim(1, -1) - forecast
        of_window = self.window(context.of_window.movedim(1, -1))
        of_window = of_window + self.sensor.weight.view(*forecast.shape[2:4], -1)
        of_horizon = self.ahead(self.nearness)[:, None] + self.horizon_bias

        hidden = self.candidates(torch.cat([forecast, MAGNIFICATION * differences], -1))
        hidden = hidden + self.step(context.of_step)[:, :, :, None]
        hidden += of_window[:, None]
        hidden += of_horizon[:, None]
        hidden = hidden.relu_()
        hidden = hidden + self.hidden(hidden).relu()
        shift, weights, spreads = self.out(hidden).float().split(self.outputs, -1)
        refined = forecast + shift / MAGNIFICATION + (weights * differences).sum(-1, keepdim=True)
        # Detached, so that learning the mean does not pull the forecast about.
        skew = None if self.skew is None else (hidden.detach() * self.skew[1:]).sum(-1) + self.skew[0]
        return Refined(refined[..., 0], FIRST_SPREAD * F.softplus(spreads), skew)


class WithHead(nn.Module):
    def __init__(self, model: nn.Module, shape: Shape, sizes: ContextSizes, quantiles: int, departures: bool) -> None:
        """With `departures`, `model` forecasts how far the readings will be from what is usual."""
        super().__init__()
        self.shape = shape
        self.departures = departures
        self.model = model
        self.head = Head(shape, sizes, quantiles)

    def forward(self, inputs: Tensor, context: Context, **extras: Any) -> Refined:
        forecast = self.shape.checked(self.model(inputs, **extras), len(inputs))
        if self.departures:
            forecast = context.references[:, 0] + forecast / MAGNIFICATION
        return self.head(forecast, context)
