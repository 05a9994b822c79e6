"""Deciding whether a run folder can be continued by this command, and saying what is different."""

import contextlib
import hashlib
import logging
import platform
import secrets
import time
from collections.abc import Mapping
from enum import Enum, auto
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from accel_trainer.checkpoint.checkpointer import latest
from accel_trainer.checkpoint.storage.run_folder import RunFolder
from accel_trainer.checkpoint.train_state import read_state
from accel_trainer.config.schema import Config
from accel_trainer.config.secrets import MASK, masked
from accel_trainer.config.tree import deciding_settings, differences, flag, without
from accel_trainer.errors import AnotherRunError, UsageError
from accel_trainer.io.files import read_json, replace_file
from accel_trainer.io.jsonl import rows_backwards
from accel_trainer.io.ownership import refuse_others_files
from accel_trainer.io.statuses import CONCLUDED
from accel_trainer.runtime.launch import launcher
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.task import Task

log = logging.getLogger(__name__)

SHARING_SECONDS = 15.0  # For a network file system to show a new file.
#: If these keys of an identity change, the stored weights do not fit; if those, the optimizer's state does not.
OF_THE_WEIGHTS = {"task", "parameters", "parameter_layout"}
OPTIMIZER_KINDS = {"optim.name", "own_optimizer"}


class _Contents(Enum):
    NOTHING = auto()
    NO_RESULTS = auto()  # A run that ended before it had logged an update.
    RESULTS = auto()


def require_shared(run: Path, runtime: Runtime) -> None:
    """On several machines, each must see the file that process 0 leaves in the run folder."""
    if runtime.world_size == launcher.local_world_size():
        return
    token = runtime.on_main(lambda: secrets.token_hex(4))
    marker = run / f".shared-{token}"
    created = [folder for folder in (run, *run.parents) if not folder.exists()]
    runtime.on_main(lambda: replace_file(marker, b""))

    seen = _appears(marker, within=min(SHARING_SECONDS, runtime.timeout))
    places = runtime.gather(None if seen else f"{run.absolute()} on {platform.node()}")
    if runtime.is_main:
        marker.unlink()
        with contextlib.suppress(OSError):
            for folder in created:
                folder.rmdir()
    runtime.wait_for_all()
    if blind := [place for place in places if place]:
        raise UsageError(
            f"The nodes do not share the run folder: {blind[0]} is not process 0's. Put --out on a shared file system."
        )


def _appears(file: Path, within: float) -> bool:
    """Whether the file shows up.

    That is found by listing, because a network file system remembers for a while that a name did not exist.
    """
    deadline = time.monotonic() + within
    while file not in file.parent.glob(".*"):
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.2)
    return True


def find_checkpoint(run_folder: RunFolder, runtime: Runtime) -> Path | None:
    """Lock the run folder, unless it is new, and return the checkpoint to resume from. None means a fresh start."""
    contents = runtime.on_main(lambda: _claim(run_folder))
    if contents is _Contents.NOTHING:
        return None
    checkpoint = latest(run_folder, runtime)
    if contents is _Contents.NO_RESULTS and not runtime.on_main(run_folder.damaged.exists):
        # Its initial state is not worth keeping, and its mended command may differ.
        return None if checkpoint == run_folder.checkpoint(0) else checkpoint
    if checkpoint is None:
        raise UsageError(f"{run_folder.path} holds a run, but no usable checkpoint. {run_folder.remedy}")
    return checkpoint


def _claim(run_folder: RunFolder) -> _Contents:
    if not any(run_folder.path.glob("*")):
        return _Contents.NOTHING
    refuse_others_files(run_folder.path, run_folder.task_names)
    run_folder.lock()
    rows = (row for row, _ in rows_backwards(run_folder.path / "metrics.jsonl"))
    trained = any(row["step"] or row.get("event") == "rollback" for row in rows)
    if trained or run_folder.best.exists() or run_folder.last.exists():
        return _Contents.RESULTS
    return _Contents.NO_RESULTS


def identity(task: Task[Any], model: nn.Module, examples: int) -> dict[str, Any]:
    """What cannot change within one run."""
    config = task.config
    layout = sorted(
        (name, tuple(tensor.shape), tensor.requires_grad)
        for name, tensor in model.state_dict(keep_vars=True).items()
        if isinstance(tensor, Tensor)
    )
    facts = {
        "task": task.name,
        "seed": config.seed,
        "batch_size": config.batch_size,
        "optim": {"name": config.optim.name},
        "eval": {"metric": config.eval.metric, "mode": config.eval.mode},
        "stage": stage_name(config),
        "training_examples": examples,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "parameter_layout": hashlib.sha256(repr(layout).encode()).hexdigest()[:12],
        **task.identity(),
    }
    return masked(facts)


def stage_name(config: Config) -> str:
    return config.stage or ("finetune" if config.init_from else "train")


def changed_identity(checkpoint: Path, now: dict[str, Any], config: Config) -> dict[str, str]:
    """What differs, by dotted name. That is refused, unless it is accepted and the weights still fit."""
    state = read_state(checkpoint)
    nothing_is_chosen = (
        state["counters"]["best"]["value"] is None and not RunFolder(checkpoint.parent.parent).best.exists()
    )
    changed = differences(state["identity"], without(now, ["eval"]) if nothing_is_chosen else now)
    weights_fit = not changed.keys() & OF_THE_WEIGHTS
    if changed and not (config.accept_changes and weights_fit):
        raise another_run(checkpoint, [f"{key}: {change}" for key, change in changed.items()], weights_fit)
    return changed


def another_run(checkpoint: Path, changes: list[str], may_be_accepted: bool = True) -> AnotherRunError:
    run = checkpoint.parent.parent
    lines = "".join(f"\n  {change}" for change in changes)
    accepting = " To go on regardless, add --accept-changes." if may_be_accepted else ""
    return AnotherRunError(
        f"{run} holds a run with other data or settings, or other code, so this command cannot resume it:{lines}\n"
        f"Undo the change, or choose another --out (with --init-from {run} to begin from its weights).{accepting}"
    )


def changed_settings(checkpoint: Path, config: Config) -> dict[str, str]:
    """The changes that a stopped run allows though they alter the result, by dotted name. Files may have moved."""
    before = read_json(checkpoint / "config.json")
    changed = differences(before, without(deciding_settings(config), config.paths))
    secrets_left_out = {key for key, change in changed.items() if change.startswith(f"{MASK} ->")}
    left_out = (*config.factories, *config.scoring_code, *secrets_left_out)
    return {key: change for key, change in changed.items() if key not in left_out}


def listed(changed: Mapping[str, str]) -> list[str]:
    return [f"{flag(key)} {change}" for key, change in changed.items()]


def completed(run: Path, step: int, total_steps: int, stopped_early: bool, is_a_trial: bool) -> dict[str, Any] | None:
    """The summary of a run that has nothing left to do. A sweep does not try a diverged one again."""
    summary = RunFolder(run).summary()
    if is_a_trial and summary.get("status") == "diverged":
        return summary
    concluded = summary.get("status") in CONCLUDED and summary.get("step") == step
    if concluded and (step >= total_steps or stopped_early):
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
        how = "extended" if total_steps > before else "shortened"
        log.warning(
            f"The run is {how} from {before} to {total_steps} updates. The schedule is laid out again over all "
            f"{total_steps}, which puts the learning rate at {next_lr:.3g} for update {step + 1}."
        )
