"""Labelled images, in the one form that every reader's result is brought to."""

import hashlib
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from accel_trainer import Split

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
