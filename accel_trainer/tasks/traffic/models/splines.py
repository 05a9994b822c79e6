"""Natural cubic splines through each window, as one matrix for each pattern of missing readings."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from accel_trainer import missing_extra, never_compiled

MOST_STEPS_IN_A_TABLE = 12


class Spline(NamedTuple):
    start: Tensor  # (...): its first value.
    slopes: Tensor  # (..., 3 * steps - 2): its slope at every third of a step.


@functools.lru_cache(maxsize=8192)
def _matrix(pattern: bytes) -> NDArray[np.float64]:
    """From a window's readings to its value at 0, then its slopes at 0, 1/3, 2/3, ..., steps - 1.

    `pattern` has a byte for each step, which says whether it was observed.
    """
    try:
        from scipy.interpolate import CubicSpline
    except ImportError:
        raise missing_extra("--model.name stgncde", "traffic") from None
    steps = len(pattern)
    thirds = np.arange(3 * steps - 2) / 3
    observed = np.flatnonzero(np.frombuffer(pattern, bool))
    if not len(observed):
        return np.zeros((1 + len(thirds), steps))
    # A missing first or last reading takes the nearest observed value.
    knots = np.union1d(observed, [0, steps - 1])
    basis = np.eye(steps)[knots.clip(observed[0], observed[-1])]
    slopes = CubicSpline(knots, basis, bc_type="natural")(thirds, nu=1)
    return np.concatenate([basis[:1], slopes])


def matrices_as_needed(masks: Tensor, dtype: torch.dtype) -> Tensor:
    """One for each row of `masks`, (rows, steps). Finding their patterns waits for a GPU."""
    masks_as_bytes = np.ascontiguousarray(masks.cpu().numpy()).view(f"V{masks.shape[1]}")[:, 0]
    patterns, pattern_of_row = np.unique(masks_as_bytes, return_inverse=True)
    by_pattern = torch.from_numpy(np.stack([_matrix(pattern.tobytes()) for pattern in patterns]))
    return by_pattern.to(masks.device, dtype)[torch.from_numpy(pattern_of_row).to(masks.device)]


def matrices_from_a_table(masks: Tensor) -> Tensor:
    """The same without a wait, from those of every pattern."""
    steps = masks.shape[1]
    pattern_numbers = (masks * 2 ** torch.arange(steps, device=masks.device)).sum(1)
    table = _table.__wrapped__ if torch.compiler.is_exporting() else _table  # An export's tensors have no values.
    return table(steps, masks.device)[pattern_numbers]


@functools.cache
def _table(steps: int, device: torch.device) -> Tensor:
    patterns = (np.arange(2**steps)[:, None] >> np.arange(steps) & 1).astype(bool)
    return torch.from_numpy(np.stack([_matrix(pattern.tobytes()) for pattern in patterns])).to(device, torch.float32)


@never_compiled
def fit_splines(inputs: Tensor, observed: Tensor) -> Spline:
    """One through the observed readings of each row of `inputs`. Both arguments are (..., steps)."""
    masks = observed.flatten(0, -2)
    use_table = (inputs.is_cuda or torch.compiler.is_exporting()) and inputs.shape[-1] <= MOST_STEPS_IN_A_TABLE
    matrices = matrices_from_a_table(masks).to(inputs.dtype) if use_table else matrices_as_needed(masks, inputs.dtype)
    readings = torch.where(observed, inputs, 0.0).flatten(0, -2)
    with torch.autocast(inputs.device.type, enabled=False):
        values = matrices @ readings[..., None]
    values = values.view(*inputs.shape[:-1], -1)
    return Spline(start=values[..., 0], slopes=values[..., 1:])
