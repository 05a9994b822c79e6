"""A corpus and a tokenizer as the data sets that the loop reads."""

import hashlib
import logging
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from accel_trainer import Split, UsageError
from accel_trainer.tasks.lm.data.corpus import Corpus
from accel_trainer.tasks.lm.data.examples import Encoder
from accel_trainer.tasks.lm.data.fields import Fields
from accel_trainer.tasks.lm.data.packing import Packer
from accel_trainer.tasks.lm.data.sources import Source
from accel_trainer.tasks.lm.data.stream import TextStream
from accel_trainer.tasks.lm.data.token_cache import Tokenised, hold_out_end, tokenised
from accel_trainer.tasks.lm.data.windows import Examples, Windows
from accel_trainer.tasks.lm.tokenizers.tokenizer import Tokenizer, unknown_characters

log = logging.getLogger(__name__)

VAL_TOKENS = 500_000  # The most that is held out, unless --data.val-fraction is given.


class Splits(NamedTuple):
    datasets: dict[Split, Windows | Examples | TextStream]
    digests: dict[str, str | None]  # For the run's identity: they follow the content, and not its path.


@dataclass(frozen=True)
class _CachedSplit:
    source: Source
    fields: Fields
    content: Tokenised


def make_splits(corpus: Corpus, tokenizer: Tokenizer, packer: Packer, seed: int, batch_size: int) -> Splits:
    """Tokenise all that is not streamed, and log what there is."""
    config = corpus.config
    # Having no validation data is part of the identity too.
    splits = Splits(datasets={}, digests={"val_text": None})
    sizes = []

    if config.stream and "train" in corpus.sources:
        encoder = Encoder(corpus.fields["train"], tokenizer, packer.length, config.separator)
        splits.datasets["train"] = TextStream(
            corpus.sources["train"],
            encoder,
            packer,
            block_tokens=config.shuffle_tokens,
            held_out=len(corpus.stream_head),
            seed=seed,
            ahead=batch_size,
        )
        splits.digests["train_text"] = _stream_digest(corpus)
        if corpus.mode.training:
            sizes.append("a training stream")

    cached = _tokenise(corpus, tokenizer, packer.length)
    for split, part in cached.items():
        _report_omissions(split, part, corpus, tokenizer)
    for split, part in _with_validation(cached, corpus).items():
        if split != "train" or corpus.mode.training:
            splits.datasets[split] = _dataset(split, part, packer)
            splits.digests[f"{split}_text"] = f"{len(part.content.tokens):,} tokens, sha256 {part.content.digest}"
            sizes.append(_size_in_words(split, part))

    log.info("Text: %s, with a vocabulary of %s %ss.", ", ".join(sizes), f"{tokenizer.size:,}", tokenizer.kind)
    return splits


def _stream_digest(corpus: Corpus) -> str:
    """Of what can be known without reading it all, and of the settings that decide its order."""
    source = corpus.sources["train"]
    _, first_row = next(source.rows())
    outline = (source.outline, first_row, corpus.fields["train"], len(corpus.stream_head), corpus.config.shuffle_tokens)
    return f"a stream, sha256 {hashlib.sha256(repr(outline).encode()).hexdigest()[:12]}"


def _tokenise(corpus: Corpus, tokenizer: Tokenizer, length: int) -> dict[Split, _CachedSplit]:
    """Every split but a training stream, whose head takes its place as validation."""
    sources = dict(corpus.sources)
    fields = dict(corpus.fields)
    if corpus.config.stream and "train" in sources:
        streamed = sources.pop("train")
        if head := corpus.stream_head:
            sources["val"] = Source(streamed.name, [lambda advance: iter(head)], streamed.is_text, key=head)
            fields["val"] = fields["train"]

    cached = {}
    for split, source in sources.items():
        encoder = Encoder(fields[split], tokenizer, length, corpus.config.separator)
        cached[split] = _CachedSplit(source, fields[split], tokenised(source, encoder))
    return cached


def _report_omissions(split: Split, part: _CachedSplit, corpus: Corpus, tokenizer: Tokenizer) -> None:
    """Warn of rows and characters that were left out, and refuse a split that has nothing left."""
    content = part.content
    if len(content.tokens) == 0:
        raise UsageError(f"{part.source.name} has nothing to use: {'; '.join(content.notes) or 'it is empty'}.")
    for note in content.notes:
        log.warning("%s: %s.", split, note)
    if content.unknown:
        characters = corpus.characters(split) if split in corpus.sources else ""
        log.warning(
            "%d of %d characters in the %s text are not in the vocabulary (%s). They are read as spaces and not "
            "scored; a model trained with --data.tokenizer byte can score any text.",
            content.unknown,
            len(content.tokens),
            split,
            unknown_characters(characters, tokenizer),
        )


def _with_validation(cached: dict[Split, _CachedSplit], corpus: Corpus) -> dict[Split, _CachedSplit]:
    """If there is no validation data, the end of the training data becomes it."""
    if "train" not in cached or "val" in cached or corpus.val_fraction == 0:
        return cached
    train = cached["train"]
    most_tokens = VAL_TOKENS if corpus.config.val_fraction is None else math.inf
    rest, end = hold_out_end(train.content, corpus.val_fraction, most_tokens)
    if end is None:
        return cached
    return {**cached, "train": replace(train, content=rest), "val": replace(train, content=end)}


def _dataset(split: Split, part: _CachedSplit, packer: Packer) -> Windows | Examples:
    content = part.content
    if part.fields.keeps_rows_whole and content.trained is not None:
        return Examples(content.tokens, content.trained, content.bounds, packer)
    training = split == "train"
    needed = packer.length + 1 if training else 2  # One full window, or one input with its target.
    if len(content.tokens) < needed:
        remedy = "Give more text, or a smaller --data.context" if training else "Give more text"
        raise UsageError(
            f"{part.source.name} is too short: {split} has {len(content.tokens)} tokens and needs {needed}. {remedy}."
        )
    return Windows(content.tokens, content.trained, packer, training)


def _size_in_words(split: Split, part: _CachedSplit) -> str:
    tokens = f"{len(part.content.tokens):,} {split} tokens"
    if part.fields.kind == "text":
        return tokens
    return f"{tokens} in {part.content.row_count:,} {part.fields.kind}"
