"""CSV and its relatives, a row at a time."""

import csv
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from accel_trainer import UsageError
from accel_trainer.tasks.lm.readers.rows import MAX_ROW_CHARACTERS, CsvRow, Row, check_row_size

log = logging.getLogger(__name__)

DELIMITERS = ",;\t|"
MOST_TITLE_LINES = 20

_EXCEL_DELIMITER_LINE = re.compile(r'"?sep=."?\s*')
_QUOTED = re.compile(r'"[^"]*"')


def csv_rows(blocks: Iterable[str], path: Path, is_row: Callable[[dict[str, Any]], bool]) -> Iterator[Row]:
    """The rows under the header, as dictionaries. Blank rows and repeats of the header are passed over.

    So are titles above the first line whose cells, as the keys of a row, satisfy `is_row`.
    """
    lines = _lines(blocks, path)
    skipped = 0
    for first in lines:
        if _can_be_header(first):
            break
        skipped += 1
    else:
        return

    top = [first, *itertools.islice(lines, MOST_TITLE_LINES)]
    titles = next((count for count, line in enumerate(top) if is_row(_as_keys(line, path))), 0)
    if titles:
        _warn_of_titles(path, skipped + titles)
    skipped += titles
    header = top[titles]
    delimiter = _delimiter(header, path)
    spaced = f"{delimiter} " in header  # Then the space belongs to the separator, and not to the text.
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    reader = csv.reader(itertools.chain(top[titles:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)

    def next_line() -> str:
        return f"{path}, line {skipped + reader.line_num + 1}"

    where = next_line()  # Taken before a row is read, since one may span several lines.
    try:
        names = _column_names(next(reader), where)
        where = next_line()
        for cells in reader:
            if "".join(cells).strip() and cells != names:
                yield where, _by_name(cells, names, delimiter, where)
            where = next_line()
    except csv.Error as error:
        raise UsageError(f"{where}: not valid CSV ({error}). Check the row's quotes.") from None


def _lines(blocks: Iterable[str], path: Path) -> Iterator[str]:
    pending = ""
    number = 1
    for block in blocks:
        *ended, rest = block.split("\n")
        for line in ended:
            yield pending + line + "\n"
            pending = ""
            number += 1
        pending += rest
        check_row_size(len(pending), f"{path}, line {number}")
    if pending:
        yield pending


def _as_keys(line: str, path: Path) -> dict[str, Any]:
    return dict.fromkeys(cell.strip().strip('"') for cell in line.split(_delimiter(line, path)))


@cache  # A file is read more than once.
def _warn_of_titles(path: Path, lines: int) -> None:
    log.warning("%s: the %d line(s) above the header are not used.", path, lines)


def _can_be_header(line: str) -> bool:
    is_blank = not line.strip(" \t\n,;")
    return not is_blank and not _EXCEL_DELIMITER_LINE.fullmatch(line)


def _delimiter(header: str, path: Path) -> str:
    """The commonest in the header, outside quotes. A table of one column has none, and goes by its suffix."""
    delimiter = max(DELIMITERS, key=_QUOTED.sub("", header).count)
    if delimiter not in header and ".tsv" in path.name.lower():
        return "\t"
    return delimiter


def _column_names(cells: list[str], where: str) -> list[str]:
    names = [cell.strip().strip('"') for cell in cells]
    given = [name for name in names if name]
    if len(set(given)) < len(given):
        raise UsageError(f"{where}: two columns have the same name. Rename one.")
    return names


def _by_name(cells: list[str], names: list[str], delimiter: str, where: str) -> dict[str, str]:
    """Empty cells and unnamed columns at the end, which spreadsheets leave, need not match."""
    extra_cells = cells[len(names) :]
    unfilled_columns = names[len(cells) :]
    if any(extra_cells) or any(unfilled_columns):
        raise UsageError(
            f"{where}: {len(cells)} cell(s), but the header has {len(names)}. The first line must name "
            f"the columns, and text with {delimiter!r} or line ends needs quotes."
        )
    return CsvRow({name: cell for name, cell in zip(names, cells, strict=False) if name})
