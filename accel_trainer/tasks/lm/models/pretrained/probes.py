"""Finding out by experiment what a transformers model does, since there are hundreds of them and no list stays true."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_trainer.hf.attention import Attend, ReadyMasks, dense_mask
from accel_trainer.tasks.lm.models.causality import Verdict, probe_logits, without_zero_weights
from accel_trainer.tasks.lm.models.fused_head.tiles import LogitSoftcap

# Outputs of the head that show the scale, where a cap is still a straight line, and the cap, where it is flat.
SMALL = 2.0**-10
HUGE = 2.0**20
SPREAD = 60  # The other outputs lie within this of zero, which is past any usual cap.
PROBE_LENGTH = 3
TOKEN_STRIDE = 7
PACKING_TOLERANCE = 3e-4  # Of the log-probabilities, as a share of their standard deviation.


class Behaviour(NamedTuple):
    causality: Verdict
    keeps_examples_apart: bool
    takes_ready_masks: bool
    takes_packed_attention: bool
    softcap: LogitSoftcap | None


def probe(model: Any) -> Behaviour:
    """`model` must be in evaluation mode."""
    vocabulary = model.get_input_embeddings().num_embeddings
    with without_zero_weights(model):
        verdict = probe_logits(lambda input_ids: model(input_ids, use_cache=False).logits, vocabulary)
        packs = keeps_examples_apart(model)
        takes_masks = packs and takes_ready_masks(model, ReadyMasks())
        takes_attention = takes_masks and takes_ready_masks(model, ReadyMasks(_attention_by_a_dense_mask))
    return Behaviour(verdict, packs, takes_masks, takes_attention, find_softcap(model))


@torch.no_grad()
def find_softcap(model: Any) -> LogitSoftcap | None:
    """How the logits follow from the output layer's result, or None if that is not a way that the fused loss knows."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:  # A subclass may compute something else.
        return None
    vocabulary = len(head.weight)
    outputs = torch.linspace(-SPREAD, SPREAD, PROBE_LENGTH * vocabulary).view(1, PROBE_LENGTH, vocabulary)
    outputs[0, 0, 0] = SMALL
    outputs[0, 0, 1] = HUGE
    try:
        logits = _logits_if_head_gives(outputs, model, head)
        _run_without_head(model, head)
    except (RuntimeError, IndexError, ValueError):
        return None

    scale = float(logits[0, 0, 0]) / SMALL
    highest = float(logits[0, 0, 1])
    is_unscaled = abs(scale - 1) < 1e-6
    is_capped = highest < 0.5 * scale * HUGE
    softcap = LogitSoftcap(scale=1.0 if is_unscaled else scale, cap=highest if is_capped else None)
    if logits.shape == outputs.shape and torch.allclose(logits, softcap(outputs), rtol=1e-5, atol=1e-5):
        return softcap
    return None


def _logits_if_head_gives(outputs: Tensor, model: Any, head: nn.Linear) -> Tensor:
    with head.register_forward_hook(lambda module, inputs, output: outputs.clone().view_as(output)):
        return model(_some_tokens(model, PROBE_LENGTH), use_cache=False).logits


def _run_without_head(model: Any, head: nn.Linear) -> None:
    """Raises if the model cannot do with logits for no positions, which is what the fused loss leaves it."""
    with head.register_forward_pre_hook(lambda module, inputs: inputs[0][:, :0]):
        model(_some_tokens(model, PROBE_LENGTH), use_cache=False)


@torch.no_grad()
def keeps_examples_apart(model: Any) -> bool:
    """Whether positions that begin again at 0 give an example the logits that it has alone."""
    first = _some_tokens(model, count=5)
    second = _some_tokens(model, count=3, start=9)
    positions = torch.cat([torch.arange(first.shape[1]), torch.arange(second.shape[1])])[None]
    alone = model(second, use_cache=False).logits.log_softmax(-1)
    try:
        logits = model(torch.cat([first, second], 1), position_ids=positions, use_cache=False).logits
    except (TypeError, ValueError, RuntimeError):
        return False
    packed = logits[:, first.shape[1] :].log_softmax(-1)
    return bool((packed - alone).abs().max() <= PACKING_TOLERANCE * alone.std(-1).mean())


@torch.no_grad()
def takes_ready_masks(model: Any, masks: ReadyMasks) -> bool:
    """Whether `masks` give the logits that the model's own masks do, in a packed row and in a plain one."""
    tokens = _some_tokens(model, count=8)
    for positions in (None, torch.arange(8)[None] % 5):
        own = model(tokens, position_ids=positions, use_cache=False).logits
        try:
            ready = masks.arguments(positions, tokens.device)
            logits = model(tokens, position_ids=positions, use_cache=False, **ready).logits
        except Exception:  # It does something of its own with the mask.
            return False
        if not (logits - own).abs().max() <= PACKING_TOLERANCE * own.std(-1).mean():
            return False
    return True


def _attention_by_a_dense_mask(position_ids: Tensor | None, device: torch.device) -> Attend:
    """Attention that reaches the layers as the quick kinds do, which cannot all be tried here."""
    if position_ids is None:
        return lambda q, k, v, scale: F.scaled_dot_product_attention(
            q, k, v, None, 0, True, scale=scale, enable_gqa=True
        )
    mask = dense_mask(position_ids)
    return lambda q, k, v, scale: F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)


def _some_tokens(model: Any, count: int, start: int = 1) -> Tensor:
    """(1, count)"""
    vocabulary = model.get_input_embeddings().num_embeddings
    return (torch.arange(start, start + count)[None] * TOKEN_STRIDE) % vocabulary
