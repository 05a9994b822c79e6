"""What a task may know of where it runs: enough to build a model that suits it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from accel_trainer.errors import UsageError

GIB = 2**30
#: Weights of this many bytes are built, evaluated and stored in pieces. Smaller ones are quicker to handle whole.
LARGE_BYTES = 2**29
#: The fewest tensors of a weight's size that each optimizer keeps.
OPTIMIZER_STATES = {"adamw": 2, "adamw8bit": 0.5, "adam": 2, "muon": 1, "sgd": 0}


class Sized(Protocol):
    def numel(self) -> int: ...

    def element_size(self) -> int: ...


def size_in_bytes(tensors: Iterable[Sized]) -> int:
    """The bytes of these tensors. Sharded ones count on all processes together."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def are_large(weights: Iterable[Sized]) -> bool:
    return size_in_bytes(weights) >= LARGE_BYTES


@dataclass(frozen=True)
class Machine:
    precision: str = "fp32"
    has_fast_bf16: bool = False
    shards: int = 1  # How many processes hold one copy of the model between them.
    memory_bytes: float = math.inf  # Of one process's device.
    wants_fixed_shapes: bool = False  # Whether each new shape of batch costs a compilation, or a search for kernels.
    is_planned: bool = False  # Under `accel-trainer plan`, where tensors have no values.
    may_train_in_bf16: bool = False  # Whether updates are in bf16 if the model gains from it, whatever `precision` is.

    def defers(self, parameters: int) -> bool:
        """Whether a model with so many should be built within `deferred_weights`."""
        return self.shards > 1 or self.is_planned or 4 * parameters >= LARGE_BYTES

    def require_room(self, needed_bytes: float, remedy: str) -> None:
        """`needed_bytes` are those of the whole model and what trains it, before any activations."""
        each = needed_bytes / self.shards
        if each > self.memory_bytes:
            raise UsageError(
                f"This model needs at least {each / GIB:,.1f} GiB in each process before any activations, and there is "
                f"{self.memory_bytes / GIB:,.1f}. {remedy} `accel-trainer plan` tells what would fit."
            )
