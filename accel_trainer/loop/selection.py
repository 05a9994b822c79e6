"""Which weights are the best so far, and whether patience has run out."""

from dataclasses import dataclass
from typing import Any

from accel_trainer.checkpoint.train_state import TrainState
from accel_trainer.data.loader import get_dataset
from accel_trainer.errors import UsageError
from accel_trainer.loop.evaluation import Evaluation, Scores
from accel_trainer.plan import Plan
from accel_trainer.reporting.reporter import Reporter
from accel_trainer.task import Dataset, Task

#: The prefix of test metrics taken during training, which keeps them from passing for the result.
TRACKED = "tracked_test"


@dataclass
class HeldOut:
    val: Dataset | None
    test: Dataset | None

    @classmethod
    def of(cls, task: Task[Any]) -> "HeldOut":
        data, settings = cls(get_dataset(task, "val"), get_dataset(task, "test")), task.config.eval
        if data.val is None and settings.patience:
            raise UsageError("--eval.patience needs validation data, and there is none.")
        if settings.track_test and (data.val is None or data.test is None):
            raise UsageError("--eval.track-test needs both validation and test data.")
        return data


class Selection:
    def __init__(
        self, data: HeldOut, evaluation: Evaluation, state: TrainState, plan: Plan, reporter: Reporter
    ) -> None:
        self.data, self.evaluation, self.state, self.plan, self.reporter = data, evaluation, state, plan, reporter
        self.config = state.task.config.eval

    def out_of_patience(self) -> bool:
        return self.config.patience is not None and self.state.counters.best.stale >= self.config.patience

    def due(self) -> bool:
        step = self.state.counters.step
        wanted = self.plan.evaluation.due(step) or step >= self.plan.total_steps
        return wanted and self.data.val is not None and self.state.counters.evaluated_step != step

    def validate(self) -> tuple[dict[str, float], list[str]]:
        """The metrics, and the folders whose weights are beaten. Both are empty if a stop interrupts the scoring."""
        counters, progress = self.state.counters, self.plan.progress(self.state.counters.step)
        assert self.data.val is not None
        with self.state.ema.applied():
            val = test = self.evaluation.score("val", self.data.val, progress, self.config.max_examples)
            if val is not None and self.config.track_test and self.data.test is not None:
                test = self.evaluation.score("test", self.data.test, progress, self.config.max_examples)
            if test is not None:
                self.reporter.exhibit(self.state.model, "evaluation", counters.step)
        if val is None or test is None:
            return {}, []

        counters.evaluated_step = counters.step
        beaten = ["best"] if counters.best.consider(counters.step, self._value(val, "val"), self.config.mode) else []
        self.reporter.scores(counters.step, val.metrics, val.batches, val.seconds, best=bool(beaten))
        if test is val:
            return val.metrics, beaten
        tracked = {TRACKED + name.removeprefix("test"): value for name, value in test.metrics.items()}
        self.reporter.scores(counters.step, tracked, test.batches, test.seconds)
        if counters.best_on_test.consider(counters.step, self._value(test, "test"), self.config.mode):
            beaten.append("best_test")
        return val.metrics | tracked, beaten

    def _value(self, scores: Scores, split: str) -> float:
        value = scores.metrics.get(f"{split}/{self.config.metric.removeprefix('val/')}")
        if value is None:
            raise UsageError(
                f"--eval.metric {self.config.metric} is not one of the task's: {', '.join(scores.metrics)}."
            )
        return value
