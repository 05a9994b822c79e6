"""The output layer and its loss as one operation, which never holds all the logits."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_trainer.tasks.lm.data.packing import IGNORED

PLAIN_VOCABULARY = 2048  # Up to this, the logits are no larger than the other activations.
CPU_LOGITS, GPU_LOGITS = 2**24, 2**27  # Held at a time.
CPU_TILE = 1024  # Columns, so that a tile goes from the product to its exponential without leaving the cache.
FP16_HEADROOM = 64  # The weight gradient sums over rows before the loss scale has had any say.


class Squash(NamedTuple):
    """What a model does after its output layer: cap * tanh(scale * logits / cap), or just the scaling."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else self.cap * (logits / self.cap).tanh()


PLAIN = Squash()


def mean_cross_entropy(
    hidden: Tensor, head: nn.Linear, targets: Tensor, scored: Tensor | None, squash: Squash = PLAIN
) -> Tensor:
    """`hidden` is (batch, time, width). `scored` lists the flat places of the targets that count, if not all do."""
    hidden, targets = hidden.flatten(0, 1), targets.flatten()
    if scored is not None:
        hidden, targets = hidden[scored], targets[scored]
    if len(head.weight) <= PLAIN_VOCABULARY:
        total = F.cross_entropy(squash(F.linear(hidden, head.weight, head.bias).float()), targets, reduction="sum")
    else:
        total = _chunked(hidden, head.weight, head.bias, targets, squash)
    return total / (targets != IGNORED).sum().clamp(min=1)


@torch.compiler.disable  # It would unroll the loops, and keep every chunk.
def _chunked(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, squash: Squash) -> Tensor:
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    with torch.autocast(device, enabled=False):
        return _ChunkedLoss.apply(hidden, weight, bias, targets, squash, dtype, torch.is_grad_enabled())


class _ChunkedLoss(torch.autograd.Function):
    """The summed loss. Its gradients are formed in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        squash: Squash,
        dtype: torch.dtype,
        with_gradients: bool,
    ) -> Tensor:
        wanted = [with_gradients and needed for needed in context.needs_input_grad[:3]]
        to_hidden, to_weight, to_bias = context.gradients = [
            torch.zeros_like(tensor, dtype=torch.float32) if tensor is not None and needed else None
            for tensor, needed in zip((hidden, weight, bias), wanted, strict=True)
        ]
        vocabulary, total = len(weight), hidden.new_zeros((), dtype=torch.float32)
        width, budget = (vocabulary, GPU_LOGITS) if hidden.is_cuda else (CPU_TILE, CPU_LOGITS)
        tiles = [slice(start, start + width) for start in range(0, vocabulary, width)]
        height, headroom = max(256, budget // vocabulary // 64 * 64), FP16_HEADROOM if dtype == torch.float16 else 1
        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)

        for rows in (slice(start, start + height) for start in range(0, len(hidden), height)):
            x, counted, labels = hidden[rows].to(dtype), targets[rows] != IGNORED, targets[rows].clamp(min=0)
            held, peaks, sums, picked = [], [], [], []
            # Each row's target, as a tile and a column in it.
            homes = labels // width == torch.arange(len(tiles), device=x.device)[:, None]
            columns = (labels % width).where(homes, 0)[..., None]
            for tile, column in zip(tiles, columns, strict=True):
                logits = squash(F.linear(x, weight[tile], None if bias is None else bias[tile]).float())
                slope = None if squash.cap is None else 1 - (logits / squash.cap).square()
                picked.append(logits.gather(1, column)[:, 0])
                peaks.append(logits.amax(1))
                sums.append(logits.sub_(peaks[-1][:, None]).exp_().sum(1))
                held += [(logits, slope)] if any(wanted) else []
            peak = torch.stack(peaks)
            normaliser = (peak + torch.stack(sums).log()).logsumexp(0)
            total += ((normaliser - torch.stack(picked).where(homes, 0).sum(0)) * counted).sum()

            # The gradient of the logits is softmax - onehot, times the slope of the squashing.
            factor = counted * squash.scale
            shares, ones, small = (peak - normaliser).exp() * factor, homes * -factor, x / headroom
            for index, (exponentials, slope) in enumerate(held):
                gradient = exponentials.mul_(shares[index, :, None]).scatter_add_(
                    1, columns[index], ones[index, :, None]
                )
                gradient, tile = gradient if slope is None else gradient.mul_(slope), tiles[index]
                if to_bias is not None:
                    to_bias[tile] += gradient.sum(0)
                gradient = gradient.to(dtype)
                if to_hidden is not None:
                    _add_product(to_hidden[rows], gradient, weight[tile], 1)
                if to_weight is not None:
                    _add_product(to_weight[tile], gradient.T, small, headroom)
        return total

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        gradients, context.gradients = context.gradients, None
        return *(None if gradient is None else gradient.mul_(outer) for gradient in gradients), None, None, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor, factor: float) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right, alpha=factor)
    else:
        total.add_(left @ right, alpha=factor)
