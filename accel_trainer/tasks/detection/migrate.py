"""The detector's files of earlier formats, as format 2 has them."""

from pathlib import Path
from typing import Any

from accel_trainer import read_json


def migrated_classes(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Bring classes.json up to date. At first there was one way to split, and only a flag gave the crop."""
    if "crop" not in stored and (folder / "config.json").is_file():
        stored = {**stored, "crop": read_json(folder / "config.json").get("augment", {}).get("crop")}
    return {"split_by": "count", "crop": None, **stored}
