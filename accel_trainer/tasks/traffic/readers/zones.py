"""Time zones and daylight saving: from the times in a file to instants, which pass evenly."""

import logging
from typing import NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.readers.reading import Reading
from accel_trainer.tasks.traffic.readers.timestamps import Place, Stamps, to_milliseconds
from accel_trainer.tasks.traffic.series import HOUR_MS, Integers, show_time

log = logging.getLogger(__name__)

Booleans = NDArray[np.bool_]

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


class RowKeys(NamedTuple):
    """What tells apart rows of the same time."""

    sensors: Integers  # All zero in a wide table.
    readings: NDArray[np.floating]  # (rows, columns)


class Times(NamedTuple):
    clock: Integers  # The local wall clock of each row.
    instants: Integers  # The same on a clock that is never put forward or back.
    in_utc: bool  # Whether that clock is known to be UTC.


class _Changes(NamedTuple):
    """Hours of the wall clock, by their beginning."""

    doubled: Integers
    skipped: Integers


def resolve_zone(stamps: Stamps, rows: RowKeys, reading: Reading, place: Place) -> Times:
    if reading.config.timezone is not None:
        return _in_zone(stamps, rows, reading, place)
    if stamps.offsets is not None:
        return Times(stamps.clock, stamps.clock - stamps.offsets, in_utc=True)
    return Times(stamps.clock, _undo_clock_changes(stamps.clock, rows), in_utc=False)


def _is_repeat(clock: Integers, sensor_of_row: Integers) -> Booleans:
    """Whether a sensor has had this time before, going by the file's order, which may be newest first."""
    newest_first = np.sign(np.diff(clock)).sum() < 0
    rows = pd.DataFrame({"time": clock, "sensor": sensor_of_row})
    return rows.duplicated(keep="last" if newest_first else "first").to_numpy()


def _is_in_second_hour(clock: Integers, rows: RowKeys, comes_twice: Booleans) -> Booleans:
    """Of the rows whose time `comes_twice`. Where a file repeats rows at other times too, a copy is only a copy."""
    is_repeat = _is_repeat(clock, rows.sensors)
    if not (is_repeat & ~comes_twice).any():
        return is_repeat & comes_twice
    doubtful = pd.DataFrame(rows.readings[comes_twice]).assign(
        time=clock[comes_twice], sensor=rows.sensors[comes_twice]
    )
    copies = doubtful.groupby(list(doubtful), dropna=False).ngroup().to_numpy()
    is_second = np.zeros_like(is_repeat)
    is_second[comes_twice] = pd.Series(is_repeat[comes_twice]).groupby(copies).transform("all")
    return is_second


def _in_zone(stamps: Stamps, rows: RowKeys, reading: Reading, place: Place) -> Times:
    name = str(reading.config.timezone)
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
    """Those that one zone's rules explain. Absent hours count only if they explain them all, as chance would not."""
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
    """`times` are distinct and in order."""
    gap_starts = times[:-1][np.diff(times) == interval + HOUR_MS] + interval
    return gap_starts[gap_starts % HOUR_MS == 0]
