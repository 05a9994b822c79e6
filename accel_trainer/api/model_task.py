"""A task made of a model, data sets and a loss that the user already has."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from accel_trainer.api import adapters
from accel_trainer.api.given_data import GivenSplit
from accel_trainer.api.model_call import ModelCall
from accel_trainer.api.user_metrics import Metrics, MetricsEvaluator
from accel_trainer.config.schema import FINE_TUNING_LR, Config
from accel_trainer.errors import UsageError
from accel_trainer.io.files import read_json
from accel_trainer.io.splits import Split
from accel_trainer.optim.replayed import ReplayedScheduler
from accel_trainer.runtime.dtensor import computing_device
from accel_trainer.task import Batch, Correction, Dataset, Evaluator, Loss, Progress, Task

OwnOptimizer = torch.optim.Optimizer | Callable[[Any], torch.optim.Optimizer]
OwnSchedule = LRScheduler | Callable[[int], float]

ADAPTER_LR_SCALE = 6


@dataclass
class Parts:
    model: nn.Module
    call: ModelCall
    data: Mapping[Split, GivenSplit]
    optimizer: OwnOptimizer | None = None
    schedule: OwnSchedule | None = None
    metrics: Metrics | None = None
    on_evaluation: Callable[[int, dict[str, float]], object] | None = None


class ModelTask(Task[Config]):
    name = "fit"

    def __init__(self, config: Config, parts: Parts) -> None:
        super().__init__(config)
        self.parts = parts
        self.model_was_called = False
        #: Closing it takes back what `build_model` did to the user's model.
        self.changes_to_the_model = ExitStack()
        self._base_digest: str | None = None  # Of the frozen weights, if they are not stored.

    def build_model(self) -> nn.Module:
        model = self.parts.model
        stored = self.run_mode.stored
        began_with_all_weights = self.run_mode.resuming and stored and not (stored / adapters.BASE_FILE).exists()
        if self.run_mode.training and adapters.has_adapters(model) and not began_with_all_weights:
            self._base_digest = adapters.base_digest(model)
            for hook in adapters.hide_frozen_weights(model):
                self.changes_to_the_model.enter_context(hook)
        return model

    def dataset(self, split: Split) -> Dataset | None:
        given = self.parts.data.get(split)
        return None if given is None else given.as_dataset()

    def loss(self, model: nn.Module, batch: Batch, progress: Progress) -> Loss:
        self.model_was_called = True
        return self.parts.call(model, batch).loss

    def evaluator(self, split: Split, progress: Progress) -> Evaluator:
        if self.parts.metrics is None:
            return super().evaluator(split, progress)
        self.model_was_called = True
        return MetricsEvaluator(self.parts.call, self.parts.metrics)

    def eval_batch_size(self, micro_batch_size: int) -> int:
        held_out = [given.batch_size for split, given in self.parts.data.items() if split != "train"]
        return min(filter(None, held_out), default=micro_batch_size)

    def ends_run_early(self, progress: Progress, metrics: dict[str, float]) -> bool:
        function = self.parts.on_evaluation
        return function is not None and bool(function(progress.step, metrics))

    def default_lr(self) -> float:
        stored = self.run_mode.stored
        if self.run_mode.resuming and stored is not None:  # The default may have been another when the run began.
            before = read_json(stored / "config.json")
            if before["optim"]["lr"] is None:
                return float(before["resolved"]["lr"])
        model = self.parts.model
        if adapters.has_adapters(model):
            return ADAPTER_LR_SCALE * FINE_TUNING_LR[self.config.optim.name]
        if any(map(_is_pretrained_and_trains, model.modules())):
            return FINE_TUNING_LR[self.config.optim.name]
        return super().default_lr()

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer | None:
        if isinstance(self.parts.call.loss, nn.Module):  # It may hold class weights.
            self.parts.call.loss.to(computing_device(model))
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
        return {"own_optimizer": kind, "frozen_weights": self._base_digest}

    def corrected_reading(self, stored_identity: dict[str, Any]) -> Correction | None:
        is_from_version_0_1 = "frozen_weights" not in stored_identity
        if is_from_version_0_1 and self.parts.data["train"].has_a_sampler:
            return Correction("it trained on the whole data set, whatever the sampler chose", ["training_examples"])
        return None

    def assets(self) -> dict[str, bytes]:
        return {} if self._base_digest is None else {adapters.BASE_FILE: self._base_digest.encode()}

    def load_weights(self, model: nn.Module, weights: dict[str, Tensor]) -> None:
        if not adapters.has_adapters(model):
            super().load_weights(model, weights)
            return
        assert self.run_mode.stored is not None
        base_file = self.run_mode.stored / adapters.BASE_FILE
        if base_file.exists() and base_file.read_text() != adapters.base_digest(model):
            raise UsageError(f"The adapters in {base_file.parent} were trained on other frozen weights than these.")
        frozen = adapters.frozen_names(model)
        model.load_state_dict({name: value for name, value in weights.items() if name in frozen}, strict=False)
        with ExitStack() as hooks:
            for hook in adapters.hide_frozen_weights(model):
                hooks.enter_context(hook)
            super().load_weights(model, {name: value for name, value in weights.items() if name not in frozen})


def _is_pretrained_and_trains(module: nn.Module) -> bool:
    """from_pretrained notes where a transformers model came from."""
    is_pretrained = hasattr(module, "save_pretrained") and bool(getattr(module, "name_or_path", None))
    return is_pretrained and any(weight.requires_grad for weight in getattr(module, "base_model", module).parameters())
