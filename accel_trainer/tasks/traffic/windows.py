"""Splitting a series, scaling it, and serving windows of it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from accel_trainer import BatchDataset, Draw, Split, UsageError
from accel_trainer.tasks.traffic.config import SeriesConfig
from accel_trainer.tasks.traffic.series import Floats, Integers, Series, time_of_day, weekday


def split_windows(steps: int, config: SeriesConfig) -> dict[Split, range]:
    """The first step of each window in each split."""
    span = config.input_length + config.horizon
    train, val, test = (share / sum(config.split) for share in config.split)
    if config.split_by == "windows":
        count = max(0, steps - span + 1)
        first = round(count * train)
        second = min(count, first + round(count * val)) if test else count
        bounds = [(0, first), (first, second), (second, count)]
    else:
        first, second = steps - int(steps * (val + test) + 1e-9), steps - int(steps * test + 1e-9)
        bounds = [(start, stop - span + 1) for start, stop in ((0, first), (first, second), (second, steps))]
    names: tuple[Split, ...] = ("train", "val", "test")
    splits = {name: range(*bound) for name, bound, share in zip(names, bounds, config.split, strict=True) if share}
    if empty := [name for name, starts in splits.items() if not starts]:
        raise UsageError(
            f"{config.path} is too short to split: its {steps} steps leave no {empty[0]} window of "
            f"{config.input_length} + {config.horizon} steps. Give more data, or a shorter --data.input-length or "
            "--data.horizon."
        )
    return splits


@dataclass
class Scaler:
    """One mean and one deviation for each channel, over all sensors."""

    mean: list[float]
    std: list[float]

    @classmethod
    def fit(cls, values: Floats) -> Self:
        """`values` is (steps, sensors, channels) of the training span, NaN where missing."""
        observed = [channel[~np.isnan(channel)] for channel in np.moveaxis(values, 2, 0)]
        means = [float(channel.mean(dtype=np.float64)) if channel.size else 0.0 for channel in observed]
        return cls(means, [float(channel.std(dtype=np.float64) or 1) if channel.size else 1.0 for channel in observed])


class Windows(BatchDataset):
    """An example is the index of a window. Only the batch that is asked for is ever gathered."""

    def __init__(
        self,
        series: Series,
        starts: range,
        config: SeriesConfig,
        scaler: Scaler,
        weekdays: list[int],
        pair_seed: int | None = None,
        jitter: float = 0.0,
    ) -> None:
        """With `pair_seed`, each sensor of an example comes from its own time; an epoch still has each pair once."""
        self.series, self.starts, self.config, self.pair_seed, self.jitter = series, starts, config, pair_seed, jitter
        self._inputs, self._outputs = list(config.input_channels), list(config.output_channels)
        self._mean, self._std = (np.array(values, np.float32)[self._inputs] for values in (scaler.mean, scaler.std))
        # A gap looks as it does in the files that mark gaps with zero. Where zero is a count, it looks like the mean.
        self._filler = -self._mean / self._std if config.zero_is_missing else np.zeros_like(self._mean)
        self._time_of_day, self._weekday = time_of_day(series.clock), np.array(weekdays)[weekday(series.clock)]
        self._offsets: dict[int, Integers] = {}

    def __len__(self) -> int:
        return len(self.starts)

    def batch(self, draw: Draw) -> dict[str, Tensor]:
        """Scaled `inputs` and raw `truth` with their masks, (batch, steps, sensors, channels), and the clock."""
        values, length = self.series.values, self.config.input_length
        sensors = values.shape[1]
        windows = draw.indices[:, None]
        if self.pair_seed is not None:
            windows = (windows + np.stack([self._offset(epoch) for epoch in draw.epochs.tolist()])) % len(self)
        steps = self.starts.start + windows[:, None] + np.arange(length + self.config.horizon)[:, None]
        # Clipped, because a window to predict from has no future.
        readings = values.reshape(-1, values.shape[2]).take(steps * sensors + np.arange(sensors), axis=0, mode="clip")
        if self.jitter:
            noise = [
                torch.randn(sensors, generator=torch.Generator().manual_seed(seed)) for seed in draw.seeds.tolist()
            ]
            readings *= 1 + self.jitter * torch.stack(noise).clamp(-3, 3).numpy()[:, None, :, None]
        inputs, truth = readings[:, :length].take(self._inputs, 3), readings[:, length:].take(self._outputs, 3)
        gaps, unknown = np.isnan(inputs), np.isnan(truth)
        arrays = {
            "inputs": np.where(gaps, self._filler, (inputs - self._mean) / self._std),
            "observed": ~gaps,
            "time_of_day": np.broadcast_to(self._time_of_day[steps[:, :length]], inputs.shape[:3]).copy(),
            "weekday": np.broadcast_to(self._weekday[steps[:, :length]], inputs.shape[:3]).copy(),
            "truth": np.where(unknown, np.float32(0), truth),
            "scored": ~unknown,
            "window": draw.indices.copy(),
        }
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _offset(self, epoch: int) -> Integers:
        if epoch not in self._offsets:
            random = np.random.RandomState([(self.pair_seed or 0) % 2**32, epoch])
            self._offsets = {k: v for k, v in self._offsets.items() if k == epoch - 1}
            self._offsets[epoch] = random.randint(len(self), size=self.series.values.shape[1:2], dtype=np.int64)
        return self._offsets[epoch]
