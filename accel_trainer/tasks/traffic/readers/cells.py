"""Tables as people save them, brought to one form: a grid of cells, with the line that each row came from."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date, time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from accel_trainer import UsageError, read_text
from accel_trainer.tasks.traffic.config import FileConfig
from accel_trainer.tasks.traffic.readers.arrays import choose_key, opening

MAX_TEXT_BYTES = 2**29
MISSING = frozenset(
    ["", "-", "--", "?", "na", "n/a", "#n/a", "nan", "-nan", "<na>", "null", "none", "\\n", "\u2013", "\u2014"]
)
NUMBER = re.compile(r"[+\-\u2212]?[\d.,' \u00a0\u202f\u2019]*\d[\d.,]*(?:[eE][+-]?\d+)?")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = re.compile(
    r"((mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?(?!\d\d)|\d\d?[-/.]\d\d?[-/.](\d{4}|\d\d)(?!\d)|\d{8}[T ]\d\d|\d\d?:\d\d"
    rf"|\d\d?\.?[ -]{_MONTH}[ ,-]+\d\d|{_MONTH} \d\d?,? \d{{4}})",
    re.IGNORECASE,
)


@dataclass
class Cells:
    path: Path
    grid: NDArray[np.object_]  # (rows, columns) of stripped strings.
    lines: NDArray[np.int64]
    separator: str = ""
    empty_line: int | None = None  # The first row of empty cells that lay between others, and was dropped.


def read_cells(path: Path, config: FileConfig, keep_empty_rows: bool = False) -> Cells:
    """Without title rows, comments, empty rows or empty outer columns."""
    if path.suffix.lower() == ".xls":
        raise UsageError(f"{path} is in Excel's old format. Save it as .xlsx or CSV.")
    excel = path.suffix.lower() in (".xlsx", ".xlsm")
    rows, separator = (_excel_rows(path, config.key), "") if excel else _text_rows(path, config.encoding)
    filled = [index for index, (_, row) in enumerate(rows) if any(row)]
    if not filled:
        raise UsageError(f"{path} is empty: it holds no cells.")
    rows = rows[_first_row(rows, filled) : filled[-1] + 1]
    empty_line = next((line for line, row in rows if not any(row)), None)
    rows = [(line, row) for line, row in rows if keep_empty_rows or any(row)]

    width = Counter(len(row) for _, row in rows).most_common(1)[0][0]
    for line, row in rows:
        if len(row) != width:
            # A separator at the end of some lines is harmless. Any other difference would shift readings.
            spare = len(row) == width - 1 and not any(other[-1] for _, other in rows[:200] if len(other) == width)
            if any(row[width:]) or (len(row) < width and any(row) and not spare):
                raise UsageError(
                    f"{path}, line {line}: {len(row)} cells, where other rows have {width}. Mend that row."
                )
            row[:] = (row + [""] * width)[:width]
    grid = np.array([row for _, row in rows], dtype=object)
    used = np.flatnonzero((grid != "").any(0))
    return Cells(path, grid[:, used[0] : used[-1] + 1], np.array([line for line, _ in rows]), separator, empty_line)


def _first_row(rows: list[tuple[int, list[str]]], filled: list[int]) -> int:
    """A title has words in it, and far fewer filled cells than the table, or is narrower."""
    sample = [rows[index][1] for index in filled[:100]]
    width = Counter(map(len, sample)).most_common(1)[0][0]
    fullest = max(sum(map(bool, row)) for row in sample if len(row) == width)
    for index, row in zip(filled, sample, strict=False):
        cells = [cell for cell in row if cell]
        wordy = not all(NUMBER.fullmatch(cell) or cell.lower() in MISSING or looks_like_time(cell) for cell in cells)
        narrow = len(row) < width - 1 or (len(row) > width and len(cells) != fullest)
        if not (wordy and (narrow or len(cells) <= fullest / 2)):
            return index
    return filled[0]


def looks_like_time(cell: str) -> bool:
    return bool(_TIME.match(cell))


def _text_rows(path: Path, encoding: str | None) -> tuple[list[tuple[int, list[str]]], str]:
    lines = read_text(path, encoding, encoding_flag="--data.encoding", limit=MAX_TEXT_BYTES).split("\n")
    declared = re.fullmatch(r'"?sep=(.)"?', lines[0].rstrip(" "))
    comment = re.compile(r"#(?!N/A)(?!\s*[,;\t|])")
    lines = [
        "" if (declared and not index) or comment.match(line) else line.rstrip("\x1a")
        for index, line in enumerate(lines)
    ]
    separator = declared[1] if declared else _separator([line for line in lines if line.strip()][:100])
    if separator == " ":
        lines = [line.strip() for line in lines]
    reader = csv.reader(io.StringIO("\n".join(lines)), delimiter=separator, skipinitialspace=True, strict=False)
    # Readings repeat, so sharing equal strings saves most of the memory.
    shared: dict[str, str] = {}
    try:
        rows = [(reader.line_num, [shared.get(c) or shared.setdefault(c, as_text(c)) for c in row]) for row in reader]
    except csv.Error as error:
        raise UsageError(f"{path}, line {reader.line_num}: {error}. Is a quote left open?") from None
    return [(line, row) for line, row in rows if len(row) > 1 or any(row)], separator


def _separator(lines: list[str]) -> str:
    """The first that splits most lines alike. The comma comes late, because it may be a decimal mark."""
    for separator in "\t;|, ":
        try:
            trimmed = (line.strip(" ") for line in lines)
            widths = Counter(map(len, csv.reader(trimmed, delimiter=separator, skipinitialspace=True)))
        except csv.Error:
            continue
        if sum(count for width, count in widths.items() if width > 1) > len(lines) / 2:
            return separator
    return ","


def _excel_rows(path: Path, key: str | None) -> list[tuple[int, list[str]]]:
    import openpyxl

    with opening(path, "an Excel workbook"):
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        sheets = {}
        for sheet in book.worksheets:
            if key in (None, sheet.title) or key not in book.sheetnames:
                sheet.reset_dimensions()  # Some writers state a wrong size.
                sheets[sheet.title] = [list(map(as_text, row)) for row in sheet.iter_rows(values_only=True)]
        book.close()
    # A sheet of notes is no rival to the sheet of readings.
    sizes = {name: sum(map(any, rows)) for name, rows in sheets.items()}
    rows = sheets[choose_key(path, [name for name, size in sizes.items() if size > max(sizes.values()) / 10], key)]
    width = max(map(len, rows))
    return [(line, row + [""] * (width - len(row))) for line, row in enumerate(rows, 1)]


def as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace").strip()
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None or value != value else unicodedata.normalize("NFC", str(value).strip())


def to_numbers(cells: NDArray[np.object_], where: Cells, names: Sequence[str], decimal: str) -> NDArray[np.float64]:
    """The values of (rows, columns) of cells, NaN where missing. The decimal mark is decided from them all."""
    codes, texts = pd.factorize(cells.ravel())
    plain = [re.sub(r"[' \u00a0\u202f\u2019](?=\d{3}(?!\d))", "", text).replace("\u2212", "-") for text in texts]
    decimal = _decimal_mark(plain, where) if decimal == "auto" else decimal
    mark, group = (",", r"\.") if decimal == "comma" else (r"\.", ",")
    valid = re.compile(rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+)(?:{mark}\d*)?|{mark}\d+)(?:[eE][+-]?\d+)?")
    values = np.full(len(texts), np.nan)
    for index, text in enumerate(plain):
        if valid.fullmatch(text):
            values[index] = float(text.replace(group[-1], "").replace(",", "."))
        elif text.lower() not in MISSING:
            row, column = divmod(int(np.argmax(codes == index)), cells.shape[1])
            raise UsageError(
                f"{where.path}, line {where.lines[row]}, column {names[column]}: {texts[index][:40]!r} is not a number "
                f"with a decimal {decimal}. Mend it, or leave a missing reading empty."
            )
    return values[codes].reshape(cells.shape)


def _decimal_mark(texts: Iterable[str], where: Cells) -> str:
    grouped = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 or 1.234 could be either.
    votes, unsure = Counter[str](), {}
    for text in texts:
        if marks := re.findall("[.,]", text) if NUMBER.fullmatch(text) else []:
            if grouped.fullmatch(text):
                unsure[marks[0]] = text
            else:  # The last mark is the decimal one, unless it repeats.
                votes["comma" if (marks[-1] == ",") == (marks.count(marks[-1]) == 1) else "point"] += 1
    if votes:
        return votes.most_common(1)[0][0]
    if example := unsure.get(",") or (unsure.get(".") if where.separator == ";" else None):
        raise UsageError(f"{where.path}: {example} may hold a decimal mark or a thousands mark. Give --data.decimal.")
    return "point"
