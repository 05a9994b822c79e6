"""--data.mix: drawing from several corpora by weight, and scoring each by itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from accel_trainer import BatchDataset, Draw, Evaluator, ExampleOrder, text_table
from accel_trainer.tasks.lm.data.datasets import Concatenation
from accel_trainer.tasks.lm.data.packing import TextBatch

PERIOD = 100_000  # The pattern of corpora repeats after about so many positions. Stored runs depend on it.


class Mixture(BatchDataset):
    """A position alone decides the corpus and its example, so a resume on any number of processes is exact.

    The corpora take turns in a fixed, even pattern, and each goes through its own examples in one shuffled pass after
    another. An epoch has as many examples as all of them together.
    """

    def __init__(self, corpora: Concatenation, weights: Sequence[float], seed: int) -> None:
        self.corpora = corpora
        relative = np.array(weights) / max(weights)
        self._quotas = np.maximum(1, np.round(PERIOD * relative / relative.sum())).astype(np.int64)
        self._orders = [ExampleOrder(len(part), seed * PERIOD + index) for index, part in enumerate(corpora.parts)]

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
        """`metrics` are those of a validation."""
        rows = []
        for (name, share), part in zip(self.shares.items(), self.corpora.parts, strict=True):
            scores = [metrics.get(f"val/{metric}/{name}") for metric in ("passes", "loss")]
            rows.append([name, f"{share:.1%}", f"{len(part):,}", *("-" if s is None else f"{s:.4g}" for s in scores)])
        return text_table(["corpus", "share", "examples", "passes", "val/loss"], rows)

    def batch(self, draw: Draw) -> TextBatch:
        assert draw.positions is not None
        return self.corpora.batch(self.resolved(draw, draw.positions))

    def resolved(self, draw: Draw, positions: NDArray[np.int64]) -> Draw:
        """The same examples by their indices in `corpora`, each with the pass of its own corpus for an epoch."""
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

    def batch(self, draw: Draw) -> dict[str, TextBatch]:
        owners = self.corpora.parts_of(draw.indices)
        batches = {}
        for owner in np.unique(owners):
            own = owners == owner
            own_draw = replace(draw, indices=draw.indices[own], epochs=draw.epochs[own], seeds=draw.seeds[own])
            batches[self.corpora.names[owner]] = self.corpora.batch(own_draw)
        return batches


class ByCorpusEvaluator(Evaluator):
    """The metrics of all examples together, and for each corpus its `loss/NAME` and `passes/NAME`."""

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
        for name, evaluator in self.evaluators.items():
            if own_states := [state[name] for state in states if name in state]:
                metrics[f"loss/{name}"] = evaluator.compute(own_states)["loss"]
        return metrics | {f"passes/{name}": passes for name, passes in self.passes.items()}
