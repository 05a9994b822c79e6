"""Decoding image files of any common kind to upright RGB, and keeping them in memory."""

import hashlib
import io
import math
import threading
import warnings
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from accel_trainer import RunError, UsageError, may_pass, read_error, retried
from accel_trainer.tasks.detection.data.samples import Pixels, Sample, Source

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm", ".avif")
Image.init()
# Named, because some of Pillow's other decoders start programs.
FORMATS = tuple(name for name in ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF") if name in Image.OPEN)
MAX_PIXELS = 120_000_000
MAX_FILE_BYTES = 2**30
HUGE_PIXELS = 16_000_000
STRIP_ROWS = 256
GREY = 128  # Behind transparency, and around an image that does not fill its frame.
GREY_RGB = (GREY, GREY, GREY)
# Sensors of 10 to 14 bits save into 16, and would come out nearly black on the full scale.
WHITE_LEVELS = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))

# EXIF orientations.
ORIENTATIONS = range(1, 9)
UPRIGHT = 1
SIDEWAYS = (5, 6, 7, 8)

_HUGE_IMAGE = threading.Lock()

warnings.filterwarnings("ignore", module="PIL")  # Of odd metadata, and of sizes that MAX_PIXELS judges.


class Size(NamedTuple):
    width: int
    height: int


class Probe(NamedTuple):
    """What decoding a file once has shown. The data cache stores these fields by position."""

    problem: str | None
    width: int = 0  # Upright.
    height: int = 0
    orientation: int = UPRIGHT
    mode: str = "RGB"
    digest: str = ""
    pixel_digest: str = ""

    @property
    def sideways(self) -> bool:
        return self.orientation in SIDEWAYS


class _TooLargeError(Exception):
    pass


def probe(source: Source) -> Probe:
    try:
        content = _read(source)
        image = _open(content)
        orientation = image.getexif().get(ExifTags.Base.Orientation, UPRIGHT)
        width, height = image.size
        mode = image.mode
        image.draft(None, (1, 1))  # An eighth of the size is enough to find damage in a JPEG.
        with _turn_for(image):
            pixel_digest = _pixel_digest(_to_rgb(image))
            image.close()
    except RunError:  # It may pass, so it must not be cached as the image's.
        raise
    except Exception as error:  # Decoders raise nearly anything on a damaged file.
        return Probe(_problem(error))
    if orientation not in ORIENTATIONS:
        orientation = UPRIGHT
    if orientation in SIDEWAYS:
        width, height = height, width
    return Probe(None, width, height, orientation, mode, _digest(content), pixel_digest)


def fitted_size(sample: Sample, longer_side: int) -> Size:
    scale = longer_side / max(sample.width, sample.height)
    return Size(max(1, round(sample.width * scale)), max(1, round(sample.height * scale)))


def load(sample: Sample, longer_side: int) -> Pixels:
    try:
        content = _read(sample.source)
        if sample.digest not in ("", _digest(content)):
            raise UsageError(f"{sample.source} has changed since the run began. Put it back, or begin another run.")
        image = _open(content)
        shorter_side = math.ceil(longer_side * min(image.size) / max(image.size))
        image.draft(None, (shorter_side, shorter_side))  # A JPEG is decoded no larger than is needed.
        if sample.apply_exif:
            ImageOps.exif_transpose(image, in_place=True)
        return np.asarray(_to_rgb(image).resize(fitted_size(sample, longer_side), Image.Resampling.BILINEAR))
    except RunError:
        raise
    except Exception as error:
        raise UsageError(f"{sample.source} {_problem(error)}.") from None


class ImageCache:
    """Keeps images until it is full. Nothing is evicted: under a shuffled order that would only cost time."""

    def __init__(self, longer_side: int, mib: float) -> None:
        self.longer_side = longer_side
        self._free_bytes = mib * 2**20
        self._held: dict[int, Pixels] = {}

    def load(self, sample: Sample) -> Pixels:
        if id(sample) in self._held:
            return self._held[id(sample)]
        pixels = load(sample, self.longer_side)
        if pixels.nbytes <= self._free_bytes:
            self._held[id(sample)] = pixels
            self._free_bytes -= pixels.nbytes
        return pixels


def _read(source: Source) -> bytes:
    def read() -> bytes:
        try:
            if isinstance(source, Path) and source.stat().st_size > MAX_FILE_BYTES:
                raise _TooLargeError
            return source.read_bytes()
        except OSError as error:
            if may_pass(error):
                raise read_error(error, f"Cannot read {source}: {error.strerror or error}.") from None
            raise

    return retried(read)


def _open(content: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(content), formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise _TooLargeError
    return image


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _turn_for(image: Image.Image) -> AbstractContextManager[object]:
    """Of the threads that probe images, only one at a time decodes a huge one."""
    return _HUGE_IMAGE if image.width * image.height > HUGE_PIXELS else nullcontext()


def _pixel_digest(image: Image.Image) -> str:
    """That of all its bytes, without a copy of them all."""
    digest = hashlib.sha256()
    for top in range(0, image.height, STRIP_ROWS):
        digest.update(image.crop((0, top, image.width, min(top + STRIP_ROWS, image.height))).tobytes())
    return digest.hexdigest()[:16]


def _problem(error: Exception) -> str:
    if isinstance(error, _TooLargeError | Image.DecompressionBombError):
        return f"is too large: the limit is {MAX_PIXELS // 10**6} million pixels and 1 GiB. Reduce or tile it"
    if isinstance(error, UnidentifiedImageError):
        return "is corrupt, or not an image"
    cause = getattr(error, "strerror", None) or error
    return f"is corrupt or unreadable ({cause})"


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255.
        image = _to_eight_bits(image)
    elif image.has_transparency_data:
        image = _over_grey(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _over_grey(image: Image.Image) -> Image.Image:
    """A strip at a time, since whole copies of a large image would take gigabytes."""
    result = Image.new("RGB", image.size)
    for top in range(0, image.height, STRIP_ROWS):
        strip = image.crop((0, top, image.width, min(top + STRIP_ROWS, image.height))).convert("RGBA")
        result.paste(Image.alpha_composite(Image.new("RGBA", strip.size, GREY_RGB), strip).convert("RGB"), (0, top))
    return result


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """White is the lowest of the usual levels that no pixel exceeds."""
    values = np.nan_to_num(np.asarray(image, np.float32))
    brightest = values.max()
    levels = (1, *WHITE_LEVELS) if image.mode == "F" else WHITE_LEVELS
    white = min((level for level in levels if brightest <= level), default=brightest)
    return Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
