"""What the task needs of an objective."""

from abc import ABC, abstractmethod

from torch import nn

from accel_trainer import Evaluator, Loss, Split
from accel_trainer.tasks.lm.data.packing import TextBatch


class Objective(ABC):
    """A loss with its metrics. It reads no data, and reaches the model through a ModelAdapter."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: TextBatch) -> Loss: ...

    @abstractmethod
    def evaluator(self, split: Split) -> Evaluator:
        """A new one, for one split."""

    def training_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """What to log, given the means of the loss and its parts."""
        return means
