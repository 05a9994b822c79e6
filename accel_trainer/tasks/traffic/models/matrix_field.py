"""STG-NCDE's largest step, with its own backward pass, so that a square matrix for every row is never stored."""

from typing import Any

import torch
from torch import Tensor

# Enough to keep a GPU busy, and few enough to stay in a CPU's cache.
GPU_BLOCK_ELEMENTS = 2**27
CPU_BLOCK_ELEMENTS = 2**20


def _block_rows(weight: Tensor) -> int:
    elements = GPU_BLOCK_ELEMENTS if weight.is_cuda else CPU_BLOCK_ELEMENTS
    return max(1, elements // len(weight))


def _sigmoids(u: Tensor, doubled: Tensor, scratch: Tensor) -> Tensor:
    """S for each row of `u`, flat, in `scratch`: (rows, width * width)."""
    return torch.mm(u, doubled.T, out=scratch[: len(u)]).sigmoid_()


class MatrixField(torch.autograd.Function):
    """For each row, tanh(W u) read as a square matrix, times v. The matrices exist only one block at a time.

    u is (rows, inputs), v and the result are (rows, width), and `doubled` is 2 W, (width * width, inputs).

    Sigmoid is several times cheaper than tanh on a CPU, and tanh(a) = 2 sigmoid(2a) - 1. So with S = sigmoid(2 W u),
    the result is 2 S v - sum(v). Given its gradient g, that of v is 2 g S - sum(g), and that of 2 W u is
    S (1 - S) times the outer product of 2 g and v.
    """

    @staticmethod
    def forward(ctx: Any, u: Tensor, v: Tensor, doubled: Tensor) -> Tensor:
        ctx.save_for_backward(u, v, doubled)
        rows = _block_rows(doubled)
        width = v.shape[1]
        if torch.compiler.is_exporting():  # A graph has no scratch memory to write to.
            return ((u @ doubled.T / 2).tanh().view(-1, width, width) @ v[..., None])[..., 0]
        scratch = u.new_empty(min(rows, len(u)), len(doubled))
        result = torch.empty_like(v)
        for u_block, v_block, result_block in zip(u.split(rows), v.split(rows), result.split(rows), strict=True):
            s = _sigmoids(u_block, doubled, scratch).view(-1, width, width)
            torch.bmm(v_block[:, None], s.mT, out=result_block[:, None])
        return result.mul_(2).sub_(v.sum(1, keepdim=True))

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        u, v, doubled = ctx.saved_tensors
        rows = _block_rows(doubled)
        width = v.shape[1]
        twice_g = 2 * g.contiguous()
        scratch = u.new_empty(min(rows, len(u)), len(doubled))
        grad_u = torch.empty_like(u)
        grad_v = torch.empty_like(v)
        grad_doubled = torch.zeros_like(doubled)
        with torch.autocast(u.device.type, enabled=False):
            for start in range(0, len(u), rows):
                block = slice(start, start + rows)
                s = _sigmoids(u[block], doubled, scratch).view(-1, width, width)
                torch.bmm(twice_g[block, None], s, out=grad_v[block, None])

                slope = s.addcmul_(s, s, value=-1)  # S (1 - S), in place of S.
                grad_logits = slope.mul_(twice_g[block, :, None]).mul_(v[block, None]).flatten(1)
                torch.mm(grad_logits, doubled, out=grad_u[block])
                grad_doubled.addmm_(grad_logits.T, u[block])
        grad_v.sub_(g.sum(1, keepdim=True))
        return grad_u, grad_v, grad_doubled
