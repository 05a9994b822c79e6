"""Muon: momentum whose update is made nearly orthogonal (Jordan et al., 2024).

torch.optim.Muon always iterates in bf16, which on most CPUs costs more than the rest of the update.
"""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from accel_trainer.runtime import compat
from accel_trainer.runtime.sharding.dtensor import is_sharded, local, rows_each, shard_group

# The momentum of a unit that gets no gradient fades away, and products of such values are subnormal numbers, on which
# Intel CPUs are dozens of times slower. Entries under this share of their matrix's norm count as zero.
NEGLIGIBLE = 1e-9
# Newton-Schulz takes X to A X + (B G + C G^2) X, where G = X X^T. These move small singular values up quickly.
A, B, C = 3.4445, -4.7750, 2.0315


class Arriving(NamedTuple):
    """Matrices, of which other processes may still be sending their shares."""

    matrices: Tensor
    transfer: dist.Work | None = None

    def wait(self) -> Tensor:
        if self.transfer is not None:
            self.transfer.wait()
        return self.matrices


class _Update(NamedTuple):
    parameters: list[Tensor]  # Of one shape.
    directions: Arriving
    group: dict[str, Any]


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


def orthogonalise_together(matrices: Tensor, steps: int, processes: int) -> Arriving:
    """Orthogonalise matrices that every process holds: each works on its share, and all get the whole result."""
    count, *shape = matrices.shape
    if processes == 1 or count == 1:
        return Arriving(orthogonalise(matrices, steps))
    share = math.ceil(count / processes)
    first = share * dist.get_rank()
    mine = matrices[first : first + share]
    padded = matrices.new_zeros(share, *shape)  # The last processes may have fewer, or none.
    padded[: len(mine)] = orthogonalise(mine, steps)
    result = matrices.new_zeros(share * processes, *shape)
    transfer = dist.all_gather(list(result.split(share)), padded, async_op=True)
    return Arriving(result[:count], transfer)


def orthogonalise_sharded(own_parts: Tensor, steps: int, like: Tensor) -> Tensor:
    """Orthogonalise up to one matrix for each process, given this process's rows. All are sharded `like` this one.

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
        travelling = None  # One stack is sent while the next is computed.
        for group in self.param_groups:
            for parameters in _stackable(group["params"]):
                update = _Update(parameters, self._orthogonalised(self._advance_momentum(parameters)), group)
                if update.directions.transfer is None:
                    _descend(update)
                    continue
                if travelling is not None:
                    _descend(travelling)
                travelling = update
        if travelling is not None:
            _descend(travelling)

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

    def _orthogonalised(self, directions: list[Tensor]) -> Arriving:
        stacked = torch.stack([local(direction) for direction in directions])
        matrices = stacked.flatten(2).to(torch.bfloat16 if self.bf16 else stacked.dtype)
        if is_sharded(directions[0]):
            return Arriving(orthogonalise_sharded(matrices, self.steps, like=directions[0]))
        return orthogonalise_together(matrices, self.steps, self.processes)


def _descend(update: _Update) -> None:
    own_weights = [local(parameter) for parameter in update.parameters]
    matrices = update.directions.wait()
    directions = matrices.to(own_weights[0].dtype).reshape(len(own_weights), *own_weights[0].shape).contiguous()

    lr = update.group["lr"]
    if weight_decay := update.group["weight_decay"]:
        compat.foreach_mul_(own_weights, 1 - lr * weight_decay)
    rows = len(update.parameters[0])
    columns = matrices.shape[2]
    compat.foreach_add_(own_weights, directions.unbind(), alpha=-lr * max(1, rows / columns) ** 0.5)


def _stackable(parameters: list[Tensor]) -> list[list[Tensor]]:
    """The parameters with gradients, by shape. Of sharded ones, one for each process at a time."""
    by_shape = defaultdict(list)
    for parameter in parameters:
        if parameter.grad is not None:
            by_shape[parameter.shape].append(parameter)
    stacks = []
    for alike in by_shape.values():
        size = shard_group(alike[0]).size() if is_sharded(alike[0]) else len(alike)
        stacks += [alike[start : start + size] for start in range(0, len(alike), size)]
    return stacks
