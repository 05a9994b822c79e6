"""Choosing the next token of many rows at once, on the device, each by a seed of its own.

A token is drawn as the largest of the logits plus Gumbel noise. Unlike a search in cumulative probabilities, that
hardly ever changes with the rounding in another batch. Noise for a whole vocabulary would be slow, so a block of
tokens is drawn first, and then a token within it. The noise is a hash of the seed, and needs no generator.
"""

import math
from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_trainer import UsageError

SEED_LIMIT = 2**63  # Seeds lie below it.
USUAL_NUCLEUS = 512  # The likeliest tokens, among which --top-p nearly always ends.
#: SplitMix64's step, and its multipliers with the shift before each, as signed numbers.
GOLDEN_GAMMA = -0x61C8864680B583EB
SCRAMBLES = ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15), (31, 1))
NOISE_BITS = 52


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
    top_p: float = 1.0
    """Sample among the fewest likeliest tokens that have this share of the probability."""

    def check(self) -> None:
        for field in fields(Sampling):
            value = getattr(self, field.name)
            if not 0 <= value < SEED_LIMIT:
                raise UsageError(f"--{field.name.replace('_', '-')} {value}: expected a finite number, zero or more.")
        if not 0 < self.top_p <= 1:
            raise UsageError(f"--top-p {self.top_p}: expected a share above 0, and at most 1.")


class Choice(NamedTuple):
    tokens: Tensor  # (rows,)
    surprisals: Tensor  # (rows,): -log of the chance with which each was drawn. Their mean estimates the entropy.


def choose(logits: Tensor, seeds: Tensor, sampling: Sampling) -> Choice:
    """A token for each row of `logits`, (rows, vocabulary). `seeds`, (rows,), are new for each token."""
    if sampling.temperature == 0 or sampling.top_k == 1:
        return Choice(logits.argmax(1), torch.zeros(len(logits), device=logits.device))
    rows, vocabulary = logits.shape
    side = math.isqrt(vocabulary - 1) + 1
    logits = logits.float().nan_to_num_()  # A run that has diverged still gives a sample.
    logits = F.pad(logits, (0, side * side - vocabulary), value=-math.inf)
    logits -= logits.amax(1, keepdim=True)  # So that a tiny temperature does not overflow.
    logits /= max(sampling.temperature, torch.finfo().tiny)
    if 0 < sampling.top_k < vocabulary:
        logits.masked_fill_(logits < logits.topk(sampling.top_k).values[:, -1:], -math.inf)
    if sampling.top_p < 1:
        logits.masked_fill_(logits < _least_in_nucleus(logits, sampling.top_p), -math.inf)

    blocks = logits.exp_().view(rows, side, side)
    for_blocks, for_tokens = _gumbel_noise(seeds, 2 * side).split(side, 1)
    masses = blocks.sum(2)
    block = (masses.log() + for_blocks).argmax(1)
    within = blocks[torch.arange(rows, device=logits.device), block]
    place = (within.log() + for_tokens).argmax(1)
    chance = within.gather(1, place[:, None])[:, 0] / masses.sum(1)
    return Choice(block * side + place, -chance.log())


def _least_in_nucleus(logits: Tensor, top_p: float) -> Tensor:
    """Each row's lowest logit that is kept, (rows, 1). Sorting all is slow on a CPU, and asking first is on a GPU."""
    log_total = logits.logsumexp(1, keepdim=True)
    vocabulary = logits.shape[1]
    best = logits.topk(min(USUAL_NUCLEUS, vocabulary) if logits.is_cpu else vocabulary).values
    if logits.is_cpu and ((best - log_total).exp().sum(1) < top_p).any():
        best = logits.topk(vocabulary).values
    falling_short = ((best - log_total).exp().cumsum(1) < top_p).sum(1, keepdim=True)
    return best.gather(1, falling_short.clamp(max=best.shape[1] - 1))


def _gumbel_noise(seeds: Tensor, count: int) -> Tensor:
    """(rows, count), in float64."""
    bits = _hashed(_hashed(seeds)[:, None] + GOLDEN_GAMMA * torch.arange(1, count + 1, device=seeds.device))
    uniform = ((bits & (2**NOISE_BITS - 1)).double() + 0.5) / 2**NOISE_BITS
    return -(-uniform.log()).log()


def _hashed(numbers: Tensor) -> Tensor:
    for shift, multiplier in SCRAMBLES:
        high_bits = (numbers >> shift) & (2 ** (64 - shift) - 1)  # torch's shift keeps the sign.
        numbers = (numbers ^ high_bits) * multiplier
    return numbers
