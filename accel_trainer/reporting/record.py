"""config.json, and the description of a run that is printed at its start."""

import importlib.metadata
import logging
import platform
import sys
import textwrap
from pathlib import Path
from typing import Any

import psutil
from torch import nn

from accel_trainer.config.tree import flatten, to_tree
from accel_trainer.plan import Plan
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.task import Task

log = logging.getLogger(__name__)

MAX_MODEL_LINES = 40


def make_record(task: Task[Any], plan: Plan, runtime: Runtime, lr: float) -> dict[str, Any]:
    resolved = {
        "total_steps": plan.total_steps,
        "training_examples": None if plan.endless else plan.examples,
        "micro_batch_size": plan.micro_batch_size,
        "accumulation": plan.accumulation,
        "lr": lr,
        **runtime.describe(),
    }
    environment = {
        "command": sys.argv,
        "folder": str(Path.cwd()),
        "python": platform.python_version(),
        **{name: _version(name) for name in ("accel-trainer", "torch", "accelerate", "safetensors", "numpy")},
        "platform": platform.platform(),
        "cpu_count": psutil.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
    }
    return {"task": task.name, **to_tree(task.config), "resolved": resolved, "environment": environment}


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def introduce(record: dict[str, Any], model: nn.Module) -> None:
    settings = flatten({key: value for key, value in record.items() if key not in ("task", "resolved", "environment")})
    words = " ".join(f"{key}={value}".replace(", ", ",") for key, value in settings.items() if value not in (None, []))
    log.info(
        "Settings:\n%s",
        textwrap.fill(
            words, 110, initial_indent="  ", subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        ),
    )
    lines = repr(model).splitlines()
    log.info("Model: %s", "\n".join(lines if len(lines) <= MAX_MODEL_LINES else [*lines[:MAX_MODEL_LINES], "  ..."]))
    sizes = [(parameter.numel(), parameter.requires_grad) for parameter in model.parameters()]
    log.info("%s parameters, %s trained.", f"{sum(n for n, _ in sizes):,}", f"{sum(n for n, t in sizes if t):,}")
    log.info(
        "{total_steps:,} updates of {batch} examples = {world_size} process(es) x {accumulation} x {micro_batch_size}, "
        "peak learning rate {lr:g}; {precision} on {hardware}, {threads} thread(s) each{note}.".format(
            **record["resolved"],
            batch=record["batch_size"],
            note="".join(f", {how}" for how in ("sharded", "compiled") if record["resolved"][how]),
        )
    )
