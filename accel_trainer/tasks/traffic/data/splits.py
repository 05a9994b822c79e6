"""Which windows are for training, validation and testing, and which of them can be scored."""

import itertools
import logging
import math

import numpy as np

from accel_trainer import SPLITS, Split, UsageError
from accel_trainer.common.splits import Anchors, Keys, TrainedOn, example_seeds
from accel_trainer.tasks.traffic.config import SeriesConfig
from accel_trainer.tasks.traffic.series import DAY_MS, Booleans, Floats, Integers, Series, in_pieces, show_time

log = logging.getLogger(__name__)

# A product that should be whole, such as 100 * 0.29, may fall just short.
_ROUNDING_MARGIN = 1e-9

#: A split is refused if a smaller share of its steps has any reading.
LEAST_SHARE_OF_STEPS = 0.02
MOSTLY_MISSING = 0.5

MOST_SLOW_FORECASTS = 500  # Of one sensor each, in a split.
FEWEST_WINDOWS = 12

PASSAGE_STEPS = 48
MOST_PASSAGES = 2**18
MOST_SENSORS = 256
BLOCK_STEPS = 24
#: A sensor is one that was trained on if this share of its blocks are.
KNOWN_SHARE = 0.25


# Splitting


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

    if config.fold is not None:
        parts = _of_a_fold(parts, config.fold, config.horizon)

    splits = {}
    for name, starts, share in zip(SPLITS, parts, config.split, strict=True):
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


def with_stride(splits: dict[Split, range], series: Series, stride: int | None, is_slow: bool) -> dict[Split, range]:
    """The splits with only every `stride`th window scored. By default that is all, unless the model `is_slow`."""
    longest = max((len(starts) for split, starts in splits.items() if split != "train"), default=0)
    if stride is None and is_slow:
        least = max(1, longest // max(FEWEST_WINDOWS, MOST_SLOW_FORECASTS // len(series.sensors)))
        a_day = max(1, DAY_MS // series.interval)
        stride = next(each for each in itertools.count(least) if math.gcd(each, a_day) == 1)  # So times of day vary.
    if stride is not None and stride > 1:
        log.info(
            "One window in %d is scored and calibrated on, up to %d a split. Compare only runs of one --data.stride.",
            stride,
            math.ceil(longest / stride),
        )
    return {split: starts if split == "train" else starts[:: stride or 1] for split, starts in splits.items()}


def truth_steps(starts: range, config: SeriesConfig) -> range:
    """The steps that those windows forecast."""
    return range(starts.start + config.input_length, starts[-1] + config.input_length + config.horizon)


def _of_a_fold(parts: list[range], fold: tuple[int, int], horizon: int) -> list[range]:
    """A fold's splits. Validation keeps its length, and a split's truths all precede the next one's first origin."""
    _, val, test = parts
    number, folds = fold
    test = test[(number - 1) * len(test) // folds : number * len(test) // folds]
    val_stop = test.start - (horizon - 1)
    val = range(max(0, val_stop - len(val)), val_stop)
    train = range(val.start - (horizon - 1) if val else val_stop)
    return [train, val, test]


def unseen_windows(starts: range, is_seen: Booleans, config: SeriesConfig) -> range:
    """The longest run of those windows that forecast no step that `is_seen`. Such steps may still be their inputs."""
    seen_before = np.concatenate([[0], is_seen.cumsum()])
    first_truths = np.asarray(starts) + config.input_length
    is_spoilt = seen_before[first_truths + config.horizon] > seen_before[first_truths]
    bounds = np.concatenate([[-1], np.flatnonzero(is_spoilt), [len(starts)]])
    longest = int(np.diff(bounds).argmax())
    return starts[bounds[longest] + 1 : bounds[longest + 1]]


# Splits with too few readings


def check_splits(series: Series, splits: dict[Split, range], config: SeriesConfig, refuses: bool) -> None:
    """Warn of a split that is mostly gaps, and refuse a nearly empty one if `refuses`, as a new run does."""
    observed = series.share_observed(config.output_channels)
    for split, starts in splits.items():
        steps = truth_steps(starts, config)
        truths = observed[steps]
        if truths.mean() >= 1 - MOSTLY_MISSING:
            continue
        finding = f"{config.path}: {1 - truths.mean():.0%} of the {split} split's readings are missing."
        finding += _longest_gap(series.clock, observed > 0, steps)
        if refuses and (truths > 0).mean() < LEAST_SHARE_OF_STEPS:
            raise UsageError(
                f"{finding} Check the dates there and --data.interval, or change --data.split. If zeros are real "
                "counts, add --data.no-zero-is-missing."
            )
        log.warning("%s", finding)


def _longest_gap(clock: Integers, is_observed: Booleans, steps: range) -> str:
    """A sentence on the whole of the gap that takes most of those `steps`, if there is any."""
    bounds = np.concatenate([[-1], np.flatnonzero(is_observed), [len(is_observed)]])
    longest = np.diff(bounds.clip(steps.start - 1, steps.stop)).argmax()
    first = bounds[longest] + 1
    last = bounds[longest + 1] - 1
    if first > last:
        return ""
    return f" The longest gap is from {show_time(clock[first])} to {show_time(clock[last])}."


# Steps that were trained on


def with_trained_steps(record: TrainedOn, series: Series, steps: int) -> TrainedOn:
    """Add the first `steps` of `series` to a record of what was trained on."""
    anchors = Anchors.of(_step_keys(series)[:steps], PASSAGE_STEPS, share=min(1, MOST_PASSAGES / steps))
    some_sensors = slice(None, None, len(series.sensors) // MOST_SENSORS + 1)
    blocks = _block_keys(series.values[:steps, some_sensors], series.clock[:steps], series.interval)
    return record.with_passages(anchors).with_examples(blocks[blocks > 0])


def seen_steps(series: Series, spans: list[list[int]], record: TrainedOn) -> Booleans:
    """Which steps some weights were trained on: by their times if both sides have those, or else by the readings."""
    is_seen = np.zeros(len(series.clock), bool)
    if series.stamped and spans:
        for first, last in spans:
            is_within = (first <= series.clock) & (series.clock <= last)
            blocks = _block_keys(series.values[is_within], series.clock[is_within], series.interval)
            is_too_short_to_tell = len(blocks) < 3
            is_a_known_sensor = record.has(blocks, blocks).sum(0) > KNOWN_SHARE * (blocks > 0).sum(0)
            if is_too_short_to_tell or is_a_known_sensor.any():  # Otherwise they are other readings of those times.
                is_seen |= is_within
    elif len(record.passages):
        is_seen[:] = True
        for start, stop in record.unseen_spans(_step_keys(series), PASSAGE_STEPS):
            is_seen[start:stop] = False
    return is_seen


def _block_keys(values: Floats, clock: Integers, interval: int) -> Keys:
    """A hash of each sensor's readings in each day or longer block, or 0 if there are none: (blocks, sensors)."""
    _, starts = np.unique(clock // max(DAY_MS, BLOCK_STEPS * interval), return_index=True)
    weights = example_seeds(0, "time", clock) | np.uint64(1)
    keys = np.zeros((len(starts), values.shape[1]), np.uint64)
    for block, (start, stop) in enumerate(itertools.pairwise([*starts, len(clock)])):
        keys[block] = weights[start:stop] @ np.nan_to_num(values[start:stop]).view(np.uint32).sum(2, dtype=np.uint64)
    return keys


def _step_keys(series: Series) -> Integers:
    """A key for each step, the same for a step's readings in any order of sensors."""
    bits = (np.nan_to_num(piece).view(np.uint32) for piece in in_pieces(series.values))
    return np.concatenate([each.sum((1, 2), dtype=np.int64) for each in bits])
