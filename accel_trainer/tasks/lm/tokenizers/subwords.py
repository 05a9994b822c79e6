"""Tokenizers from transformers, and a BPE trained on the corpus."""

import bisect
import copy
import json
import logging
import operator
import re
import tempfile
from collections.abc import Collection, Iterable, Sequence
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from accel_trainer import UsageError, from_transformers, import_transformers, read_json
from accel_trainer.tasks.lm.chat.markers import any_of
from accel_trainer.tasks.lm.chat.template import ChatTemplate, plain_template
from accel_trainer.tasks.lm.chat.turns import Span
from accel_trainer.tasks.lm.data.packing import Example, Tokens
from accel_trainer.tasks.lm.tokenizers.tokenizer import VOCABULARY_FILE, ByteTokenizer, CharTokenizer, Tokenizer

log = logging.getLogger(__name__)


TEXT_PLANE = 0x100000
TOKEN_PLANE = 0xF0000
PLANE_SIZE = 0xFFFE
_DISGUISE = re.compile("[\U00100000-\U0010fffd]")

END = "<|endoftext|>"
NAMED_TEMPLATES = "additional_chat_templates"  # transformers' folder for all but the default one.
FOLDER_MARK = "--"  # In place of the slash, since the files beside a run's weights lie in one folder.

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class LiteralMarkers:
    """Encodes a text in which some special tokens are meant, as a template's are, and others are a user's words.

    A user's is disguised before the template sees it: its first character moves to a plane for private use. To encode,
    the disguises come off, and the tokens that are meant put on others, which a copy of the tokenizer has as tokens.
    Lengths never change, so offsets hold.
    """

    def __init__(self, tokenizer: Any) -> None:
        """`tokenizer` is transformers'."""
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self._special = {
            token.content: (index, token)
            for index, token in added
            if token.special and ord(token.content[0]) < PLANE_SIZE
        }
        self._pattern = re.compile(any_of(self._special))

    def disguised(self, text: str, only: Collection[str] | None) -> str:
        return self._pattern.sub(
            lambda found: _moved(found[0], TEXT_PLANE) if only is None or found[0] in only else found[0], text
        )

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, and the offsets of each."""
        twin, true_ids = self._twin
        text = self._pattern.sub(lambda found: _moved(found[0], TOKEN_PLANE), text)
        encoding = twin.encode(_DISGUISE.sub(self._undisguised, text), add_special_tokens=False)
        return [true_ids.get(index, index) for index in encoding.ids], encoding.offsets

    def _undisguised(self, found: re.Match[str]) -> str:
        first = chr(ord(found[0]) - TEXT_PLANE)
        return first if self._pattern.match(first + found.string[found.end() : found.end() + 256]) else found[0]

    @cached_property
    def _twin(self) -> tuple[Any, dict[int, int]]:
        from tokenizers import AddedToken, Tokenizer

        twin = Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())
        twin.no_truncation()
        twin.no_padding()
        twin.encode_special_tokens = True
        true_ids: dict[Any, int] = {}
        for content, (index, token) in self._special.items():
            moved = _moved(content, TOKEN_PLANE)
            twin.add_tokens([AddedToken(moved, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)])
            true_ids[twin.token_to_id(moved)] = index
        return twin, true_ids


def _moved(marker: str, plane: int) -> str:
    return chr(plane + ord(marker[0])) + marker[1:]


class SubwordTokenizer(Tokenizer):
    kind = "subword"

    def __init__(self, inner: Any, files: dict[str, bytes] | None = None) -> None:
        """`inner` is transformers' tokenizer. `files` are those that it was loaded from, which are kept as they are."""
        self.inner = inner
        self._files = files
        self.size = max(inner.get_vocab().values()) + 1
        self.fits_16_bits = self.size <= 2**16
        # Many tokenizers name a start token that they never add.
        adds_start = inner("a")["input_ids"][:1] == [inner.bos_token_id]
        self.start = [inner.bos_token_id] if adds_start else []
        self.stop = frozenset() if inner.eos_token_id is None else frozenset({inner.eos_token_id})
        self.start_text = inner.bos_token if adds_start else ""
        self.end_text = inner.eos_token or ""
        self.markers = inner.get_added_vocab()

    @classmethod
    def named(cls, name: str, flag: str, trust_code: bool, revision: str | None = None) -> Self:
        inner = pretrained_tokenizer(name, flag, trust_code, revision)
        if has_only_markers(inner):
            raise UsageError(f"{flag} {name} has no tokenizer. Name one with --data.tokenizer, such as bpe.")
        return cls(inner)

    @classmethod
    def from_json(cls, description: str, **special_tokens: str) -> Self:
        """`description` is the content of a tokenizer.json."""
        transformers = import_transformers("A subword tokenizer")
        import tokenizers

        backend = tokenizers.Tokenizer.from_str(description)
        return cls(transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special_tokens))

    @classmethod
    def stored(cls, folder: Path, names: list[str], trust_code: bool) -> Self:
        """The tokenizer from the named files in a run's `folder`."""
        # They are copied away from the run's config.json, which transformers would take for a model's.
        with tempfile.TemporaryDirectory() as aside, from_transformers("The tokenizer in", folder) as transformers:
            files = {}
            for written in [*names, VOCABULARY_FILE]:
                name = Path(written).name  # A stored name may not lead out of the folder.
                files[name] = (folder / name).read_bytes()
                target = Path(aside, name.replace(NAMED_TEMPLATES + FOLDER_MARK, NAMED_TEMPLATES + "/", 1))
                target.parent.mkdir(exist_ok=True)
                target.write_bytes(files[name])
            inner = transformers.AutoTokenizer.from_pretrained(aside, trust_remote_code=trust_code)
            return cls(inner, files)

    @property
    def end(self) -> Sequence[int]:
        return super().end if self.inner.eos_token_id is None else [self.inner.eos_token_id]

    @cached_property
    def byte_lengths(self) -> Sequence[int]:  # type: ignore[override]
        vocabulary = self.inner.get_vocab()
        special = set(self.inner.all_special_ids)
        # A byte-level vocabulary writes each byte as one character, and these are its space and line end.
        byte_level = "Ġ" in vocabulary and "Ċ" in vocabulary

        lengths = [0] * self.size
        for token, index in vocabulary.items():
            if index in special:
                lengths[index] = 0  # It stands for no text.
            elif _BYTE_TOKEN.fullmatch(token):
                lengths[index] = 1
            elif byte_level and token not in self.markers:
                lengths[index] = len(token)
            else:  # Without SentencePiece's mark for a space, and WordPiece's for the inside of a word.
                lengths[index] = len(token.replace("▁", " ").removeprefix("##").encode())
        return lengths

    def encode(self, text: str) -> Tokens:
        return self.encode_all([text])[0]

    def encode_all(self, texts: list[str]) -> list[Tokens]:
        if not any(texts):
            return [np.zeros(0, np.int32) for _ in texts]
        encoded = self.inner(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        pairs = zip(texts, encoded["input_ids"], strict=True)
        return [
            np.array(self._literal.encode(text)[0] if self._has_disguises(text) else ids, np.int32)
            for text, ids in pairs
        ]

    def as_text(self, text: str, only: Collection[str] | None = None) -> str:
        return self._literal.disguised(text, only) if self.inner.is_fast else text

    def _has_disguises(self, text: str) -> bool:
        return not text.isascii() and _DISGUISE.search(text) is not None and self.inner.is_fast

    @cached_property
    def _literal(self) -> LiteralMarkers:
        return LiteralMarkers(self.inner)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.inner.decode(tokens, clean_up_tokenization_spaces=False)

    def encode_spans(self, texts: list[str], spans: list[list[Span]]) -> list[Example]:
        if not self.inner.is_fast or not texts:  # Only those of the tokenizers library give offsets.
            return super().encode_spans(texts, spans)
        backend = self.inner.backend_tokenizer
        backend.no_truncation()  # A tokenizer.json may ask for either, which transformers also overrides.
        backend.no_padding()
        examples = []
        encodings = backend.encode_batch(texts, add_special_tokens=False)
        for text, encoding, own_spans in zip(texts, encodings, spans, strict=True):
            ids, offsets = self._literal.encode(text) if self._has_disguises(text) else (encoding.ids, encoding.offsets)
            trained = np.zeros(len(offsets), bool)
            for span in own_spans:
                first = bisect.bisect_right(offsets, span.start, key=_end_of_token)
                last = bisect.bisect_left(offsets, span.stop, key=operator.itemgetter(0))
                trained[first:last] = True
            examples.append(Example(np.array(ids, np.int64), trained))
        return examples

    def with_tokens(self, texts: Sequence[str]) -> "SubwordTokenizer":
        """The tokenizer with each of `texts` as one token. Those that it has already keep their ids."""
        if not all(text.strip() for text in texts):
            raise UsageError("--data.new-tokens has an empty token.")
        extended = SubwordTokenizer(self.inner, self._files)
        if missing := [text for text in texts if text not in self.markers]:
            from tokenizers import AddedToken

            inner = copy.deepcopy(self.inner)
            inner.add_tokens([AddedToken(text, normalized=False) for text in missing])
            extended = SubwordTokenizer(inner)
        extended.new_ids = frozenset(extended.markers[text] for text in texts)
        return extended

    @property
    def has_template(self) -> bool:
        return bool(self.inner.chat_template)

    def use_template(self, source: str | dict[str, str]) -> None:
        self.inner.chat_template = source
        self._files = None  # They have another.

    def template(self, day: date) -> ChatTemplate:
        source = self.inner.chat_template or plain_template(with_start_token=bool(self.start))
        return ChatTemplate(source, self.inner.special_tokens_map, day)

    def prepare_for_chats(self, day: date) -> None:
        if not self.has_template:
            log.warning(
                "The tokenizer has no chat template, so it gets a plain one: each role on a line, then its text."
            )
            self.use_template(plain_template(with_start_token=bool(self.start)))
        ends = self.template(day).turn_ends
        self.stop |= {self.markers[end] for end in ends if end in self.markers}
        if not any(marker in end for end in ends for marker in self.markers):
            log.warning(
                "The chat template ends a reply with %r, which is not a token of its own, so generating will not stop "
                "there. Make it one with --data.new-tokens, or choose another --data.chat-template.",
                next(iter(ends), ""),
            )

    def vocabulary(self) -> object:
        return self.inner.get_vocab()

    def files(self) -> dict[str, bytes]:
        if self._files is None:
            with tempfile.TemporaryDirectory() as folder:
                self.inner.save_pretrained(folder)
                paths = [path for path in sorted(Path(folder).rglob("*")) if path.is_file()]
                saved = {FOLDER_MARK.join(path.relative_to(folder).parts): path.read_bytes() for path in paths}
            listing = json.dumps({"kind": self.kind, "files": list(saved)})
            self._files = saved | {VOCABULARY_FILE: listing.encode()}
        return self._files


def _end_of_token(offsets: tuple[int, int]) -> int:
    """A token whose offsets are trimmed to nothing still has a place."""
    start, stop = offsets
    return max(stop, start + 1)


def pretrained_tokenizer(name: str, flag: str, trust_code: bool, revision: str | None = None) -> Any:
    """transformers' tokenizer, from the hub name or folder that `flag` gave."""
    with from_transformers(flag, name) as transformers:
        return transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trust_code)


def has_only_markers(tokenizer: Any) -> bool:
    """Whether `tokenizer` is what transformers makes of a folder without one."""
    return len(tokenizer) <= len(tokenizer.all_special_ids) + 1


def train_bpe(texts: Iterable[str], size: int) -> str:
    """A byte-level BPE, as the content of a tokenizer.json."""
    import_transformers("--data.tokenizer bpe")
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=[END], initial_alphabet=alphabet, show_progress=False)
    bpe.train_from_iterator(texts, trainer)
    return bpe.to_str()


def as_subwords(tokenizer: Tokenizer) -> SubwordTokenizer:
    """Any tokenizer in a form that transformers can save."""
    if isinstance(tokenizer, SubwordTokenizer):
        return tokenizer
    from tokenizers import Tokenizer, decoders, models

    if isinstance(tokenizer, CharTokenizer):
        tokens = list(tokenizer.characters)
    else:
        tokens = [f"<0x{byte:02X}>" for byte in range(ByteTokenizer.size)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    twin = Tokenizer(models.BPE(vocabulary, merges=[], byte_fallback=True))
    twin.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return SubwordTokenizer.from_json(twin.to_str())


def load_tokenizer(folder: Path, trust_code: bool) -> Tokenizer:
    """The tokenizer whose `files` are in a run's `folder`."""
    match read_json(folder / VOCABULARY_FILE):
        case {"kind": "byte"}:
            return ByteTokenizer()
        case {"kind": "char", "characters": str(characters)}:
            return CharTokenizer(characters)
        case {"kind": "subword", "files": list(names)}:
            return SubwordTokenizer.stored(folder, names, trust_code)
    raise UsageError(f"{folder / VOCABULARY_FILE} is not a vocabulary.")
