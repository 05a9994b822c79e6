"""STG-NCDE (Choi et al., 2022): two coupled neural CDEs, driven by a spline through each sensor's window.

Gradients are those of the solver's own steps, where the authors use the continuous adjoint's approximation.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from accel_trainer import missing_extra, never_compiled
from accel_trainer.tasks.traffic.models.adaptive import WeightPool, initialise, learned_supports, spread
from accel_trainer.tasks.traffic.models.forecaster import Forecaster, MinInput, Shape

MOST_STEPS_IN_A_TABLE = 12

# Enough to keep a GPU busy, and few enough to stay in a CPU's cache.
GPU_BLOCK_ELEMENTS = 2**27
CPU_BLOCK_ELEMENTS = 2**20

#: dy/dt, given the time in thirds of a step and y, which is (2, sensors, batch, width): the states h and z.
VectorField = Callable[[int, Tensor], Tensor]


# Splines, as one matrix for each pattern of missing readings


class Spline(NamedTuple):
    start: Tensor  # (...): its first value.
    slopes: Tensor  # (..., 3 * steps - 2): its slope at every third of a step.


@functools.lru_cache(maxsize=8192)
def _spline_matrix(pattern: bytes) -> NDArray[np.float64]:
    """The map from a window's readings to its value at 0, then its slopes at 0, 1/3, 2/3, ..., steps - 1.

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
    """A spline matrix for each row of `masks`, (rows, steps). Finding their patterns waits for a GPU."""
    masks_as_bytes = np.ascontiguousarray(masks.cpu().numpy()).view(f"V{masks.shape[1]}")[:, 0]
    patterns, pattern_of_row = np.unique(masks_as_bytes, return_inverse=True)
    by_pattern = torch.from_numpy(np.stack([_spline_matrix(pattern.tobytes()) for pattern in patterns]))
    return by_pattern.to(masks.device, dtype)[torch.from_numpy(pattern_of_row).to(masks.device)]


def matrices_from_a_table(masks: Tensor) -> Tensor:
    """Each window's spline matrix, looked up among those of every pattern, with no wait for the device."""
    steps = masks.shape[1]
    pattern_numbers = (masks * 2 ** torch.arange(steps, device=masks.device)).sum(1)
    table = (
        _spline_table.__wrapped__ if torch.compiler.is_exporting() else _spline_table
    )  # An export's tensors have no values.
    return table(steps, masks.device)[pattern_numbers]


@functools.cache
def _spline_table(steps: int, device: torch.device) -> Tensor:
    patterns = (np.arange(2**steps)[:, None] >> np.arange(steps) & 1).astype(bool)
    return torch.from_numpy(np.stack([_spline_matrix(pattern.tobytes()) for pattern in patterns])).to(
        device, torch.float32
    )


@never_compiled
def fit_splines(inputs: Tensor, observed: Tensor) -> Spline:
    """Fit a natural cubic spline through the observed readings of each row. Both arguments are (..., steps)."""
    masks = observed.flatten(0, -2)
    use_table = (inputs.is_cuda or torch.compiler.is_exporting()) and inputs.shape[-1] <= MOST_STEPS_IN_A_TABLE
    matrices = matrices_from_a_table(masks).to(inputs.dtype) if use_table else matrices_as_needed(masks, inputs.dtype)
    readings = torch.where(observed, inputs, 0.0).flatten(0, -2)
    with torch.autocast(inputs.device.type, enabled=False):
        values = matrices @ readings[..., None]
    values = values.view(*inputs.shape[:-1], -1)
    return Spline(start=values[..., 0], slopes=values[..., 1:])


# The matrix field


def _block_rows(weight: Tensor) -> int:
    elements = GPU_BLOCK_ELEMENTS if weight.is_cuda else CPU_BLOCK_ELEMENTS
    return max(1, elements // len(weight))


def _sigmoids(u: Tensor, doubled: Tensor, scratch: Tensor) -> Tensor:
    """S for each row of `u`, flat, in `scratch`: (rows, width * width)."""
    return torch.mm(u, doubled.T, out=scratch[: len(u)]).sigmoid_()


class MatrixField(torch.autograd.Function):
    """For each row, tanh(W u) read as a square matrix, times v. The matrices exist only one block at a time.

    This is the model's largest step. It has its own backward pass, so that a matrix for every row is never stored.
    u is (rows, inputs), v and the result are (rows, width), and `doubled` is 2 W, (width * width, inputs).

    Sigmoid is several times cheaper than tanh on a CPU, and tanh(a) = 2 sigmoid(2a) - 1. So with S = sigmoid(2 W u),
    the result is 2 S v - sum(v). Given its gradient g, that of v is 2 g S - sum(g), and that of 2 W u is
    S (1 - S) times the outer product of 2 g and v.
    """

    @staticmethod
    def forward(ctx: Any, u: Tensor, v: Tensor, doubled: Tensor) -> Tensor:
        ctx.save_for_backward(u, v, doubled)
        rows = _block_rows(doubled)
        width = v.shape[1]
        if torch.compiler.is_exporting():  # A graph has no scratch memory to write to.
            return ((u @ doubled.T / 2).tanh().view(-1, width, width) @ v[..., None])[..., 0]
        scratch = u.new_empty(min(rows, len(u)), len(doubled))
        result = torch.empty_like(v)
        for u_block, v_block, result_block in zip(u.split(rows), v.split(rows), result.split(rows), strict=True):
            s = _sigmoids(u_block, doubled, scratch).view(-1, width, width)
            torch.bmm(v_block[:, None], s.mT, out=result_block[:, None])
        return result.mul_(2).sub_(v.sum(1, keepdim=True))

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        u, v, doubled = ctx.saved_tensors
        rows = _block_rows(doubled)
        width = v.shape[1]
        twice_g = 2 * g.contiguous()
        scratch = u.new_empty(min(rows, len(u)), len(doubled))
        grad_u = torch.empty_like(u)
        grad_v = torch.empty_like(v)
        grad_doubled = torch.zeros_like(doubled)
        with torch.autocast(u.device.type, enabled=False):
            for start in range(0, len(u), rows):
                block = slice(start, start + rows)
                s = _sigmoids(u[block], doubled, scratch).view(-1, width, width)
                torch.bmm(twice_g[block, None], s, out=grad_v[block, None])

                slope = s.addcmul_(s, s, value=-1)  # S (1 - S), in place of S.
                grad_logits = slope.mul_(twice_g[block, :, None]).mul_(v[block, None]).flatten(1)
                torch.mm(grad_logits, doubled, out=grad_u[block])
                grad_doubled.addmm_(grad_logits.T, u[block])
        grad_v.sub_(g.sum(1, keepdim=True))
        return grad_u, grad_v, grad_doubled


# The model


@dataclass(frozen=True, kw_only=True)
class Settings:
    width: int = 64
    layers: int = 2  # Hidden layers of the temporal field.
    node_dim: int = 10
    order: int  # Supports of the learned graph, counting the identity.


def _integrate(field: VectorField, y: Tensor, steps: int) -> Tensor:
    """Runge-Kutta's 3/8 rule, with steps of 1."""
    for third in range(0, 3 * steps, 3):
        k1 = field(third, y)
        k2 = field(third + 1, y.add(k1, alpha=1 / 3))
        k3 = field(third + 2, (y + k2).sub(k1, alpha=1 / 3))
        k4 = field(third + 3, y + k1 - k2 + k3)
        y = y.add((k1 + k4).add(k2 + k3, alpha=3), alpha=1 / 8)
    return y


class StgNcde(nn.Module):
    def __init__(self, settings: Settings, shape: Shape, graph: Tensor | None) -> None:
        super().__init__()
        self.settings = settings
        self.shape = shape
        width = settings.width
        path_channels = 1 + shape.input_channels
        self.nodes = nn.Parameter(torch.empty(shape.sensors, settings.node_dim))
        self.first_h = nn.Linear(path_channels, width)
        self.first_z = nn.Linear(path_channels, width)

        self.temporal = nn.Sequential()
        for _ in range(settings.layers):
            self.temporal.extend([nn.Linear(width, width), nn.ReLU()])
        self.temporal.extend([nn.Linear(width, width * path_channels), nn.Tanh()])

        self.spatial_in = nn.Linear(width, width)
        self.spatial_graph = WeightPool(settings.node_dim, settings.order, width, width)
        self.spatial_out = nn.Linear(width, width * width)
        self.head = nn.Linear(width, shape.outputs)
        initialise(self)

    def forward(self, inputs: Tensor, observed: Tensor) -> Tensor:
        spline = fit_splines(inputs.permute(2, 0, 3, 1), observed.permute(2, 0, 3, 1))
        # Time is the path's first channel: it starts at 0 and has slope 1.
        start = F.pad(spline.start, (1, 0))
        slopes = F.pad(spline.slopes.movedim(3, 0), (1, 0), value=1.0)

        field = self._vector_field(slopes)
        first = torch.stack([self.first_h(start), self.first_z(start)]).to(inputs.dtype)
        last = _integrate(field, first, steps=inputs.shape[1] - 1)
        z = last[1]
        return self.shape.as_forecast(self.head(z).transpose(0, 1))

    def _vector_field(self, slopes: Tensor) -> VectorField:
        """dh = f(h) dX and dz = g(z) dh. `slopes` is the path's dX/dt: (thirds, sensors, batch, path channels)."""
        supports = learned_supports(self.nodes, self.settings.order)
        weights, bias = self.spatial_graph(self.nodes)
        weights = weights.flatten(1, 2)
        # The bias joins the weights as one more column, which saves a pass over the largest tensor.
        doubled = 2 * torch.cat([self.spatial_out.weight, self.spatial_out.bias[:, None]], 1)

        def field(third: int, y: Tensor) -> Tensor:
            h, z = y
            f = self.temporal(h).unflatten(2, (self.settings.width, -1))
            dh = (f * slopes[third][:, :, None]).sum(3).to(y.dtype)

            neighbourhood = spread(self.spatial_in(z).relu(), supports)
            u = torch.baddbmm(bias, neighbourhood, weights).to(y.dtype)
            with torch.autocast(y.device.type, enabled=False):
                u_and_one = F.pad(u.flatten(0, 1), (0, 1), value=1.0)
                dz = MatrixField.apply(u_and_one, dh.flatten(0, 1), doubled)
            return torch.stack([dh, dz.view_as(dh)])

        return field


FORECASTER = Forecaster(StgNcde, Settings, min_input=MinInput(2, "fits a curve through the window"))
