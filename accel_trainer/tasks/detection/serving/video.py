"""Finding objects in each frame of a video, and writing it again with their boxes."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np
from rich.console import Console
from rich.markup import escape
from rich.progress import track

from accel_trainer import RunError, UsageError, printable
from accel_trainer.io.files import replacing
from accel_trainer.tasks.detection.data.samples import Pixels, Sample
from accel_trainer.tasks.detection.scoring import pictures
from accel_trainer.tasks.detection.scoring.detections import BATCH_SIZE, Detections
from accel_trainer.tasks.detection.serving.finder import Finder, sample_of

log = logging.getLogger(__name__)

SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv")
CODEC = "mp4v"  # OpenCV's wheels have no encoder for H.264.
ASSUMED_FPS = 25.0
#: Some formats only estimate how many frames they have.
LEAST_SHARE_OF_STATED_FRAMES = 0.9


def annotate(file: Path, target: Path, finder: Finder, classes: Sequence[str]) -> tuple[Sample, list[Detections]]:
    """Write the video with its boxes as `target`, which appears only when it is whole.

    Returns a sample of the frames' size, and each frame's detections.
    """
    found: list[Detections] = []
    with ExitStack() as stack:
        reader = cv2.VideoCapture(str(file.absolute()), cv2.CAP_FFMPEG)
        stack.callback(reader.release)
        stated_frames = max(0, int(reader.get(cv2.CAP_PROP_FRAME_COUNT)))
        fps = reader.get(cv2.CAP_PROP_FPS)
        frames = _frames(reader)
        first = next(frames, None)
        if first is None:
            raise UsageError(f"{file} is corrupt, or not a video.")
        sample = sample_of(first)

        aside = stack.enter_context(replacing(target))
        writer = _writer(aside, sample, fps if math.isfinite(fps) and fps > 0 else ASSUMED_FPS)
        stack.callback(writer.release)
        title = escape(printable(file.name))
        frames = itertools.chain([first], frames)
        shown = iter(track(frames, title, stated_frames or None, console=Console(stderr=True)))
        while batch := list(itertools.islice(shown, BATCH_SIZE)):
            for pixels, detections in zip(batch, finder.find([sample_of(each) for each in batch]), strict=True):
                picture = pictures.with_detections(pixels, sample, detections, classes)
                writer.write(cv2.cvtColor(picture.permute(1, 2, 0).numpy(), cv2.COLOR_RGB2BGR))
                found.append(detections)
        writer.release()
        _require_whole(aside, len(found), target)
    if len(found) < LEAST_SHARE_OF_STATED_FRAMES * stated_frames:
        log.warning("%s states %d frames, but only %d could be read.", file, stated_frames, len(found))
    return sample, found


def _frames(reader: cv2.VideoCapture) -> Iterator[Pixels]:
    while True:
        was_read, frame = reader.read()
        if not was_read:
            return
        yield np.asarray(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB), np.uint8)


def _writer(path: Path, sample: Sample, fps: float) -> cv2.VideoWriter:
    codec = cv2.VideoWriter.fourcc(*CODEC)
    writer = cv2.VideoWriter(str(path.absolute()), cv2.CAP_FFMPEG, codec, fps, (sample.width, sample.height))
    if not writer.isOpened():
        raise RunError(f"OpenCV cannot write a video of {sample.width}x{sample.height} in {path.parent}.")
    return writer


def _require_whole(written: Path, frames: int, target: Path) -> None:
    """Check that a video has all its frames, since OpenCV does not report a failed write."""
    reader = cv2.VideoCapture(str(written.absolute()), cv2.CAP_FFMPEG)
    is_whole = reader.get(cv2.CAP_PROP_FRAME_COUNT) == frames
    reader.release()
    if not is_whole:
        raise RunError(f"Cannot write all of {target}. Is the disk full?")
