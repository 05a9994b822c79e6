"""A chat with a numbered slot in place of each text.

What a template writes for it is the template's own text and nothing else, so no message can be mistaken for a marker or
for another message. Chats of one shape have the same skeleton. Whitespace around a text, and the tags that a template
looks for in it, stay in place, because the template acts on them.
"""

import json
import re
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

from accel_trainer.tasks.lm.chat.chat import THINK_END, THINK_START
from accel_trainer.tasks.lm.chat.jinja import RawMessage, Request
from accel_trainer.tasks.lm.chat.markers import any_of

SLOT = re.compile(r"@~(\d+)~@")  # No escaping, and no change of case, alters it.
_MAY_HOLD_MARKER = re.compile(r"[<\[@]")
_NOT_TEXT = ("role", "tool_call_id", "type")


class Kind(Enum):
    CONTENT = auto()
    REASONING = auto()
    FUNCTION = auto()
    ARGUMENT = auto()
    NAME = auto()  # Of a message's author.


class Slot(NamedTuple):
    message: int
    kind: Kind


def tag_pattern(sought_tags: Iterable[str]) -> re.Pattern[str]:
    tags = any_of({THINK_START, THINK_END, *sought_tags})
    return re.compile(f"({tags})")


class Skeleton:
    def __init__(self, request: Request, tags: re.Pattern[str], mark_blanks: bool = False) -> None:
        """With `mark_blanks`, a message without text gets a slot too, which comes after the others in number."""
        self._tags = tags
        self.slots: list[Slot] = []
        self.texts: list[str] = []  # By slot.
        self.closing_tags: dict[int, str] = {}  # What follows a text's last slot, if that is more than whitespace.
        self.blanks: list[int] = []  # The messages without text.
        messages = [self._message(message, index) for index, message in enumerate(request.messages)]
        if mark_blanks:
            for index in self.blanks:
                self._mark_blank(messages[index], index)
        self.request = Request(messages, request.tools, request.options)

    def _slot(self, text: str, index: int, kind: Kind) -> str:
        self.slots.append(Slot(index, kind))
        self.texts.append(text)
        return f"@~{len(self.texts) - 1}~@"

    def _message(self, message: RawMessage, index: int) -> RawMessage:
        masked = dict(message)
        reasoning = None
        for key, value in message.items():
            if key == "content":
                masked[key] = self._content(value, index, message["role"])
            elif key == "tool_calls":
                masked[key] = [self._call(call, index) for call in value]
            elif key == "name":
                masked[key] = self._slot(value, index, Kind.NAME) if value else value
            elif key not in _NOT_TEXT and value and value == message.get("reasoning_content"):  # Under several keys.
                reasoning = reasoning or self._text(value, index, Kind.REASONING)
                masked[key] = reasoning
        if "tool_calls" not in message and not self._has_content(index) and message["role"] != "system":
            self.blanks.append(index)
        return masked

    def _has_content(self, index: int) -> bool:
        for slot in reversed(self.slots):
            if slot.message != index:
                break
            if slot.kind is Kind.CONTENT:
                return True
        return False

    def _mark_blank(self, message: RawMessage, index: int) -> None:
        slot = self._slot("", index, Kind.CONTENT)
        if isinstance(message["content"], str):
            message["content"] += slot
        else:
            message["content"][-1]["text"] += slot

    def _content(self, content: str | list[dict[str, str]], index: int, role: str) -> Any:
        if not isinstance(content, str):
            return [self._part(part, index, role) for part in content]
        if role == "assistant" and THINK_END in content:
            reasoning, _, answer = content.rpartition(THINK_END)
            return self._text(reasoning, index, Kind.REASONING) + THINK_END + self._text(answer, index, Kind.CONTENT)
        return self._text(content, index, Kind.CONTENT)

    def _part(self, part: dict[str, str], index: int, role: str) -> dict[str, str]:
        if part["type"] == "thinking":
            return {**part, "thinking": self._text(part["thinking"], index, Kind.REASONING)}
        return {**part, "text": self._content(part["text"], index, role)}

    def _text(self, text: str, index: int, kind: Kind) -> str:
        pieces = self._tags.split(text)  # Every second piece is a tag.
        if len(pieces) == 1:
            return self._words(text, index, kind)
        pieces[::2] = [self._words(piece, index, kind) for piece in pieces[::2]]
        masked = "".join(pieces)
        if slots := list(SLOT.finditer(masked)):
            self.closing_tags[int(slots[-1][1])] = masked[slots[-1].end() :].rstrip()
        return masked

    def _words(self, text: str, index: int, kind: Kind) -> str:
        words = text.strip()
        if not words:
            return text
        start = len(text) - len(text.lstrip())
        return text[:start] + self._slot(words, index, kind) + text[start + len(words) :]

    def _call(self, call: dict[str, Any], index: int) -> dict[str, Any]:
        function = call["function"]
        name = self._slot(function["name"], index, Kind.FUNCTION)
        return {**call, "function": {**function, "name": name, "arguments": self._value(function["arguments"], index)}}

    def _value(self, value: Any, index: int) -> Any:
        if isinstance(value, str) and value:
            return self._slot(value, index, Kind.ARGUMENT)
        if isinstance(value, dict):
            return {self._key(key, index): self._value(item, index) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value(item, index) for item in value]
        return value

    def _key(self, key: str, index: int) -> str:
        """Some templates sort by key, so only one that may hold a marker is replaced."""
        return self._slot(key, index, Kind.ARGUMENT) if _MAY_HOLD_MARKER.search(key) else key


def spellings(text: str) -> Iterator[str]:
    """The ways in which templates write a text, the commonest first."""
    yield text
    yield json.dumps(text, ensure_ascii=False)[1:-1]
    yield json.dumps(text)[1:-1]
    yield repr(text)[1:-1]


def is_written(text: str, written: str) -> bool:
    return any(spelling in written for spelling in spellings(text))


def has_words_of(text: str, written: str) -> bool:
    """Whether its words are there, for a text that a template may have escaped, or put in another case."""
    lowered = written.lower()
    return all(word in lowered for word in re.findall(r"\w+", text.lower()))
