"""Finding out whether a model sees the tokens that it is to predict. Its loss would fall, and mean nothing."""

import logging
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto

import numpy as np
import torch
from torch import Tensor, nn

from accel_trainer import RunMode, UsageError

log = logging.getLogger(__name__)

PROBE_LENGTH = 8
CUTS = (3, 4)  # Where the future begins. A model that works on groups of tokens is cut inside one by either.
LEAK_TOLERANCE = 1e-4  # Of the future's effect, as a share of the past's. Below it lies rounding.
LOSS_ROUNDING = 8  # The units in the last place by which two differences of losses may disagree.
NEARLY_ZERO = 1e-3
VECTOR_STD = 0.1

#: The mean loss, given `input_ids` and the `targets` that follow them, both (1, time).
MeanLoss = Callable[[Tensor, Tensor], Tensor]


class Verdict(Enum):
    CAUSAL = auto()
    SEES_THE_FUTURE = auto()
    UNKNOWN = auto()


def require_causal(verdict: Verdict, name: str, remedy: str, run_mode: RunMode) -> None:
    """A run that exists already can still be opened and resumed, with a warning."""
    if verdict is Verdict.UNKNOWN:
        log.warning("Whether %s sees the future is not known: a trial on the CPU gave no repeatable result.", name)
    if verdict is not Verdict.SEES_THE_FUTURE:
        return
    message = (
        f"--model.name {name} sees the future: what it predicts at one position changes with the tokens after it, "
        f"so its loss means nothing. {remedy}"
    )
    if run_mode.stored is None or run_mode.is_a_new_run:
        raise UsageError(message)
    log.warning("%s", message)


@torch.no_grad()
def probe_logits(logits_of: Callable[[Tensor], Tensor], vocab_size: int) -> Verdict:
    """`logits_of` takes (batch, time), and gives (batch, time, vocabulary)."""
    tokens = _random_tokens(PROBE_LENGTH, vocab_size)
    others = (tokens + 1) % vocab_size
    # One batch, so that a mixture of experts rounds the same tokens in the same way.
    rows = [tokens, tokens, others, *(_spliced(tokens, others, cut) for cut in CUTS)]
    logits, repeated, other_past, *other_futures = logits_of(torch.cat(rows))

    tolerance = LEAK_TOLERANCE * _largest(other_past - logits)
    if not _largest(repeated - logits) <= tolerance:  # Or either is NaN.
        return Verdict.UNKNOWN
    for cut, other_future in zip(CUTS, other_futures, strict=True):
        if _largest(other_future[:cut] - logits[:cut]) > tolerance:
            return Verdict.SEES_THE_FUTURE
    return Verdict.CAUSAL


@torch.no_grad()
def probe_loss(mean_loss: MeanLoss, vocab_size: int, length: int) -> Verdict:
    """Test causality for a model that may give nothing but its loss, on rows of `length` tokens.

    Changing the targets before a cut changes the loss by a sum of the logits before it. All else cancels: the later
    positions' share, and any auxiliary loss. So in a causal model that change is the same whatever follows the cut.
    """
    tokens = _random_tokens(length, vocab_size)
    others = (tokens + 1) % vocab_size

    def loss(input_ids: Tensor, targets: Tensor) -> Tensor:
        with fixed_randomness():  # Some models keep their dropout on in evaluation mode.
            return mean_loss(input_ids, targets)

    def effect_of_targets(input_ids: Tensor, cut: int) -> float:
        return float(loss(input_ids, _spliced(others, tokens, cut)) - loss(input_ids, tokens))

    # A model may begin by predicting its input, and then the first of these is nearly zero.
    size = loss(tokens, tokens).abs() + loss(tokens, others).abs()
    rounding = LOSS_ROUNDING * torch.finfo(size.dtype).eps * float(size)
    for cut in {min(cut, length - 1) for cut in CUTS}:
        effect = effect_of_targets(tokens, cut)
        of_the_future = abs(effect_of_targets(_spliced(tokens, others, cut), cut) - effect)
        of_the_past = abs(effect_of_targets(others, cut) - effect)
        tolerance = rounding + LEAK_TOLERANCE * of_the_past
        if not abs(effect_of_targets(tokens, cut) - effect) <= tolerance:  # It keeps a state between calls.
            return Verdict.UNKNOWN
        if of_the_future > tolerance:
            return Verdict.SEES_THE_FUTURE
    return Verdict.CAUSAL


@contextmanager
def without_zero_weights(model: nn.Module) -> Iterator[None]:
    """Give random values, for a while, to the weights that start at zero. They hide all that comes before them."""
    generator = torch.Generator().manual_seed(0)
    originals = {weight: weight.detach().clone() for weight in model.parameters() if _starts_at_zero(weight)}
    try:
        for weight in originals:
            std = weight.shape[-1] ** -0.5 if weight.ndim > 1 else VECTOR_STD
            weight.detach().copy_(std * torch.randn(weight.shape, generator=generator))
        yield
    finally:
        for weight, original in originals.items():
            weight.detach().copy_(original)


@contextmanager
def fixed_randomness() -> Iterator[None]:
    """The global generators give the same draws each time in here, and afterwards go on as if there had been none."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _starts_at_zero(weight: nn.Parameter) -> bool:
    if nn.parameter.is_lazy(weight) or not weight.requires_grad or not weight.numel():
        return False
    return _largest(weight.detach()) < NEARLY_ZERO


def _largest(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, torch.inf))


def _random_tokens(length: int, vocab_size: int) -> Tensor:
    """(1, length)"""
    return torch.randint(vocab_size, (1, length), generator=torch.Generator().manual_seed(0))


def _spliced(before: Tensor, after: Tensor, cut: int) -> Tensor:
    return torch.cat([before[:, :cut], after[:, cut:]], 1)
