"""metrics.jsonl, which stays one history across resumes and rollbacks."""

import json
import mmap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from accel_trainer.io.files import finite, writing

Row = dict[str, Any]


def headline(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """The metrics without the breakdowns, such as test/mae/3, which are stored but not shown."""
    return {name: value for name, value in metrics.items() if name.count("/") < 2}


def parse_row(line: bytes) -> Row | None:
    """The row, or None for a line that is damaged, or is not a row."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


@contextmanager
def mapped(path: Path) -> Iterator[mmap.mmap | bytes]:
    """The file's content, of which only what is looked at is read. A missing file is empty."""
    if not path.exists() or not path.stat().st_size:
        yield b""
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content


class PlacedRow(NamedTuple):
    row: Row
    end: int  # The offset after its line.


def rows_backwards(path: Path) -> Iterator[PlacedRow]:
    """Each whole row, last first."""
    with mapped(path) as content:
        end = content.rfind(b"\n") + 1
        while end:
            start = content.rfind(b"\n", 0, end - 1) + 1
            row = parse_row(content[start:end])
            if row is not None:
                yield PlacedRow(row, end)
            end = start


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with writing(path):
            self._file = path.open("ab", buffering=0)
        self._already_written: set[tuple[int, str]] = set()  # Steps with the names of their metrics.

    def write(self, row: Row) -> None:
        row = {key: value for key, value in row.items() if (row["step"], key) not in self._already_written}
        if row.keys() == {"step"}:
            return
        unwritten = (json.dumps(finite(row)) + "\n").encode()
        with writing(self.path):
            while unwritten:
                count = self._file.write(unwritten)
                unwritten = unwritten[count:]

    def rewind(self, step: int, keep_events: bool = False) -> None:
        """Drop the rows after `step`, and a line that a crash cut short. Only the end of the file is read."""
        self._already_written = set()
        later_events = []
        kept_bytes = 0
        for row, end in rows_backwards(self.path):
            if row["step"] > step:
                if keep_events and "event" in row and not kept_bytes:
                    later_events.append(row)
                continue
            kept_bytes = kept_bytes or end
            if row["step"] < step:
                break
            # The step's evaluation may be repeated, if its checkpoint was written before the evaluation ended.
            if "event" not in row:
                self._already_written |= {(step, key) for key in row if "/" in key}

        with writing(self.path):
            self._file.truncate(kept_bytes)
        for row in reversed(later_events):
            self.write(row)

    def close(self) -> None:
        self._file.close()
