"""JSON of any size, a row at a time."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from accel_trainer import UsageError
from accel_trainer.tasks.lm.readers.rows import MAX_ROW_CHARACTERS, Number, Row, check_row_size

WRAPPER_KEYS = ("data", "rows", "examples", "items")
BLOCK_CHARACTERS = 2**20  # About the size of the blocks that come in.
LONGEST_ATOM = 8  # An error this near the end may lie in a word or an escape that a block's end has cut.

_GAP = re.compile(r"[\s,]*")


def json_rows(blocks: Iterable[str], path: Path, is_row: Callable[[dict[str, Any]], bool]) -> Iterator[Row]:
    """Objects one after another, as in JSON Lines; an array of them; or one object around such an array.

    An object of which `is_row` holds is never taken for the last, though it may have a list of examples of its own.
    """
    scanner = _Scanner(blocks, path)
    for index, value in enumerate(scanner.values()):
        may_wrap = index == 0 and not scanner.in_array and isinstance(value, dict) and not is_row(value)
        wrapped = _wrapped_rows(value) if may_wrap else None
        if wrapped is None:
            yield scanner.where(), value
        else:
            for number, row in enumerate(wrapped, 1):
                yield f"{path}, row {number}", row


def _wrapped_rows(value: dict[str, Any]) -> list[Any] | None:
    """The rows in an object like {"version": 1, "data": [...]}."""
    for key in WRAPPER_KEYS:
        rows = value.get(key)
        if isinstance(rows, list) and rows and isinstance(rows[0], dict):
            return rows
    return None


class _Scanner:
    """Finds the values at the top of a file, or in an array there, holding little more text than one of them."""

    def __init__(self, blocks: Iterable[str], path: Path) -> None:
        self._blocks = iter(blocks)
        self._name = str(path)
        self._text = ""
        self._offset = 0  # In the text, of the value that is next or has just been given.
        self._line = 1  # In the file, of that offset.
        self.in_array = False

    def where(self) -> str:
        return f"{self._name}, line {self._line}"

    def values(self) -> Iterator[Any]:
        decoder = json.JSONDecoder(strict=False, parse_int=Number, parse_float=Number, parse_constant=lambda _: None)
        while True:
            self._skip_to_value()
            try:
                value, end = decoder.raw_decode(self._text, self._offset)
            except RecursionError:
                raise UsageError(f"{self.where()}: the row is nested too deeply.") from None
            except json.JSONDecodeError as error:
                if self._may_be_cut_short(error) and self._read_more():
                    continue
                at_end = self._offset == len(self._text)
                if at_end and not self.in_array:
                    return
                problem = "the file ends before its array does" if at_end else f"not valid JSON ({error.msg})"
                raise UsageError(f"{self.where()}: {problem}. Mend or remove the row.") from None
            check_row_size(end - self._offset, self.where())
            yield value
            self._move_to(end)

    def _move_to(self, offset: int) -> None:
        self._line += self._text.count("\n", self._offset, offset)
        self._offset = offset

    def _skip_to_value(self) -> None:
        """Pass over spaces, commas and the brackets of an array of rows."""
        while True:
            gap = _GAP.match(self._text, self._offset)
            assert gap is not None  # It may be empty.
            self._move_to(gap.end())
            bracket = "]" if self.in_array else "["
            if not self._text.startswith(bracket, self._offset):
                return
            self._offset += 1
            self.in_array = not self.in_array

    def _may_be_cut_short(self, error: json.JSONDecodeError) -> bool:
        """An error at the end of what has been read may be mended by what follows."""
        return error.msg.startswith("Unterminated") or error.pos > len(self._text) - LONGEST_ATOM

    def _read_more(self) -> bool:
        """Read further blocks, and say whether the file had any."""
        pending = len(self._text) - self._offset
        check_row_size(pending, self.where())
        wanted = 1 + pending // BLOCK_CHARACTERS  # Doubling, so that a long row is not parsed over and over.
        wanted = min(wanted, 1 + (MAX_ROW_CHARACTERS - pending) // BLOCK_CHARACTERS)  # Not far past the limit.
        following = list(itertools.islice(self._blocks, wanted))
        if not following:
            return False
        self._text = self._text[self._offset :] + "".join(following)
        self._offset = 0
        return True
