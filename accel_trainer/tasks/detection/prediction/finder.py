"""A detector with all that it needs to find objects in an image: whole, or tile by tile."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch import nn

from accel_trainer import UsageError
from accel_trainer.tasks.detection.config import NmsConfig
from accel_trainer.tasks.detection.data.batches import LetterboxedImages
from accel_trainer.tasks.detection.data.images import ImageCache, load
from accel_trainer.tasks.detection.data.resizing import Resizing
from accel_trainer.tasks.detection.data.samples import Pixels, Sample
from accel_trainer.tasks.detection.detections import Detections, detect
from accel_trainer.tasks.detection.models.architecture import Architecture
from accel_trainer.tasks.detection.prediction import tiles


class InMemory:
    """A PIL image or an array in a file's place, so that it is decoded as files are."""

    def __init__(self, image: Any) -> None:
        self._image = image

    def __str__(self) -> str:
        return "The image"

    def read_bytes(self) -> bytes:
        try:
            picture = self._image if isinstance(self._image, Image.Image) else Image.fromarray(np.asarray(self._image))
        except TypeError:
            raise UsageError("An image as an array must be (height, width, 3), in bytes from 0 to 255.") from None
        file = io.BytesIO()
        ImageOps.exif_transpose(picture).save(file, "TIFF", compression="raw")
        return file.getvalue()


def sample_of(pixels: Pixels) -> Sample:
    height, width = pixels.shape[:2]
    return Sample("", InMemory(pixels), width, height)


@dataclass(frozen=True)
class Finder:
    model: nn.Module
    architecture: Architecture[Any]
    resizing: Resizing
    limits: NmsConfig
    tile: int | None = None  # Its side, in the image's own pixels.

    def find(self, samples: Sequence[Sample]) -> list[Detections]:
        if self.tile is None:
            return self._find_in_each(samples)
        return [self._find_by_tiles(sample, self.tile) for sample in samples]

    def shrinks_by(self, sample: Sample) -> float:
        longer_side = max(sample.width, sample.height)
        return min(longer_side, self.tile or longer_side) / self.resizing.longer_side

    def _find_in_each(self, samples: Sequence[Sample]) -> list[Detections]:
        data = LetterboxedImages(list(samples), ImageCache(self.resizing, mib=0))
        detections = detect(self.model, self.architecture, data, self.limits)
        return [detections[index] for index in range(len(samples))]

    def _find_by_tiles(self, sample: Sample, side: int) -> Detections:
        (in_the_whole,) = self._find_in_each([sample])
        windows = tiles.windows(sample, side)
        if len(windows) == 1:
            return in_the_whole
        pixels = load(sample, max(sample.width, sample.height))
        crops = [sample_of(pixels[top:bottom, left:right]) for left, top, right, bottom in windows]
        return tiles.merge(sample, windows, self._find_in_each(crops), in_the_whole)
