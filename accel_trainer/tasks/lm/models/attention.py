"""Attention within the examples of a packed row.

A dense mask rules out the quickest kernels and skips nothing. On a GPU, torch's flex_attention skips the blocks that
lie between two examples. It has no backward pass on a CPU, so it is first compared with the dense mask.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_trainer import agrees_with_plain, always_compiled, never_compiled
from accel_trainer.hf.attention import dense_mask

SHORTEST_FOR_BLOCKS = 1024  # In shorter rows there is little to skip.
TRIAL_HEADS = 2
TRIAL_EXAMPLE_LENGTH = 300
TOLERANCE = 0.02


@dataclass(frozen=True)
class BlockAttention:
    mask: Any  # flex_attention's BlockMask.

    @classmethod
    def of(cls, position_ids: Tensor) -> "BlockAttention":
        from torch.nn.attention.flex_attention import create_block_mask

        def may_attend(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query - key <= position_ids[row, query])

        rows, time = position_ids.shape
        return cls(create_block_mask(may_attend, rows, None, time, time, device=position_ids.device))

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        """All are (batch, heads, time, head width). Keys and values may have fewer heads."""
        from torch.nn.attention.flex_attention import flex_attention

        needs_compiling = q.is_cuda and not torch.compiler.is_compiling()
        attend: Any = always_compiled(flex_attention) if needs_compiling else flex_attention
        is_grouped = q.shape[1] != k.shape[1]
        return attend(q.to(v.dtype), k.to(v.dtype), v, block_mask=self.mask, scale=scale, enable_gqa=is_grouped)


@never_compiled
def block_attention(position_ids: Tensor, head_width: int) -> BlockAttention | None:
    """Attention by blocks, or None where the dense mask is to be used."""
    is_worth_it = position_ids.is_cuda and position_ids.shape[1] >= SHORTEST_FOR_BLOCKS
    if not is_worth_it or not torch.is_grad_enabled() or not torch.is_autocast_enabled("cuda"):
        return None
    works = blocks_agree_with_dense(position_ids.device, torch.get_autocast_dtype("cuda"), head_width)
    return BlockAttention.of(position_ids) if works else None


@functools.cache
def blocks_agree_with_dense(device: torch.device, dtype: torch.dtype, head_width: int) -> bool:
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randn(4, 1, TRIAL_HEADS, SHORTEST_FOR_BLOCKS, head_width, generator=generator).to(device, dtype)
    position_ids = torch.arange(SHORTEST_FOR_BLOCKS, device=device)[None] % TRIAL_EXAMPLE_LENGTH

    def output_and_gradients(attend: Callable[..., Tensor]) -> list[Tensor]:
        inputs = [each.clone().requires_grad_() for each in drawn[:3]]
        output = attend(*inputs)
        return [output, *torch.autograd.grad(output, inputs, drawn[3])]

    dense = functools.partial(F.scaled_dot_product_attention, attn_mask=dense_mask(position_ids))
    return agrees_with_plain(
        "Attention that skips other examples",
        fast=lambda: output_and_gradients(BlockAttention.of(position_ids)),
        plain=lambda: output_and_gradients(dense),
        tolerance=TOLERANCE,
    )
