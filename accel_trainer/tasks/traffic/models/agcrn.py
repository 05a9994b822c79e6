"""AGCRN (Bai et al., 2020): a GRU whose linear maps are convolutions over a learned graph."""

import torch
from torch import Tensor, nn

from accel_trainer.tasks.traffic.config import ForecasterConfig
from accel_trainer.tasks.traffic.models.adaptive import WeightPool, initialise, learned_supports, spread
from accel_trainer.tasks.traffic.models.shape import Shape


class Layer(nn.Module):
    def __init__(self, node_dim: int, order: int, inputs: int, width: int) -> None:
        super().__init__()
        self.sizes = [inputs, width]
        self.gates = WeightPool(node_dim, order, inputs + width, 2 * width)
        self.candidate = WeightPool(node_dim, order, inputs + width, width)

    def forward(self, steps: list[Tensor], nodes: Tensor, supports: list[Tensor]) -> list[Tensor]:
        """Takes each step's input and gives each step's state, both already spread over the graph.

        A spread state thus serves both this layer's next step and the layer above.
        """
        (gates, gate_bias), (candidate, candidate_bias) = self.gates(nodes), self.candidate(nodes)
        gates_x, gates_h = (part.flatten(1, 2) for part in gates.split(self.sizes, 2))
        candidate_x, candidate_h = (part.flatten(1, 2) for part in candidate.split(self.sizes, 2))
        states: list[Tensor] = []
        state = None
        for x in steps:
            gate, new = torch.baddbmm(gate_bias, x, gates_x), torch.baddbmm(candidate_bias, x, candidate_x)
            if state is None:  # It is zero, and so are its products.
                state = (1 - gate.sigmoid().chunk(2, 2)[1]) * new.tanh()
            else:
                reset, keep = torch.baddbmm(gate, states[-1], gates_h).sigmoid_().chunk(2, 2)
                new = torch.baddbmm(new, spread(reset * state, supports), candidate_h).tanh_()
                state = torch.lerp(new, state, keep)
            states.append(spread(state, supports))
        return states


class Agcrn(nn.Module):
    def __init__(self, config: ForecasterConfig, shape: Shape) -> None:
        super().__init__()
        self.shape, self.order = shape, config.order
        width, node_dim = config.width or 64, config.node_dim or 2
        self.nodes = nn.Parameter(torch.empty(shape.sensors, node_dim))
        sizes = [shape.input_channels] + [width] * ((config.layers or 2) - 1)
        self.layers = nn.ModuleList(Layer(node_dim, config.order, size, width) for size in sizes)
        self.head = nn.Linear(width, shape.outputs)
        initialise(self)

    def forward(self, inputs: Tensor) -> Tensor:
        supports = learned_supports(self.nodes, self.order)
        steps = [spread(x, supports) for x in inputs.permute(1, 2, 0, 3).contiguous()]
        for layer in self.layers:
            steps = layer(steps, self.nodes, supports)
        return self.shape.as_forecast(self.head(steps[-1][..., : self.head.in_features]).transpose(0, 1))
