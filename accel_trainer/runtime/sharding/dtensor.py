"""Tensors that FSDP may have split by rows over the processes. For any other tensor these change nothing."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from accel_trainer.runtime import compat

SHARD_AXIS = "shard"  # Of the mesh of processes. Any other axis holds replicas.


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This process's rows, sharing memory with the tensor."""
    return compat.local_shard(tensor) if is_sharded(tensor) else tensor


def computing_device(model: nn.Module) -> torch.device:
    """Where the model's inputs belong. Offloaded weights are elsewhere until they are gathered."""
    weight: Any = next(model.parameters())
    is_offloaded = is_sharded(weight) and weight.device_mesh.device_type != weight.device.type
    return torch.device("cuda", torch.cuda.current_device()) if is_offloaded else weight.device


def shard_group(tensor: Any) -> Any:
    """The processes that between them hold each row of a sharded tensor once."""
    return tensor.device_mesh.get_group(SHARD_AXIS)


def rows_each(tensor: Any) -> int:
    """How many rows of a sharded tensor each process holds. The last processes may have fewer, or none."""
    return math.ceil(len(tensor) / shard_group(tensor).size())


def own_rows(tensor: Any) -> slice:
    if not is_sharded(tensor):
        return slice(None)
    first = rows_each(tensor) * shard_group(tensor).rank()
    return slice(first, first + rows_each(tensor))


def gathered(tensor: Any) -> Tensor:
    """All rows. All processes must call this together."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor
