"""Which fields of a row are read, and as what."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from accel_trainer.tasks.lm.config import TextConfig
from accel_trainer.tasks.lm.data.cells import find_key, is_blank

#: Running text, rows of documents, prompts with their responses, lists of messages, or better and worse responses.
Kind = Literal["text", "documents", "pairs", "chats", "preferences"]

#: Those whose rows stay examples of their own, and are not run together and cut into windows.
WHOLE_ROWS: tuple[Kind, ...] = ("pairs", "chats", "preferences")
CHAT_FIELDS = ("messages", "conversations", "conversation")


@dataclass(frozen=True)
class Fields:
    """Its repr is hashed into a stream's identity and into cache keys, so its name and its fields' must stay."""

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
    """Whether it has the fields that the flags name, or any of the usual ones."""
    named = named_by_flags(config)
    return any(fields.are_in(row) for fields in (*USUAL_FIELDS, *([named] if named else [])))
