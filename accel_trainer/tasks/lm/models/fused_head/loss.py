"""The output layer and its loss as one operation, which never holds all the logits. tiles.py has the maths.

The cost is in matrix products the size of the logits:

                                        no gradient    frozen layer    trained layer
    the mean loss                       1              2               3
    each target's log-probability       1              2               4

Gradients are formed in the forward pass where that can be done, and the backward pass just scales them. It cannot be
done for a trained layer's log-probabilities: its gradient sums over the targets, with weights that only the backward
pass brings. There the logits are computed twice.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_trainer import never_compiled
from accel_trainer.tasks.lm.data.packing import IGNORED
from accel_trainer.tasks.lm.models.fused_head.compiled import quickest_losses
from accel_trainer.tasks.lm.models.fused_head.tiles import Gradients, Layer, LogitSoftcap, add_weighted_gradients

PLAIN_VOCABULARY = 2048  # Up to this, the logits are no larger than the other activations.
NO_SOFTCAP = LogitSoftcap()


def mean_cross_entropy(
    hidden: Tensor, head: nn.Linear, targets: Tensor, scored: Tensor | None, softcap: LogitSoftcap = NO_SOFTCAP
) -> Tensor:
    """The mean loss of the targets that are not IGNORED, or 0 if there are none.

    `hidden` is (batch, time, width) and `targets` is (batch, time). `scored` lists the flat places of the targets
    that count, if not all do.
    """
    output = ScoredHead.of(hidden, head, targets, scored, softcap)
    if output.vocabulary <= PLAIN_VOCABULARY:
        total = F.cross_entropy(output.logits(), output.targets, reduction="sum")
    else:
        total = _in_chunks(_SummedLoss, output)
    return total / (output.targets != IGNORED).sum().clamp(min=1)


class ScoredHead(NamedTuple):
    """The output layer and its input at the targets that count, from which any score of them follows."""

    hidden: Tensor  # (targets, width), or the logits themselves if there is no `weight`.
    weight: Tensor | None  # (vocabulary, width)
    bias: Tensor | None
    softcap: LogitSoftcap
    targets: Tensor  # (targets,)

    @classmethod
    def of(
        cls, hidden: Tensor, head: nn.Linear, targets: Tensor, scored: Tensor | None, softcap: LogitSoftcap = NO_SOFTCAP
    ) -> Self:
        """It takes what `mean_cross_entropy` does."""
        hidden, targets = _scored_positions(hidden, targets, scored)
        return cls(hidden, head.weight, head.bias, softcap, targets)

    @classmethod
    def of_logits(cls, logits: Tensor, targets: Tensor, scored: Tensor | None) -> Self:
        """For a model that gives its `logits`, (batch, time, vocabulary)."""
        logits, targets = _scored_positions(logits, targets, scored)
        return cls(logits, None, None, NO_SOFTCAP, targets)

    @property
    def vocabulary(self) -> int:
        return self.hidden.shape[1] if self.weight is None else len(self.weight)

    def limited_to(self, vocabulary: int) -> Self:
        """The head without the rows with which a model pads its vocabulary."""
        if vocabulary >= self.vocabulary:
            return self
        if self.weight is None:
            return self._replace(hidden=self.hidden[:, :vocabulary])
        return self._replace(
            weight=self.weight[:vocabulary], bias=None if self.bias is None else self.bias[:vocabulary]
        )

    def at_temperature(self, temperature: float) -> Self:
        scale, cap = self.softcap
        return self._replace(softcap=LogitSoftcap(scale / temperature, None if cap is None else cap / temperature))

    def logits(self, rows: slice = slice(None)) -> Tensor:
        """(rows, vocabulary), in fp32."""
        hidden = self.hidden[rows]
        if self.weight is None:
            return self.softcap(hidden.float())
        return self.softcap(F.linear(hidden, self.weight.to(_product_type(hidden)), self.bias).float())

    def log_probs(self) -> Tensor:
        """The log-probability of each target, (targets,), in fp32."""
        if self.weight is None or self.vocabulary <= PLAIN_VOCABULARY:
            return -F.cross_entropy(self.logits(), self.targets, reduction="none")
        return -_in_chunks(_EachLoss, self)


#: What an objective makes of a model's output. It is called within the model's forward pass.
Score = Callable[[ScoredHead], Tensor]


def mean_cross_entropy_of_logits(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean loss, for a model that gives its `logits`, (batch, time, vocabulary)."""
    total = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
    return total / (targets != IGNORED).sum().clamp(min=1)


def _scored_positions(hidden: Tensor, targets: Tensor, scored: Tensor | None) -> tuple[Tensor, Tensor]:
    hidden = hidden.flatten(0, 1)
    targets = targets.flatten()
    return (hidden, targets) if scored is None else (hidden[scored], targets[scored])


def _product_type(hidden: Tensor) -> torch.dtype:
    device = hidden.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype


@never_compiled  # It would unroll the loops, and keep every chunk.
def _in_chunks(function: type[torch.autograd.Function], head: ScoredHead) -> Tensor:
    dtype = _product_type(head.hidden)
    inputs = (head.hidden, head.weight, head.bias)
    # Asked here, because inside an autograd function the gradient mode is always off.
    needed = [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in inputs]
    with torch.autocast(head.hidden.device.type, enabled=False):
        return function.apply(*inputs, head.targets, head.softcap, dtype, needed)


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        softcap: LogitSoftcap,
        dtype: torch.dtype,
        needed: list[bool],  # Which of the first three want a gradient.
    ) -> Tensor:
        gradients = Gradients.zeros((hidden, weight, bias), needed)
        context.gradients = gradients
        layer = Layer.cast(weight, bias, softcap, dtype)
        total = hidden.new_zeros((), dtype=torch.float32)
        losses_of = quickest_losses(layer, hidden, gradients)
        for rows in layer.chunks(len(hidden)):
            total += losses_of(hidden[rows], targets[rows], gradients.of_rows(rows)).losses.sum()
        return total

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        scaled = [None if gradient is None else gradient.mul_(outer) for gradient in context.gradients]
        context.gradients = None  # Autograd takes over a gradient that nothing else holds, and copies any other.
        return *scaled, None, None, None, None


class _EachLoss(torch.autograd.Function):
    """The loss at each position, (positions,)."""

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        softcap: LogitSoftcap,
        dtype: torch.dtype,
        needed: list[bool],
    ) -> Tensor:
        hidden_needs_one, *layer_needs = needed
        layer_is_frozen = not any(layer_needs)
        gradients = Gradients.zeros((hidden, None, None), (hidden_needs_one and layer_is_frozen, False, False))
        layer = Layer.cast(weight, bias, softcap, dtype)
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        log_sum_exp = torch.empty_like(losses)
        losses_of = quickest_losses(layer, hidden, gradients)
        for rows in layer.chunks(len(hidden)):
            losses[rows], log_sum_exp[rows] = losses_of(hidden[rows], targets[rows], gradients.of_rows(rows))

        context.layer_is_frozen = layer_is_frozen
        if layer_is_frozen:
            context.save_for_backward(gradients.hidden)
        else:
            context.save_for_backward(hidden, weight, bias, targets, log_sum_exp)
            context.softcap = softcap
            context.dtype = dtype
        return losses

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if context.layer_is_frozen:
            (of_hidden,) = context.saved_tensors
            return of_hidden * outer[:, None], None, None, None, None, None, None

        hidden, weight, bias, targets, log_sum_exp = context.saved_tensors
        gradients = Gradients.zeros((hidden, weight, bias), context.needs_input_grad[:3])
        layer = Layer.cast(weight, bias, context.softcap, context.dtype)
        with torch.autocast(hidden.device.type, enabled=False):
            for rows in layer.chunks(len(hidden)):
                add_weighted_gradients(
                    hidden[rows], targets[rows], layer, gradients.of_rows(rows), log_sum_exp[rows], outer[rows]
                )
        return *gradients, None, None, None, None
