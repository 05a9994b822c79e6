"""From examples to the rows of a batch: several to a row where the model keeps them apart, and padded where not."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

IGNORED = -100
UNKNOWN = -1  # A character outside the vocabulary.
ROW_MULTIPLE = 8
ATTENTION_LENGTH = 4096  # The length of row at which attention costs about as much as the rest of a block.

Tokens = NDArray[np.integer]
Flags = NDArray[np.bool_]


class Example(NamedTuple):
    tokens: Tokens
    trained: Flags  # Which tokens are targets. In running text, all but the first of each document.


class TextBatch(TypedDict):
    input_ids: Tensor  # (rows, time)
    targets: Tensor  # (rows, time): the next token, or IGNORED.
    position_ids: NotRequired[Tensor]  # (rows, time), from 0 in each example, if a row holds several.
    scored: NotRequired[Tensor]  # The flat places of the targets that count, if not all do.


@dataclass
class Packer:
    length: int  # The most inputs in a row.
    filler: int = 0  # The input that stands for padding, and for UNKNOWN.
    packs: bool = False

    def windows(self, tokens: Tokens, trained: Flags | None) -> TextBatch:
        """Rows of running text, (rows, length + 1). `trained` is None if there are no documents in it."""
        if trained is None:
            return self._batch(tokens[:, :-1], tokens[:, 1:], None)
        if not self.packs:
            cuts = [np.flatnonzero(~row[1:]) + 1 for row in trained]
            pieces = (piece for row, at in zip(tokens, cuts, strict=True) for piece in np.split(row, at))
            whole = [Example(piece, np.ones(len(piece), bool)) for piece in pieces if len(piece) > 1]
            return self.examples(whole) if whole else self._batch(tokens[:, :1], tokens[:, :1] * 0 + UNKNOWN, None)
        order = np.arange(tokens.shape[1] - 1)
        positions = order - np.maximum.accumulate(np.where(trained[:, :-1], 0, order), 1)
        return self._batch(tokens[:, :-1], np.where(trained[:, 1:], tokens[:, 1:], UNKNOWN), positions)

    def examples(self, examples: Sequence[Example]) -> TextBatch:
        sizes = [len(example.tokens) - 1 for example in examples]
        rows = self._arrange(sizes) if self.packs else [[index] for index in range(len(sizes))]
        longest = max(sum(sizes[index] for index in row) for row in rows)
        shape = len(rows), min(self.length, math.ceil(longest / ROW_MULTIPLE) * ROW_MULTIPLE)
        inputs, targets, positions = np.full(shape, UNKNOWN), np.full(shape, UNKNOWN), np.zeros(shape, np.int64)
        for number, row in enumerate(rows):
            start = 0
            for tokens, trained in map(examples.__getitem__, row):
                place = number, slice(start, start + len(tokens) - 1)
                inputs[place], targets[place] = tokens[:-1], np.where(trained[1:], tokens[1:], UNKNOWN)
                positions[number, start:] = np.arange(shape[1] - start)  # Padding continues the last example.
                start += len(tokens) - 1
        return self._batch(inputs, targets, positions)

    def _arrange(self, sizes: list[int]) -> list[list[int]]:
        """The longest example goes to the emptiest row. Of the row counts near the least, the cheapest is taken."""
        longest_first = sorted(range(len(sizes)), key=lambda index: -sizes[index])
        options: list[tuple[float, list[list[int]]]] = []
        for count in range(math.ceil(sum(sizes) / self.length), len(sizes) + 1):
            rows: list[tuple[int, list[int]]] = [(0, []) for _ in range(count)]
            for index in longest_first:
                heapq.heapreplace(rows, (rows[0][0] + sizes[index], [*rows[0][1], index]))
            if (longest := max(rows)[0]) <= self.length:
                options.append((count * longest * (1 + longest / ATTENTION_LENGTH), [row for _, row in rows]))
            if len(options) == 4:
                break
        return min(options)[1]

    def _batch(self, inputs: Tokens, targets: Tokens, positions: Tokens | None) -> TextBatch:
        counted = targets != UNKNOWN
        batch = TextBatch(
            input_ids=torch.from_numpy(np.where(inputs == UNKNOWN, self.filler, inputs)).long(),
            targets=torch.from_numpy(np.where(counted, targets, IGNORED)).long(),
        )
        if positions is not None and not positions[:, 1:].all():
            batch["position_ids"] = torch.from_numpy(positions)
        if not counted.all():  # Found here, because selecting by a mask on a GPU would wait for it.
            batch["scored"] = torch.from_numpy(np.flatnonzero(counted))
        return batch
