"""Finding a table's times: in one column, in several that add up, or as a column for each time of day."""

import logging
import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.readers.cells import as_text, looks_like_time
from accel_trainer.tasks.traffic.readers.reading import Reading
from accel_trainer.tasks.traffic.readers.table import Table
from accel_trainer.tasks.traffic.readers.timestamps import (
    EXCEL_DAY_OF_1970,
    FIRST_EXCEL_DAY,
    FIRST_UNIX_SECOND,
    LAST_EXCEL_DAY,
    TIME_OF_DAY,
)

log = logging.getLogger(__name__)

TIME_NAME = re.compile(r"#?(date|time|datetime|date.time|time.?stamp|ts|epoch|unix.?time)([_ ].*)?", re.IGNORECASE)
INDEX_NAME = re.compile(r"|index|step|row|#|unnamed: 0", re.IGNORECASE)
UNIX_TIME = re.compile(r"1\d{9}(\d{3})?")  # In seconds or milliseconds.
HAS_A_CLOCK = re.compile(r"(?<!\d)(?<![+:])(?!0?0:00(?::00)?(?![:\d]))\d\d?:\d\d")  # Other than midnight.
#: A header such as 07:00, 7:00 AM or 7:00-8:00 AM; or one such as H07 or hour_7.
CLOCK_NAME = re.compile(r"(\d\d?):(\d\d)(?::00)? ?([ap]m)?(?: ?- ?(\d\d?):\d\d ?([ap]m))?", re.IGNORECASE)
HOUR_NAME = re.compile(r"(?:h|hr|hour)[ _]?(\d\d?)", re.IGNORECASE)
MIN_CLOCK_COLUMNS = 4
PERIOD_NAME = re.compile(r".*(quarter|qtr|period|interval|slot|bin|minute|hour).*", re.IGNORECASE)
HOURS = 24


class Part(NamedTuple):
    """A part of a time that may have a column of its own."""

    names: str  # A regular expression.
    least: int
    most: int

    def is_named_by(self, name: str) -> bool:
        """Only a few words may stand beside a part's own name: peak_hour and travel_time are readings."""
        before = "(start|end|begin|local|count)[_ ]?"
        after = "[_ ]?(start|starting|begin|beginning|end|ending|of.(day|month|year)|no|number)"
        return re.fullmatch(f"({before})?({self.names})({after})?", name, re.IGNORECASE) is not None


YEAR = Part("year|yr|yyyy", 1900, 2200)
MONTH = Part("month|mo|mm", 1, 12)
DAY = Part("day|dd", 1, 31)
HOUR = Part("hour|hr|hh|time", 0, HOURS)
MINUTE = Part("minutes?|min|mi", 0, 59)
HHMM = Part("hour|hhmm|time", 0, 100 * HOURS)


class TimesAndRest(NamedTuple):
    times: pd.Series | None  # None if the table has no timestamps.
    columns: list[int]  # Those that may hold ids or readings.
    unused: list[int] = []  # noqa: RUF012 (never changed). Other columns of times.


def take_times(table: Table, columns: list[int], reading: Reading) -> TimesAndRest:
    if columns[:1] == [0] and _begins_with_row_numbers(table):
        columns = columns[1:]
    timed = [column for column in columns if mostly_times(table.sample(column))]
    clocks = [column for column in timed if TIME_OF_DAY.match(table.sample(column)[0])]
    dates = [column for column in timed if column not in clocks]
    if clocks and not dates:
        dates = _excels_days(table, columns)

    names = reading.config.time_column
    asked = [] if names is None else table.find_all(names, "--data.time-column")
    if len(asked) > 1:
        return _times_from(table, asked, columns, timed)
    if asked:
        chosen = dates[0] if asked[0] in clocks and dates else asked[0]
    else:
        parts = [] if dates else _parts(table, columns, [YEAR, MONTH, DAY])
        if len(parts) == 3:
            parts += clocks[:1] or _clock_parts(table, [column for column in columns if column not in parts])
            return _times_from(table, parts, columns, timed)
        candidates = dates or clocks or _may_hold_times_as_numbers(table, columns)
        if not candidates:
            return TimesAndRest(None, columns)
        chosen = candidates[0]

    others = [column for column in columns if column != chosen]
    if chosen not in timed and _counts_steps(table.frame[chosen]):
        return TimesAndRest(None, others)
    parts = [chosen]
    if chosen in dates and clocks:
        parts.append(clocks[0])
    elif holds_days(table.frame[chosen]) and table.frame[chosen].duplicated().any():
        parts += _clock_parts(table, [column for column in others if not _is_asked_for(table, column, reading)])
    return _times_from(table, parts, columns, timed)


def _times_from(table: Table, parts: list[int], columns: list[int], timed: list[int]) -> TimesAndRest:
    times = _joined(table, parts)
    if len(parts) > 1:
        log.info("The time is read from the columns %s.", ", ".join(map(table.name, parts)))
    rest = [column for column in columns if column not in parts and column not in timed]
    return TimesAndRest(times, rest, unused=[column for column in timed if column not in parts])


def _is_asked_for(table: Table, column: int, reading: Reading) -> bool:
    asked = f"{reading.config.sensor_column},{reading.config.value_column}"
    return table.name(column).lower() in asked.lower().split(",")


def holds_days(times: pd.Series) -> bool:
    """Whether these are dates without a time of day."""
    texts = [as_text(value) for value in times.unique()[:1000]]
    return all(_is_a_day(text) for text in texts)


def _is_a_day(text: str) -> bool:
    if text.isdecimal():
        return len(text) == len("20240131") or _is_excels_day(text)
    return looks_like_time(text) and not HAS_A_CLOCK.search(text)


def _is_excels_day(text: str) -> bool:
    return len(text) == len(str(FIRST_EXCEL_DAY)) and text.isdecimal() and FIRST_EXCEL_DAY < int(text) < LAST_EXCEL_DAY


def _excels_days(table: Table, columns: list[int]) -> list[int]:
    """The columns that are named like dates, and hold the numbers that Excel gives to days."""
    named = [column for column in columns if TIME_NAME.fullmatch(table.name(column))]
    return [column for column in named if table.sample(column) and all(map(_is_excels_day, table.sample(column)))]


def _day_as_date(day: str) -> str:
    return str(np.datetime64(int(day) - EXCEL_DAY_OF_1970, "D")) if _is_excels_day(day) else day


def _clock_parts(table: Table, columns: list[int]) -> list[int]:
    return _parts(table, columns, [HOUR, MINUTE]) or _parts(table, columns, [HHMM])


def _parts(table: Table, columns: list[int], parts: list[Part]) -> list[int]:
    """A column for each of `parts`, until one has none. Its name and its values must both fit."""
    found: list[int] = []
    for part in parts:
        named = [column for column in columns if column not in found and part.is_named_by(table.name(column))]
        fitting = [column for column in named if _fits(_whole_numbers(table, column), part)]
        if not fitting:
            break
        found.append(fitting[0])
    return found


def _fits(numbers: pd.Series, part: Part) -> bool:
    """Whether the numbers are in a part's range. A few cells may be no numbers, and are then refused by line."""
    return bool(numbers.notna().mean() > 0.9 and numbers.dropna().between(part.least, part.most).all())


def _whole_numbers(table: Table, column: int) -> pd.Series:
    """A column's whole numbers, with NaN for any other cell."""
    numbers = pd.to_numeric(table.frame[column], errors="coerce")
    return numbers.where(numbers % 1 == 0)


def _joined(table: Table, parts: list[int]) -> pd.Series:
    """Join the parts of a time: a date or a year, month and day; then a clock time, or an hour and perhaps a minute."""
    if len(parts) == 1:
        return table.frame[parts[0]]
    if len(parts) > 2 and _fits(_whole_numbers(table, parts[0]), YEAR):
        year, month, day = (_two_digits(_whole_numbers(table, part)) for part in parts[:3])
        days = year + "-" + month + "-" + day
        clock_parts = parts[3:]
    else:
        days = table.frame[parts[0]].map(as_text).str.replace(r"[T ]0?0:00(:00)?$", "", regex=True)
        days = days.map({day: _day_as_date(day) for day in days.unique()})
        clock_parts = parts[1:]
    if not clock_parts:
        return days
    if mostly_times(table.sample(clock_parts[0])):
        return days + " " + table.frame[clock_parts[0]].map(as_text)

    hours = _whole_numbers(table, clock_parts[0])
    minutes = _whole_numbers(table, clock_parts[1]) if len(clock_parts) > 1 else 0 * hours
    if hours.max() > HOURS:
        hours, minutes = divmod(hours, 100)
    return days + " " + _two_digits(hours) + ":" + _two_digits(minutes)


def _two_digits(numbers: pd.Series) -> pd.Series:
    return numbers.map({number: f"{number:02.0f}" for number in numbers.dropna().unique()}).fillna("?")


def with_a_row_for_each_time(table: Table) -> Table:
    """A table with a row for each day and a column for each time of day, made long. Any other stays as it is."""
    names = dict(enumerate(table.names or []))
    clocks = {column: _clock(match) for column, name in names.items() if (match := CLOCK_NAME.match(name))}
    hours = {column: f"{match[1]:0>2}:00" for column, name in names.items() if (match := HOUR_NAME.fullmatch(name))}
    if len(hours) == HOURS:  # Fewer may well be sensors.
        clocks = hours
    others = [column for column in table.frame if column not in clocks]
    dates = [column for column in others if mostly_times(table.sample(column))] or _excels_days(table, others)
    if len(clocks) < MIN_CLOCK_COLUMNS or not dates or not holds_days(table.frame[dates[0]]):
        return table

    log.info("%s has a column for each time of day, from %s.", table.source.path, table.name(min(clocks)))
    frame = table.frame.melt(others, list(clocks), var_name="clock", value_name="reading", ignore_index=False)
    frame["clock"] = frame["clock"].map(clocks).astype(object)
    titles = [*map(table.name, others), "time of day", "reading"]
    source = table.source.of_rows(frame.index.to_numpy())
    return Table(frame.set_axis(range(len(titles)), axis=1).reset_index(drop=True), titles, source, len(titles) - 1)


def _clock(match: re.Match[str]) -> str:
    hour, minute, half, last_hour, last_half = match.groups()
    hours = int(hour)
    if half or last_half:
        is_afternoon = (half or last_half).lower() == "pm"
        if not half and int(last_hour) % 12 < hours % 12:  # 11:00-12:00 PM begins in the morning.
            is_afternoon = not is_afternoon
        hours = hours % 12 + (12 if is_afternoon else 0)
    return f"{hours:02d}:{minute}"


def refuse_times_as_ids(table: Table, times: pd.Series, column: int) -> None:
    name = table.name(column)
    numbers = _whole_numbers(table, column)
    if holds_days(times) and set(numbers) in (set(range(HOURS)), set(range(1, HOURS + 1))):
        raise UsageError(
            f"{table.source.path}: column {name} may hold the hour, or the ids of 24 sensors. "
            f"Give --data.time-column {table.name(times.name)},{name} or --data.sensor-column {name}."
        )
    if PERIOD_NAME.fullmatch(name) and numbers.notna().all():
        raise UsageError(
            f"{table.source.path}: column {name} may number the parts of an hour or a day, or be the ids "
            "of sensors. Add a column of full timestamps, or give --data.sensor-column."
        )


def _begins_with_row_numbers(table: Table) -> bool:
    """Whether the first column holds row numbers, as pandas writes them.

    Without a name they need not be in order, since rows may have been sorted or dropped.
    """
    if not table.names or not INDEX_NAME.fullmatch(table.names[0]):
        return False
    numbers = pd.to_numeric(table.frame[0], errors="coerce")
    too_small_for_times = len(numbers) > 0 and numbers.notna().all() and numbers.max() < FIRST_UNIX_SECOND
    if not table.names[0] and too_small_for_times:
        return True
    from_zero = np.arange(len(numbers))
    return bool((numbers == from_zero).all() or (numbers == from_zero + 1).all())


def mostly_times(sample: list[str]) -> bool:
    return sum(looks_like_time(cell) for cell in sample) > len(sample) / 2


def _may_hold_times_as_numbers(table: Table, columns: list[int]) -> list[int]:
    """The columns that are named like times, or else a first column of Unix times, which need no header."""
    named = [column for column in columns if TIME_NAME.fullmatch(table.name(column))]
    if named or not columns:
        return named
    sample = table.sample(columns[0])
    if sample and all(UNIX_TIME.fullmatch(cell) for cell in sample):
        return [columns[0]]
    return []


def _counts_steps(column: pd.Series) -> bool:
    """Whether a column goes up by one, from a number too small to be one of Excel's days."""
    if len(column) < 2:
        return False
    numbers = pd.to_numeric(column, errors="coerce")
    return bool((numbers.diff()[1:] == 1).all() and numbers.iloc[0] < FIRST_EXCEL_DAY)
