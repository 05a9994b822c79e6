"""Giving a transformers model its attention mask ready made.

Left to itself it looks at the positions for packed examples, which waits for the GPU in each forward pass, and it
knows only dense masks.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

#: From queries, keys, values and a scale to the values' mixture.
Attend = Callable[[Tensor, Tensor, Tensor, float | None], Tensor]


def dense_mask(position_ids: Tensor) -> Tensor:
    """(batch, 1, time, time). A token may look back as far as its position, which is to the start of its example."""
    columns = torch.arange(position_ids.shape[1], device=position_ids.device)
    distance = columns[:, None] - columns
    return (distance >= 0) & (distance <= position_ids[:, None, :, None])


class ReadyMasks:
    def __init__(self, packed_attention: Callable[[Tensor | None, torch.device], Attend | None] | None = None) -> None:
        """Given any positions in packed rows and the device, `packed_attention` may offer a quicker way."""
        self._packed_attention = packed_attention
        _extend_attention()

    def arguments(self, position_ids: Tensor | None, device: torch.device) -> dict[str, Any]:
        """The keywords for the model's call.

        It hands on any mask of four axes as it is, and keywords that it does not know.
        An empty mask stands for plain causal attention. The mask is always a tensor, since many models look at it.
        """
        attend = None if self._packed_attention is None else self._packed_attention(position_ids, device)
        if attend is not None:
            return attending_by(attend, device)
        return {"attention_mask": _no_mask(device) if position_ids is None else dense_mask(position_ids)}


def attending_by(attend: Attend, device: torch.device) -> dict[str, Any]:
    """The keywords that have a model call `attend` in each layer, in their order."""
    _extend_attention()
    return {"attention_mask": _no_mask(device), "packed_attention": attend}


def _no_mask(device: torch.device) -> Tensor:
    return torch.empty(0, 0, 0, 0, dtype=torch.bool, device=device)


@functools.cache
def _extend_attention() -> None:
    """Teach transformers' usual attention the empty mask and `packed_attention`. It treats other calls as before."""
    from transformers import AttentionInterface

    usual = AttentionInterface()["sdpa"]

    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **options: Any) -> Any:
        if packed_attention := options.get("packed_attention"):
            return packed_attention(q, k, v, options.get("scaling")).transpose(1, 2).contiguous(), None
        is_given = attention_mask is not None and attention_mask.numel() > 0
        return usual(module, q, k, v, attention_mask if is_given else None, **options)

    AttentionInterface.register("sdpa", attend)
