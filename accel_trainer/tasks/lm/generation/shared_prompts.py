"""Decoding in which all samples of a prompt attend to one copy of it, for transformers models with plain attention.

transformers' caches hold a prompt once for each sample, and its usual one is copied whole for each token. On a CPU that
takes most of the time. Here the model is given an attention of ours, which keeps the keys and values.

In shapes, `groups` counts the heads of keys and values, and `heads` the heads of queries in each group.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_trainer.hf.attention import Attend, attending_by
from accel_trainer.tasks.lm.generation.decoding import Decoding

TOKENS_READ_AT_ONCE = 2048
GROWTH = 16  # The replies' cache is lengthened by so many tokens at a time.


@dataclass
class _Layer:
    """One attention layer's cache. Keys are in fp32, since some models' scores are too large for 16 bits."""

    prompt_keys: Tensor  # (groups, prompts, longest prompt, width)
    prompt_values: Tensor
    reply_keys: Tensor  # (rows, groups, room, width)
    reply_values: Tensor


class SharedPromptDecoding(Decoding):
    """`context` is the most tokens in a prompt and its reply. There is no going past it."""

    def __init__(self, model: nn.Module, context: int) -> None:
        super().__init__(model, context)
        self._layers: list[_Layer] = []
        self._written = 0  # Tokens in each reply.

    def may_join(self, shortest: int, length: int, max_tokens: int) -> bool:
        return length + max_tokens <= self.context

    def tokens_held(self, length: int, samples: int, max_tokens: int) -> int:
        return length + samples * max_tokens

    # Reading the prompts

    def start(self, prompts: list[list[int]], samples: int) -> Tensor:
        lengths = self.on_device([len(prompt) for prompt in prompts])
        longest = max(map(len, prompts))
        is_padding = torch.arange(longest, device=self.device) >= lengths[:, None, None]
        self._padding = torch.where(is_padding, -torch.inf, 0.0)  # (prompts, 1, longest prompt)
        self._samples = samples
        self._slots = torch.arange(len(prompts) * samples, device=self.device)  # Where each row stood at first.
        self._prompt_lengths = lengths[self._slots // samples]

        at_once = max(1, TOKENS_READ_AT_ONCE // longest)
        logits = [self._read(prompts[first : first + at_once], first) for first in range(0, len(prompts), at_once)]
        return torch.cat(logits)[self._slots // samples]

    def _read(self, prompts: list[list[int]], first: int) -> Tensor:
        """Read these prompts, which are the batch's from `first` on, as one packed row. Returns their last logits."""
        lengths = [len(prompt) for prompt in prompts]
        layer_numbers = itertools.count()

        def attend(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
            number = next(layer_numbers)
            if number == len(self._layers):
                self._layers.append(self._new_layer(k.float(), v))
            layer = self._layers[number]
            mixed = []
            pieces = zip(q.split(lengths, 2), k.split(lengths, 2), v.split(lengths, 2), strict=True)
            for prompt, (queries, keys, values) in enumerate(pieces, first):
                layer.prompt_keys[:, prompt, : keys.shape[2]] = keys[0]
                layer.prompt_values[:, prompt, : keys.shape[2]] = values[0]
                mixed.append(
                    F.scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=scale, enable_gqa=True)
                )
            return torch.cat(mixed, 2)

        tokens = self.on_device([list(itertools.chain(*prompts))])
        positions = self.on_device([[position for length in lengths for position in range(length)]])
        ends = self.on_device([end - 1 for end in itertools.accumulate(lengths)])
        return self._logits(tokens, positions, attend, logits_to_keep=ends)[0]

    def _new_layer(self, k: Tensor, v: Tensor) -> _Layer:
        prompts, _, longest = self._padding.shape
        groups = k.shape[1]
        of_prompts = [each.new_zeros(groups, prompts, longest, each.shape[3]) for each in (k, v)]
        of_replies = [each.new_zeros(len(self._slots), groups, 0, each.shape[3]) for each in (k, v)]
        return _Layer(*of_prompts, *of_replies)

    def _logits(self, tokens: Tensor, positions: Tensor, attend: Attend, **options: Any) -> Tensor:
        options |= attending_by(attend, self.device)
        return self.model(tokens, position_ids=positions, use_cache=False, **options).logits

    # Writing the replies

    def advance(self, tokens: list[int]) -> Tensor:
        positions = self._prompt_lengths + self._written
        self._written += 1
        layers = iter(self._layers)

        def attend(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
            layer = next(layers)
            self._remember(layer, k, v)
            with torch.autocast(self.device.type, enabled=False):
                return self._attend(layer, q.float() * (q.shape[3] ** -0.5 if scale is None else scale))

        return self._logits(self.on_device(tokens)[:, None], positions[:, None], attend)[:, 0]

    def _remember(self, layer: _Layer, k: Tensor, v: Tensor) -> None:
        """Add a token's keys and values, (rows, groups, 1, width)."""
        if self._written > layer.reply_keys.shape[2]:
            layer.reply_keys = F.pad(layer.reply_keys, (0, 0, 0, GROWTH))
            layer.reply_values = F.pad(layer.reply_values, (0, 0, 0, GROWTH))
        layer.reply_keys[:, :, self._written - 1] = k[:, :, 0]
        layer.reply_values[:, :, self._written - 1] = v[:, :, 0]

    def _attend(self, layer: _Layer, q: Tensor) -> Tensor:
        """From scaled queries, (rows, all heads, 1, width), to the values' mixture, likewise."""
        rows, groups, room, width = layer.reply_keys.shape
        q = q.reshape(rows, groups, -1, width)
        to_prompt = self._by_row(self._by_prompt(q) @ layer.prompt_keys.mT + self._padding)
        to_reply = q @ layer.reply_keys.mT  # With the unused room, since a part of the cache would first be copied.
        to_reply[..., self._written :] = -torch.inf

        weights = torch.cat([to_prompt, to_reply], 3).softmax(3).to(layer.reply_values.dtype)
        of_prompt, of_reply = weights.split([to_prompt.shape[3], room], 3)
        mixed = self._by_row(self._by_prompt(of_prompt) @ layer.prompt_values)
        mixed = mixed + of_reply @ layer.reply_values
        return mixed.flatten(1, 2)[:, :, None]

    def _by_prompt(self, by_row: Tensor) -> Tensor:
        """(rows, groups, heads, any) to (groups, prompts, samples x heads, any). A row that has ended is zeros."""
        _, groups, heads, size = by_row.shape
        prompts = len(self._padding)
        slots = by_row.new_zeros(groups, prompts * self._samples, heads, size)
        return slots.index_copy_(1, self._slots, by_row.transpose(0, 1)).view(groups, prompts, -1, size)

    def _by_row(self, by_prompt: Tensor) -> Tensor:
        """(groups, prompts, samples x heads, any) to (rows, groups, heads, any)."""
        groups, prompts, _, size = by_prompt.shape
        return by_prompt.reshape(groups, prompts * self._samples, -1, size).index_select(1, self._slots).transpose(0, 1)

    def keep(self, places: list[int]) -> None:
        moves = {new: old for new, old in enumerate(places) if new != old}
        targets = self.on_device(list(moves))
        sources = self.on_device(list(moves.values()))

        def kept(by_row: Tensor) -> Tensor:
            return by_row.index_copy_(0, targets, by_row.index_select(0, sources))[: len(places)]

        self._slots = kept(self._slots)
        self._prompt_lengths = kept(self._prompt_lengths)
        for layer in self._layers:
            layer.reply_keys = kept(layer.reply_keys)
            layer.reply_values = kept(layer.reply_values)
