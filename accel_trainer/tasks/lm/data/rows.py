"""Rows that know where they stand, from running text and from what `datasets` opens.

`datasets` reads Parquet and the hub's sets. Its JSON and CSV readers cannot name a line and turn "007" into 7, so
json_rows.py and csv_rows.py do that.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from accel_trainer import UsageError, read_error

#: Where it stands, for messages, and its content. A plain tuple: its repr is in cache keys, and there are millions.
Row = tuple[str, Any]


class Number(str):
    """A number in JSON, as it was written: most are to be read as text, in which 1.50 is not 1.5."""

    def parsed(self) -> int | float:
        try:
            return int(self)
        except ValueError:
            return float(self)


class TableRow(dict[str, Any]):
    """A row from `datasets`, in which each object has the keys of all the column's objects, as nulls."""


MAX_ROW_CHARACTERS = 2**26
PIECE_CHARACTERS = 2**16

# Places where no common tokenizer joins the two sides, the safest first. Each pattern finds the last such place.
_SEAMS = (
    re.compile(r".*[^\W\d_](?= [^\W\d_])", re.DOTALL),  # Between words.
    re.compile(r".*\S(?=\n)", re.DOTALL),  # Before a line end.
    re.compile(r".*.(?=[ -~\u3000-\u9fff])", re.DOTALL),  # Before ASCII or CJK.
)


def check_row_size(characters: int, where: str) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise UsageError(
            f"{where}: the row is over {MAX_ROW_CHARACTERS:,} characters, which is the limit. Save as JSON Lines."
        )


def text_pieces(blocks: Iterable[str], name: str, end_line: bool) -> Iterator[Row]:
    """Running text, in pieces that can be tokenised apart. With `end_line`, the last ends with a line end."""
    pending = ""
    was_cut = False
    for block in blocks:
        pending += block
        start = 0
        while len(pending) - start > PIECE_CHARACTERS:
            stop = _end_of_piece(pending, start)
            yield name, _composed(pending[start:stop])
            start = stop
            was_cut = True
        pending = pending[start:]

    if was_cut or pending.strip():
        if end_line and not pending.endswith("\n"):
            pending += "\n"
        yield name, _composed(pending)


def _end_of_piece(text: str, start: int) -> int:
    limit = start + PIECE_CHARACTERS
    for seam in _SEAMS:
        if found := seam.match(text, start, limit):
            return found.end()
    return limit


def _composed(text: str) -> str:
    """macOS tools write accents as separate marks; the same text must give the same tokens."""
    return unicodedata.normalize("NFC", text)


def dataset_rows(load: Callable[[], Iterable[Any]], name: str) -> Iterator[Row]:
    """The rows of something that `datasets` opens."""
    number = 0
    try:
        for number, row in enumerate(load(), 1):
            yield f"{name}, row {number}", TableRow(row)
    except Exception as error:  # Each loader and the hub's client have errors of their own.
        raise read_error(error, f"{name} cannot be read after row {number}: {str(error).strip()[:300]}") from None
