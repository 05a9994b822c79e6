"""Muon: momentum whose update is made nearly orthogonal (Jordan et al., 2024).

torch.optim.Muon always iterates in bf16, which on most CPUs costs more than the rest of the update.
"""

import math
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from accel_trainer.runtime.dtensor import gathered, is_sharded, local, own_rows

# The momentum of a unit that gets no gradient fades away, and products of such values are subnormal numbers, on which
# Intel CPUs are dozens of times slower. Entries under this share of their matrix's norm count as zero.
NEGLIGIBLE = 1e-9


def orthogonalise(matrices: Tensor, steps: int) -> Tensor:
    """Move the singular values of each of (n, rows, columns) near 1, by a quintic Newton-Schulz iteration."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = F.hardshrink(x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7), NEGLIGIBLE)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


def orthogonalise_together(matrices: Tensor, steps: int, processes: int) -> Tensor:
    """The same, when every process holds these matrices: each works on its share, and all get the whole result."""
    if processes == 1 or len(matrices) == 1:
        return orthogonalise(matrices, steps)
    share = math.ceil(len(matrices) / processes)
    mine = matrices[share * dist.get_rank() :][:share]
    padded, result = (matrices.new_zeros(n, *matrices.shape[1:]) for n in (share, share * processes))
    padded[: len(mine)] = orthogonalise(mine, steps)
    dist.all_gather(list(result.split(share)), padded)
    return result[: len(matrices)]


class Muon(torch.optim.Optimizer):
    """A parameter with more than two axes is taken as the matrix (first axis, the rest)."""

    def __init__(
        self, groups: list[dict[str, Any]], momentum: float, nesterov: bool, steps: int, bf16: bool, processes: int = 1
    ) -> None:
        super().__init__(groups, {})
        self.momentum, self.nesterov, self.steps, self.bf16, self.processes = momentum, nesterov, steps, bf16, processes

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    # A sharded matrix has to be gathered, so it goes alone.
                    by_shape[id(parameter) if is_sharded(parameter) else parameter.shape].append(parameter)
            for parameters in by_shape.values():
                self._update(parameters, group["lr"], group["weight_decay"])

    def _update(self, parameters: list[Any], lr: float, weight_decay: float) -> None:
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        gradients = [parameter.grad for parameter in parameters]
        buffers = [self.state[parameter]["momentum_buffer"] for parameter in parameters]
        torch._foreach_lerp_(buffers, gradients, 1 - self.momentum)
        if self.nesterov:  # In place, which alone torch 2.11 can do with sharded tensors.
            torch._foreach_lerp_(gradients, buffers, self.momentum)
        directions = gradients if self.nesterov else buffers
        stacked = torch.stack([gathered(direction) for direction in directions])

        matrices = stacked.flatten(2).to(torch.bfloat16 if self.bf16 else stacked.dtype)
        updates = orthogonalise_together(matrices, self.steps, self.processes)
        updates = updates.to(stacked.dtype).reshape(stacked.shape).contiguous()
        updates, parameters = updates[:, own_rows(parameters[0])], [local(parameter) for parameter in parameters]
        if weight_decay:
            torch._foreach_mul_(parameters, 1 - lr * weight_decay)
        rows, columns = matrices.shape[1:]
        torch._foreach_add_(parameters, updates.unbind(), alpha=-lr * max(1, rows / columns) ** 0.5)
