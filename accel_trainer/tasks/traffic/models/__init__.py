"""The registry of forecasters. It is read while the flags are parsed, so it imports none of them, and no torch."""

from pathlib import Path

#: The values of --model.name. Each is a file in this folder that defines FORECASTER: see forecaster.py.
FORECASTERS = [
    "stid",
    "mixer",
    "agcrn",
    "stgncde",
    "dcrnn",
    "staeformer",
    "gwnet",
]


def is_users_own(name: str) -> bool:
    """Whether --model.name is a module:factory."""
    return ":" in name


def is_pretrained(name: str) -> bool:
    """Whether --model.name is a pretrained forecaster, on the hub or in a folder."""
    return name not in FORECASTERS and not is_users_own(name) and ("/" in name or Path(name, "config.json").exists())
