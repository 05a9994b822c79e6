"""Corpora as tokens, split so that nothing scored is trained on, and then as the data sets that the loop reads."""

import hashlib
import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from accel_trainer import SPLITS, BatchDataset, Split, UsageError
from accel_trainer.common.splits import Anchors, TrainedOn, held_out, lots
from accel_trainer.tasks.lm.config import LanguageModelConfig, TextConfig
from accel_trainer.tasks.lm.data.corpus import Corpus
from accel_trainer.tasks.lm.data.datasets import (
    ByCorpus,
    Concatenation,
    Examples,
    Joined,
    Mixture,
    TextDataset,
    WholeExamples,
    Windows,
)
from accel_trainer.tasks.lm.data.examples import Encoder
from accel_trainer.tasks.lm.data.packing import Flags, Packer, Tokens
from accel_trainer.tasks.lm.data.stream import TextStream
from accel_trainer.tasks.lm.data.token_cache import Tokenised, only_spans, tokenised
from accel_trainer.tasks.lm.readers.row_format import RowFormat
from accel_trainer.tasks.lm.readers.rows import Row, Source

log = logging.getLogger(__name__)


PASSAGE_TOKENS = 128  # Texts that share so many in a row are copies there.

VAL_TOKENS = 500_000  # The most that is held out, unless --data.val-fraction is given.
STREAM_SAMPLE_ROWS = 100

NewEncoder = Callable[[RowFormat], Encoder]


@dataclass(frozen=True)
class Part:
    """One corpus's share of one split."""

    corpus: Corpus
    split: Split
    source: Source
    row_format: RowFormat
    content: Tokenised
    is_sample: bool = False  # Of a training stream, whose first rows these are. They are only looked at.
    is_held_out: bool = False  # From the training data, whose facts it shares.

    @property
    def title(self) -> str:
        return f"{self.corpus.name} {self.split}".strip()


class Splits(NamedTuple):
    datasets: dict[Split, BatchDataset]
    in_order: dict[Split, TextDataset]  # Every example once, by index. A stream has none.
    val_examples: WholeExamples
    digests: dict[str, str | None]  # For the run's identity: they follow the content, and not its path.


# Tokenising and holding out


def tokenise(corpora: list[Corpus], new_encoder: NewEncoder, config: TextConfig) -> list[Part]:
    parts: list[Part] = []
    for corpus in corpora:
        own = _tokenise_corpus(corpus, new_encoder, config.stream)
        for part in own.values():
            if len(part.content.tokens) == 0 and not part.is_sample:
                reasons = "; ".join(part.content.facts.notes) or "it is empty"
                raise UsageError(f"{part.source.name} has nothing to use: {reasons}.")
        if "train" in own and "val" not in own and corpus.val_fraction and not config.stream:
            own |= _split_off_validation(own["train"], VAL_TOKENS if config.val_fraction is None else math.inf)
        parts += own.values()
    return parts


def _tokenise_corpus(corpus: Corpus, new_encoder: NewEncoder, stream: bool) -> dict[Split, Part]:
    """A corpus's parts. A training stream gives only its head, for validation, and a sample of what follows."""

    def part(split: Split, source: Source, row_format: RowFormat) -> Part:
        return Part(corpus, split, source, row_format, tokenised(source, new_encoder(row_format)))

    parts: dict[Split, Part] = {}
    for split, source in corpus.sources.items():
        row_format = corpus.row_formats[split]
        if split != "train" or not stream:
            parts[split] = part(split, source, row_format)
            continue
        head = corpus.stream_head
        sample = list(itertools.islice(corpus.rows_after_the_head(), STREAM_SAMPLE_ROWS))
        parts["train"] = replace(part("train", _of_rows(source, sample), row_format), is_sample=True)
        if head:
            parts["val"] = part("val", _of_rows(source, head), row_format)
    return parts


def _of_rows(source: Source, rows: list[Row]) -> Source:
    return Source(source.name, [lambda advance: iter(rows)], source.is_text, key=rows)


def _split_off_validation(train: Part, most_tokens: float) -> dict[Split, Part]:
    """Set the corpus's share aside, up to `most_tokens`. Running text gives its end, and too little gives nothing."""
    whole = train.content
    fraction = train.corpus.val_fraction
    if whole.trained is None:
        size = len(whole.tokens)
        cut = int(max(size * (1 - fraction), size - most_tokens))
        if cut >= size:
            return {}
        rest = replace(whole, tokens=whole.tokens[:cut])
        held = replace(whole, tokens=whole.tokens[cut:])
    else:
        choose = _by_content if train.corpus.splits_by_content else _by_position
        is_held = choose(whole, fraction, most_tokens)
        if not is_held.any():
            return {}
        rest = replace(whole, rows=whole.rows[~is_held])
        held = replace(whole, rows=whole.rows[is_held])
    return {"train": replace(train, content=rest), "val": replace(train, split="val", content=held, is_held_out=True)}


def _by_content(whole: Tokenised, fraction: float, most_tokens: float) -> np.ndarray:
    _, family = whole.keys
    is_held = held_out(family, fraction)
    drawn = lots(family)
    order = np.argsort(drawn[is_held])
    sizes = (whole.rows["stop"] - whole.rows["start"]).sum(1)[is_held][order]
    if sizes.sum() > most_tokens:
        is_held &= drawn <= drawn[is_held][order][sizes.cumsum().searchsorted(most_tokens)]
    return is_held


def _by_position(whole: Tokenised, fraction: float, most_tokens: float) -> np.ndarray:
    """Which rows are held out: the last. All answers to a preference's prompt stay on the side of the first."""
    count = len(whole.rows)
    by_tokens = min(count - 1, int(whole.rows["start"][:, 0].searchsorted(len(whole.tokens) - most_tokens)))
    kept = max(1, int(count * (1 - fraction)), by_tokens)
    if kept == count:
        return np.zeros(count, bool)
    _, first_rows, groups = np.unique(whole.rows["prompt"][:, 0], return_index=True, return_inverse=True)
    first_seen = np.where(whole.rows["prompt"][:, 0], first_rows[groups], np.arange(count))
    return first_seen >= max(np.sort(first_seen)[kept], 1)  # The first prompt is always trained on.


# Keeping what is scored apart from what is trained on


def add_to_record(record: TrainedOn, content: Tokenised) -> TrainedOn:
    """The record with the passages or the examples of `content` added."""
    if content.trained is None:
        return record.with_passages(Anchors.of(content.tokens, PASSAGE_TOKENS))
    return record.with_examples(*content.keys)


def not_in_record(content: Tokenised, record: TrainedOn) -> Tokenised:
    """The content without what `record` has. It is the very same object if they share nothing."""
    if content.trained is not None:
        is_shared = record.has(*content.keys)
        return replace(content, rows=content.rows[~is_shared]) if is_shared.any() else content
    if not len(record.passages):
        return content
    spans = record.unseen_spans(content.tokens, PASSAGE_TOKENS)
    return content if np.diff(spans).sum() == len(content.tokens) else only_spans(content, spans)


def without_what_is_scored(parts: list[Part]) -> list[Part]:
    """What training data shares with any validation or test data leaves it. Running text keeps its own end."""
    scored = _record_of_scored([part for part in parts if not (part.is_held_out and part.content.trained is None)])
    kept = []
    for part in parts:
        rest = not_in_record(part.content, scored) if part.split == "train" and not part.is_sample else part.content
        if not rest.token_count and not part.is_sample:
            log.warning(
                "%s is both trained on and scored, so the scores show only what was memorised.", part.source.name
            )
            rest = part.content
        elif rest is not part.content:
            log.info("%s: %s are in the held-out data too, and are not trained on.", part.title, _lost(part, rest))
        kept.append(replace(part, content=rest))
    return kept


def _record_of_scored(parts: list[Part]) -> TrainedOn:
    record = TrainedOn()
    for part in parts:
        if part.split != "train":
            record = add_to_record(record, part.content)
    return record


def without_what_was_trained_on(parts: list[Part], record: TrainedOn) -> list[Part]:
    """The parts, of which those that are scored lose what was trained on. One that has nothing else is left out."""
    kept = []
    for part in parts:
        rest = part.content if part.split == "train" else not_in_record(part.content, record)
        if rest is not part.content:
            log.warning("%s: the weights were trained on %s, which are not scored.", part.title, _lost(part, rest))
        if rest.token_count > 1 or part.split == "train":
            kept.append(replace(part, content=rest))
    return kept


def _lost(part: Part, rest: Tokenised) -> str:
    content = part.content
    if content.trained is None:
        return f"{len(content.tokens) - len(rest.tokens):,} of {len(content.tokens):,} tokens"
    return f"{len(content.rows) - len(rest.rows):,} of {len(content.rows):,} rows"


# Data sets


def make_splits(parts: list[Part], new_encoder: NewEncoder, packer: Packer, config: LanguageModelConfig) -> Splits:
    datasets: dict[Split, BatchDataset] = {}
    in_order: dict[Split, TextDataset] = {}
    val_examples = WholeExamples({})
    digests: dict[str, str | None] = {"val_text": None}  # Having no validation data is part of the identity too.

    for split in SPLITS:
        own = [part for part in parts if part.split == split]
        if not own:
            continue
        if own[0].is_sample:
            datasets[split] = _stream(own[0].corpus, new_encoder, packer, config, _record_of_scored(parts))
            digests["train_text"] = _stream_digest(own[0].corpus, config.data)
            continue

        by_corpus = {part.corpus.name: dataset_of(part, packer) for part in own}
        digests[f"{split}_text"] = "; ".join(_digest(part) for part in own)
        if split == "val":
            val_examples = WholeExamples(by_corpus)
        if "" in by_corpus:
            datasets[split] = in_order[split] = by_corpus[""]
            continue
        in_order[split] = corpora = Concatenation(by_corpus)
        if split == "train":
            datasets[split] = mixture = Mixture(corpora, [part.corpus.weight for part in own], config.seed)
            digests["mix"] = " ".join(f"{share:.5f}" for share in mixture.shares.values())
        else:
            datasets[split] = ByCorpus(corpora)
    return Splits(datasets, in_order, val_examples, digests)


def dataset_of(part: Part, packer: Packer) -> TextDataset:
    content = part.content
    if part.row_format.fields.keeps_rows_whole:
        return Examples(content, packer)

    tokens: Tokens | Joined = content.tokens
    trained: Flags | Joined | None = content.trained
    if content.trained is not None and len(content.rows):
        tokens, trained = (
            Joined(each, content.rows["start"][:, 0], content.rows["stop"][:, 0])
            for each in (content.tokens, content.trained)
        )
    training = part.split == "train" and not part.is_sample
    needed = packer.length + 1 if training else 2  # One full window, or one input with its target.
    if len(tokens) < needed and not part.is_sample:
        remedy = "Give more text, or a smaller --data.context" if training else "Give more text"
        raise UsageError(
            f"{part.source.name} is too short: {part.split} has {len(tokens)} tokens and needs {needed}. {remedy}."
        )
    return Windows(tokens, trained, packer, training)


def _digest(part: Part) -> str:
    content = part.content
    digest = content.facts.digest  # Of the whole source.
    if part.corpus.splits_by_content and content.trained is not None:
        digest = hashlib.sha256(digest.encode() + content.rows["start"].tobytes()).hexdigest()[:12]
    return f"{content.token_count:,} tokens, sha256 {digest}"


def _stream(
    corpus: Corpus, new_encoder: NewEncoder, packer: Packer, config: LanguageModelConfig, scored: TrainedOn
) -> TextStream:
    return TextStream(
        corpus.sources["train"],
        new_encoder(corpus.row_formats["train"]),
        packer,
        block_tokens=config.data.shuffle_tokens,
        held_out=corpus.rows_skipped,
        left_out=frozenset(scored.examples.tolist() if corpus.splits_by_content else ()),
        seed=config.seed,
        ahead=2 * config.batch_size,  # One micro-batch is on its way to a GPU while the next is made.
    )


def _stream_digest(corpus: Corpus, config: TextConfig) -> str:
    """A digest of what can be known without reading it all, and of the settings that decide its order."""
    source = corpus.sources["train"]
    _, first_row = next(source.rows())
    fields = corpus.row_formats["train"].fields
    outline = (source.outline, first_row, fields, len(corpus.stream_head), config.shuffle_tokens)
    return f"a stream, sha256 {hashlib.sha256(repr(outline).encode()).hexdigest()[:12]}"
