"""What a tokenizer does, and the two that need no library: characters and bytes."""

import hashlib
import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from accel_trainer import UsageError
from accel_trainer.tasks.lm.data.packing import UNKNOWN, Example, Tokens

FILE_NAME = "vocabulary.json"


class Tokenizer(ABC):
    kind: str
    size: int
    byte_lengths: Sequence[int]
    #: Whether ids lie from 0 to 65,535, with no UNKNOWN.
    fits_16_bits = False
    #: What goes before a document, and the tokens that end generation.
    start: Sequence[int] = ()
    stop: frozenset[int] = frozenset()

    @abstractmethod
    def encode(self, text: str) -> Tokens: ...

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """FILE_NAME, and any others that it names."""

    @property
    def end(self) -> Sequence[int]:
        """What follows a document or a response."""
        return self.encode("\n").tolist()

    def encode_all(self, texts: list[str]) -> list[Tokens]:
        return [self.encode(text) for text in texts]

    def encode_chat(self, messages: list[dict[str, Any]], where: str) -> Example:
        raise UsageError("Chats need a tokenizer with a template. Use a transformers model, or --data.tokenizer bpe.")

    def digest(self) -> str:
        return hashlib.sha256(repr(sorted(self.files().items())).encode()).hexdigest()[:12]


class ByteTokenizer(Tokenizer):
    kind = "byte"
    size = 256
    byte_lengths = (1,) * 256

    def encode(self, text: str) -> Tokens:
        return np.frombuffer(text.encode(errors="surrogateescape"), np.uint8)

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="replace")

    def files(self) -> dict[str, bytes]:
        return {FILE_NAME: json.dumps({"kind": self.kind}).encode()}


class CharTokenizer(Tokenizer):
    kind = "char"

    def __init__(self, characters: str = "") -> None:
        self.characters = characters
        self.size = len(characters)
        self.byte_lengths = tuple(len(character.encode(errors="surrogatepass")) for character in characters)
        self._ids: Tokens = np.full(sys.maxunicode + 1, UNKNOWN, np.int16 if self.size < 2**15 else np.int32)
        self._ids[[ord(character) for character in characters]] = np.arange(self.size)

    def extended(self, texts: Iterable[str]) -> "CharTokenizer":
        """With the characters of `texts` too. New ones go at the end, so that trained weights keep their meaning."""
        return CharTokenizer(self.characters + "".join(sorted(set(characters_in(texts)) - set(self.characters))))

    def encode(self, text: str) -> Tokens:
        """A character outside the vocabulary becomes UNKNOWN."""
        return self._ids[_code_points(text)]

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self.characters[token] for token in tokens)

    def files(self) -> dict[str, bytes]:
        return {FILE_NAME: json.dumps({"kind": self.kind, "characters": self.characters}).encode()}


def characters_in(texts: Iterable[str]) -> str:
    seen = np.zeros(sys.maxunicode + 1, bool)
    for text in texts:
        seen[_code_points(text)] = True
    return "".join(map(chr, np.flatnonzero(seen)))


def unknown_characters(text: str, tokenizer: Tokenizer) -> str:
    """The first few, for a message."""
    characters = characters_in([text]) if isinstance(tokenizer, CharTokenizer) else ""
    unknown = [characters[index] for index in np.flatnonzero(tokenizer.encode(characters) == UNKNOWN)]
    return " ".join(map(repr, unknown[:10])) + " ..." * (len(unknown) > 10)


def _code_points(text: str) -> Tokens:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
