"""Which windows are for training, validation and testing."""

import numpy as np
from numpy.typing import NDArray

from accel_trainer import SPLITS, Split, UsageError
from accel_trainer.tasks.traffic.config import SeriesConfig

# A product that should be whole, such as 100 * 0.29, may fall just short.
_ROUNDING_MARGIN = 1e-9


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


def truth_steps(starts: range, config: SeriesConfig) -> range:
    """The steps that those windows forecast."""
    return range(starts.start + config.input_length, starts[-1] + config.input_length + config.horizon)


def _of_a_fold(parts: list[range], fold: tuple[int, int], horizon: int) -> list[range]:
    """Validation keeps its length, and moves up. A split's truths all lie before the next one's first origin."""
    _, val, test = parts
    number, folds = fold
    test = test[(number - 1) * len(test) // folds : number * len(test) // folds]
    val_stop = test.start - (horizon - 1)
    val = range(max(0, val_stop - len(val)), val_stop)
    train = range(val.start - (horizon - 1) if val else val_stop)
    return [train, val, test]


def unseen_windows(starts: range, is_seen: NDArray[np.bool_], config: SeriesConfig) -> range:
    """The longest run of those windows that forecast no step that `is_seen`. Such steps may still be their inputs."""
    seen_before = np.concatenate([[0], is_seen.cumsum()])
    first_truths = np.asarray(starts) + config.input_length
    is_spoilt = seen_before[first_truths + config.horizon] > seen_before[first_truths]
    bounds = np.concatenate([[-1], np.flatnonzero(is_spoilt), [len(starts)]])
    longest = int(np.diff(bounds).argmax())
    return starts[bounds[longest] + 1 : bounds[longest + 1]]
