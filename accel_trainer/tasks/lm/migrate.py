"""The language model's files of earlier formats, as format 2 has them."""

from datetime import date
from pathlib import Path
from typing import Any


def migrated_format(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    """format.json. At first it had only the kind of data and the context. `folder` is the one that it is in."""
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
