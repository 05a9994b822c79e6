"""Which fields of a row are read, and as what."""

import json
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from accel_trainer import UsageError
from accel_trainer.tasks.lm.config import TextConfig
from accel_trainer.tasks.lm.data.rows import Row
from accel_trainer.tasks.lm.data.sources import Source
from accel_trainer.tasks.lm.tokenizers.chat import Message

#: Running text, rows of documents, prompts with their responses, or lists of messages.
Kind = Literal["text", "documents", "pairs", "chats"]

ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}


@dataclass(frozen=True)
class Fields:
    """Its repr is hashed into a stream's identity and into cache keys, so its name and its fields' must stay."""

    kind: Kind
    names: tuple[str, ...] = ()  # There are none if the row itself is the text.

    @property
    def keeps_rows_whole(self) -> bool:
        """Whether rows stay examples of their own, and are not run together and cut into windows."""
        return self.kind in ("pairs", "chats")

    def read(self, where: str, row: Any) -> list[Any]:
        """The row's texts, or its messages."""
        if self.kind == "text":
            return [row]
        if not self.names:
            return [_text(row, where, "the row")]
        keys = [_required_key(row, name, where) for name in self.names]
        if self.kind == "chats":
            (key,) = keys
            return _messages(row[key], f"{where}: {key}")
        return [_text(row[key], where, f"the field {key}") for key in keys]

    def texts(self, rows: Iterable[Row]) -> Iterator[str]:
        for where, row in rows:
            yield from map(text_of, self.read(where, row))


USUAL_FIELDS = (
    Fields("chats", ("messages",)),
    Fields("chats", ("conversations",)),
    Fields("pairs", ("prompt", "response")),
    Fields("pairs", ("prompt", "completion")),
    Fields("documents", ("text",)),
)


def choose_fields(source: Source, config: TextConfig) -> Fields:
    """Those that the flags name, or else the usual ones that the first row has."""
    first = next(source.rows(), None)
    if first is None:
        raise UsageError(f"{source.name} is empty: it holds no text.")
    named = _named_by_flags(config)
    if source.is_text:
        if named is None:
            return Fields("text")
        raise UsageError(f"{source.name} is plain text, and has no fields. For rows, add --data.format json or csv.")

    where, row = first
    if isinstance(row, str) and named is None:
        return Fields("documents")
    _require_object(row, where)
    if named is not None:
        return named
    for fields in USUAL_FIELDS:
        if all(_find_key(row, name) for name in fields.names):
            return fields
    raise UsageError(
        f"{where} has no field named text or messages, but only: {', '.join(row)}. Choose with "
        "--data.text-field, with --data.prompt-field and --data.response-field, or with --data.messages-field."
    )


def text_of(value: str | Message) -> str:
    """Of one of the values that `Fields.read` gives."""
    return value if isinstance(value, str) else value["content"]


def _named_by_flags(config: TextConfig) -> Fields | None:
    if config.text_field is not None:
        return Fields("documents", (config.text_field,))
    if config.prompt_field is not None and config.response_field is not None:
        return Fields("pairs", (config.prompt_field, config.response_field))
    if config.messages_field is not None:
        return Fields("chats", (config.messages_field,))
    return None


def _require_object(row: Any, where: str) -> None:
    if not isinstance(row, Mapping):
        raise UsageError(f"{where}: expected an object with fields, not a {type(row).__name__}.")


def _find_key(row: Mapping[str, Any], name: str) -> str | None:
    """`name`, or else a key that differs from it only in case and in the spaces around it."""
    if name in row:
        return name
    return next((key for key in row if key.strip().lower() == name.lower()), None)


def _required_key(row: Any, name: str, where: str) -> str:
    _require_object(row, where)
    key = _find_key(row, name)
    if key is None:
        raise UsageError(f"{where} has no field named {name}, but only: {', '.join(row)}.")
    return key


def _text(value: Any, where: str, what: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        found = "null" if value is None else f"a {type(value).__name__}"
        raise UsageError(f"{where}: {what} is {found}, not text.")
    text = str(value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError(f"{where}: {what} holds half of a surrogate pair, as a cut emoji does. Remove it.") from None
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n"))


def _messages(value: Any, where: str) -> list[Message]:
    if isinstance(value, str):  # As in a table's cell.
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            value = None
    if not isinstance(value, list) or not all(isinstance(message, Mapping) for message in value):
        raise UsageError(f"{where} should be a list of objects with `role` and `content`.")
    return [_message(message, number, where) for number, message in enumerate(value, 1)]


def _message(written: Mapping[str, Any], number: int, where: str) -> Message:
    """From OpenAI's form, with `role` and `content`, or ShareGPT's, with `from` and `value`."""
    role = _text(written.get("role") or written.get("from"), where, f"the role of message {number}").lower()
    content = written.get("content", written.get("value"))
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("text") for part in content):
        content = "".join(str(part["text"]) for part in content)
    if content is None and written.get("tool_calls"):
        content = ""

    message = {key: value for key, value in written.items() if value is not None and key not in ("from", "value")}
    message["role"] = ROLES.get(role, role)
    message["content"] = _text(content, where, f"message {number}")
    return message
