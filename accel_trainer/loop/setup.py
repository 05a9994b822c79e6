"""Building a run's parts, and making every check, before anything is written."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from accel_trainer.checkpoint import resume
from accel_trainer.checkpoint.mirror import Mirror
from accel_trainer.checkpoint.restore import Restorer, marker_of
from accel_trainer.checkpoint.storage.run_folder import RunFolder
from accel_trainer.checkpoint.train_state import TrainState
from accel_trainer.checkpoint.weights import StoredWeights
from accel_trainer.data.loader import get_dataset
from accel_trainer.errors import UsageError
from accel_trainer.hf.loading import without_hub_layers
from accel_trainer.io.files import read_json
from accel_trainer.loop import cuda_graphs
from accel_trainer.loop.auto_batch import fitting_micro_batch
from accel_trainer.loop.evaluation import Evaluation
from accel_trainer.loop.same_run import Probe, take_up
from accel_trainer.loop.selection import HeldOut, require_known_metric
from accel_trainer.loop.starting_pass import PassRunner, pending_pass, weights_digest
from accel_trainer.loop.step import Step
from accel_trainer.optim.optimizer import Optimizer
from accel_trainer.optim.schedule import Schedule
from accel_trainer.runtime.modes import training_mode
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.runtime.seeding import derive_seed, seed_globals
from accel_trainer.runtime.stopping import StopRequests
from accel_trainer.task import Dataset, Task, change_mode
from accel_trainer.updates import Plan

log = logging.getLogger(__name__)


@dataclass
class Setup:
    checkpoint: Path | None  # That `state` was loaded from.
    accepted_changes: list[str]  # How this command differs from the checkpoint's.
    train_data: Dataset
    held_out: HeldOut
    plan: Plan
    schedule: Callable[[int], float]
    step: Step
    state: TrainState
    evaluation: Evaluation
    probe: Probe
    starting_pass: PassRunner | None  # If the task has one that is still to be run.
    mirror: Mirror | None = None  # On process 0.


def new_model(task: Task[Any]) -> nn.Module:
    return without_hub_layers(task.build_model(), task.config.trust_code)


def training_data(task: Task[Any]) -> Dataset:
    dataset = get_dataset(task, "train")
    if dataset is None:
        raise UsageError("The training data set is empty.")
    return dataset


def set_up(task: Task[Any], runtime: Runtime, run_folder: RunFolder, stop: StopRequests) -> Setup:
    config = runtime.config
    if config.debug:
        return _set_up(task, runtime, run_folder, stop)
    resume.require_shared(run_folder.path, runtime)
    restorer = Restorer(config, run_folder) if config.checkpoint.mirror and runtime.is_main else None
    if restorer is not None:
        restorer.restore()
    try:
        setup = _set_up(task, runtime, run_folder, stop)
        if config.checkpoint.mirror and setup.checkpoint is None and setup.starting_pass is None:
            setup.probe.behaviour(step=0)  # Its first loss tells this run from another.
        if restorer is not None:
            restorer.claim(marker_of(config, setup.state.run_id, setup.state.identity, setup.probe.fixed))
    except UsageError as error:
        if restorer is not None and restorer.undo():
            raise UsageError(f"{error}\nThe run came from the mirror {restorer.url}, which is unchanged.") from None
        raise
    setup.mirror = None if restorer is None else restorer.mirror
    return setup


def _was_in_fp32(checkpoint: Path) -> bool:
    return bool(read_json(checkpoint / "config.json")["resolved"]["precision"] == "fp32")


def _set_up(task: Task[Any], runtime: Runtime, run_folder: RunFolder, stop: StopRequests) -> Setup:
    config = runtime.config

    # What it starts from
    change_mode(task, machine=runtime.machine())
    checkpoint = None if config.debug else resume.find_checkpoint(run_folder, runtime)
    earlier_stage = None
    if checkpoint:
        change_mode(task, resuming=True)
        task.load_assets(checkpoint, training=True)
    elif config.init_from:
        earlier_stage = StoredWeights.open(config.init_from)
        task.load_assets(earlier_stage.folder, training=True)

    # The data
    seed_globals(derive_seed(config.seed, "data"))
    starting_pass = pending_pass(task)
    train_data = training_data(task)
    held_out = HeldOut.of(task)
    plan = Plan(config, len(train_data), runtime.world_size, runtime.launcher.accumulation)
    runtime.wait_for_all()  # Without a timeout, since preparing the data may take one process much longer.

    # The model
    seed_globals(derive_seed(config.seed, "model"), runtime.device)
    model = training_mode(new_model(task))
    if earlier_stage:
        task.load_weights(model, earlier_stage.tensors_for(model))
        log.info("This stage begins from the weights in %s.", earlier_stage.folder)
    identity = resume.identity(task, model, len(train_data))
    changed_identity = resume.changed_identity(checkpoint, identity, config) if checkpoint else {}
    if checkpoint and starting_pass:
        raise UsageError(
            f"{checkpoint} lacks {starting_pass.title}, which only the weights that the run began with could give. "
            "Choose another --out."
        )
    digest = weights_digest(model, runtime) if starting_pass else ""  # Before the weights are sharded.
    # A starting pass's values are compared with the updates' own, so both need one precision.
    keeps_to_fp32 = task.starting_pass is not None or (checkpoint is not None and _was_in_fp32(checkpoint))
    runtime.choose_training_precision(model, keeps_to_fp32)
    wrapped = runtime.prepare(model, plan.total_steps, task.compiles_by_block(), task.frozen_models())

    # What trains and scores it
    optimizer = Optimizer.for_task(task, model, runtime.has_fast_bf16, runtime.world_size)
    probe = Probe(task, model, runtime, optimizer, {"train": train_data, **held_out.datasets})
    own_schedule = task.build_schedule(plan.total_steps)
    schedule = own_schedule or Schedule(config.schedule, plan)
    if own_schedule is not None:
        probe.note_schedule(lambda step: schedule(step) * optimizer.lr, plan.total_steps)
    step = Step(task, model, wrapped, optimizer, runtime, stop.because_of)
    if config.micro_batch_size == "auto":
        plan.micro_batch_size = fitting_micro_batch(step, train_data, plan)
    if cuda_graphs.would_pay(step, plan):
        cuda_graphs.try_out(step, train_data, plan)
    state = TrainState(task, model, optimizer, runtime.scaler, identity)
    eval_batch_size = config.eval.batch_size or task.eval_batch_size(plan.micro_batch_size)
    evaluation = Evaluation(task, model, runtime, eval_batch_size, stop.requested, stop.because_of)
    runner = PassRunner(starting_pass, evaluation, digest) if starting_pass else None

    # Whether it is the run that it seems to be
    changes = []
    if checkpoint:
        changes = take_up(checkpoint, state, probe, evaluation, held_out.val, plan, changed_identity)
    elif runner is None:
        require_known_metric(config, evaluation, held_out.val, plan)
    return Setup(checkpoint, changes, train_data, held_out, plan, schedule, step, state, evaluation, probe, runner)
