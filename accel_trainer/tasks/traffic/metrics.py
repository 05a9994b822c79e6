"""Masked errors as sums, so that no batch size or process count changes them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from accel_trainer import Evaluator
from accel_trainer.tasks.traffic.config import MetricsConfig
from accel_trainer.tasks.traffic.series import Floats, Integers

SUMS = ("absolute", "squared", "counted", "relative", "counted_relative")
METRICS = ("mae", "rmse", "mape")


class ForecastAndLoss(NamedTuple):
    forecast: Tensor  # (batch, horizon, sensors, channels), in raw units.
    loss: Tensor  # Summed over the scored readings.


class BatchForecast(NamedTuple):
    windows: Integers  # (batch,): indices within the split.
    values: Floats  # (batch, horizon, sensors, channels), in raw units.


class EvaluatorState(NamedTuple):
    sums: Tensor  # (SUMS, horizon)
    loss_and_count: Tensor  # (2,)
    forecasts: list[BatchForecast]


def error_sums(forecast: Tensor, truth: Tensor, scored: Tensor, config: MetricsConfig) -> Tensor:
    """(batch, horizon, sensors, channels) in raw units, with a finite `truth`, to SUMS by horizon: (5, horizon)."""
    error = (forecast - truth).abs()
    size = truth.abs()
    counted = scored if config.threshold is None else scored & (truth > config.threshold)
    counted_relative = scored & (size > config.mape_threshold)
    absolute = torch.where(counted, error, 0.0)
    relative = torch.where(counted_relative, error / size, 0.0)
    terms = [absolute, absolute.square(), counted, relative, counted_relative]
    # Within one window fp32 is enough; across windows it would make the result depend on the batch size.
    by_window = torch.stack([term.flatten(2).sum(2, dtype=error.dtype) for term in terms])
    return by_window.sum(1, dtype=torch.float64)


def from_sums(sums: Sequence[float] | NDArray[np.float64]) -> dict[str, float]:
    """SUMS to METRICS, which are NaN where nothing was counted."""
    absolute, squared, counted, relative, counted_relative = np.asarray(sums, np.float64)
    with np.errstate(all="ignore"):
        return {
            "mae": float(absolute / counted),
            "rmse": float(np.sqrt(squared / counted)),
            "mape": float(100 * relative / counted_relative),
        }


class ForecastEvaluator(Evaluator):
    """Pooled errors, and errors by horizon under names like `mae/3`."""

    def __init__(
        self,
        forward: Callable[[nn.Module, dict[str, Tensor]], ForecastAndLoss],
        config: MetricsConfig,
        horizon: int,
        keep: Callable[[list[BatchForecast]], None] | None = None,
    ) -> None:
        """`keep` gets all the forecasts at the end."""
        self.forward = forward
        self.config = config
        self.keep = keep
        self.sums = torch.zeros(len(SUMS), horizon, dtype=torch.float64)
        self.loss_and_count = torch.zeros(2, dtype=torch.float64)
        self.forecasts: list[BatchForecast] = []

    def update(self, model: nn.Module, batch: dict[str, Tensor]) -> None:
        forecast, loss = self.forward(model, batch)
        sums = error_sums(forecast, batch["truth"], batch["scored"], self.config)
        loss_and_count = torch.stack([loss.double(), batch["scored"].sum()])
        self.sums = self.sums.to(loss.device) + sums
        self.loss_and_count = self.loss_and_count.to(loss.device) + loss_and_count
        if self.keep is not None:
            windows = batch["window"].cpu().numpy().copy()
            self.forecasts.append(BatchForecast(windows, forecast.cpu().numpy()))

    def state(self) -> EvaluatorState:
        return EvaluatorState(self.sums.cpu(), self.loss_and_count.cpu(), self.forecasts)

    def compute(self, states: Sequence[EvaluatorState]) -> dict[str, float]:
        sums = torch.stack([state.sums for state in states]).sum(0).numpy()
        loss, count = torch.stack([state.loss_and_count for state in states]).sum(0)
        if self.keep is not None:
            self.keep([forecast for state in states for forecast in state.forecasts])

        metrics = {"loss": (loss / count).item(), **from_sums(sums.sum(1))}
        for ahead, sums_ahead in enumerate(sums.T, 1):
            for name, value in from_sums(sums_ahead).items():
                metrics[f"{name}/{ahead}"] = value
        return metrics
