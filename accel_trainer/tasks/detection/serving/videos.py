"""`predict` on videos: each frame is searched, its objects are perhaps tracked and counted, and it is drawn."""

import itertools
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
from accel_trainer.tasks.detection.serving.camera_clock import CameraClock
from accel_trainer.tasks.detection.serving.counts import COUNTS_FILE, CountTable
from accel_trainer.tasks.detection.serving.crossings import Line
from accel_trainer.tasks.detection.serving.finder import Finder, sample_of
from accel_trainer.tasks.detection.serving.scene import Scene
from accel_trainer.tasks.detection.serving.tracking import WEAK_SCORE, mot_line
from accel_trainer.tasks.detection.serving.video_files import Frame, Video, video_writer

DEFAULT_INTERVAL = "15m"
#: If fewer of the detections go on with a track, objects are being lost between frames.
LEAST_FOLLOWED = 0.4

Row = dict[str, Any]


class _Result(NamedTuple):
    frame: Frame
    picture: Tensor
    rows: list[Row]


class _Counting(NamedTuple):
    clock: CameraClock
    table: CountTable
    scene: Scene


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
        self._counting = self._prepare_counting(files) if options.lines and self.videos else None

    def _prepare_counting(self, names: Iterable[str]) -> _Counting:
        options = self._options
        clock = CameraClock(self.videos, names, options.start_time)
        for line in options.lines:
            line.require_within(next(iter(self.videos.values())).size)
        classes = {label: self._classes[label] for label in self._finder.wanted_labels}
        table = CountTable(options.lines, classes, clock.start, options.interval)
        table.refuse_replacing_another_day(self._folder / COUNTS_FILE)
        return _Counting(clock, table, Scene(self._finder.limits.min_score, options.lines, table))

    def rows(self, samples: Mapping[str, Sample]) -> Iterator[Row]:
        """Write each video's files, and yield its rows for predictions.json. `samples` stand for the videos there."""
        if self._counting is not None:
            yield from self._count(samples, self._counting)
            return
        for name in self.videos:
            scene = Scene(self._finder.limits.min_score, [], None) if self._options.tracks else None
            yield from self._search(samples[name], scene, offset=0)

    def _count(self, samples: Mapping[str, Sample], counting: _Counting) -> Iterator[Row]:
        clock, table, scene = counting
        try:
            for name in clock.order:
                if name not in self.videos:
                    clock.end(None)
                elif (offset := clock.begin(name)) is None:
                    self.problems.append(f"{name} is not counted: it follows a damaged file, so its time is not known.")
                else:
                    yield from self._search(samples[name], scene, offset)
                    video = self.videos[name]
                    length = video.stated_seconds if video.damage() else video.seconds_read
                    clock.end(None if length is None else offset + length)
                    table.write_unfinished(self._folder)
        finally:  # Hours of counting outlast an error or Ctrl-C.
            scene.end_tracks()
            table.write_unfinished(self._folder)

        table.write(self._folder, self._options.every / min(video.fps for video in self.videos.values()))
        if scene.followed_share < LEAST_FOLLOWED:
            self.problems.append(
                f"The counts are too low: only {scene.followed_share:.0%} of the detections could be followed from the "
                "frame before. If objects move far between frames, lower --every. If boxes flicker, raise --min-score."
            )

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
