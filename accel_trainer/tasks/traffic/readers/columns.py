"""Which column of a table is what: times, sensor ids, readings or notes."""

import logging
import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.config import FileConfig
from accel_trainer.tasks.traffic.readers.arrays import is_numeric
from accel_trainer.tasks.traffic.readers.cells import NUMBER, as_text, is_missing, looks_like_number, looks_like_time
from accel_trainer.tasks.traffic.readers.table import Table
from accel_trainer.tasks.traffic.readers.timestamps import FIRST_EXCEL_DAY, FIRST_UNIX_SECOND, TIME_OF_DAY

log = logging.getLogger(__name__)

TIME_NAME = re.compile(r"(date|time|datetime|date.time|time.?stamp|ts|epoch|unix.?time)([_ ].*)?", re.IGNORECASE)
SENSOR_NAME = re.compile(
    r"(sensor|station|detector|node|site|link|segment|location|counter).?(id|no|name)?|id", re.IGNORECASE
)
INDEX_NAME = re.compile(r"|index|step|row|#|unnamed: 0", re.IGNORECASE)
UNIX_TIME = re.compile(r"1\d{9}(\d{3})?")  # In seconds or milliseconds.

#: A table is wide if more than this share of its rows have a time of their own.
DISTINCT_TIMES_IF_WIDE = 0.7
#: In a column of ids, at most this share of rows repeat an id at the same time.
MAX_REPEATED_IDS = 0.05
#: And there are at most this many ids for each row of the fullest time.
MAX_IDS_PER_ROW = 3


class TimesAndRest(NamedTuple):
    times: pd.Series | None  # None if the table has no timestamps.
    columns: list[int]  # Those that may hold ids or readings.


def take_times(table: Table, config: FileConfig) -> TimesAndRest:
    columns = list(table.frame.columns)
    if _begins_with_row_numbers(table):
        columns = columns[1:]

    timed = [column for column in columns if _mostly_times(table.sample(column))]
    clocks = [column for column in timed if TIME_OF_DAY.match(table.sample(column)[0])]
    dates = [column for column in timed if column not in clocks]
    if config.time_column is not None:
        chosen = table.find(config.time_column, "--data.time-column")
        if chosen in clocks and dates:
            chosen = dates[0]
    else:
        candidates = dates or clocks or _may_hold_times_as_numbers(table, columns)
        if not candidates:
            return TimesAndRest(None, columns)
        chosen = candidates[0]

    times = table.frame[chosen]
    others = [column for column in columns if column != chosen]
    if chosen in dates and clocks:  # The date and the time of day in columns of their own.
        days = times.map(as_text).str.replace("T00:00:00", "")
        times = days + " " + table.frame[clocks[0]].map(as_text)
    elif chosen not in timed and _counts_steps(times):
        return TimesAndRest(None, others)
    return TimesAndRest(times, [column for column in others if column not in timed])


def _begins_with_row_numbers(table: Table) -> bool:
    """As pandas writes them. Without a name they need not be in order, since rows may have been sorted or dropped."""
    if not table.names or not INDEX_NAME.fullmatch(table.names[0]):
        return False
    numbers = pd.to_numeric(table.frame[0], errors="coerce")
    too_small_for_times = len(numbers) > 0 and numbers.notna().all() and numbers.max() < FIRST_UNIX_SECOND
    if not table.names[0] and too_small_for_times:
        return True
    from_zero = np.arange(len(numbers))
    return bool((numbers == from_zero).all() or (numbers == from_zero + 1).all())


def _mostly_times(sample: list[str]) -> bool:
    return sum(looks_like_time(cell) for cell in sample) > len(sample) / 2


def _may_hold_times_as_numbers(table: Table, columns: list[int]) -> list[int]:
    """The columns that are named so, or else a first column of Unix times, which need no header to be recognised."""
    named = [column for column in columns if table.names and TIME_NAME.fullmatch(table.names[column])]
    if named or not columns:
        return named
    sample = table.sample(columns[0])
    if sample and all(UNIX_TIME.fullmatch(cell) for cell in sample):
        return [columns[0]]
    return []


def _counts_steps(column: pd.Series) -> bool:
    """Whether it goes up by one, from a number too small to be one of Excel's days."""
    if len(column) < 2:
        return False
    numbers = pd.to_numeric(column, errors="coerce")
    return bool((numbers.diff()[1:] == 1).all() and numbers.iloc[0] < FIRST_EXCEL_DAY)


def sensor_column(table: Table, times: pd.Series, columns: list[int], config: FileConfig) -> int | None:
    """None if the table is wide, with a column for each sensor."""
    if config.sensor_column is not None:
        return table.find(config.sensor_column, "--data.sensor-column")
    named = [column for column in columns if SENSOR_NAME.fullmatch(table.name(column))]
    if len(named) == 1 and len(columns) > 1:
        return named[0]

    may_be_wide = config.value_column is None
    if may_be_wide and _mostly_distinct(times):  # Settles most wide tables without the cost of comparing their rows.
        return None
    rows = table.frame.assign(time=times).drop_duplicates()
    if may_be_wide and _mostly_distinct(rows["time"]):
        return None
    column = _likeliest_ids(rows, columns)
    if column is not None:
        log.info("Column %s is read as the sensor's id; --data.sensor-column overrides that.", table.name(column))
    return column


def _mostly_distinct(times: pd.Series) -> bool:
    return times.nunique() > DISTINCT_TIMES_IF_WIDE * len(times)


def _likeliest_ids(rows: pd.DataFrame, columns: list[int]) -> int | None:
    """A sensor's id tells apart the rows of one time, and recurs far more often than a reading does."""
    if len(columns) < 2:
        return None
    telling_apart = [column for column in columns if rows.duplicated(["time", column]).mean() <= MAX_REPEATED_IDS]
    likeliest = min(telling_apart or columns, key=lambda column: rows[column].nunique())
    most_rows_of_a_time = rows["time"].value_counts().max()
    if rows[likeliest].nunique() > MAX_IDS_PER_ROW * most_rows_of_a_time:
        return None
    return likeliest


def value_columns(table: Table, columns: list[int], config: FileConfig) -> list[int]:
    """Those of a long table's other `columns` that hold readings, one for each channel."""
    if config.value_column is not None:
        is_one_name = any(table.name(column) == config.value_column for column in columns)  # Commas and all.
        names = [config.value_column] if is_one_name else config.value_column.split(",")
        return [table.find(name, "--data.value-column") for name in names]

    numeric = [column for column in columns if any(looks_like_number(cell) for cell in table.sample(column))]
    candidates = numeric or columns
    if len(candidates) != 1:
        choices = ", ".join(table.name(column) for column in candidates) or "none"
        raise UsageError(
            f"{table.source.path}: name the column of readings with --data.value-column. It has {choices}."
        )
    return candidates


def without_notes(table: Table, columns: list[int]) -> list[int]:
    """In a wide table, a column that has words and never a digit is no sensor."""
    if table.names is None:
        return columns
    notes = [column for column in columns if _holds_notes(table, column)]
    if not notes or notes == columns:
        return columns
    names = ", ".join(table.name(column) for column in notes)
    log.warning("%s: column %s holds no numbers, and is left out.", table.source.path, names)
    return [column for column in columns if column not in notes]


def _holds_notes(table: Table, column: int) -> bool:
    values = table.frame[column]
    if is_numeric(values.dtype) or any(NUMBER.match(cell) for cell in table.sample(column)):
        return False
    texts = [as_text(value) for value in values.unique()]
    content = "".join(text for text in texts if not is_missing(text))
    return content != "" and not re.search(r"\d", content)
