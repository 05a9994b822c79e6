"""Scoring stored weights, outside any run."""

import gc
import logging
from typing import Any

from torch import nn

from accel_trainer.checkpoint.weights import StoredWeights
from accel_trainer.config.validation import given_secrets
from accel_trainer.errors import UsageError
from accel_trainer.io.files import read_json
from accel_trainer.io.hub import without_hub_layers
from accel_trainer.loop.evaluation import Evaluation, parts_of
from accel_trainer.loop.starting_pass import PassRunner, pending_pass, weights_digest
from accel_trainer.runtime.failures import FailureWatch
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.runtime.seeding import derive_seed, seed_globals
from accel_trainer.task import Progress, StartingPass, Task

log = logging.getLogger(__name__)


def score_splits(task: Task[Any], weights: StoredWeights | None, runtime: Runtime) -> dict[str, float]:
    """Those for validation and testing. Without `weights`, the model is used as the task builds it."""
    given_secrets(task.config)  # The data may need one that the run did not store.
    with FailureWatch(runtime):
        evaluation = _prepare_evaluation(task, weights, runtime)
        step = 0 if weights is None else weights.record["step"]
        progress = Progress(step, epoch=0, total_steps=step)
        metrics: dict[str, float] = {}
        for split in ("val", "test"):
            if parts := parts_of(task, split):
                scores = evaluation.score(split, parts, progress, task.config.eval.max_examples)
                assert scores is not None  # Nothing interrupts it.
                metrics |= scores.metrics
        if not metrics:
            raise UsageError("There is no validation or test data. Name some with --data.path.")
        runtime.wait_for_all()
    return metrics


def load_weights(task: Task[Any], model: nn.Module, weights: StoredWeights | None) -> None:
    if weights is None:
        return
    task.load_weights(model, weights.tensors_for(model))
    log.info("Using the weights of update %d, from %s.", weights.record["step"], weights.folder)
    if weights.record.get("chosen_on") == "test":
        log.warning("These weights were chosen on test data, so their test scores are not a fair result.")


def _prepare_evaluation(task: Task[Any], weights: StoredWeights | None, runtime: Runtime) -> Evaluation:
    _note_another_precision(weights, runtime)
    batch_size = _eval_batch_size(task, weights)
    starting_pass = pending_pass(task)
    if starting_pass is not None:
        _run_starting_pass(task, starting_pass, runtime, batch_size)
        gc.collect()  # Its model is held by cycles, and two may not fit.
    model = without_hub_layers(task.build_model(), task.config.trust_code)
    load_weights(task, model, weights)
    runtime.prepare(model)
    return Evaluation(task, model, runtime, batch_size)


def _run_starting_pass(task: Task[Any], starting_pass: StartingPass, runtime: Runtime, batch_size: int) -> None:
    model = _starting_model(task, starting_pass)
    digest = weights_digest(model, runtime)
    runtime.prepare(model)
    evaluation = Evaluation(task, model, runtime, batch_size)
    PassRunner(starting_pass, evaluation, digest).run(interrupted=lambda: False)


def _note_another_precision(weights: StoredWeights | None, runtime: Runtime) -> None:
    before = None if weights is None else read_json(weights.folder / "config.json")["resolved"]["precision"]
    if before not in (None, runtime.precision):
        log.info("Scoring in %s. The run's own scores are in %s, which --precision gives.", runtime.precision, before)


def _starting_model(task: Task[Any], starting_pass: StartingPass) -> nn.Module:
    earlier_stage = None
    if path := starting_pass.earlier_stage():
        try:
            earlier_stage = StoredWeights.open(path)
        except UsageError as error:
            raise UsageError(
                f"This data needs {starting_pass.title} from the weights that the run began with, but {error} "
                "Name it with --init-from."
            ) from None
    seed_globals(derive_seed(task.config.seed, "model"))  # As in training, for any weights that were drawn.
    model = without_hub_layers(task.build_model(), task.config.trust_code)
    starting_pass.restore_weights(model, None if earlier_stage is None else earlier_stage.tensors_for(model))
    return model


def _eval_batch_size(task: Task[Any], weights: StoredWeights | None) -> int:
    config = task.config
    if isinstance(config.micro_batch_size, int):
        micro_batch_size = config.micro_batch_size
    elif weights is None:
        micro_batch_size = config.batch_size
    else:
        micro_batch_size = read_json(weights.folder / "config.json")["resolved"]["micro_batch_size"]
    return config.eval.batch_size or task.eval_batch_size(micro_batch_size)
