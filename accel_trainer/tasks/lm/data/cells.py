"""The values in a row: finding them by name, and reading them as text or as JSON."""

import json
import unicodedata
from collections.abc import Mapping
from typing import Any

from accel_trainer import UsageError
from accel_trainer.tasks.lm.data.rows import Number, TableRow

MAX_DEPTH = 64


class Cells:
    """An object's fields, which remembers the ones that were taken. A null is the same as no field."""

    def __init__(self, row: Any, where: str) -> None:
        require_object(row, where)
        self.row = row
        self.where = where
        self._taken: set[str] = set()

    @property
    def has_padding(self) -> bool:
        """Whether a null inside a value may stand for another row's key."""
        return isinstance(self.row, TableRow)

    def find(self, *names: str) -> str | None:
        """The key of the first of `names` that has a value."""
        for name in names:
            key = find_key(self.row, name)
            if key is not None and not is_blank(self.row[key]):
                return key
        return None

    def take(self, *names: str) -> Any:
        """The value of the first of `names` that has one, or None."""
        key = self.find(*names)
        if key is None:
            return None
        self._taken.add(key)
        return self.row[key]

    def take_text(self, *names: str) -> str:
        """Empty if there is none."""
        key = self.find(*names)
        return "" if key is None else as_text(self.take(key), self.where, f"the field {key}")

    def require(self, name: str) -> Any:
        key = find_key(self.row, name)
        if key is None:
            raise UsageError(f"{self.where} has no field named {name}, but only: {', '.join(self.row)}.")
        self._taken.add(key)
        return self.row[key]

    def left_over(self) -> list[str]:
        return [key for key, value in self.row.items() if key not in self._taken and not is_blank(value)]


def require_object(row: Any, where: str) -> None:
    if not isinstance(row, Mapping):
        raise UsageError(f"{where}: expected an object with fields, not {_a_kind_of(row)}.")


def find_key(row: Mapping[str, Any], name: str) -> str | None:
    """`name`, or else a key that differs from it only in case and in the spaces around it."""
    if name in row:
        return name
    wanted = name.lower()
    for key in row:
        if key.strip().lower() == wanted:
            return key
    return None


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def as_text(value: Any, where: str, what: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise UsageError(f"{where}: {what} is {_a_kind_of(value)}, not text.")
    text = str(value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError(f"{where}: {what} holds half of a surrogate pair, as a cut emoji does. Remove it.") from None
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n"))


def _a_kind_of(value: Any) -> str:
    if value is None:
        return "null"
    return "a number" if isinstance(value, Number) else f"a {type(value).__name__}"


def unwrapped(value: Any) -> Any:
    """The object or list that a text holds as JSON, as a table's cell does. Anything else stays as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("{", "[")):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        return value


def as_json(value: Any, where: str, drop_nulls: bool = False, depth: int = 0) -> Any:
    """A copy in which numbers are numbers, for a template to write."""
    if depth > MAX_DEPTH:
        raise UsageError(f"{where}: a value is nested more than {MAX_DEPTH} levels deep.")
    if isinstance(value, Mapping):
        kept = {key: item for key, item in value.items() if item is not None or not drop_nulls}
        return {key: as_json(item, where, drop_nulls, depth + 1) for key, item in kept.items()}
    if isinstance(value, list):
        return [as_json(item, where, drop_nulls, depth + 1) for item in value]
    if isinstance(value, Number):
        return value.parsed()
    if value is None or isinstance(value, bool | int | float):
        return value
    return as_text(str(value), where, "a value")  # Parquet has dates and decimals too.
