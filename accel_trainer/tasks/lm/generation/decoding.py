"""Feeding a model texts that grow by a token at a time, with whatever cache the model has."""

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
PROMPT_SPREAD = 64  # The most that prompts in step differ in length. Each token of it costs a call of the model.


class Decoding(ABC):
    """One batch of texts that are being continued. Logits are (rows, vocabulary), for each row's next token."""

    def __init__(self, model: nn.Module, context: int) -> None:
        self.model = model
        self.context = context
        self.device = next(model.parameters()).device

    @abstractmethod
    def may_join(self, shortest: int, length: int, max_tokens: int) -> bool:
        """Whether a prompt of that length can be in one batch with the shortest."""

    @abstractmethod
    def tokens_held(self, length: int, samples: int, max_tokens: int) -> int:
        """The most that the cache comes to hold for a prompt of that length."""

    @abstractmethod
    def start(self, prompts: list[list[int]], samples: int) -> Tensor:
        """Read each prompt once, and give it so many rows in a row. Returns their logits."""

    def unread(self, prompt: list[int]) -> list[int]:
        """The prompt's tokens that `start` has left for `advance`."""
        return []

    @abstractmethod
    def advance(self, tokens: list[int]) -> Tensor:
        """Add a token to each row. Returns their logits."""

    @abstractmethod
    def keep(self, places: list[int]) -> None:
        """Go on with the rows at these places alone, in this order."""

    def on_device(self, numbers: list[Any]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.long).to(self.device, non_blocking=True)


class DecodingInStep(Decoding):
    """All rows stand at the same position: while the shorter prompts are answered, the longer ones are still read.

    So there is no padding, which recurrent models, convolutions and absolute positions each get wrong in their own way.
    A subclass writes `feed`.
    """

    def __init__(self, model: nn.Module, context: int) -> None:
        super().__init__(model, context)
        self.cache: dict[Any, Any] = {}
        self.rows = torch.empty(0, 0)  # (rows, time): the latest tokens, at most the context.
        self._read_at_first = 0

    @abstractmethod
    def feed(self, input_ids: Tensor) -> Any:
        """Call the model on the tokens that follow those in `cache`, and leave them all there if the model can."""

    def may_join(self, shortest: int, length: int, max_tokens: int) -> bool:
        """A prompt that overflows the context is cut, so it goes alone."""
        return length <= min(shortest + PROMPT_SPREAD, self.context)

    def tokens_held(self, length: int, samples: int, max_tokens: int) -> int:
        return samples * min(length + max_tokens, self.context)

    def start(self, prompts: list[list[int]], samples: int) -> Tensor:
        self._read_at_first = min(map(len, prompts))
        self.rows = self.on_device([prompt[: self._read_at_first][-self.context :] for prompt in prompts])
        logits = _last_logits(self.feed(self.rows))
        if samples == 1:
            return logits
        copies = [place for place in range(len(prompts)) for _ in range(samples)]
        self.keep(copies)
        return logits[self.on_device(copies)]

    def unread(self, prompt: list[int]) -> list[int]:
        return prompt[self._read_at_first :]

    def advance(self, tokens: list[int]) -> Tensor:
        new = self.on_device(tokens)[:, None]
        self.rows = torch.cat([self.rows, new], 1)
        if self.rows.shape[1] > self.context:  # A full cache begins again from its later half.
            kept = math.ceil(self.context / 2) if self.cache else self.context
            self.rows = self.rows[:, -kept:].contiguous()
            self.cache = {}
        return _last_logits(self.feed(new if self.cache else self.rows))

    def keep(self, places: list[int]) -> None:
        """A cache of an unknown kind is dropped, and made again."""
        chosen = self.on_device(places)
        self.rows = self.rows[chosen]
        for key, held in list(self.cache.items()):
            if isinstance(held, Tensor):
                self.cache[key] = held[chosen]
            elif isinstance(held, tuple) and all(isinstance(each, Tensor) for each in held):
                self.cache[key] = tuple(each[chosen] for each in held)
            elif hasattr(held, "reorder_cache"):
                held.reorder_cache(chosen)
            else:
                self.cache = {}
                return


class DecoderDecoding(DecodingInStep):
    def feed(self, input_ids: Tensor) -> Any:
        with self.model.get_submodule("head").register_forward_pre_hook(_keep_last_position):
            return self.model(input_ids, cache=self.cache)


class TransformersDecoding(DecodingInStep):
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
        return {"logits_to_keep": 1} if can_pick_logits(self.model) else {}


def can_pick_logits(model: nn.Module) -> bool:
    """Whether a transformers model can be asked for the logits of some positions alone."""
    return "logits_to_keep" in inspect.signature(type(model).forward).parameters  # The instance's own is wrapped.


def _keep_last_position(head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][:, -1:]


def _last_logits(output: Any) -> Tensor:
    """(batch, vocabulary)"""
    if not isinstance(output, Mapping) or "logits" not in output:
        raise UsageError("To generate text, the model must also return `logits`, (batch, time, vocabulary).")
    return output["logits"][:, -1]
