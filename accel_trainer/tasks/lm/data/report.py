"""What a run and `inspect` say about the data: its sizes, what is left out, and examples as the model gets them."""

import itertools
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from accel_trainer import SPLITS, Inspection, Piece, UsageError, bracketed, counted, text_table
from accel_trainer.tasks.lm.data.packing import UNKNOWN, Example, Packer
from accel_trainer.tasks.lm.data.splits import Part, dataset_of
from accel_trainer.tasks.lm.tokenizers.tokenizer import Tokenizer, unknown_characters

log = logging.getLogger(__name__)

PERCENTILES = (50, 90, 99, 100)
MOST_DROPPED = 1 / 3
MOST_CUT = 1 / 4
SIDES = ("chosen", "rejected")
SHORTENED_PIECE = 400  # Characters, in the example that a run prints.
SHORTENED_PIECES = 12


class Shown(NamedTuple):
    title: str
    split: str
    pieces: list[Piece]


class DataReport:
    def __init__(self, parts: list[Part], tokenizer: Tokenizer, packer: Packer, max_positions: int | None) -> None:
        self.parts = sorted(parts, key=lambda part: SPLITS.index(part.split))
        self.tokenizer = tokenizer
        self.packer = packer
        self.max_positions = max_positions

    def log(self) -> None:
        for warning in self.warnings():
            log.warning("%s.", warning)
        log.info("%s", self._sizes())
        for part in self.parts:
            if part.row_format.fields.kind == "preferences":
                log.info("%s: picking the longer answer is right for %.1f%%.", part.title, 100 * _longer_share(part))

    def refuse_if_much_is_lost(self, context_was_given: bool) -> None:
        """Whoever gives a context means long rows to be cut, but hardly most rows to be dropped."""
        for part in self._sources():
            facts = part.content.facts
            if part.split != "train" or not part.row_format.fields.keeps_rows_whole:
                continue
            sides = part.content.rows.shape[1]
            rows = sum(count for _, count in facts.lengths) // sides
            cut = sum(count for length, count in facts.lengths if length > self.packer.length + 1) // sides
            if facts.too_long > MOST_DROPPED * rows:
                raise UsageError(
                    f"{part.title}: {facts.too_long:,} of {rows:,} rows are too long. {self._what_would_fit(part)}."
                )
            if cut > MOST_CUT * rows and not context_was_given:
                raise UsageError(
                    f"{part.title}: {cut:,} of {rows:,} rows would be cut. {self._what_would_fit(part)}. "
                    "To train on them as they are cut, give --data.context yourself."
                )

    def report(self) -> str:
        """The sizes and the examples' lengths, for the run folder."""
        lengths = [f"{title}:\n{table}" for title, table in self.inspection(0).sections.items()]
        return "\n\n".join([self._sizes(), *lengths])

    def _sizes(self) -> str:
        heading = f"Text, with a vocabulary of {self.tokenizer.size:,} {self.tokenizer.kind}s:"
        return "\n  ".join([heading, *map(_size_in_words, self.parts)])

    def warnings(self) -> list[str]:
        warnings = []
        for part in self._sources():
            title = f"{part.title} (its first rows)" if part.is_sample else part.title
            notes = [*part.content.facts.notes, self._what_would_fit(part), self._unknown_characters(part)]
            warnings += [f"{title}: {note}" for note in notes if note]
        return warnings

    def first_example(self) -> str:
        """The first example, shortened for the log and the report. Running text has none, as all is trained on."""
        whole = [part for part in self.parts if part.row_format.fields.keeps_rows_whole]
        first = next((shown for part in whole for shown in self._rows_of(part)), [])
        texts = [bracketed(_shortened(shown.pieces)) for shown in first]
        if len(texts) == len(SIDES):
            texts = [f"{side.capitalize()}:\n{text}" for side, text in zip(SIDES, texts, strict=True)]
        return "\n\n".join(texts)

    def inspection(self, count: int) -> Inspection:
        examples = [shown for row in itertools.islice(self._rows(), count) for shown in row]
        lengths = {part.title: percentiles(part) for part in self._sources() if part.content.facts.lengths}
        sections: dict[str, Any] = {}
        if lengths:
            header = ["", *(f"{share}%" if share < 100 else "longest" for share in PERCENTILES)]
            rows = [[title, *(f"{length:,}" for length in own.values())] for title, own in lengths.items()]
            sections[f"Tokens in an example, before any is cut to {self.packer.length:,}"] = text_table(header, rows)
        sections |= {f"{shown.title}, with what is trained on marked": shown.pieces for shown in examples}
        facts = {
            "examples": [_as_json(shown) for shown in examples],
            "context": self.packer.length,
            "lengths": lengths,
            "warnings": self.warnings(),
        }
        return Inspection(sections, facts)

    def longest_row(self) -> int:
        """The tokens in the longest example that is kept."""
        return max(int((part.content.rows["stop"] - part.content.rows["start"]).max(initial=0)) for part in self.parts)

    def _sources(self) -> list[Part]:
        return [part for part in self.parts if not part.is_held_out]

    def _rows(self) -> Iterator[list[Shown]]:
        """The rows in the order of their files; the corpora of a mix take turns."""
        for split in SPLITS:
            by_corpus = [self._rows_of(part) for part in self.parts if part.split == split]
            for turn in itertools.zip_longest(*by_corpus):
                yield from (row for row in turn if row is not None)

    def _rows_of(self, part: Part) -> Iterator[list[Shown]]:
        if not len(part.content.tokens):
            return
        dataset = dataset_of(part, self.packer)
        for index in range(len(dataset)):
            title = f"Example {index + 1} of {part.title}"
            sides = [self._pieces(example) for example in dataset.examples(index)]
            if dataset.in_pairs:
                yield [Shown(f"{title}, {side}", part.split, own) for side, own in zip(SIDES, sides, strict=True)]
            else:
                yield [Shown(title, part.split, [piece for document in sides for piece in document])]

    def _pieces(self, example: Example) -> list[Piece]:
        """The example's text, cut where training begins and ends.

        Each piece is what it adds to the text so far: alone, it might lose its first space, or half a character.
        """
        tokens = np.where(example.tokens == UNKNOWN, self.tokenizer.filler, example.tokens).tolist()
        whole = self.tokenizer.decode(tokens)
        stops = [*(np.flatnonzero(np.diff(example.trained)) + 1).tolist(), len(tokens)]
        pieces = []
        start = 0
        for stop in stops:
            end = len(self.tokenizer.decode(tokens[:stop]))
            pieces.append(Piece(whole[start:end], marked=bool(example.trained[stop - 1])))
            start = end
        return pieces

    def _what_would_fit(self, part: Part) -> str:
        if not part.row_format.fields.keeps_rows_whole or not part.content.facts.lengths:
            return ""
        needed = {share: length - 1 for share, length in percentiles(part).items()}  # The last token is no input.
        if needed[100] <= self.packer.length:
            return ""
        advice = f"--data.context is {self.packer.length}; {needed[100]} would fit every example"
        if self.packer.length < needed[90] < needed[100]:
            advice += f", and {needed[90]} nine in ten"
        if self.max_positions is not None and needed[100] > self.max_positions:
            advice += f", but the model has only {self.max_positions} positions"
        return advice

    def _unknown_characters(self, part: Part) -> str:
        content = part.content
        if not content.facts.unknown:
            return ""
        is_cached = part.split in part.corpus.sources and not part.is_sample
        characters = unknown_characters(part.corpus.characters(part.split) if is_cached else "", self.tokenizer)
        return (
            f"{content.facts.unknown} of {len(content.tokens)} characters in the {part.split} text are not in the "
            f"vocabulary ({characters}). They are read as spaces and not scored; a model trained with "
            "--data.tokenizer byte can score any text"
        )


def _size_in_words(part: Part) -> str:
    if part.is_sample:
        return "a training stream"
    content = part.content
    fields = part.row_format.fields
    tokens = f"{content.token_count:,} {part.title} tokens"
    if fields.kind == "text":
        return tokens
    rows = f"{tokens} in {counted(len(content.rows), fields.kind.removesuffix('s'))}"
    has_targets = fields.keeps_rows_whole and fields.kind != "prompts"
    return f"{rows} ({content.target_count:,} tokens trained on)" if has_targets else rows


def _longer_share(part: Part) -> float:
    """How often the chosen answer is the longer, by tokens. Where the two are as long, it is right half of the time."""
    chosen, rejected = part.content.rows["targets"].T
    return float((np.sign(chosen - rejected).mean() + 1) / 2)


def percentiles(part: Part) -> dict[int, int]:
    lengths, counts = np.array(part.content.facts.lengths).T
    found = np.percentile(lengths, PERCENTILES, weights=counts, method="inverted_cdf")
    return dict(zip(PERCENTILES, found.astype(int).tolist(), strict=True))


def _shortened(pieces: list[Piece]) -> list[Piece]:
    half = SHORTENED_PIECE // 2
    shortened = []
    for piece in pieces[:SHORTENED_PIECES]:
        is_long = len(piece.text) > SHORTENED_PIECE
        shortened.append(piece._replace(text=f"{piece.text[:half]} [...] {piece.text[-half:]}") if is_long else piece)
    if len(pieces) > SHORTENED_PIECES:
        shortened.append(Piece("[...]", marked=False))
    return shortened


def _as_json(shown: Shown) -> dict[str, Any]:
    return {
        "title": shown.title,
        "split": shown.split,
        "text": "".join(piece.text for piece in shown.pieces),
        "trained": [piece.text for piece in shown.pieces if piece.marked],
    }
