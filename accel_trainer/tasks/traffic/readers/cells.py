"""Tables as people save them, brought to one form: a grid of cells, with the line that each row came from."""

import csv
import functools
import io
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date, time
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from accel_trainer import UsageError, read_text
from accel_trainer.tasks.traffic.readers import version_1
from accel_trainer.tasks.traffic.readers.reading import Reading
from accel_trainer.tasks.traffic.readers.sheets import read_sheet

log = logging.getLogger(__name__)

MAX_TEXT_BYTES = 2**29
MAX_LINE_CHARACTERS = 2**21
MAX_NUMBER_LENGTH = 100
MAX_QUOTED_LENGTH = 40
#: How many rows the separator and the titles are judged by, and whether the last column is ever filled.
SAMPLED_ROWS = 100
SAMPLED_ROWS_FOR_LAST_COLUMN = 200
#: In the order in which they are tried. The comma comes late, because it may be a decimal mark.
SEPARATORS = ("\t", ";", "|", ",", " ")

MISSING = frozenset(
    ["", "-", "--", "?", "na", "n/a", "#n/a", "nan", "-nan", "<na>", "null", "none", "\\n", "\u2013", "\u2014"]
)
NUMBER = re.compile(r"[+\-\u2212]?[\d.,' \u00a0\u202f\u2019]*\d[\d.,]*(?:[eE][+-]?\d+)?")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_WEEKDAY = r"(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? "
_TIME_FORMS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?(?!\d\d)",  # 2024-01-31
    r"\d\d?[-/.]\d\d?[-/.](\d{4}|\d\d)(?!\d)",  # 31/01/2024
    r"\d{8}[T ]\d\d",  # 20240131T06
    r"\d\d?:\d\d",  # 06:00
    rf"\d\d?\.?[ -]{_MONTH}[ ,-]+\d\d",  # 31 Jan 2024
    rf"{_MONTH} \d\d?,? \d{{4}}",  # Jan 31, 2024
)
_TIME = re.compile(rf"({_WEEKDAY})?({'|'.join(_TIME_FORMS)})", re.IGNORECASE)
_DECLARED_SEPARATOR = re.compile(r'"?sep=(.)"?')
_DOS_END_OF_FILE = "\x1a"


@dataclass
class Cells:
    path: Path
    grid: NDArray[np.object_]  # (rows, columns) of stripped strings.
    lines: NDArray[np.int64]
    separator: str = ""
    empty_line: int | None = None  # The first row of empty cells that lay between others, and was dropped.
    files: NDArray[np.object_] | None = None  # Each row's, if the rows of several were joined.
    row_word: str = "line"

    def place(self, row: int) -> str:
        """For a message."""
        file = self.path if self.files is None else self.files[row]
        return f"{file}, {self.row_word} {self.lines[row]}"

    def of_rows(self, rows: NDArray[Any]) -> Self:
        """Where some of the rows came from. The grid stays as it is."""
        return replace(self, lines=self.lines[rows], files=None if self.files is None else self.files[rows])


class _Row(NamedTuple):
    line: int
    cells: list[str]


class _Sheet(NamedTuple):
    rows: list[_Row]
    separator: str = ""


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING


def looks_like_number(cell: str) -> bool:
    return len(cell) <= MAX_NUMBER_LENGTH and NUMBER.fullmatch(cell) is not None


def looks_like_time(cell: str) -> bool:
    return _TIME.match(cell) is not None


def as_text(value: Any) -> str:
    """A cell of any type, as a CSV file would have it."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace").strip()
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if value is None or value != value:  # NaN alone differs from itself.
        return ""
    return unicodedata.normalize("NFC", str(value).strip())


def quoted(cell: str) -> str:
    """For a message."""
    return repr(cell[:MAX_QUOTED_LENGTH])


def first_with(codes: NDArray[np.int64], code: int) -> int:
    """Where one of the distinct values that `pandas.factorize` found first stands."""
    return int(np.argmax(codes == code))


def read_cells(path: Path, reading: Reading, keep_empty_rows: bool = False) -> Cells:
    """Without title rows, comments, empty rows or empty outer columns."""
    suffix = path.suffix.lower()
    if suffix == ".xls":
        raise UsageError(f"{path} is in Excel's old format. Save it as .xlsx or CSV.")
    if suffix in (".xlsx", ".xlsm"):
        rows, separator = _read_excel(path, reading)
    else:
        rows, separator = _read_text(path, reading)

    filled = [index for index, row in enumerate(rows) if any(row.cells)]
    if not filled:
        raise UsageError(f"{path} is empty: it holds no cells.")
    titles = _count_titles([rows[index].cells for index in filled[:SAMPLED_ROWS]])
    rows = rows[filled[titles] : filled[-1] + 1]
    empty_line = next((row.line for row in rows if not any(row.cells)), None)
    if not keep_empty_rows:
        rows = [row for row in rows if any(row.cells)]

    _make_equally_wide(rows, path)
    grid = np.array([row.cells for row in rows], dtype=object)
    used_columns = np.flatnonzero((grid != "").any(0))
    grid = grid[:, used_columns[0] : used_columns[-1] + 1]
    return Cells(path, grid, np.array([row.line for row in rows]), separator, empty_line)


def _usual_width(rows: Iterable[list[str]]) -> int:
    [(width, _)] = Counter(len(row) for row in rows).most_common(1)
    return width


def _count_titles(rows: list[list[str]]) -> int:
    """A title has words in it, and far fewer filled cells than the table, or another width. Not all rows are titles."""
    width = _usual_width(rows)
    fullest = max(len(row) - row.count("") for row in rows if len(row) == width)
    for index, row in enumerate(rows):
        filled = [cell for cell in row if cell]
        has_words = not all(looks_like_number(cell) or is_missing(cell) or looks_like_time(cell) for cell in filled)
        narrower = len(row) < width - 1
        wider = len(row) > width and len(filled) != fullest
        sparse = len(filled) <= fullest / 2
        is_title = has_words and (narrower or wider or sparse)
        if not is_title:
            return index
    return 0


def _make_equally_wide(rows: list[_Row], path: Path) -> None:
    """In place. A separator at the end of some lines is harmless. Any other difference would shift readings."""
    width = _usual_width(row.cells for row in rows)
    for line, cells in rows:
        if len(cells) == width:
            continue
        if len(cells) > width:
            harmless = not any(cells[width:])
        else:
            harmless = not any(cells) or (len(cells) == width - 1 and _last_column_is_empty(rows, width))
        if not harmless:
            raise UsageError(f"{path}, line {line}: {len(cells)} cells, where other rows have {width}. Mend that row.")
        cells[:] = _padded(cells[:width], width)


def _last_column_is_empty(rows: list[_Row], width: int) -> bool:
    return not any(row.cells[-1] for row in rows[:SAMPLED_ROWS_FOR_LAST_COLUMN] if len(row.cells) == width)


def _padded(cells: list[str], width: int) -> list[str]:
    return cells + [""] * (width - len(cells))


def _read_text(path: Path, reading: Reading) -> _Sheet:
    encoding = reading.config.encoding
    lines = read_text(path, encoding, encoding_flag="--data.encoding", limit=MAX_TEXT_BYTES).split("\n")
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise UsageError(f"{path}, line {number} has over {MAX_LINE_CHARACTERS:,} characters, which is the limit.")
    declared = _DECLARED_SEPARATOR.fullmatch(lines[0].rstrip(" "))
    # What is no row is blanked and not removed, so that the others keep their line numbers.
    hashed = {index: line for index, line in enumerate(lines) if version_1.COMMENT.match(line)}
    lines = ["" if index in hashed else line.rstrip(_DOS_END_OF_FILE) for index, line in enumerate(lines)]
    if declared:
        lines[0] = ""
        separator = declared[1]
    else:
        separator = _guess_separator(lines)
    if separator == " ":
        lines = [line.strip() for line in lines]
    rows = _split_lines(lines, separator, path)
    if hashed and not reading.as_version_1:
        rows = sorted(rows + _rows_among(hashed, rows, separator, path))
    return _Sheet(rows, separator)


def _rows_among(hashed: dict[int, str], others: list[_Row], separator: str, path: Path) -> list[_Row]:
    """Of the lines that begin with #, by index, those that are no comments: `#2 Bridge` is a sensor."""
    if not others:
        return []
    width = _usual_width(row.cells for row in others)
    begins_with_data = _is_data(others[0].cells)
    first_cells = {row.cells[0] for row in others}
    ids_come_first = not _is_data(list(first_cells))
    rows = []
    commented_out = []
    for index, line in hashed.items():
        row = _Row(index + 1, _split_lines([line], separator, path)[0].cells)
        first, *rest = row.cells
        is_above_the_header = row.line < others[0].line and not begins_with_data
        if len(row.cells) != width or is_above_the_header:
            continue
        is_the_header = begins_with_data and row.line == others[0].line - 1 and not first.startswith("# ")
        without_hash = first.lstrip("# ")
        is_like_the_others = looks_like_time(without_hash) or without_hash in first_cells
        has_an_id = any(map(looks_like_time, rest)) or (ids_come_first and _is_data(rest))
        if not is_like_the_others and (has_an_id or is_the_header):
            rows.append(row)
        elif _is_data([without_hash, *rest]):
            commented_out.append(row.line)
    if commented_out:
        log.warning(
            "%s: %d row(s) begin with #, from line %d, and are left out.", path, len(commented_out), commented_out[0]
        )
    return rows


def _is_data(cells: list[str]) -> bool:
    return any(looks_like_number(cell) or looks_like_time(cell) for cell in cells)


def _guess_separator(lines: list[str]) -> str:
    """The first that splits most lines."""
    sample = [line for line in lines if line.strip()][:SAMPLED_ROWS]
    sample = [line.strip(" ") for line in sample]
    for separator in SEPARATORS:
        try:
            rows = list(csv.reader(sample, delimiter=separator, skipinitialspace=True))
        except csv.Error:
            continue
        split = [row for row in rows if len(row) > 1]
        if len(split) > len(sample) / 2:
            return separator
    return ","


def _split_lines(lines: list[str], separator: str, path: Path) -> list[_Row]:
    """Blank lines are left out, but not rows of empty cells."""
    reader = csv.reader(io.StringIO("\n".join(lines)), delimiter=separator, skipinitialspace=True, strict=False)
    shared_text = functools.cache(as_text)  # Readings repeat, so sharing equal strings saves most of the memory.
    rows = []
    try:
        for raw_cells in reader:
            cells = [shared_text(cell) for cell in raw_cells]
            if len(cells) > 1 or any(cells):
                rows.append(_Row(reader.line_num, cells))
    except csv.Error as error:
        raise UsageError(f"{path}, line {reader.line_num}: {error}. Is a quote left open?") from None
    return rows


def _read_excel(path: Path, reading: Reading) -> _Sheet:
    frame = read_sheet(path, reading)
    return _Sheet([_Row(line, row) for line, row in enumerate(frame.map(as_text).to_numpy().tolist(), 1)])
