"""Following objects from frame to frame, with trackforge's ByteTrack."""

import math
from collections import Counter, deque
from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from trackforge import BYTETRACK

from accel_trainer.tasks.detection.data.boxes import iou
from accel_trainer.tasks.detection.data.samples import Floats
from accel_trainer.tasks.detection.scoring.detections import Detection, Detections

#: An object that is hidden for no longer keeps its id.
HIDDEN_SECONDS = 2.0
#: Boxes are matched at this times their size, so that an object may move its own length between two frames.
ENLARGEMENT = 2.0
LEAST_IOU = 0.1
#: A detection with this share of the threshold goes on with a track, though it begins none.
WEAK_SCORE = 0.5
#: So does one that overlaps a better one by this much.
OVERSHADOWED_IOU = 0.45
REMEMBERED_FRAMES = 30
#: An object's course is taken from its last few boxes that have this share of their largest area.
COURSE_FRAMES = 10
WHOLE_AREA = 0.8


class Tracked(NamedTuple):
    id: int  # From 1.
    detection: Detection  # Its class is the one that the object was lately most often given.


class _Sighting(NamedTuple):
    frame: int
    detection: Detection

    @property
    def centre(self) -> Floats:
        left, top, width, height = self.detection.xywh
        return np.array([left + width / 2, top + height / 2])

    @property
    def area(self) -> float:
        return math.prod(self.detection.xywh[2:])


@dataclass
class _Track:
    id: int
    sightings: deque[_Sighting] = field(default_factory=lambda: deque(maxlen=REMEMBERED_FRAMES))

    @property
    def last_frame(self) -> int:
        return self.sightings[-1].frame

    @property
    def label(self) -> int:
        ((label, _),) = Counter(each.detection.label for each in self.sightings).most_common(1)
        return label

    def distance_from_course(self, seen: _Sighting) -> float:
        """How far that is from where this object was heading while it was whole. Up to 1, it may be this object."""
        largest = max(each.area for each in self.sightings)
        whole = [each for each in self.sightings if each.area >= WHOLE_AREA * largest][-COURSE_FRAMES:]
        first, last = whole[0], whole[-1]
        if first is last:
            return math.inf
        travel = (last.centre - first.centre) / (last.frame - first.frame) * (seen.frame - last.frame)
        leeway = 0.75 * np.array(last.detection.xywh[2:]) + 0.25 * abs(travel)
        return float((abs(seen.centre - last.centre - travel) / leeway).max())


class Tracker:
    """Classes play no part in the matching, since a detector may call a van a car and a truck by turns."""

    def __init__(self, min_score: float, fps: float, first_id: int = 1) -> None:
        self.next_id = first_id
        self.followed = 0  # The latest frame's objects above the threshold that were in the frame before too.
        self._min_score = min_score
        self._patience = max(2, round(HIDDEN_SECONDS * fps))  # In frames.
        self._matcher = BYTETRACK(min_score, self._patience, match_thresh=1 - LEAST_IOU, det_thresh=min_score)
        self._tracks: dict[int, _Track] = {}  # By the matcher's id.
        self._frame = 0

    def follow(self, found: Detections) -> list[Tracked]:
        """Take the next frame's detections, and return those that belong to a track."""
        detections = list(found.each())
        scores = np.where(_is_overshadowed(found), WEAK_SCORE * self._min_score, found.scores).tolist()
        matches = self._matcher.update(
            [(_enlarged(each.xywh), score, 0) for each, score in zip(detections, scores, strict=True)]
        )
        self._frame += 1
        self.followed = 0

        seen = {key: _Sighting(self._frame, detections[index]) for key, *_, index in matches if index is not None}
        objects = []
        for key, sighting in seen.items():
            if key not in self._tracks:
                self._tracks[key] = self._take_hidden_track(sighting, seen) or self._new_track()
            elif self._tracks[key].last_frame == self._frame - 1:
                self.followed += sighting.detection.score >= self._min_score
            track = self._tracks[key]
            track.sightings.append(sighting)
            objects.append(Tracked(track.id, sighting.detection._replace(label=track.label)))

        oldest = self._frame - self._patience - 1
        self._tracks = {key: track for key, track in self._tracks.items() if track.last_frame >= oldest}
        return sorted(objects)

    def _new_track(self) -> _Track:
        self.next_id += 1
        return _Track(self.next_id - 1)

    def _take_hidden_track(self, sighting: _Sighting, in_sight: Container[int]) -> _Track | None:
        """The track of an object that went behind something, and comes out here.

        ByteTrack looks for it too far back: as a box shrinks at a pillar, its centre moves at half the speed.
        """
        hidden = {
            key: track.distance_from_course(sighting) for key, track in self._tracks.items() if key not in in_sight
        }
        nearest = min(hidden, key=hidden.__getitem__, default=None)
        return None if nearest is None or hidden[nearest] > 1 else self._tracks.pop(nearest)


def _is_overshadowed(found: Detections) -> np.ndarray:
    """Whether each box lies much on a better one of its class. It may be one box around two objects that meet."""
    corners = torch.from_numpy(found.corners())
    overlaps = (iou(corners[:, None], corners).numpy() > OVERSHADOWED_IOU) & (found.labels[:, None] == found.labels)
    return np.tril(overlaps, -1).any(1)


def _enlarged(xywh: list[float]) -> list[float]:
    left, top, width, height = xywh
    margin = (ENLARGEMENT - 1) / 2
    return [left - margin * width, top - margin * height, ENLARGEMENT * width, ENLARGEMENT * height]


def mot_line(frame_number: int, tracked: Tracked) -> str:
    """A line of the MOTChallenge format, in which frames and pixels count from 1."""
    (left, top, width, height), score, _ = tracked.detection
    box = f"{left + 1:.2f},{top + 1:.2f},{width:.2f},{height:.2f}"
    return f"{frame_number + 1},{tracked.id},{box},{score:.3f},-1,-1,-1\n"
