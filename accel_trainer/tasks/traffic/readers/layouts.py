"""From a table to readings. A wide table has a column for each sensor, and a long one a row for each reading."""

import logging
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.config import FileConfig
from accel_trainer.tasks.traffic.readers.cells import as_text, first_with
from accel_trainer.tasks.traffic.readers.columns import sensor_column, take_times, value_columns, without_notes
from accel_trainer.tasks.traffic.readers.table import Table, load_table
from accel_trainer.tasks.traffic.readers.times import Grid, to_grid
from accel_trainer.tasks.traffic.series import MAX_READINGS, Integers, Series, Untimed, numbered_ids, show_time

log = logging.getLogger(__name__)

MAX_ID_DIGITS = 30


@dataclass
class _Rows:
    """A table's readings, still in the file's order."""

    readings: NDArray[np.floating]  # (rows, sensors) if wide, and (rows, channels) if long.
    sensors: list[str]
    named: bool
    is_long: bool
    sensor_of_row: Integers  # Places in `sensors`. All zero if wide.


class _LongIds(NamedTuple):
    sensors: list[str]
    sensor_of_row: Integers


def read_table(path: Path, config: FileConfig, known_ids: list[str], interval: int | None) -> Series | Untimed:
    """`known_ids` and `interval` are those of a trained run, if there is one."""
    table = load_table(path, config, known_ids)
    times, columns = take_times(table, config)
    if not columns or not len(table.frame):
        raise UsageError(f"{path} holds no readings.")
    if times is None:
        return _read_untimed(table, columns, config, known_ids)
    if config.start is not None:
        log.warning("%s has timestamps, so --data.start is not used.", path)

    id_column = sensor_column(table, times, columns, config)
    rows = _wide_rows(table, columns, config) if id_column is None else _long_rows(table, columns, id_column, config)
    grid = to_grid(times, rows.sensor_of_row, config, table.place, interval)
    values = _place_on_grid(rows, grid, table)
    return Series(values, rows.sensors, grid.clock, grid.interval, named=rows.named, end_instant=grid.end_instant)


def _read_untimed(table: Table, columns: list[int], config: FileConfig, known_ids: list[str]) -> Untimed:
    path = table.source.path
    if config.sensor_column or config.value_column:
        raise UsageError(f"{path} has no column of timestamps that could be found. Name it with --data.time-column.")
    if table.source.empty_line is not None and config.empty_rows != "skip":
        if config.empty_rows == "auto":
            raise UsageError(
                f"{path}, line {table.source.empty_line}: without timestamps, an empty row may be a step with no "
                "readings or nothing at all. Give --data.empty-rows missing or skip."
            )
        table = load_table(path, config, known_ids, keep_empty_rows=True)
    columns = without_notes(table, columns)
    readings = table.numbers(columns, config.decimal)
    return Untimed(readings[..., None], _wide_ids(table, columns))


def _wide_rows(table: Table, columns: list[int], config: FileConfig) -> _Rows:
    columns = without_notes(table, columns)
    ids = _wide_ids(table, columns)
    return _Rows(
        table.numbers(columns, config.decimal),
        sensors=ids or numbered_ids(len(columns)),
        named=ids is not None,
        is_long=False,
        sensor_of_row=np.zeros(len(table.frame), np.int64),
    )


def _long_rows(table: Table, columns: list[int], id_column: int, config: FileConfig) -> _Rows:
    sensors, sensor_of_row = _long_ids(table, id_column)
    others = [column for column in columns if column != id_column]
    readings = table.numbers(value_columns(table, others, config), config.decimal)
    return _Rows(readings, sensors, named=True, is_long=True, sensor_of_row=sensor_of_row)


def _place_on_grid(rows: _Rows, grid: Grid, table: Table) -> NDArray[Any]:
    """(steps, sensors, channels). A reading may be given twice, but not with two values."""
    steps = len(grid.clock)
    rows_per_step = len(rows.sensors) if rows.is_long else 1
    width = rows.readings.shape[1]
    if steps * rows_per_step * width > MAX_READINGS:
        raise UsageError(
            f"{table.source.path} would fill {steps:,} steps x {len(rows.sensors):,} sensors, which is too many."
        )

    slot_of_row = grid.steps * rows_per_step + rows.sensor_of_row
    if len(np.unique(slot_of_row)) == len(slot_of_row):  # Nothing can conflict, so no index of each reading is needed.
        compact = np.full((steps * rows_per_step, width), np.nan, np.float32)
        with np.errstate(over="ignore"):  # What becomes infinite is refused later, by its sensor and step.
            compact[slot_of_row] = rows.readings
        return compact.reshape(steps, len(rows.sensors), -1)

    values = np.full((steps * rows_per_step, width), np.nan)
    filled_rows, filled_columns = np.nonzero(~np.isnan(rows.readings))
    places = (slot_of_row[filled_rows], filled_columns)
    given = rows.readings[filled_rows, filled_columns]
    values[places] = given

    overwritten = np.flatnonzero(values[places] != given)
    if overwritten.size:
        row = filled_rows[overwritten[0]]
        column = filled_columns[overwritten[0]]
        slot = slot_of_row[row]
        readings = rows.readings[:, column]
        other = np.flatnonzero((slot_of_row == slot) & (readings == values[slot, column]))[-1]
        sensor = rows.sensors[rows.sensor_of_row[row] if rows.is_long else column]
        raise UsageError(
            f"{table.place(row)} and line {table.source.lines[other]}: conflicting duplicate readings for sensor "
            f"{sensor} at {show_time(grid.clock[grid.steps[row]])}, {readings[row]:g} and {readings[other]:g}. "
            "Remove one or, if the clocks changed then, give --data.timezone."
        )
    return values.reshape(steps, len(rows.sensors), -1)


def _wide_ids(table: Table, columns: list[int]) -> list[str] | None:
    if table.names is None:
        return None
    ids = [table.names[column] for column in columns]
    if "" in ids:
        unnamed = columns[ids.index("")]
        raise UsageError(f"{table.source.path}: column {unnamed + 1} has no name. Name or remove it.")
    for sensor, count in Counter(ids).items():
        if count > 1:
            raise UsageError(f"{table.source.path}: sensor {sensor} has more than one column. Rename or remove one.")
    return ids


def _long_ids(table: Table, column: int) -> _LongIds:
    """The ids are sorted, so that the order of rows does not matter."""
    codes, distinct = pd.factorize(table.frame[column], use_na_sentinel=False)
    texts = [re.sub(r"^(\d+)\.0$", r"\1", as_text(value)) for value in distinct]
    if "" in texts:
        row = first_with(codes, texts.index(""))
        raise UsageError(f"{table.place(row)}: there is no sensor id. Add it.")
    _refuse_lookalikes(texts, codes, table)

    sensors = sorted(set(texts), key=_natural_order)
    places = {sensor: index for index, sensor in enumerate(sensors)}
    place_of_code = np.array([places[text] for text in texts])
    return _LongIds(sensors, place_of_code[codes])


def _refuse_lookalikes(texts: list[str], codes: Integers, table: Table) -> None:
    """Ids that differ only in case, in the form of a character, or by a full stop at the end."""
    first_code_by_look: dict[str, int] = {}
    for code, text in enumerate(texts):
        look = unicodedata.normalize("NFKC", text).casefold().rstrip(".")
        first = first_code_by_look.setdefault(look, code)
        if texts[first] != text:
            raise UsageError(
                f"{table.place(first_with(codes, code))}: sensor {text!r} looks like {texts[first]!r} of line "
                f"{table.source.lines[first_with(codes, first)]}. Spell them alike, or make them plainly different."
            )


def _natural_order(text: str) -> tuple[str, str]:
    """A sort key that compares numbers by value: a2 comes before a10."""
    padded = re.sub(r"\d+", lambda digits: digits[0].zfill(MAX_ID_DIGITS), text)
    return padded, text
