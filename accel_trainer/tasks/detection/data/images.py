"""Decoding image files of any common kind to upright RGB, and keeping them in memory."""

import hashlib
import io
import math
import warnings
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from accel_trainer import UsageError
from accel_trainer.tasks.detection.data.samples import Pixels, Sample, Source

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm", ".avif")
Image.init()
# Named, because some of Pillow's other decoders start programs.
FORMATS = tuple(name for name in ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF") if name in Image.OPEN)
MAX_PIXELS = 120_000_000
MAX_FILE_BYTES = 2**30
GREY = 128  # Behind transparency, and around an image that does not fill its frame.

warnings.filterwarnings("ignore", module="PIL")  # Of odd metadata, and of sizes that MAX_PIXELS judges.


class Probe(NamedTuple):
    """What decoding a file once has shown."""

    problem: str | None
    width: int = 0  # Upright.
    height: int = 0
    orientation: int = 1
    mode: str = "RGB"
    digest: str = ""
    pixel_digest: str = ""

    @property
    def sideways(self) -> bool:
        return self.orientation in (5, 6, 7, 8)


def probe(source: Source) -> Probe:
    try:
        image, content = _open(source)
        orientation, (width, height), mode = image.getexif().get(ExifTags.Base.Orientation, 1), image.size, image.mode
        image.draft(None, (1, 1))  # An eighth of the size is enough to find damage in a JPEG.
        digests = [hashlib.sha256(data).hexdigest()[:16] for data in (content, _to_rgb(image).tobytes())]
    except Exception as error:  # Decoders raise nearly anything on a damaged file.
        return Probe(_problem(error))
    found = Probe(None, width, height, orientation if orientation in range(1, 9) else 1, mode, *digests)
    return found._replace(width=height, height=width) if found.sideways else found


def fitted(sample: Sample, size: int) -> tuple[int, int]:
    """The width and height at which the longer side is `size`."""
    scale = size / max(sample.width, sample.height)
    return max(1, round(sample.width * scale)), max(1, round(sample.height * scale))


def load(sample: Sample, size: int) -> Pixels:
    try:
        image, _ = _open(sample.source)
        image.draft(None, (math.ceil(size * min(image.size) / max(image.size)),) * 2)
        image = ImageOps.exif_transpose(image) if sample.turned else image
        return np.asarray(_to_rgb(image).resize(fitted(sample, size), Image.Resampling.BILINEAR))
    except Exception as error:
        raise UsageError(f"{sample.source} {_problem(error)}.") from None


class ImageCache:
    """Keeps images until it is full. Nothing is evicted: under a shuffled order that would only cost time."""

    def __init__(self, size: int, mib: float) -> None:
        self.size, self._room = size, mib * 2**20
        self._held: dict[int, Pixels] = {}

    def __call__(self, sample: Sample) -> Pixels:
        if (pixels := self._held.get(id(sample))) is None:
            pixels = load(sample, self.size)
            if pixels.nbytes <= self._room:
                self._held[id(sample)], self._room = pixels, self._room - pixels.nbytes
        return pixels


class _TooLargeError(Exception):
    pass


def _open(source: Source) -> tuple[Image.Image, bytes]:
    if hasattr(source, "stat") and source.stat().st_size > MAX_FILE_BYTES:
        raise _TooLargeError
    content = source.read_bytes()
    image = Image.open(io.BytesIO(content), formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise _TooLargeError
    return image, content


def _problem(error: Exception) -> str:
    if isinstance(error, _TooLargeError | Image.DecompressionBombError):
        return f"is too large: the limit is {MAX_PIXELS // 10**6} million pixels and 1 GiB. Reduce or tile it"
    if isinstance(error, UnidentifiedImageError):
        return "is corrupt, or not an image"
    return f"is corrupt or unreadable ({getattr(error, 'strerror', None) or error})"


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255.
        values = np.nan_to_num(np.asarray(image, np.float32))
        # Sensors of 10 to 14 bits save into 16, and would come out nearly black on the full scale.
        scales = (1,) * (image.mode == "F") + (255, 1023, 4095, 16383, 65535)
        white = next((scale for scale in scales if values.max() <= scale), values.max())
        image = Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, (GREY,) * 3), image.convert("RGBA"))
    return image.convert("RGB")
