"""What a reader finds, before the images have been opened, and what it has to say about it."""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from accel_trainer import Split, UsageError
from accel_trainer.tasks.detection.data.samples import Source

Corners = tuple[float, float, float, float]

MAX_LABEL_BYTES = 64 * 2**20
MAX_CLASSES = 100_000
SHOWN = 20


class Box(NamedTuple):
    name: str
    corners: Corners
    where: str  # In the label file, such as "line 3".
    crowd: bool = False
    area: float | None = None


@dataclass
class Entry:
    source: Source
    name: str
    split: Split | None
    labels_from: object = None  # The label file.
    boxes: list[Box] = field(default_factory=list)
    fractions: bool = False  # Whether corners are shares of the image, and not pixels.
    declared: tuple[float, float] | None = None  # The width and height that the label file states.
    image_id: int | str | None = None
    category_ids: dict[str, int] | None = None
    problems: list[str] = field(default_factory=list)

    def place(self, where: str) -> str:
        return f"{self.labels_from or self.source}, {where}"


@dataclass
class Reading:
    kind: str
    classes: list[str]
    entries: list[Entry]
    first_id: int = 0  # The first class's id in predictions, where the files give none.


class Findings:
    """What was repaired or left out: the places, under a heading for each kind."""

    def __init__(self) -> None:
        self.places: dict[str, list[str]] = defaultdict(list)

    def note(self, kind: str, place: object) -> None:
        self.places[kind].append(str(place))


def listed(lines: Sequence[str], limit: int | None = SHOWN) -> str:
    rest = len(lines) - len(lines[:limit])
    return "".join(f"\n    {line}" for line in lines[:limit]) + f"\n    and {rest:,} more" * bool(rest)


def class_name(value: object) -> str:
    return unicodedata.normalize("NFC", " ".join(str(value).split()))


def distinct(names: Sequence[str], ids: Sequence[int], source: object) -> list[str]:
    """Classes that share a name are told apart by their ids."""
    if len(names) > MAX_CLASSES:
        raise UsageError(f"{source} has more than {MAX_CLASSES:,} classes, which is the limit.")
    first = dict(zip(reversed(names), reversed(ids), strict=True))
    return [name if first[name] == number else f"{name} ({number})" for name, number in zip(names, ids, strict=True)]


def numbers(values: Any) -> list[float]:
    """Raises ValueError unless all are finite numbers. Text may have a decimal comma."""
    try:
        found = [float(value.replace(",", ".") if isinstance(value, str) else value) for value in values]
    except (TypeError, OverflowError):
        raise ValueError from None
    if not all(map(math.isfinite, found)):
        raise ValueError
    return found


def around(polygon: Sequence[float]) -> Corners:
    return min(polygon[0::2]), min(polygon[1::2]), max(polygon[0::2]), max(polygon[1::2])


def to_corners(box: Sequence[float], layout: str) -> Corners:
    a, b, c, d = box
    if layout == "cxcywh":
        return a - c / 2, b - d / 2, a + c / 2, b + d / 2
    return (a, b, a + c, b + d) if layout == "xywh" else (a, b, c, d)
