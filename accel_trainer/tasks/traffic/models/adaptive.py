"""Graph convolution over a learned graph, with weights for each node drawn from a shared pool.

Activations are (sensors, batch, channels). Mixing the sensors is then one matrix product, and applying each
node's weights is one batched product.
"""

import torch
from torch import Tensor, nn


def learned_supports(nodes: Tensor, order: int) -> list[Tensor]:
    """The Chebyshev supports after the identity, which is never multiplied by."""
    graph = (nodes @ nodes.T).relu().softmax(1)
    supports = [torch.eye(len(nodes), device=nodes.device, dtype=graph.dtype), graph]
    while len(supports) < order:
        supports.append(2 * graph @ supports[-1] - supports[-2])
    return supports[1:order]


def spread(x: Tensor, supports: list[Tensor]) -> Tensor:
    """`x` beside each support's product with it: (sensors, batch, order * channels)."""
    products = [(support @ x.flatten(1)).view(x.shape) for support in supports]
    return torch.cat([x, *products], 2)


class WeightPool(nn.Module):
    def __init__(self, node_dim: int, order: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(node_dim, order, inputs, outputs))
        self.bias = nn.Parameter(torch.empty(node_dim, outputs))

    def forward(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Each node's weights, (sensors, order, inputs, outputs), and bias, (sensors, 1, outputs)."""
        weights = torch.tensordot(nodes, self.weight, 1)
        bias = nodes @ self.bias
        return weights, bias[:, None]


def initialise(model: nn.Module) -> None:
    """Draw the weights as the authors of both AGCRN and STG-NCDE do."""
    for parameter in model.parameters():
        if parameter.ndim > 1:
            nn.init.xavier_uniform_(parameter)
        else:
            nn.init.uniform_(parameter)
