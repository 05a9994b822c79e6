"""Feeding a model a text that grows by a token at a time, with whatever cache the model has."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from accel_trainer import UsageError

CACHE_NAMES = ("cache", "past_key_values", "cache_params")
POSITIONS_IF_UNSTATED = 2048  # For a transformers model whose config gives no limit, as in lm-evaluation-harness.


class Decoding(ABC):
    """One text that is being continued. The caller appends to `tokens` between calls of `next_logits`."""

    def __init__(self, model: nn.Module, prompt: list[int], context: int) -> None:
        self.model = model
        self.tokens = list(prompt)
        self.context = context
        self.device = next(model.parameters()).device

    def next_logits(self) -> Tensor:
        """(vocabulary,), for the token after `tokens`."""
        return _last_logits(self.call_model())[0]

    @abstractmethod
    def call_model(self) -> Any:
        """The model's output for inputs that end with the last of `tokens`."""

    def as_batch(self, tokens: list[int]) -> Tensor:
        """(1, time), on the model's device."""
        return torch.tensor([tokens]).to(self.device, non_blocking=True)


class CachedDecoding(Decoding):
    """Feeds only the tokens that the model's cache does not hold."""

    def __init__(self, model: nn.Module, prompt: list[int], context: int) -> None:
        super().__init__(model, prompt, context)
        self.cache: dict[Any, Any] = {}
        # A cache that is not empty holds tokens[start:stop].
        self._start = 0
        self._stop = 0

    def call_model(self) -> Any:
        first_new = self._advance_to(len(self.tokens))
        return self.feed(self.as_batch(self.tokens[first_new:]))

    def next_logits_of_rows(self, rows: Tensor) -> Tensor:
        """(batch, vocabulary), for several texts of one length, (batch, time), which take the place of `tokens`."""
        first_new = self._advance_to(rows.shape[1])
        return _last_logits(self.feed(rows[:, first_new:].contiguous()))

    @abstractmethod
    def feed(self, input_ids: Tensor) -> Any:
        """Call the model on the tokens that follow those in `cache`, and leave them all there if the model can."""

    def _advance_to(self, length: int) -> int:
        """Make room in the cache for a text of this length. Gives the place of the first token that it lacks."""
        is_first_call = self._stop == 0
        if is_first_call:
            self._start = max(0, length - self.context)
        elif length - self._start > self.context:  # The cache is full: begin again from its later half.
            self.cache = {}
            self._start = length - math.ceil(self.context / 2)
        first_new = self._stop if self.cache else self._start
        self._stop = length
        return first_new


class DecoderDecoding(CachedDecoding):
    def feed(self, input_ids: Tensor) -> Any:
        with self.model.get_submodule("head").register_forward_pre_hook(_keep_last_position):
            return self.model(input_ids, cache=self.cache)


class TransformersDecoding(CachedDecoding):
    """transformers' models hand their cache back, each under its own name. Some have none."""

    def feed(self, input_ids: Tensor) -> Any:
        output = self.model(input_ids, use_cache=True, **self.cache, **self._last_position_only)
        self.cache = {}
        for name in CACHE_NAMES:
            if output.get(name) is not None:
                self.cache = {name: output[name]}
                break
        return output

    @cached_property
    def _last_position_only(self) -> dict[str, int]:
        """The argument that asks for the last position's logits alone, if the model has one."""
        arguments = inspect.signature(type(self.model).forward).parameters  # The instance's own is wrapped.
        return {"logits_to_keep": 1} if "logits_to_keep" in arguments else {}


def _keep_last_position(head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][:, -1:]


def _last_logits(output: Any) -> Tensor:
    """(batch, vocabulary)"""
    if not isinstance(output, Mapping) or "logits" not in output:
        raise UsageError("To generate text, the model must also return `logits`, (batch, time, vocabulary).")
    return output["logits"][:, -1]
