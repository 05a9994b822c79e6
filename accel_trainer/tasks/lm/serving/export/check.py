"""Comparing an export with the run that it came from."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from accel_trainer import RunError
from accel_trainer.tasks.lm.tokenizers.tokenizer import Tokenizer

TEXT = "The ferry leaves at 7:45, so we should be at the harbour by half past.\nDid you pack the map? Yes, I did."
MOST_TOKENS = 64
#: Of `Difference.share`, by the type of the weights.
TOLERANCES = {"fp32": 2e-4, "fp16": 0.03, "bf16": 0.15}


@dataclass(frozen=True)
class Difference:
    """Between two models' logits."""

    largest: float
    mean: float
    share: float  # The mean, as a share of the logits' standard deviation.

    @classmethod
    def between(cls, logits: Tensor, expected: Tensor) -> Self:
        """The difference between two logits of (time, vocabulary).

        A loader may have added rows, which no token reaches, and they are left out.
        """
        vocabulary = min(logits.shape[1], expected.shape[1])
        differences = (logits[:, :vocabulary] - expected[:, :vocabulary]).abs()
        spread = expected.std(1).mean().clamp(min=torch.finfo(torch.float32).eps)
        return cls(float(differences.max()), float(differences.mean()), float(differences.mean() / spread))

    def require_within(self, tolerance: float, what: str, remedy: str) -> None:
        if not self.share <= tolerance:  # Or it is NaN.
            raise RunError(
                f"Nothing was exported: {what} disagrees with the run. Its logits differ by {self.share:.2%} of "
                f"their spread, and {tolerance:.2%} is allowed. {remedy}"
            )


def trial_text(tokenizer: Tokenizer) -> str:
    """A short text, without the characters that the tokenizer does not have."""
    return "".join(character for character in TEXT if (tokenizer.encode(character) >= 0).all())


def trial_tokens(tokenizer: Tokenizer, markers: Collection[int], limit: int, context: int) -> Tensor:
    """(1, time): text, and then some `markers`, whose rows may have been treated apart. All lie below `limit`."""
    length = min(context, MOST_TOKENS)
    text = [*tokenizer.start, *tokenizer.encode(trial_text(tokenizer)).tolist()]
    last = sorted(markers, reverse=True)[: length // 4]
    tokens = text[: length - len(last)] + last
    return torch.tensor([[token for token in tokens if token < limit] or [0]])


@torch.no_grad()
def logits_of(model: nn.Module, tokens: Tensor) -> Tensor:
    """(time, vocabulary)"""
    return model.eval()(tokens)["logits"][0].float()


def require_same_tokens(reloaded: Any, tokenizer: Tokenizer) -> None:
    """transformers may choose a tokenizer's class by the model's config, and another class splits text otherwise."""
    text = trial_text(tokenizer)
    if reloaded(text, add_special_tokens=False)["input_ids"] != tokenizer.encode(text).tolist():
        raise RunError(
            f"Nothing was exported: transformers loads the tokenizer as a {type(reloaded).__name__}, which splits "
            "text otherwise than the run did. Train this kind of model with a tokenizer of its own family."
        )
