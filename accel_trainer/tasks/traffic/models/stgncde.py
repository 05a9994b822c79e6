"""STG-NCDE (Choi et al., 2022): two coupled neural CDEs, driven by a spline through each sensor's window.

Gradients are those of the solver's own steps, where the authors use the continuous adjoint's approximation.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_trainer.tasks.traffic.models.adaptive import WeightPool, initialise, learned_supports, spread
from accel_trainer.tasks.traffic.models.forecaster import Forecaster, MinInput
from accel_trainer.tasks.traffic.models.matrix_field import MatrixField
from accel_trainer.tasks.traffic.models.shape import Shape
from accel_trainer.tasks.traffic.models.splines import fit_splines

#: dy/dt, given the time in thirds of a step and y, which is (2, sensors, batch, width): the states h and z.
VectorField = Callable[[int, Tensor], Tensor]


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
    def __init__(self, settings: Settings, shape: Shape, graph: Tensor | None = None) -> None:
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
