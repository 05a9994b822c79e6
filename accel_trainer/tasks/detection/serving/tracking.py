"""Following objects from frame to frame, with trackforge's ByteTrack."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from trackforge import BYTETRACK

from accel_trainer.tasks.detection.scoring.detections import Detection, Detections

#: An object that is hidden for no longer keeps its id.
HIDDEN_SECONDS = 2.0
#: Boxes are matched at this times their size, so that an object may move its own length between two frames.
ENLARGEMENT = 2.0
LEAST_IOU = 0.1
#: A detection with this share of the threshold goes on with a track, though it begins none.
WEAK_SCORE = 0.5
VOTING_FRAMES = 30


class Tracked(NamedTuple):
    id: int  # From 1.
    detection: Detection  # Its class is the one that the object was lately most often given.


@dataclass
class _Track:
    id: int
    labels: deque[int] = field(default_factory=lambda: deque(maxlen=VOTING_FRAMES))
    last_frame: int = 0


class Tracker:
    """Classes play no part in the matching, since a detector may call a van a car and a truck by turns."""

    def __init__(self, min_score: float, fps: float, first_id: int = 1) -> None:
        self.next_id = first_id
        self.detections = 0  # Those above the threshold.
        self.followed = 0  # Those of them whose objects were in the frame before too.
        self._min_score = min_score
        self._patience = max(2, round(HIDDEN_SECONDS * fps))  # In frames.
        self._matcher = BYTETRACK(min_score, self._patience, match_thresh=1 - LEAST_IOU, det_thresh=min_score)
        self._tracks: dict[int, _Track] = {}  # By the matcher's id.
        self._frame = 0

    def follow(self, found: Detections) -> list[Tracked]:
        """Take the next frame's detections, and return those that belong to a track."""
        detections = list(found.each())
        matches = self._matcher.update([(_enlarged(each.xywh), each.score, 0) for each in detections])
        self._frame += 1
        self.detections += sum(each.score >= self._min_score for each in detections)

        objects = []
        for key, _, _, _, index in matches:
            if index is None:
                continue
            detection = detections[index]
            if key not in self._tracks:
                self._tracks[key] = _Track(self.next_id)
                self.next_id += 1
            track = self._tracks[key]
            if track.labels and track.last_frame == self._frame - 1:
                self.followed += detection.score >= self._min_score
            track.last_frame = self._frame
            track.labels.append(detection.label)
            ((label, _),) = Counter(track.labels).most_common(1)
            objects.append(Tracked(track.id, detection._replace(label=label)))

        oldest = self._frame - 2 * self._patience
        self._tracks = {key: track for key, track in self._tracks.items() if track.last_frame >= oldest}
        return sorted(objects)


def _enlarged(xywh: list[float]) -> list[float]:
    left, top, width, height = xywh
    margin = (ENLARGEMENT - 1) / 2
    return [left - margin * width, top - margin * height, ENLARGEMENT * width, ENLARGEMENT * height]


def mot_line(frame_number: int, tracked: Tracked) -> str:
    """A line of the MOTChallenge format, in which frames and pixels count from 1."""
    (left, top, width, height), score, _ = tracked.detection
    box = f"{left + 1:.2f},{top + 1:.2f},{width:.2f},{height:.2f}"
    return f"{frame_number + 1},{tracked.id},{box},{score:.3f},-1,-1,-1\n"
