"""A grid of cells with the line that each row came from, and what a cell's text looks like."""

import re
import unicodedata
from dataclasses import dataclass, replace
from datetime import date, time
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

MAX_NUMBER_LENGTH = 100
MAX_QUOTED_LENGTH = 40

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
