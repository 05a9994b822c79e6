"""Synthetic shapes, for a first run without any data."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from accel_trainer import Split
from accel_trainer.tasks.detection.data.samples import LabelledImages, Sample

CLASSES = ["ellipse", "rectangle", "triangle"]
COUNTS: dict[Split, int] = {"train": 600, "val": 60, "test": 60}
SIZE = 128
_ANGLES = np.linspace(0, 2 * math.pi, 32, endpoint=False)
# Each touches all four sides of the unit square.
OUTLINES = (
    np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)]) / 2 + 0.5,
    np.array([[0, 0], [1, 0], [1, 1], [0, 1]]),
    np.array([[0.5, 0], [1, 1], [0, 1]]),
)


@dataclass(frozen=True)
class Drawing:
    content: bytes

    def read_bytes(self) -> bytes:
        return self.content


def shapes() -> LabelledImages:
    random = np.random.RandomState(0)  # Its stream is frozen, so that a run resumes under another NumPy.
    return LabelledImages(CLASSES, {split: [_draw(random, n) for n in range(COUNTS[split])] for split in COUNTS})


def _draw(random: np.random.RandomState, number: int) -> Sample:
    pixels = cv2.resize(random.randint(0, 110, (4, 4, 3)).astype(np.uint8), (SIZE, SIZE))
    labels, boxes = random.randint(len(CLASSES), size=random.randint(1, 5)), []
    for label in labels:
        extent = (random.uniform(14, 50) * random.uniform(0.8, 1.25, 2)).astype(int)
        corner = random.randint(0, SIZE - extent)
        outline = (corner + OUTLINES[label] * (extent - 1)).round().astype(np.int32)
        cv2.fillPoly(pixels, [outline], random.randint(120, 256, 3).tolist())
        boxes.append([*corner, *(corner + extent)])
    sample = Sample(f"shapes-{number:03d}.bmp", Drawing(cv2.imencode(".bmp", pixels)[1].tobytes()), SIZE, SIZE)
    sample.boxes, sample.labels, sample.crowd = np.array(boxes, np.float64), labels, np.zeros(len(labels), bool)
    sample.areas = np.prod(sample.boxes[:, 2:] - sample.boxes[:, :2], 1)
    sample.image_id, sample.category_ids = number + 1, {name: label for label, name in enumerate(CLASSES)}
    return sample
