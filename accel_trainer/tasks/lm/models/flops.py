"""The arithmetic of an update, counted as in the PaLM paper: matrix products alone, and nothing that is recomputed."""

from dataclasses import dataclass
from typing import Any, Self

from torch import nn

from accel_trainer.tasks.lm.data.packing import TextBatch
from accel_trainer.tasks.lm.models.decoder import Attention


@dataclass(frozen=True)
class Flops:
    per_token: float
    per_target: float  # The output layer's.
    per_pair: float  # For each token and each place in its row.

    @classmethod
    def of(cls, model: Any, settings: Any) -> Self:
        """`settings` is a transformers config, or None for the built-in decoder."""
        head = model.head if settings is None else model.get_output_embeddings()
        experts = getattr(settings, "num_local_experts", None) or getattr(settings, "num_experts", None)
        active = getattr(settings, "num_experts_per_tok", 1) / experts if isinstance(experts, int) else 1
        per_token = per_target = 0.0
        for name, module in model.named_modules():
            matrices = [] if isinstance(module, nn.Embedding) else [p for p in module.parameters(False) if p.ndim > 1]
            # Forward, back to the input and, unless it is frozen, back to the weight.
            cost = sum((6 if p.requires_grad else 4) * p.numel() for p in matrices)
            if module is head:
                per_target = cost
            else:
                per_token += cost * (active if "experts" in name.split(".") else 1)
        if settings is None:
            attended = sum(module.out.in_features for module in model.modules() if isinstance(module, Attention))
        else:
            attends = hasattr(settings, "num_attention_heads")
            attended = attends * getattr(settings, "num_hidden_layers", 0) * getattr(settings, "hidden_size", 0)
        return cls(per_token, per_target, 12 * attended)

    def __call__(self, batch: TextBatch) -> float:
        tokens, length = batch["input_ids"].numel(), batch["input_ids"].shape[1]
        targets = len(batch["scored"]) if "scored" in batch else tokens
        return tokens * (self.per_token + self.per_pair * length) + targets * self.per_target
