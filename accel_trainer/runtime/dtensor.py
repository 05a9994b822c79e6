"""Tensors that FSDP may have split by rows over the processes. For any other tensor these change nothing."""

import math
from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This process's rows, sharing memory with the tensor."""
    return tensor._local_tensor.detach() if is_sharded(tensor) else tensor


def own_rows(tensor: Any) -> slice:
    if not is_sharded(tensor):
        return slice(None)
    mesh = tensor.device_mesh
    size = math.ceil(len(tensor) / mesh.size())
    return slice(size * mesh.get_local_rank(), size * (mesh.get_local_rank() + 1))


def gathered(tensor: Any) -> Tensor:
    """All rows. All processes must call this together."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor
