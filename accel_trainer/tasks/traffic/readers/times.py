"""From a column of timestamps to places on a regular grid."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from accel_trainer import UsageError, counted
from accel_trainer.tasks.traffic.config import interval_ms
from accel_trainer.tasks.traffic.readers.reading import Reading
from accel_trainer.tasks.traffic.readers.timestamps import Place, parse_times
from accel_trainer.tasks.traffic.readers.zones import RowKeys, resolve_zone
from accel_trainer.tasks.traffic.series import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS, Integers, show_interval, show_time

log = logging.getLogger(__name__)

# A grid this many times longer than the times on it comes from a wrong date or interval, not from outages.
MAX_STRETCH = 50
#: A time may be this share of a step off the grid. Loggers stamp a little late.
MAX_STRAY = 0.2
#: Besides the commonest gap, one may be the interval if it makes up this share of the gaps.
FREQUENT_GAP_SHARE = 0.1
#: And a round length may be, if it is within this share of the median gap.
ROUNDING_TOLERANCE = 0.1
SHORTEST_MONTH_MS = 28 * DAY_MS


@dataclass
class Grid:
    steps: Integers  # For each row of the table.
    clock: Integers  # For each step.
    interval: int
    end_instant: int | None


class _Snapped(NamedTuple):
    steps: Integers  # The nearest to each time, from 0.
    stray: NDArray[np.bool_]  # Whether the time is too far from it.


def to_grid(column: pd.Series, rows: RowKeys, reading: Reading, place: Place) -> Grid:
    config = reading.config
    stamps = parse_times(column, config.date_order, place)
    clock, instants, in_utc = resolve_zone(stamps, rows, reading, place)
    if (clock % DAY_MS == clock[0] % DAY_MS).all():  # Days are even on the wall clock, though some have 23 hours.
        instants = clock
        in_utc = False

    interval = interval_ms(config.interval) if config.interval else _guess_interval(instants, reading.interval)
    steps, stray = _snap(instants, interval)
    if stray.any():
        row = int(stray.argmax())
        if interval >= SHORTEST_MONTH_MS:
            raise UsageError(
                f"{place(row)}: the readings are by calendar month or longer, and those differ in length. The "
                "forecaster needs equal steps, of up to some weeks. Give daily or weekly readings."
            )
        raise UsageError(
            f"{place(row)}: {show_time(clock[row])} is off the grid of one reading every {show_interval(interval)}. "
            "Resample the readings, or give the right --data.interval."
        )
    present, first_rows = np.unique(steps, return_index=True)
    _check_gaps(present, first_rows, clock, interval, place)

    all_steps = np.arange(present[-1] + 1)
    regular = _origin(instants, steps, interval) + all_steps * interval
    # A step without a row is as far from UTC as the last step that has one.
    last_present = np.searchsorted(present, all_steps, "right") - 1
    offsets = (clock - instants)[first_rows][last_present]
    return Grid(steps, regular + offsets, interval, end_instant=int(regular[-1]) if in_utc else None)


def _check_gaps(present: Integers, first_rows: Integers, clock: Integers, interval: int, place: Place) -> None:
    """`present` are the steps that have a row, in order, and `first_rows` has one row for each."""
    if present[-1] > MAX_STRETCH * len(present):
        longest = int(np.diff(present).argmax())
        before = first_rows[longest]
        after = first_rows[longest + 1]
        suspect = before if longest < len(present) / 2 else after  # The side of the gap with fewer steps.
        raise UsageError(
            f"{place(suspect)}: at one reading every {show_interval(interval)}, "
            f"nearly all are missing, most between {show_time(clock[before])} and {show_time(clock[after])}. "
            "Check those dates and --data.interval."
        )
    absent = present[-1] + 1 - len(present)
    if absent:
        log.info("There is no row for %s, whose readings count as missing.", counted(absent, "time step"))


def _origin(instants: Integers, steps: Integers, interval: int) -> int:
    """The instant of step 0. Uneven stamps near round times stand for those times."""
    origins = instants - steps * interval
    origin = int(np.median(origins))
    uneven = np.ptp(origins) > 0
    from_round_time = min(origin % interval, -origin % interval)
    if uneven and from_round_time < interval / 5:
        return round(origin / interval) * interval
    return origin


def _snap(instants: Integers, interval: int) -> _Snapped:
    elapsed = instants - instants.min()
    # The grid lies at the circular mean of where in a step the times fall.
    phase = elapsed % interval / interval
    centre = np.angle(np.exp(2j * np.pi * phase).sum()) / (2 * np.pi)
    exact = elapsed / interval - centre
    nearest = np.rint(exact).astype(np.int64)
    return _Snapped(steps=nearest - nearest.min(), stray=np.abs(exact - nearest) > MAX_STRAY)


def _guess_interval(instants: Integers, trained_interval: int | None) -> int:
    """A frequent gap that fits all times exactly; or a round length that nearly does; or else the commonest gap."""
    times = np.unique(instants)
    if len(times) < 2:
        return trained_interval or DAY_MS
    gaps = np.diff(times)
    lengths, counts = np.unique(gaps, return_counts=True)
    commonest = int(lengths[counts.argmax()])
    frequent = lengths[counts >= FREQUENT_GAP_SHARE * counts.sum()].tolist()
    for interval in (commonest, *frequent):
        if ((times - times[0]) % interval == 0).all():
            return interval

    median = float(np.median(gaps))
    for unit in (HOUR_MS, MINUTE_MS, SECOND_MS):
        interval = round(median / unit) * unit
        if abs(interval - median) < ROUNDING_TOLERANCE * median and not _snap(times, interval).stray.any():
            return interval
    return commonest
