"""Attention within the examples of a packed row.

A dense mask rules out the quickest kernels and skips nothing. On a GPU, torch's flex_attention skips the blocks that
lie between two examples. It has no backward pass on a CPU, so it is first compared with the dense mask.
On a CPU, each example attends by itself.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_trainer import agrees_with_plain, always_compiled, never_compiled, on_gpu
from accel_trainer.hf.attention import Attend, dense_mask
from accel_trainer.tasks.lm.data.packing import Segments, SharedPrompts

SHORTEST_FOR_BLOCKS = 1024  # In shorter rows there is little to skip.
SHORTEST_BY_EXAMPLE = 128  # In shorter rows a call for each example costs more than it saves.
LONGEST_FOR_PLAIN_PRODUCTS = 640  # They keep a weight for each pair of tokens.
# oneDNN makes kernels for each length, and few are kept. With more lengths than this in a batch, they are rounded up.
MOST_LENGTHS = 8
LENGTH_MULTIPLE = 32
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


@dataclass(frozen=True)
class AttentionByExample:
    lengths: list[int] | None  # Of the examples in all rows, in order. None if each row is one.

    @classmethod
    def of(cls, position_ids: Tensor | None) -> "AttentionByExample":
        if position_ids is None:
            return cls(None)
        starts = (position_ids.flatten() == 0).nonzero()[:, 0]
        return cls(starts.diff(append=torch.tensor([position_ids.numel()])).tolist())

    @never_compiled  # Each batch has other lengths.
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        """All are (batch, heads, time, head width). Keys and values may have fewer heads."""
        rows, _, time, width = q.shape
        scale = width**-0.5 if scale is None else scale
        if self.lengths is None:
            groups = [each.split(max(1, LONGEST_FOR_PLAIN_PRODUCTS // time)) for each in (q, k, v)]
            return torch.cat([_attend_causally(scale, 1, *group) for group in zip(*groups, strict=True)])
        multiple = LENGTH_MULTIPLE if len(set(self.lengths)) > MOST_LENGTHS else 1
        in_one_row = [each.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for each in (q, k, v)]
        examples = zip(*(each.split(self.lengths, 2) for each in in_one_row), strict=True)
        mixed = torch.cat([_attend_causally(scale, multiple, *example).transpose(1, 2) for example in examples], 1)
        return mixed.view(rows, time, *mixed.shape[2:]).transpose(1, 2)


def _attend_causally(scale: float, multiple: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """All are (batch, heads, time, head width). For plain products, the time is padded to that multiple."""
    if v.dtype != torch.bfloat16 or v.shape[2] > LONGEST_FOR_PLAIN_PRODUCTS:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    time = q.shape[2]
    if padding := -time % multiple:
        return _attend_causally(scale, 1, *(F.pad(each, (0, 0, 0, padding)) for each in (q, k, v)))[:, :, :time]
    return _by_plain_products(q, k, v, torch.full((1, 1, time, time), -torch.inf).triu_(1), scale)


def _by_plain_products(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    """All are (batch, heads, time, head width), but `mask`, which is added to the scores of each head."""
    with torch.autocast("cpu", enabled=False):
        mixed = _PlainAttention.apply(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), mask, scale)
    return mixed.unflatten(0, q.shape[:2])


class _PlainAttention(torch.autograd.Function):
    """Attention as plain matrix products, which in bf16 on a CPU are quicker than torch's fused kernel.

    All are (heads, time, head width). The scores are in fp32, since some models' are too large for bf16.
    """

    @staticmethod
    def forward(context: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
        heads, time, width = q.shape
        q = q.reshape(len(k), -1, width)  # The heads that share keys become one long matrix.
        scores = torch.bmm(q.float() * scale, k.float().mT)
        scores.view(len(mask), -1, *mask.shape[2:]).add_(mask)
        weights = scores.softmax(-1).to(v.dtype)
        context.save_for_backward(q.to(v.dtype), k.to(v.dtype), v, weights)
        context.scale = scale
        return torch.bmm(weights, v).view(heads, time, -1)

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        q, k, v, weights = context.saved_tensors
        heads, time, width = outer.shape
        outer = outer.reshape(len(k), -1, width)
        of_scores = torch.ops.aten._softmax_backward_data(torch.bmm(outer, v.mT), weights, -1, weights.dtype)  # noqa: SLF001
        of_q = torch.bmm(of_scores, k).mul_(context.scale).view(heads, time, -1)
        of_k = torch.bmm(of_scores.mT, q).mul_(context.scale)
        return of_q, of_k, torch.bmm(weights.mT, outer), None, None


class SharedPromptAttention:
    """Each prompt attends to itself, and each reply to its prompt and to itself. Only keys and values are copied."""

    def __init__(self, layout: SharedPrompts) -> None:
        self.layout = layout
        self._masks: list[Tensor] = []  # Made once for all layers.

    @never_compiled  # Each batch has other lengths.
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        """All are (1, heads, time, head width). Keys and values may have fewer heads."""
        if on_gpu(q):  # With a mask, its quick kernel takes no shared keys.
            k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
        q, k, v = (each[0].transpose(0, 1).to(v.dtype) for each in (q, k, v))
        self._masks = self._masks or [_mask_of(segments, v.dtype) for segments in self.layout["segments"]]
        mixed = []
        for segments, mask in zip(self.layout["segments"], self._masks, strict=True):
            inputs = _taken(q, segments["queries"]), _taken(k, segments["keys"]), _taken(v, segments["keys"])
            if not on_gpu(q) and v.dtype == torch.bfloat16 and mask.shape[3] <= LONGEST_FOR_PLAIN_PRODUCTS:
                output = _by_plain_products(*inputs, mask, q.shape[2] ** -0.5 if scale is None else scale)
            else:
                output = F.scaled_dot_product_attention(*inputs, mask, scale=scale, enable_gqa=True)
            mixed.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(mixed).index_select(0, self.layout["places"]).transpose(0, 1)[None]


def _taken(by_token: Tensor, places: Tensor) -> Tensor:
    """From (time, heads, head width) and (segments, length) to (segments, heads, length, head width)."""
    return by_token.index_select(0, places.flatten()).unflatten(0, places.shape).transpose(1, 2)


def _mask_of(segments: Segments, dtype: torch.dtype) -> Tensor:
    """(segments, 1, queries, keys), to be added to the scores."""
    past = segments["past"]
    queries, keys = (
        torch.arange(each.shape[1], device=past.device) for each in (segments["queries"], segments["keys"])
    )
    is_ahead = keys > past[:, None, None, None] + queries[:, None]
    return torch.where(is_ahead, -torch.inf, 0.0).to(dtype)


def quickest_attention(position_ids: Tensor | None, device: torch.device, head_width: int) -> Attend | None:
    """None where torch's own attention is to be used, with a dense mask if rows are packed."""
    if device.type == "cpu":
        return None if torch.compiler.is_compiling() else _attention_by_example(position_ids)
    if position_ids is None or position_ids.shape[1] < SHORTEST_FOR_BLOCKS:
        return None
    return _block_attention(position_ids, head_width)


def _attention_by_example(position_ids: Tensor | None) -> AttentionByExample | None:
    if position_ids is None:
        is_worth_it = torch.is_grad_enabled() and torch.is_autocast_enabled("cpu")
    else:
        is_worth_it = position_ids.shape[1] >= SHORTEST_BY_EXAMPLE
    is_planned = on_gpu(torch.empty(0))  # The CPU then stands for a GPU.
    return AttentionByExample.of(position_ids) if is_worth_it and not is_planned else None


@never_compiled
def _block_attention(position_ids: Tensor, head_width: int) -> BlockAttention | None:
    if not torch.is_grad_enabled() or not torch.is_autocast_enabled("cuda"):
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
