"""Labelled images in the one form that every reader's result is brought to, and the size at which a model sees one."""

import hashlib
import math
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from accel_trainer import Split
from accel_trainer.tasks.detection.config import SIZE_MULTIPLE

Floats = NDArray[np.floating]
Labels = NDArray[np.int64]  # Indices into the list of classes.
Pixels = NDArray[np.uint8]  # (height, width, 3), RGB.


class Source(Protocol):
    """Where an image file's bytes are: a path, or a row of a table. Its text names it in messages."""

    def read_bytes(self) -> bytes: ...


@dataclass
class Sample:
    name: str  # The `file_name` in predictions.
    source: Source
    width: int
    height: int
    boxes: Floats = field(default_factory=lambda: np.zeros((0, 4)))  # Left, top, right, bottom, in pixels.
    labels: Labels = field(default_factory=lambda: np.zeros(0, np.int64))
    crowd: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, bool))
    areas: Floats = field(default_factory=lambda: np.zeros(0))  # They decide what COCO calls small, medium and large.
    image_id: int | str = 0
    apply_exif: bool = True  # The EXIF orientation does not apply if the boxes were drawn without it.
    digest: str = ""  # Of the file.
    pixel_digest: str = ""
    thumbnail: bytes = b""
    category_ids: dict[str, int] = field(default_factory=dict)  # By class name, in the file that labelled this image.
    deep_colour: bool = False  # 16 bits for each colour.

    def clip(self, boxes: Floats) -> Floats:
        """The part of each box, (boxes, 4), that lies within the image."""
        return boxes.clip(0, (self.width, self.height, self.width, self.height))


@dataclass
class LabelledImages:
    classes: list[str]
    splits: dict[Split, list[Sample]]

    def digest(self, split: Split) -> str | None:
        if split not in self.splits:
            return None
        samples = self.splits[split]
        content = hashlib.sha256()
        for sample in samples:
            labels_and_crowds = sample.labels * 2 + sample.crowd  # A crowd is the lowest bit.
            content.update(sample.digest.encode())
            if sample.deep_colour:  # Its pixels depend on more than the file.
                content.update(b"scaled")
            content.update(sample.boxes.round(3).tobytes())
            content.update(labels_and_crowds.tobytes())
        return f"{len(samples):,} images, sha256 {content.hexdigest()[:12]}"


class Window(NamedTuple):
    """A part of an image, in whole pixels: one tile of a mosaic, or of a large image that is searched."""

    left: int
    top: int
    right: int
    bottom: int


class Size(NamedTuple):
    width: int
    height: int


class Frame(NamedTuple):
    """The size of the images in a batch."""

    height: int
    width: int


@dataclass(frozen=True)
class Resizing:
    """The size at which a model sees an image."""

    longer_side: int
    #: Whether the shorter side is stretched to the same length, as some pretrained models know images.
    stretch: bool = False
    #: The most that the shorter side may be. An image that reaches it stays below `longer_side`.
    shorter_side: int | None = None
    multiple: int = SIZE_MULTIPLE  # Of a frame's sides.

    def size_of(self, sample: Sample) -> Size:
        if self.stretch:
            return Size(self.longer_side, self.longer_side)
        scale = self.longer_side / max(sample.width, sample.height)
        if self.shorter_side is not None and scale * min(sample.width, sample.height) > self.shorter_side:
            shortest = min(sample.width, sample.height)
            # Rounded down, as transformers does.
            return Size(self.shorter_side * sample.width // shortest, self.shorter_side * sample.height // shortest)
        return Size(max(1, round(sample.width * scale)), max(1, round(sample.height * scale)))

    def scale_of(self, sample: Sample) -> Floats:
        """The factors, for x and y, from the sample's own pixels to the resized image's."""
        return np.divide(self.size_of(sample), (sample.width, sample.height))

    def frame_around(self, width: float, height: float) -> Frame:
        """The least frame that holds an image of that size and that the model takes."""
        return Frame(
            height=math.ceil(height / self.multiple) * self.multiple,
            width=math.ceil(width / self.multiple) * self.multiple,
        )
