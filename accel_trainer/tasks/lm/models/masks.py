"""Giving a transformers model its attention mask ready made.

Left to itself it looks at the positions for packed examples, which waits for the GPU in each forward pass, and it
knows only dense masks.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from accel_trainer.tasks.lm.models.attention import BlockAttention, block_attention, dense_mask


class ReadyMasks:
    def __init__(self, head_width: int | None) -> None:
        """With no `head_width`, masks are always dense."""
        self._head_width = head_width
        _extend_attention()

    def of(self, position_ids: Tensor | None, device: torch.device) -> Any:
        """transformers hands on any mask of four axes as it is. An empty one stands for plain causal attention."""
        if position_ids is None:
            return torch.empty(0, 0, 0, 0, dtype=torch.bool, device=device)
        blocks = block_attention(position_ids, self._head_width) if self._head_width else None
        return dense_mask(position_ids) if blocks is None else blocks.mask


@functools.cache
def _extend_attention() -> None:
    """Teach transformers' usual attention those two further kinds of mask. It treats all others as before."""
    from transformers import AttentionInterface

    usual = AttentionInterface()["sdpa"]

    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any) -> Any:
        if attention_mask is None or isinstance(attention_mask, Tensor):
            is_given = attention_mask is not None and attention_mask.numel() > 0
            return usual(module, q, k, v, attention_mask if is_given else None, **options)
        mixed = BlockAttention(attention_mask)(q, k, v, options.get("scaling"))
        return mixed.transpose(1, 2).contiguous(), None

    AttentionInterface.register("sdpa", attend)
