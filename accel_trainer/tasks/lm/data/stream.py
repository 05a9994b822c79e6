"""Training data that is read, tokenised and shuffled a block at a time."""

import hashlib
from collections.abc import Generator, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from accel_trainer import Draw, Stream, UsageError, resumed
from accel_trainer.tasks.lm.data.examples import Encoder
from accel_trainer.tasks.lm.data.packing import Example, Flags, Packer, TextBatch, Tokens
from accel_trainer.tasks.lm.readers.rows import Source, no_progress


@dataclass(frozen=True)
class Cursor:
    """The start of a block. The names of its fields are stored in checkpoints."""

    position: int = 0  # Of its first example, in the endless order.
    epoch: int = 0
    shard: int = 0  # In the epoch's order of shards.
    row: int = 0
    # Running text that did not fill the last window of the block before.
    tokens: Tokens = field(default_factory=lambda: np.zeros(0, np.int64))
    trained: Flags = field(default_factory=lambda: np.zeros(0, bool))


class _Block(NamedTuple):
    start: Cursor
    examples: list[Example]  # Shuffled.
    leftover: Example  # Running text that did not fill its last window.

    @property
    def stop(self) -> int:
        """The position after its last example."""
        return self.start.position + len(self.examples)

    def following(self, epoch: int, shard: int, row: int) -> Cursor:
        """The start of the next block, which reads on from the given place."""
        return Cursor(self.stop, epoch, shard, row, self.leftover.tokens, self.leftover.trained)


class TextStream(Stream):
    """Every process reads all of it and takes its own positions, so any number of them can resume it."""

    def __init__(
        self,
        source: Source,
        encoder: Encoder,
        packer: Packer,
        block_tokens: int,
        held_out: int,
        left_out: frozenset[int],
        seed: int,
        ahead: int,
    ) -> None:
        """The first shard's first `held_out` rows are validation, and so is any with a key in `left_out`.

        The loop may fetch up to `ahead` positions early.
        """
        self.source = source
        self.encoder = encoder
        self.packer = packer
        self.block_tokens = block_tokens
        self.held_out = held_out
        self.left_out = left_out
        self.seed = seed
        self.ahead = ahead
        self._recent = [Cursor()]  # Of blocks. The oldest is not past any position that is yet to be trained on.
        self._blocks = self._read(Cursor())
        self._block: _Block | None = None

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._recent[0])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        cursor = Cursor(**state)
        self._recent = [cursor]
        self._blocks = self._read(cursor)
        self._block = None

    def batch(self, draw: Draw) -> TextBatch:
        positions = draw.indices.tolist()
        examples = [self._example_at(position) for position in positions]
        self._forget_blocks_before(positions[0] - self.ahead)
        if self.encoder.fields.keeps_rows_whole:
            return self.packer.examples(examples)
        tokens = np.stack([example.tokens for example in examples])
        if self.encoder.fields.kind == "text":
            return self.packer.windows(tokens, trained=None)
        return self.packer.windows(tokens, np.stack([example.trained for example in examples]))

    def _example_at(self, position: int) -> Example:
        while self._block is None or position >= self._block.stop:
            self._block = next(self._blocks)
            self._recent.append(self._block.start)
        return self._block.examples[position - self._block.start.position]

    def _forget_blocks_before(self, position: int) -> None:
        while len(self._recent) > 1 and self._recent[1].position <= position:
            del self._recent[0]

    def _read(self, cursor: Cursor) -> Iterator[_Block]:
        while True:
            cursor = yield from self._read_epoch(cursor)

    def _read_epoch(self, start: Cursor) -> Generator[_Block, None, Cursor]:
        """The blocks from `start` to the end of its epoch. Returns the start of the next epoch.

        A block ends with the epoch too, so that no row comes again before all have come.
        """
        cursor = start
        pending: list[Example] = []
        pending_tokens = 0
        found_any = False
        for example, shard, row in self._examples_from(start):
            found_any = True
            pending.append(example)
            pending_tokens += len(example.tokens)
            if pending_tokens >= self.block_tokens:
                block = self._make_block(cursor, pending)
                yield block
                cursor = block.following(start.epoch, shard, row)
                pending = []
                pending_tokens = 0

        if not found_any and start.shard == 0 and start.row == 0:
            raise UsageError(f"{self.source.name} has nothing to train on. {'; '.join(self.encoder.notes.lines())}")
        block = self._make_block(cursor, pending)
        yield block
        return block.following(start.epoch + 1, shard=0, row=0)

    def _examples_from(self, start: Cursor) -> Iterator[tuple[Example, int, int]]:
        """Each example in the rest of the epoch, with the shard and row that follow it."""
        order = self._permutation(len(self.source.shards), "shards", start.epoch)
        for shard in range(start.shard, len(order)):
            skipped = start.row if shard == start.shard else 0
            if order[shard] == 0:
                skipped = max(skipped, self.held_out)
            read = self.source.shards[order[shard]]
            rows = resumed(partial(read, no_progress), skipped)
            for row, encoded in enumerate(self.encoder.encode(rows), skipped + 1):
                for example in encoded.examples if self.left_out.isdisjoint(encoded.keys) else ():
                    yield example, shard, row

    def _make_block(self, start: Cursor, examples: list[Example]) -> _Block:
        block = _Block(start, examples, leftover=Example(start.tokens, start.trained))
        if not self.encoder.fields.keeps_rows_whole:
            block = self._cut_into_windows(block)
        order = self._permutation(len(block.examples), "block", start.position)
        return block._replace(examples=[block.examples[index] for index in order])

    def _cut_into_windows(self, block: _Block) -> _Block:
        """Run the examples together, after what the block before left over. A window's last token begins the next."""
        tokens = np.concatenate([block.start.tokens, *(example.tokens for example in block.examples)])
        trained = np.concatenate([block.start.trained, *(example.trained for example in block.examples)])
        length = self.packer.length
        windows = []
        for first in range(0, len(tokens) - length, length):
            window = slice(first, first + length + 1)
            windows.append(Example(tokens[window], trained[window]))
        used = len(windows) * length
        leftover = Example(tokens[used:].copy(), trained[used:].copy())  # A view would keep the whole block alive.
        return _Block(block.start, windows, leftover)

    def _permutation(self, size: int, *keys: object) -> list[int]:
        seed = hashlib.sha256(repr((self.seed, *keys)).encode()).digest()
        return np.random.RandomState(list(seed)).permutation(size).tolist()  # Its stream is frozen across versions.
