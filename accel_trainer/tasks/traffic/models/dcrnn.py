"""DCRNN (Li et al., 2018): an encoder and a decoder of GRUs whose linear maps diffuse over the road graph.

Each direction diffuses the input itself, with Chebyshev's recurrence. The authors' code starts the second
direction from the first one's result, and their paper has plain powers.
"""

import math

import torch
from torch import Tensor, nn

from accel_trainer.tasks.traffic.config import ForecasterConfig
from accel_trainer.tasks.traffic.models.shape import Shape


def truth_probability(step: int, k: float) -> float:
    return k / (k + math.exp(min(step / k, 700))) if k else 0.0


def diffusion_supports(graph: Tensor, order: int) -> Tensor:
    """Random walks along and against the edges, to `order` steps: (2 * order, sensors, sensors)."""
    supports = []
    for weights in (graph, graph.T):
        degrees = weights.sum(1, keepdim=True)
        walk = torch.where(degrees > 0, weights / degrees, 0.0).T
        terms = [torch.eye(len(graph)), walk]
        while len(terms) <= order:
            terms.append(2 * walk @ terms[-1] - terms[-2])
        supports += terms[1:]
    return torch.stack(supports)


def diffuse(x: Tensor, supports: Tensor) -> Tensor:
    """(sensors, batch, channels) to the same beside each support's product with it."""
    return torch.cat([x, *(supports.flatten(0, 1) @ x.flatten(1)).view(-1, *x.shape)], 2)


class Cell(nn.Module):
    def __init__(self, inputs: int, width: int, terms: int) -> None:
        super().__init__()
        self.gates, self.candidate = (nn.Linear(terms * (inputs + width), n * width) for n in (2, 1))
        for layer, bias in ((self.gates, 1.0), (self.candidate, 0.0)):
            nn.init.xavier_normal_(layer.weight)
            nn.init.constant_(layer.bias, bias)

    def forward(self, x: Tensor, state: Tensor, supports: Tensor) -> Tensor:
        x = diffuse(x, supports)
        reset, keep = self.gates(torch.cat([x, diffuse(state, supports)], 2)).sigmoid().chunk(2, 2)
        new = self.candidate(torch.cat([x, diffuse(reset * state, supports)], 2)).tanh()
        return keep * state + (1 - keep) * new


class Dcrnn(nn.Module):
    supports: Tensor

    def __init__(self, config: ForecasterConfig, shape: Shape, graph: Tensor) -> None:
        super().__init__()
        self.shape, self.sampling_decay = shape, config.sampling_decay
        width, layers, terms = config.width or 64, config.layers or 2, 1 + 2 * config.order
        self.register_buffer("supports", diffusion_supports(graph, config.order), persistent=False)
        self.encoder, self.decoder = (
            nn.ModuleList(Cell(width if layer else inputs, width, terms) for layer in range(layers))
            for inputs in (shape.input_channels + 1, shape.output_channels)
        )
        self.head = nn.Linear(width, shape.output_channels, bias=False)

    def forward(
        self, inputs: Tensor, time_of_day: Tensor, targets: Tensor | None = None, step: int | None = None
    ) -> Tensor:
        """In training, `targets` are the scaled truths, NaN where missing, and `step` is the update."""
        steps = torch.cat([inputs, time_of_day[..., None]], 3).permute(1, 2, 0, 3).contiguous()
        states = [steps.new_zeros(*steps.shape[1:3], self.head.in_features)] * len(self.encoder)
        for x in steps:
            self._advance(self.encoder, x, states)

        x, outputs = steps.new_zeros(*steps.shape[1:3], self.shape.output_channels), []
        for ahead, fed in enumerate(self._coins(step if targets is not None else None)):
            x = self.head(self._advance(self.decoder, x, states))
            outputs.append(x)
            if fed and targets is not None:
                truth = targets[:, ahead].transpose(0, 1)
                x = torch.where(truth.isnan(), x, truth)
        return torch.stack(outputs).permute(2, 0, 1, 3)

    @torch.compiler.disable
    def _coins(self, step: int | None) -> list[bool]:
        """Tossed from the update alone, so that the whole batch shares them however it is split."""
        if step is None:
            return [False] * self.shape.horizon
        tosses = torch.rand(self.shape.horizon, generator=torch.Generator().manual_seed(step))
        return (tosses < truth_probability(step, self.sampling_decay)).tolist()

    def _advance(self, cells: nn.ModuleList, x: Tensor, states: list[Tensor]) -> Tensor:
        for layer, cell in enumerate(cells):
            x = states[layer] = cell(x, states[layer], self.supports)
        return x
