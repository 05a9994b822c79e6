"""From timestamps to places on a regular grid, across time zones and daylight saving."""

import logging
from dataclasses import dataclass
from typing import NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from accel_trainer import UsageError, counted
from accel_trainer.tasks.traffic.config import interval_ms
from accel_trainer.tasks.traffic.readers.reading import Reading
from accel_trainer.tasks.traffic.readers.timestamps import Place, Stamps, parse_times, to_milliseconds
from accel_trainer.tasks.traffic.series import (
    DAY_MS,
    HOUR_MS,
    MINUTE_MS,
    SECOND_MS,
    Booleans,
    Integers,
    show_interval,
    show_time,
)

log = logging.getLogger(__name__)

#: One zone for each of the common rules of daylight saving, as they look on a wall clock.
RULES = (
    "America/New_York",
    "Europe/London",
    "Europe/Berlin",
    "Europe/Helsinki",
    "Australia/Sydney",
    "Pacific/Auckland",
)
#: In an hour that comes twice, half of the rows are repeats. Some may be absent.
MIN_REPEATED_SHARE = 0.4

# A grid this many times longer than the times on it comes from a wrong date or interval, not from outages.
MAX_STRETCH = 50
#: A time may be this share of a step off the grid. Loggers stamp a little late.
MAX_STRAY = 0.2
#: Besides the commonest gap, one may be the interval if it makes up this share of the gaps.
FREQUENT_GAP_SHARE = 0.1
#: And a round length may be, if it is within this share of the median gap.
ROUNDING_TOLERANCE = 0.1
SHORTEST_MONTH_MS = 28 * DAY_MS


# Time zones and daylight saving


class RowKeys(NamedTuple):
    """What tells apart rows of the same time."""

    sensors: Integers  # In a wide table, a number for each file's set of columns.
    readings: NDArray[np.floating]  # (rows, columns)


class Times(NamedTuple):
    clock: Integers  # The local wall clock of each row.
    instants: Integers  # The same on a clock that is never put forward or back.
    in_utc: bool  # Whether that clock is known to be UTC.


class _Changes(NamedTuple):
    """Hours of the wall clock, by their beginning."""

    doubled: Integers
    skipped: Integers


def _resolve_zone(stamps: Stamps, rows: RowKeys, zone: str | None, place: Place) -> Times:
    if zone is not None:
        return _in_zone(stamps, rows, zone, place)
    if stamps.offsets is not None:
        return Times(stamps.clock, stamps.clock - stamps.offsets, in_utc=True)
    return Times(stamps.clock, _undo_clock_changes(stamps.clock, rows), in_utc=False)


def _is_repeat(clock: Integers, sensor_of_row: Integers) -> Booleans:
    """Whether a sensor has had this time before, going by the file's order, which may be newest first."""
    newest_first = (clock[1:] < clock[:-1]).sum() > (clock[1:] > clock[:-1]).sum()
    order = np.lexsort((sensor_of_row, clock))[:: -1 if newest_first else 1]  # A hash table would take far more memory.
    is_repeat = np.zeros(len(clock), bool)
    is_repeat[order[1:]] = (np.diff(clock[order]) == 0) & (np.diff(sensor_of_row[order]) == 0)
    return is_repeat


def _is_in_second_hour(clock: Integers, rows: RowKeys, comes_twice: Booleans) -> Booleans:
    """Which of the rows whose time `comes_twice` are in the second such hour.

    Where a file repeats rows at other times too, a copy is only a copy.
    """
    is_repeat = _is_repeat(clock, rows.sensors)
    if not (is_repeat & ~comes_twice).any():
        return is_repeat & comes_twice
    doubtful = pd.DataFrame(rows.readings[comes_twice])
    doubtful = doubtful.assign(time=clock[comes_twice], sensor=rows.sensors[comes_twice])
    copies = doubtful.groupby(list(doubtful), dropna=False).ngroup().to_numpy()
    is_second = np.zeros_like(is_repeat)
    is_second[comes_twice] = pd.Series(is_repeat[comes_twice]).groupby(copies).transform("all")
    return is_second


def _in_zone(stamps: Stamps, rows: RowKeys, name: str, place: Place) -> Times:
    try:
        zone = ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise UsageError(f"--data.timezone {name}: unknown zone. Use a name such as America/Los_Angeles.") from None
    clock, offsets = stamps
    if offsets is not None:
        instants = clock - offsets
        local = pd.to_datetime(instants, unit="ms", utc=True).tz_convert(zone)
        return Times(to_milliseconds(local.tz_localize(None)), instants, in_utc=True)

    is_second = _is_in_second_hour(clock, rows, _comes_twice(clock, name))
    local = pd.to_datetime(clock, unit="ms").tz_localize(zone, ambiguous=~is_second, nonexistent="NaT")
    if local.isna().any():
        row = int(local.isna().argmax())
        raise UsageError(f"{place(row)}: {show_time(clock[row])} never happened in {name}. Check --data.timezone.")
    return Times(clock, to_milliseconds(local.tz_convert(None)), in_utc=True)


def _comes_twice(clock: Integers, zone: str) -> Booleans:
    return pd.to_datetime(clock, unit="ms").tz_localize(zone, ambiguous="NaT", nonexistent="shift_forward").isna()


def _never_comes(clock: Integers, zone: str) -> Booleans:
    in_summer = np.ones(len(clock), bool)
    return pd.to_datetime(clock, unit="ms").tz_localize(zone, ambiguous=in_summer, nonexistent="NaT").isna()


def _undo_clock_changes(clock: Integers, rows: RowKeys) -> Integers:
    """Even time from a wall clock without a zone."""
    instants = clock.copy()
    times = np.unique(clock)
    if len(times) < 3:
        return instants
    interval = int(np.median(np.diff(times)))
    if interval > HOUR_MS:
        return instants

    is_repeat = _is_repeat(clock, rows.sensors)
    hour_of_row = clock // HOUR_MS * HOUR_MS
    seen = _Changes(_doubled_hours(hour_of_row, is_repeat), _skipped_hours(times, interval))
    changes = _by_real_rules(seen, times)
    is_second = _is_in_second_hour(clock, rows, np.isin(hour_of_row, changes.doubled))
    for hour in np.unique(hour_of_row[is_second]):
        after_the_change = (hour_of_row > hour) | ((hour_of_row == hour) & is_second)
        instants[after_the_change] += HOUR_MS
        log.info("The hour from %s comes twice, and is read as the end of daylight saving.", show_time(hour))
    for hour in changes.skipped:
        instants[clock > hour] -= HOUR_MS
        log.info("The hour from %s is absent, and is read as the start of daylight saving.", show_time(hour))
    return instants


def _by_real_rules(seen: _Changes, times: Integers) -> _Changes:
    """The changes that one zone's rules explain.

    Absent hours count only if they explain them all, as chance would not.
    """
    none = seen.doubled[:0]
    best = _Changes(none, none)
    if not len(seen.doubled) and not len(seen.skipped):
        return best
    for zone in RULES:
        if _never_comes(times, zone).any():
            continue
        doubled = seen.doubled[_comes_twice(seen.doubled, zone)]
        skipped = seen.skipped if _never_comes(seen.skipped, zone).all() else none
        if len(doubled) + len(skipped) > len(best.doubled) + len(best.skipped):
            best = _Changes(doubled, skipped)
    return best


def _doubled_hours(hour_of_row: Integers, is_repeat: Booleans) -> Integers:
    """Repeats that go on into a neighbouring hour are duplicated rows, and no change of the clocks."""
    repeated_share = pd.Series(is_repeat).groupby(hour_of_row).mean()
    with_repeats = repeated_share.index[repeated_share > 0]
    hours = repeated_share.index[repeated_share > MIN_REPEATED_SHARE]
    alone = ~(hours - HOUR_MS).isin(with_repeats) & ~(hours + HOUR_MS).isin(with_repeats)
    return hours[alone].to_numpy()


def _skipped_hours(times: Integers, interval: int) -> Integers:
    """The whole hours that are absent from `times`, which are distinct and in order."""
    gap_starts = times[:-1][np.diff(times) == interval + HOUR_MS] + interval
    return gap_starts[gap_starts % HOUR_MS == 0]


# The grid


@dataclass
class Grid:
    steps: Integers  # For each row of the table.
    clock: Integers  # For each step.
    interval: int
    end_instant: int | None


class _Snapped(NamedTuple):
    steps: Integers  # The nearest to each time, from 0.
    stray: Booleans  # Whether the time is too far from it.


def to_grid(column: pd.Series, rows: RowKeys, reading: Reading, place: Place) -> Grid:
    config = reading.config
    stamps = parse_times(column, config.date_order, place)
    clock, instants, in_utc = _resolve_zone(stamps, rows, config.timezone, place)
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
    """Refuse a nearly empty grid. `present` are the steps with a row, in order, and `first_rows` has one for each."""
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
    places, times = pd.factorize(instants)  # A long table has each time in many rows.
    elapsed = times - times.min()
    # The grid lies at the circular mean of where in a step the times fall.
    phase = elapsed % interval / interval
    centre = np.angle((np.bincount(places) * np.exp(2j * np.pi * phase)).sum()) / (2 * np.pi)
    exact = elapsed / interval - centre
    nearest = np.rint(exact).astype(np.int64)
    return _Snapped(steps=(nearest - nearest.min())[places], stray=(np.abs(exact - nearest) > MAX_STRAY)[places])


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
