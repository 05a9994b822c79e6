"""Which steps of a series some weights were trained on: by their times if both have those, or by the readings."""

import itertools

import numpy as np
from numpy.typing import NDArray

from accel_trainer.common.splits import Anchors, Keys, TrainedOn, example_seeds
from accel_trainer.tasks.traffic.series import DAY_MS, Floats, Integers, Series, in_pieces

PASSAGE_STEPS = 48
MOST_PASSAGES = 2**18
MOST_SENSORS = 256
BLOCK_STEPS = 24
#: A sensor is one that was trained on if this share of its blocks are.
KNOWN_SHARE = 0.25


def with_training(record: TrainedOn, series: Series, steps: int) -> TrainedOn:
    """`record`, with the first `steps` of `series` too."""
    anchors = Anchors.of(_step_keys(series)[:steps], PASSAGE_STEPS, share=min(1, MOST_PASSAGES / steps))
    some_sensors = slice(None, None, len(series.sensors) // MOST_SENSORS + 1)
    blocks = _block_keys(series.values[:steps, some_sensors], series.clock[:steps], series.interval)
    return record.with_passages(anchors).with_examples(blocks[blocks > 0])


def seen_steps(series: Series, spans: list[list[int]], record: TrainedOn) -> NDArray[np.bool_]:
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
    """(blocks, sensors): a hash of each sensor's readings in each day or longer block. It is 0 if there are none."""
    _, starts = np.unique(clock // max(DAY_MS, BLOCK_STEPS * interval), return_index=True)
    weights = example_seeds(0, "time", clock) | np.uint64(1)
    keys = np.zeros((len(starts), values.shape[1]), np.uint64)
    for block, (start, stop) in enumerate(itertools.pairwise([*starts, len(clock)])):
        keys[block] = weights[start:stop] @ np.nan_to_num(values[start:stop]).view(np.uint32).sum(2, dtype=np.uint64)
    return keys


def _step_keys(series: Series) -> NDArray[np.int64]:
    """The same for a step's readings in any order of sensors."""
    bits = (np.nan_to_num(piece).view(np.uint32) for piece in in_pieces(series.values))
    return np.concatenate([each.sum((1, 2), dtype=np.int64) for each in bits])
