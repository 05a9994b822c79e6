"""The one way in which tokens are generated: for any number of prompts, and any number of samples of each.

A sample depends on the seed, its prompt's number and its own, and not on what else is in its batch.
"""

import hashlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product, takewhile
from typing import NamedTuple

import torch

from accel_trainer.tasks.lm.generation.decoding import Decoding
from accel_trainer.tasks.lm.generation.sampling import Sampling, choose

BATCH_TOKENS = 2**15  # The most that a batch's cache may come to hold.
MOST_ROWS = 512  # In a batch, each with logits for the whole vocabulary.
MOST_SAMPLES = 32  # Of one prompt in a batch.


class Prompt(NamedTuple):
    tokens: list[int]  # At least one.
    number: int = 0  # Prompts with other numbers get other random draws.


class Step(NamedTuple):
    """One more token of one sample."""

    prompt: int  # Its place among those that were given.
    sample: int
    token: int
    surprisal: float


@dataclass
class _Row:
    prompt: int
    sample: int
    seed: int
    unread: list[int] = field(default_factory=list)  # The end of its prompt, if the model has yet to get that.
    written: int = 0


@dataclass(frozen=True)
class Engine:
    #: Makes what feeds the model, for texts of up to so many tokens.
    decoding: Callable[[int], Decoding]
    vocab_size: int  # A model's tokens past it are never chosen.
    stop: Collection[int] = ()

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling, samples: int = 1) -> list[list[list[int]]]:
        """For each prompt its samples' tokens. One that ended by itself has its stop token last."""
        replies: list[list[list[int]]] = [[[] for _ in range(samples)] for _ in prompts]
        for step in self.steps(prompts, sampling, samples):
            replies[step.prompt][step.sample].append(step.token)
        return replies

    def steps(self, prompts: Sequence[Prompt], sampling: Sampling, samples: int = 1) -> Iterator[Step]:
        """Each token as soon as it is chosen."""
        for first_sample in range(0, samples if sampling.max_tokens else 0, MOST_SAMPLES):
            numbers = range(first_sample, min(samples, first_sample + MOST_SAMPLES))
            waiting = sorted(range(len(prompts)), key=lambda index: len(prompts[index].tokens))
            while waiting:
                lengths = [len(prompts[index].tokens) for index in waiting[:MOST_ROWS]]
                decoding = self.decoding(lengths[0] + sampling.max_tokens)
                size = _batch_size(decoding, lengths, len(numbers), sampling.max_tokens)
                yield from self._batch(decoding, {index: prompts[index] for index in waiting[:size]}, numbers, sampling)
                waiting = waiting[size:]

    def _batch(
        self, decoding: Decoding, prompts: dict[int, Prompt], samples: range, sampling: Sampling
    ) -> Iterator[Step]:
        texts = [prompt.tokens for prompt in prompts.values()]
        logits = decoding.start(texts, len(samples))
        rows = [
            _Row(index, sample, _seed_of(sampling.seed, prompt.number, sample), decoding.unread(prompt.tokens))
            for (index, prompt), sample in product(prompts.items(), samples)
        ]
        while True:
            seeds = decoding.on_device([row.seed + row.written for row in rows])
            choice = choose(logits[:, : self.vocab_size], seeds, sampling)
            drawn, surprisals = torch.stack([each.double() for each in choice]).tolist()  # The one wait for the device.
            tokens = list(map(int, drawn))
            going_on = []
            for place, row in enumerate(rows):
                if row.unread:
                    tokens[place] = row.unread.pop(0)
                else:
                    yield Step(row.prompt, row.sample, tokens[place], surprisals[place])
                    row.written += 1
                    if tokens[place] in self.stop or row.written == sampling.max_tokens:
                        continue
                going_on.append(place)
            if not going_on:
                return
            if len(going_on) < len(rows):
                going_on = _with_gaps_filled(going_on)
                decoding.keep(going_on)
                rows = [rows[place] for place in going_on]
            logits = decoding.advance([tokens[place] for place in going_on])


def _batch_size(decoding: Decoding, lengths: list[int], samples: int, max_tokens: int) -> int:
    """How many prompts of these rising lengths go together."""
    for count, length in enumerate(lengths[1:], 2):
        held = count * decoding.tokens_held(length, samples, max_tokens)
        if held > BATCH_TOKENS or count * samples > MOST_ROWS or not decoding.may_join(lengths[0], length, max_tokens):
            return count - 1
    return len(lengths)


def _seed_of(seed: int, prompt: int, sample: int) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed} {prompt} {sample}".encode(), digest_size=7).digest())


def _with_gaps_filled(places: list[int]) -> list[int]:
    """The same places, with the last ones moved into the gaps. So few rows of a cache have to move."""
    staying = set(places)
    moving = (place for place in places if place >= len(places))
    return [place if place in staying else next(moving) for place in range(len(places))]


def before_stop(tokens: list[int], stop: Collection[int]) -> list[int]:
    return list(takewhile(lambda token: token not in stop, tokens))
