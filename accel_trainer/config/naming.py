"""The name of a run's folder, by which the same command finds it again."""

import hashlib
import json
import os
from collections.abc import Collection
from pathlib import Path

from accel_trainer.config.schema import Config
from accel_trainer.config.tree import differences, flatten, to_tree, without
from accel_trainer.io.files import read_json, user_path

#: Version 0.1 took settings of these names as operational in any task, and users' tasks have runs named that way.
OPERATIONAL_IN_0_1 = ("activation_checkpointing", "sample")
#: A user's task may have had settings of its own by these names, which were then in its runs' names.
SHARED_SINCE_0_2 = ("activation_checkpointing", "cpu_offload")


def run_path(task_name: str, config: Config) -> Path:
    if config.out:
        return _of_this_trial(user_path(config.out), config)
    path = _hashed(task_name, config, config.operational)
    as_with_their_own = _hashed(task_name, config, set(config.operational) - set(SHARED_SINCE_0_2))
    if as_with_their_own.exists():
        return as_with_their_own
    unhashed = (*OPERATIONAL_IN_0_1, *config.added_to_presets)
    older_path = _hashed(task_name, config, (*config.operational, *unhashed))
    if older_path != path and _was_begun_with(older_path, config, unhashed):
        return older_path
    return path


def agents_trial() -> str | None:
    """The id of this trial, under `wandb agent`."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


def _of_this_trial(out: Path, config: Config) -> Path:
    """`wandb agent` gives every trial the same --out, so each gets a folder in it, unless it is this run's already."""
    trial = agents_trial()
    if not trial or out.name == trial:
        return out
    record = out / "config.json"
    if record.exists() and not differences(read_json(record), without(to_tree(config), config.operational)):
        return out
    return out / trial


def _hashed(task_name: str, config: Config, left_out: Collection[str]) -> Path:
    """Only what differs from the defaults counts, so that a flag added by a later version does not rename old runs."""
    defaults = flatten(to_tree(type(config)()))
    settings = flatten(without(to_tree(config), left_out))
    chosen = {key: value for key, value in settings.items() if defaults.get(key) != value}
    digest = hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()
    return Path("runs") / f"{task_name}-{digest[:8]}"


def _was_begun_with(run: Path, config: Config, names: Collection[str]) -> bool:
    if not (run / "config.json").exists():
        return False
    changed = differences(read_json(run / "config.json"), to_tree(config))
    return not any(key in names or key.partition(".")[0] in names for key in changed)
