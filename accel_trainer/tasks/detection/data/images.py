"""Decoding image files of any common kind to upright RGB, and keeping them in memory."""

import hashlib
import io
import math
import threading
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from accel_trainer import RunError, UsageError, may_pass, read_error, retried
from accel_trainer.tasks.detection.data.samples import Floats, Pixels, Resizing, Sample, Size, Source

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm", ".avif")
Image.init()
# Named, because some of Pillow's other decoders start programs.
FORMATS = tuple(name for name in ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF") if name in Image.OPEN)
MAX_PIXELS = 120_000_000
MAX_FILE_BYTES = 2**30
HUGE_PIXELS = 16_000_000
THUMBNAIL_SIZE = 16
STRIP_ROWS = 256
GREY = 128  # Behind transparency, and around an image that does not fill its frame.
GREY_RGB = (GREY, GREY, GREY)
# Sensors of 10 to 14 bits save into 16, and would come out nearly black on the full scale.
WHITE_LEVELS = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))

# EXIF orientations.
ORIENTATIONS = range(1, 9)
UPRIGHT = 1
SIDEWAYS = (5, 6, 7, 8)
BACK_AS_STORED = {
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
DEEP_COLOUR = "RGB;16"  # In place of a mode, since Pillow has none for it.

_HUGE_IMAGE = threading.Lock()  # Of the threads that probe images, only one at a time decodes a huge one.

warnings.filterwarnings("ignore", module="PIL")  # Of odd metadata, and of sizes that MAX_PIXELS judges.


class Probe(NamedTuple):
    """What decoding a file once has shown. The data cache stores these fields by position."""

    problem: str | None
    width: int = 0  # Upright.
    height: int = 0
    orientation: int = UPRIGHT
    mode: str = "RGB"
    digest: str = ""
    pixel_digest: str = ""
    turned_by_decoder: bool = False
    thumbnail: str = ""  # Its grey pixels, in hexadecimal.


def probe(source: Source) -> Probe:
    try:
        content = _read(source)
        image = _open(content)
        mode = DEEP_COLOUR if _is_deep_colour(image) else image.mode
        stated = _orientation(image)
        full_size = image.size
        is_reduced = image.draft(None, (1, 1)) is not None  # An eighth of the size is enough to find damage in a JPEG.
        is_huge = image.width * image.height > HUGE_PIXELS
        with _HUGE_IMAGE if is_huge else nullcontext():
            in_rgb = _to_rgb(image)
            pixel_digest = _pixel_digest(in_rgb)
            is_too_coarse = is_reduced and min(image.size) < 2 * THUMBNAIL_SIZE
            thumbnail = _thumbnail(_to_rgb(_open(content)) if is_too_coarse else in_rgb)
            width, height = full_size if is_reduced else image.size
            still_to_turn = _orientation(image)  # Pillow turns a TIFF as it decodes it.
            image.close()
    except RunError:  # It may pass, so it must not be cached as the image's.
        raise
    except Exception as error:  # Decoders raise nearly anything on a damaged file.
        return Probe(_problem(error))
    if still_to_turn in SIDEWAYS:
        width, height = height, width
    return Probe(
        None, width, height, stated, mode, _digest(content), pixel_digest, stated != still_to_turn, thumbnail.hex()
    )


def _thumbnail(image: Image.Image) -> bytes:
    small = image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR, reducing_gap=4)
    return small.convert("L").tobytes()


def _orientation(image: Image.Image) -> int:
    orientation = image.getexif().get(ExifTags.Base.Orientation, UPRIGHT)
    return int(orientation) if orientation in ORIENTATIONS else UPRIGHT


def load(sample: Sample, longer_side: int) -> Pixels:
    return load_at(sample, Resizing(longer_side).size_of(sample))


def load_at(sample: Sample, size: Size, quickly: bool = False) -> Pixels:
    """Decode the sample's image at that size.

    `quickly` decodes a JPEG no larger than is needed. That is for training, as a deployment sees other pixels.
    """
    try:
        content = _read(sample.source)
        if sample.digest not in ("", _digest(content)):
            raise UsageError(f"{sample.source} has changed since the run began. Put it back, or begin another run.")
        image = _open(content)
        is_deep_colour = _is_deep_colour(image)
        orientation = _orientation(image)  # This may decode it.
        if is_deep_colour:
            image = _from_deep_colour(content)
        else:
            scale = max(size.width / sample.width, size.height / sample.height)
            shorter_side = math.ceil(scale * min(image.size))
            if quickly:
                image.draft(None, (shorter_side, shorter_side))
            ImageOps.exif_transpose(image, in_place=True)
        if not sample.apply_exif:
            image = image.transpose(BACK_AS_STORED[orientation])
        return np.asarray(_to_rgb(image).resize(size, Image.Resampling.BILINEAR))
    except RunError:
        raise
    except Exception as error:
        raise UsageError(f"{sample.source} {_problem(error)}.") from None


class ImageCache:
    """Decoded images, kept until the cache is full. Under a shuffled order, to evict any would only cost time."""

    def __init__(self, resizing: Resizing, mib: float) -> None:
        self.resizing = resizing
        self._free_bytes = mib * 2**20
        self._held: dict[tuple[int, bool], Pixels] = {}

    def load(self, sample: Sample, quickly: bool = False) -> Pixels:
        key = (id(sample), quickly)
        if key in self._held:
            return self._held[key]
        pixels = load_at(sample, self.resizing.size_of(sample), quickly)
        if pixels.nbytes <= self._free_bytes:
            self._held[key] = pixels
            self._free_bytes -= pixels.nbytes
        return pixels


def _read(source: Source) -> bytes:
    def read() -> bytes:
        try:
            if isinstance(source, Path) and source.stat().st_size > MAX_FILE_BYTES:
                raise Image.DecompressionBombError
            return source.read_bytes()
        except OSError as error:
            if may_pass(error):
                raise read_error(error, f"Cannot read {source}: {error.strerror or error}.") from None
            raise

    return retried(read)


def _open(content: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(content), formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """The image in strips, each with its first row, since whole copies of a large image would take gigabytes."""
    for top in range(0, image.height, STRIP_ROWS):
        yield top, image.crop((0, top, image.width, min(top + STRIP_ROWS, image.height)))


def _pixel_digest(image: Image.Image) -> str:
    digest = hashlib.sha256()
    for _, strip in _strips(image):
        digest.update(strip.tobytes())
    return digest.hexdigest()[:16]


def _problem(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return f"is too large: the limit is {MAX_PIXELS // 10**6} million pixels and 1 GiB. Reduce or tile it"
    if isinstance(error, UnidentifiedImageError):
        return "is corrupt, or not an image"
    cause = getattr(error, "strerror", None) or error
    return f"is corrupt or unreadable ({cause})"


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255.
        image = _to_eight_bits(np.asarray(image, np.float32), may_be_fractions=image.mode == "F")
    elif image.has_transparency_data:
        image = _over_grey(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _over_grey(image: Image.Image) -> Image.Image:
    result = Image.new("RGB", image.size)
    for top, strip in _strips(image):
        grey = Image.new("RGBA", strip.size, GREY_RGB)
        result.paste(Image.alpha_composite(grey, strip.convert("RGBA")).convert("RGB"), (0, top))
    return result


def _is_deep_colour(image: Image.Image) -> bool:
    """Whether an undecoded image has 16-bit colour. Pillow would keep the upper 8 of its 16 bits."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "TIFF":
        return 16 in np.atleast_1d(image.getexif().get(ExifTags.Base.BitsPerSample, 8))
    layouts = [tile.args for tile in getattr(image, "tile", ())]
    if image.format == "PPM":
        return any(isinstance(layout, tuple) and layout[-1] == WHITE_LEVELS[-1] for layout in layouts)
    return image.format == "PNG" and any(";16" in str(layout) for layout in layouts)


def _from_deep_colour(content: bytes) -> Image.Image:
    """Decode an image of 16-bit colour to 8 bits, upright."""
    encoded = np.frombuffer(content, np.uint8)
    values = cv2.imdecode(encoded, cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    assert values is not None, "OpenCV cannot decode it"
    image = _to_eight_bits(values[..., ::-1].astype(np.float32), may_be_fractions=False)
    coarse = ImageOps.exif_transpose(_open(content))
    if coarse.mode == "RGBA":
        image.putalpha(coarse.getchannel("A"))
    return image


def _to_eight_bits(values: Floats, may_be_fractions: bool) -> Image.Image:
    """Scale values to bytes, taking for white the lowest of the usual levels that no pixel exceeds."""
    values = np.nan_to_num(values)
    brightest = values.max()
    levels = (1, *WHITE_LEVELS) if may_be_fractions else WHITE_LEVELS
    white = min((level for level in levels if brightest <= level), default=brightest)
    return Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
