"""A task made of a model, data sets and a loss that the user already has."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import IterableDataset, default_collate

from accel_trainer.api.model_call import ModelCall
from accel_trainer.config.schema import Config
from accel_trainer.errors import UsageError
from accel_trainer.io.splits import Split
from accel_trainer.optim.replayed import ReplayedScheduler
from accel_trainer.task import Batch, Dataset, Loss, Progress, Task

OwnOptimizer = torch.optim.Optimizer | Callable[[Any], torch.optim.Optimizer]
OwnSchedule = LRScheduler | Callable[[int], float]


@dataclass
class Parts:
    model: nn.Module
    call: ModelCall
    data: Mapping[Split, Any]
    optimizer: OwnOptimizer | None = None
    schedule: OwnSchedule | None = None
    collate: Callable[[list[Any]], Batch] = default_collate


class ModelTask(Task[Config]):
    name = "fit"

    def __init__(self, config: Config, parts: Parts) -> None:
        super().__init__(config)
        self.parts = parts
        self.model_was_called = False

    def build_model(self) -> nn.Module:
        return self.parts.model

    def dataset(self, split: Split) -> Dataset | None:
        data = self.parts.data[split]
        if isinstance(data, IterableDataset):
            raise UsageError(f"The {split} data is an IterableDataset, which cannot be resumed. Give one with indices.")
        return data

    def loss(self, model: nn.Module, batch: Batch, progress: Progress) -> Loss:
        self.model_was_called = True
        return self.parts.call(model, batch).loss

    def collate(self, examples: list[Any]) -> Batch:
        return self.parts.collate(examples)

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer | None:
        if isinstance(self.parts.call.loss, nn.Module):  # It may hold class weights.
            self.parts.call.loss.to(next(model.parameters()).device)
        optimizer = self.parts.optimizer or getattr(self.parts.schedule, "optimizer", None)
        return optimizer(model.parameters()) if callable(optimizer) else optimizer

    def build_schedule(self, total_steps: int) -> Callable[[int], float] | None:
        schedule = self.parts.schedule
        if isinstance(schedule, ReduceLROnPlateau):
            raise UsageError("A schedule must be a function of the update, which ReduceLROnPlateau is not.")
        if not isinstance(schedule, LRScheduler):
            return schedule
        if self.parts.optimizer not in (None, schedule.optimizer):
            raise UsageError("`schedule` belongs to another optimizer than `optimizer`.")
        return ReplayedScheduler(schedule)

    def identity(self) -> dict[str, Any]:
        optimizer = self.parts.optimizer
        kind = type(optimizer).__name__ if isinstance(optimizer, torch.optim.Optimizer) else None
        return {"own_optimizer": kind}
