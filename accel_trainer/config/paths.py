"""Refusing a mistyped path at once, before the libraries that would read it have loaded."""

import dataclasses
import glob
import os
import re

from accel_trainer.config.schema import Config
from accel_trainer.config.tree import flag, flatten
from accel_trainer.errors import UsageError
from accel_trainer.io.files import user_path

_HUB_NAME = re.compile(r"[\w-]+/[\w-][\w.-]*")
_DATA_SUFFIXES = (".txt", ".json", ".jsonl", ".csv", ".parquet", ".gz", ".npz", ".h5", ".xlsx", ".yaml")


def require_paths(config: Config) -> None:
    """Refuse only what is plainly missing. The readers have the last word."""
    settings = flatten(dataclasses.asdict(config))
    for key, remedy in config.required_paths.items():
        for written in settings[key] if isinstance(settings[key], tuple | list) else [settings[key]]:
            if written and _is_missing(written):
                raise UsageError(f"{flag(key)} {written} does not exist. {remedy}")


def _is_missing(written: str) -> bool:
    path = user_path(written)
    if os.path.lexists(path) or any(glob.iglob(str(path), recursive=True)):  # noqa: PTH207 (it may be absolute)
        return False
    may_be_on_a_hub = _HUB_NAME.fullmatch(written) and not path.parent.exists() and path.suffix not in _DATA_SUFFIXES
    return not may_be_on_a_hub
