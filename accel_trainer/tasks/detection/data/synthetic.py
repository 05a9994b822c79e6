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
    splits = {split: [_scene(random, number) for number in range(count)] for split, count in COUNTS.items()}
    return LabelledImages(CLASSES, splits)


def _scene(random: np.random.RandomState, number: int) -> Sample:
    """One to four bright shapes on a dark, blurred background."""
    blotches = random.randint(0, 110, (4, 4, 3)).astype(np.uint8)
    pixels = cv2.resize(blotches, (SIZE, SIZE))
    count = random.randint(1, 5)
    labels = random.randint(len(CLASSES), size=count)
    boxes = np.array([_draw_shape(pixels, OUTLINES[label], random) for label in labels], np.float64)
    _, encoded = cv2.imencode(".bmp", pixels)
    return Sample(
        name=f"shapes-{number:03d}.bmp",
        source=Drawing(encoded.tobytes()),
        width=SIZE,
        height=SIZE,
        boxes=boxes,
        labels=labels,
        crowd=np.zeros(count, bool),
        areas=np.prod(boxes[:, 2:] - boxes[:, :2], axis=1),
        image_id=number + 1,
        category_ids={name: label for label, name in enumerate(CLASSES)},
    )


def _draw_shape(pixels: np.ndarray, outline: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Draw a shape of random size, place and colour, and return its box."""
    side = random.uniform(14, 50)
    stretch = random.uniform(0.8, 1.25, 2)
    extent = (side * stretch).astype(int)
    corner = random.randint(0, SIZE - extent)
    points = (corner + outline * (extent - 1)).round().astype(np.int32)
    colour = random.randint(120, 256, 3).tolist()
    cv2.fillPoly(pixels, [points], colour)
    return np.concatenate([corner, corner + extent])
