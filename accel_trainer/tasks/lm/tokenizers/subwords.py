"""Tokenizers from transformers, a BPE trained on the corpus, and chat templates."""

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
from accel_trainer.tasks.lm.hub import library, loading
from accel_trainer.tasks.lm.tokenizers.tokenizer import FILE_NAME, ByteTokenizer, CharTokenizer, Tokenizer

log = logging.getLogger(__name__)

END = "<|endoftext|>"
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role + ':\\n' + message.content }}"
    "{{ (eos_token or '') if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{{ 'assistant:\\n' if add_generation_prompt else '' }}"
)


class SubwordTokenizer(Tokenizer):
    kind = "subword"

    def __init__(self, inner: Any, files: dict[str, bytes] | None = None) -> None:
        """`files` are those that it was loaded from, which are kept as they are."""
        self.inner, self._files = inner, files
        self.size = max(inner.get_vocab().values()) + 1
        self.fits_16_bits = self.size <= 2**16
        self.start = [inner.bos_token_id] * (inner("a")["input_ids"][:1] == [inner.bos_token_id])
        self.stop = frozenset({inner.eos_token_id} - {None})

    @classmethod
    def named(cls, name: str, flag: str, trust_code: bool) -> Self:
        with loading(flag, name) as transformers:
            inner = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_code)
        if len(inner) <= len(inner.all_special_ids) + 1:  # What transformers makes of a folder without one.
            raise UsageError(f"{flag} {name} has no tokenizer. Name one with --data.tokenizer, such as bpe.")
        return cls(inner)

    @classmethod
    def from_json(cls, description: str, **special: str) -> Self:
        transformers = library("A subword tokenizer")
        import tokenizers

        return cls(
            transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer.from_str(description), **special)
        )

    @property
    def end(self) -> Sequence[int]:
        return list(self.stop) or super().end

    @cached_property
    def byte_lengths(self) -> Sequence[int]:  # type: ignore[override]
        """Special tokens stand for no text. A byte-level vocabulary writes each byte as one character."""
        lengths, added = [0] * self.size, self.inner.get_added_vocab()
        vocabulary, special = self.inner.get_vocab(), set(self.inner.all_special_ids)
        byte_level = "Ġ" in vocabulary and "Ċ" in vocabulary
        for token, index in vocabulary.items():
            plain = len(token.replace("▁", " ").removeprefix("##").encode())
            single = re.fullmatch(r"<0x[0-9A-F]{2}>", token)
            lengths[index] = (
                0 if index in special else 1 if single else len(token) if byte_level and token not in added else plain
            )
        return lengths

    def encode(self, text: str) -> Tokens:
        return self.encode_all([text])[0]

    def encode_all(self, texts: list[str]) -> list[Tokens]:
        if not any(texts):
            return [np.zeros(0, np.int32)] * len(texts)
        found = self.inner(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [np.array(tokens, np.int32) for tokens in found["input_ids"]]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.inner.decode(tokens, clean_up_tokenization_spaces=False)

    def require_template(self) -> None:
        if not self.inner.chat_template:
            log.warning(
                "The tokenizer has no chat template, so it gets a plain one: each role on a line, then its text."
            )
            self.inner.chat_template, self._files = PLAIN_TEMPLATE, None

    def render(self, messages: list[dict[str, Any]], where: str, to_be_answered: bool = False) -> str:
        try:
            return self.inner.apply_chat_template(messages, tokenize=False, add_generation_prompt=to_be_answered)
        except Exception as error:  # A template raises what it likes, for instance if roles do not alternate.
            raise UsageError(f"{where}: the chat template refuses these messages: {error}") from None

    def encode_chat(self, messages: list[dict[str, Any]], where: str) -> Example:
        """The assistant's turns are trained on, each with the marker that ends it."""
        text, spans = self.render(messages, where) if messages else "", [(0, 0)]
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and index:
                spans.append(self._turn(text, messages[: index + 1], spans[-1][1], where))
        found = self.inner(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if "offset_mapping" not in found:
            raise UsageError("Chats need a tokenizer that has a tokenizer.json, to find the responses' tokens.")
        firsts, lasts = np.array(found["offset_mapping"], np.int64).reshape(-1, 2).T
        trained = np.any([(np.maximum(lasts, firsts + 1) > start) & (firsts < stop) for start, stop in spans], 0)
        return Example(np.array(found["input_ids"], np.int64), trained)

    def _turn(self, text: str, messages: list[dict[str, Any]], after: int, where: str) -> tuple[int, int]:
        """Where the last of `messages` stands in `text`, which is the whole chat."""
        before, through = self.render(messages[:-1], where, True), self.render(messages, where).rstrip()
        if through.startswith(before) and text.startswith(through):
            return len(before), len(through)
        # Some templates write a turn differently once it is not the last. A marker in its place shows where it is.
        content = messages[-1]["content"].rpartition("</think>")[2].strip()
        marked = self.render([*messages[:-1], messages[-1] | {"content": "\0"}], where)
        ending = marked.partition("\0")[2].rstrip()
        asked = messages[-2]["content"].strip()
        after = text.find(asked, after) + len(asked) if asked in text[after:] else after
        if (start := text.find(content + ending, after)) < 0:
            raise UsageError(f"{where}: the chat template changes message {len(messages)}, so it cannot be found.")
        return start, start + len(content + ending)

    def files(self) -> dict[str, bytes]:
        if self._files is None:
            with tempfile.TemporaryDirectory() as folder:
                self.inner.save_pretrained(folder)
                files = {file.name: file.read_bytes() for file in sorted(Path(folder).iterdir()) if file.is_file()}
            self._files = files | {FILE_NAME: json.dumps({"kind": self.kind, "files": list(files)}).encode()}
        return self._files


def train_bpe(texts: Iterable[str], size: int) -> str:
    """A byte-level BPE, as the content of a tokenizer.json."""
    library("--data.tokenizer bpe")
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=[END], initial_alphabet=alphabet, show_progress=False)
    bpe.train_from_iterator(texts, trainer)
    return bpe.to_str()


def as_subwords(tokenizer: Tokenizer) -> SubwordTokenizer:
    """The same tokenizer, in a form that transformers can save."""
    if isinstance(tokenizer, SubwordTokenizer):
        return tokenizer
    import tokenizers

    names = tokenizer.characters if isinstance(tokenizer, CharTokenizer) else [f"<0x{n:02X}>" for n in range(256)]
    model = tokenizers.models.BPE({name: index for index, name in enumerate(names)}, [], byte_fallback=True)
    twin = tokenizers.Tokenizer(model)
    twin.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
    return SubwordTokenizer.from_json(twin.to_str())


def load_tokenizer(folder: Path, trust_code: bool) -> Tokenizer:
    match read_json(folder / FILE_NAME):
        case {"kind": "byte"}:
            return ByteTokenizer()
        case {"kind": "char", "characters": str(characters)}:
            return CharTokenizer(characters)
        case {"kind": "subword", "files": list(names)}:
            # Apart from the run's config.json, which transformers would take for a model's.
            with tempfile.TemporaryDirectory() as apart, loading("The tokenizer in", folder) as transformers:
                files = {Path(name).name: (folder / Path(name).name).read_bytes() for name in (*names, FILE_NAME)}
                for name, content in files.items():
                    Path(apart, name).write_bytes(content)
                inner = transformers.AutoTokenizer.from_pretrained(apart, trust_remote_code=trust_code)
                return SubwordTokenizer(inner, files)
    raise UsageError(f"{folder / FILE_NAME} is not a vocabulary.")
