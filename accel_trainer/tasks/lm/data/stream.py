"""Training data that is read, tokenised and shuffled a block at a time."""

import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from accel_trainer import Draw, Stream, UsageError
from accel_trainer.tasks.lm.data.examples import Encoder
from accel_trainer.tasks.lm.data.packing import Example, Flags, Packer, TextBatch, Tokens
from accel_trainer.tasks.lm.data.sources import Source


@dataclass(frozen=True)
class Cursor:
    """The start of a block."""

    position: int = 0  # Of its first example, in the endless order.
    epoch: int = 0
    shard: int = 0  # In the epoch's order of shards.
    row: int = 0
    # Running text that did not fill the last window of the block before.
    tokens: Tokens = field(default_factory=lambda: np.zeros(0, np.int64))
    trained: Flags = field(default_factory=lambda: np.zeros(0, bool))


class TextStream(Stream):
    """Every process reads all of it and takes its own positions, so any number of them can resume it."""

    def __init__(
        self, source: Source, encoder: Encoder, packer: Packer, block_tokens: int, held_out: int, seed: int, ahead: int
    ) -> None:
        """The first shard's first `held_out` rows are validation. The loop may fetch up to `ahead` positions early."""
        self.source, self.encoder, self.packer = source, encoder, packer
        self.block_tokens, self.held_out, self.seed, self.ahead = block_tokens, held_out, seed, ahead
        self.load_state_dict(asdict(Cursor()))

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._recent[0])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._recent = [Cursor(**state)]  # The oldest is not past any position that is yet to be trained on.
        self._blocks = self._read(self._recent[0])
        self._start, self._examples = self._recent[0].position, list[Example]()

    def batch(self, draw: Draw) -> TextBatch:
        examples = []
        for position in draw.indices.tolist():
            while position >= self._start + len(self._examples):
                cursor, self._examples = next(self._blocks)
                self._start = cursor.position
                self._recent.append(cursor)
            examples.append(self._examples[position - self._start])
        while len(self._recent) > 1 and self._recent[1].position <= draw.indices[0] - self.ahead:
            del self._recent[0]
        if self.encoder.fields.whole:
            return self.packer.examples(examples)
        tokens, trained = map(np.stack, zip(*examples, strict=True))
        return self.packer.windows(tokens, None if self.encoder.fields.kind == "text" else trained)

    def _read(self, cursor: Cursor) -> Iterator[tuple[Cursor, list[Example]]]:
        """A block ends with the epoch too, so that no row comes again before all have come."""
        while True:
            block, size, began = [], 0, cursor
            for shard, row, example in self._epoch(cursor):
                block.append(example)
                size += len(example.tokens)
                if size >= self.block_tokens:
                    examples, following = self._shuffled(block, cursor)
                    yield cursor, examples
                    block, size, cursor = [], 0, replace(following, shard=shard, row=row)
            if not block and cursor is began and (began.shard, began.row) == (0, 0):
                raise UsageError(f"{self.source.name} has nothing to train on. {' '.join(self.encoder.notes())}")
            examples, following = self._shuffled(block, cursor)
            yield cursor, examples
            cursor = replace(following, epoch=cursor.epoch + 1, shard=0, row=0)

    def _epoch(self, start: Cursor) -> Iterator[tuple[int, int, Example]]:
        """Each example, with the shard and row that follow it."""
        order = self._permutation(len(self.source.shards), "shards", start.epoch)
        for shard, index in enumerate(order[start.shard :], start.shard):
            skipped = max(start.row * (shard == start.shard), self.held_out * (index == 0))
            rows = itertools.islice(self.source.shards[index](int), skipped, None)
            for row, example in enumerate(self.encoder.encode(rows), skipped + 1):
                if example is not None:
                    yield shard, row, example

    def _shuffled(self, block: list[Example], cursor: Cursor) -> tuple[list[Example], Cursor]:
        following = cursor
        if not self.encoder.fields.whole:
            parts = zip(Example(cursor.tokens, cursor.trained), *block, strict=True)
            (tokens, trained), length = map(np.concatenate, parts), self.packer.length
            starts = range(0, len(tokens) - length, length)
            block = [Example(tokens[at : at + length + 1], trained[at : at + length + 1]) for at in starts]
            rest = slice(len(block) * length, None)
            following = replace(cursor, tokens=tokens[rest].copy(), trained=trained[rest].copy())
        order = self._permutation(len(block), "block", cursor.position)
        return [block[index] for index in order], replace(following, position=cursor.position + len(block))

    def _permutation(self, size: int, *keys: object) -> list[int]:
        seed = hashlib.sha256(repr((self.seed, *keys)).encode()).digest()
        return np.random.RandomState(list(seed)).permutation(size).tolist()  # Its stream is frozen across versions.
