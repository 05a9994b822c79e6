"""Finding out by experiment what a transformers model does, since there are hundreds of them and no list stays true."""

import torch
from torch import Tensor, nn

from accel_trainer.tasks.lm.models.head import LogitSoftcap

SMALL, HUGE = 2.0**-10, 2.0**20


def _tokens(model: nn.Module, count: int, first: int = 1) -> Tensor:
    vocabulary = model.get_input_embeddings().num_embeddings  # type: ignore[operator]
    return (torch.arange(first, first + count)[None] * 7) % vocabulary


@torch.no_grad()
def squash_of(model: nn.Module) -> LogitSoftcap | None:
    """How the logits follow from the output layer's result, or None if that is not a way that the fused loss knows."""
    head = model.get_output_embeddings()  # type: ignore[operator]
    if type(head) is not nn.Linear:
        return None
    given = torch.linspace(-60, 60, 3 * len(head.weight)).view(1, 3, -1)
    given[0, 0, :2] = torch.tensor([SMALL, HUGE])
    try:
        with head.register_forward_hook(lambda module, inputs, output: given.clone().view_as(output)):
            logits = model(_tokens(model, 3), use_cache=False).logits
        with head.register_forward_pre_hook(lambda module, inputs: inputs[0][:, :0]):
            model(_tokens(model, 3), use_cache=False)
    except (RuntimeError, IndexError, ValueError):
        return None
    scale, top = float(logits[0, 0, 0]) / SMALL, float(logits[0, 0, 1])
    squash = LogitSoftcap(1.0 if abs(scale - 1) < 1e-6 else scale, top if top < 0.5 * scale * HUGE else None)
    return squash if logits.shape == given.shape and torch.allclose(logits, squash(given), 1e-5, 1e-5) else None


@torch.no_grad()
def keeps_examples_apart(model: nn.Module) -> bool:
    """Whether positions that begin again at 0 give an example the logits that it has alone."""
    first, second = _tokens(model, 5), _tokens(model, 3, first=9)
    positions = torch.cat([torch.arange(5), torch.arange(3)])[None]
    alone = model(second, use_cache=False).logits.log_softmax(-1)
    try:
        packed = model(torch.cat([first, second], 1), position_ids=positions, use_cache=False).logits[:, 5:]
    except (TypeError, ValueError, RuntimeError):
        return False
    return bool((packed.log_softmax(-1) - alone).abs().max() <= 3e-4 * alone.std(-1).mean())
