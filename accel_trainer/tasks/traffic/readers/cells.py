"""A grid of cells with the line that each row came from, and the numbers in them."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, time
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from accel_trainer import UsageError

MAX_NUMBER_LENGTH = 100
MAX_QUOTED_LENGTH = 40
#: A column is plainly readings if a block has more different values in it, or if it is far into a wide table.
MOST_IDS = 20_000
WIDEST_LONG_TABLE = 16
LEADING_COLUMNS = 4
ROWS_FOR_THE_MARK = 2000
LARGEST_FRACTION = 20_000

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

_SPACE_BETWEEN_THOUSANDS = re.compile(r"[' \u00a0\u202f\u2019](?=\d{3}(?!\d))")  # Or an apostrophe.
#: The decimal mark and the thousands mark, for each value of --data.decimal.
_MARKS = {"point": (".", ","), "comma": (",", ".")}
_MINUS_SIGN = "\u2212"
_EITHER_MARK = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 or 1.234.


# Cells


@dataclass
class Cells:
    path: Path
    grid: NDArray[np.object_]  # (rows, columns) of stripped strings.
    lines: NDArray[np.int64]
    separator: str = ""
    empty_line: int | None = None  # The first row of empty cells that lay between others, and was dropped.
    files: NDArray[np.object_] | None = None  # Each row's, if the rows of several were joined.
    row_word: str = "line"
    is_text: bool = True  # Not if the file's columns have types.

    def place(self, row: int) -> str:
        """The file and line, for a message."""
        file = self.path if self.files is None else self.files[row]
        return f"{file}, {self.row_word} {self.lines[row]}"

    def of_rows(self, rows: NDArray[Any]) -> Self:
        """Where some of the rows came from. The grid stays as it is."""
        return replace(self, lines=self.lines[rows], files=None if self.files is None else self.files[rows])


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
    """A cell in quotes, for a message."""
    return repr(cell[:MAX_QUOTED_LENGTH])


def first_with(codes: NDArray[np.int64], code: int) -> int:
    """Where one of the distinct values that `pandas.factorize` found first stands."""
    return int(np.argmax(codes == code))


# Numbers


def to_numbers(cells: NDArray[np.object_], source: Cells, names: Sequence[str], decimal: str) -> NDArray[np.float64]:
    """The values of (rows, columns) of cells, NaN where missing. The decimal mark is decided from them all."""
    codes, texts = pd.factorize(cells.ravel())
    plain = pd.Series(texts, dtype=object)
    plain = plain.str.replace(_SPACE_BETWEEN_THOUSANDS, "", regex=True).str.replace(_MINUS_SIGN, "-")
    if decimal == "auto":
        decimal = _guess_decimal(plain, source)
    values = _parse_numbers(plain, *_MARKS[decimal])

    is_wrong = values.isna() & ~plain.str.lower().isin(MISSING)
    if is_wrong.any():
        index = is_wrong.idxmax()
        row, column = divmod(first_with(codes, index), cells.shape[1])
        raise UsageError(
            f"{source.place(row)}, column {names[column]}: "
            f"{quoted(texts[index])} is not a number with a decimal {decimal}. "
            "Mend it, leave a missing reading empty, or list it in --data.missing-values."
        )
    return values.to_numpy()[codes].reshape(cells.shape)


def _parse_numbers(texts: pd.Series, decimal_mark: str, thousands_mark: str) -> pd.Series:
    """The texts' values, with NaN for what is no number. pandas' own `thousands` would read 1,5 as 15."""
    decimal = re.escape(decimal_mark)
    thousands = re.escape(thousands_mark)
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{thousands}\d{{3}})+)"
    number = re.compile(rf"[+-]?(?:{whole}(?:{decimal}\d*)?|{decimal}\d+)(?:[eE][+-]?\d+)?")
    numbers = texts[texts.str.fullmatch(number)]
    with_a_point = numbers.str.replace(thousands_mark, "").str.replace(decimal_mark, ".")
    return with_a_point.astype(np.float64).reindex(texts.index)


def _guess_decimal(texts: pd.Series, source: Cells) -> str:
    """The decimal mark, point or comma, by a vote of the numbers that can be read in one way only."""
    marked = texts[texts.map(looks_like_number).astype(bool) & texts.str.contains("[.,]")]
    is_ambiguous = marked.str.fullmatch(_EITHER_MARK)
    votes = marked[~is_ambiguous].map(_decimal_of)
    if len(votes):
        return str(votes.value_counts(sort=False).idxmax())

    # Semicolons suggest that a point is between thousands.
    doubtful = marked[marked.str.contains("[.,]" if source.separator == ";" else ",")]
    if len(doubtful):
        raise UsageError(
            f"{source.path}: {doubtful.iloc[-1]} may hold a decimal mark or a thousands mark. Give --data.decimal."
        )
    return "point"


def _decimal_of(number: str) -> str:
    """One number's decimal mark. A mark that repeats is between thousands, so the decimal one is the other."""
    last = max(".,", key=number.rfind)
    if number.count(last) == 1:
        return "comma" if last == "," else "point"
    return "point" if last == "," else "comma"


# The columns of a large file


class Compactor:
    """Turns the blocks of a large file into columns. Those that are plainly readings become numbers at once.

    As text they would take several times the file's size. A column with any other cell stays text, for `to_numbers`.
    """

    def __init__(self, first: Cells, decimal: str) -> None:
        """`first` is the first block's body."""
        width = first.grid.shape[1]
        is_varied = [len(pd.unique(column)) > MOST_IDS for column in first.grid.T]
        is_a_sensor = (np.arange(width) >= LEADING_COLUMNS) & (width > WIDEST_LONG_TABLE)
        self._is_numeric = is_a_sensor | is_varied  # Ids must stay as they are written.
        self._mark = self._decimal_mark(first, decimal)
        fraction = "" if self._mark is None else rf"(?:{re.escape(self._mark)}\d+)?"
        self._plain = re.compile(rf"-?(?:0|[1-9]\d{{0,6}}){fraction}")
        self._numbers: list[NDArray[np.float32]] = []  # (rows, columns) for each block.
        self._texts: dict[int, list[NDArray[np.object_]]] = {
            int(column): [] for column in np.flatnonzero(~self._is_numeric)
        }
        self._numeric_columns: list[int] = np.flatnonzero(self._is_numeric).tolist()

    def _decimal_mark(self, first: Cells, decimal: str) -> str | None:
        """None if the first block does not settle it."""
        texts = pd.Series(pd.unique(first.grid[:ROWS_FOR_THE_MARK, self._is_numeric].ravel()), dtype=object)
        marked = texts[texts.map(looks_like_number).astype(bool) & texts.str.contains("[.,]")]
        if decimal == "auto" and not marked.str.fullmatch(_EITHER_MARK).all():
            decimal = _guess_decimal(marked, first)
        elif decimal == "auto" and first.separator == ",":
            decimal = "point"
        return None if decimal == "auto" else _MARKS[decimal][0]

    def add(self, grid: NDArray[np.object_]) -> None:
        cells = grid[:, self._numeric_columns]
        codes, texts = pd.factorize(cells.ravel())
        values = np.array([self._number(text) for text in texts], np.float32)[codes].reshape(cells.shape)
        for place in np.flatnonzero(np.isinf(values).any(0)):
            column = self._numeric_columns[place]
            if column not in self._texts:
                self._texts[column] = [self._as_texts(block[:, place]) for block in self._numbers]
        self._numbers.append(values)
        for column, pieces in self._texts.items():
            pieces.append(grid[:, column].copy())

    def _number(self, text: str) -> float:
        """Infinity stands for a cell that is no plain number, or may be one of Excel's days, which needs all digits."""
        if not self._plain.fullmatch(text):
            return np.nan if is_missing(text) else np.inf
        value = float(text.replace(",", "."))
        return np.inf if abs(value) > LARGEST_FRACTION and not value.is_integer() else value

    def _as_texts(self, values: NDArray[np.float32]) -> NDArray[np.object_]:
        codes, distinct = pd.factorize(values, use_na_sentinel=False)
        texts = ["" if np.isnan(value) else np.format_float_positional(value, trim="-") for value in distinct]
        return np.array([text.replace(".", self._mark or ".") for text in texts], object)[codes]

    def frame(self) -> pd.DataFrame:
        numbers = np.concatenate(self._numbers)
        self._numbers.clear()
        columns = {column: numbers[:, place] for place, column in enumerate(self._numeric_columns)}
        while self._texts:
            column, pieces = self._texts.popitem()
            columns[column] = pd.Series(np.concatenate(pieces), dtype=object, copy=False)
        return pd.DataFrame(dict(sorted(columns.items())), copy=False)
