"""From a table to readings: which row is the header, which column is what, and whether it is wide or long."""

import logging
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.config import FileConfig
from accel_trainer.tasks.traffic.readers.cells import (
    MISSING,
    NUMBER,
    Cells,
    as_text,
    looks_like_time,
    read_cells,
    to_numbers,
)
from accel_trainer.tasks.traffic.readers.frames import read_hdf, read_parquet
from accel_trainer.tasks.traffic.readers.times import to_grid
from accel_trainer.tasks.traffic.series import MAX_READINGS, Floats, Integers, Series, show_time

log = logging.getLogger(__name__)

TIME_NAME = re.compile(r"(date|time|datetime|date.time|time.?stamp|ts|epoch|unix.?time)([_ ].*)?", re.IGNORECASE)
SENSOR_NAME = re.compile(
    r"(sensor|station|detector|node|site|link|segment|location|counter).?(id|no|name)?|id", re.IGNORECASE
)
INDEX_NAME = re.compile(r"|index|step|row|#|unnamed: 0", re.IGNORECASE)


@dataclass
class Table:
    frame: pd.DataFrame  # Its columns are numbered.
    names: list[str] | None
    source: Cells

    def place(self, row: int) -> str:
        return f"{self.source.path}, line {self.source.lines[row]}"

    def name(self, column: int) -> str:
        return self.names[column] if self.names else str(column + 1)

    def find(self, name: str, flag: str) -> int:
        """A column by its name or, without a header, its number from 1."""
        names = [self.name(column) for column in self.frame]
        for wanted, among in ((name, names), (name.strip().lower(), [each.lower() for each in names])):
            if wanted in among:
                return int(self.frame.columns[among.index(wanted)])
        raise UsageError(f"{flag} {name}: {self.source.path} has no such column. It has {', '.join(names[:12])}.")

    def sample(self, column: int) -> list[str]:
        return [text for text in map(as_text, self.frame[column].head(50)) if text.lower() not in MISSING]

    def numbers(self, columns: list[int], decimal: str) -> Floats:
        part = self.frame[columns]
        if all(dtype.kind in "biuf" for dtype in part.dtypes):
            return part.to_numpy(np.float64, na_value=np.nan)
        cells = part.to_numpy(object) if self.source.grid.size else part.map(as_text).to_numpy(object)
        values: NDArray = to_numbers(cells, self.source, [self.name(column) for column in columns], decimal)
        return values


def read_table(
    path: Path, config: FileConfig, known: list[str], interval: int | None
) -> Series | tuple[Floats, list[str] | None]:
    """A series or, if the table has no timestamps, its values and sensor ids."""
    table = _load(path, config, known)
    times, columns = _take_times(table, config)
    if not columns or not len(table.frame):
        raise UsageError(f"{path} holds no readings.")
    if times is None:
        if config.sensor_column or config.value_column:
            raise UsageError(
                f"{path} has no column of timestamps that could be found. Name it with --data.time-column."
            )
        if table.source.empty_line is not None and config.empty_rows != "skip":
            if config.empty_rows == "auto":
                raise UsageError(
                    f"{path}, line {table.source.empty_line}: without timestamps, an empty row may be a step with no "
                    "readings or nothing at all. Give --data.empty-rows missing or skip."
                )
            table = _load(path, config, known, keep_empty_rows=True)
        columns = _without_notes(table, columns)
        return table.numbers(columns, config.decimal)[..., None], _sensor_ids(table, columns)

    if config.start is not None:
        log.warning("%s has timestamps, so --data.start is not used.", path)
    if (sensor_column := _sensor_column(table, times, columns, config)) is None:
        columns = _without_notes(table, columns)
        ids, which = _sensor_ids(table, columns), np.zeros(len(times), np.int64)
        readings = table.numbers(columns, config.decimal)
    else:
        ids, which = _long_ids(table, sensor_column)
        others = [column for column in columns if column != sensor_column]
        readings = table.numbers(_value_columns(table, others, config), config.decimal)
    grid = to_grid(times, which, config, table.place, interval)
    sensors = ids or [str(index) for index in range(len(columns))]
    groups = int(which.max()) + 1
    if len(grid.clock) * groups * readings.shape[1] > MAX_READINGS:
        raise UsageError(f"{path} would fill {len(grid.clock):,} steps x {len(sensors):,} sensors, which is too many.")

    slots, values = grid.steps * groups + which, np.full((len(grid.clock) * groups, readings.shape[1]), np.nan)
    rows, channels = np.nonzero(~np.isnan(readings))
    values[slots[rows], channels] = readings[rows, channels]
    if (clashes := np.flatnonzero(values[slots[rows], channels] != readings[rows, channels])).size:
        row, channel = rows[clashes[0]], channels[clashes[0]]
        other = np.flatnonzero((slots == slots[row]) & (readings[:, channel] == values[slots[row], channel]))[-1]
        raise UsageError(
            f"{table.place(row)} and line {table.source.lines[other]}: conflicting duplicate readings for sensor "
            f"{sensors[channel if sensor_column is None else which[row]]} at {show_time(grid.clock[grid.steps[row]])}, "
            f"{readings[row, channel]:g} and {readings[other, channel]:g}. Remove one or, if the clocks changed then, "
            "give --data.timezone."
        )
    shaped: NDArray = values.reshape(len(grid.clock), len(sensors), -1)
    return Series(shaped, sensors, grid.clock, grid.interval, named=ids is not None, end_instant=grid.end_instant)


def _load(path: Path, config: FileConfig, known: list[str], keep_empty_rows: bool = False) -> Table:
    if (suffix := path.suffix.lower()) in (".parquet", ".pq", ".h5", ".hdf5", ".hdf"):
        frame = read_parquet(path) if suffix in (".parquet", ".pq") else read_hdf(path, config)
        source = Cells(path, np.empty((0, 0), object), np.arange(1, len(frame) + 1))
        return Table(frame.set_axis(range(frame.shape[1]), axis=1), list(map(as_text, frame.columns)), source)
    cells = read_cells(path, config, keep_empty_rows)
    if not (_has_header(cells, config, known) if config.header == "auto" else config.header == "yes"):
        return Table(pd.DataFrame(cells.grid, dtype=object), None, cells)
    body = ~(cells.grid == cells.grid[0]).all(1)  # Files that were joined repeat their header.
    frame = pd.DataFrame(cells.grid[body], dtype=object)
    return Table(frame, cells.grid[0].tolist(), replace(cells, lines=cells.lines[body]))


def _has_header(cells: Cells, config: FileConfig, known: list[str]) -> bool:
    first, rest = cells.grid[0].tolist(), cells.grid[1:2000]
    if not len(rest) or any(map(looks_like_time, first)):
        return False
    if any(map(looks_like_time, rest[0])) or any(not NUMBER.fullmatch(c) and c.lower() not in MISSING for c in first):
        return True
    if first[0] == "" and rest[:3, 0].tolist() in (["0", "1", "2"], ["1", "2", "3"]):
        return True
    # Numbers alone. Ids are distinct whole numbers that are known, counted off, or unlike the readings below.
    ids = all(cell.isdigit() for cell in first) and len(set(first)) == len(first)
    if ids and not (known and set(first) >= set(known)):
        numbers = np.array(first, float)
        body = to_numbers(rest, replace(cells, lines=cells.lines[1:]), first, config.decimal)
        body = body[~np.isnan(body)]
        counted = len(first) > 2 and bool((np.diff(numbers) == 1).all())
        fractional = len(first) > 4 and body.size and (body % 1 != 0).mean() > 0.5
        ids = bool(counted or fractional or (numbers > 2 * body.max(initial=0)).mean() > 0.5)
    log.info(
        "The first row of %s is read as %s; --data.header overrides that.",
        cells.path,
        "sensor ids" if ids else "readings",
    )
    return ids


def _take_times(table: Table, config: FileConfig) -> tuple[pd.Series | None, list[int]]:
    """The timestamps, if any, and the columns that are left."""
    frame, columns = table.frame, list(table.frame.columns)
    counting = (np.arange(len(frame)) + first for first in (0, 1))
    if table.names and INDEX_NAME.fullmatch(table.names[0]):  # Row numbers, as pandas writes them.
        numbers = pd.to_numeric(frame[0], errors="coerce")
        unnamed = not table.names[0] and len(frame) and numbers.notna().all() and numbers.max() < 1e8
        columns = columns[1:] if unnamed or any((numbers == count).all() for count in counting) else columns

    timed = [c for c in columns if (sample := table.sample(c)) and 2 * sum(map(looks_like_time, sample)) > len(sample)]
    clocks = [column for column in timed if re.match(r"\d\d?:", table.sample(column)[0])]
    dates = [column for column in timed if column not in clocks]
    if config.time_column is not None:
        chosen = table.find(config.time_column, "--data.time-column")
        chosen = dates[0] if chosen in clocks and dates else chosen
    else:
        named = [column for column in columns if table.names and TIME_NAME.fullmatch(table.names[column])]
        # Unix times need no header to be told from readings.
        unix = [c for c in columns[:1] if (s := table.sample(c)) and all(re.fullmatch(r"1\d{9}(\d{3})?", t) for t in s)]
        if not (found := dates or clocks or named or unix):
            return None, columns
        chosen = found[0]
    times = frame[chosen]
    if chosen in dates and clocks:  # The date and the time of day in columns of their own.
        times = times.map(as_text).str.replace("T00:00:00", "") + " " + frame[clocks[0]].map(as_text)
    elif chosen not in timed and len(times) > 1:
        numbers = pd.to_numeric(times, errors="coerce")
        if (numbers.diff()[1:] == 1).all() and numbers.iloc[0] < 20_000:  # Steps counted off, and no times.
            return None, [column for column in columns if column != chosen]
    return times, [column for column in columns if column != chosen and column not in timed]


def _sensor_column(table: Table, times: pd.Series, columns: list[int], config: FileConfig) -> int | None:
    """None if the table is wide, with a column for each sensor."""
    if config.sensor_column is not None:
        return table.find(config.sensor_column, "--data.sensor-column")
    named = [column for column in columns if SENSOR_NAME.fullmatch(table.name(column))]
    if len(named) == 1 and len(columns) > 1:
        return named[0]
    if times.nunique() > 0.7 * len(times) and config.value_column is None:
        return None
    # A sensor's id tells apart the rows of one time, and recurs far more often than a reading does.
    rows = table.frame.assign(time=times).drop_duplicates()
    if rows["time"].nunique() > 0.7 * len(rows) and config.value_column is None:
        return None
    fewest = min(columns, key=lambda column: (rows.duplicated(["time", column]).mean() > 0.05, rows[column].nunique()))
    if len(columns) < 2 or rows[fewest].nunique() > 3 * rows["time"].value_counts().max():
        return None
    log.info("Column %s is read as the sensor's id; --data.sensor-column overrides that.", table.name(fewest))
    return fewest


def _value_columns(table: Table, others: list[int], config: FileConfig) -> list[int]:
    if config.value_column is not None:
        whole = config.value_column in map(table.name, others)
        names = [config.value_column] if whole else config.value_column.split(",")
        return [table.find(name, "--data.value-column") for name in names]
    numeric = [column for column in others if any(map(NUMBER.fullmatch, table.sample(column)))]
    if len(others) != 1 and len(numeric) != 1:
        choices = ", ".join(map(table.name, numeric or others)) or "none"
        raise UsageError(
            f"{table.source.path}: name the column of readings with --data.value-column. It has {choices}."
        )
    return numeric or others


def _without_notes(table: Table, columns: list[int]) -> list[int]:
    """In a wide table, a column that has words and never a digit is no sensor."""
    if table.names is None:
        return columns
    worded = (
        c for c in columns if table.frame[c].dtype.kind not in "biuf" and not any(map(NUMBER.match, table.sample(c)))
    )
    texts = {c: "".join(t for t in map(as_text, table.frame[c].unique()) if t.lower() not in MISSING) for c in worded}
    notes = [column for column, text in texts.items() if text and not re.search(r"\d", text)]
    if not notes or notes == columns:
        return columns
    log.warning(
        "%s: column %s holds no numbers, and is left out.", table.source.path, ", ".join(map(table.name, notes))
    )
    return [column for column in columns if column not in notes]


def _sensor_ids(table: Table, columns: list[int]) -> list[str] | None:
    if table.names is None:
        return None
    ids = [table.names[column] for column in columns]
    if "" in ids:
        raise UsageError(f"{table.source.path}: column {columns[ids.index('')] + 1} has no name. Name or remove it.")
    if repeated := [sensor for sensor, count in Counter(ids).items() if count > 1]:
        raise UsageError(f"{table.source.path}: sensor {repeated[0]} has more than one column. Rename or remove one.")
    return ids


def _long_ids(table: Table, column: int) -> tuple[list[str], Integers]:
    """The ids, sorted with numbers by value so that the order of rows does not matter, and each row's place in them."""
    codes, unique = pd.factorize(table.frame[column], use_na_sentinel=False)
    texts = [re.sub(r"^(\d+)\.0$", r"\1", as_text(value)) for value in unique]
    if "" in texts:
        raise UsageError(f"{table.place(int(np.argmax(codes == texts.index(''))))}: there is no sensor id. Add it.")
    alike: dict[str, int] = {}
    for index, text in enumerate(texts):
        first = alike.setdefault(unicodedata.normalize("NFKC", text).casefold().rstrip("."), index)
        if texts[first] != text:
            raise UsageError(
                f"{table.place(int(np.argmax(codes == index)))}: sensor {text!r} looks like {texts[first]!r} of line "
                f"{table.source.lines[np.argmax(codes == first)]}. Spell them alike, or make them plainly different."
            )
    ids = sorted(set(texts), key=lambda text: (re.sub(r"\d+", lambda digits: digits[0].zfill(30), text), text))
    places = {sensor: index for index, sensor in enumerate(ids)}
    return ids, np.array([places[text] for text in texts])[codes]
