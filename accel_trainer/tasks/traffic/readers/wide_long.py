"""From a table to readings. A wide table has a column for each sensor, and a long one a row for each reading."""

import logging
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from accel_trainer import UsageError
from accel_trainer.common.names import natural_order
from accel_trainer.tasks.traffic.readers.cells import as_text, first_with
from accel_trainer.tasks.traffic.readers.columns import (
    asked_value_columns,
    covariates_on_the_grid,
    find_covariates,
    id_columns,
    is_a_status,
    sensor_columns,
    the_value_column,
    without_notes,
    without_row_numbers,
)
from accel_trainer.tasks.traffic.readers.reading import Reading
from accel_trainer.tasks.traffic.readers.table import Table, joined, load_table
from accel_trainer.tasks.traffic.readers.time_columns import take_times, with_a_row_for_each_time
from accel_trainer.tasks.traffic.readers.time_grid import Grid, RowKeys, to_grid
from accel_trainer.tasks.traffic.series import MAX_READINGS, Integers, Series, Untimed, listed, numbered_ids, show_time

log = logging.getLogger(__name__)


@dataclass
class _Rows:
    """A table's readings, still in the file's order."""

    readings: NDArray[np.floating]  # (rows, sensors) if wide, and (rows, channels) if long.
    sensors: list[str]
    named: bool
    is_long: bool
    sensor_of_row: Integers  # Places in `sensors`. All zero if wide.
    columns: list[int]  # The table's columns that the readings and the ids came from.

    @property
    def per_step(self) -> int:
        """How many rows a full time step has."""
        return len(self.sensors) if self.is_long else 1


class _LongIds(NamedTuple):
    sensors: list[str]
    sensor_of_row: Integers


class ConflictError(UsageError):
    """A reading is given twice, with two values."""

    #: Whether most of those that are given twice differ, as they do if they are of different places.
    is_usual = False


def read_table(path: Path, tables: list[Table], reading: Reading) -> Series | Untimed:
    """`tables` has one for each file."""
    table = joined(path, tables, reading)
    if reading.config.value_column is None:
        table = with_a_row_for_each_time(table)
    covariates = find_covariates(table, reading)
    others = [column for column in table.frame if column not in covariates.values()]
    times, columns, other_times = take_times(table, others, reading)
    if not columns or not len(table.frame):
        raise UsageError(f"{path} holds no readings.")
    if times is None:
        if table.source.empty_line is not None and _keeps_empty_rows(table, reading):
            table = joined(
                path, [load_table(each.source.path, reading, keep_empty_rows=True) for each in tables], reading
            )
        return _read_untimed(table, columns, covariates, reading)
    if reading.config.start is not None:
        log.warning("%s has timestamps, so --data.start is not used.", path)

    candidates = without_row_numbers(table, columns, times)
    ids = id_columns(table, times, candidates, reading)
    rows = _long_rows(table, candidates, ids, reading) if ids else _wide_rows(table, candidates, reading)
    _warn_of_unused(table, [*other_times, *columns], rows.columns)

    places = rows.sensor_of_row if rows.is_long or table.layouts is None else table.layouts
    grid = to_grid(times, RowKeys(places, rows.readings), reading, table.source.place)
    slot_of_row = grid.steps * rows.per_step + rows.sensor_of_row
    values = _place_on_grid(rows, slot_of_row, grid, table)
    series = Series(values, rows.sensors, grid.clock, grid.interval, named=rows.named, end_instant=grid.end_instant)
    series.covariates = covariates_on_the_grid(table, covariates, slot_of_row, (len(values), rows.per_step), reading)
    return series


def _warn_of_unused(table: Table, columns: list[int], used: list[int]) -> None:
    left_out = sorted(set(columns) - set(used))
    if statuses := [column for column in left_out if is_a_status(table, column)]:
        log.info(
            "%s: these status columns are left out: %s.", table.source.path, listed(list(map(table.name, statuses)))
        )
    if unused := [table.name(column) for column in left_out if column not in statuses]:
        log.warning(
            "%s: these columns are not used: %s. "
            "In training, --data.past-columns and --data.future-columns can take them.",
            table.source.path,
            listed(unused),
        )


def _keeps_empty_rows(table: Table, reading: Reading) -> bool:
    """Whether the empty rows of a table without timestamps are steps."""
    choice = reading.config.empty_rows
    if choice == "auto":
        raise UsageError(
            f"{table.source.path}, line {table.source.empty_line}: without timestamps, an empty row may be a step with "
            "no readings or nothing at all. Give --data.empty-rows missing or skip."
        )
    return choice == "missing"


def _read_untimed(table: Table, columns: list[int], covariates: dict[str, int], reading: Reading) -> Untimed:
    if reading.config.sensor_column not in (None, "", "none"):
        raise UsageError(
            f"{table.source.path} has no column of timestamps that could be found. Name it with --data.time-column."
        )
    rows = _wide_rows(table, without_row_numbers(table, columns), reading)
    _warn_of_unused(table, columns, rows.columns)
    steps = len(table.frame)
    on_steps = covariates_on_the_grid(table, covariates, np.arange(steps), (steps, 1), reading)
    return Untimed(rows.readings[..., None], rows.sensors if rows.named else None, on_steps)


def _wide_rows(table: Table, columns: list[int], reading: Reading) -> _Rows:
    asked = asked_value_columns(table, reading)
    columns = asked or sensor_columns(table, without_notes(table, columns), reading)
    ids = _wide_ids(table, columns)
    return _Rows(
        table.numbers(columns, reading.config.decimal, reading.codes()),
        sensors=ids or numbered_ids(len(columns)),
        named=ids is not None,
        is_long=False,
        sensor_of_row=np.zeros(len(table.frame), np.int64),
        columns=columns,
    )


def _long_rows(table: Table, columns: list[int], ids: list[int], reading: Reading) -> _Rows:
    sensors, sensor_of_row = _long_ids(table, ids)
    others = [column for column in columns if column not in ids]
    channels = asked_value_columns(table, reading) or [the_value_column(table, others)]
    readings = table.numbers(channels, reading.config.decimal, reading.codes())
    return _Rows(readings, sensors, named=True, is_long=True, sensor_of_row=sensor_of_row, columns=ids + channels)


def _place_on_grid(rows: _Rows, slot_of_row: Integers, grid: Grid, table: Table) -> NDArray[Any]:
    """The readings as (steps, sensors, channels). A reading may be given twice, but not with two values."""
    steps = len(grid.clock)
    width = rows.readings.shape[1]
    if steps * rows.per_step * width > MAX_READINGS:
        raise UsageError(
            f"{table.source.path} would fill {steps:,} steps x {len(rows.sensors):,} sensors, which is too many."
        )

    if len(slot_of_row) == steps * rows.per_step and (np.diff(slot_of_row) == 1).all():
        return rows.readings.reshape(steps, len(rows.sensors), -1)
    if np.bincount(slot_of_row).max() == 1:  # Nothing can conflict, so no index of each reading is needed.
        compact = np.full((steps * rows.per_step, width), np.nan, np.float32)
        with np.errstate(over="ignore"):  # What becomes infinite is refused later, by its sensor and step.
            compact[slot_of_row] = rows.readings
        return compact.reshape(steps, len(rows.sensors), -1)

    values = np.full((steps * rows.per_step, width), np.nan, rows.readings.dtype)
    given = conflicts = 0
    first_conflict = None
    for column, readings in enumerate(
        rows.readings.T
    ):  # One at a time, since an index of all is several times their size.
        filled = np.flatnonzero(~np.isnan(readings))
        values[slot_of_row[filled], column] = readings[filled]
        overwritten = filled[values[slot_of_row[filled], column] != readings[filled]]
        given += len(filled)
        conflicts += len(overwritten)
        if overwritten.size and (first_conflict is None or overwritten[0] < first_conflict[0]):
            first_conflict = int(overwritten[0]), column

    if first_conflict is not None:
        row, column = first_conflict
        slot = slot_of_row[row]
        readings = rows.readings[:, column]
        other = np.flatnonzero((slot_of_row == slot) & (readings == values[slot, column]))[-1]
        sensor = rows.sensors[rows.sensor_of_row[row] if rows.is_long else column]
        other_place = table.source.place(other).removeprefix(f"{table.source.path}, ")
        error = ConflictError(
            f"{table.source.place(row)} and {other_place}: conflicting duplicate readings for sensor "
            f"{sensor} at {show_time(grid.clock[grid.steps[row]])}, {readings[row]:g} and {readings[other]:g}. "
            "If that is no sensor, or the rows are of different ones, give --data.value-column or "
            "--data.sensor-column. If the clocks changed then, give --data.timezone. Otherwise remove one."
        )
        error.is_usual = 2 * conflicts > given - int(np.count_nonzero(~np.isnan(values)))
        raise error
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


def _long_ids(table: Table, columns: list[int]) -> _LongIds:
    """The ids are sorted, so that the order of rows does not matter. Those from several columns are joined by a /."""
    codes = table.frame.groupby(columns, sort=False, dropna=False).ngroup().to_numpy()
    _, first_rows = np.unique(codes, return_index=True)
    distinct = table.frame[columns].iloc[first_rows].to_numpy(object)
    texts = ["/".join(re.sub(r"^(\d+)\.0$", r"\1", as_text(value)) for value in values) for values in distinct]
    if "" in texts:
        row = first_with(codes, texts.index(""))
        raise UsageError(f"{table.source.place(row)}: there is no sensor id. Add it.")
    _refuse_lookalikes(texts, codes, table)

    sensors = sorted(set(texts), key=natural_order)
    places = {sensor: index for index, sensor in enumerate(sensors)}
    place_of_code = np.array([places[text] for text in texts])
    return _LongIds(sensors, place_of_code[codes])


def _refuse_lookalikes(texts: list[str], codes: Integers, table: Table) -> None:
    """Refuse ids that differ only in case, in the form of a character, or by a full stop at the end."""
    first_code_by_look: dict[str, int] = {}
    for code, text in enumerate(texts):
        look = unicodedata.normalize("NFKC", text).casefold().rstrip(".")
        first = first_code_by_look.setdefault(look, code)
        if texts[first] != text:
            raise UsageError(
                f"{table.source.place(first_with(codes, code))}: sensor {text!r} looks like {texts[first]!r} of line "
                f"{table.source.lines[first_with(codes, first)]}. Spell them alike, or make them plainly different."
            )
