"""format.json: what a run settled about its data, so that a resume reads it alike and predicting needs none."""

import json
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Self

from accel_trainer import read_json
from accel_trainer.tasks.lm.data.form import Style

FORMAT_FILE = "format.json"
READING = 2  # Of the rows. data/version_1.py has the one before.


@dataclass(frozen=True)
class StoredFormat:
    style: Style
    context: int
    cut_at: int | None  # The length to which examples were cut, if the context was then chosen to suit them.
    commits: dict[str, str]  # Of the hub's data sets, by name.
    reading: int = READING
    began_in_version_1: bool = False

    @classmethod
    def read(cls, folder: Path) -> Self:
        stored = read_json(folder / FORMAT_FILE)
        kind = stored["kind"]
        if "reading" not in stored:
            style = Style(kind, takes_chats=kind == "chats", pairs_as_chats=kind == "chats", day=_first_day(folder))
            return cls(style, stored["context"], cut_at=None, commits={}, reading=1, began_in_version_1=True)
        style = Style(kind, stored["takes_chats"], stored["pairs_as_chats"], date.fromisoformat(stored["day"]))
        others = {name: stored[name] for name in ("context", "cut_at", "commits", "reading", "began_in_version_1")}
        return cls(style, **others)

    def as_json(self) -> bytes:
        others = {name: value for name, value in vars(self).items() if name != "style"}
        return json.dumps(vars(self.style) | others, default=date.isoformat).encode()


def _first_day(folder: Path) -> date:
    """Version 1 stored no date, but its log begins with one. `folder` is best/, last/ or in checkpoints/."""
    run = folder.parent.parent if folder.parent.name == "checkpoints" else folder.parent
    try:
        with (run / "train.log").open("rb") as log:
            return date.fromisoformat(log.read(len("2000-01-01")).decode())
    except (OSError, ValueError):
        return date.today()
