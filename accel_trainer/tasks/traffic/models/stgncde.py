"""STG-NCDE (Choi et al., 2022): two coupled neural CDEs, driven by a spline through each sensor's window.

Gradients are those of the solver's own steps, where the authors use the continuous adjoint's approximation.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_trainer.tasks.traffic.config import ForecasterConfig
from accel_trainer.tasks.traffic.models.adaptive import WeightPool, initialise, learned_supports, spread
from accel_trainer.tasks.traffic.models.shape import Shape
from accel_trainer.tasks.traffic.models.splines import start_and_slopes


def _block_rows(weight: Tensor) -> int:
    """Enough rows to keep a GPU busy, or few enough to stay in a CPU's cache."""
    return max(1, (2**27 if weight.is_cuda else 2**20) // len(weight))


class MatrixField(torch.autograd.Function):
    """For each row, tanh(W u) read as a square matrix, times v. The matrices exist only one block at a time.

    It uses tanh(a) = 2 sigmoid(2a) - 1, since sigmoid is several times cheaper on a CPU. `doubled` is 2 W.
    """

    @staticmethod
    def forward(ctx: Any, u: Tensor, v: Tensor, doubled: Tensor) -> Tensor:
        ctx.save_for_backward(u, v, doubled)
        rows, width = _block_rows(doubled), v.shape[1]
        scratch, result = u.new_empty(min(rows, len(u)), len(doubled)), torch.empty_like(v)
        for u_part, v_part, out in zip(u.split(rows), v.split(rows), result.split(rows), strict=True):
            s = torch.mm(u_part, doubled.T, out=scratch[: len(u_part)]).sigmoid_().view(-1, width, width)
            torch.bmm(v_part[:, None], s.mT, out=out[:, None])
        return result.mul_(2).sub_(v.sum(1, keepdim=True))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        u, v, doubled = ctx.saved_tensors
        rows, width, g = _block_rows(doubled), v.shape[1], 2 * upstream.contiguous()
        scratch = u.new_empty(min(rows, len(u)), len(doubled))
        grad_u, grad_v, grad_doubled = torch.empty_like(u), torch.empty_like(v), torch.zeros_like(doubled)
        with torch.autocast(u.device.type, enabled=False):
            for start in range(0, len(u), rows):
                part = slice(start, start + rows)
                flat = torch.mm(u[part], doubled.T, out=scratch[: len(u[part])]).sigmoid_()
                s = flat.view(-1, width, width)
                torch.bmm(g[part, None], s, out=grad_v[part, None])
                s.addcmul_(s, s, value=-1).mul_(g[part, :, None]).mul_(v[part, None])
                torch.mm(flat, doubled, out=grad_u[part])
                grad_doubled.addmm_(flat.T, u[part])
        return grad_u, grad_v.sub_(upstream.sum(1, keepdim=True)), grad_doubled


class StgNcde(nn.Module):
    def __init__(self, config: ForecasterConfig, shape: Shape) -> None:
        super().__init__()
        self.shape, self.order = shape, config.order
        width, node_dim, channels = config.width or 64, config.node_dim or 10, 1 + shape.input_channels
        self.nodes = nn.Parameter(torch.empty(shape.sensors, node_dim))
        self.first_h, self.first_z = nn.Linear(channels, width), nn.Linear(channels, width)
        hidden = (part for _ in range(config.layers or 2) for part in (nn.Linear(width, width), nn.ReLU()))
        self.temporal = nn.Sequential(*hidden, nn.Linear(width, width * channels), nn.Tanh())
        self.spatial_in = nn.Linear(width, width)
        self.spatial_graph = WeightPool(node_dim, config.order, width, width)
        self.spatial_out = nn.Linear(width, width * width)
        self.head = nn.Linear(width, shape.outputs)
        initialise(self)

    def forward(self, inputs: Tensor, observed: Tensor) -> Tensor:
        start, slopes = start_and_slopes(inputs.permute(2, 0, 3, 1), observed.permute(2, 0, 3, 1))
        # Time is the path's first channel: it starts at 0 and has slope 1.
        start, slopes = F.pad(start, (1, 0)), F.pad(slopes.movedim(3, 0), (1, 0), value=1.0)
        supports = learned_supports(self.nodes, self.order)
        weights, bias = self.spatial_graph(self.nodes)
        weights = weights.flatten(1, 2)
        # The bias joins the weights as one more column, which saves a pass over the largest tensor.
        doubled = 2 * torch.cat([self.spatial_out.weight, self.spatial_out.bias[:, None]], 1)

        def field(third: int, y: Tensor) -> Tensor:
            """y is (2, sensors, batch, width): h and z."""
            h, z = y
            dh = (self.temporal(h).unflatten(2, (h.shape[2], -1)) * slopes[third][:, :, None]).sum(3).to(y.dtype)
            u = torch.baddbmm(bias, spread(self.spatial_in(z).relu(), supports), weights).to(y.dtype)
            with torch.autocast(y.device.type, enabled=False):
                dz = MatrixField.apply(F.pad(u.flatten(0, 1), (0, 1), value=1.0), dh.flatten(0, 1), doubled)
            return torch.stack([dh, dz.view_as(dh)])

        y = torch.stack([self.first_h(start), self.first_z(start)]).to(inputs.dtype)
        for third in range(0, len(slopes) - 1, 3):  # Runge-Kutta's 3/8 rule, with steps of 1.
            k1 = field(third, y)
            k2 = field(third + 1, y.add(k1, alpha=1 / 3))
            k3 = field(third + 2, (y + k2).sub(k1, alpha=1 / 3))
            k4 = field(third + 3, y + k1 - k2 + k3)
            y = y.add((k1 + k4).add(k2 + k3, alpha=3), alpha=1 / 8)
        return self.shape.as_forecast(self.head(y[1]).transpose(0, 1))
