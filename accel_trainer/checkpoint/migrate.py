"""What earlier formats stored, as format 2 has it. Each task does the same for its own files, in its migrate.py.

That is done in memory, as a file is read. Nothing on disk changes, so no kill can catch a run half migrated, and a
read-only one opens too. What a run writes from then on is in format 2.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accel_trainer.io.files import read_json

#: The formats that are read. Version 1 came in two shapes, of which the later has more keys.
VERSIONS = (1, 2)


def state(stored: Mapping[str, Any]) -> dict[str, Any]:
    """state.json."""
    return {"optimizer": {"state": {}, "groups": []}, "initial_metrics": {}, **stored}


def behaviour(checkpoint: Path) -> dict[str, Any]:
    """What the run of a checkpoint without behaviour.json noted, as far as that can be computed again."""
    resolved = read_json(checkpoint / "config.json")["resolved"]
    arithmetic = resolved["precision"] if resolved["device"] == "cpu" else None
    return {"optimizer": {"lr": resolved["lr"]}, "conditions": {"arithmetic": arithmetic}}


def summary(stored: Mapping[str, Any]) -> dict[str, Any]:
    """summary.json. A report used to show these results of any task."""
    if isinstance(stored.get("highlights"), dict):
        return dict(stored)
    baselines = {"val": "val_baselines", "test": "baselines"}
    return {**stored, "highlights": {"baselines": baselines, "texts": {"sample": "Sample from the best weights"}}}
