"""A table from any format, with its header, if it has one, set apart from its rows."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.config import FileConfig
from accel_trainer.tasks.traffic.readers.arrays import is_numeric
from accel_trainer.tasks.traffic.readers.cells import (
    Cells,
    as_text,
    is_missing,
    looks_like_number,
    looks_like_time,
    read_cells,
)
from accel_trainer.tasks.traffic.readers.decimals import to_numbers
from accel_trainer.tasks.traffic.readers.frames import read_hdf, read_parquet

log = logging.getLogger(__name__)

#: How many rows a column, and the header, are judged by.
ROWS_FOR_A_COLUMN = 50
ROWS_FOR_THE_HEADER = 2000
MAX_LISTED_COLUMNS = 12


@dataclass
class Table:
    frame: pd.DataFrame  # Its columns are numbered.
    names: list[str] | None
    source: Cells  # Its grid is empty if the file's columns have types.

    def place(self, row: int) -> str:
        return f"{self.source.path}, line {self.source.lines[row]}"

    def name(self, column: int) -> str:
        return self.names[column] if self.names else str(column + 1)

    def find(self, name: str, flag: str) -> int:
        """A column by its name or, without a header, its number from 1. An exact match comes first."""
        names = [self.name(column) for column in self.frame]
        if name in names:
            return names.index(name)
        lowered = [each.lower() for each in names]
        if name.strip().lower() in lowered:
            return lowered.index(name.strip().lower())
        listed = ", ".join(names[:MAX_LISTED_COLUMNS])
        raise UsageError(f"{flag} {name}: {self.source.path} has no such column. It has {listed}.")

    def sample(self, column: int) -> list[str]:
        """The column's first cells, without the missing ones."""
        texts = [as_text(value) for value in self.frame[column].head(ROWS_FOR_A_COLUMN)]
        return [text for text in texts if not is_missing(text)]

    def numbers(self, columns: list[int], decimal: str) -> NDArray[np.floating]:
        """(rows, columns), NaN where missing."""
        part = self.frame[columns]
        if all(is_numeric(dtype) for dtype in part.dtypes):
            is_compact = all(dtype == np.float32 for dtype in part.dtypes)
            return part.to_numpy(np.float32 if is_compact else np.float64, na_value=np.nan)
        is_text_already = self.source.grid.size > 0
        if not is_text_already:
            part = part.map(as_text)
        return to_numbers(part.to_numpy(object), self.source, [self.name(column) for column in columns], decimal)


def load_table(path: Path, config: FileConfig, known_ids: list[str], keep_empty_rows: bool = False) -> Table:
    """`known_ids` are a trained run's sensors, by which a header of numbers can be told."""
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        return _from_frame(read_parquet(path), path)
    if suffix in (".h5", ".hdf5", ".hdf"):
        return _from_frame(read_hdf(path, config), path)

    cells = read_cells(path, config, keep_empty_rows)
    if not _has_header(cells, config, known_ids):
        return Table(pd.DataFrame(cells.grid, dtype=object), None, cells)
    header = cells.grid[0]
    in_body = ~(cells.grid == header).all(1)  # Files that were joined repeat their header.
    frame = pd.DataFrame(cells.grid[in_body], dtype=object)
    return Table(frame, header.tolist(), replace(cells, lines=cells.lines[in_body]))


def _from_frame(frame: pd.DataFrame, path: Path) -> Table:
    names = [as_text(name) for name in frame.columns]
    source = Cells(path, grid=np.empty((0, 0), object), lines=np.arange(1, len(frame) + 1))
    return Table(frame.set_axis(range(len(names)), axis=1), names, source)


def _has_header(cells: Cells, config: FileConfig, known_ids: list[str]) -> bool:
    if config.header != "auto":
        return config.header == "yes"
    first = cells.grid[0].tolist()
    below = cells.grid[1:ROWS_FOR_THE_HEADER]
    if not len(below) or any(looks_like_time(cell) for cell in first):
        return False

    times_begin_below = any(looks_like_time(cell) for cell in below[0])
    has_words = not all(looks_like_number(cell) or is_missing(cell) for cell in first)
    above_row_numbers = first[0] == "" and below[:3, 0].tolist() in (["0", "1", "2"], ["1", "2", "3"])
    if times_begin_below or has_words or above_row_numbers:
        return True

    are_ids = _numbers_are_ids(cells, config.decimal, known_ids)
    meaning = "sensor ids" if are_ids else "readings"
    log.info("The first row of %s is read as %s; --data.header overrides that.", cells.path, meaning)
    return are_ids


def _numbers_are_ids(cells: Cells, decimal: str, known_ids: list[str]) -> bool:
    """Ids in the first row are distinct whole numbers that are known, counted off, or unlike the readings below."""
    first = cells.grid[0].tolist()
    if not all(cell.isdigit() for cell in first) or len(set(first)) < len(first):
        return False
    if known_ids and set(first) >= set(known_ids):
        return True

    numbers = np.array(first, float)
    readings = to_numbers(cells.grid[1:ROWS_FOR_THE_HEADER], replace(cells, lines=cells.lines[1:]), first, decimal)
    readings = readings[~np.isnan(readings)]
    counted_off = len(first) > 2 and (np.diff(numbers) == 1).all()
    above_fractions = len(first) > 4 and readings.size > 0 and (readings % 1 != 0).mean() > 0.5
    mostly_far_larger = (numbers > 2 * readings.max(initial=0)).mean() > 0.5
    return bool(counted_off or above_fractions or mostly_far_larger)
