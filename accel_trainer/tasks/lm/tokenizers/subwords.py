"""Tokenizers from transformers, and a BPE trained on the corpus."""

import json
import logging
import re
import tempfile
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from accel_trainer import UsageError, read_json
from accel_trainer.tasks.lm.data.packing import Example, Tokens
from accel_trainer.tasks.lm.hub import import_transformers, loading
from accel_trainer.tasks.lm.tokenizers.chat import PLAIN_TEMPLATE, Message, assistant_turns
from accel_trainer.tasks.lm.tokenizers.tokenizer import VOCABULARY_FILE, ByteTokenizer, CharTokenizer, Tokenizer

log = logging.getLogger(__name__)

END = "<|endoftext|>"

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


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

    @classmethod
    def named(cls, name: str, flag: str, trust_code: bool) -> Self:
        with loading(flag, name) as transformers:
            inner = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_code)
        if len(inner) <= len(inner.all_special_ids) + 1:  # What transformers makes of a folder without one.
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
        """From the named files in a run's `folder`."""
        # They are copied away from the run's config.json, which transformers would take for a model's.
        with tempfile.TemporaryDirectory() as copy, loading("The tokenizer in", folder) as transformers:
            files = {}
            for written in [*names, VOCABULARY_FILE]:
                name = Path(written).name  # A stored name may not lead out of the folder.
                files[name] = (folder / name).read_bytes()
                Path(copy, name).write_bytes(files[name])
            inner = transformers.AutoTokenizer.from_pretrained(copy, trust_remote_code=trust_code)
            return cls(inner, files)

    @property
    def end(self) -> Sequence[int]:
        return list(self.stop) or super().end

    @cached_property
    def byte_lengths(self) -> Sequence[int]:  # type: ignore[override]
        vocabulary = self.inner.get_vocab()
        added = self.inner.get_added_vocab()
        special = set(self.inner.all_special_ids)
        # A byte-level vocabulary writes each byte as one character, and these are its space and line end.
        byte_level = "Ġ" in vocabulary and "Ċ" in vocabulary

        lengths = [0] * self.size
        for token, index in vocabulary.items():
            if index in special:
                lengths[index] = 0  # It stands for no text.
            elif _BYTE_TOKEN.fullmatch(token):
                lengths[index] = 1
            elif byte_level and token not in added:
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
        return [np.array(tokens, np.int32) for tokens in encoded["input_ids"]]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.inner.decode(tokens, clean_up_tokenization_spaces=False)

    def require_template(self) -> None:
        if self.inner.chat_template:
            return
        log.warning("The tokenizer has no chat template, so it gets a plain one: each role on a line, then its text.")
        self.inner.chat_template = PLAIN_TEMPLATE
        self._files = None  # They lack the template.

    def render(self, messages: list[Message], where: str, to_be_answered: bool = False) -> str:
        try:
            return self.inner.apply_chat_template(messages, tokenize=False, add_generation_prompt=to_be_answered)
        except Exception as error:  # A template raises what it likes, for instance if roles do not alternate.
            raise UsageError(f"{where}: the chat template refuses these messages: {error}") from None

    def encode_chat(self, messages: list[Message], where: str) -> Example:
        """The assistant's turns are trained on, each with the marker that ends it."""
        text = self.render(messages, where) if messages else ""
        turns = assistant_turns(text, messages, self.render, where)
        encoded = self.inner(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if "offset_mapping" not in encoded:
            raise UsageError("Chats need a tokenizer that has a tokenizer.json, to find the responses' tokens.")

        starts, stops = np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2).T
        stops = np.maximum(stops, starts + 1)  # A token whose offsets are trimmed to nothing still has a place.
        trained = np.zeros(len(starts), bool)
        for turn in turns:
            trained |= (stops > turn.start) & (starts < turn.stop)
        return Example(np.array(encoded["input_ids"], np.int64), trained)

    def files(self) -> dict[str, bytes]:
        if self._files is None:
            with tempfile.TemporaryDirectory() as folder:
                self.inner.save_pretrained(folder)
                saved = {file.name: file.read_bytes() for file in sorted(Path(folder).iterdir()) if file.is_file()}
            listing = json.dumps({"kind": self.kind, "files": list(saved)})
            self._files = saved | {VOCABULARY_FILE: listing.encode()}
        return self._files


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
    """The same tokenizer, in a form that transformers can save."""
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
    """The one whose `files` are in a run's `folder`."""
    match read_json(folder / VOCABULARY_FILE):
        case {"kind": "byte"}:
            return ByteTokenizer()
        case {"kind": "char", "characters": str(characters)}:
            return CharTokenizer(characters)
        case {"kind": "subword", "files": list(names)}:
            return SubwordTokenizer.stored(folder, names, trust_code)
    raise UsageError(f"{folder / VOCABULARY_FILE} is not a vocabulary.")
