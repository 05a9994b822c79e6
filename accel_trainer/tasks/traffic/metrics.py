"""Masked errors as sums, so that no batch size or process count changes them, and the baselines."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from accel_trainer import Evaluator
from accel_trainer.tasks.traffic.config import MetricsConfig, SeriesConfig
from accel_trainer.tasks.traffic.series import DAY_MS, Floats, Integers, Series, slots_per_day, weekday

SUMS = ("absolute", "squared", "counted", "relative", "counted_relative")
NAMES = ("mae", "rmse", "mape")


def error_sums(forecast: Tensor, truth: Tensor, scored: Tensor, config: MetricsConfig) -> Tensor:
    """(batch, horizon, sensors, channels) in raw units, with a finite `truth`, to SUMS by horizon: (5, horizon)."""
    error, size = (forecast - truth).abs(), truth.abs()
    counted = scored if config.threshold is None else scored & (truth > config.threshold)
    counted_relative = scored & (size > config.mape_threshold)
    absolute = torch.where(counted, error, 0.0)
    terms = absolute, absolute.square(), counted, torch.where(counted_relative, error / size, 0.0), counted_relative
    # Within one window fp32 is enough; across windows it would make the result depend on the batch size.
    return torch.stack([term.flatten(2).sum(2, dtype=error.dtype) for term in terms]).sum(1, dtype=torch.float64)


def from_sums(sums: Sequence[float] | NDArray[np.float64]) -> dict[str, float]:
    absolute, squared, counted, relative, counted_relative = np.asarray(sums, np.float64)
    with np.errstate(all="ignore"):
        values = absolute / counted, np.sqrt(squared / counted), 100 * relative / counted_relative
    return dict(zip(NAMES, map(float, values), strict=True))


class ForecastEvaluator(Evaluator):
    """Pooled errors, and errors by horizon under names like `mae/3`."""

    def __init__(
        self,
        forecast: Callable[[torch.nn.Module, dict[str, Tensor]], tuple[Tensor, Tensor]],
        config: MetricsConfig,
        horizon: int,
        keep: Callable[[list[tuple[Integers, Floats]]], None] | None = None,
    ) -> None:
        """`forecast` gives a batch's raw forecast and summed loss. `keep` gets all the forecasts at the end."""
        self.forecast, self.config, self.keep = forecast, config, keep
        self.sums = torch.zeros(len(SUMS), horizon, dtype=torch.float64)
        self.loss = torch.zeros(2, dtype=torch.float64)
        self.forecasts: list[tuple[Integers, Floats]] = []

    def update(self, model: torch.nn.Module, batch: dict[str, Tensor]) -> None:
        forecast, loss = self.forecast(model, batch)
        self.sums = self.sums.to(loss.device) + error_sums(forecast, batch["truth"], batch["scored"], self.config)
        self.loss = self.loss.to(loss.device) + torch.stack([loss.double(), batch["scored"].sum()])
        if self.keep is not None:
            self.forecasts.append((batch["window"].cpu().numpy().copy(), forecast.cpu().numpy()))

    def state(self) -> tuple[Tensor, Tensor, list[tuple[Integers, Floats]]]:
        return self.sums.cpu(), self.loss.cpu(), self.forecasts

    def compute(self, states: Sequence[tuple[Tensor, Tensor, list[tuple[Integers, Floats]]]]) -> dict[str, float]:
        sums = torch.stack([state[0] for state in states]).sum(0).numpy()
        total, count = torch.stack([state[1] for state in states]).sum(0)
        if self.keep is not None:
            self.keep([part for state in states for part in state[2]])
        steps = {f"{name}/{h}": value for h, row in enumerate(sums.T, 1) for name, value in from_sums(row).items()}
        return {"loss": (total / count).item(), **from_sums(sums.sum(1)), **steps}


class Baselines:
    """Forecasts that need no training. The first two repeat a missing reading as zero, as published figures do."""

    def __init__(self, series: Series, config: SeriesConfig, training_steps: int) -> None:
        self.config = config
        self.values = series.values.take(list(config.output_channels), 2)
        slots = slots_per_day(series.interval)
        slot = series.clock % DAY_MS * slots // DAY_MS
        # The historical average is the training mean for the sensor and time of day and, given two weeks, the
        # weekday. Where that has no readings, the mean before it in this list stands.
        groupings = [np.zeros_like(slot), slot]
        if series.repeats_every_weekday(training_steps):
            groupings.append(weekday(series.clock) * slots + slot)
        known = self.values[:training_steps]
        self.average = np.broadcast_to(np.nanmean(known, axis=(0, 1)), self.values.shape).astype(np.float32)
        for groups in groupings:
            for group in np.unique(groups[:training_steps]):
                members, here = known[groups[:training_steps] == group], groups == group
                counts = (~np.isnan(members)).sum(0)
                mean = np.nansum(members, 0, dtype=np.float64) / np.maximum(counts, 1)
                self.average[here] = np.where(counts > 0, mean, self.average[here])

    def score(self, starts: range, config: MetricsConfig) -> dict[str, dict[str, float]]:
        length, ahead = self.config.input_length, np.arange(self.config.horizon)
        repeated = min(length, len(ahead))
        sums: dict[str, Tensor] = {}
        for first in range(starts.start, starts.stop, 64):
            now = np.arange(first, min(first + 64, starts.stop))[:, None] + length
            truth = torch.from_numpy(self.values[now + ahead])
            scored, truth = ~truth.isnan(), truth.nan_to_num()
            forecasts = {
                "last_value": self.values[now - 1],
                "last_window": self.values[now - repeated + ahead % repeated],
                "historical_average": self.average[now + ahead],
            }
            for name, forecast in forecasts.items():
                sums[name] = error_sums(torch.from_numpy(forecast).nan_to_num(), truth, scored, config) + sums.get(
                    name, 0
                )
        return {name: from_sums(by_horizon.sum(1).numpy()) for name, by_horizon in sums.items()}
