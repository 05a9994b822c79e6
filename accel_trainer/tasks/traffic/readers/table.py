"""A table from any format, with its header, if it has one, set apart from its rows."""

import itertools
import logging
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.config import FileConfig
from accel_trainer.tasks.traffic.readers.arrays import check_size, choose_key, is_numeric, opening
from accel_trainer.tasks.traffic.readers.cells import (
    Cells,
    Compactor,
    as_text,
    is_missing,
    looks_like_number,
    looks_like_time,
    to_numbers,
)
from accel_trainer.tasks.traffic.readers.csv_excel import read_blocks
from accel_trainer.tasks.traffic.readers.reading import NoSuchColumnError, Reading
from accel_trainer.tasks.traffic.series import Integers

log = logging.getLogger(__name__)

# How pandas' attributes look when they are pickles, which are never loaded.
_PICKLED_NONE = "N."
_PICKLED_ZERO_OFFSET = "(I0\nI0\nI0\n"

#: How many rows a column, and the header, are judged by.
ROWS_FOR_A_COLUMN = 50
ROWS_FOR_THE_HEADER = 2000
MAX_LISTED_COLUMNS = 12
CLOCK = re.compile(r"\d\d?:\d\d")


# Parquet and HDF5


def read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow.parquet

    with opening(path, "Parquet"):
        metadata = pyarrow.parquet.read_metadata(path)
        check_size(path, metadata.num_rows * metadata.num_columns)
        frame = pd.read_parquet(path)
    # An index of integers without a name is only pandas' row numbers.
    only_row_numbers = frame.index.dtype.kind in "iu" and not any(frame.index.names)
    return frame.reset_index(drop=only_row_numbers)


def read_hdf(path: Path, config: FileConfig) -> pd.DataFrame:
    """Read a DataFrame through h5py, because pandas' own reader unpickles the file's attributes.

    In pandas' fixed format, axis0 holds the columns' names and axis1 the index.
    """
    import h5py

    with opening(path, "HDF5"), h5py.File(path) as file:
        group = _hdf_group(file, path, config.key)
        check_size(path, group["axis0"].size * group["axis1"].size)
        frame = _hdf_columns(group, path)
        index = group["axis1"][:]
        kind = as_text(group["axis1"].attrs.get("kind"))
        if kind.startswith("datetime64"):
            dtype = np.dtype(kind if "[" in kind else "datetime64[ns]")
            times = pd.DatetimeIndex(index.astype(dtype))
            zone = as_text(group["axis1"].attrs.get("tz"))
            frame.insert(0, "timestamp", _in_stored_zone(times, zone, path, config))
        elif kind == "string":
            frame.insert(0, "timestamp", [as_text(value) for value in index])
    return frame


def _hdf_group(file: Any, path: Path, key: str | None) -> Any:
    """The group that holds the DataFrame."""
    names: list[str] = []

    def note_if_from_pandas(name: str, node: Any) -> None:
        if "pandas_type" in node.attrs:
            names.append(name)

    file.visititems(note_if_from_pandas)
    if names:
        asked = None if key is None else key.strip("/")
        group = file[choose_key(path, names, asked)]
        if "axis0" in group and "axis1" in group:
            return group
    raise UsageError(f"{path} is not a plain DataFrame in pandas' fixed format. Save it as Parquet or CSV.")


def _hdf_columns(group: Any, path: Path) -> pd.DataFrame:
    """pandas stores the columns in one block for each type."""
    columns: dict[str, Any] = {}
    for block in range(int(group.attrs.get("nblocks", 1))):
        values = group[f"block{block}_values"]
        stored_elsewhere = values.is_virtual or values.external
        if not is_numeric(values.dtype) or stored_elsewhere or "value_type" in values.attrs:
            raise UsageError(f"{path} has columns that are not plain numbers. Save it as Parquet or CSV.")
        columns.update(zip(_hdf_names(group[f"block{block}_items"]), values[:].T, strict=True))
    return pd.DataFrame({name: columns[name] for name in _hdf_names(group["axis0"])})


def _hdf_names(dataset: Any) -> list[str]:
    return [as_text(name) for name in dataset[:].tolist()]


def _in_stored_zone(times: pd.DatetimeIndex, zone: str, path: Path, config: FileConfig) -> pd.DatetimeIndex:
    """If there is a zone, the times are stored in UTC, and the zone is a name or a pickle."""
    if zone in ("", _PICKLED_NONE):
        return times
    in_utc = times.tz_localize("UTC")
    is_pickle = "\n" in zone
    if not is_pickle:
        return in_utc.tz_convert(zone)
    is_utc = "utc" in zone.lower() or _PICKLED_ZERO_OFFSET in zone
    if not is_utc and not config.timezone:
        raise UsageError(f"{path} names its time zone in a pickle. Give the zone with --data.timezone.")
    return in_utc


# Tables


@dataclass
class Table:
    frame: pd.DataFrame  # Its columns are numbered.
    names: list[str] | None
    source: Cells  # Where its rows came from.
    value_column: int | None = None  # If the table's form says which it is.
    layouts: Integers | None = None  # For each row of joined files, a number for its file's set of columns.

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
        raise NoSuchColumnError(f"{flag} {name}: {self.source.path} has no such column. It has {listed}.")

    def find_all(self, names: str, flag: str) -> list[int]:
        """The columns in a list of names, which commas separate unless one column has the whole list as its name."""
        is_one_name = self.names is not None and names in self.names
        return [self.find(name, flag) for name in ([names] if is_one_name else names.split(","))]

    def sample(self, column: int) -> list[str]:
        """The column's first cells, without the missing ones."""
        texts = [as_text(value) for value in self.frame[column].head(ROWS_FOR_A_COLUMN)]
        return [text for text in texts if not is_missing(text)]

    def numbers(self, columns: list[int], decimal: str, codes: Collection[str] = ()) -> NDArray[np.floating]:
        """The columns' values as (rows, columns), with NaN for a cell that is missing or is one of `codes`."""
        texts = [column for column in columns if not is_numeric(self.frame[column].dtype)]
        dtypes = [self.frame[column].dtype for column in set(columns) - set(texts)]
        is_compact = bool(dtypes) and all(dtype == np.float32 for dtype in dtypes)
        values = np.empty((len(self.frame), len(columns)), np.float32 if is_compact else np.float64)
        of_texts = dict(zip(texts, self._parsed(texts, decimal, codes).T, strict=True)) if texts else {}
        with np.errstate(over="ignore"):  # What becomes infinite is refused later.
            for place, column in enumerate(columns):
                own = of_texts.get(column)
                values[:, place] = self.frame[column].to_numpy(values.dtype, na_value=np.nan) if own is None else own
        return values

    def _parsed(self, columns: list[int], decimal: str, codes: Collection[str]) -> NDArray[np.float64]:
        part = self.frame[columns]
        if any(pd.api.types.infer_dtype(cells, skipna=False) != "string" for _, cells in part.items()):
            part = part.map(as_text)
        if codes:
            part = part.mask(part.isin(codes), "")
        return to_numbers(part.to_numpy(object), self.source, [self.name(column) for column in columns], decimal)


def joined(path: Path, tables: list[Table], reading: Reading) -> Table:
    """The rows of all the files' `tables`, which `path` stands for. Columns are matched by name."""
    if len(tables) == 1:
        return tables[0]
    check_size(path, sum(table.frame.size for table in tables))
    first = tables[0]
    for table in tables:
        _require_alike(table, first)

    compact = {table.name(column) for table in tables for column, dtype in table.frame.dtypes.items() if dtype == "f4"}
    for table in tables:  # Each file's own decimal mark decides what its texts stand for.
        if texts := [
            column for column in table.frame if table.name(column) in compact and table.frame[column].dtype == "O"
        ]:
            table.frame[texts] = table.numbers(texts, reading.config.decimal, reading.codes()).astype(np.float32)

    named = [table.frame.set_axis(table.names or table.frame.columns, axis=1) for table in tables]
    frame = pd.concat(named, ignore_index=True)
    if all(table.source.is_text for table in tables):
        texts = [name for name, dtype in frame.dtypes.items() if dtype != "f4"]
        frame[texts] = frame[texts].astype(object).fillna("")
    source = replace(
        first.source,
        path=path,
        is_text=all(table.source.is_text for table in tables),
        lines=np.concatenate([table.source.lines for table in tables]),
        files=np.repeat(
            np.array([table.source.path for table in tables], object), [len(table.frame) for table in tables]
        ),
        empty_line=next((table.source.empty_line for table in tables if table.source.empty_line), None),
    )
    layouts = pd.factorize(pd.Series([frozenset(table.names or ()) for table in tables]))[0]
    return Table(
        frame.set_axis(range(frame.shape[1]), axis=1),
        first.names and list(frame.columns),
        source,
        layouts=layouts.repeat([len(table.frame) for table in tables]),
    )


def _require_alike(table: Table, first: Table) -> None:
    if table.names and first.names:
        if len(set(table.names)) < len(table.names):
            raise UsageError(f"{table.source.path} has two columns of one name. Rename or remove one.")
        is_alike = len(set(table.names) & set(first.names)) > 0
    else:
        is_alike = table.names == first.names and table.frame.shape[1] == first.frame.shape[1]
    if not is_alike:
        raise UsageError(
            f"{table.source.path} has other columns than {first.source.path}. "
            "Name the files of readings alone, with a pattern such as 'counts/2024*.csv'."
        )


def load_table(path: Path, reading: Reading, keep_empty_rows: bool = False) -> Table:
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        return _from_frame(read_parquet(path), path)
    if suffix in (".h5", ".hdf5", ".hdf"):
        return _from_frame(read_hdf(path, reading.config), path)

    blocks = read_blocks(path, reading, keep_empty_rows)
    first = next(blocks)
    header = first.grid[0] if _has_header(first, reading) else None
    body = _without_header(first, header)
    names = None if header is None else header.tolist()
    second = next(blocks, None)
    if second is None:
        return Table(pd.DataFrame(body.grid, dtype=object), names, body)
    others = (_without_header(block, header) for block in itertools.chain([second], blocks))
    return _from_blocks(body, others, names, reading)


def _without_header(cells: Cells, header: NDArray[np.object_] | None) -> Cells:
    """Files that were joined repeat their header."""
    if header is None:
        return cells
    in_body = ~(cells.grid == header).all(1)
    return replace(cells.of_rows(in_body), grid=cells.grid[in_body])


def _from_blocks(first: Cells, others: Iterator[Cells], names: list[str] | None, reading: Reading) -> Table:
    compactor = Compactor(first, reading.config.decimal)
    is_used = np.array(names or [""] * first.grid.shape[1], object) != ""
    lines = []
    empty_line = None
    for block in itertools.chain([first], others):
        compactor.add(block.grid)
        is_used |= (block.grid != "").any(0)
        lines.append(block.lines)
        empty_line = empty_line or block.empty_line
    used = slice(is_used.argmax(), len(is_used) - is_used[::-1].argmax())
    frame = compactor.frame().iloc[:, used]
    source = replace(first, lines=np.concatenate(lines), empty_line=empty_line)
    return Table(frame.set_axis(range(frame.shape[1]), axis=1), names and names[used], source)


def _from_frame(frame: pd.DataFrame, path: Path) -> Table:
    names = [as_text(name) for name in frame.columns]
    source = Cells(
        path, grid=np.empty((0, 0), object), lines=np.arange(1, len(frame) + 1), row_word="row", is_text=False
    )
    return Table(frame.set_axis(range(len(names)), axis=1), names, source)


def _has_header(cells: Cells, reading: Reading) -> bool:
    config = reading.config
    if config.header != "auto":
        return config.header == "yes"
    first = cells.grid[0].tolist()
    below = cells.grid[1:ROWS_FOR_THE_HEADER]
    if len(below) and sum(CLOCK.match(cell) is not None for cell in first) > 2:  # A column for each time of day.
        return True
    if not len(below):  # As in the file of a day without readings.
        return not any(looks_like_time(cell) or looks_like_number(cell) for cell in first)
    if any(looks_like_time(cell) for cell in first):
        return False

    times_begin_below = any(looks_like_time(cell) for cell in below[0])
    has_words = not all(looks_like_number(cell) or is_missing(cell) for cell in first)
    above_row_numbers = first[0] == "" and below[:3, 0].tolist() in (["0", "1", "2"], ["1", "2", "3"])
    if times_begin_below or has_words or above_row_numbers:
        return True

    are_ids = _numbers_are_ids(cells, config.decimal, reading.sensors)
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
