"""What can be done with a stored run: evaluate, predict, export and verify."""

import json
import logging
from pathlib import Path
from typing import Any

from torch import nn

from accel_trainer.checkpoint.storage.folder import MANIFEST, current, damage_in
from accel_trainer.checkpoint.storage.run_folder import RunFolder
from accel_trainer.checkpoint.storage.shards import stored_as
from accel_trainer.checkpoint.weights import StoredWeights
from accel_trainer.errors import RunError, UsageError
from accel_trainer.io.files import finite, read_json, writing
from accel_trainer.loop.evaluation import Evaluation, parts_of
from accel_trainer.loop.starting_pass import PassRunner, pending_pass, weights_digest
from accel_trainer.reporting.console import start_logging
from accel_trainer.runtime import launcher
from accel_trainer.runtime.failures import FailureWatch
from accel_trainer.runtime.fsdp import inference
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.runtime.seeding import derive_seed, seed_globals
from accel_trainer.task import Progress, StartingPass, Task, change_mode

log = logging.getLogger(__name__)


def evaluate(task: Task[Any], weights: StoredWeights | None, other_data: str | None) -> None:
    """Print, as JSON, the metrics on the validation and test splits, or on all of `other_data`.

    Without `weights`, here and in `predict`, the model is a pretrained one that the task's settings name.
    """
    runtime = _start(task)
    with FailureWatch(runtime):
        evaluation = _prepare_evaluation(task, weights, runtime, other_data)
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
        if runtime.is_main:
            print(json.dumps(finite(metrics), indent=2))
        runtime.wait_for_all()


def _prepare_evaluation(
    task: Task[Any], weights: StoredWeights | None, runtime: Runtime, other_data: str | None
) -> Evaluation:
    _settle_mode(task, weights, other_data)
    _note_another_precision(weights, runtime)
    batch_size = _eval_batch_size(task, weights)
    starting_pass = pending_pass(task)
    if starting_pass is None:
        return Evaluation(task, _load_model(task, weights, runtime), runtime, batch_size)

    # The one model has the starting weights for the pass, and the run's own after it.
    model = _starting_model(task, starting_pass)
    digest = weights_digest(model, runtime)
    runtime.prepare(model)
    evaluation = Evaluation(task, model, runtime, batch_size)
    PassRunner(starting_pass, evaluation, digest).run(interrupted=lambda: False)
    if weights is not None:
        _load_weights(task, model, weights)
    return evaluation


def _note_another_precision(weights: StoredWeights | None, runtime: Runtime) -> None:
    trained_in = None if weights is None else read_json(weights.folder / "config.json")["resolved"]["precision"]
    if trained_in not in (None, runtime.precision):
        log.info(
            "Scoring in %s. The run's own scores are in %s, which --precision gives.", runtime.precision, trained_in
        )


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
    model = task.build_model()
    starting_pass.restore_weights(model, None if earlier_stage is None else earlier_stage.tensors())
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


def predict(task: Task[Any], weights: StoredWeights | None, argv: list[str]) -> None:
    runtime = _start(task)
    _settle_mode(task, weights)
    model = _load_model(task, weights, runtime)
    with inference(model):
        task.predict(model, argv)


def export(task: Task[Any], weights: StoredWeights, folder: Path, argv: list[str]) -> None:
    if folder.is_file() or (folder / MANIFEST).exists() or RunFolder(folder).checkpoints.exists():
        raise UsageError(f"--to {folder} is a file, or holds a run's own files. Name another folder.")
    runtime = _start(task)
    _settle_mode(task, weights)
    model = _load_model(task, weights, runtime)
    with inference(model), writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        task.export(model, folder, argv)


def _start(task: Task[Any]) -> Runtime:
    start_logging(is_main=launcher.rank() == 0, to_stderr=True)  # Standard output is for the result.
    return Runtime(task.config)


def _settle_mode(task: Task[Any], weights: StoredWeights | None, other_data: str | None = None) -> None:
    """Before the task is asked for anything."""
    if weights is None:
        change_mode(task, training=False)
    else:
        task.load_assets(weights.folder, training=False)
    if other_data is not None:
        task.score_on(other_data)


def _load_model(task: Task[Any], weights: StoredWeights | None, runtime: Runtime) -> nn.Module:
    model = task.build_model()
    if weights is not None:
        _load_weights(task, model, weights)
    runtime.prepare(model)
    return model


def _load_weights(task: Task[Any], model: nn.Module, weights: StoredWeights) -> None:
    task.load_weights(model, weights.tensors())
    log.info("Using the weights of update %d, from %s.", weights.record["step"], weights.folder)
    if weights.record.get("chosen_on") == "test":
        log.warning("These weights were chosen on test data, so their test scores are not a fair result.")


def verify_run(run: Path) -> None:
    """Check every checkpoint, best/ and last/ against their checksums, changing nothing."""
    folders = _stored_folders(run)
    damaged = 0
    for folder in folders:
        damage = damage_in(folder)
        if damage is None:
            print(f"ok       {folder}")
        elif folder.exists():  # A live run may have just removed it.
            damaged += 1
            print(f"DAMAGED  {folder}: {damage}")
    if damaged:
        raise RunError(f"{damaged} of {len(folders)} folders are damaged.")


def _stored_folders(path: Path) -> list[Path]:
    """Those of a run, or `path` itself if it is one of them."""
    run = RunFolder(path)
    checkpoints = [run.checkpoint(step) for step in run.steps()]
    weights = [current(folder) for folder in (run.best, run.best_test, run.last)]
    folders = checkpoints + [folder for folder in weights if folder.exists()]
    if folders:
        return folders
    if stored_as(path / "model.safetensors"):
        return [path]
    raise UsageError(f"{path} holds no checkpoints or weights. Give a run folder.")
