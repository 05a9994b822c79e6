"""format.json: what a run settled about its data, so that a resume reads it alike and predicting needs none."""

import json
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Literal, Self

from accel_trainer import read_json
from accel_trainer.tasks.lm.data.form import Style
from accel_trainer.tasks.lm.migrate import migrated_format

FORMAT_FILE = "format.json"


@dataclass(frozen=True)
class StoredFormat:
    style: Style
    context: int
    cut_at: int | None  # The length to which examples were cut, if the context was then chosen to suit them.
    commits: dict[str, str]  # Of the hub's data sets, by name.
    split_by: Literal["content", "position"]
    needs_all_named: bool  # Whether a folder has splits only if every file is named for one.

    @classmethod
    def read(cls, folder: Path) -> Self:
        stored = migrated_format(read_json(folder / FORMAT_FILE), folder)
        style = Style(
            stored["kind"], stored["takes_chats"], stored["pairs_as_chats"], date.fromisoformat(stored["day"])
        )
        return cls(style, *(stored[name] for name in ("context", "cut_at", "commits", "split_by", "needs_all_named")))

    def as_json(self) -> bytes:
        others = {name: value for name, value in vars(self).items() if name != "style"}
        return json.dumps(vars(self.style) | others, default=date.isoformat).encode()
