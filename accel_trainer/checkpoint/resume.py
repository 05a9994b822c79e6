"""Deciding whether a run folder can be continued by this command, and saying what is different."""

import contextlib
import hashlib
import logging
import platform
import secrets
import time
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from accel_trainer.checkpoint.checkpointer import first_whole
from accel_trainer.checkpoint.storage.run_folder import Store
from accel_trainer.checkpoint.train_state import read_state
from accel_trainer.config.tree import defining, differences, flag, to_tree
from accel_trainer.errors import UsageError
from accel_trainer.io.files import read_json, replace_file
from accel_trainer.io.jsonl import rows_backwards
from accel_trainer.runtime import launcher
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.task import Task

log = logging.getLogger(__name__)

SHARING_SECONDS = 15.0  # For a network file system to show a new file.


def require_shared(run: Path, runtime: Runtime) -> None:
    """On several machines, each must see the file that process 0 leaves in the run folder."""
    if runtime.world_size == launcher.local_world_size():
        return
    marker = run / f".shared-{runtime.on_main(lambda: secrets.token_hex(4))}"
    created = [folder for folder in (run, *run.parents) if not folder.exists()] if runtime.is_main else []
    runtime.on_main(lambda: replace_file(marker, b""))
    deadline = time.monotonic() + min(SHARING_SECONDS, runtime.timeout)
    while not (seen := any(file.name == marker.name for file in run.glob(".*"))) and time.monotonic() < deadline:
        time.sleep(0.2)
    blind = [place for place in runtime.gather(None if seen else f"{run.absolute()} on {platform.node()}") if place]
    if runtime.is_main:
        marker.unlink()
        with contextlib.suppress(OSError):
            for folder in created:
                folder.rmdir()
    runtime.wait_for_all()
    if blind:
        raise UsageError(
            f"The nodes do not share the run folder: {blind[0]} is not process 0's. Put --out on a shared file system."
        )


def find_checkpoint(store: Store, runtime: Runtime) -> Path | None:
    """Lock the run folder, unless it is new, and return the checkpoint to resume from. None means a fresh start."""
    if (has_results := runtime.on_main(lambda: _claim(store))) is None:
        return None
    folder = first_whole(store, runtime, order=lambda step: -step)
    if not has_results and not runtime.on_main(store.damaged.exists):
        # A run that ended before it had any result holds nothing worth keeping, and its mended command may differ.
        return None if folder == store.folder(0) else folder
    if folder is None:
        raise UsageError(f"{store.run} holds a run, but no usable checkpoint. {store.remedy}")
    return folder


def _claim(store: Store) -> bool | None:
    """Whether the folder holds results; None if it is new."""
    if not any(store.run.glob("*")):
        return None
    store.lock()
    config = store.run / "config.json"
    if config.exists() and not store.root.exists() and "resolved" not in read_json(config):
        raise UsageError(f"{store.run} holds a config.json that is not a run's. Choose another --out.")
    rows = rows_backwards(store.run / "metrics.jsonl")
    trained = any(row["step"] or row.get("event") == "rollback" for _, row in rows)
    return trained or any((store.run / name).exists() for name in ("best", "last"))


def identity(task: Task[Any], model: nn.Module, examples: int) -> dict[str, Any]:
    """What cannot change within one run."""
    config = task.config
    tensors = {name: t for name, t in model.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}
    shapes = [(name, tuple(tensor.shape), tensor.requires_grad) for name, tensor in tensors.items()]
    return {
        "task": task.name,
        "seed": config.seed,
        "batch_size": config.batch_size,
        "optim": {"name": config.optim.name},
        "eval": {"metric": config.eval.metric, "mode": config.eval.mode},
        "stage": stage_name(task),
        "training_examples": examples,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "parameter_layout": hashlib.sha256(repr(sorted(shapes)).encode()).hexdigest()[:12],
        **task.identity(),
    }


def stage_name(task: Task[Any]) -> str:
    return task.config.stage or ("finetune" if task.config.init_from else "train")


def require_same_run(checkpoint: Path, now: dict[str, Any]) -> None:
    if changed := differences(read_state(checkpoint)["identity"], now):
        run = checkpoint.parent.parent
        lines = "".join(f"\n  {key}: {change}" for key, change in changed.items())
        raise UsageError(
            f"{run} holds a run with other data or settings, so this command cannot resume it:{lines}\n"
            f"Undo the change, or choose another --out (with --init-from {run} to begin from its weights)."
        )


def changed_settings(checkpoint: Path, task: Task[Any]) -> list[str]:
    """The changes that are allowed but alter the result."""
    changed = differences(defining(read_json(checkpoint / "config.json")), defining(to_tree(task.config)))
    return [f"{flag(key)} {change}" for key, change in changed.items()]


def completed(run: Path, step: int, total_steps: int, out_of_patience: bool) -> dict[str, Any] | None:
    """The summary of a run that has nothing left to do."""
    try:
        summary = read_json(run / "summary.json")
    except UsageError:
        summary = {}
    concluded = summary.get("status") in ("finished", "early_stopped") and summary.get("step") == step
    if concluded and (step >= total_steps or out_of_patience):
        return summary
    if step > total_steps:
        raise UsageError(f"{run} has taken {step} updates, more than --duration's {total_steps}. Give a longer one.")
    return None


def announce(checkpoint: Path, step: int, total_steps: int, next_lr: float, changes: list[str]) -> None:
    log.info("Resuming from %s, at update %d of %d.", checkpoint, step, total_steps)
    if changes:
        log.warning("Changed since the checkpoint: %s.", "; ".join(changes))
    before = read_json(checkpoint / "config.json")["resolved"]["total_steps"]
    if before != total_steps and step < total_steps:
        log.warning(
            "The run is %s from %d to %d updates. The schedule is laid out again over all %d, "
            "which puts the learning rate at %.3g for update %d.",
            *("extended" if total_steps > before else "shortened", before, total_steps, total_steps, next_lr, step + 1),
        )
