"""Which steps of a series some weights were trained on: by their times if both have those, or by the readings."""

import numpy as np
from numpy.typing import NDArray

from accel_trainer.common.splits import Anchors, Keys, TrainedOn
from accel_trainer.tasks.traffic.series import DAY_MS, Floats, Integers, Series, in_pieces

PASSAGE_STEPS = 48
MOST_PASSAGES = 2**18
MOST_SENSORS = 256


def with_training(record: TrainedOn, series: Series, steps: int) -> TrainedOn:
    """`record`, with the first `steps` of `series` too."""
    anchors = Anchors.of(_step_keys(series)[:steps], PASSAGE_STEPS, share=min(1, MOST_PASSAGES / steps))
    some_sensors = slice(None, None, len(series.sensors) // MOST_SENSORS + 1)
    return record.with_passages(anchors).with_examples(
        _day_keys(series.values[:steps, some_sensors], series.clock[:steps])
    )


def seen_steps(series: Series, spans: list[list[int]], record: TrainedOn) -> NDArray[np.bool_]:
    is_seen = np.zeros(len(series.clock), bool)
    if series.stamped and spans:
        for first, last in spans:
            is_within = (first <= series.clock) & (series.clock <= last)
            days = _day_keys(series.values[is_within], series.clock[is_within])
            has_no_whole_day = is_within.sum() * series.interval < 2 * DAY_MS
            if has_no_whole_day or record.has(days, days).any():  # Otherwise they are other readings of those times.
                is_seen |= is_within
    elif len(record.passages):
        is_seen[:] = True
        for start, stop in record.unseen_spans(_step_keys(series), PASSAGE_STEPS):
            is_seen[start:stop] = False
    return is_seen


def _day_keys(values: Floats, clock: Integers) -> Keys:
    """One for each day of each sensor that has readings then."""
    days, starts = np.unique(clock // DAY_MS, return_index=True)
    keys = [np.zeros(0, np.uint64)]
    for day, readings in zip(days.tolist(), np.split(values, starts[1:]), strict=False):
        sums = np.nan_to_num(readings).view(np.uint32).sum((0, 2), dtype=np.uint64)
        keys.append(sums[sums > 0] << np.uint64(16) ^ np.uint64(day % 2**16))
    return np.concatenate(keys)


def _step_keys(series: Series) -> NDArray[np.int64]:
    """The same for a step's readings in any order of sensors."""
    bits = (np.nan_to_num(piece).view(np.uint32) for piece in in_pieces(series.values))
    return np.concatenate([each.sum((1, 2), dtype=np.int64) for each in bits])
