"""Validation: when it is due, which weights are the best so far, and whether patience has run out."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from accel_trainer.checkpoint.checkpointer import Checkpointer
from accel_trainer.checkpoint.train_state import TrainState
from accel_trainer.checkpoint.weights import StoredWeights
from accel_trainer.config.schema import Config, EvalConfig
from accel_trainer.counters import Best, Scores
from accel_trainer.errors import UsageError
from accel_trainer.io.splits import Split
from accel_trainer.loop.evaluation import Evaluation, Part, parts_of
from accel_trainer.task import Dataset, Task
from accel_trainer.updates import Plan

log = logging.getLogger(__name__)

TRIED_EXAMPLES = 256
#: The prefix of test metrics taken during training, which keeps them from passing for the result.
TRACKED = "tracked_test"


@dataclass
class HeldOut:
    val: list[Part]
    test: list[Part]

    @classmethod
    def of(cls, task: Task[Any]) -> Self:
        val = parts_of(task, "val")
        test = parts_of(task, "test")
        if task.config.eval.patience and not val:
            raise UsageError("--eval.patience needs validation data, and there is none.")
        if task.config.eval.track_test and not (val and test):
            raise UsageError("--eval.track-test needs both validation and test data.")
        return cls(val, test)

    @property
    def datasets(self) -> dict[Split, Dataset]:
        """The data set of each split's first part."""
        splits: dict[Split, list[Part]] = {"val": self.val, "test": self.test}
        return {split: parts[0].dataset for split, parts in splits.items() if parts}


def require_known_metric(config: Config, evaluation: Evaluation, val: list[Part], plan: Plan) -> None:
    """Check --eval.metric. A few examples show most names, and only if they do not show this one are all scored."""
    name = f"val/{config.eval.metric.removeprefix('val/')}"
    if not val or config.eval.at_start or config.eval.metric == type(config)().eval.metric:
        return

    trial = replace(evaluation, interrupted=lambda: False)
    for examples in (TRIED_EXAMPLES, config.eval.max_examples):
        scores = trial.score("val", val, plan.progress(0), examples)
        if scores is None or name in scores.metrics:
            return
        known = ", ".join(scores.metrics)
    raise UsageError(f"--eval.metric {config.eval.metric} is not one of the task's: {known}.")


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
    """It alone changes the counters `best`, `best_on_test`, `evaluated_step` and `stopped_by_task`."""

    config: EvalConfig
    data: HeldOut
    evaluation: Evaluation
    state: TrainState
    plan: Plan
    #: The scores of best/ and best_test/. After a kill or a rollback they may be better than the counters know.
    _on_disk: dict[Split, float] = field(default_factory=dict)

    def early_stop_reason(self) -> str | None:
        counters = self.state.counters
        if counters.stopped_by_task:
            return "stopped on request after an evaluation"
        patience = self.config.patience
        if patience is not None and counters.best.stale >= patience:
            return f"no better {self.config.metric} in {patience} evaluation(s)"
        return None

    def ask_the_task(self, validation: Validation) -> None:
        """Whether to go on. It may also change the learning rates. All processes call this together."""
        progress = self.plan.progress(self.state.counters.step)
        ask = partial(self.evaluation.task.ends_run_early, progress, validation.metrics)
        optimizer = self.state.optimizer
        rates_before = optimizer.rates()
        stops, rates = self.evaluation.runtime.on_main(lambda: (bool(ask()), optimizer.rates()))
        self.state.counters.stopped_by_task = stops
        optimizer.keep_to(rates, rates_before)

    def due(self) -> bool:
        step = self.state.counters.step
        wanted = self.plan.evaluation.due(step) or step >= self.plan.total_steps
        is_done = self.state.counters.evaluated_step == step and (step > 0 or self.state.counters.best.step == 0)
        return wanted and bool(self.data.val) and not is_done

    def score(self) -> dict[Split, Scores] | None:
        """The model as it is, on the validation split and a tracked test split. None if a stop interrupts that."""
        splits: dict[Split, list[Part]] = {"val": self.data.val}
        if self.config.track_test:
            splits["test"] = self.data.test
        progress = self.plan.progress(self.state.counters.step)
        found = {}
        for split, parts in splits.items():
            scores = self.evaluation.score(split, parts, progress, self.config.max_examples)
            if scores is None:
                return None
            found[split] = scores
        return found

    def due_at_start(self) -> bool:
        at_start = self.state.counters.step == 0 and not self.state.initial_metrics
        return self.config.at_start and at_start and self.plan.total_steps > 0 and bool(self.data.val)

    def score_at_start(self, interrupted: Callable[[], bool]) -> Scores | None:
        """Validate for comparison alone: the weights that a run begins with are never its best."""
        evaluation = replace(self.evaluation, interrupted=interrupted)
        scores = evaluation.score("val", self.data.val, self.plan.progress(0), self.config.max_examples)
        if scores is not None:
            self._deciding_value("val", scores)  # So that a wrong name is refused before any training.
            self.state.initial_metrics = scores.metrics
        return scores

    def warn_of_a_doubtful_direction(self) -> None:
        if self.config.mode == "min" and self.config.metric_seems_a_score and self.data.val:
            log.warning(
                "The weights with the lowest %s will be kept as the best. If higher is better, give --eval.mode max.",
                self.config.metric,
            )

    def warn_if_worse_than_at_start(self, final: Mapping[str, float]) -> None:
        name = self._metric_name("val")
        before = self.state.initial_metrics.get(name)
        after = final.get(name)
        if before is not None and after is not None and self._improves_on(Best(value=after), before):
            log.warning("Training did not help: %s was %.4f at the start, and is at best %.4f.", name, before, after)

    def consider(self, found: dict[Split, Scores]) -> Validation:
        """Compare what `score` gave with the best so far."""
        counters = self.state.counters
        counters.evaluated_step = counters.step
        validation = Validation()
        for split, scores in found.items():
            best = counters.best if split == "val" else counters.best_on_test
            value = self._deciding_value(split, scores)
            loss = scores.metrics.get(f"{split}/loss", math.nan)
            wins_a_tie = value == best.value and best.loss is not None and loss < best.loss
            if self._improves_on(best, value) or wins_a_tie:
                best.step = counters.step
                best.value = value
                best.loss = loss if math.isfinite(loss) else None
                best.stale = 0
                if not self._is_worse_than_on_disk(split, value):
                    self._on_disk[split] = value
                    validation.improved.append(split)
            else:
                best.stale += 1
            validation.scores[split] = scores if split == "val" else _as_tracked(scores)
        return validation

    def _is_worse_than_on_disk(self, split: Split, value: float) -> bool:
        return split in self._on_disk and self._improves_on(Best(value=value), self._on_disk[split])

    def recover_best(self, checkpointer: Checkpointer) -> StoredWeights | None:
        """Check best/. If it is damaged or gone, the search for the best weights begins again."""
        if self.state.counters.best.step is None or self.evaluation.runtime.config.debug:
            return None
        checkpointer.set_aside_damaged_best()
        best = checkpointer.best()
        if best is None:
            log.warning("The best weights so far are lost; the best from here on will take their place.")
            self.forget_best()
        return best

    def note_best_on_disk(self, checkpointer: Checkpointer) -> None:
        """Note the stored best score, on a resume, after `recover_best`."""
        if self.state.counters.best.step is None:  # Otherwise it has just been checked.
            checkpointer.set_aside_damaged_best()
        if best := checkpointer.best():
            self._note_on_disk("val", best.record)
        if best := checkpointer.best_on_test():
            self._note_on_disk("test", best.record)

    def _note_on_disk(self, split: Split, record: Mapping[str, Any]) -> None:
        """`record` is that of the weights which an earlier start left as the split's best."""
        counters = self.state.counters
        was_forgotten = counters.best.step is None and record["step"] <= counters.step
        name = self._metric_name(TRACKED if split == "test" else split)
        value = record["metrics"].get(name)
        if value is not None and not was_forgotten:
            self._on_disk[split] = value

    def forget_best(self) -> None:
        """The best weights are lost, or their score no longer compares, so the search begins again."""
        self._on_disk.pop("val", None)
        self.state.counters.best = Best()
        self.state.counters.evaluated_step = 0

    def _metric_name(self, prefix: str) -> str:
        return f"{prefix}/{self.config.metric.removeprefix('val/')}"

    def _deciding_value(self, split: Split, scores: Scores) -> float:
        name = self._metric_name(split)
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
