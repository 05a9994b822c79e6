"""What can be done with a stored run: evaluate, predict, export and verify."""

import json
import logging
from pathlib import Path
from typing import Any

from torch import nn

from accel_trainer.checkpoint.storage.folder import MANIFEST, DamagedError, current, verify
from accel_trainer.checkpoint.storage.run_folder import Store
from accel_trainer.checkpoint.storage.shards import stored_as
from accel_trainer.checkpoint.weights import StoredWeights
from accel_trainer.data.loader import get_dataset
from accel_trainer.errors import RunError, UsageError
from accel_trainer.io.files import finite, read_json, writing
from accel_trainer.loop.evaluation import Evaluation, inference
from accel_trainer.reporting.console import start_logging
from accel_trainer.runtime import launcher
from accel_trainer.runtime.failures import FailureWatch
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.task import Progress, Split, Task

log = logging.getLogger(__name__)


def evaluate(task: Task[Any], weights: StoredWeights, other_data: str | None) -> None:
    """Print, as JSON, the metrics on the validation and test splits, or on all of `other_data`."""
    runtime = _start(task)
    with FailureWatch(runtime):
        task.load_assets(weights.folder, training=False)
        if other_data is not None:
            task.score_on(other_data)
        model = _load_model(task, weights, runtime)
        config, step = task.config, weights.record["step"]
        asked = config.micro_batch_size
        trained_at = read_json(weights.folder / "config.json")["resolved"]["micro_batch_size"]
        batch_size = config.eval.batch_size or task.eval_batch_size(asked if isinstance(asked, int) else trained_at)
        evaluation = Evaluation(task, model, runtime, batch_size)
        splits: list[Split] = ["val", "test"]
        metrics: dict[str, float] = {}
        for split in splits:
            if (dataset := get_dataset(task, split)) is not None:
                scores = evaluation.score(split, dataset, Progress(step, 0, step), config.eval.max_examples)
                metrics |= scores.metrics if scores else {}
        if not metrics:
            raise UsageError("This run has no validation or test data. Name some with --data.path.")
        if runtime.is_main:
            print(json.dumps(finite(metrics), indent=2))
        runtime.wait_for_all()


def predict(task: Task[Any], weights: StoredWeights, argv: list[str]) -> None:
    runtime = _start(task)
    task.load_assets(weights.folder, training=False)
    model = _load_model(task, weights, runtime)
    with inference(model):
        task.predict(model, argv)


def export(task: Task[Any], weights: StoredWeights, folder: Path, argv: list[str]) -> None:
    if folder.is_file() or any((folder / name).exists() for name in (MANIFEST, "checkpoints")):
        raise UsageError(f"--to {folder} is a file, or holds a run's own files. Name another folder.")
    task.config.device, task.config.precision = "cpu", "fp32"
    runtime = _start(task)
    task.load_assets(weights.folder, training=False)
    model = _load_model(task, weights, runtime)
    with inference(model), writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        task.export(model, folder, argv)


def _start(task: Task[Any]) -> Runtime:
    start_logging(is_main=launcher.rank() == 0).to_stderr = True
    task.config.compile, task.config.parallel = "off", "ddp"
    return Runtime(task.config)


def _load_model(task: Task[Any], weights: StoredWeights, runtime: Runtime) -> nn.Module:
    model = task.build_model()
    task.load_weights(model, weights.tensors())
    runtime.prepare(model)
    log.info("Using the weights of update %d, from %s.", weights.record["step"], weights.folder)
    if weights.record.get("chosen_on") == "test":
        log.warning("These weights were chosen on test data, so their test scores are not a fair result.")
    return model


def verify_run(run: Path) -> None:
    """Check every checkpoint, best/ and last/ against their checksums, changing nothing."""
    store = Store(run)
    named = [folder for name in ("best", "best_test", "last") if (folder := current(run / name)).exists()]
    folders = [*map(store.folder, store.steps()), *named] or [run] * bool(stored_as(run / "model.safetensors"))
    if not folders:
        raise UsageError(f"{run} holds no checkpoints or weights. Give a run folder.")
    damaged = 0
    for folder in folders:
        try:
            verify(folder)
        except DamagedError as problem:
            if folder.exists():  # A live run may have just removed it.
                damaged += 1
                print(f"DAMAGED  {folder}: {problem}")
        else:
            print(f"ok       {folder}")
    if damaged:
        raise RunError(f"{damaged} of {len(folders)} folders are damaged.")
