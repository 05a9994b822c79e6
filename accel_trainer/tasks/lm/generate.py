"""Sampling text."""

import argparse
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from accel_trainer import UsageError
from accel_trainer.tasks.lm.models.decoder import Decoder
from accel_trainer.tasks.lm.models.own_model import caller

CACHE_NAMES = ("cache", "past_key_values", "cache_params")


@dataclass
class Sampling:
    max_tokens: int = 300
    temperature: float = 0.8
    top_k: int = 0
    seed: int = 0


def parse_request(argv: list[str]) -> tuple[str, Sampling]:
    parser = argparse.ArgumentParser("accel-trainer predict RUN", description="Continue a prompt.")
    parser.add_argument("prompt")
    parser.add_argument("--max-tokens", type=int, default=Sampling.max_tokens, help="how many tokens to add")
    parser.add_argument("--temperature", type=float, default=Sampling.temperature, help="0 takes the likeliest token")
    parser.add_argument("--top-k", type=int, default=Sampling.top_k, help="sample among this many; 0 for all")
    parser.add_argument("--seed", type=int, default=Sampling.seed)
    options = vars(parser.parse_args(argv))
    prompt = options.pop("prompt")
    for name, value in options.items():
        if not 0 <= value < 2**63:
            raise UsageError(f"--{name.replace('_', '-')} {value}: expected a finite number, zero or more.")
    return prompt, Sampling(**options)


def generate(
    model: nn.Module, prompt: list[int], vocab_size: int, context: int, sampling: Sampling, stop: Collection[int] = ()
) -> list[int]:
    """The tokens that follow a non-empty `prompt`, up to one of `stop`."""
    device = next(model.parameters()).device
    generator = torch.Generator().manual_seed(sampling.seed)
    tokens = list(prompt)
    cache: dict[Any, Any] = {}
    start = fed = max(0, len(tokens) - context)  # The cache holds tokens[start:fed].
    for _ in range(sampling.max_tokens):
        if len(tokens) - start > context:  # The cache is full: begin again from its later half.
            cache, start = {}, len(tokens) - math.ceil(context / 2)
            fed = start
        fresh, fed = torch.tensor([tokens[fed:]], device=device), len(tokens)
        if isinstance(model, Decoder):
            output = model(fresh, cache=cache)
        elif hasattr(model, "can_generate"):  # transformers' models hand their cache back, each under its own name.
            output = model(fresh, use_cache=True, **cache)
            cache = next(({name: output[name]} for name in CACHE_NAMES if output.get(name) is not None), {})
            fed = fed if cache else start
        else:
            window = torch.tensor([tokens[-context:]], device=device)
            output = caller(model)(model, window, window)
        if not isinstance(output, Mapping) or "logits" not in output:
            raise UsageError("To generate text, the model must also return `logits`, (batch, time, vocabulary).")
        tokens.append(_choose(output["logits"][0, -1, :vocab_size].double().cpu(), sampling, generator))
        if tokens[-1] in stop:
            return tokens[len(prompt) : -1]
    return tokens[len(prompt) :]


def _choose(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if sampling.temperature == 0 or sampling.top_k == 1 or not logits.max().isfinite():
        return int(logits.argmax())
    values, tokens = logits.topk(min(sampling.top_k or len(logits), len(logits)))
    weights = ((values - values[0]) / sampling.temperature).softmax(0)
    return int(tokens[torch.multinomial(weights, 1, generator=generator)])
