"""`predict` on videos: each frame is searched, its objects are perhaps tracked and counted, and it is drawn."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import tyro
from rich.console import Console
from rich.markup import escape
from rich.progress import track
from torch import Tensor

from accel_trainer import UsageError, parse_seconds, printable
from accel_trainer.io.files import replacing
from accel_trainer.tasks.detection.data.samples import Sample
from accel_trainer.tasks.detection.scoring import pictures
from accel_trainer.tasks.detection.scoring.detections import BATCH_SIZE, Detections, result_rows
from accel_trainer.tasks.detection.serving.counts import COUNTS_FILE, CameraClock, CountTable
from accel_trainer.tasks.detection.serving.crossings import Line, LineWatcher
from accel_trainer.tasks.detection.serving.finder import Finder, sample_of
from accel_trainer.tasks.detection.serving.tracking import HIDDEN_SECONDS, WEAK_SCORE, Tracked, Tracker, mot_line
from accel_trainer.tasks.detection.serving.video_files import Frame, Video, video_writer

log = logging.getLogger(__name__)

DEFAULT_INTERVAL = "15m"
#: If fewer of the detections go on with a track, objects are being lost between frames.
LEAST_FOLLOWED = 0.4
ENOUGH_DETECTIONS = 10

Row = dict[str, Any]


class _Result(NamedTuple):
    frame: Frame
    picture: Tensor
    rows: list[Row]


@dataclass(kw_only=True)
class VideoOptions:
    every: int = 1
    """In a video, search only every so many frames."""
    track: bool = False
    """Follow each object through a video, and write the tracks in MOT's format."""
    line: Annotated[tuple[tuple[str, ...], ...], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="LINE")] = ()
    """NAME=X1,Y1,X2,Y2 in pixels: count what crosses this line, into counts.csv. Give the flag for each line."""
    count_every: str | None = None
    """The time that a row of counts.csv covers. Default: 15m."""
    start: str | None = None
    """The time of the first frame, such as 2026-06-01T08:00. Default: the time in the file's name."""

    @property
    def tracks(self) -> bool:
        return self.track or bool(self.line)

    @cached_property
    def lines(self) -> list[Line]:
        return [Line.parse(written) for written in itertools.chain(*self.line)]

    @property
    def interval(self) -> float:
        try:
            seconds = parse_seconds(self.count_every or DEFAULT_INTERVAL)
        except ValueError as error:
            raise UsageError(f"--count-every {self.count_every}: {error}.") from None
        if seconds < 1 or seconds % 1:
            raise UsageError(f"--count-every {self.count_every}: expected a whole number of seconds, at least 1.")
        return seconds

    @property
    def start_time(self) -> datetime | None:
        try:
            return None if self.start is None else datetime.fromisoformat(self.start)
        except ValueError:
            raise UsageError(f"--start {self.start}: expected a date and time, such as 2026-06-01T08:00.") from None

    def check(self, has_videos: bool) -> None:
        if self.every < 1:
            raise UsageError(f"--every {self.every}: expected a number of frames, at least 1.")
        if not has_videos and (self.tracks or self.every > 1):
            raise UsageError("--track, --line and --every are for videos, and there is none.")
        if not self.lines and (self.line or self.count_every or self.start):
            raise UsageError("Counting needs a line, as in --line gate=320,0,320,480.")
        if len({line.name for line in self.lines}) < len(self.lines):
            raise UsageError("Two of the lines have one name. Give each --line its own.")


def drawn_name(name: str) -> str:
    return name if name.lower().endswith(".mp4") else f"{name}.mp4"


def tracks_name(name: str) -> str:
    return drawn_name(name)[: -len(".mp4")] + ".txt"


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


class VideoSearch:
    """Making one checks the files and the options, and writes nothing. `problems` has what went wrong."""

    def __init__(self, files: Mapping[str, Path], options: VideoOptions, finder: Finder, folder: Path) -> None:
        self.problems: list[str] = []
        self.videos: dict[str, Video] = {}
        for name, file in files.items():
            try:
                self.videos[name] = Video.probe(file)
            except UsageError as error:
                self.problems.append(str(error))
        self._options = options
        self._folder = folder
        self._finder = finder
        self._classes = finder.architecture.classes
        self._clock = self._table = None
        if options.lines and self.videos:
            self._clock = CameraClock(self.videos, files, options.start_time)
            counted_classes = {label: self._classes[label] for label in finder.wanted_labels}
            self._table = CountTable(options.lines, counted_classes, self._clock.start, options.interval)
            self._table.refuse_replacing_another_day(folder / COUNTS_FILE)
            for line in options.lines:
                line.require_within(next(iter(self.videos.values())).size)

    def rows(self, samples: Mapping[str, Sample]) -> Iterator[Row]:
        """Write each video's files, and yield its rows for predictions.json. `samples` stand for the videos there."""
        min_score = self._finder.limits.min_score
        if self._clock is None or self._table is None:
            for name in self.videos:
                scene = Scene(min_score, [], None) if self._options.tracks else None
                yield from self._search(samples[name], scene, offset=0)
            return

        scene = Scene(min_score, self._options.lines, self._table)
        try:
            yield from self._search_in_order(samples, scene, self._clock, self._table)
        finally:  # Hours of counting outlast a full disk or Ctrl-C.
            scene.end_tracks()
            self._table.write_unfinished(self._folder)
        self._table.write(self._folder, self._options.every / min(video.fps for video in self.videos.values()))
        if scene.followed_share < LEAST_FOLLOWED:
            self.problems.append(
                f"The counts are too low: only {scene.followed_share:.0%} of the detections could be followed from the "
                "frame before. If objects move far between frames, lower --every. If boxes flicker, raise --min-score."
            )

    def _search_in_order(
        self, samples: Mapping[str, Sample], scene: Scene, clock: CameraClock, table: CountTable
    ) -> Iterator[Row]:
        for name in clock.order:
            video = self.videos.get(name)
            if video is None:
                clock.end(None)
                continue
            try:
                offset = clock.begin(name)
            except UsageError as error:
                self.problems.append(str(error))
                continue
            yield from self._search(samples[name], scene, offset)
            length = video.stated_seconds if video.damage() else video.seconds_read
            clock.end(None if length is None else offset + length)
            table.write_unfinished(self._folder)

    def _search(self, sample: Sample, scene: Scene | None, offset: float) -> Iterator[Row]:
        """`offset` is when the video begins, on the scene's clock."""
        video = self.videos[sample.name]
        step = self._options.every / video.fps
        results = self._found(sample) if scene is None else self._tracked(sample, scene, offset, step)
        with video_writer(self._folder / drawn_name(sample.name), video.size, 1 / step) as write:
            for frame, picture, rows in results:
                write(pictures.to_pixels(picture), frame.seconds)
                yield from (row | {"frame": frame.number} for row in rows)
        if damage := video.damage():
            self.problems.append(damage)

    def _found(self, sample: Sample) -> Iterator[_Result]:
        for frame, found in self._detect(self.videos[sample.name], self._finder):
            picture = pictures.with_detections(frame.pixels, sample, found, self._classes)
            yield _Result(frame, picture, result_rows(sample, found, self._classes))

    def _tracked(self, sample: Sample, scene: Scene, offset: float, step: float) -> Iterator[_Result]:
        with replacing(self._folder / tracks_name(sample.name)) as aside, aside.open("w") as tracks:
            for frame, found in self._detect(self.videos[sample.name], self._finder_for_tracking):
                seen = scene.see(found, offset + frame.seconds, step)
                objects = [each for each in seen if each.detection.label in self._finder.wanted_labels]
                tracks.writelines(mot_line(frame.number, each) for each in objects)

                ids = [each.id for each in objects]
                shown = Detections.of([each.detection for each in objects])
                picture = pictures.with_tracks(frame.pixels, shown, ids, self._classes)
                rows = result_rows(sample, shown, self._classes)
                with_ids = [row | {"track_id": track_id} for row, track_id in zip(rows, ids, strict=True)]
                yield _Result(frame, pictures.with_lines(picture, scene.captions()), with_ids)

    @property
    def _finder_for_tracking(self) -> Finder:
        """It keeps weak detections, and all classes: an object's class is known only once it has been followed."""
        limits = replace(self._finder.limits, min_score=WEAK_SCORE * self._finder.limits.min_score)
        return replace(self._finder, limits=limits, labels=None, across_classes=True)

    def _detect(self, video: Video, finder: Finder) -> Iterable[tuple[Frame, Detections]]:
        every = self._options.every
        total = video.stated_seconds and video.stated_seconds * video.fps / every
        title = escape(printable(video.file.name))
        frames = iter(track(video.frames(every), title, total, console=Console(stderr=True)))
        while batch := list(itertools.islice(frames, BATCH_SIZE)):
            yield from zip(batch, finder.find([sample_of(frame.pixels) for frame in batch]), strict=True)
