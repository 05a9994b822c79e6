"""Tokens as a data set: windows of text, whole examples, pairs of them, or a mix of several corpora."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from accel_trainer import BatchDataset, Draw, Evaluator, ExampleOrder, text_table
from accel_trainer.tasks.lm.data.packing import UNKNOWN, Example, Flags, Packer, SequenceBatch, TextBatch, Tokens
from accel_trainer.tasks.lm.data.prompt_rows import PromptBatch, PromptRow
from accel_trainer.tasks.lm.data.token_cache import Tokenised

GOLDEN_SECTION = 0.618  # Steps of this share of a window stay far from all earlier ones.
MIX_PERIOD = 100_000  # A mix's pattern of corpora repeats after about so many positions. Stored runs depend on it.


class PairBatch(SequenceBatch):
    """A batch whose examples are the first pair's chosen and rejected answers, then the second's, and so on."""

    pairs: Tensor  # (pairs,): the index of each in its split.


class TextDataset(BatchDataset):
    packer: Packer
    in_pairs = False
    has_prompts = False

    @abstractmethod
    def examples(self, index: int, epoch: int = 0) -> list[Example]:
        """What stands at the index: one example, the two sides of a preference, or the documents in a window."""

    def prompt(self, index: int, seed: int) -> PromptRow:
        raise NotImplementedError("Only a data set that `has_prompts` has one.")

    def batch(self, draw: Draw) -> TextBatch | PromptBatch:
        if self.has_prompts:
            return PromptBatch(list(map(self.prompt, draw.indices.tolist(), draw.seeds.tolist())))
        drawn = zip(draw.indices.tolist(), draw.epochs.tolist(), strict=True)
        examples = [example for index, epoch in drawn for example in self.examples(index, epoch)]
        if not self.in_pairs:
            return self.packer.examples(examples)
        batch: PairBatch = {**self.packer.sequences(examples), "pairs": torch.tensor(draw.indices)}
        return batch


class Joined:
    """Spans of an array, read as one without a copy."""

    def __init__(self, values: NDArray[Any], starts: NDArray[np.int64], stops: NDArray[np.int64]) -> None:
        self._values = values
        self._ends = (stops - starts).cumsum()
        self._shifts = stops - self._ends

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, places: NDArray[np.int64]) -> NDArray[Any]:
        return self._values[places + self._shifts[self._ends.searchsorted(places, side="right")]]


class _Cut(NamedTuple):
    tokens: Tokens  # (windows, length + 1)
    trained: Flags | None


class Windows(TextDataset):
    """Windows side by side, in which every token but the first of a document is a target once."""

    def __init__(self, tokens: Tokens | Joined, trained: Flags | Joined | None, packer: Packer, training: bool) -> None:
        self.tokens = tokens
        self.trained = trained
        self.packer = packer
        self.training = training

    def __len__(self) -> int:
        windows = (len(self.tokens) - 1) / self.packer.length
        return math.floor(windows) if self.training else math.ceil(windows)

    def batch(self, draw: Draw) -> TextBatch:
        return self.packer.windows(*self._cut(draw.indices, draw.epochs))

    def examples(self, index: int, epoch: int = 0) -> list[Example]:
        cut = self._cut(np.array([index]), np.array([epoch]))
        size = self.packer.length + 1 if self.training else len(self.tokens) - index * self.packer.length
        tokens = cut.tokens[0, :size]
        starts: list[int] = [] if cut.trained is None else (np.flatnonzero(~cut.trained[0, 1:size]) + 1).tolist()
        documents = [piece for piece in np.split(tokens, starts) if len(piece) > 1]
        if not documents:  # A batch needs a row, if only one with no targets.
            return [Example(tokens, np.zeros(len(tokens), bool))]
        return [Example(piece, np.arange(len(piece)) > 0) for piece in documents]

    def _cut(self, indices: NDArray[np.int64], epochs: NDArray[np.int64]) -> _Cut:
        length = self.packer.length
        starts = indices * length
        if self.training:
            # Each epoch cuts at new places, so that a token is seen with another context.
            shift_per_epoch = round(length * GOLDEN_SECTION)
            starts = starts + (epochs * shift_per_epoch) % length
        places = starts[:, None] + np.arange(length + 1)

        # The last window wraps round in training, and is padded when it is scored.
        wrapped = places % len(self.tokens)
        tokens = self.tokens[wrapped].astype(np.int64)
        if not self.training:
            tokens[places >= len(self.tokens)] = UNKNOWN
        return _Cut(tokens, None if self.trained is None else self.trained[wrapped])


class Examples(TextDataset):
    def __init__(self, content: Tokenised, packer: Packer) -> None:
        self.content = content
        self.packer = packer
        self.in_pairs = content.rows.shape[1] == 2
        self.has_prompts = content.details is not None

    def __len__(self) -> int:
        return len(self.content.rows)

    def examples(self, index: int, epoch: int = 0) -> list[Example]:
        return self.content.examples_of(index)

    def prompt(self, index: int, seed: int) -> PromptRow:
        (example,) = self.examples(index)
        tokens = np.where(example.tokens == UNKNOWN, self.packer.filler, example.tokens).tolist()
        return PromptRow.of(tokens, seed, self.content.details_of(index), self.content.facts.is_numeric)

    def largest_batch(self, size: int) -> TextBatch:
        """A batch as if each example filled a row."""
        length = self.packer.length + 1
        full = Example(np.full(length, self.packer.filler), np.ones(length, bool))
        if not self.in_pairs:
            return self.packer.examples([full] * size)
        batch: PairBatch = {**self.packer.sequences([full] * 2 * size), "pairs": torch.zeros(size, dtype=torch.long)}
        return batch


class Concatenation(TextDataset):
    """Several data sets end to end, by name."""

    def __init__(self, parts: dict[str, TextDataset]) -> None:
        self.names = list(parts)
        self.parts = list(parts.values())
        self.starts = np.cumsum([0, *(len(part) for part in self.parts)])  # And where the last ends.
        self.packer = self.parts[0].packer
        self.in_pairs = self.parts[0].in_pairs
        self.has_prompts = self.parts[0].has_prompts

    def __len__(self) -> int:
        return int(self.starts[-1])

    def parts_of(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.starts.searchsorted(indices, side="right") - 1

    def examples(self, index: int, epoch: int = 0) -> list[Example]:
        part = self.parts_of(np.array([index]))[0]
        return self.parts[part].examples(index - int(self.starts[part]), epoch)

    def prompt(self, index: int, seed: int) -> PromptRow:
        part = self.parts_of(np.array([index]))[0]
        return self.parts[part].prompt(index - int(self.starts[part]), seed)


class WholeExamples:
    """A split's prompts and chats, each read when it is asked for. The corpora of a mix take turns."""

    def __init__(self, parts: dict[str, TextDataset]) -> None:
        whole: dict[str, TextDataset] = {name: part for name, part in parts.items() if isinstance(part, Examples)}
        self._all = Concatenation(whole) if whole else None
        places = [np.arange(len(part)) for part in whole.values()]
        self._order = np.concatenate(places).argsort(kind="stable") if whole else np.zeros(0, np.int64)

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> Example:
        place = int(self._order[index])
        assert self._all is not None
        return self._all.examples(place)[0]


# Mixes of corpora


class Mixture(BatchDataset):
    """A position alone decides the corpus and its example, so a resume on any number of processes is exact.

    The corpora take turns in a fixed, even pattern, and each goes through its own examples in one shuffled pass after
    another. An epoch has as many examples as all of them together.
    """

    def __init__(self, corpora: Concatenation, weights: Sequence[float], seed: int) -> None:
        self.corpora = corpora
        relative = np.array(weights) / max(weights)
        self._quotas = np.maximum(1, np.round(MIX_PERIOD * relative / relative.sum())).astype(np.int64)
        self._orders = [ExampleOrder(len(part), seed * MIX_PERIOD + index) for index, part in enumerate(corpora.parts)]

        # In a period, a corpus with the quota q has its k-th turn at the time (k + 1/2) / q.
        owners = np.repeat(np.arange(len(weights)), self._quotas)
        turns = np.concatenate([np.arange(quota) for quota in self._quotas])
        by_time = np.argsort((turns + 0.5) / self._quotas[owners], kind="stable")
        self._owners = owners[by_time]
        self._turns = turns[by_time]

    def __len__(self) -> int:
        return len(self.corpora)

    @property
    def shares(self) -> dict[str, float]:
        return dict(zip(self.corpora.names, (self._quotas / self._quotas.sum()).tolist(), strict=True))

    def passes(self, positions: int) -> dict[str, float]:
        """How often each corpus has been gone through after that many examples."""
        periods, rest = divmod(positions, len(self._owners))
        drawn = periods * self._quotas + np.bincount(self._owners[:rest], minlength=len(self._quotas))
        return dict(zip(self.corpora.names, (drawn / np.diff(self.corpora.starts)).tolist(), strict=True))

    def table(self, metrics: Mapping[str, float]) -> str:
        """A table of the corpora, with their scores in the `metrics` of a validation."""
        rows = []
        score = "reward" if "val/reward" in metrics else "loss"
        for (name, share), part in zip(self.shares.items(), self.corpora.parts, strict=True):
            scores = [metrics.get(f"val/{metric}/{name}") for metric in ("passes", score)]
            rows.append([name, f"{share:.1%}", f"{len(part):,}", *("-" if s is None else f"{s:.4g}" for s in scores)])
        return text_table(["corpus", "share", "examples", "passes", f"val/{score}"], rows)

    def batch(self, draw: Draw) -> TextBatch | PromptBatch:
        assert draw.positions is not None
        return self.corpora.batch(self.resolved(draw, draw.positions))

    def resolved(self, draw: Draw, positions: NDArray[np.int64]) -> Draw:
        """The draw with indices in `corpora`, and with each example's pass through its own corpus for an epoch."""
        periods, slots = np.divmod(positions, len(self._owners))
        owners = self._owners[slots]
        turns = periods * self._quotas[owners] + self._turns[slots]
        own_indices = [
            self._orders[owner].indices(turn, turn + 1)[0] for owner, turn in zip(owners, turns, strict=True)
        ]
        sizes = np.diff(self.corpora.starts)
        return replace(draw, indices=self.corpora.starts[owners] + own_indices, epochs=turns // sizes[owners])


class ByCorpus(BatchDataset):
    """A split to be scored, whose batch is one for each corpus that has examples in it."""

    def __init__(self, corpora: Concatenation) -> None:
        self.corpora = corpora

    def __len__(self) -> int:
        return len(self.corpora)

    def batch(self, draw: Draw) -> dict[str, TextBatch | PromptBatch]:
        owners = self.corpora.parts_of(draw.indices)
        batches = {}
        for owner in np.unique(owners):
            own = owners == owner
            own_draw = replace(draw, indices=draw.indices[own], epochs=draw.epochs[own], seeds=draw.seeds[own])
            batches[self.corpora.names[owner]] = self.corpora.batch(own_draw)
        return batches


class ByCorpusEvaluator(Evaluator):
    """The metrics of all examples together, and for each corpus its `loss/NAME` or `reward/NAME`, and `passes/NAME`."""

    def __init__(self, new: Callable[[], Evaluator], names: Sequence[str], passes: Mapping[str, float]) -> None:
        self.evaluators = {name: new() for name in names}
        self.passes = passes
        self._scored: set[str] = set()  # --eval.max-examples may miss a small corpus.

    def update(self, model: nn.Module, batch: dict[str, TextBatch]) -> None:
        for name, own in batch.items():
            self.evaluators[name].update(model, own)
            self._scored.add(name)

    def state(self) -> dict[str, Any]:
        return {name: evaluator.state() for name, evaluator in self.evaluators.items() if name in self._scored}

    def compute(self, states: Sequence[dict[str, Any]]) -> dict[str, float]:
        any_evaluator = next(iter(self.evaluators.values()))
        metrics = any_evaluator.compute([own for state in states for own in state.values()])
        score = "loss" if "loss" in metrics else "reward"
        for name, evaluator in self.evaluators.items():
            if own_states := [state[name] for state in states if name in state]:
                metrics[f"{score}/{name}"] = evaluator.compute(own_states)[score]
        return metrics | {f"passes/{name}": passes for name, passes in self.passes.items()}
