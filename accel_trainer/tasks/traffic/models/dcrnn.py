"""DCRNN (Li et al., 2018): an encoder and a decoder of GRUs whose linear maps diffuse over the road graph.

Each direction diffuses the input itself, with Chebyshev's recurrence. The authors' code starts the second
direction from the first one's result, and their paper has plain powers.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from accel_trainer import never_compiled
from accel_trainer.tasks.traffic.models.forecaster import Forecaster, Shape

_MAX_EXPONENT = 700  # math.exp overflows a little above this.


@dataclass(frozen=True, kw_only=True)
class Settings:
    width: int = 64
    layers: int = 2
    order: int  # Steps of diffusion in each direction.
    sampling_decay: float


def truth_probability(step: int, decay: float) -> float:
    """Scheduled sampling: the chance that the decoder is fed the truth, which falls as an inverse sigmoid."""
    if not decay:
        return 0.0
    return decay / (decay + math.exp(min(step / decay, _MAX_EXPONENT)))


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
    """Put `x`, which is (sensors, batch, channels), beside each support's product with it."""
    products = supports.flatten(0, 1) @ x.flatten(1)
    return torch.cat([x, *products.view(-1, *x.shape)], 2)


class Cell(nn.Module):
    def __init__(self, inputs: int, width: int, order: int) -> None:
        super().__init__()
        diffused = (1 + 2 * order) * (inputs + width)
        self.gates = nn.Linear(diffused, 2 * width)
        self.candidate = nn.Linear(diffused, width)
        nn.init.xavier_normal_(self.gates.weight)
        nn.init.ones_(self.gates.bias)
        nn.init.xavier_normal_(self.candidate.weight)
        nn.init.zeros_(self.candidate.bias)

    def forward(self, x: Tensor, state: Tensor, supports: Tensor) -> Tensor:
        """The next state, (sensors, batch, width)."""
        x = diffuse(x, supports)
        gates = self.gates(torch.cat([x, diffuse(state, supports)], 2)).sigmoid()
        reset, keep = gates.chunk(2, 2)
        candidate = self.candidate(torch.cat([x, diffuse(reset * state, supports)], 2)).tanh()
        return keep * state + (1 - keep) * candidate


def _cells(settings: Settings, channels: int) -> nn.ModuleList:
    cells = nn.ModuleList()
    for index in range(settings.layers):
        inputs = channels if index == 0 else settings.width
        cells.append(Cell(inputs, settings.width, settings.order))
    return cells


class Dcrnn(nn.Module):
    supports: Tensor

    def __init__(self, settings: Settings, shape: Shape, graph: Tensor) -> None:
        super().__init__()
        self.settings = settings
        self.shape = shape
        self.register_buffer("supports", diffusion_supports(graph, settings.order), persistent=False)
        self.encoder = _cells(settings, shape.input_channels + 1)  # The time of day is one more channel.
        self.decoder = _cells(settings, shape.output_channels)
        self.head = nn.Linear(settings.width, shape.output_channels, bias=False)

    def forward(
        self, inputs: Tensor, time_of_day: Tensor, targets: Tensor | None = None, step: int | None = None
    ) -> Tensor:
        """In training, `targets` are the scaled truths, NaN where missing, and `step` is the update."""
        feeds_truth = None if targets is None or step is None else self._toss_coins(step, inputs.device)
        by_step = torch.cat([inputs, time_of_day[..., None]], 3).permute(1, 2, 0, 3).contiguous()
        _, sensors, batch, _ = by_step.shape
        zero_state = by_step.new_zeros(sensors, batch, self.settings.width)
        states = [zero_state] * self.settings.layers
        for x in by_step:
            self._advance(self.encoder, x, states)

        x = by_step.new_zeros(sensors, batch, self.shape.output_channels)
        outputs = []
        for ahead in range(self.shape.horizon):
            x = self.head(self._advance(self.decoder, x, states))
            outputs.append(x)
            if targets is not None and feeds_truth is not None:
                # Contiguous, because x takes this layout, and a transposed one changes the products' rounding.
                truth = targets[:, ahead].transpose(0, 1).contiguous()
                x = torch.where(feeds_truth[ahead] & ~truth.isnan(), truth, x)
        return torch.stack(outputs).permute(2, 0, 1, 3)

    @never_compiled
    def _toss_coins(self, step: int, device: torch.device) -> Tensor:
        """For each step ahead, whether the decoder is fed the truth. As Python's booleans they would recompile it.

        Tossed from the update alone, so that the whole batch shares them however it is split.
        """
        tosses = torch.rand(self.shape.horizon, generator=torch.Generator().manual_seed(step))
        return (tosses < truth_probability(step, self.settings.sampling_decay)).to(device, non_blocking=True)

    def _advance(self, cells: nn.ModuleList, x: Tensor, states: list[Tensor]) -> Tensor:
        """Move each layer's state on by one step, in place, and return the top one."""
        for layer, cell in enumerate(cells):
            x = cell(x, states[layer], self.supports)
            states[layer] = x
        return x


FORECASTER = Forecaster(Dcrnn, Settings, needs_graph=True)
