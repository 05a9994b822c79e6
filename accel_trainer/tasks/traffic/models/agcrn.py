"""AGCRN (Bai et al., 2020): a GRU whose linear maps are convolutions over a learned graph."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from accel_trainer.tasks.traffic.models.adaptive import WeightPool, initialise, learned_supports, spread
from accel_trainer.tasks.traffic.models.forecaster import Forecaster, Shape


@dataclass(frozen=True, kw_only=True)
class Settings:
    width: int = 64
    layers: int = 2
    node_dim: int = 2
    order: int  # Supports of the learned graph, counting the identity.


class Layer(nn.Module):
    def __init__(self, node_dim: int, order: int, inputs: int, width: int) -> None:
        super().__init__()
        self.inputs = inputs
        self.width = width
        self.gates = WeightPool(node_dim, order, inputs + width, 2 * width)
        self.candidate = WeightPool(node_dim, order, inputs + width, width)

    def forward(self, steps: list[Tensor], nodes: Tensor, supports: list[Tensor]) -> list[Tensor]:
        """Takes each step's input and gives each step's state, both already spread over the graph.

        A spread state thus serves both this layer's next step and the layer above.
        """
        gate_weights, gate_bias = self.gates(nodes)
        candidate_weights, candidate_bias = self.candidate(nodes)
        gates_of_input, gates_of_state = self._split(gate_weights)
        candidate_of_input, candidate_of_state = self._split(candidate_weights)

        spread_states: list[Tensor] = []
        state = None
        for x in steps:
            gates = torch.baddbmm(gate_bias, x, gates_of_input)
            candidate = torch.baddbmm(candidate_bias, x, candidate_of_input)
            if state is None:  # It is zero, and so are its products.
                _, keep = gates.sigmoid().chunk(2, 2)
                state = (1 - keep) * candidate.tanh()
            else:
                gates = torch.baddbmm(gates, spread_states[-1], gates_of_state)
                reset, keep = gates.sigmoid_().chunk(2, 2)
                candidate = torch.baddbmm(candidate, spread(reset * state, supports), candidate_of_state)
                state = torch.lerp(candidate.tanh_(), state, keep)
            spread_states.append(spread(state, supports))
        return spread_states

    def _split(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """(sensors, order, inputs + width, outputs) to the matrices for a spread input and for a spread state."""
        of_input, of_state = weights.split([self.inputs, self.width], 2)
        return of_input.flatten(1, 2), of_state.flatten(1, 2)


class Agcrn(nn.Module):
    def __init__(self, settings: Settings, shape: Shape, graph: Tensor | None) -> None:
        super().__init__()
        self.settings = settings
        self.shape = shape
        self.nodes = nn.Parameter(torch.empty(shape.sensors, settings.node_dim))
        self.layers = nn.ModuleList()
        for index in range(settings.layers):
            inputs = shape.input_channels if index == 0 else settings.width
            self.layers.append(Layer(settings.node_dim, settings.order, inputs, settings.width))
        self.head = nn.Linear(settings.width, shape.outputs)
        initialise(self)

    def forward(self, inputs: Tensor) -> Tensor:
        supports = learned_supports(self.nodes, self.settings.order)
        by_step = inputs.permute(1, 2, 0, 3).contiguous()  # (steps, sensors, batch, channels)
        steps = [spread(x, supports) for x in by_step]
        for layer in self.layers:
            steps = layer(steps, self.nodes, supports)
        last_state = steps[-1][..., : self.settings.width]  # A spread state begins with the state itself.
        return self.shape.as_forecast(self.head(last_state).transpose(0, 1))


FORECASTER = Forecaster(Agcrn, Settings)
