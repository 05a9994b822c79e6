"""Loss, perplexity and bits per byte."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import nn

from accel_trainer import Evaluator, Loss
from accel_trainer.tasks.lm.data.packing import IGNORED, TextBatch


class TextEvaluator(Evaluator):
    def __init__(self, loss: Callable[[nn.Module, TextBatch], Loss], byte_lengths: Sequence[int]) -> None:
        self.loss, self.byte_lengths = loss, torch.tensor(byte_lengths)
        self.sums = torch.zeros(3, dtype=torch.float64)  # Nats, tokens and bytes.

    def update(self, model: nn.Module, batch: TextBatch) -> None:
        targets = batch["targets"]
        self.byte_lengths, self.sums = self.byte_lengths.to(targets.device), self.sums.to(targets.device)
        scored = targets != IGNORED
        # The mean over no targets may be NaN, and must not count.
        nats = torch.where(scored.any(), self.loss(model, batch).total, 0.0)
        size = (self.byte_lengths[targets.clamp(min=0)] * scored).sum()
        self.sums += torch.stack([value.double().reshape(()) for value in (nats, scored.sum(), size)])

    def state(self) -> list[float]:
        return self.sums.tolist()

    def compute(self, states: Sequence[list[float]]) -> dict[str, float]:
        nats, tokens, size = torch.tensor(states, dtype=torch.float64).sum(0)
        loss = nats / tokens
        return {
            "loss": loss.item(),
            "perplexity": loss.exp().item(),
            "bits_per_byte": (nats / size).item() / math.log(2),
        }
