"""What a run folder says about its run, at a cost that does not grow with the run's length."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from accel_trainer.checkpoint import migrate
from accel_trainer.errors import UsageError
from accel_trainer.io.files import read_json
from accel_trainer.io.jsonl import Row, headline, mapped, parse_row

READ_WHOLE_BYTES = 2**22  # From a longer metrics.jsonl, rows of each kind are taken at even distances.
SAMPLED_ROWS = 4000
MAX_POINTS = 400
MAX_MARKS = 150  # Of each kind.
LARGEST = 1e100  # A perplexity can be as large as any float, and the arithmetic of an axis would overflow.
MARKED_EVENTS = ("resume", "rollback", "skip")

#: The page that compares several runs, such as those of a sweep.
COMPARISON = "comparison.html"


class Point(NamedTuple):
    step: float
    value: float


Points = list[Point]


class Mark(NamedTuple):
    step: int
    kind: str
    reason: str


class Text(NamedTuple):
    title: str
    text: str


@dataclass
class History:
    folder: Path
    summary: dict[str, Any]
    config: dict[str, Any]
    curves: dict[str, Points]
    marks: list[Mark]

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (folder / "summary.json").exists():
            comparison = folder / COMPARISON
            hint = f" The runs in it are compared in {comparison}." if comparison.exists() else ""
            raise UsageError(f"{folder} is not a run folder: it has no summary.json.{hint}")
        summary = migrate.summary(read_json(folder / "summary.json"))
        config = read_json(folder / "config.json")
        return cls(folder, summary, config, _curves(folder / "metrics.jsonl"), _marks(folder / "metrics.jsonl"))

    @property
    def baselines(self) -> dict[str, dict[str, Any]]:
        """Each baseline's metrics, named like test/mae."""
        baselines: dict[str, dict[str, Any]] = defaultdict(dict)
        for split, key in self._highlights().get("baselines", {}).items():
            for name, metrics in (self.summary.get(key) or {}).items():
                baselines[name] |= {f"{split}/{metric}": value for metric, value in metrics.items()}
        return baselines

    @property
    def texts(self) -> dict[str, Text]:
        """The texts that the task concluded with, by their key in the summary."""
        titles = self._highlights().get("texts", {})
        return {key: Text(title, self.summary[key]) for key, title in titles.items() if self.summary.get(key)}

    @property
    def breakdown(self) -> str:
        """What its metrics are broken down by, such as "class"."""
        return str(self._highlights().get("breakdown", "part"))

    def _highlights(self) -> dict[str, Any]:
        return self.summary["highlights"]


#: By the name that each has on the page.
Runs = Mapping[str, History]


def _curves(path: Path) -> dict[str, Points]:
    curves: dict[str, Points] = defaultdict(list)
    for split in ("train", "val"):
        for row in _rows_with(path, f'"{split}/'):
            for name, value in headline(row).items():
                is_number = isinstance(value, int | float) and math.isfinite(value)
                if is_number and name.startswith((split, "system")):
                    curves[name].append(Point(row["step"], max(-LARGEST, min(value, LARGEST))))
    return {name: _averaged(points) for name, points in curves.items()}


def _averaged(points: Points) -> Points:
    size = math.ceil(len(points) / MAX_POINTS)
    averaged = []
    for start in range(0, len(points), size):
        steps, values = zip(*points[start : start + size], strict=True)
        averaged.append(Point(statistics.fmean(steps), statistics.fmean(values)))
    return averaged


def _marks(path: Path) -> list[Mark]:
    marks = []
    for event in MARKED_EVENTS:
        rows = [row for row in _rows_with(path, f'"event": "{event}"') if row.get("event") == event]
        stride = len(rows) // MAX_MARKS + 1
        marks += [Mark(row["step"], event, row.get("reason", "")) for row in rows[::stride]]
    return marks


def _rows_with(path: Path, word: str) -> Iterator[Row]:
    """Rows whose line holds `word`. The first and the last such row are always among them."""
    needle = word.encode()
    with mapped(path) as content:
        gap = len(content) // SAMPLED_ROWS if len(content) > READ_WHOLE_BYTES else 0
        whole_lines_end = content.rfind(b"\n") + 1
        at = content.find(needle, 0, whole_lines_end)
        if at < 0:
            return
        last = content.rfind(needle, 0, whole_lines_end)
        while True:
            start = content.rfind(b"\n", 0, at) + 1
            end = content.find(b"\n", at)
            row = parse_row(content[start:end])
            if row is not None:
                yield row
            if end > last:
                return
            at = content.find(needle, min(end + gap, last))
