"""The size at which a model sees an image."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from accel_trainer.tasks.detection.config import SIZE_MULTIPLE
from accel_trainer.tasks.detection.data.samples import Sample


class Size(NamedTuple):
    width: int
    height: int


class Frame(NamedTuple):
    """The size of the images in a batch."""

    height: int
    width: int


@dataclass(frozen=True)
class Resizing:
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

    def frame_around(self, width: float, height: float) -> Frame:
        """The least that holds such an image and that the model takes."""
        return Frame(
            height=math.ceil(height / self.multiple) * self.multiple,
            width=math.ceil(width / self.multiple) * self.multiple,
        )
