"""Tensors that FSDP may have split by rows over the processes. For any other tensor these change nothing."""

import math
from typing import Any

from torch import Tensor

from accel_trainer.runtime import compat


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This process's rows, sharing memory with the tensor."""
    return compat.local_shard(tensor) if is_sharded(tensor) else tensor


def own_rows(tensor: Any) -> slice:
    if not is_sharded(tensor):
        return slice(None)
    mesh = tensor.device_mesh
    rows_each = math.ceil(len(tensor) / mesh.size())
    first = rows_each * mesh.get_local_rank()
    return slice(first, first + rows_each)


def gathered(tensor: Any) -> Tensor:
    """All rows. All processes must call this together."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor
