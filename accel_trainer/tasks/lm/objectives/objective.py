"""What the task needs of an objective."""

from abc import ABC, abstractmethod
from typing import ClassVar, Generic, TypeVar

from torch import nn

from accel_trainer import Evaluator, Loss, Split, StartingPass
from accel_trainer.tasks.lm.data.packing import TextBatch

BatchT = TypeVar("BatchT", bound=TextBatch)


class Objective(ABC, Generic[BatchT]):
    """A loss with its metrics. It reads no data, and reaches the model through a ModelAdapter."""

    #: What the loss is a mean over, as in Task.
    unit: ClassVar[str] = "tokens"
    unit_label: ClassVar[str] = "trained tokens"
    #: Its default learning rate, as a share of the model's usual one.
    lr_scale: ClassVar[float] = 1.0

    #: What it needs from the weights that the run begins with, if anything.
    starting_pass: StartingPass | None = None

    @abstractmethod
    def loss(self, model: nn.Module, batch: BatchT) -> Loss: ...

    @abstractmethod
    def evaluator(self, split: Split) -> Evaluator:
        """A new evaluator, for one split."""

    def training_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """What to log, given the means of the loss and its parts."""
        return means

    def prepare_to_train(self, model: nn.Module) -> None:
        """Change the newly built model, if the objective needs that."""

    def assets(self) -> dict[str, bytes]:
        """Files to store beside the weights, by name."""
        return {}
