"""The run's data: its sources by split, the tokenizer that suits them, and the data sets."""

import hashlib
import itertools
import json
import logging
import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from accel_trainer import Split, UsageError, built_once
from accel_trainer.tasks.lm.config import LanguageModelConfig, TextConfig
from accel_trainer.tasks.lm.data.examples import Encoder, Fields
from accel_trainer.tasks.lm.data.packing import Packer
from accel_trainer.tasks.lm.data.rows import Row
from accel_trainer.tasks.lm.data.sources import Source, open_sources
from accel_trainer.tasks.lm.data.stream import TextStream
from accel_trainer.tasks.lm.data.token_cache import Tokenised, progress, tokenised
from accel_trainer.tasks.lm.data.windows import Examples, Windows
from accel_trainer.tasks.lm.tokenizers.subwords import END, SubwordTokenizer, train_bpe
from accel_trainer.tasks.lm.tokenizers.tokenizer import (
    ByteTokenizer,
    CharTokenizer,
    Tokenizer,
    characters_in,
    unknown_characters,
)

log = logging.getLogger(__name__)
T = TypeVar("T")

VAL_FRACTION, VAL_TOKENS = 0.1, 500_000
BPE_CHARACTERS = 2**25
STREAM_HEAD_CHARACTERS = 2**23  # A stream's validation rows are a share of so much of its beginning.


class Corpus:
    def __init__(self, config: LanguageModelConfig, training: bool, other: str | None) -> None:
        """With `other`, all of that path is the only split."""
        self.config, self.training, data = config, training, config.data
        self.fraction = VAL_FRACTION if data.val_fraction is None else data.val_fraction
        self.sources: dict[Split, Source] = {}
        if other is not None:
            found = open_sources(other, "--data.path", data)
            self.sources = {"val": found["train"]} if len(found) == 1 else found
        elif training or data.val_path is None:
            self.sources = open_sources(data.path, "--data.path", data)
        paths: dict[Split, str | None] = {} if other else {"val": data.val_path, "test": data.test_path}
        for split, path in paths.items():
            if path is not None:
                found = open_sources(path, f"--data.{split}-path", data)
                self.sources[split] = found.get(split, found["train"])
        if not training and ("val" in self.sources or other):
            self.sources.pop("train", None)
        # Any model can be scored on plain text, whichever fields it was trained on.
        self.fields = {
            split: Fields.of(source, TextConfig() if other and source.is_text else data)
            for split, source in self.sources.items()
        }
        self.kind = next(iter(self.fields.values())).kind
        self.digests: dict[str, str | None] = {"val_text": None}

    def make_tokenizer(self, stored: Tokenizer | None) -> Tokenizer:
        """For training. `stored` is that of the run or stage before."""
        config, name = self.config, self.config.data.tokenizer
        if name == "auto" and stored is None:
            name = (
                config.model.name if config.model.kind == "transformers" else "byte" if config.data.stream else "char"
            )
        tokenizer = stored or {"char": CharTokenizer(), "byte": ByteTokenizer()}.get(name)
        if isinstance(tokenizer, CharTokenizer) and not config.data.stream:
            # Test text has no say in the vocabulary, as it has none in anything else that is trained.
            found = [self._characters(split) for split in self.sources if split != "test"]
            return tokenizer.extended(found + ["\n" + config.data.separator] * (self.kind != "text"))
        if tokenizer is None and name == "bpe":
            tokenizer = self._bpe()
        elif tokenizer is None:
            flag = "--model.name" if name == config.model.name else "--data.tokenizer"
            tokenizer = SubwordTokenizer.named(name, flag, config.trust_code)
        if self.kind == "chats" and isinstance(tokenizer, SubwordTokenizer):
            tokenizer.require_template()
        return tokenizer

    def _characters(self, split: Split) -> str:
        source, fields = self.sources[split], self.fields[split]

        def build(folder: Path) -> None:
            with progress(source, "Reading") as advance:
                (folder / "found.json").write_text(json.dumps(characters_in(fields.texts(source.rows(advance)))))

        return json.loads((built_once("characters", (source.key, fields), build) / "found.json").read_text())

    def _bpe(self) -> SubwordTokenizer:
        source, fields, size = self.sources["train"], self.fields["train"], self.config.data.vocab_size
        share = 1 if "val" in self.sources else 1 - self.fraction

        def build(folder: Path) -> None:
            skipped = len(self._stream_head) if self.config.data.stream else 0
            texts = list(_first(fields.texts(itertools.islice(source.rows(), skipped, None)), BPE_CHARACTERS))
            # If that was all of it, its end is validation.
            left, known = int(share * sum(map(len, texts))), []
            for text in texts:
                known.append(text[: max(0, left)])
                left -= len(text)
            (folder / "tokenizer.json").write_text(train_bpe(known, size), "utf-8")

        folder = built_once("bpe", (source.key, fields, size, share, self.config.data.stream), build)
        return SubwordTokenizer.from_json((folder / "tokenizer.json").read_text("utf-8"), eos_token=END)

    @cached_property
    def _stream_head(self) -> list[Row]:
        if "val" in self.sources:
            return []
        head = list(_first(self.sources["train"].shards[0](int), STREAM_HEAD_CHARACTERS))
        return head[: min(len(head) - 1, math.ceil(self.fraction * len(head)))]

    def datasets(self, tokenizer: Tokenizer, packer: Packer) -> dict[Split, Windows | Examples | TextStream]:
        data, sources, fields = self.config.data, dict(self.sources), dict(self.fields)
        found: dict[Split, Windows | Examples | TextStream] = {}

        def encoder(split: Split) -> Encoder:
            return Encoder(fields[split], tokenizer, packer.length, data.separator)

        if data.stream and (source := sources.pop("train", None)):
            head, seed, ahead = self._stream_head, self.config.seed, self.config.batch_size
            found["train"] = TextStream(source, encoder("train"), packer, data.shuffle_tokens, len(head), seed, ahead)
            outline = repr((source.outline, next(source.rows())[1], fields["train"], len(head), data.shuffle_tokens))
            self.digests["train_text"] = f"a stream, sha256 {hashlib.sha256(outline.encode()).hexdigest()[:12]}"
            if head:
                sources["val"] = Source(source.name, [lambda _: iter(head)], source.is_text, head)
                fields["val"] = fields["train"]

        splits = {split: tokenised(source, encoder(split)) for split, source in sources.items()}
        for split, tokens in splits.items():
            self._report(split, tokens, sources[split], tokenizer)
        if "train" in splits and "val" not in splits and self.fraction:
            most = VAL_TOKENS if data.val_fraction is None else math.inf
            splits["train"], end = splits["train"].split(self.fraction, most)
            if end is not None:
                splits["val"], sources["val"], fields["val"] = end, sources["train"], fields["train"]

        sizes = []
        for split, tokens in splits.items():
            if split != "train" or self.training:
                found[split] = _dataset(split, tokens, fields[split], sources[split], packer)
                self.digests[f"{split}_text"] = f"{len(tokens.tokens):,} tokens, sha256 {tokens.digest}"
                rows = "" if tokens.trained is None else f" in {len(tokens.bounds) - 1:,} {fields[split].kind}"
                sizes.append(f"{len(tokens.tokens):,} {split} tokens{rows}")
        sizes = ["a training stream"] * (data.stream and self.training) + sizes
        log.info("Text: %s, with a vocabulary of %s %ss.", ", ".join(sizes), f"{tokenizer.size:,}", tokenizer.kind)
        return found

    def _report(self, split: Split, tokens: Tokenised, source: Source, tokenizer: Tokenizer) -> None:
        if not len(tokens.tokens):
            raise UsageError(f"{source.name} has nothing to use: {'; '.join(tokens.notes) or 'it is empty'}.")
        for note in tokens.notes:
            log.warning("%s: %s.", split, note)
        if tokens.unknown:
            characters = self._characters(split) if split in self.sources else ""
            log.warning(
                "%d of %d characters in the %s text are not in the vocabulary (%s). They are read as spaces and not "
                "scored; a model trained with --data.tokenizer byte can score any text.",
                *(tokens.unknown, len(tokens.tokens), split, unknown_characters(characters, tokenizer)),
            )


def _dataset(split: Split, tokens: Tokenised, fields: Fields, source: Source, packer: Packer) -> Windows | Examples:
    if fields.whole and tokens.trained is not None:
        return Examples(tokens.tokens, tokens.trained, tokens.bounds, packer)
    needed = packer.length + 1 if split == "train" else 2
    if len(tokens.tokens) < needed:
        remedy = "Give more text" + (", or a smaller --data.context" if split == "train" else "")
        raise UsageError(
            f"{source.name} is too short: {split} has {len(tokens.tokens)} tokens and needs {needed}. {remedy}."
        )
    return Windows(tokens.tokens, tokens.trained, packer, training=split == "train")


def _first(items: Iterable[T], characters: int) -> Iterator[T]:
    for item in items:
        yield item
        characters -= len(item if isinstance(item, str) else str(item[1]))  # type: ignore[index]
        if characters <= 0:
            return
