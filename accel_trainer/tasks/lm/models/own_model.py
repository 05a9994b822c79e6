"""The adapter of a user's own model: calling it, and finding out which labels it expects."""

import inspect
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from accel_trainer import ParameterGroup, UsageError, build_user_model
from accel_trainer.tasks.lm.data.packing import IGNORED, TextBatch
from accel_trainer.tasks.lm.generation.decoding import DecoderDecoding, Decoding, DecodingInStep, TransformersDecoding
from accel_trainer.tasks.lm.models import causality
from accel_trainer.tasks.lm.models.adapter import ModelAdapter, ModelLosses, once_built
from accel_trainer.tasks.lm.models.decoder import Decoder
from accel_trainer.tasks.lm.models.decoder_adapter import with_taps_apart

log = logging.getLogger(__name__)

NEGLIGIBLE_EFFECT = 1e-3  # Of changing the first label, as a share of that of changing the last.

#: Calls a model with its input_ids and labels.
Call = Callable[[nn.Module, Tensor, Tensor], Any]


class OwnModelAdapter(ModelAdapter):
    may_be_renamed = True  # The name is a place in the user's code, which may move.
    _call: Call | None = None  # Chosen before the model is wrapped, which hides its signature.

    def row_length(self) -> int:
        context = self.inputs.context
        if self._takes_shifted_labels:
            return context
        if context < 2:
            raise UsageError("--data.context must be at least 2 for a model that shifts its labels.")
        return context - 1  # `losses` adds one token.

    def build(self) -> nn.Module:
        remedy = "Give its attention a causal mask, pad convolutions on the left only, and check --model.labels."
        causality.require_causal(self._probe_causality(), self.config.model.name, remedy, self.inputs.mode)
        model = self._new_model()
        self._call = _call_for(model)
        return model

    def losses(self, model: nn.Module, batch: TextBatch) -> ModelLosses:
        return ModelLosses(self._loss(once_built(self._call), model, batch["input_ids"], batch["targets"]))

    def decoding(self, model: nn.Module, context: int, length: int) -> Decoding:
        """A factory may return a kind of model whose cache is known."""
        if isinstance(model, Decoder):
            return DecoderDecoding(model, context)
        if hasattr(model, "can_generate"):
            return TransformersDecoding(model, context)
        return UncachedDecoding(model, context)

    def parameter_groups(self, model: nn.Module, usual: list[ParameterGroup]) -> list[ParameterGroup]:
        """Set apart any taps, since the model may be made from the built-in decoder's parts."""
        return with_taps_apart(model, super().parameter_groups(model, usual))

    def _loss(self, call: Call, model: nn.Module, input_ids: Tensor, targets: Tensor) -> Tensor:
        labels = targets
        if not self._takes_shifted_labels:
            # A model that shifts its labels gets one token more, so that it scores the same ones.
            last_target = targets[:, -1:]
            last_input = last_target.where(last_target != IGNORED, self.inputs.tokenizer.filler)
            labels = torch.cat([input_ids[:, :1], targets], 1)
            input_ids = torch.cat([input_ids, last_input], 1)
        return _mean_loss(call(model, input_ids, labels))

    def _probe_causality(self) -> causality.Verdict:
        """Test on a spare copy, since a call may change a model's state."""
        with causality.fixed_randomness():
            row_length = self.row_length()
            spare = self._new_model().eval()
        mean_loss = partial(self._loss, _call_for(spare), spare)
        with causality.without_zero_weights(spare):
            for length in (min(causality.PROBE_LENGTH, row_length), row_length):
                # A model may take whole rows only, or run on a GPU only. A real fault shows again in training.
                with suppress(Exception):
                    return causality.probe_loss(mean_loss, self.inputs.tokenizer.size, length)
        return causality.Verdict.UNKNOWN

    def _new_model(self) -> nn.Module:
        inputs = self.inputs
        return build_user_model(self.config.model.name, vocab_size=inputs.tokenizer.size, context=inputs.context)

    @cached_property
    def _takes_shifted_labels(self) -> bool:
        """Whether its labels are the next tokens, and not a copy of the input."""
        if self.config.model.labels != "auto":
            return self.config.model.labels == "shifted"
        shifted = _expects_shifted_labels(self._new_model(), self.inputs.tokenizer.size, self.inputs.context)
        log.info("The model is given %s as labels.", "the next tokens" if shifted else "its input, which it shifts,")
        return shifted


class UncachedDecoding(DecodingInStep):
    def feed(self, input_ids: Tensor) -> Any:
        call = _call_for(self.model)
        return call(self.model, input_ids, input_ids)  # It may insist on labels, and any will do.


def _call_for(model: nn.Module) -> Call:
    """Labels go by keyword if they can, since a transformers model's second argument is the attention mask."""
    return _by_keyword if "labels" in inspect.signature(model.forward).parameters else _by_position


def _by_keyword(model: nn.Module, input_ids: Tensor, labels: Tensor) -> Any:
    return model(input_ids, labels=labels)


def _by_position(model: nn.Module, input_ids: Tensor, labels: Tensor) -> Any:
    return model(input_ids, labels)


def _mean_loss(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else None
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise UsageError(
            "--model.name: the model must take (input_ids, labels) and return a mapping with a mean `loss`."
        )
    return loss


def _expects_shifted_labels(model: nn.Module, vocab_size: int, context: int) -> bool:
    """A model that shifts the labels itself never looks at the first one. The wrong guess would train on nonsense."""
    model.eval()
    input_ids = torch.arange(context)[None] % vocab_size
    unchanged = _loss_and_gradients(model, input_ids, labels=input_ids.clone())

    def effect_of_changing(position: int) -> float:
        labels = input_ids.clone()
        labels[0, position] = (labels[0, position] + 1) % vocab_size
        changed = _loss_and_gradients(model, input_ids, labels)
        return (changed - unchanged).nan_to_num().abs().max().item()

    first = effect_of_changing(0)
    last = effect_of_changing(-1)
    return last == 0 or first > NEGLIGIBLE_EFFECT * last


def _loss_and_gradients(model: nn.Module, input_ids: Tensor, labels: Tensor) -> Tensor:
    """The loss and gradients as one vector.

    The loss is not enough: under an output layer that starts at zero, every label has the same.
    """
    call = _call_for(model)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        loss = _mean_loss(call(model, input_ids, labels))
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(loss, trained, allow_unused=True) if loss.requires_grad else ()
    values = [loss, *(gradient for gradient in gradients if gradient is not None)]
    return torch.cat([value.detach().to_dense().flatten() for value in values])
