"""Refusing a model that plainly cannot fit, before any of it is downloaded, read or drawn."""

from accel_trainer import OPTIMIZER_STATES, RunMode
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.models.frozen import BYTES_PER_WEIGHT, Held

FP32_BYTES = 4


def require_room(config: LanguageModelConfig, mode: RunMode, parameters: int, held: Held = "fp32") -> None:
    remedy = "Use --parallel fsdp on more processes"
    if config.model.lora_rank or not mode.training:
        bytes_each: float = BYTES_PER_WEIGHT[held]
        remedy += ", or --model.dtype nf4" if config.model.lora_rank and held != "nf4" else ""
    else:
        weight_and_gradient = 2
        bytes_each = FP32_BYTES * (weight_and_gradient + OPTIMIZER_STATES[config.optim.name])
        remedy += ", or train adapters with --model.lora-rank" if config.model.has_weights else ""
    mode.machine.require_room(parameters * bytes_each, f"{remedy}.")
