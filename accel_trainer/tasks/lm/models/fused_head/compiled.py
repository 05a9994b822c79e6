"""A chunk's losses and gradients on a GPU: tiles.py's maths, with all the elementwise work in one kernel.

There the time goes in passes over the logits. The vocabulary is padded, because the quick matrix kernels need it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_trainer import agrees_with_plain, always_compiled
from accel_trainer.tasks.lm.data.packing import IGNORED
from accel_trainer.tasks.lm.models.fused_head import tiles
from accel_trainer.tasks.lm.models.fused_head.tiles import (
    FP16_HEADROOM,
    ChunkLosses,
    Gradients,
    Layer,
    LogitSoftcap,
    add_product,
)

FEWEST_LOGITS = 2**26  # With fewer, compiling would not pay.
VOCABULARY_MULTIPLE = 64
TRIAL_ROWS = 320
TRIAL_VOCABULARY = 30_001
TRIAL_WIDTH = 64
TOLERANCE = 0.01

#: From a chunk's hidden states and targets. It adds to the gradients.
LossesOfChunk = Callable[[Tensor, Tensor, Gradients], ChunkLosses]


def quickest_losses(layer: Layer, hidden: Tensor, gradients: Gradients) -> LossesOfChunk:
    would_pay = hidden.is_cuda and gradients.wanted and len(hidden) * len(layer.weight) >= FEWEST_LOGITS
    if would_pay and compiled_agrees_with_plain(hidden.device, layer.dtype, layer.softcap):
        return CompiledLosses(layer)
    return _plain_losses(layer)


def _plain_losses(layer: Layer) -> LossesOfChunk:
    return lambda hidden, targets, gradients: tiles.chunk_losses(hidden, targets, layer, gradients)


class CompiledLosses:
    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.vocabulary = len(layer.weight)
        padding = -self.vocabulary % VOCABULARY_MULTIPLE
        weight = layer.weight.to(layer.dtype)
        self.weight = F.pad(weight, (0, 0, 0, padding)) if padding else weight
        self.bias = None if layer.bias is None else F.pad(layer.bias, (0, padding))

    def __call__(self, hidden: Tensor, targets: Tensor, gradients: Gradients) -> ChunkLosses:
        x = hidden.to(self.layer.dtype)
        outputs = F.linear(x, self.weight, self.bias)
        kernel = always_compiled(_elementwise, dynamic=True)
        losses, log_sum_exp, g = kernel(outputs, targets, self.vocabulary, *self.layer.softcap)
        if gradients.bias is not None:
            gradients.bias.add_(g.sum(0, dtype=torch.float32)[: self.vocabulary])
        if gradients.hidden is not None:
            add_product(gradients.hidden, g, self.weight, factor=1)
        if gradients.weight is not None:
            headroom = FP16_HEADROOM if x.dtype == torch.float16 else 1
            gradients.weight.add_((g.T @ (x / headroom))[: self.vocabulary], alpha=headroom)
        return ChunkLosses(losses, log_sum_exp)


def _elementwise(
    outputs: Tensor, targets: Tensor, vocabulary: int, scale: float, cap: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The work from u, (rows, padded vocabulary), to the losses, logsumexp(z) and g."""
    softcap = LogitSoftcap(scale, cap)
    columns = torch.arange(outputs.shape[1], device=outputs.device)
    is_target = columns == targets[:, None]
    counted = targets != IGNORED

    capped = softcap(outputs.float())
    logits = capped.where(columns < vocabulary, -math.inf)
    log_sum_exp = logits.logsumexp(1)
    losses = (log_sum_exp - logits.where(is_target, 0).sum(1)) * counted

    g = ((logits - log_sum_exp[:, None]).exp() - is_target.float()) * (scale * counted[:, None])
    cap_derivative = softcap.cap_derivative(capped)
    if cap_derivative is not None:
        g = g * cap_derivative
    return losses, log_sum_exp, g.to(outputs.dtype)


@functools.cache
def compiled_agrees_with_plain(device: torch.device, dtype: torch.dtype, softcap: LogitSoftcap) -> bool:
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(TRIAL_ROWS, TRIAL_WIDTH, generator=generator).to(device)
    weight = torch.randn(TRIAL_VOCABULARY, TRIAL_WIDTH, generator=generator).to(device) / TRIAL_WIDTH**0.5
    bias = torch.randn(TRIAL_VOCABULARY, generator=generator).to(device)
    targets = torch.randint(TRIAL_VOCABULARY, (TRIAL_ROWS,), generator=generator).to(device)
    targets[0] = IGNORED
    layer = Layer.cast(weight, bias, softcap, dtype)

    def results(losses_of: LossesOfChunk) -> list[Any]:
        gradients = Gradients.zeros((hidden, weight, bias), needed=(True, True, True))
        return [*losses_of(hidden, targets, gradients), *gradients]

    return agrees_with_plain(
        "The compiled loss", lambda: results(CompiledLosses(layer)), lambda: results(_plain_losses(layer)), TOLERANCE
    )
