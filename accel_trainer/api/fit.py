"""Training a model that you already have, in one call."""

import copy
import hashlib
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import DataLoader, IterableDataset, default_collate

from accel_trainer.api.model_call import Calling
from accel_trainer.checkpoint.weights import StoredWeights
from accel_trainer.config.schema import Config
from accel_trainer.config.tree import run_folder, updated
from accel_trainer.data.loader import get_dataset
from accel_trainer.data.order import own_randomness
from accel_trainer.errors import UsageError
from accel_trainer.io.splits import SPLITS, Split
from accel_trainer.loop.trainer import train
from accel_trainer.runtime import launcher
from accel_trainer.runtime.dtensor import is_sharded
from accel_trainer.task import Batch, Dataset, Loss, Progress, Task

OwnOptimizer = torch.optim.Optimizer | Callable[[Any], torch.optim.Optimizer]
OwnSchedule = LRScheduler | Callable[[int], float]


def fit(
    model: nn.Module,
    train_data: Dataset,
    val_data: Dataset | None = None,
    test_data: Dataset | None = None,
    *,
    loss: Callable[[Any, Any], Tensor | Loss] | None = None,
    optimizer: OwnOptimizer | None = None,
    schedule: OwnSchedule | Mapping[str, Any] | None = None,
    collate: Callable[[list[Any]], Batch] | None = None,
    count: Callable[[Batch], Tensor | float] | None = None,
    config: Config | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train `model`, leave it with its best weights, and return the content of summary.json with its `folder`.

    `settings` are the flags, such as duration="3ep" or optim={"lr": 0.01}. docs/own-task.md describes the rest.
    """
    if isinstance(schedule, Mapping):
        settings, schedule = settings | {"schedule": schedule}, None
    if isinstance(train_data, DataLoader):
        collate = collate or train_data.collate_fn
        settings = settings if config else {"batch_size": train_data.batch_size or Config.batch_size} | settings
    given = (data.dataset if isinstance(data, DataLoader) else data for data in (train_data, val_data, test_data))
    parts = Parts(model, dict(zip(SPLITS, given, strict=True)), optimizer, schedule, collate or default_collate)
    task = ModelTask(updated(config or Config(), settings, "fit"), parts, Calling(model, loss, count))
    task.config.out = task.config.out or task.default_folder()

    forward = model.__dict__.get("forward")
    try:
        summary = train(task)
    finally:  # Accelerate has wrapped it for autocast.
        model.__dict__.pop("forward", None)
        model.__dict__.update({"forward": forward} if forward else {})
    # The run had finished earlier. The trainer leaves best/ alone then, since its reader sets a damaged one aside.
    if not task.called and not any(map(is_sharded, model.parameters())):
        model.load_state_dict(StoredWeights.open(task.config.out).tensors())
    return summary | {"folder": task.config.out}


@dataclass
class Parts:
    model: nn.Module
    data: Mapping[Split, Any]
    optimizer: OwnOptimizer | None = None
    schedule: OwnSchedule | None = None
    collate: Callable[[list[Any]], Batch] = default_collate


class ModelTask(Task[Config]):
    name = "fit"

    def __init__(self, config: Config, parts: Parts, calling: Calling) -> None:
        super().__init__(config)
        self.parts, self.calling = parts, calling
        self.outputs: list[Any] | None = None  # A list collects what the model returns.
        self.called = False

    def build_model(self) -> nn.Module:
        return self.parts.model

    def dataset(self, split: Split) -> Dataset | None:
        if isinstance(data := self.parts.data[split], IterableDataset):
            raise UsageError(f"The {split} data is an IterableDataset, which cannot be resumed. Give one with indices.")
        return data

    def collate(self, examples: list[Any]) -> Batch:
        return self.parts.collate(examples)

    def loss(self, model: nn.Module, batch: Batch, progress: Progress) -> Loss:
        (loss, output), self.called = self.calling(model, batch), True
        if self.outputs is not None:
            self.outputs.append(output)
        return loss

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer | None:
        if isinstance(self.calling.loss, nn.Module):  # It may hold class weights.
            self.calling.loss.to(next(model.parameters()).device)
        optimizer = self.parts.optimizer or getattr(self.parts.schedule, "optimizer", None)
        return optimizer(model.parameters()) if callable(optimizer) else optimizer

    def build_schedule(self, total_steps: int) -> Callable[[int], float] | None:
        schedule = self.parts.schedule
        if isinstance(schedule, ReduceLROnPlateau):
            raise UsageError("A schedule must be a function of the update, which ReduceLROnPlateau is not.")
        if isinstance(schedule, LRScheduler) and self.parts.optimizer not in (None, schedule.optimizer):
            raise UsageError("`schedule` belongs to another optimizer than `optimizer`.")
        return Replayed(schedule) if isinstance(schedule, LRScheduler) else schedule

    def identity(self) -> dict[str, Any]:
        optimizer = self.parts.optimizer
        kind = type(optimizer).__name__ if isinstance(optimizer, torch.optim.Optimizer) else None
        return {"own_optimizer": kind}

    def default_folder(self) -> str:
        """Named after all that can be seen of the call, so that only the same call resumes it."""
        parts, digest = self.parts, hashlib.sha256()
        callables = self.calling.loss, self.calling.count, parts.optimizer, parts.schedule, parts.collate
        digest.update(repr([parts.model, *map(_described, callables)]).encode())
        alone = launcher.world_size() == 1  # Several may each have drawn their own values, and must still agree.
        values: list[Any] = list(parts.model.state_dict().values()) * alone
        with own_randomness(0):
            for split in SPLITS:
                data: Any = () if (found := get_dataset(self, split)) is None else found
                values += [len(data), *(data[n] for n in (0, len(data) // 2, len(data) - 1) if alone and len(data))]
        for value in values:
            digest.update(_content(value))
        return str(run_folder(f"{self.name}-{digest.hexdigest()[:8]}", self.config))


def _described(thing: Any) -> object:
    if hasattr(thing, "__code__"):
        constants = [value for value in thing.__code__.co_consts if not hasattr(value, "co_code")]
        return thing.__code__.co_code, thing.__code__.co_names, constants
    if isinstance(thing, LRScheduler):
        return type(thing), {
            key: value
            for key, value in vars(thing).items()
            if isinstance(value, int | float | list) and "0x" not in repr(value)
        }
    return type(thing) if " at 0x" in repr(thing) else repr(thing)


def _content(value: Any) -> bytes:
    if isinstance(value, Tensor):
        return value.detach().flatten()[:: value.numel() // 4096 + 1].double().cpu().numpy().tobytes()
    if isinstance(value, Mapping | list | tuple):
        return b"".join(map(_content, value.values() if isinstance(value, Mapping) else value))
    return value.tobytes() if hasattr(value, "tobytes") else str(_described(value)).encode()


class Replayed:
    """A torch scheduler as a function of the update: it is stepped up to each one, from its start if need be."""

    def __init__(self, scheduler: LRScheduler) -> None:
        self.scheduler, self.groups, self.step = scheduler, scheduler.optimizer.param_groups, 0
        self._start = copy.deepcopy(scheduler.state_dict()), [group["lr"] for group in self.groups]
        self._rates = self._start[1]

    def __call__(self, step: int) -> float:
        if step < self.step:
            self.scheduler.load_state_dict(copy.deepcopy(self._start[0]))
            self.step, self._rates = 0, self._start[1]
        for group, rate in zip(self.groups, self._rates, strict=True):
            group["lr"] = rate
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of steps without the optimizer's.
            for _ in range(step - self.step):
                self.scheduler.step()
        self.step, self._rates = step, [group["lr"] for group in self.groups]
        for group in self.groups:
            group["peak_lr"] = group["lr"]
        return 1.0
