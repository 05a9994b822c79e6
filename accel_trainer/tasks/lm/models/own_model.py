"""Calling a user's language model, and finding out which labels it expects."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from accel_trainer import UsageError
from accel_trainer.tasks.lm.data.packing import IGNORED, TextBatch

Call = Callable[[nn.Module, Tensor, Tensor], Any]


def caller(model: nn.Module) -> Call:
    """Labels go by keyword if they can, since a transformers model's second argument is the attention mask."""
    return _by_keyword if "labels" in inspect.signature(model.forward).parameters else _by_position


def _by_keyword(model: nn.Module, input_ids: Tensor, labels: Tensor) -> Any:
    return model(input_ids, labels=labels)


def _by_position(model: nn.Module, input_ids: Tensor, labels: Tensor) -> Any:
    return model(input_ids, labels)


def arguments(batch: TextBatch, shifted: bool, filler: int) -> tuple[Tensor, Tensor]:
    """A model that shifts its labels gets one token more, so that it scores the same ones."""
    inputs, targets = batch["input_ids"], batch["targets"]
    if shifted:
        return inputs, targets
    last = targets[:, -1:].where(targets[:, -1:] != IGNORED, filler)
    return torch.cat([inputs, last], 1), torch.cat([inputs[:, :1], targets], 1)


def mean_loss(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else None
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise UsageError(
            "--model.name: the model must take (input_ids, labels) and return a mapping with a mean `loss`."
        )
    return loss


def expects_shifted_labels(model: nn.Module, vocab_size: int, context: int) -> bool:
    """A model that shifts the labels itself never looks at the first one. The wrong guess would train on nonsense."""
    call = caller(model.eval())
    input_ids = torch.arange(context)[None] % vocab_size

    def response(changed: int | None) -> Tensor:
        labels = input_ids.clone()
        if changed is not None:
            labels[0, changed] = (labels[0, changed] + 1) % vocab_size
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            loss = mean_loss(call(model, input_ids, labels))
            # Gradients as well, because under an output layer that starts at zero every label has the same loss.
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            gradients = torch.autograd.grad(loss, trained, allow_unused=True) if loss.requires_grad else ()
        return torch.cat([value.detach().to_dense().flatten() for value in (loss, *gradients) if value is not None])

    plain, first, last = response(None), response(0), response(-1)
    first_matters, last_matters = ((other - plain).nan_to_num().abs().max().item() for other in (first, last))
    return not last_matters or first_matters > 1e-3 * last_matters
