"""A stored run, opened for use. The commands evaluate, predict, generate and export go through this too."""

import copy
import gc
import inspect
import logging
import sys
import typing
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from accel_trainer.api.adapters import sampled_digest
from accel_trainer.api.generate import write_answers
from accel_trainer.api.own_model.model_call import ModelCall
from accel_trainer.api.own_model.model_task import ModelTask, Parts
from accel_trainer.api.recipes import RECIPES, load_recipe
from accel_trainer.checkpoint.storage.folder import MANIFEST
from accel_trainer.checkpoint.weights import StoredWeights, is_from_a_run
from accel_trainer.config.flags import parse
from accel_trainer.config.schema import Config
from accel_trainer.config.validation import given_secrets
from accel_trainer.errors import UsageError
from accel_trainer.io.files import read_json, user_path, writing
from accel_trainer.io.ownership import is_a_run
from accel_trainer.io.statuses import CONCLUDED
from accel_trainer.io.text import printable
from accel_trainer.loop.evaluation import Evaluation, parts_of
from accel_trainer.loop.setup import new_model
from accel_trainer.loop.starting_pass import PassRunner, pending_pass, weights_digest
from accel_trainer.machine import Machine
from accel_trainer.runtime.failures import FailureWatch
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.runtime.seeding import derive_seed, seed_globals
from accel_trainer.runtime.sharding.fsdp import inference
from accel_trainer.task import Progress, StartingPass, Task, change_mode

log = logging.getLogger(__name__)


# Scoring stored weights, outside any run.


def score_splits(task: Task[Any], weights: StoredWeights | None, runtime: Runtime) -> dict[str, float]:
    """The metrics for validation and testing. Without `weights`, the model is used as the task builds it."""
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
        with inference(evaluation.model):
            runtime.on_main(lambda: task.show_scores(evaluation.model, metrics))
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
    model = new_model(task)
    load_weights(task, model, weights)
    runtime.prepare(model, frozen=task.frozen_models())
    return Evaluation(task, model, runtime, batch_size)


def _run_starting_pass(task: Task[Any], starting_pass: StartingPass, runtime: Runtime, batch_size: int) -> None:
    model = _starting_model(task, starting_pass)
    digest = weights_digest(model, runtime)
    runtime.prepare(model)
    evaluation = Evaluation(task, model, runtime, batch_size)
    PassRunner(starting_pass, evaluation, digest).run(interrupted=lambda: False)


def _note_another_precision(weights: StoredWeights | None, runtime: Runtime) -> None:
    resolved = {} if weights is None else read_json(weights.folder / "config.json")["resolved"]
    before = resolved.get("scoring_precision", resolved.get("precision"))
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
    model = new_model(task)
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


# Opening a run

# How the run was trained says nothing about this machine, or about how much of a split to score.
NOT_FROM_THE_RUN = ("--device=auto", "--precision=auto", "--threads=None", "--workers=0", "--eval.max-examples=None")
PROG = "accel-trainer COMMAND RUN"

OwnTask = type[Task[Any]] | Task[Any] | nn.Module


class LoadedRun:
    """`config` is the run's settings, and `metrics` the validation scores of these weights."""

    def __init__(self, task: Task[Any], weights: StoredWeights | None) -> None:
        """Without `weights`, the model is a pretrained one that the task's settings name."""
        self.config = task.config
        self.weights = weights
        self.metrics: dict[str, float] = {} if weights is None else weights.metrics()
        self._unused_task = task
        self._step = None if weights is None else weights.record["step"]

    @cached_property
    def task(self) -> Task[Any]:
        return self._task_for(self.runtime.machine())

    @cached_property
    def model(self) -> nn.Module:
        """The model, in evaluation mode, on the device. It is built when it is first asked for."""
        runtime = self.runtime
        model = new_model(self.task)
        load_weights(self.task, model, self.weights)
        runtime.prepare(model)
        return model.eval()

    @cached_property
    def runtime(self) -> Runtime:
        return Runtime(replace(self._for_inference, parallel="ddp", cpu_offload=False))

    @property
    def _for_inference(self) -> Config:
        return replace(self.config, compile="off", activation_checkpointing=False)

    def predict(self, input: Any, **options: Any) -> Any:
        """Text or messages to text, an image to boxes, a DataFrame to a DataFrame; or as the task's `infer` says."""
        with inference(self.model):
            return self.task.infer(self.model, input, **options)

    def run_predict_command(self, argv: list[str]) -> None:
        with inference(self.model):
            result = self.task.predict(self.model, argv)
        if result is not None:
            print(printable(str(result)))

    def evaluate(self, data: str | Path | None = None) -> dict[str, float]:
        """The metrics on the validation and test splits, or on all of `data`. All processes call this together."""
        is_the_users_module = isinstance(self._unused_task, ModelTask)  # Which must not be left sharded.
        runtime = self.runtime if is_the_users_module else Runtime(self._for_inference)
        task = self._task_for(runtime.machine(), None if data is None else str(data))
        return score_splits(task, self.weights, runtime)

    def generate(self, data: str | Path, to: str | Path, flags: Sequence[str] = ()) -> None:
        """Write a language model's replies to each row of `data`. All processes call this together.

        `flags` are those of the command.
        """
        to = user_path(to)
        source, output = user_path(data).resolve(), to.resolve()
        if to.suffix.lower() not in ("", ".jsonl", ".ndjson"):
            raise UsageError(f"--to {to}: the output is JSON Lines. Give it a name that ends in .jsonl.")
        if source in output.parents or (source != output and output.match(str(source))):
            raise UsageError(f"--to {to} would be read as a part of --data.path {data}. Put it elsewhere.")
        runtime = Runtime(self._for_inference)
        task = self._task_for(runtime.machine())
        with FailureWatch(runtime):
            generation = task.generation(str(data), list(flags))
            model = new_model(task)
            load_weights(task, model, self.weights)
            digest = runtime.on_main(lambda: sampled_digest(model.parameters()))
            runtime.prepare(model)
            write_answers(generation, model, digest, to, runtime)

    def export(self, folder: str | Path, flags: Sequence[str] = ()) -> None:
        """`flags` are those of the command. A model of its own is built, since exporting may use it up."""
        folder = user_path(folder)
        if self.weights is None:
            raise UsageError("That is no run folder, and a pretrained model needs no export. Give a run folder.")
        if self.weights.run_status == "diverged":
            raise UsageError(f"This run diverged. To export its weights all the same, name {self.weights.folder}.")
        if self.weights.run_status not in (None, *CONCLUDED):
            log.warning(
                "This run has not finished (it is %s), so these are not its final weights.", self.weights.run_status
            )
        is_a_file = folder.suffix.lower() == ".gguf"
        if is_a_file and self._unused_task.name != "lm":
            raise UsageError(f"--to {folder}: only a language model has a GGUF file. Name a folder.")
        if (folder.is_file() and not is_a_file) or (folder / MANIFEST).exists() or is_a_run(folder):
            raise UsageError(f"--to {folder} is a file, or holds a run's own files. Name another folder.")
        task = self._task_for(Machine())
        model = task.build_model()  # It stays on the CPU, and deferred if it is: an export goes a weight at a time.
        load_weights(task, model, self.weights)

        place = folder.parent if is_a_file else folder
        created = [each for each in (place, *place.parents) if not each.exists()]
        try:
            with inference(model), writing(folder):
                place.mkdir(parents=True, exist_ok=True)
                task.export(model, folder, list(flags))
        finally:
            with suppress(OSError):  # They are empty only if nothing was exported.
                for each in created:
                    each.rmdir()

    def _task_for(self, machine: Machine, other_data: str | None = None) -> Task[Any]:
        """A task's mode is settled before it is asked for anything, so each use gets a task of its own."""
        if self.weights is not None and self.weights.record["step"] != self._step:
            raise UsageError(f"{self.weights.folder} has changed since it was loaded. Load it again.")
        task = _as_if_unused(self._unused_task)
        change_mode(task, machine=machine)
        if self.weights is None:
            change_mode(task, training=False)
        else:
            change_mode(task, validation=self.weights.record["metrics"])
            task.load_assets(self.weights.folder, training=False)
        if other_data is not None:
            task.score_on(other_data)
        return task


def _as_if_unused(task: Task[Any]) -> Task[Any]:
    """A copy without what it has worked out, since the user may have trained with it."""
    fresh = copy.copy(task)
    for name in list(vars(fresh)):
        if name == "run_mode" or isinstance(getattr(type(fresh), name, None), cached_property):
            delattr(fresh, name)
    return fresh


def load(
    run: str | Path, task: OwnTask | None = None, *, config: type[Config] | None = None, flags: Sequence[str] = ()
) -> LoadedRun:
    """Open a run's best weights. `run` may also be its best/, last/ or a checkpoint, or name a pretrained model.

    For a run of your own task, `task` is its class or an instance, and `config` the class of its settings if that
    cannot be told. For a run of `fit`, it is a model to take the weights. `flags` override the stored settings, as in
    ["--device", "cpu"].
    """
    if "://" in str(run):
        raise UsageError(f"{run} is not a local folder. Copy the run here, or fetch it by its own training command.")
    path = user_path(run)
    if task is None and not is_from_a_run(path) and (pretrained := _pretrained(str(run), flags)):
        return LoadedRun(pretrained, weights=None)

    weights = StoredWeights.open(path)
    if isinstance(task, Task):
        if flags:
            raise UsageError("A task's instance keeps its own settings. To use `flags`, give `load` its class.")
        _require_trained_by(task.name, weights)
        return LoadedRun(task, weights)
    if isinstance(task, nn.Module):
        settings = _stored_settings(config or Config, weights, flags)
        return LoadedRun(ModelTask(settings, Parts(task, ModelCall(task), {})), weights)
    if task is not None:
        _require_trained_by(task.name, weights)
        return LoadedRun(task(_stored_settings(config or config_class_of(task), weights, flags)), weights)

    recipe = weights.task_name
    if recipe not in RECIPES:
        raise UsageError(
            f"{run} was trained by the task '{recipe}', which is not built in. Give this command to your own script, "
            "as in `python my_task.py evaluate RUN`, or your task or model to `load`."
        )
    settings = _stored_settings(load_recipe(recipe, "config"), weights, flags)
    return LoadedRun(load_recipe(recipe, "task")(settings), weights)


def _pretrained(name: str, flags: Sequence[str]) -> Task[Any] | None:
    for recipe in reversed(RECIPES):  # The first, the language model, takes any name.
        kind = load_recipe(recipe, "config")
        if naming_flags := kind.for_pretrained(name):
            settings = parse(kind, [*naming_flags, *flags], PROG)
            return load_recipe(recipe, "task")(settings)
    return None


def _stored_settings(kind: type[Config], weights: StoredWeights, flags: Sequence[str]) -> Any:
    return parse(kind, [*NOT_FROM_THE_RUN, *flags], PROG, weights.folder / "config.json")


def _require_trained_by(name: str, weights: StoredWeights) -> None:
    if weights.task_name != name:
        raise UsageError(f"{weights.folder} was trained by the task '{weights.task_name}', and this one is '{name}'.")


def config_class_of(task: type[Task[Any]]) -> type[Config]:
    """The one in `class MyTask(Task[MyConfig])`, or else the only one that the task's module defines."""
    for ancestor in task.__mro__:
        for base in vars(ancestor).get("__orig_bases__", ()):
            if named := [kind for kind in typing.get_args(base) if _is_a_config(kind)]:
                return named[0]
    members = vars(sys.modules[task.__module__]).values()
    defined = {kind for kind in members if _is_a_config(kind) and kind.__module__ == task.__module__}
    if len(defined) > 1:
        raise UsageError(f"Which settings {task.__name__} has cannot be told. Give their class to `load` as `config`.")
    return defined.pop() if defined else Config


def _is_a_config(kind: object) -> bool:
    return inspect.isclass(kind) and issubclass(kind, Config)
