"""Sampling tokens."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from accel_trainer.tasks.lm.models.decoding import Decoding

SEED_LIMIT = 2**63  # Seeds lie below it.


@dataclass
class Sampling:
    max_tokens: int = 300
    """How many tokens to add."""
    temperature: float = 0.8
    """0 takes the likeliest token."""
    top_k: int = 0
    """Sample among this many; 0 for all."""
    seed: int = 0
    """The same seed gives the same text."""


def generate(decoding: Decoding, vocab_size: int, sampling: Sampling, stop: Collection[int] = ()) -> list[int]:
    """The tokens that follow the prompt, up to one of `stop`. A model's tokens past `vocab_size` are never chosen."""
    generator = torch.Generator().manual_seed(sampling.seed)
    added = []
    for _ in range(sampling.max_tokens):
        logits = decoding.next_logits()[:vocab_size].double().cpu()
        token = _choose(logits, sampling, generator)
        if token in stop:
            break
        added.append(token)
        decoding.tokens.append(token)
    return added


def _choose(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    is_greedy = sampling.temperature == 0 or sampling.top_k == 1
    if is_greedy or not logits.max().isfinite():
        return int(logits.argmax())
    candidates = min(sampling.top_k or len(logits), len(logits))
    best = logits.topk(candidates)
    below_peak = best.values - best.values[0]  # So that a tiny temperature does not overflow.
    probabilities = (below_peak / sampling.temperature).softmax(0)
    return int(best.indices[torch.multinomial(probabilities, 1, generator=generator)])
