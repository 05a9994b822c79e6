"""Splitting a series, scaling it, and serving windows of it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from accel_trainer import BatchDataset, Draw, Split, UsageError
from accel_trainer.tasks.traffic.config import SeriesConfig
from accel_trainer.tasks.traffic.series import Floats, Integers, Series, time_of_day, weekday

# A product that should be whole, such as 100 * 0.29, may fall just short.
_ROUNDING_MARGIN = 1e-9
_MAX_JITTER_DEVIATIONS = 3


def split_windows(steps: int, config: SeriesConfig) -> dict[Split, range]:
    """The first step of each window in each split. A split whose share is zero is left out."""
    span = config.input_length + config.horizon
    total = sum(config.split)
    train, val, test = [share / total for share in config.split]
    if config.split_by == "windows":
        windows = max(0, steps - span + 1)
        val_start = round(windows * train)
        test_start = min(windows, val_start + round(windows * val)) if test else windows
        parts = [range(val_start), range(val_start, test_start), range(test_start, windows)]
    else:
        val_start = steps - int(steps * (val + test) + _ROUNDING_MARGIN)
        test_start = steps - int(steps * test + _ROUNDING_MARGIN)
        cuts = [(0, val_start), (val_start, test_start), (test_start, steps)]
        parts = [range(start, stop - span + 1) for start, stop in cuts]

    names: tuple[Split, ...] = ("train", "val", "test")
    splits = {}
    for name, starts, share in zip(names, parts, config.split, strict=True):
        if not share:
            continue
        if not starts:
            raise UsageError(
                f"{config.path} is too short to split: its {steps} steps leave no {name} window of "
                f"{config.input_length} + {config.horizon} steps. Give more data, or a shorter --data.input-length or "
                "--data.horizon."
            )
        splits[name] = starts
    return splits


@dataclass
class Scaler:
    """One mean and one deviation for each channel, over all sensors."""

    mean: list[float]
    std: list[float]

    @classmethod
    def fit(cls, values: Floats) -> Self:
        """`values` is (steps, sensors, channels) of the training span, NaN where missing."""
        means = []
        deviations = []
        for channel in np.moveaxis(values, 2, 0):
            observed = channel[~np.isnan(channel)]
            if observed.size:
                means.append(float(observed.mean(dtype=np.float64)))
                deviations.append(float(observed.std(dtype=np.float64)) or 1.0)
            else:
                means.append(0.0)
                deviations.append(1.0)
        return cls(means, deviations)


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
        self.series = series
        self.starts = starts
        self.config = config
        self.pair_seed = pair_seed
        self.jitter = jitter
        self._sensors = series.values.shape[1]
        self._input_channels = list(config.input_channels)
        self._output_channels = list(config.output_channels)
        self._mean = np.array(scaler.mean, np.float32)[self._input_channels]
        self._std = np.array(scaler.std, np.float32)[self._input_channels]
        # A gap looks as it does in the files that mark gaps with zero. Where zero is a count, it looks like the mean.
        self._filler = -self._mean / self._std if config.zero_is_missing else np.zeros_like(self._mean)
        self._time_of_day = time_of_day(series.clock)
        self._weekday = np.array(weekdays)[weekday(series.clock)]
        self._offsets_by_epoch: dict[int, Integers] = {}

    def __len__(self) -> int:
        return len(self.starts)

    def batch(self, draw: Draw) -> dict[str, Tensor]:
        """Scaled `inputs` and raw `truth` with their masks, (batch, steps, sensors, channels), and the clock."""
        steps = self._steps(draw)
        readings = self._readings(steps)
        if self.jitter:
            readings *= self._gains(draw)

        length = self.config.input_length
        inputs = readings[:, :length].take(self._input_channels, 3)
        truth = readings[:, length:].take(self._output_channels, 3)
        input_gaps = np.isnan(inputs)
        truth_gaps = np.isnan(truth)
        input_steps = steps[:, :length]
        clock_shape = inputs.shape[:3]
        arrays = {
            "inputs": np.where(input_gaps, self._filler, (inputs - self._mean) / self._std),
            "observed": ~input_gaps,
            "time_of_day": np.broadcast_to(self._time_of_day[input_steps], clock_shape).copy(),
            "weekday": np.broadcast_to(self._weekday[input_steps], clock_shape).copy(),
            "truth": np.where(truth_gaps, np.float32(0), truth),
            "scored": ~truth_gaps,
            "window": draw.indices.copy(),
        }
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _steps(self, draw: Draw) -> Integers:
        """Where in the series the examples are: (batch, input and horizon steps, 1), or with pairs (..., sensors)."""
        windows = draw.indices[:, None]
        if self.pair_seed is not None:
            offsets = np.stack([self._offsets(self.pair_seed, epoch) for epoch in draw.epochs.tolist()])
            windows = (windows + offsets) % len(self)
        within_window = np.arange(self.config.input_length + self.config.horizon)
        return self.starts.start + windows[:, None] + within_window[:, None]

    def _offsets(self, seed: int, epoch: int) -> Integers:
        """By how many windows each sensor is shifted throughout this epoch: (sensors,)."""
        if epoch not in self._offsets_by_epoch:
            # The epoch before is kept, since one batch may span both.
            kept = {other: offsets for other, offsets in self._offsets_by_epoch.items() if other == epoch - 1}
            random = np.random.RandomState([seed % 2**32, epoch])
            kept[epoch] = random.randint(len(self), size=(self._sensors,), dtype=np.int64)
            self._offsets_by_epoch = kept
        return self._offsets_by_epoch[epoch]

    def _readings(self, steps: Integers) -> Floats:
        """(batch, steps, sensors, channels)."""
        values = self.series.values
        by_step_and_sensor = values.reshape(-1, values.shape[2])
        rows = steps * self._sensors + np.arange(self._sensors)
        # Clipped, because a window to predict from has no future.
        return by_step_and_sensor.take(rows, axis=0, mode="clip")

    def _gains(self, draw: Draw) -> Floats:
        """A random factor around 1 for each example and sensor: (batch, 1, sensors, 1)."""
        generators = (torch.Generator().manual_seed(seed) for seed in draw.seeds.tolist())
        noise = torch.stack([torch.randn(self._sensors, generator=generator) for generator in generators])
        noise = noise.clamp(-_MAX_JITTER_DEVIATIONS, _MAX_JITTER_DEVIATIONS)
        return 1 + self.jitter * noise.numpy()[:, None, :, None]
