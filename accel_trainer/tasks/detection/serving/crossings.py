"""Which tracked objects cross which lines.

An object has crossed once its box has gone from one side of a line to the other, and is wholly clear of it. One that
lingers on the line therefore counts once, however much its box trembles.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2

from accel_trainer import UsageError
from accel_trainer.common.counts import DIRECTIONS
from accel_trainer.tasks.detection.data.samples import Size
from accel_trainer.tasks.detection.serving.tracking import Tracked

_LINE = re.compile(r"(\w[\w .-]*)=" + ",".join([r"\s*(-?\d{1,6}(?:\.\d+)?)\s*"] * 4))
#: A track may begin or end on a line. It is then on a side if its centre is this far over, where 1 is clear of it.
LEANING = 0.3


@dataclass(frozen=True)
class Line:
    """It runs down the picture if it is steep, and otherwise to the right, whichever way it was written."""

    name: str
    x1: float
    y1: float
    x2: float
    y2: float

    @classmethod
    def parse(cls, written: str) -> Self:
        match = _LINE.fullmatch(written)
        if match is None:
            raise UsageError(
                f"--line {written}: expected a name of letters and digits, and two points in pixels, "
                "as in gate=320,0,320,480."
            )
        x1, y1, x2, y2 = map(float, match.groups()[1:])
        if math.dist((x1, y1), (x2, y2)) < 2:
            raise UsageError(f"--line {written}: the two points are too close. They are pixels, and not fractions.")
        line = cls(match[1].strip(), x1, y1, x2, y2)
        is_reversed = y2 < y1 if line.is_steep else x2 < x1
        return cls(line.name, x2, y2, x1, y1) if is_reversed else line

    @property
    def is_steep(self) -> bool:
        return abs(self.y2 - self.y1) >= abs(self.x2 - self.x1)

    @property
    def directions(self) -> tuple[str, str]:
        """The names of crossing to the positive side, and to the negative."""
        return DIRECTIONS[:2] if self.is_steep else DIRECTIONS[2:]

    def require_within(self, size: Size) -> None:
        is_inside, _, _ = cv2.clipLine((0, 0, *size), (int(self.x1), int(self.y1)), (int(self.x2), int(self.y2)))
        if not is_inside:
            raise UsageError(f"--line {self.name} lies outside the video, which is {size.width}x{size.height}.")

    def place_of(self, xywh: Sequence[float]) -> "Place":
        left, top, width, height = xywh
        x, y = left + width / 2 - self.x1, top + height / 2 - self.y1
        run, fall = self.x2 - self.x1, self.y2 - self.y1
        across = x * fall - y * run if self.is_steep else y * run - x * fall
        reach = (width * abs(fall) + height * abs(run)) / 2
        return Place(across / reach, along=(x * run + y * fall) / (run**2 + fall**2))


class Place(NamedTuple):
    """Where a box's centre is, seen from a line."""

    across: float  # 0 on the line. Beyond 1 or -1, the box is clear of it.
    along: float  # From 0 at its one end to 1 at the other.


class Crossing(NamedTuple):
    seconds: float  # When the object's centre was on the line.
    line: str
    direction: str
    label: int


@dataclass
class _Passage:
    """One object's way past one line. A side is 1 or -1, or 0 while none is known."""

    place: Place
    seconds: float
    side: int = 0  # From which it comes.
    leaning: int = 0  # The side on which it was last.
    on_the_line_at: float | None = None  # None if it last passed beyond one of the line's ends.

    def move(self, place: Place, seconds: float) -> None:
        if (place.across > 0) != (self.place.across > 0):
            share = self.place.across / (self.place.across - place.across)
            along = self.place.along + share * (place.along - self.place.along)
            self.on_the_line_at = self.seconds + share * (seconds - self.seconds) if 0 <= along <= 1 else None
        self.place = place
        self.seconds = seconds
        if abs(place.across) > LEANING:
            self.leaning = 1 if place.across > 0 else -1
            self.side = self.side or self.leaning


@dataclass
class _Track:
    passages: list[_Passage]  # One for each line.
    label: int = 0
    seen_at: float = 0.0


class LineWatcher:
    def __init__(self, lines: Sequence[Line]) -> None:
        self._lines = lines
        self._tracks: dict[int, _Track] = {}

    def watch(self, objects: Iterable[Tracked], seconds: float) -> list[Crossing]:
        """Take one frame's objects. Returns the crossings that they have completed."""
        crossings = []
        for track_id, detection in objects:
            places = [line.place_of(detection.xywh) for line in self._lines]
            if track_id not in self._tracks:
                self._tracks[track_id] = _Track([_Passage(place, seconds) for place in places])
            track = self._tracks[track_id]
            track.label = detection.label
            track.seen_at = seconds
            for line, passage, place in zip(self._lines, track.passages, places, strict=True):
                passage.move(place, seconds)
                if abs(place.across) > 1:
                    crossings += _settle(line, passage, track)
        return crossings

    def end_tracks(self, unseen_since: float = math.inf) -> list[Crossing]:
        """Forget the tracks that were last seen before then. One that ended over a line has crossed it."""
        crossings = []
        for track_id in [track_id for track_id, track in self._tracks.items() if track.seen_at < unseen_since]:
            track = self._tracks.pop(track_id)
            for line, passage in zip(self._lines, track.passages, strict=True):
                crossings += _settle(line, passage, track)
        return crossings


def _settle(line: Line, passage: _Passage, track: _Track) -> list[Crossing]:
    """Take the side to which the object leans as its own. Returns a crossing, if that is one."""
    has_changed_sides = passage.leaning != passage.side
    passage.side = passage.leaning
    if not has_changed_sides or passage.on_the_line_at is None:
        return []
    positive, negative = line.directions
    return [Crossing(passage.on_the_line_at, line.name, positive if passage.side > 0 else negative, track.label)]
