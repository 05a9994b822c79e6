"""The language model's files of earlier formats, as format 2 has them."""

from datetime import date
from pathlib import Path
from typing import Any

from safetensors import safe_open

PACKING_STATE = ".base_layer.weight."


def migrated_format(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Bring the format.json in `folder` up to date. At first it had only the kind of data and the context."""
    stored = {"split_by": "position", "needs_all_named": True, **stored}
    if "takes_chats" in stored:
        return stored
    run = folder.parent.parent if folder.parent.name == "checkpoints" else folder.parent
    try:
        with (run / "train.log").open("rb") as log:  # It begins with the run's first day.
            day = date.fromisoformat(log.read(len("2000-01-01")).decode())
    except (OSError, ValueError):
        day = date.today()
    has_chats = stored["kind"] == "chats"
    style = {"takes_chats": has_chats, "pairs_as_chats": has_chats, "day": day.isoformat()}
    return {"cut_at": None, "commits": {}, **style, **stored}


def has_packing_state(folder: Path) -> bool:
    """Format 1 stored a quantised base's scales among the adapters, and a digest that depended on the processor."""
    with safe_open(folder / "model.safetensors", "np") as weights:
        return any(PACKING_STATE in name for name in weights.keys())  # noqa: SIM118 (it is no dict)


def drop_packing_state(weights: dict[str, Any]) -> None:
    for name in [name for name in weights if PACKING_STATE in name]:
        del weights[name]
