"""A task made of a model, data sets and a loss that the user already has."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from accel_trainer.api import adapters
from accel_trainer.api.own_model.data import GivenSplit, Iterated
from accel_trainer.api.own_model.metrics import Metrics, MetricsEvaluator
from accel_trainer.api.own_model.model_call import ModelCall
from accel_trainer.api.own_model.schedulers import Plateau, ReplayedScheduler
from accel_trainer.config.schema import FINE_TUNING_LR, Config
from accel_trainer.data.sketch import sketch_of_values
from accel_trainer.errors import UsageError
from accel_trainer.io.files import read_json
from accel_trainer.io.splits import Split
from accel_trainer.loop.same_run import OF_THE_LOOP
from accel_trainer.runtime.modes import keep_teachers_in_evaluation_mode
from accel_trainer.runtime.sharding.dtensor import computing_device
from accel_trainer.task import Batch, Dataset, Evaluator, Loss, Progress, Task
from accel_trainer.updates import Every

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
    schedule_by: Literal["update", "epoch"] | None = None

    @property
    def own_optimizer(self) -> OwnOptimizer | None:
        return self.optimizer or getattr(self.schedule, "optimizer", None)


class ModelTask(Task[Config]):
    name = "fit"

    def __init__(self, config: Config, parts: Parts) -> None:
        super().__init__(config)
        self.parts = parts
        #: Closing it takes back what `build_model` did to the user's model.
        self.changes_to_the_model = ExitStack()
        self._base_digest: str | None = None  # Of the frozen weights, if they are not stored.
        schedule = parts.schedule
        self._plateau = Plateau(schedule, config.eval) if isinstance(schedule, ReduceLROnPlateau) else None
        self._frozen_parts: str | None = None
        #: Without `out`, a run is also known by these, and so is one in a mirror.
        self.first_weights: str | None = None
        self.replayed: ReplayedScheduler | None = None

    def build_model(self) -> nn.Module:
        model = self.parts.model
        if not self.run_mode.training:
            return model
        optimizer = self.parts.own_optimizer
        groups = optimizer.param_groups if isinstance(optimizer, torch.optim.Optimizer) else None
        trained = None if groups is None else {weight for group in groups for weight in group["params"]}
        keep_teachers_in_evaluation_mode(model, trained)
        if not adapters.has_adapters(model):
            self._frozen_parts = rough_digest(_weights_of_frozen_parts(model))
        stored = self.run_mode.stored
        stores_all_weights = self.run_mode.resuming and stored and not (stored / adapters.BASE_FILE).exists()
        if adapters.has_adapters(model) and not stores_all_weights:
            self._base_digest = adapters.base_digest(model)
            for hook in adapters.hide_frozen_weights(model):
                self.changes_to_the_model.enter_context(hook)
        return model

    def dataset(self, split: Split) -> Dataset | None:
        return self.datasets.get(split)

    @cached_property
    def datasets(self) -> dict[Split, Dataset]:
        found = {split: given.as_dataset(split, self.config.seed) for split, given in self.parts.data.items()}
        for split, dataset in found.items():
            if isinstance(dataset, Iterated):
                dataset.first_examples()
                if split != "train" or self._counts_epochs():
                    dataset.count()
        return found

    def _counts_epochs(self) -> bool:
        config = self.config
        spans = [config.duration, config.eval.every, config.log.every, config.checkpoint.every]
        spans += [config.schedule.warmup, config.schedule.decay, *config.schedule.milestones]
        return self.parts.schedule_by == "epoch" or any(str(span).endswith("ep") for span in spans)

    def loss(self, model: nn.Module, batch: Batch, progress: Progress) -> Loss:
        return self.parts.call(model, batch).loss

    def evaluator(self, split: Split, progress: Progress) -> Evaluator:
        if self.parts.metrics is None:
            return super().evaluator(split, progress)
        return MetricsEvaluator(self.parts.call, self.parts.metrics)

    def eval_batch_size(self, micro_batch_size: int) -> int:
        held_out = [given.batch_size for split, given in self.parts.data.items() if split != "train"]
        return min(filter(None, held_out), default=micro_batch_size)

    def ends_run_early(self, progress: Progress, metrics: dict[str, float]) -> bool:
        if self._plateau is not None:
            self._plateau.step(metrics)
        function = self.parts.on_evaluation
        return function is not None and bool(function(progress.step, metrics))

    def default_lr(self) -> float:
        stored = self.run_mode.stored
        if self.run_mode.resuming and stored is not None:  # A run keeps the rate that it began with.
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
        optimizer = self.parts.own_optimizer
        return optimizer(model.parameters()) if callable(optimizer) else optimizer

    def build_schedule(self, total_steps: int) -> Callable[[int], float] | None:
        schedule = self.parts.schedule
        if schedule is None:
            return None
        if self._plateau is not None:
            return lambda update: 1.0
        examples = len(self.datasets["train"])
        epoch = Every(Fraction(examples, self.config.batch_size))
        steps_after = epoch.passed if self.parts.schedule_by == "epoch" else int
        if not isinstance(schedule, LRScheduler):
            return lambda update: schedule(steps_after(update))
        self.replayed = ReplayedScheduler(schedule, steps_after)
        if self.parts.schedule_by is None and not self.run_mode.resuming and not self.config.debug:
            self.replayed.refuse_if_meant_for_epochs(total_steps, epoch.passed(total_steps))
        return self.replayed

    def identity(self) -> dict[str, Any]:
        optimizer = self.parts.optimizer
        kind = type(optimizer).__name__ if isinstance(optimizer, torch.optim.Optimizer) else None
        sampling = self.parts.data["train"].sampling
        loss = self.parts.call.loss
        return {
            "own_optimizer": kind,
            "frozen_weights": self._base_digest,
            "frozen_parts": self._frozen_parts,
            "loss_weights": rough_digest(loss.buffers()) if isinstance(loss, nn.Module) else None,
            **({} if self.first_weights is None else {"first_weights": self.first_weights}),
            "sampler": None if sampling is None else sampling.digest(),
            "plateau": None if self._plateau is None else repr(self._plateau.settings()),
        }

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {} if self._plateau is None else {"plateau": self._plateau.state_dict()}
        if isinstance(train := self.datasets.get("train"), Iterated):
            state["pass_starts"] = list(train.pass_starts)
        return {OF_THE_LOOP: state} if state else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = state.get(OF_THE_LOOP, {})
        if self._plateau is not None:
            self._plateau.load_state_dict(state.get("plateau", {}))
        if isinstance(train := self.datasets.get("train"), Iterated):
            train.go_by(state.get("pass_starts", [0]))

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


def _weights_of_frozen_parts(module: nn.Module) -> Iterator[Tensor]:
    """Such as a teacher or a backbone. A single frozen layer may be drawn anew by a script that seeds nothing."""
    weights = list(module.parameters())
    if list(module.children()) and not any(weight.requires_grad for weight in weights):
        yield from weights
    else:
        for part in module.children():
            yield from _weights_of_frozen_parts(part)


def rough_digest(tensors: Iterable[Tensor]) -> str:
    """Short enough that another processor's rounding does not show."""
    fields = sketch_of_values(torch.cat([torch.zeros(1), *map(adapters.spread_of, tensors)])).floats
    return " ".join(f"{number:.3g}" for field in fields for number in field)


def _is_pretrained_and_trains(module: nn.Module) -> bool:
    """from_pretrained notes where a transformers model came from."""
    is_pretrained = hasattr(module, "save_pretrained") and bool(getattr(module, "name_or_path", None))
    return is_pretrained and any(weight.requires_grad for weight in getattr(module, "base_model", module).parameters())
