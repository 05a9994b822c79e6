"""config.json, and the description of a run that is logged at its start."""

import importlib.metadata
import logging
import platform
import sys
import textwrap
from pathlib import Path
from typing import Any

import psutil
from torch import nn

from accel_trainer.config.secrets import masked_text
from accel_trainer.config.tree import flatten, to_tree, without
from accel_trainer.config.validation import given_secrets
from accel_trainer.io.display import WIDTH, counted
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.runtime.sharding.placement import count_parameters
from accel_trainer.updates import Plan

log = logging.getLogger(__name__)

MAX_MODEL_LINES = 40


def make_record(task_name: str, plan: Plan, runtime: Runtime, lr: float) -> dict[str, Any]:
    resolved = {
        "total_steps": plan.total_steps,
        "training_examples": None if plan.endless else plan.examples,
        "micro_batch_size": plan.micro_batch_size,
        "accumulation": plan.accumulation,
        "lr": lr,
        **runtime.describe(),
    }
    environment = {
        "command": [masked_text(word, given_secrets(runtime.config)) for word in sys.argv],
        "folder": str(Path.cwd()),
        "python": platform.python_version(),
        **{name: _version(name) for name in ("accel-trainer", "torch", "accelerate", "safetensors", "numpy")},
        "platform": platform.platform(),
        "cpu_count": psutil.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
    }
    return {"task": task_name, **to_tree(runtime.config), "resolved": resolved, "environment": environment}


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def introduce(record: dict[str, Any], model: nn.Module) -> None:
    log.debug("Settings:\n%s", _settings_paragraph(record))

    lines = repr(model).splitlines()
    if len(lines) > MAX_MODEL_LINES:
        lines = [*lines[:MAX_MODEL_LINES], "  ..."]
    log.debug("Model: %s", "\n".join(lines))
    parameters = count_parameters(model)
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    log.info(f"{parameters:,} parameters, {trained:,} trained.")

    resolved = record["resolved"]
    precision = resolved["precision"]
    if resolved["scoring_precision"] != precision:
        precision += f" (scores in {resolved['scoring_precision']})"
    hardware = f"{precision} on {resolved['hardware']}, {counted(resolved['threads'], 'thread')} each"
    ways = ("sharded", "offloaded", "activation_checkpointing", "compiled")
    extras = [how.replace("_", " ") for how in ways if resolved[how]]
    log.info("%s.", ", ".join([hardware, *extras]))
    updates = f"{counted(resolved['total_steps'], 'update')} of {counted(record['batch_size'], 'example')}"
    processes = counted(resolved["world_size"], "process", "processes")
    division = " x ".join(
        [
            processes,
            counted(resolved["accumulation"], "micro-batch", "micro-batches"),
            counted(resolved["micro_batch_size"], "example"),
        ]
    )
    log.info("%s = %s, peak learning rate %g.", updates, division, resolved["lr"])


def _settings_paragraph(record: dict[str, Any]) -> str:
    settings = flatten(without(record, ("task", "resolved", "environment")))
    words = [f"{key}={value}".replace(", ", ",") for key, value in settings.items() if value not in (None, [])]
    wrapper = textwrap.TextWrapper(WIDTH, "  ", "  ", break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(" ".join(words))
