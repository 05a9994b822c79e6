"""Generating tokens: by sampling for one prompt, and greedily for many at once."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch
from torch import Tensor

from accel_trainer.tasks.lm.models.kv_cache import CachedDecoding, Decoding

SEED_LIMIT = 2**63  # Seeds lie below it.
PROMPT_SPREAD = 64  # The most that a batch's prompts differ in length. Each token of it costs a call of the model.
BATCH_TOKENS = 2**14  # The most that a batch's cache may come to hold.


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
    return list(stream(decoding, vocab_size, sampling, stop))


def stream(decoding: Decoding, vocab_size: int, sampling: Sampling, stop: Collection[int]) -> Iterator[int]:
    """Generate tokens, giving each as soon as it is chosen."""
    generator = torch.Generator(decoding.device).manual_seed(sampling.seed)
    for _ in range(sampling.max_tokens):
        logits = decoding.next_logits()[:vocab_size].double()
        token = int(_choose(logits, sampling, generator))  # The one wait for the device.
        if token in stop:
            return
        decoding.tokens.append(token)
        yield token


def _choose(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> Tensor:
    if sampling.temperature == 0 or sampling.top_k == 1:
        return logits.argmax()
    candidates = min(sampling.top_k or len(logits), len(logits))
    best = logits.nan_to_num().topk(candidates)  # A run that has diverged still gives a sample.
    below_peak = best.values - best.values[0]  # So that a tiny temperature does not overflow.
    probabilities = (below_peak / sampling.temperature).softmax(0)
    return best.indices[torch.multinomial(probabilities, 1, generator=generator)]


def generate_greedily(
    start: Callable[[list[int]], Decoding],
    prompts: Sequence[list[int]],
    vocab_size: int,
    max_tokens: int,
    stop: Collection[int],
) -> list[list[int]]:
    """What `generate` gives for each prompt at temperature 0, in batches if the model has a cache."""
    added: dict[int, list[int]] = {}
    waiting = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    while waiting:
        decoding = start(prompts[waiting[0]])
        if isinstance(decoding, CachedDecoding):
            size = _batch_size([len(prompts[index]) for index in waiting], max_tokens, decoding.context)
            batch = [prompts[index] for index in waiting[:size]]
            results = _generate_in_step(decoding, batch, vocab_size, max_tokens, stop)
        else:
            results = [generate(decoding, vocab_size, Sampling(max_tokens, temperature=0), stop)]
        added.update(zip(waiting, results, strict=False))
        waiting = waiting[len(results) :]
    return [added[index] for index in range(len(prompts))]


def _batch_size(lengths: list[int], max_tokens: int, context: int) -> int:
    """How many prompts of these rising lengths go together. One that overflows the context is cut, so it goes alone."""
    longest_allowed = min(lengths[0] + PROMPT_SPREAD, context)
    size = 1
    for length in lengths[1:]:
        if length > longest_allowed or (size + 1) * (length + max_tokens) > BATCH_TOKENS:
            break
        size += 1
    return size


def _generate_in_step(
    decoding: CachedDecoding, prompts: list[list[int]], vocab_size: int, max_tokens: int, stop: Collection[int]
) -> list[list[int]]:
    """All rows stand at the same position: while the shorter prompts are answered, the longer ones are still read.

    So there is no padding, which recurrent models, convolutions and absolute positions each get wrong in their own way.
    """
    lengths = [len(prompt) for prompt in prompts]
    width = max(lengths) + max_tokens
    device = decoding.device
    rows = torch.tensor([prompt + [0] * (width - len(prompt)) for prompt in prompts], device=device)
    reply_starts = torch.tensor(lengths, device=device)
    stop_tokens = torch.tensor(list(stop), dtype=torch.long, device=device)
    ended = torch.zeros(len(prompts), dtype=torch.bool, device=device)

    for place in range(min(lengths), width):
        likeliest = decoding.next_logits_of_rows(rows[:, :place])[:, :vocab_size].argmax(1)
        is_replying = place >= reply_starts
        rows[:, place] = likeliest.where(is_replying, rows[:, place])
        ended |= is_replying & (likeliest[:, None] == stop_tokens).any(1)
        ended |= place + 1 >= reply_starts + max_tokens
        if ended.all():  # The one wait for the device.
            break

    replies = [row[length : length + max_tokens] for row, length in zip(rows.tolist(), lengths, strict=True)]
    return [before_stop(reply, stop) for reply in replies]


def before_stop(tokens: list[int], stop: Collection[int]) -> list[int]:
    return list(takewhile(lambda token: token not in stop, tokens))
