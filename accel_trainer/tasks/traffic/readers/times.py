"""From a column of timestamps to places on a regular grid."""

import logging
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.config import FileConfig, interval_ms
from accel_trainer.tasks.traffic.readers.cells import as_text, looks_like_time
from accel_trainer.tasks.traffic.series import DAY_MS, Integers, show_interval, show_time, weekday

log = logging.getLogger(__name__)

HOUR_MS = 3_600_000
# A grid this many times longer than the times on it comes from a wrong date or interval, not from outages.
MAX_STRETCH = 50

#: Names the file and line of a row.
Place = Callable[[int], str]

_DAY_AND_MONTH = re.compile(r"^(?:[a-zA-Z]+,? )?(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)(?!\d),?")
_OFFSET = re.compile(
    r"(?<=\d) ?(?:Z|UTC|GMT)$|(?:(?<=:\d\d)|(?<=\.\d{3})|(?<=\.\d{6})) ?(?:UTC|GMT)?([+-])(\d\d):?(\d\d)?$"
)


@dataclass
class Grid:
    steps: Integers  # For each row of the table.
    clock: Integers  # For each step.
    interval: int
    end_instant: int | None


def to_grid(column: pd.Series, sensors: Integers, config: FileConfig, place: Place, usual: int | None) -> Grid:
    """`sensors` numbers each row's sensor; in a wide table it is all zeros."""
    clock, offsets = _parse(column, config, place)
    if config.timezone is not None:
        instants, clock = _in_zone(clock, offsets, sensors, config.timezone, place)
    else:
        instants = clock - offsets if offsets is not None else _undo_clock_changes(clock, sensors)
    zoned = offsets is not None or config.timezone is not None
    if (clock % DAY_MS == clock[0] % DAY_MS).all():  # Days are even on the wall clock, though some have 23 hours.
        instants, zoned = clock, False

    interval = interval_ms(config.interval) if config.interval else _interval(instants, usual)
    steps, stray = _snap(instants, interval)
    if stray.any():
        row = int(stray.argmax())
        raise UsageError(
            f"{place(row)}: {show_time(clock[row])} is off the grid of one reading every {show_interval(interval)}. "
            "Resample the readings, or give the right --data.interval."
        )
    present, first_rows = np.unique(steps, return_index=True)
    if present[-1] > MAX_STRETCH * len(present):
        gap = int(np.diff(present).argmax())
        before, after = first_rows[gap], first_rows[gap + 1]
        raise UsageError(
            f"{place(before if gap < len(present) / 2 else after)}: at one reading every {show_interval(interval)}, "
            f"nearly all are missing, most between {show_time(clock[before])} and {show_time(clock[after])}. "
            "Check those dates and --data.interval."
        )
    if absent := present[-1] + 1 - len(present):
        log.info("%d time step(s) have no row, and count as missing.", absent)
    origins = instants - steps * interval
    origin = int(np.median(origins))
    if np.ptp(origins) and min(origin % interval, -origin % interval) < interval / 5:
        origin = round(origin / interval) * interval  # Uneven stamps near round times stand for those times.
    everything = np.arange(present[-1] + 1)
    shifts = (clock - instants)[first_rows][np.searchsorted(present, everything, "right") - 1]
    regular = origin + everything * interval
    return Grid(steps, regular + shifts, interval, int(regular[-1]) if zoned else None)


def _snap(instants: Integers, interval: int) -> tuple[Integers, NDArray[np.bool_]]:
    """Each time's step, and whether it is more than a fifth of a step from it. Loggers stamp a little late."""
    phase = (instants - instants.min()) % interval / interval
    centre = np.angle(np.exp(2j * np.pi * phase).sum()) / (2 * np.pi)
    exact = (instants - instants.min()) / interval - centre
    steps = np.rint(exact).astype(np.int64)
    return steps - steps.min(), np.abs(exact - steps) > 0.2


def _interval(instants: Integers, usual: int | None) -> int:
    times = np.unique(instants)
    if len(times) < 2:
        return usual or DAY_MS
    gaps, counts = np.unique(np.diff(times), return_counts=True)
    commonest, median = int(gaps[counts.argmax()]), float(np.median(np.diff(times)))
    rounded = [round(median / unit) * unit for unit in (HOUR_MS, 60_000, 1000)]
    frequent = gaps[counts >= 0.1 * counts.sum()].tolist()
    for interval in (commonest, *frequent):
        if not ((times - times[0]) % interval).any():
            return interval
    for interval in rounded:
        if abs(interval - median) < 0.1 * median and not _snap(times, interval)[1].any():
            return interval
    return commonest


def _parse(column: pd.Series, config: FileConfig, place: Place) -> tuple[Integers, Integers | None]:
    """The wall clock of each row and, if the file says, its offset from UTC."""
    codes, unique = pd.factorize(column, use_na_sentinel=False)

    def place_of(index: int) -> str:
        return place(int(np.argmax(codes == index)))

    texts = [as_text(value) for value in unique]
    offsets = None
    if all(re.fullmatch(r"\d+([.,]\d+)?", text) for text in texts):
        times, utc = _from_numbers(texts)
        offsets = np.zeros(len(texts), np.int64) if utc else None
    else:
        zones = [_OFFSET.search(text) for text in texts]
        if any(zones):
            if not all(zones) and looks_like_time(texts[zones.index(None)]):
                raise UsageError(
                    f"{place_of(zones.index(None))}: this time has no UTC offset, and others have. Add it."
                )
            minutes = [int(z[1] + "1") * (60 * int(z[2]) + int(z[3] or 0)) if z and z[1] else 0 for z in zones]
            offsets = 60_000 * np.array(minutes, np.int64)
        times = _from_texts([_OFFSET.sub("", text) for text in texts], config.date_order, place_of)
    if times.isna().any():
        index = int(times.isna().argmax())
        raise UsageError(f"{place_of(index)}: {texts[index][:40]!r} is not a date and time. Mend or remove that row.")
    return _milliseconds(times)[codes], None if offsets is None else offsets[codes]


def _milliseconds(times: pd.DatetimeIndex) -> Integers:
    return times.round("ms").to_numpy("datetime64[ms]").astype(np.int64)


def _from_numbers(texts: list[str]) -> tuple[pd.DatetimeIndex, bool]:
    """Digits run together, Excel's days, or Unix time in any unit; and whether that makes them UTC."""
    if layout := {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}.get(len(texts[0])):
        times = pd.to_datetime(texts, format=layout, errors="coerce")
        if not times.isna().any() and 1970 <= times.year.min() <= times.year.max() < 2200:
            return times, False
    numbers = np.array([float(text.replace(",", ".")) for text in texts])
    if 20_000 < np.median(numbers) < 80_000:
        return pd.to_datetime((numbers - 25_569) * 86_400, unit="s", errors="coerce").round("s"), False
    scale = 1000.0 ** np.floor(np.log10(max(np.median(numbers), 1) / 1e8) / 3)
    return pd.to_datetime(np.where(scale >= 1, numbers / scale, np.nan), unit="s", errors="coerce"), True


def _from_texts(texts: list[str], order: str, place_of: Place) -> pd.DatetimeIndex:
    def read(day_first: bool) -> pd.DatetimeIndex:
        def rewrite(match: re.Match[str]) -> str:
            day, month = (match[1], match[2]) if day_first else (match[2], match[1])
            year = match[3] if len(match[3]) == 4 else ("20" if match[3] < "70" else "19") + match[3]
            return f"{year}-{int(month):02d}-{int(day):02d}" if int(month) <= 12 else "?"

        dated = [text if looks_like_time(text) and not re.match(r"\d\d?:", text) else "?" for text in texts]
        dated = [re.sub(r"^(\d{4})[/.](\d\d?)[/.]", r"\1-\2-", _DAY_AND_MONTH.sub(rewrite, text)) for text in dated]
        # The end of a day is written 24:00 by some counters.
        late = np.array([bool(re.search(r"[ T]24:00(:00)?$", text)) for text in dated])
        dated = [re.sub(r"([ T])24:00(:00)?$", r"\g<1>00:00", text) for text in dated]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            times = pd.to_datetime(dated, format="ISO8601", errors="coerce", utc=True)
            times = pd.to_datetime(dated, format="mixed", errors="coerce", utc=True) if times.isna().any() else times
        return times.tz_localize(None) + pd.to_timedelta(late.astype(int), unit="D")

    pairs = {index: (int(m[1]), int(m[2])) for index, text in enumerate(texts) if (m := _DAY_AND_MONTH.match(text))}
    if order != "auto" or all(first == second for first, second in pairs.values()):
        return read(order == "day-first")
    day_first, month_first = (next((i for i, pair in pairs.items() if pair[side] > 12), None) for side in (0, 1))
    if day_first is not None and month_first is not None:
        raise UsageError(
            f"{place_of(day_first)} has the day first ({texts[day_first]}), but {place_of(month_first)} has the month "
            f"first ({texts[month_first]}). Write all dates one way."
        )
    if day_first is not None or month_first is not None:
        return read(day_first is not None)
    # Readings that run on through midnight show which number is the day: read the other way, they jump a month.
    options = {"day": read(True), "month": read(False)}
    jumps = {name: np.diff(np.unique(_milliseconds(times.dropna()))).max(initial=0) for name, times in options.items()}
    smooth = [name for name, jump in jumps.items() if jump < DAY_MS]
    if len(smooth) != 1:
        index = next(index for index, (first, second) in pairs.items() if first != second)
        raise UsageError(
            f"{place_of(index)}: {texts[index]} could have the day or the month first, and no other date settles it. "
            "Give --data.date-order day-first or month-first."
        )
    log.info("Dates are read with the %s first, since only that makes the days consecutive.", smooth[0])
    return options[smooth[0]]


def _is_repeat(clock: Integers, sensors: Integers) -> NDArray[np.bool_]:
    """Whether a sensor has had this time before, going by the file's order, which may be newest first."""
    backwards = np.sign(np.diff(clock)).sum() < 0
    return pd.DataFrame({"t": clock, "s": sensors}).duplicated(keep="last" if backwards else "first").to_numpy()


def _in_zone(
    clock: Integers, offsets: Integers | None, sensors: Integers, name: str, place: Place
) -> tuple[Integers, Integers]:
    try:
        zone = ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise UsageError(f"--data.timezone {name}: unknown zone. Use a name such as America/Los_Angeles.") from None
    if offsets is not None:
        local = pd.to_datetime(clock - offsets, unit="ms", utc=True).tz_convert(zone)
        return clock - offsets, _milliseconds(local.tz_localize(None))
    local = pd.to_datetime(clock, unit="ms").tz_localize(zone, ambiguous=~_is_repeat(clock, sensors), nonexistent="NaT")
    if local.isna().any():
        row = int(local.isna().argmax())
        raise UsageError(f"{place(row)}: {show_time(clock[row])} never happened in {name}. Check --data.timezone.")
    return _milliseconds(local.tz_convert(None)), clock


def _undo_clock_changes(clock: Integers, sensors: Integers) -> Integers:
    """Even time from a wall clock without a zone: an hour that comes twice, or not at all, early on a Sunday."""
    instants, times = clock.copy(), np.unique(clock)
    if len(times) < 3 or (step := int(np.median(np.diff(times)))) > HOUR_MS:
        return instants

    def plausible(hour: int) -> bool:
        month = pd.Timestamp(hour, unit="ms").month
        return weekday(np.array(hour)) == 6 and 1 <= hour % DAY_MS // HOUR_MS <= 3 and month in (3, 4, 9, 10, 11)

    repeats, hours = _is_repeat(clock, sensors), clock // HOUR_MS * HOUR_MS
    repeated = np.unique(hours[repeats]).tolist()
    for hour in filter(plausible, repeated):
        within = hours == hour
        if repeats[within].sum() > 0.4 * within.sum() and not {hour - HOUR_MS, hour + HOUR_MS} & set(repeated):
            instants += HOUR_MS * ((hours > hour) | (within & repeats))
            log.info("The hour from %s comes twice, and is read as the end of daylight saving.", show_time(hour))
    for before in times[:-1][np.diff(times) == step + HOUR_MS].tolist():
        if (hour := before + step) % HOUR_MS == 0 and plausible(hour):
            instants -= HOUR_MS * (clock > hour)
            log.info("The hour from %s is absent, and is read as the start of daylight saving.", show_time(hour))
    return instants
