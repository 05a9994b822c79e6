"""Time zones and daylight saving: from the times in a file to instants, which pass evenly."""

import logging
from typing import NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.readers.timestamps import Place, Stamps, to_milliseconds
from accel_trainer.tasks.traffic.series import DAY_MS, HOUR_MS, SUNDAY, Integers, show_time, weekday

log = logging.getLogger(__name__)

CHANGE_MONTHS = (3, 4, 9, 10, 11)
CHANGE_HOURS = (1, 2, 3)
#: In an hour that comes twice, half of the rows are repeats. Some may be absent.
MIN_REPEATED_SHARE = 0.4


class Times(NamedTuple):
    clock: Integers  # The local wall clock of each row.
    instants: Integers  # The same on a clock that is never put forward or back.
    in_utc: bool  # Whether that clock is known to be UTC.


def resolve_zone(stamps: Stamps, sensor_of_row: Integers, zone_name: str | None, place: Place) -> Times:
    if zone_name is not None:
        return _in_zone(stamps, sensor_of_row, zone_name, place)
    if stamps.offsets is not None:
        return Times(stamps.clock, stamps.clock - stamps.offsets, in_utc=True)
    return Times(stamps.clock, _undo_clock_changes(stamps.clock, sensor_of_row), in_utc=False)


def _is_repeat(clock: Integers, sensor_of_row: Integers) -> NDArray[np.bool_]:
    """Whether a sensor has had this time before, going by the file's order, which may be newest first."""
    newest_first = np.sign(np.diff(clock)).sum() < 0
    rows = pd.DataFrame({"time": clock, "sensor": sensor_of_row})
    return rows.duplicated(keep="last" if newest_first else "first").to_numpy()


def _in_zone(stamps: Stamps, sensor_of_row: Integers, name: str, place: Place) -> Times:
    try:
        zone = ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise UsageError(f"--data.timezone {name}: unknown zone. Use a name such as America/Los_Angeles.") from None
    clock, offsets = stamps
    if offsets is not None:
        instants = clock - offsets
        local = pd.to_datetime(instants, unit="ms", utc=True).tz_convert(zone)
        return Times(to_milliseconds(local.tz_localize(None)), instants, in_utc=True)

    summer_if_ambiguous = ~_is_repeat(clock, sensor_of_row)
    local = pd.to_datetime(clock, unit="ms").tz_localize(zone, ambiguous=summer_if_ambiguous, nonexistent="NaT")
    if local.isna().any():
        row = int(local.isna().argmax())
        raise UsageError(f"{place(row)}: {show_time(clock[row])} never happened in {name}. Check --data.timezone.")
    return Times(clock, to_milliseconds(local.tz_convert(None)), in_utc=True)


def _undo_clock_changes(clock: Integers, sensor_of_row: Integers) -> Integers:
    """Even time from a wall clock without a zone: an hour that comes twice, or not at all, early on a Sunday."""
    instants = clock.copy()
    times = np.unique(clock)
    if len(times) < 3:
        return instants
    interval = int(np.median(np.diff(times)))
    if interval > HOUR_MS:
        return instants

    is_repeat = _is_repeat(clock, sensor_of_row)
    hour_of_row = clock // HOUR_MS * HOUR_MS
    for hour in _doubled_hours(hour_of_row, is_repeat):
        after_the_change = (hour_of_row > hour) | ((hour_of_row == hour) & is_repeat)
        instants[after_the_change] += HOUR_MS
        log.info("The hour from %s comes twice, and is read as the end of daylight saving.", show_time(hour))
    for hour in _skipped_hours(times, interval):
        instants[clock > hour] -= HOUR_MS
        log.info("The hour from %s is absent, and is read as the start of daylight saving.", show_time(hour))
    return instants


def _doubled_hours(hour_of_row: Integers, is_repeat: NDArray[np.bool_]) -> list[int]:
    """Repeats that go on into a neighbouring hour are duplicated rows, and no change of the clocks."""
    with_repeats = set(np.unique(hour_of_row[is_repeat]).tolist())
    doubled = []
    for hour in sorted(with_repeats):
        if not _clocks_may_change_at(hour) or hour - HOUR_MS in with_repeats or hour + HOUR_MS in with_repeats:
            continue
        within = hour_of_row == hour
        if is_repeat[within].sum() > MIN_REPEATED_SHARE * within.sum():
            doubled.append(hour)
    return doubled


def _skipped_hours(times: Integers, interval: int) -> list[int]:
    """`times` are distinct and in order."""
    before_a_gap = times[:-1][np.diff(times) == interval + HOUR_MS]
    gap_starts = (before_a_gap + interval).tolist()
    return [start for start in gap_starts if start % HOUR_MS == 0 and _clocks_may_change_at(start)]


def _clocks_may_change_at(time: int) -> bool:
    month = pd.Timestamp(time, unit="ms").month
    hour_of_day = time % DAY_MS // HOUR_MS
    return weekday(np.array(time)) == SUNDAY and hour_of_day in CHANGE_HOURS and month in CHANGE_MONTHS
