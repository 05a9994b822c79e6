"""Validation: when it is due, which weights are the best so far, and whether patience has run out."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

from accel_trainer.checkpoint.train_state import TrainState
from accel_trainer.config.schema import EvalConfig
from accel_trainer.counters import Best, Scores
from accel_trainer.data.loader import get_dataset
from accel_trainer.errors import UsageError
from accel_trainer.io.splits import Split
from accel_trainer.loop.evaluation import Evaluation
from accel_trainer.plan import Plan
from accel_trainer.task import Dataset, Task

#: The prefix of test metrics taken during training, which keeps them from passing for the result.
TRACKED = "tracked_test"


@dataclass
class HeldOut:
    val: Dataset | None
    test: Dataset | None

    @classmethod
    def of(cls, task: Task[Any]) -> Self:
        val = get_dataset(task, "val")
        test = get_dataset(task, "test")
        if task.config.eval.patience and val is None:
            raise UsageError("--eval.patience needs validation data, and there is none.")
        if task.config.eval.track_test and (val is None or test is None):
            raise UsageError("--eval.track-test needs both validation and test data.")
        return cls(val, test)


@dataclass
class Validation:
    """What one validation found. It is empty if none was due, or a stop interrupted it."""

    scores: dict[Split, Scores] = field(default_factory=dict)
    improved: list[Split] = field(default_factory=list)  # The splits on which these weights are the best so far.

    @property
    def metrics(self) -> dict[str, float]:
        return {name: value for scores in self.scores.values() for name, value in scores.metrics.items()}


@dataclass
class Selection:
    """It alone changes the counters `best`, `best_on_test` and `evaluated_step`."""

    config: EvalConfig
    data: HeldOut
    evaluation: Evaluation
    state: TrainState
    plan: Plan

    def out_of_patience(self) -> bool:
        return self.config.patience is not None and self.state.counters.best.stale >= self.config.patience

    def due(self) -> bool:
        step = self.state.counters.step
        wanted = self.plan.evaluation.due(step) or step >= self.plan.total_steps
        return wanted and self.data.val is not None and self.state.counters.evaluated_step != step

    def score(self) -> dict[Split, Scores] | None:
        """The model as it is, on the validation split and a tracked test split. None if a stop interrupts that."""
        datasets: dict[Split, Any] = {"val": self.data.val}
        if self.config.track_test:
            datasets["test"] = self.data.test
        progress = self.plan.progress(self.state.counters.step)
        found = {}
        for split, dataset in datasets.items():
            scores = self.evaluation.score(split, dataset, progress, self.config.max_examples)
            if scores is None:
                return None
            found[split] = scores
        return found

    def consider(self, found: dict[Split, Scores]) -> Validation:
        """Compare what `score` gave with the best so far."""
        counters = self.state.counters
        counters.evaluated_step = counters.step
        validation = Validation()
        for split, scores in found.items():
            best = counters.best if split == "val" else counters.best_on_test
            value = self._deciding_value(split, scores)
            if self._improves_on(best, value):
                best.step = counters.step
                best.value = value
                best.stale = 0
                validation.improved.append(split)
            else:
                best.stale += 1
            validation.scores[split] = scores if split == "val" else _as_tracked(scores)
        return validation

    def forget_best(self) -> None:
        """The best weights are lost, so the search begins again."""
        self.state.counters.best = Best()
        self.state.counters.evaluated_step = 0

    def _deciding_value(self, split: Split, scores: Scores) -> float:
        name = f"{split}/{self.config.metric.removeprefix('val/')}"
        if name not in scores.metrics:
            known = ", ".join(scores.metrics)
            raise UsageError(f"--eval.metric {self.config.metric} is not one of the task's: {known}.")
        return scores.metrics[name]

    def _improves_on(self, best: Best, value: float) -> bool:
        if not math.isfinite(value):
            return False
        if best.value is None:
            return True
        return value < best.value if self.config.mode == "min" else value > best.value


def _as_tracked(test: Scores) -> Scores:
    metrics = {TRACKED + name.removeprefix("test"): value for name, value in test.metrics.items()}
    return replace(test, metrics=metrics)
