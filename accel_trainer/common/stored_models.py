"""Models besides the one that the loop trains: a teacher, the model that a run began as, or one to try out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn

from accel_trainer.api.load import load
from accel_trainer.checkpoint.weights import StoredWeights
from accel_trainer.loop.setup import new_model
from accel_trainer.machine import Machine
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.runtime.seeding import derive_seed, own_randomness
from accel_trainer.runtime.sharding.fsdp import inference
from accel_trainer.task import Task, change_mode

TaskT = TypeVar("TaskT", bound=Task[Any])


def task_of(name: str, flags: Sequence[str], machine: Machine) -> Task[Any]:
    """The task of a run or of a pretrained model, as `load` opens it, but with no device of its own."""
    return load(name, flags=flags)._task_for(machine)  # noqa: SLF001 (it is not for users)


def task_at_the_start(task: TaskT) -> TaskT:
    """The task as it was when its run began, however far that has come."""
    fresh = type(task)(task.config)
    change_mode(fresh, machine=task.run_mode.machine)
    if task.config.init_from:
        fresh.load_assets(StoredWeights.open(task.config.init_from).folder, training=True)
    return fresh


def with_its_weights(task: Task[Any], build: Callable[[], nn.Module]) -> nn.Module:
    """The model of `build`, drawn as the loop draws it, with any weights that the task starts from."""
    with own_randomness(derive_seed(task.config.seed, "model")):
        model = build()
    mode = task.run_mode
    if mode.stored is not None and not mode.machine.is_planned:
        task.load_weights(model, StoredWeights(mode.stored).tensors_for(model))
    return model


@contextmanager
def ready_to_use(task: Task[Any]) -> Iterator[nn.Module]:
    """The task's model on the device, without gradients, outside any run."""
    runtime = Runtime(replace(task.config, parallel="ddp", cpu_offload=False, compile="off"))
    model = with_its_weights(task, lambda: new_model(task))
    runtime.prepare(model)
    with inference(model):
        yield model
