"""What a tokenizer does, and the two that need no library: characters and bytes."""

import hashlib
import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import date
from functools import cached_property
from types import MappingProxyType

import numpy as np

from accel_trainer import UsageError
from accel_trainer.tasks.lm.chat.template import ChatTemplate
from accel_trainer.tasks.lm.chat.turns import Span
from accel_trainer.tasks.lm.data.packing import UNKNOWN, Example, Tokens

VOCABULARY_FILE = "vocabulary.json"
CODE_POINTS = sys.maxunicode + 1
CHARACTERS_SHOWN = 10


class Tokenizer(ABC):
    kind: str
    size: int
    #: How many bytes of text each token stands for.
    byte_lengths: Sequence[int]
    #: Whether ids lie from 0 to 65,535, with no UNKNOWN.
    fits_16_bits = False
    #: What goes before a document.
    start: Sequence[int] = ()
    #: The tokens that end generation.
    stop: frozenset[int] = frozenset()
    #: The start and end markers as data may already have them, if they are special tokens.
    start_text = ""
    end_text = ""
    #: The ids of the special and added tokens, by their text.
    markers: Mapping[str, int] = MappingProxyType({})
    #: The ids of --data.new-tokens.
    new_ids: frozenset[int] = frozenset()

    @abstractmethod
    def encode(self, text: str) -> Tokens: ...

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """VOCABULARY_FILE, and any others that it names."""

    @property
    def end(self) -> Sequence[int]:
        """What follows a document or a response."""
        return self.encode("\n").tolist()

    @cached_property
    def filler(self) -> int:
        """The input that stands for padding and for unknown characters: a space, if there is one."""
        return int(self.encode(" ").max(initial=0))

    def as_text(self, text: str, only: Collection[str] | None = None) -> str:
        """`text`, changed so that its special tokens, or `only` those, will be encoded as ordinary text."""
        return text

    def encode_all(self, texts: list[str]) -> list[Tokens]:
        return [self.encode(text) for text in texts]

    def encode_spans(self, texts: list[str], spans: list[list[Span]]) -> list[Example]:
        """Each text whole. A token is trained on if any of it lies in one of that text's spans."""
        examples = []
        for text, tokens, own_spans in zip(texts, self.encode_all(texts), spans, strict=True):
            trained = np.zeros(len(tokens), bool)
            for start, stop in own_spans:
                last = len(tokens) if stop == len(text) else self._tokens_within(text[:stop], tokens)
                trained[self._tokens_within(text[:start], tokens) : last] = True
            examples.append(Example(tokens, trained))
        return examples

    def _tokens_within(self, beginning: str, tokens: Tokens) -> int:
        """How many of a text's `tokens` its `beginning` has too."""
        own = self.encode(beginning)[: len(tokens)]
        differing = np.flatnonzero(own != tokens[: len(own)])
        return int(differing[0]) if len(differing) else len(own)

    @property
    def has_template(self) -> bool:
        return False

    def template(self, day: date) -> ChatTemplate:
        raise UsageError("Chats need a tokenizer with a template. Use a transformers model, or --data.tokenizer bpe.")

    def prepare_for_chats(self, day: date) -> None:
        """Keep a template with the tokenizer, and stop at the markers with which it ends a turn."""
        self.template(day)

    def vocabulary(self) -> object:
        """What is equal for two tokenizers whose ids mean the same."""
        return self.files()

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
        return {VOCABULARY_FILE: json.dumps({"kind": self.kind}).encode()}


class CharTokenizer(Tokenizer):
    kind = "char"

    def __init__(self, characters: str = "") -> None:
        self.characters = characters
        self.size = len(characters)
        self.byte_lengths = tuple(len(character.encode(errors="surrogatepass")) for character in characters)
        dtype = np.int16 if self.size < 2**15 else np.int32
        self._ids: Tokens = np.full(CODE_POINTS, UNKNOWN, dtype)  # Of every code point.
        self._ids[[ord(character) for character in characters]] = np.arange(self.size)

    def extended(self, texts: Iterable[str]) -> "CharTokenizer":
        """The tokenizer with the characters of `texts` too.

        New ones go at the end, so that trained weights keep their meaning.
        """
        new = set(characters_in(texts)) - set(self.characters)
        return CharTokenizer(self.characters + "".join(sorted(new)))

    def encode(self, text: str) -> Tokens:
        """A character outside the vocabulary becomes UNKNOWN."""
        return self._ids[_code_points(text)]

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self.characters[token] for token in tokens)

    def files(self) -> dict[str, bytes]:
        return {VOCABULARY_FILE: json.dumps({"kind": self.kind, "characters": self.characters}).encode()}


def characters_in(texts: Iterable[str]) -> str:
    """The characters of the texts, each once, by code point."""
    seen = np.zeros(CODE_POINTS, bool)
    for text in texts:
        seen[_code_points(text)] = True
    return "".join(map(chr, np.flatnonzero(seen)))


def unknown_characters(text: str, tokenizer: Tokenizer) -> str:
    """The first few characters of the text that the tokenizer lacks, for a message."""
    if not isinstance(tokenizer, CharTokenizer):
        return ""
    characters = characters_in([text])
    unknown = [characters[index] for index in np.flatnonzero(tokenizer.encode(characters) == UNKNOWN)]
    shown = [repr(character) for character in unknown[:CHARACTERS_SHOWN]]
    if len(unknown) > CHARACTERS_SHOWN:
        shown.append("...")
    return " ".join(shown)


def _code_points(text: str) -> Tokens:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
