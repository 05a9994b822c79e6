"""Reading a video's frames with their times, as far as the file is whole, and writing frames as an MP4 file."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer

from accel_trainer import UsageError
from accel_trainer.io.files import replacing
from accel_trainer.tasks.detection.data.samples import Pixels, Size

SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".asf", ".flv", ".3gp"),
    *(".ts", ".mts", ".m2ts", ".dav", ".h264", ".264", ".h265", ".265"),
)
#: Named, because a playlist under a video's name would have FFmpeg open other files and addresses.
CONTAINERS = "mov,matroska,avi,mpeg,mpegts,mpegvideo,asf,m4v,h264,hevc,flv,dhav"
ENCODERS = ("libx264", "libopenh264", "mpeg4")  # The first that FFmpeg was built with is used.
TICKS_PER_SECOND = 60_000
ASSUMED_FPS = 25.0
#: A file may state a few more frames than it has, and be whole.
SLACK_FRAMES = 5


class Frame(NamedTuple):
    number: int  # From 0.
    seconds: float  # From the start of its file.
    pixels: Pixels


def clock_time(seconds: float) -> str:
    minutes, tenths = divmod(round(10 * seconds), 600)
    return f"{minutes // 60}:{minutes % 60:02}:{tenths / 10:04.1f}"


@dataclass
class Video:
    file: Path
    size: Size  # Upright.
    fps: float
    stated_seconds: float | None
    # What `frames` has found so far.
    seconds_read: float = 0.0
    frames_read: int = 0
    damaged_at: float | None = None

    @classmethod
    def probe(cls, file: Path) -> "Video":
        try:
            with _open(file) as container:
                first = next(frame for frame in _decode(container) if frame is not None)
                stream = container.streams.video[0]
                fps = float(stream.guessed_rate or ASSUMED_FPS)
                height, width, _ = _upright(first).shape
                return cls(file, Size(width, height), fps, _stated_seconds(container, fps))
        except (av.FFmpegError, StopIteration, IndexError):
            raise UsageError(
                f"{file} is corrupt, or not a video. An MP4 file that was cut off before its index cannot be read."
            ) from None

    def frames(self, every: int) -> Iterator[Frame]:
        """Every so many frames, of those that can be decoded. Their times always go up."""
        with _open(self.file) as container:
            start = _start_seconds(container)
            seconds = -1 / self.fps
            for frame in _decode(container):
                is_damaged = frame is None or frame.is_corrupt
                if (
                    is_damaged and self.frames_read and self.damaged_at is None
                ):  # A stream may begin between key frames.
                    self.damaged_at = self.seconds_read
                if frame is None:
                    continue
                has_a_time = frame.pts is not None and frame.time - start > seconds
                seconds = max(0.0, frame.time - start) if has_a_time else seconds + 1 / self.fps
                self.seconds_read = seconds + (float(frame.duration * (frame.time_base or 0)) or 1 / self.fps)
                if self.frames_read % every == 0:
                    yield Frame(self.frames_read, seconds, _upright(frame, self.size))
                self.frames_read += 1

    def damage(self) -> str | None:
        """What is wrong with the file, once all its frames have been read."""
        last = f"Its last frame is number {self.frames_read - 1:,}, at {clock_time(self.seconds_read)}"
        if self.stated_seconds and self.seconds_read < self.stated_seconds - SLACK_FRAMES / self.fps:
            return f"{self.file} is cut off. {last} of {clock_time(self.stated_seconds)}. What came before is kept."
        if self.damaged_at is not None:
            return f"{self.file} is damaged at {clock_time(self.damaged_at)}. {last}. What could be read is kept."
        return None


def _open(file: Path) -> InputContainer:
    return av.open(str(file.absolute()), "r", options={"format_whitelist": CONTAINERS}, metadata_errors="ignore")


def _decode(container: InputContainer) -> Iterator[av.VideoFrame | None]:
    """The frames, with None in the place of what cannot be decoded."""
    stream = container.streams.video[0]
    try:
        for packet in container.demux(stream):
            if packet.is_corrupt:
                yield None
            try:
                yield from stream.decode(packet)
            except av.FFmpegError:
                yield None
    except av.FFmpegError:
        yield None


def _upright(frame: av.VideoFrame, size: Size | None = None) -> Pixels:
    """A phone stores a portrait video on its side. A frame of another size than the file's first is fitted to that."""
    quarter_turns = round(frame.rotation / 90)
    width, height = (None, None) if size is None else size[::-1] if quarter_turns % 2 else size
    pixels = frame.to_ndarray(format="rgb24", width=width, height=height)
    return np.ascontiguousarray(np.rot90(pixels, quarter_turns), np.uint8)


def _start_seconds(container: InputContainer) -> float:
    stream = container.streams.video[0]
    return float((stream.start_time or 0) * (stream.time_base or 0))


def _stated_seconds(container: InputContainer, fps: float) -> float | None:
    """How long the header says that the picture is. The sound may go on for longer."""
    stream = container.streams.video[0]
    if container.format.name == "avi":  # FFmpeg fits its duration to what is left of the file.
        return float(stream.frames / (stream.average_rate or fps)) or None
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)

    # Matroska states when it ends, which in a later part of a recording is not its length.
    end = container.duration / av.time_base if container.duration and len(container.streams) == 1 else 0.0
    if tag := re.fullmatch(r"(\d+):(\d+):(\d+(?:\.\d+)?)", stream.metadata.get("DURATION", "")):
        end = 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3])
    return max(0.0, end - _start_seconds(container)) or None


@contextmanager
def video_writer(target: Path, size: Size, fps: float) -> Iterator[Callable[[Pixels, float], None]]:
    """Yield a function that adds a frame at a time in seconds. `target` appears only when it is whole."""
    encoder = next(name for name in ENCODERS if name in av.codecs_available)
    tick = Fraction(1, TICKS_PER_SECOND)
    with replacing(target) as aside, av.open(str(aside.absolute()), "w", "mp4") as container:
        stream = container.add_stream(encoder, Fraction(fps).limit_denominator(1001), {"preset": "veryfast"})
        assert isinstance(stream, av.VideoStream)
        stream.pix_fmt = "yuv420p"  # The one that all players take. Its sides must be even.
        stream.width, stream.height = (side + side % 2 for side in size)
        stream.codec_context.time_base = tick
        latest = -1

        def write(pixels: Pixels, seconds: float) -> None:
            nonlocal latest
            padded = np.pad(pixels, [(0, size.height % 2), (0, size.width % 2), (0, 0)], "edge")
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(padded), "rgb24")
            frame.pts = latest = max(latest + 1, round(seconds * TICKS_PER_SECOND))
            frame.time_base = tick
            container.mux(stream.encode(frame))

        yield write
        container.mux(stream.encode())
