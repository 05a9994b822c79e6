"""The head's matrix products, by the quicker of torch's two libraries for the CPU.

torch gives fp32 products to MKL, which on AMD's processors is up to a third slower than oneDNN. This file can go when
torch makes that choice itself.
"""

import functools
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_trainer import on_gpu


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """F.linear of a matrix, without a gradient."""
    if not _suits_onednn(x):
        return F.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")  # noqa: SLF001 (as torch.compile does)


def add_product(total: Tensor, left: Tensor, right: Tensor, factor: float) -> None:
    """total += factor * left @ right"""
    if _suits_onednn(left):
        total.add_(linear(left, right.T, None), alpha=factor)
    elif left.dtype == total.dtype:
        total.addmm_(left, right, alpha=factor)
    else:  # addmm_ does not mix types.
        total.add_(left @ right, alpha=factor)


def _suits_onednn(left: Tensor) -> bool:
    """It would first copy a transposed matrix, which costs as much as it saves."""
    return not on_gpu(left) and left.dtype == torch.float32 and left.is_contiguous() and _prefers_onednn()


@functools.cache
def _prefers_onednn() -> bool:
    processors = Path("/proc/cpuinfo")
    is_amd = processors.exists() and b"AuthenticAMD" in processors.read_bytes()
    return is_amd and hasattr(torch.ops.mkldnn, "_linear_pointwise")
