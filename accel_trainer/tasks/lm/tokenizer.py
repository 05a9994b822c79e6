"""Character and byte tokenizers."""

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from accel_trainer import UsageError, read_json

FILE_NAME = "vocabulary.json"
UNKNOWN = -1

Tokens = NDArray[np.integer]


class ByteTokenizer:
    kind = "byte"
    size = 256
    byte_lengths = (1,) * 256

    def extended(self, texts: Iterable[str]) -> "ByteTokenizer":
        return self

    def encode(self, text: str) -> Tokens:
        return np.frombuffer(text.encode(errors="surrogateescape"), np.uint8)

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="replace")

    def to_json(self) -> bytes:
        return json.dumps({"kind": self.kind}).encode()


class CharTokenizer:
    kind = "char"

    def __init__(self, characters: str = "") -> None:
        self.characters = characters
        self.size = len(characters)
        self.byte_lengths = tuple(len(character.encode(errors="surrogatepass")) for character in characters)
        self._ids = np.full(sys.maxunicode + 1, UNKNOWN, np.int16 if self.size < 2**15 else np.int32)
        self._ids[[ord(character) for character in characters]] = np.arange(self.size)

    def extended(self, texts: Iterable[str]) -> "CharTokenizer":
        """With the characters of `texts` too. New ones go at the end, so that trained weights keep their meaning."""
        found = set().union(*map(set, texts))
        return CharTokenizer(self.characters + "".join(sorted(found - set(self.characters))))

    def encode(self, text: str) -> Tokens:
        """A character outside the vocabulary becomes UNKNOWN."""
        tokens, block = np.empty(len(text), self._ids.dtype), 2**22
        for start in range(0, len(text), block):
            points = np.frombuffer(text[start : start + block].encode("utf-32-le", "surrogatepass"), "<u4")
            tokens[start : start + block] = self._ids[points]
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self.characters[token] for token in tokens)

    def to_json(self) -> bytes:
        return json.dumps({"kind": self.kind, "characters": self.characters}).encode()


Tokenizer = ByteTokenizer | CharTokenizer


def load_tokenizer(folder: Path) -> Tokenizer:
    match read_json(folder / FILE_NAME):
        case {"kind": "byte"}:
            return ByteTokenizer()
        case {"kind": "char", "characters": str(characters)}:
            return CharTokenizer(characters)
    raise UsageError(f"{folder / FILE_NAME} is not a character or byte vocabulary.")
