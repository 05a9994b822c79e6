"""The name of a run's folder, by which the same command finds it again."""

import glob
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accel_trainer.config.schema import Config
from accel_trainer.config.tree import deciding_settings, differences, flatten, to_tree, without
from accel_trainer.errors import UsageError
from accel_trainer.io.files import read_json, user_path
from accel_trainer.io.statuses import CONCLUDED

RUNS = Path("runs")


def run_path(task_name: str, config: Config) -> Path:
    """A stopped run with these settings is found under any name, since a default or a preset may have changed since."""
    if config.out:
        return _of_this_trial(user_path(config.out), config)
    path = default_folder(task_name, config)
    if path.exists():
        return path
    stopped = (run for run in runs_with_settings(task_name, config) if _is_stopped_and_was_not_named(run))
    return next(stopped, path)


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


def default_folder(task_name: str, config: Config) -> Path:
    """Only what differs from the defaults counts, so that a flag added by a later version does not rename a run."""
    defaults = flatten(to_tree(type(config)()))
    settings = flatten(without(to_tree(config), config.operational))
    chosen = {key: value for key, value in settings.items() if defaults.get(key) != value}
    digest = hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()
    return RUNS / f"{task_name}-{digest[:8]}"


def runs_with_settings(task_name: str, config: Config) -> Iterator[Path]:
    """The runs with these settings among the task's default folders."""
    settings = deciding_settings(config)
    for run in sorted(RUNS.glob(f"{glob.escape(task_name)}-*")):
        stored = _read(run / "config.json")
        if stored.get("task") == task_name and not differences(stored, settings):
            yield run


def is_stopped(run: Path) -> bool:
    return _read(run / "summary.json").get("status") not in CONCLUDED


def _is_stopped_and_was_not_named(run: Path) -> bool:
    return is_stopped(run) and not _read(run / "config.json").get("out")


def _read(path: Path) -> dict[str, Any]:
    """A JSON file's content, which is empty if it is missing or damaged."""
    try:
        return read_json(path)
    except UsageError:
        return {}
