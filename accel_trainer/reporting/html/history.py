"""What a run folder says about its run, at a cost that does not grow with the run's length."""

import json
import math
import mmap
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from accel_trainer.errors import UsageError
from accel_trainer.io.files import read_json
from accel_trainer.io.jsonl import Row, headline

Points = list[tuple[float, float]]

READ_WHOLE = 2**22  # Bytes. From a longer metrics.jsonl, rows of each kind are taken at even distances.
SAMPLED_ROWS, MAX_POINTS, MAX_MARKS = 4000, 400, 150
MARKED = ("resume", "rollback", "skip")


@dataclass
class History:
    folder: Path
    summary: dict[str, Any]
    config: dict[str, Any]
    curves: dict[str, Points] = field(default_factory=dict)
    marks: list[Row] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (folder / "summary.json").exists():
            raise UsageError(f"{folder} is not a run folder: it has no summary.json.")
        history = cls(folder, read_json(folder / "summary.json"), read_json(folder / "config.json"))
        curves: dict[str, Points] = defaultdict(list)
        for kind in ("train", "val"):
            for row in _rows_with(folder / "metrics.jsonl", f'"{kind}/'):
                for name, value in headline(row).items():
                    if name.startswith((kind, "system")) and isinstance(value, int | float) and math.isfinite(value):
                        curves[name].append((row["step"], value))
        history.curves = {name: _averaged(points) for name, points in curves.items()}
        for event in MARKED:
            rows = [
                row for row in _rows_with(folder / "metrics.jsonl", f'"event": "{event}"') if row.get("event") == event
            ]
            history.marks += rows[:: len(rows) // MAX_MARKS + 1]
        return history


def _rows_with(path: Path, word: str) -> Iterator[Row]:
    """The first and the last such row are always among them."""
    if not path.exists() or not (size := path.stat().st_size):
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        needle, gap = word.encode(), size // SAMPLED_ROWS * (size > READ_WHOLE)
        at = text.find(needle)
        last = text.rfind(needle, 0, text.rfind(b"\n") + 1) if at >= 0 else -1
        while 0 <= at <= last:
            end = text.find(b"\n", at)
            try:
                row = json.loads(text[text.rfind(b"\n", 0, at) + 1 : end])
            except (ValueError, RecursionError):
                row = None
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                yield row
            at = text.find(needle, min(end + gap, last)) if end < last else -1


def _averaged(points: Points) -> Points:
    size = math.ceil(len(points) / MAX_POINTS)
    buckets = (zip(*points[start : start + size], strict=True) for start in range(0, len(points), size))
    return [(statistics.fmean(steps), statistics.fmean(values)) for steps, values in buckets]
