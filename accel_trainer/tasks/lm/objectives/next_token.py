"""Predicting the next token: its cross-entropy, perplexity and bits per byte."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import nn

from accel_trainer import Evaluator, Loss, Split
from accel_trainer.tasks.lm.data.packing import IGNORED, TextBatch
from accel_trainer.tasks.lm.models.adapter import ModelAdapter
from accel_trainer.tasks.lm.objectives.objective import Objective
from accel_trainer.tasks.lm.tokenizers.tokenizer import Tokenizer


class NextTokenObjective(Objective[TextBatch]):
    def __init__(self, adapter: ModelAdapter, tokenizer: Tokenizer) -> None:
        self.adapter = adapter
        self.tokenizer = tokenizer

    def loss(self, model: nn.Module, batch: TextBatch) -> Loss:
        count = (batch["targets"] != IGNORED).sum()
        means = self.adapter.losses(model, batch)
        flops = self.adapter.flops(batch)
        cross_entropy = means.cross_entropy * count
        if means.router is None:
            return Loss(cross_entropy, count, flops=flops)
        router_loss = means.router * count
        total = cross_entropy + self.adapter.router_weight() * router_loss
        return Loss(total, count, parts={"cross_entropy": cross_entropy, "router_loss": router_loss}, flops=flops)

    def evaluator(self, split: Split) -> Evaluator:
        return NextTokenEvaluator(self.loss, self.tokenizer.byte_lengths)

    def training_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """`loss` is always the cross-entropy alone, as it is in validation."""
        metrics = dict(means)
        if "cross_entropy" in metrics:
            metrics["loss"] = metrics.pop("cross_entropy")
        return metrics


class NextTokenEvaluator(Evaluator):
    def __init__(self, loss: Callable[[nn.Module, TextBatch], Loss], byte_lengths: Sequence[int]) -> None:
        self.loss = loss
        self.byte_lengths = torch.tensor(byte_lengths)
        self.sums = torch.zeros(3, dtype=torch.float64)  # Nats, tokens and bytes, in one tensor to be fetched once.

    def update(self, model: nn.Module, batch: TextBatch) -> None:
        targets = batch["targets"]
        self.byte_lengths = self.byte_lengths.to(targets.device)
        self.sums = self.sums.to(targets.device)

        scored = targets != IGNORED
        # The mean over no targets may be NaN, and must not count.
        nats = torch.where(scored.any(), self.loss(model, batch).total, 0.0)
        tokens = scored.sum()
        byte_count = (self.byte_lengths[targets.clamp(min=0)] * scored).sum()
        self.sums += torch.stack([value.double().reshape(()) for value in (nats, tokens, byte_count)])

    def state(self) -> list[float]:
        return self.sums.tolist()

    def compute(self, states: Sequence[list[float]]) -> dict[str, float]:
        # As tensors, which give NaN or infinity where floats would raise.
        nats, tokens, byte_count = torch.tensor(states, dtype=torch.float64).sum(0)
        loss = nats / tokens
        return {
            "loss": loss.item(),
            "perplexity": loss.exp().item(),
            "bits_per_byte": (nats / byte_count).item() / math.log(2),
        }
