"""Windows of a series in raw units, and the gaps that are made up in them or filled."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from accel_trainer import BatchDataset, Draw
from accel_trainer.tasks.traffic.config import SeriesConfig
from accel_trainer.tasks.traffic.data.features import Features
from accel_trainer.tasks.traffic.data.holidays import is_a_holiday
from accel_trainer.tasks.traffic.series import DAY_MS, Booleans, Floats, Integers, Series

#: Of the windows with simulated gaps, the shares whose feed is late, and that are silent. The rest have scattered gaps.
LATE_SHARE = 0.5
SILENT_SHARE = 0.25
MEAN_STEPS_LATE = 2.0
#: At this share of the rate of gaps, all sensors of an example are late together.
ALL_LATE_SHARE = 0.25
#: And at this share, the days before are absent, as they are from a short file.
NO_DAYS_BEFORE_SHARE = 0.5

#: In filling a gap, a reading counts this much less for each step that it is away.
FILL_FADING = 0.5
#: What is usual at that time counts as much as a reading so many steps away.
FILL_REACH = 12

_MAX_JITTER_DEVIATIONS = 3

Arrays = dict[str, NDArray[Any]]


# Gaps


class Gaps(NamedTuple):
    in_window: Booleans  # (batch, steps, sensors)
    days_before: Booleans  # (batch, sensors): all of them are absent.


def simulate_gaps(seeds: list[int], steps: int, sensors: int, rate: float) -> Gaps:
    """Draw gaps for a batch. `rate` is the share of (example, sensor) pairs that get any in their window."""
    drawn = np.stack([np.random.default_rng(seed).random((steps + 4, sensors), np.float32) for seed in seeds])
    by_step = drawn[:, :steps]
    kind, severity, days_before, shared = np.split(drawn[:, steps:], 4, axis=1)
    kind = kind / rate

    from_the_end = np.arange(steps, 0, -1)[:, None]
    is_late = (kind < LATE_SHARE) | (shared[..., :1] < ALL_LATE_SHARE * rate)
    is_silent = (kind >= LATE_SHARE) & (kind < LATE_SHARE + SILENT_SHARE)
    is_patchy = (kind >= LATE_SHARE + SILENT_SHARE) & (kind < 1)
    steps_late = 1 - (MEAN_STEPS_LATE - 0.5) * np.log1p(-severity)
    in_window = (is_late & (from_the_end <= steps_late)) | is_silent | (is_patchy & (by_step < 0.6 * severity))

    long_silent = is_silent & (severity < 0.5)
    return Gaps(in_window, ((days_before < NO_DAYS_BEFORE_SHARE * rate) | long_silent)[:, 0])


def fill_weights(steps: int) -> Tensor:
    """How much each step counts in filling a gap at each other: (steps, steps)."""
    distance = (torch.arange(steps) - torch.arange(steps)[:, None]).abs()
    return torch.where(distance <= 2 * FILL_REACH, FILL_FADING**distance, 0.0)


def fill_gaps(readings: Tensor, observed: Tensor, usual: Tensor, weights: Tensor) -> Tensor:
    """Put each gap as far from `usual` as the readings near it are. Readings are (batch, steps, sensors, channels)."""
    deviations = torch.where(observed, readings - usual, 0.0)
    totals = weights @ deviations.flatten(2)
    counts = weights @ observed.flatten(2).float()
    guess = usual + (totals / (counts + FILL_FADING**FILL_REACH)).view_as(usual)
    return torch.where(observed, readings, guess)


# Windows


@dataclass(frozen=True)
class Variation:
    """What training does to its windows."""

    #: With one, each sensor of an example comes from its own time. An epoch still has each pair once.
    pair_seed: int | None = None
    jitter: float = 0.0
    gap_rate: float = 0.0
    windows_per_example: int = 1
    takes_one_sensor: bool = False  # For a pretrained forecaster, which is far larger than the others.


class Windows(BatchDataset):
    """An example is a window, or in training perhaps several. Only the batch that is asked for is ever gathered.

    A batch holds nothing that is unknown at a window's origin, but for its `truth`, and `scored` which masks that.

    | Key      | Shape                                             | Holds                      |
    | readings | (batch, input steps, sensors, input channels)     | NaN for gaps               |
    | time     | (batch, all steps, 1), or with pairs sensors      | the local clock, as ms     |
    | earlier  | (batch, days before, all steps, sensors, outputs) | the same times on each day |
    | past     | (batch, input steps, sensors, columns)            | covariates                 |
    | future   | (batch, all steps, sensors, columns)              | covariates                 |
    | history  | (batch, history, sensors, outputs)                | for a pretrained model     |
    | holiday  | (batch, history + horizon)                        | 1 on holidays, likewise    |
    """

    def __init__(
        self,
        series: Series,
        starts: range,
        config: SeriesConfig,
        features: Features,
        variation: Variation | None = None,
    ) -> None:
        self.series = series
        self.starts = starts
        self.config = config
        self.features = features
        self.variation = variation or Variation()
        self._sensors = series.values.shape[1]
        self._steps_before = [same_time_before(series, days) for days in features.all_days_before]
        self._history = features.history if variation is None or variation.takes_one_sensor else 0
        self._holidays = is_a_holiday(features.region, series.clock) if features.region and self._history else None
        self._past = [series.covariates[column.name].values for column in features.past]
        self._future = [series.covariates[column.name].values for column in features.future]

    def __len__(self) -> int:
        return math.ceil(len(self.starts) / self.variation.windows_per_example)

    def batch(self, draw: Draw) -> dict[str, Tensor]:
        if self.variation.takes_one_sensor:
            return _as_batch(self._of_one_sensor_each(draw))
        draw = self._of_windows(draw)
        arrays = self._gather(self._with_pairs(draw))
        if self.variation.jitter:
            self._jitter(arrays, draw)
        if self.variation.gap_rate:
            self._make_gaps(arrays, draw)
        return _as_batch(arrays)

    def at(self, windows: Integers) -> dict[str, Tensor]:
        """The batch of the given windows, without any variation."""
        return _as_batch(self._gather(windows[:, None]))

    def _of_one_sensor_each(self, draw: Draw) -> Arrays:
        arrays = self._gather(draw.indices[:, None])
        sensors = (draw.seeds % np.uint64(self._sensors)).astype(np.int64)[:, None, None, None]
        return arrays | {
            name: np.take_along_axis(arrays[name], sensors, 2) for name in ("readings", "truth", "history")
        }

    def _of_windows(self, draw: Draw) -> Draw:
        """Turn a draw of examples into one of their windows, which lie far apart. The last few wrap round."""
        each = np.arange(self.variation.windows_per_example)
        return replace(
            draw,
            indices=(draw.indices[:, None] + len(self) * each).ravel() % len(self.starts),
            epochs=draw.epochs.repeat(len(each)),
            seeds=(draw.seeds[:, None] + each.astype(np.uint64)).ravel(),
        )

    def _with_pairs(self, draw: Draw) -> Integers:
        """The drawn windows as (batch, 1) or, if pairs are sampled, with one for each sensor: (batch, sensors)."""
        seed = self.variation.pair_seed
        if seed is None:
            return draw.indices[:, None]
        offsets = [_pair_offsets(seed, epoch, len(self.starts), self._sensors) for epoch in draw.epochs.tolist()]
        return (draw.indices[:, None] + np.stack(offsets)) % len(self.starts)

    def _gather(self, windows: Integers) -> Arrays:
        """The arrays of a batch, from its windows: (batch, 1 or sensors)."""
        length = self.config.input_length
        steps = (
            self.starts.start + self.starts.step * windows[:, None] + np.arange(length + self.config.horizon)[:, None]
        )
        outputs = self.config.output_channels
        arrays: Arrays = {
            "readings": self._readings(steps[:, :length], self.config.input_channels),
            "truth": self._readings(steps[:, length:], outputs),
            "time": self.series.clock[steps],
        }
        if self._steps_before:
            before = np.stack([steps_before[steps] for steps_before in self._steps_before], axis=1)
            # When the clocks go forward, the same time a day before may be after the origin.
            is_known = (before >= 0) & (before < steps[:, None, length : length + 1])
            arrays["earlier"] = np.where(is_known[..., None], self._readings(before, outputs), np.float32(np.nan))
        if self._history:
            around = steps[:, length : length + 1] + np.arange(-self._history, self.config.horizon)[:, None]
            before = around[:, : self._history]
            arrays["history"] = np.where(
                (before >= 0)[..., None], self._readings(before.clip(0), outputs), np.float32(np.nan)
            )
            if self._holidays is not None:
                arrays["holiday"] = np.where(around >= 0, self._holidays[around.clip(0)], np.nan)[..., 0].astype(
                    np.float32
                )
        if self._past:
            arrays["past"] = self._covariates(self._past, steps[:, :length])
        if self._future:
            arrays["future"] = self._covariates(self._future, steps)
        return arrays

    def _readings(self, steps: Integers, channels: tuple[int, ...]) -> Floats:
        """The readings at `steps`, which is (..., 1 or sensors), as (..., sensors, channels)."""
        values = self.series.values
        rows = steps * self._sensors + np.arange(self._sensors)
        return values.take(rows[..., None] * values.shape[2] + channels)

    def _covariates(self, columns: list[Floats], steps: Integers) -> Floats:
        by_sensor = [np.broadcast_to(column, (len(column), self._sensors)) for column in columns]
        return np.stack([column[steps, np.arange(self._sensors)] for column in by_sensor], axis=3)

    def _jitter(self, arrays: Arrays, draw: Draw) -> None:
        """Scale the readings by a random factor around 1 for each example and sensor."""
        generators = (torch.Generator().manual_seed(seed) for seed in draw.seeds.tolist())
        noise = torch.stack([torch.randn(self._sensors, generator=generator) for generator in generators])
        noise = noise.clamp(-_MAX_JITTER_DEVIATIONS, _MAX_JITTER_DEVIATIONS)
        gains = 1 + self.variation.jitter * noise.numpy()[:, None, :, None]
        arrays["readings"] *= gains
        arrays["truth"] *= gains
        if "earlier" in arrays:
            arrays["earlier"] *= gains[:, None]

    def _make_gaps(self, arrays: Arrays, draw: Draw) -> None:
        made = simulate_gaps(draw.seeds.tolist(), self.config.input_length, self._sensors, self.variation.gap_rate)
        arrays["readings"][made.in_window] = np.nan
        if "past" in arrays:
            arrays["past"][made.in_window] = np.nan
        if "earlier" in arrays:
            np.moveaxis(arrays["earlier"], 3, 1)[made.days_before] = np.nan


@functools.lru_cache(maxsize=2)  # One batch may span two epochs.
def _pair_offsets(seed: int, epoch: int, windows: int, sensors: int) -> Integers:
    """By how many windows each sensor is shifted throughout an epoch: (sensors,)."""
    return np.random.RandomState([seed % 2**32, epoch]).randint(windows, size=sensors, dtype=np.int64)


def _as_batch(arrays: Arrays) -> dict[str, Tensor]:
    batch = {name: torch.from_numpy(array) for name, array in arrays.items()}
    batch["scored"] = ~batch["truth"].isnan()
    batch["truth"] = batch["truth"].nan_to_num()
    return batch


def same_time_before(series: Series, days: int) -> Integers:
    """For each step, the one whose wall clock is so many days earlier, or -1."""
    wanted = series.clock - days * DAY_MS
    order = np.argsort(series.clock, kind="stable")
    found = order[np.searchsorted(series.clock, wanted, sorter=order)]
    return np.where(series.clock[found] == wanted, found, -1)
