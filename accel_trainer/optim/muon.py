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

from accel_trainer.runtime import compat
from accel_trainer.runtime.dtensor import is_sharded, local, rows_each, shard_group

# The momentum of a unit that gets no gradient fades away, and products of such values are subnormal numbers, on which
# Intel CPUs are dozens of times slower. Entries under this share of their matrix's norm count as zero.
NEGLIGIBLE = 1e-9
# Newton-Schulz takes X to A X + (B G + C G^2) X, where G = X X^T. These move small singular values up quickly.
A, B, C = 3.4445, -4.7750, 2.0315


def orthogonalise(matrices: Tensor, steps: int) -> Tensor:
    """Move the singular values of each of (n, rows, columns) near 1, by a quintic Newton-Schulz iteration."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices  # So that the Gram matrix is the smaller one.
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = F.hardshrink(x, NEGLIGIBLE)
    for _ in range(steps):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)
        x = torch.baddbmm(x, polynomial, x, beta=A)
    return x.mT if tall else x


def orthogonalise_together(matrices: Tensor, steps: int, processes: int) -> Tensor:
    """The same, when every process holds these matrices: each works on its share, and all get the whole result."""
    count, *shape = matrices.shape
    if processes == 1 or count == 1:
        return orthogonalise(matrices, steps)
    share = math.ceil(count / processes)
    first = share * dist.get_rank()
    mine = matrices[first : first + share]
    padded = matrices.new_zeros(share, *shape)  # The last processes may have fewer, or none.
    padded[: len(mine)] = orthogonalise(mine, steps)
    result = matrices.new_zeros(share * processes, *shape)
    dist.all_gather(list(result.split(share)), padded)
    return result[:count]


def orthogonalise_sharded(own_parts: Tensor, steps: int, like: Tensor) -> Tensor:
    """The same for this process's rows of up to one matrix for each process, all of which are sharded `like` this one.

    Process i is sent all rows of matrix i, and sends each process its rows of the result.
    """
    group = shard_group(like)
    count, own_rows, columns = own_parts.shape
    parts = own_parts.new_zeros(group.size(), rows_each(like), columns)
    parts[:count, :own_rows] = own_parts
    received = torch.empty_like(parts)
    dist.all_to_all_single(received, parts, group=group)
    if group.rank() < count:
        whole = received.view(1, -1, columns)[:, : len(like)]
        whole.copy_(orthogonalise(whole, steps))
    dist.all_to_all_single(parts, received, group=group)
    return parts[:count, :own_rows]


class Muon(compat.EagerOptimizer):
    """A parameter with more than two axes is taken as the matrix (first axis, the rest)."""

    def __init__(
        self, groups: list[dict[str, Any]], momentum: float, nesterov: bool, steps: int, bf16: bool, processes: int = 1
    ) -> None:
        super().__init__(groups, {})
        self.momentum = momentum
        self.nesterov = nesterov
        self.steps = steps
        self.bf16 = bf16
        self.processes = processes

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameters in _stackable(group["params"]):
                directions = self._advance_momentum(parameters)
                self._descend(parameters, directions, group["lr"], group["weight_decay"])

    def _advance_momentum(self, parameters: list[Any]) -> list[Tensor]:
        """Returns each parameter's direction. It may overwrite the gradients."""
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        gradients = [parameter.grad for parameter in parameters]
        buffers = [self.state[parameter]["momentum_buffer"] for parameter in parameters]
        compat.foreach_lerp_(buffers, gradients, 1 - self.momentum)
        if not self.nesterov:
            return buffers
        compat.foreach_lerp_(gradients, buffers, self.momentum)  # torch 2.11 has only this form for sharded tensors.
        return gradients

    def _descend(self, parameters: list[Tensor], directions: list[Tensor], lr: float, weight_decay: float) -> None:
        first = parameters[0]
        stacked = torch.stack([local(direction) for direction in directions])
        matrices = stacked.flatten(2).to(torch.bfloat16 if self.bf16 else stacked.dtype)
        if is_sharded(first):
            updates = orthogonalise_sharded(matrices, self.steps, like=first)
        else:
            updates = orthogonalise_together(matrices, self.steps, self.processes)
        updates = updates.to(stacked.dtype).reshape(stacked.shape).contiguous()

        own_weights = [local(parameter) for parameter in parameters]
        if weight_decay:
            compat.foreach_mul_(own_weights, 1 - lr * weight_decay)
        rows = len(first)
        columns = matrices.shape[2]
        compat.foreach_add_(own_weights, updates.unbind(), alpha=-lr * max(1, rows / columns) ** 0.5)


def _stackable(parameters: list[Tensor]) -> list[list[Tensor]]:
    """Those with gradients, by shape. Of sharded ones, one for each process at a time."""
    by_shape = defaultdict(list)
    for parameter in parameters:
        if parameter.grad is not None:
            by_shape[parameter.shape].append(parameter)
    stacks = []
    for alike in by_shape.values():
        size = shard_group(alike[0]).size() if is_sharded(alike[0]) else len(alike)
        stacks += [alike[start : start + size] for start in range(0, len(alike), size)]
    return stacks
