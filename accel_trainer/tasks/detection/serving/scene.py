"""From each frame's detections to tracks, and from those to counts."""

from accel_trainer.tasks.detection.scoring.detections import Detections
from accel_trainer.tasks.detection.serving.counts import CountTable
from accel_trainer.tasks.detection.serving.crossings import Line, LineWatcher
from accel_trainer.tasks.detection.serving.tracking import HIDDEN_SECONDS, Tracked, Tracker

ENOUGH_DETECTIONS = 10


class Scene:
    """What one camera sees: the objects that are being followed and, if there are lines, their counts."""

    def __init__(self, min_score: float, lines: list[Line], table: CountTable | None) -> None:
        self.lines = lines
        self.table = table
        self._min_score = min_score
        self._watcher = LineWatcher(lines)
        self._tracker: Tracker | None = None
        self._seconds = 0.0  # Of the latest frame.
        self._detections = self._followed = 0

    def see(self, found: Detections, seconds: float, step: float) -> list[Tracked]:
        """Take a frame's detections. `step` is the usual time from one such frame to the next."""
        elapsed = seconds - self._seconds
        patience = max(HIDDEN_SECONDS, 3 * step)
        if self._tracker is not None and elapsed <= 0:  # The file before had this moment too.
            return []
        begins_afresh = self._tracker is None or elapsed > patience
        if self._tracker is None or begins_afresh:
            self.end_tracks()
            self._tracker = Tracker(self._min_score, 1 / step, self._tracker.next_id if self._tracker else 1)
            elapsed = step
        self._seconds = seconds

        objects = self._tracker.follow(found)
        if not begins_afresh:
            self._detections += int((found.scores >= self._min_score).sum())
            self._followed += self._tracker.followed
        if self.table is not None:
            self.table.note_watched(seconds, elapsed)
            self.table.add(self._watcher.watch(objects, seconds))
            self.table.add(self._watcher.end_tracks(unseen_since=seconds - 2 * patience))
        return objects

    def end_tracks(self) -> None:
        if self.table is not None:
            self.table.add(self._watcher.end_tracks())

    @property
    def followed_share(self) -> float:
        """Of the detections, the share whose objects were in the frame before too. It is 1 if there are few."""
        return self._followed / self._detections if self._detections >= ENOUGH_DETECTIONS else 1.0

    def captions(self) -> dict[str, tuple[float, ...]]:
        """Each line's running totals, with its ends."""
        captions: dict[str, tuple[float, ...]] = {}
        if self.table is not None:
            for line in self.lines:
                totals = ", ".join(f"{self.table.totals[line.name, way]:,} {way}" for way in line.directions)
                captions[f"{line.name}: {totals}"] = (line.x1, line.y1, line.x2, line.y2)
        return captions
