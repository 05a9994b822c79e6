"""Feeding a model a text that grows by a token at a time, with whatever cache the model has."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from accel_trainer import UsageError

CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class Decoding(ABC):
    """One text that is being continued. The caller appends to `tokens` between calls of `next_logits`."""

    def __init__(self, model: nn.Module, prompt: list[int], context: int) -> None:
        self.model = model
        self.tokens = list(prompt)
        self.context = context
        self._device = next(model.parameters()).device

    def next_logits(self) -> Tensor:
        """(vocabulary,), for the token after `tokens`."""
        output = self.call_model()
        if not isinstance(output, Mapping) or "logits" not in output:
            raise UsageError("To generate text, the model must also return `logits`, (batch, time, vocabulary).")
        return output["logits"][0, -1]

    @abstractmethod
    def call_model(self) -> Any:
        """The model's output for inputs that end with the last of `tokens`."""

    def as_batch(self, tokens: list[int]) -> Tensor:
        """(1, time), on the model's device."""
        return torch.tensor([tokens], device=self._device)


class CachedDecoding(Decoding):
    """Feeds only the tokens that the model's cache does not hold."""

    def __init__(self, model: nn.Module, prompt: list[int], context: int) -> None:
        super().__init__(model, prompt, context)
        self.cache: dict[Any, Any] = {}
        # A cache that is not empty holds tokens[start:stop].
        self._start = max(0, len(prompt) - context)
        self._stop = self._start

    def call_model(self) -> Any:
        if len(self.tokens) - self._start > self.context:  # The cache is full: begin again from its later half.
            self.cache = {}
            self._start = len(self.tokens) - math.ceil(self.context / 2)
        first_new = self._stop if self.cache else self._start
        self._stop = len(self.tokens)
        return self.feed(self.as_batch(self.tokens[first_new:]))

    @abstractmethod
    def feed(self, input_ids: Tensor) -> Any:
        """Call the model on the tokens that follow those in `cache`, and leave them all there if the model can."""


class DecoderDecoding(CachedDecoding):
    def feed(self, input_ids: Tensor) -> Any:
        return self.model(input_ids, cache=self.cache)


class TransformersDecoding(CachedDecoding):
    """transformers' models hand their cache back, each under its own name. Some have none."""

    def feed(self, input_ids: Tensor) -> Any:
        output = self.model(input_ids, use_cache=True, **self.cache)
        self.cache = {}
        for name in CACHE_NAMES:
            if output.get(name) is not None:
                self.cache = {name: output[name]}
                break
        return output
