"""The part of a task that every run calls: a model, data and a loss. Read this first."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from accel_trainer.config.schema import Config
from accel_trainer.counters import Sums
from accel_trainer.io.splits import Split
from accel_trainer.machine import Machine
from accel_trainer.task.data import Batch, Dataset, Progress

ConfigT = TypeVar("ConfigT", bound=Config)


@dataclass
class Loss:
    """A sum, and what it is a sum over: tokens, readings, matched boxes. The count may be zero.

    `parts` are further sums over the same count, as tensors or numbers, logged beside the loss.
    Every batch must give the same names.
    """

    total: Tensor
    count: Tensor | float
    parts: Mapping[str, Any] = field(default_factory=dict)
    flops: float = 0.0  # Of the forward and backward pass, if the share of the hardware's peak is to be logged.


@dataclass(frozen=True)
class RunMode:
    """What a task is being used for. It is settled before any data set or model is asked for."""

    training: bool = True  # False under evaluate, predict and export.
    stored: Path | None = None  # The folder with the weights and assets that it starts from, if any.
    other_data: str | None = None  # All that is at this path is scored, in place of the run's own splits.
    resuming: bool = False  # Whether `stored` is a checkpoint of this very run, and not an earlier stage's weights.
    machine: Machine = field(default_factory=Machine)
    #: The `val/` metrics of the weights in use, once they are chosen: for the test split, and for a stored run.
    validation: Mapping[str, float] = field(default_factory=dict)

    @property
    def is_a_new_run(self) -> bool:
        """Whether training begins here, from scratch or as a new stage."""
        return self.training and not self.resuming


class Evaluator(ABC):
    """Scores one split. Every process updates its own on a part of the examples; process 0 merges them."""

    @abstractmethod
    def update(self, model: nn.Module, batch: Batch) -> None:
        """Add a batch to the sums. The model is in evaluation mode, and the batch on its device."""

    @abstractmethod
    def state(self) -> Any:
        """This process's sums, on the CPU. There may have been no update."""

    @abstractmethod
    def compute(self, states: Sequence[Any]) -> dict[str, float]:
        """The metrics, from the states of all processes. Names with a slash, like `mae/3`, stay off the screen."""


class Training(ABC, Generic[ConfigT]):
    """What the loop calls to train and to score."""

    name: ClassVar[str] = "task"
    #: Set by `load_assets` and `score_on`, and before them by the core.
    run_mode: RunMode = RunMode()
    #: The guard takes any lower loss for this one. It is for a loss that begins near zero, or scatters about it.
    harmless_loss: float = -math.inf

    def __init__(self, config: ConfigT) -> None:
        self.config = config

    @abstractmethod
    def build_model(self) -> nn.Module:
        """A new model. The loop has seeded the generators, and will move it to the device."""

    @abstractmethod
    def dataset(self, split: Split) -> Dataset | None:
        """The split's examples, or None if there is no such split."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch, progress: Progress) -> Loss:
        """Call `model` once, since it may be wrapped for DDP or compiled. The batch is on its device."""

    def collate(self, examples: list[Any]) -> Batch:
        """Make a batch of the examples of a plain data set."""
        return default_collate(examples)

    def make_batches(self, model: nn.Module, drawn: list[Batch], progress: Progress) -> list[Batch]:
        """Turn this process's micro-batches of an update into those that `loss` gets, as by sampling from the model.

        The model is in evaluation mode, without gradients, and may be called any number of times. In training, every
        process must return equally many batches. The default evaluator calls this too, with one batch at a time.
        To sample alike on any number of processes, put the examples' `Draw.seeds` into the batch, and use those.
        After a `UsageError` or a `TransientError` in training, the run is saved before it ends.
        """
        return drawn

    @property
    def makes_batches(self) -> bool:
        """Whether `make_batches` is called in training. By default it is if the task has its own."""
        return type(self).make_batches is not Training.make_batches

    def frozen_models(self) -> Sequence[nn.Module]:
        """Models that `loss` or `make_batches` call besides the trained one, such as a teacher.

        Return the same objects each time, as from a `cached_property`. Each is frozen, placed, sharded and made to
        autocast in place. None is saved, so load or seed its weights yourself. Under FSDP, `loss` must call it
        equally often on every process.
        """
        return ()

    def evaluator(self, split: Split, progress: Progress) -> Evaluator:
        """A new one for each scoring of a split. This one gives the mean of the loss and of its parts."""
        return LossEvaluator(self, progress)


def change_mode(task: Training[Any], **changes: Any) -> None:
    task.run_mode = replace(task.run_mode, **changes)


class LossEvaluator(Evaluator):
    """The mean of the task's loss, and of its parts, over the split."""

    def __init__(self, task: Training[Any], progress: Progress) -> None:
        self.task = task
        self.progress = progress
        self.sums: dict[str, Tensor] = {}
        self.count: Tensor | float = 0.0

    def update(self, model: nn.Module, batch: Batch) -> None:
        for made in self.task.make_batches(model, [batch], self.progress):
            self._add(self.task.loss(model, made, self.progress))

    def _add(self, loss: Loss) -> None:
        count = loss.count.double() if isinstance(loss.count, Tensor) else loss.count
        self.count = self.count + count
        for name, value in {"loss": loss.total, **loss.parts}.items():
            self.sums[name] = self.sums.get(name, 0.0) + torch.as_tensor(value).double()

    def state(self) -> Sums:
        sums = {name: value.item() for name, value in self.sums.items()}
        total = sums.pop("loss", 0.0)
        return Sums(total, float(self.count), parts=sums)

    def compute(self, states: Sequence[Sums]) -> dict[str, float]:
        merged = Sums()
        for state in states:
            merged.add(state)
        return merged.means()
