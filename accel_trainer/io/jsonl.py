"""metrics.jsonl, which stays one history across resumes and rollbacks."""

import json
import mmap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from accel_trainer.io.files import finite, writing

Row = dict[str, Any]


def headline(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Without the breakdowns, such as test/mae/3, which are stored but not shown."""
    return {name: value for name, value in metrics.items() if name.count("/") < 2}


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with writing(path):
            self._file = path.open("ab", buffering=0)
        self._already: set[tuple[int, str]] = set()

    def write(self, row: Row) -> None:
        row = {key: value for key, value in row.items() if (row["step"], key) not in self._already}
        if len(row) > 1:
            line = (json.dumps(finite(row)) + "\n").encode()
            with writing(self.path):
                while line:
                    line = line[self._file.write(line) :]

    def rewind(self, step: int, keep_events: bool = False) -> None:
        """Drop the rows after `step`, and a line that a crash cut short. Only the end of the file is read."""
        events, self._already = [], set()
        keep = None
        for end, row in rows_backwards(self.path):
            if row["step"] <= step:
                keep = end if keep is None else keep
                if row["step"] < step:
                    break
                # The step's evaluation may be repeated, if its checkpoint was written before the evaluation ended.
                self._already |= {(step, key) for key in row if "/" in key and "event" not in row}
            elif keep is None and keep_events and "event" in row:
                events.append(row)
        with writing(self.path):
            self._file.truncate(keep or 0)
        for row in reversed(events):
            self.write(row)

    def close(self) -> None:
        self._file.close()


def rows_backwards(path: Path) -> Iterator[tuple[int, Row]]:
    """Each whole row, last first, with the offset at which it ends."""
    if not path.exists() or not path.stat().st_size:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        end = text.rfind(b"\n") + 1
        while end:
            start = text.rfind(b"\n", 0, end - 1) + 1
            try:
                row = json.loads(text[start:end])
            except (ValueError, RecursionError):
                row = None
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                yield end, row
            end = start
