"""From rows to examples: which fields are read, and which of their tokens are trained on."""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from accel_trainer import UsageError
from accel_trainer.tasks.lm.config import TextConfig
from accel_trainer.tasks.lm.data.packing import Example
from accel_trainer.tasks.lm.data.rows import Row
from accel_trainer.tasks.lm.data.sources import Source
from accel_trainer.tasks.lm.tokenizers.tokenizer import Tokenizer

Kind = Literal["text", "documents", "pairs", "chats"]

BATCH_CHARACTERS = 2**19
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
USUAL: list[tuple[Kind, tuple[str, ...]]] = [
    ("chats", ("messages",)),
    ("chats", ("conversations",)),
    ("pairs", ("prompt", "response")),
    ("pairs", ("prompt", "completion")),
    ("documents", ("text",)),
]


@dataclass(frozen=True)
class Fields:
    kind: Kind
    names: tuple[str, ...] = ()

    @classmethod
    def of(cls, source: Source, config: TextConfig) -> Self:
        """Those that the flags name, or else the usual ones that the first row has."""
        named: list[tuple[Kind, tuple[Any, ...]]] = [
            ("documents", (config.text_field,)),
            ("pairs", (config.prompt_field, config.response_field)),
            ("chats", (config.messages_field,)),
        ]
        asked = [(kind, names) for kind, names in named if None not in names]
        if (first := next(source.rows(), None)) is None:
            raise UsageError(f"{source.name} is empty: it holds no text.")
        if source.is_text and not asked:
            return cls("text")
        if source.is_text:
            raise UsageError(
                f"{source.name} is plain text, and has no fields. For rows, add --data.format json or csv."
            )
        where, row = first
        if isinstance(row, str) and not asked:
            return cls("documents")
        found = [(kind, names) for kind, names in USUAL if all(_key(row, name, where) for name in names)]
        if not asked and not found:
            raise UsageError(
                f"{where} has no field named text or messages, but only: {', '.join(row)}. Choose with "
                "--data.text-field, with --data.prompt-field and --data.response-field, or with --data.messages-field."
            )
        return cls(*(asked or found)[0])

    @property
    def whole(self) -> bool:
        """Whether rows stay examples of their own, and are not run together and cut into windows."""
        return self.kind in ("pairs", "chats")

    def read(self, where: str, row: Any) -> list[Any]:
        """The row's texts, or its messages."""
        if self.kind == "text":
            return [row]
        if not self.names:
            return [_text(row, where, "the row")]
        keys = [_key(row, name, where) for name in self.names]
        if None in keys:
            raise UsageError(f"{where} has no field named {self.names[keys.index(None)]}, but only: {', '.join(row)}.")
        if self.kind == "chats":
            return _messages(row[keys[0]], f"{where}: {keys[0]}")
        return [_text(row[key], where, f"the field {key}") for key in keys]

    def texts(self, rows: Iterable[Row]) -> Iterator[str]:
        for where, row in rows:
            yield from (value if isinstance(value, str) else value["content"] for value in self.read(where, row))


def _key(row: Any, name: str, where: str) -> str | None:
    if not isinstance(row, Mapping):
        raise UsageError(f"{where}: expected an object with fields, not a {type(row).__name__}.")
    return name if name in row else next((key for key in row if key.strip().lower() == name.lower()), None)


def _text(value: Any, where: str, what: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise UsageError(f"{where}: {what} is {'null' if value is None else f'a {type(value).__name__}'}, not text.")
    try:
        str(value).encode()
    except UnicodeEncodeError:
        raise UsageError(f"{where}: {what} holds half of a surrogate pair, as a cut emoji does. Remove it.") from None
    return unicodedata.normalize("NFC", str(value).replace("\r\n", "\n"))


def _messages(value: Any, where: str) -> list[dict[str, Any]]:
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list) or not all(isinstance(message, Mapping) for message in value):
        raise UsageError(f"{where} should be a list of objects with `role` and `content`.")
    messages = []
    for number, message in enumerate(value, 1):
        role = _text(message.get("role") or message.get("from"), where, f"the role of message {number}").lower()
        content = message.get("content", message.get("value"))
        if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("text") for part in content):
            content = "".join(str(part["text"]) for part in content)
        content = "" if content is None and message.get("tool_calls") else content
        others = {key: item for key, item in message.items() if item is not None and key not in ("from", "value")}
        messages.append(others | {"role": ROLES.get(role, role), "content": _text(content, where, f"message {number}")})
    return messages


class Encoder:
    def __init__(self, fields: Fields, tokenizer: Tokenizer, length: int, separator: str) -> None:
        """`length` is the most inputs of an example."""
        self.fields, self.tokenizer, self.length, self.separator = fields, tokenizer, length, separator
        self.counts: Counter[str] = Counter()
        self.first: dict[str, str] = {}  # Where each of the counted things first happened.

    def key(self) -> object:
        return self.fields, self.tokenizer.digest(), *((self.length, self.separator) if self.fields.whole else ())

    def encode(self, rows: Iterable[Row]) -> Iterator[Example | None]:
        """One result for each row; None if it is dropped."""
        batch, size = [], 0
        for where, row in rows:
            batch.append((where, values := self.fields.read(where, row)))
            size += 64 + sum(len(value if isinstance(value, str) else value["content"]) for value in values)
            if size >= BATCH_CHARACTERS:
                yield from self._encode(batch)
                batch, size = [], 0
        yield from self._encode(batch)

    def _encode(self, batch: list[tuple[str, list[Any]]]) -> Iterator[Example | None]:
        tokenizer, kind = self.tokenizer, self.fields.kind
        if kind == "chats":
            yield from (self._fit(tokenizer.encode_chat(messages, where), where) for where, messages in batch)
            return
        lasts = tokenizer.encode_all([values[-1] for _, values in batch])
        if kind == "text":
            yield from (Example(tokens, np.ones(len(tokens), bool)) for tokens in lasts)
            return
        prompts = tokenizer.encode_all([values[0] + self.separator if kind == "pairs" else "" for _, values in batch])
        for (where, values), prompt, last in zip(batch, prompts, lasts, strict=True):
            tokens = np.concatenate([tokenizer.start, prompt, last, tokenizer.end]).astype(np.int64)
            example = Example(tokens, np.arange(len(tokens)) >= max(1, len(tokenizer.start) + len(prompt)))
            yield self._fit(example._replace(trained=example.trained & bool(values[-1].strip())), where)

    def _fit(self, example: Example, where: str) -> Example | None:
        kept = slice(self.length + 1 if self.fields.whole else None)
        cut = Example(example.tokens[kept], example.trained[kept])
        if not example.trained[1:].any():
            self._note("dropped for having no text or no response", where)
        elif not cut.trained[1:].any():
            self._note("dropped because the prompt fills --data.context", where)
        elif len(cut.tokens) < len(example.tokens):
            self._note("truncated to --data.context", where)
        return cut if cut.trained[1:].any() else None

    def _note(self, what: str, where: str) -> None:
        self.counts[what] += 1
        self.first.setdefault(what, where)

    def notes(self) -> list[str]:
        return [f"{count:,} row(s) {what}; the first is {self.first[what]}" for what, count in self.counts.items()]
