"""What a reader finds before the images have been opened, and an account of what was repaired or left out."""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from accel_trainer import Split, UsageError
from accel_trainer.tasks.detection.data.samples import Source

Corners = tuple[float, float, float, float]  # Left, top, right, bottom.

SHOWN_LINES = 20
MAX_LABEL_BYTES = 64 * 2**20
MAX_CLASSES = 100_000
#: Boxes do run past the border, but not by a whole image. A larger coordinate is in pixels.
MAX_FRACTION = 2.0
#: Fields by which tools turn a box. They differ in unit and pivot, and only CVAT's `rotation` attribute is known.
ANGLE_FIELDS = ("rotation", "angle", "theta", "rot")
UNKNOWN_ANGLE = "the box is turned by `{}`, whose unit and pivot are not known. Export upright boxes, or polygons."

# The kinds of finding that several readers have.
NAMESAKES = "labels whose image is missing, left out though another folder has one of that name"
OUTSIDE_THE_SPLITS = "labelled images outside the split folders, left out"
TWO_CLASS_LISTS = "lists of classes that disagree with data.yaml, not used"
POLYGONS = "polygons, replaced by their boxes"
UNLABELLED_SPLITS = "splits that have no labels, left out"
UNREAD_FILES = "files that are not read"


class Repairs:
    """The places at which something was repaired or left out, under a heading for each kind of finding."""

    def __init__(self) -> None:
        self.places: dict[str, list[str]] = defaultdict(list)

    def note(self, kind: str, place: object) -> None:
        self.places[kind].append(str(place))


def listed(lines: Sequence[str], limit: int | None = SHOWN_LINES) -> str:
    """An indented list to follow a heading. Lines past `limit` are only counted."""
    shown = list(lines[:limit])
    if len(shown) < len(lines):
        shown.append(f"and {len(lines) - len(shown):,} more")
    return "".join(f"\n    {line}" for line in shown)


class Box(NamedTuple):
    name: str  # Of its class.
    corners: Corners
    where: str  # In the label file, such as "line 3".
    crowd: bool = False
    area: float | None = None
    degrees: float = 0.0  # By which it is turned about its centre.


@dataclass
class Entry:
    """One image, as its labels describe it."""

    source: Source
    name: str
    split: Split | None = None
    label_file: Path | None = None
    boxes: list[Box] = field(default_factory=list)
    normalised: bool = False  # Whether corners are fractions of the image, and not pixels.
    stated_size: tuple[float, float] | None = None  # The width and height according to the label file.
    image_id: int | str | None = None
    category_ids: dict[str, int] | None = None
    problems: list[str] = field(default_factory=list)

    def place(self, where: str) -> str:
        return f"{self.label_file or self.source}, {where}"


@dataclass
class Reading:
    """The classes and the labelled images at one path."""

    kind: str  # The format, in words.
    classes: list[str]
    entries: list[Entry]
    first_id: int = 0  # The first class's id in predictions, where the files give none.


def class_name(value: object) -> str:
    """A class's name, or an empty one if it has none."""
    single_spaced = " ".join(("" if value is None else str(value)).split())
    return unicodedata.normalize("NFC", single_spaced)


def distinct_names(names: Sequence[str], ids: Sequence[int], source: object) -> list[str]:
    """Classes that share a name are told apart by their ids. The first of them keeps the bare name."""
    if len(names) > MAX_CLASSES:
        raise UsageError(f"{source} has more than {MAX_CLASSES:,} classes, which is the limit.")
    seen = set()
    distinct = []
    for name, number in zip(names, ids, strict=True):
        distinct.append(f"{name} ({number})" if name in seen else name)
        seen.add(name)
    return distinct


def numbered_classes(count: int, names: Mapping[int, str], source: object) -> list[str]:
    """The classes 0 to `count - 1`. One that `names` does not name is named by its number."""
    ids = range(count)
    return distinct_names([names.get(number) or f"class {number}" for number in ids], ids, source)


def parse_numbers(values: Any) -> list[float]:
    """Convert values to finite numbers, or raise ValueError. Text may have a decimal comma."""
    try:
        numbers = [float(value.replace(",", ".") if isinstance(value, str) else value) for value in values]
    except (TypeError, OverflowError):
        raise ValueError from None
    if not all(map(math.isfinite, numbers)):
        raise ValueError
    return numbers


def bounding_box(polygon: Sequence[float]) -> Corners:
    """The box of the points x, y, x, y and so on."""
    xs = polygon[0::2]
    ys = polygon[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def to_corners(box: Sequence[float], box_format: str) -> Corners:
    """Convert a box of that format to corners, or raise ValueError unless it has four numbers."""
    if box_format == "cxcywh":
        x, y, width, height = box
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
    if box_format == "xywh":
        left, top, width, height = box
        return left, top, left + width, top + height
    left, top, right, bottom = box
    return left, top, right, bottom


def upright_around(corners: Corners, degrees: float) -> Corners:
    """The least upright box around a box that is turned about its centre."""
    left, top, right, bottom = corners
    cosine = abs(math.cos(math.radians(degrees)))
    sine = abs(math.sin(math.radians(degrees)))
    width = (right - left) * cosine + (bottom - top) * sine
    height = (right - left) * sine + (bottom - top) * cosine
    return to_corners([(left + right) / 2, (top + bottom) / 2, width, height], "cxcywh")


def is_set(flag: object) -> bool:
    return str(flag).strip().lower() in ("1", "1.0", "true")


def is_turned(angle: Any) -> bool:
    try:
        return parse_numbers([angle or 0]) != [0]
    except ValueError:
        return True
