"""Giving a transformers model the fused loss, with no change to its modules or their names."""

import functools
from typing import Any, cast

from torch import Tensor, nn

from accel_trainer.hf.attention import Attend, ReadyMasks, attending_by
from accel_trainer.tasks.lm.models.fused_head.loss import (
    Score,
    ScoredHead,
    mean_cross_entropy,
    mean_cross_entropy_of_logits,
)
from accel_trainer.tasks.lm.models.fused_head.tiles import LogitSoftcap
from accel_trainer.tasks.lm.models.pretrained.lora import Lora


class _HeadBypass:
    """While it is on, takes the output layer's input and leaves the layer nothing to do."""

    def __init__(self) -> None:
        self.on = False
        self.hidden: Tensor | None = None  # (batch, time, width)

    def before_head(self, head: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
        if not self.on:
            return None
        hidden = inputs[0]
        self.hidden = hidden
        return hidden[:, :0].detach()


def accept_targets(
    model: Any, softcap: LogitSoftcap | None, has_router: bool, lora: Lora | None, masks: ReadyMasks | None
) -> None:
    """Let the model also be called with a batch's `targets`, for its mean `loss` and any `router_loss`.

    With a `score`, what that gives takes the place of both, as `scores`. Any `attend` takes that of its attention.

    The loss is part of the forward pass, because that is what DDP watches and where FSDP has the weights unsharded.
    A `softcap` of None means that the fused loss cannot serve this model, whose own logits are then used.
    """
    plain_forward = model.forward
    output_layer = model.get_output_embeddings()
    bypass = _HeadBypass()

    @functools.wraps(plain_forward)
    def forward(
        *inputs: Any,
        targets: Tensor | None = None,
        scored: Tensor | None = None,
        score: Score | None = None,
        attend: Attend | None = None,
        **options: Any,
    ) -> Any:
        if targets is None:
            return plain_forward(*inputs, **options)
        if has_router:
            options["output_router_logits"] = model.training
        if attend is not None:
            options |= attending_by(attend, targets.device)
        elif masks is not None:
            options |= masks.arguments(options.get("position_ids"), targets.device)
        bypass.on = True
        try:
            # With a cache, transformers would not look for packed examples, and they would attend to each other.
            output = plain_forward(*inputs, use_cache=False, **options)
            hidden = bypass.hidden
        finally:
            bypass.on = False
            bypass.hidden = None

        if softcap is None or hidden is None:
            if score is not None:
                return {"scores": score(ScoredHead.of_logits(output.logits, targets, scored))}
            loss = mean_cross_entropy_of_logits(output.logits, targets)
        else:
            head = output_layer
            if lora is not None:
                linear = lora.linear_head(hidden)
                hidden = linear.input
                head = cast(nn.Linear, linear)  # The loss reads only its weight and bias.
            if score is not None:
                return {"scores": score(ScoredHead.of(hidden, head, targets, scored, softcap))}
            loss = mean_cross_entropy(hidden, head, targets, scored, softcap)

        router_loss = output.get("aux_loss")
        if model.training and isinstance(router_loss, Tensor):
            return {"loss": loss, "router_loss": router_loss}
        return {"loss": loss}

    model.forward = forward
    if softcap is not None:
        output_layer.register_forward_pre_hook(bypass.before_head)
