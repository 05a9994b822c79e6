"""What a task gives the loop to read, and how the loop asks for it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

Batch = Any


@dataclass(frozen=True)
class Progress:
    """How far the run has come."""

    step: int  # Updates taken before this one.
    epoch: int  # Whole passes over the data before this update.
    total_steps: int


@dataclass(frozen=True)
class Draw:
    """The examples of one micro-batch. Random augmentation must depend on `seeds` alone, one for each example."""

    indices: NDArray[np.int64]
    epochs: NDArray[np.int64]
    seeds: NDArray[np.uint64]
    progress: Progress
    #: In training, each example's place in the run's endless order, for a data set that orders its examples itself.
    positions: NDArray[np.int64] | None = None


class Dataset(Protocol):
    """A BatchDataset, or anything with a length and `__getitem__(index)`, which may use the global generators."""

    def __len__(self) -> int: ...


class BatchDataset(ABC):
    """A data set that fetches a whole micro-batch at once, which is much faster for data held in arrays."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, draw: Draw) -> Batch:
        """The examples at `draw.indices`, as `Task.loss` takes them."""


class Stream(BatchDataset):
    """Examples without end, and so without epochs. A draw's indices are positions, which never go down.

    The stream orders its examples itself, and the task keeps its cursor in `state_dict`.
    """

    ENDLESS = 2**62
    #: Whether it may be asked for an earlier position after all. A resume can then check that it is the same data.
    can_rewind: ClassVar[bool] = False

    def __len__(self) -> int:
        return self.ENDLESS
