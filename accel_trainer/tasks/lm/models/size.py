"""What a model costs: the arithmetic of an update, and whether it can fit at all."""

from dataclasses import dataclass
from typing import Self

from torch import nn

from accel_trainer import OPTIMIZER_STATES, RunMode
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.data.packing import TextBatch
from accel_trainer.tasks.lm.models.pretrained.frozen import BYTES_PER_WEIGHT, Held

# A multiplication and an addition in each pass: forward, back to the input and, if it trains, back to the weight.
PER_TRAINED_WEIGHT = 6
PER_FROZEN_WEIGHT = 4
PER_ATTENTION_CHANNEL = 12  # Two products, for the scores and the values, in three passes each.


@dataclass(frozen=True)
class Flops:
    """An update's arithmetic, counted as in the PaLM paper: matrix products alone, and nothing that is recomputed."""

    per_token: float
    per_target: float  # The output layer's.
    per_pair: float  # For each token and each place in its row.

    @classmethod
    def of(cls, model: nn.Module, head: nn.Module | None, attention_width: int, active_experts: float = 1.0) -> Self:
        """`attention_width` is summed over the layers. `active_experts` is the share of experts that a token uses."""
        per_token = 0.0
        per_target = 0.0
        in_head = set() if head is None else set(head.modules())
        for name, module in model.named_modules():
            flops = _own_flops(module)
            if name.endswith("lora_embedding_A"):  # A look-up too.
                continue
            if module in in_head:
                per_target += flops
            elif "experts" in name.split("."):
                per_token += flops * active_experts
            else:
                per_token += flops
        return cls(per_token, per_target, PER_ATTENTION_CHANNEL * attention_width)

    def for_batch(self, batch: TextBatch) -> float:
        rows, length = batch["input_ids"].shape
        tokens = rows * length
        targets = len(batch["scored"]) if "scored" in batch else tokens
        return tokens * (self.per_token + self.per_pair * length) + targets * self.per_target


def _own_flops(module: nn.Module) -> int:
    """The FLOPs for one token, in the module's matrices and not its children's."""
    if isinstance(module, nn.Embedding):  # A look-up, and not a product.
        return 0
    flops = 0
    for parameter in module.parameters(recurse=False):
        if parameter.ndim > 1:
            per_weight = PER_TRAINED_WEIGHT if parameter.requires_grad else PER_FROZEN_WEIGHT
            flops += per_weight * parameter.numel()
    return flops


def require_room(config: LanguageModelConfig, mode: RunMode, parameters: int, held: Held = "fp32") -> None:
    """Refuse a model that plainly cannot fit, before any of it is downloaded, read or drawn."""
    remedy = "Use --parallel fsdp on more processes"
    if config.model.lora_rank or not mode.training:
        bytes_each: float = BYTES_PER_WEIGHT[held]
        if config.model.lora_rank and held != "nf4":
            remedy += ", or --model.dtype nf4"
    else:
        weight_and_gradient = 2
        bytes_each = BYTES_PER_WEIGHT["fp32"] * (weight_and_gradient + OPTIMIZER_STATES[config.optim.name])
        if config.model.has_weights:
            remedy += ", or train adapters with --model.lora-rank"
    mode.machine.require_room(parameters * bytes_each, f"{remedy}.")
