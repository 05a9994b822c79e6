"""A row's fields: which are read, their values, and an account of what was not used."""

import json
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from accel_trainer import UsageError
from accel_trainer.tasks.lm.config import TextConfig
from accel_trainer.tasks.lm.readers.rows import Number, TableRow

MOST_NAMED = 100  # Rows may have keys or roles of their own without end.
LONGEST_NAME = 60
MAX_DEPTH = 64  # Of nesting, in a value.

#: Running text, rows of documents, prompts with their responses, lists of messages, better and worse responses, or
#: prompts that the model is to answer itself.
Kind = Literal["text", "documents", "pairs", "chats", "preferences", "prompts"]

#: The kinds whose rows stay examples of their own, and are not run together and cut into windows.
WHOLE_ROWS: tuple[Kind, ...] = ("pairs", "chats", "preferences", "prompts")
CHAT_FIELDS = ("messages", "conversations", "conversation")
MEDIA_FIELDS = ("image", "images", "video", "videos", "audio", "audios")
#: A prompt that stands alone is in the first of these that its row has.
PROMPT_NAMES = (*CHAT_FIELDS, "prompt", "instruction", "question")


class RowNotes:
    """An account of what was in the data and is not trained on as it stood."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first_places: dict[str, str] = {}
        self._in_this_row: set[str] = set()
        self._unused: dict[str, str] = {}  # Where each field first stood.

    def next_row(self) -> None:
        self._in_this_row.clear()

    def add(self, what: str, where: str) -> None:
        """`what` completes "3 row(s) ...". A row counts once for each."""
        if what in self._in_this_row or (what not in self._counts and len(self._counts) >= MOST_NAMED):
            return
        self._in_this_row.add(what)
        self._counts[what] += 1
        self._first_places.setdefault(what, where)

    def unused(self, field: str, where: str) -> None:
        if len(self._unused) < MOST_NAMED:
            self._unused.setdefault(field[:LONGEST_NAME], where)

    def lines(self) -> list[str]:
        lines = []
        if self._unused:
            first_place = next(iter(self._unused.values()))
            lines.append(f"these fields are not used: {', '.join(self._unused)}; the first is in {first_place}")
        for what, count in self._counts.items():
            lines.append(f"{count:,} row(s) {what}; the first is {self._first_places[what]}")
        return lines


# A row's values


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
        """A field's text, which is empty if there is none."""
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


def with_numbers(value: Any, where: str, depth: int = 0) -> Any:
    """A copy in which JSON's numbers are numbers again. Texts stay exactly as they are."""
    if depth > MAX_DEPTH:
        raise UsageError(f"{where}: a value is nested more than {MAX_DEPTH} levels deep.")
    if isinstance(value, Mapping):
        return {key: with_numbers(item, where, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [with_numbers(item, where, depth + 1) for item in value]
    return value.parsed() if isinstance(value, Number) else value


# Which fields are read


@dataclass(frozen=True)
class Fields:
    """The fields that a row is read by, and as what.

    Its repr is hashed into a stream's identity and into cache keys, so its name and its fields' must stay.
    """

    kind: Kind
    names: tuple[str, ...] = ()  # There are none if the row itself is the text.

    @property
    def keeps_rows_whole(self) -> bool:
        return self.kind in WHOLE_ROWS

    def are_in(self, row: Mapping[str, Any]) -> bool:
        return all(find_key(row, name) for name in self.names)

    def have_values_in(self, row: Mapping[str, Any]) -> bool:
        """A table of several layouts has every column in every row. One of a pair's texts may still be empty."""
        keys = [find_key(row, name) for name in self.names]
        values = [None if key is None else row[key] for key in keys]
        return None not in values and not all(is_blank(value) for value in values)


PREFERENCES = Fields("preferences", ("chosen", "rejected"))
DOCUMENTS = Fields("documents", ("text",))
#: A row is read by the first that it has.
USUAL_FIELDS = (
    PREFERENCES,
    *(Fields("chats", (name,)) for name in CHAT_FIELDS),
    Fields("pairs", ("prompt", "response")),
    Fields("pairs", ("prompt", "completion")),
    Fields("pairs", ("instruction", "output")),
    Fields("pairs", ("instruction", "response")),
    DOCUMENTS,
)


def named_by_flags(config: TextConfig) -> Fields | None:
    if config.text_field is not None:
        return Fields("documents", (config.text_field,))
    if config.prompt_field is not None and config.response_field is not None:
        return Fields("pairs", (config.prompt_field, config.response_field))
    if config.messages_field is not None:
        return Fields("chats", (config.messages_field,))
    return None


def can_be_read(config: TextConfig, row: Mapping[str, Any]) -> bool:
    """Whether the row has the fields that the flags name, or any of the usual ones."""
    named = named_by_flags(config)
    return any(fields.are_in(row) for fields in (*USUAL_FIELDS, *([named] if named else [])))
