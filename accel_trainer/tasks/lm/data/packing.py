"""From examples to the rows of a batch: several to a row where the model keeps them apart, and padded where not."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

IGNORED = -100  # A target that is left out of the loss.
UNKNOWN = -1  # A character outside the vocabulary, and any other place that holds no token.
ROW_MULTIPLE = 8
ATTENTION_LENGTH = 4096  # The length of row at which attention costs about as much as the rest of a block.
ARRANGEMENTS_TRIED = 4
FIXED_WIDTHS = (1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)  # As shares of the longest row.

Tokens = NDArray[np.integer]
Flags = NDArray[np.bool_]


class Example(NamedTuple):
    tokens: Tokens
    trained: Flags  # Which tokens are targets. In running text, all but the first of each document.


class Segments(TypedDict):
    """Runs of tokens in one row, each with all that it attends to. Shorter ones repeat their last place."""

    queries: Tensor  # (segments, longest): the places of its tokens.
    keys: Tensor  # (segments, longest with its past): the places of the tokens before it, and then its own.
    past: Tensor  # (segments,): how many come before it.


class SharedPrompts(TypedDict):
    """How the tokens of a row attend, in which each prompt stands once before all its replies."""

    segments: list[Segments]  # The prompts, and the replies.
    places: Tensor  # (time,): where each token is among all their queries, end to end.


class TextBatch(TypedDict):
    input_ids: Tensor  # (rows, time)
    targets: Tensor  # (rows, time): the next token, or IGNORED.
    position_ids: NotRequired[Tensor]  # (rows, time), from 0 in each example, if a row holds several.
    scored: NotRequired[Tensor]  # The flat places of the targets that count, if not all do.
    shared_prompts: NotRequired[SharedPrompts]


class SequenceBatch(TextBatch):
    """Examples that are each given a score of their own."""

    owners: Tensor  # (targets,): the example that each target belongs to, by index, in the order of `scored`.
    lengths: Tensor  # (examples,): how many targets each has.


class _Arrangement(NamedTuple):
    cost: float
    rows: list[list[int]]  # The examples in each row, by index.


@dataclass(frozen=True)
class Packer:
    length: int  # The most inputs in a row.
    #: Whether a row may hold several examples. It is asked for each batch, because data sets are made before the
    #: model is, and only the model can show whether it keeps examples apart.
    may_pack: Callable[[], bool]
    filler: int = 0  # The input that stands for padding, and for UNKNOWN.
    #: Whether to pad to a few widths, and give every batch the same keys, since each new shape costs a compilation.
    fixed_shapes: bool = False

    def windows(self, tokens: Tokens, trained: Flags | None) -> TextBatch:
        """Rows of running text, (rows, length + 1). `trained` is None if there are no documents in it."""
        if trained is None:
            return self._batch(tokens[:, :-1], tokens[:, 1:], positions=None)
        if not self.may_pack():
            return self._one_document_to_a_row(tokens, trained)
        # A token that is not trained on begins a document, and positions count from there.
        columns = np.arange(tokens.shape[1] - 1)
        document_starts = np.maximum.accumulate(np.where(trained[:, :-1], 0, columns), axis=1)
        targets = np.where(trained[:, 1:], tokens[:, 1:], UNKNOWN)
        return self._batch(tokens[:, :-1], targets, positions=columns - document_starts)

    def examples(self, examples: Sequence[Example]) -> TextBatch:
        return self._laid_out(examples, self._rows_for(examples))

    def sequences(self, examples: Sequence[Example]) -> SequenceBatch:
        rows = self._rows_for(examples)
        lengths = np.array([(example.trained[1:] & (example.tokens[1:] != UNKNOWN)).sum() for example in examples])
        order = np.concatenate(rows)
        owners = np.repeat(order, lengths[order])
        return {
            **self._laid_out(examples, rows),
            "owners": torch.from_numpy(owners),
            "lengths": torch.from_numpy(lengths),
        }

    def _rows_for(self, examples: Sequence[Example]) -> list[list[int]]:
        sizes = [len(example.tokens) - 1 for example in examples]
        return self._arrange(sizes) if self.may_pack() else [[index] for index in range(len(sizes))]

    def _laid_out(self, examples: Sequence[Example], rows: list[list[int]]) -> TextBatch:
        sizes = [len(example.tokens) - 1 for example in examples]
        longest = max(sum(sizes[index] for index in row) for row in rows)
        width = min(self.length, math.ceil(self._fixed_width(longest) / ROW_MULTIPLE) * ROW_MULTIPLE)

        inputs = np.full((len(rows), width), UNKNOWN)
        targets = np.full((len(rows), width), UNKNOWN)
        positions = np.zeros((len(rows), width), np.int64)
        for row, members in enumerate(rows):
            start = 0
            for index in members:
                tokens, trained = examples[index]
                stop = start + sizes[index]
                inputs[row, start:stop] = tokens[:-1]
                targets[row, start:stop] = np.where(trained[1:], tokens[1:], UNKNOWN)
                positions[row, start:] = np.arange(width - start)  # Padding continues the last example.
                start = stop
        return self._batch(inputs, targets, positions)

    def _fixed_width(self, longest: int) -> int:
        if not self.fixed_shapes:
            return longest
        widths = (math.ceil(share * self.length) for share in FIXED_WIDTHS)
        return next(width for width in widths if width >= longest)

    def _one_document_to_a_row(self, tokens: Tokens, trained: Flags) -> TextBatch:
        documents = []
        for row_tokens, row_trained in zip(tokens, trained, strict=True):
            starts = np.flatnonzero(~row_trained[1:]) + 1
            for piece in np.split(row_tokens, starts):
                if len(piece) > 1:
                    documents.append(Example(piece, np.ones(len(piece), bool)))
        if documents:
            return self.examples(documents)
        no_targets = np.full((len(tokens), 1), UNKNOWN)
        return self._batch(tokens[:, :1], no_targets, positions=None)

    def _arrange(self, sizes: list[int]) -> list[list[int]]:
        """The examples in each row. Of the first few row counts at which they fit, the cheapest is taken."""
        longest_first = sorted(range(len(sizes)), key=lambda index: -sizes[index])
        fewest_rows = math.ceil(sum(sizes) / self.length)
        options: list[_Arrangement] = []
        for count in range(fewest_rows, len(sizes) + 1):
            loaded_rows = _spread(longest_first, sizes, count)
            width = max(load for load, _ in loaded_rows)
            if width <= self.length:
                width = self._fixed_width(width)
                cost = count * width * (1 + width / ATTENTION_LENGTH)
                options.append(_Arrangement(cost, [members for _, members in loaded_rows]))
            if len(options) == ARRANGEMENTS_TRIED:
                break
        return min(options).rows

    def _batch(self, inputs: Tokens, targets: Tokens, positions: Tokens | None) -> TextBatch:
        counted = targets != UNKNOWN
        batch = TextBatch(
            input_ids=torch.from_numpy(np.where(inputs == UNKNOWN, self.filler, inputs)).long(),
            targets=torch.from_numpy(np.where(counted, targets, IGNORED)).long(),
        )
        has_all_keys = self.fixed_shapes and positions is not None
        if positions is not None:
            one_begins_inside_a_row = (positions[:, 1:] == 0).any()
            if one_begins_inside_a_row or (has_all_keys and self.may_pack()):
                batch["position_ids"] = torch.from_numpy(positions)
        if has_all_keys or not counted.all():  # Found here, because selecting by a mask on a GPU would wait for it.
            batch["scored"] = torch.from_numpy(np.flatnonzero(counted))
        return batch


def _spread(order: list[int], sizes: list[int], count: int) -> list[tuple[int, list[int]]]:
    """Each example in `order` goes to the emptiest of `count` rows. Gives each row's load and its examples."""
    heap: list[tuple[int, list[int]]] = [(0, []) for _ in range(count)]
    for index in order:
        load, members = heap[0]
        heapq.heapreplace(heap, (load + sizes[index], [*members, index]))
    return heap
