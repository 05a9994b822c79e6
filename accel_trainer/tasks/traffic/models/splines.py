"""Natural cubic splines through each window, as one matrix for each pattern of missing readings."""

import functools

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from accel_trainer import missing_extra


@functools.lru_cache(maxsize=8192)
def _matrix(pattern: bytes) -> NDArray[np.float64]:
    """From a window's readings to its value at 0, then its slopes at 0, 1/3, 2/3, ..., steps - 1."""
    try:
        from scipy.interpolate import CubicSpline
    except ImportError:
        raise missing_extra("--model.name stgncde", "traffic") from None
    steps, observed = len(pattern), np.flatnonzero(np.frombuffer(pattern, bool))
    if not len(observed):
        return np.zeros((3 * steps - 1, steps))
    # A missing first or last reading takes the nearest observed value.
    knots = np.union1d(observed, [0, steps - 1])
    basis = np.eye(steps)[knots.clip(observed[0], observed[-1])]
    slopes = CubicSpline(knots, basis, bc_type="natural")(np.arange(3 * steps - 2) / 3, 1)
    return np.concatenate([basis[:1], slopes])


@torch.compiler.disable
def start_and_slopes(inputs: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
    """(..., steps) to the spline's first value, (...), and its slope at every third of a step, (..., 3 * steps - 2)."""
    masks = np.ascontiguousarray(observed.flatten(0, -2).cpu().numpy())
    patterns, which = np.unique(masks.view(f"V{masks.shape[1]}")[:, 0], return_inverse=True)
    matrices = torch.from_numpy(np.stack([_matrix(pattern.tobytes()) for pattern in patterns])).to(inputs)
    readings = torch.where(observed, inputs, 0.0).flatten(0, -2)
    with torch.autocast(inputs.device.type, enabled=False):
        values = (matrices[torch.from_numpy(which).to(inputs.device)] @ readings[..., None]).view(
            *inputs.shape[:-1], -1
        )
    return values[..., 0], values[..., 1:]
