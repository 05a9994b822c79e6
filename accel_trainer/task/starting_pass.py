"""Values that a loss needs from the weights that a run began with."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from accel_trainer.io.splits import Split
from accel_trainer.task.data import Batch, Dataset


class ExampleValues(NamedTuple):
    indices: Tensor  # (examples,): their places in the data set that `StartingPass.missing` gave.
    values: Tensor  # (examples, columns)


class StartingPass(ABC):
    """Values that the loss needs for each example, from the weights that the run began with: DPO's reference, say.

    The core computes them before the first checkpoint and validation, and keeps them in the data cache. The task
    stores them among its `assets`, because a resumed run no longer has those weights.
    """

    title: str  # What they are, for the log.
    columns: int  # How many each example has.

    @abstractmethod
    def missing(self) -> Mapping[Split, Dataset]:
        """The examples of each split whose values the task does not have."""

    @abstractmethod
    def cache_key(self, split: Split) -> object:
        """Its repr holds all that the values depend on, besides the weights and the precision."""

    @abstractmethod
    def compute(self, model: nn.Module, batch: Batch) -> ExampleValues:
        """Under --debug it is given the run's own training batches, and examples that go unused get NaN."""

    @abstractmethod
    def keep(self, split: Split, values: Tensor) -> None:
        """Take the split's values, (examples, columns), in fp32 on the CPU. Every process is given them all."""

    @abstractmethod
    def note_weights(self, digest: str) -> None:
        """Told before any `compute`. Under `evaluate`, refuse weights that are not the ones the run began with."""

    # For `evaluate` on data that the run has no values for

    @abstractmethod
    def earlier_stage(self) -> str | Path | None:
        """The stored run whose weights this one began with, if any."""

    @abstractmethod
    def restore_weights(self, model: nn.Module, of_earlier_stage: dict[str, Tensor] | None) -> None:
        """Make a newly built model the one that the run began as."""
