"""Composing a training image. Pixels and boxes go through one and the same transform."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from accel_trainer.tasks.detection.config import AugmentConfig
from accel_trainer.tasks.detection.data.images import GREY
from accel_trainer.tasks.detection.data.samples import Floats, Pixels, Sample

MIN_VISIBLE = 0.3  # An object of which a crop leaves less than this is ignored.
MOSAIC_SCALE = 0.8
STRETCH = 0.25  # The largest change of the aspect ratio, as a share of the largest change of scale.
LUMA = np.array([0.299, 0.587, 0.114])
# Cross product with the grey axis, about which the hue turns.
AROUND_GREY = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)

cv2.setNumThreads(0)  # Its threads would fight torch's for the cores, and can hang in a forked worker.


class Objects(NamedTuple):
    boxes: Floats
    labels: NDArray[np.int64]
    ignored: NDArray[np.bool_]


def compose(
    canvas: Pixels,
    samples: Sequence[Sample],
    pixels: Callable[[Sample], Pixels],
    config: AugmentConfig,
    random: np.random.Generator,
) -> Objects:
    """Fill `canvas` with one image or, given four, a mosaic of them."""
    height, width = canvas.shape[:2]
    tiles, scale = [(0, 0, width, height)], 1.0
    if len(samples) > 1:
        x, y = (int(side * random.uniform(0.25, 0.75)) for side in (width, height))
        tiles, scale = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)], MOSAIC_SCALE
    boxes, bounds = [], []
    for tile, sample in zip(tiles, samples, strict=True):
        boxes.append(_place(canvas, tile, sample, pixels(sample), scale, config, random))
        bounds += [tile] * len(sample.boxes)
    if config.colour or config.hue:
        cv2.transform(canvas, _colour_matrix(config, random), dst=canvas)

    corners, limits = np.sort(np.concatenate(boxes), 1), np.array(bounds).reshape(-1, 2, 2)
    visible = np.minimum(np.maximum(corners, limits[:, :1]), limits[:, 1:])
    whole, left = ((points[:, 1] - points[:, 0]).prod(1) for points in (corners, visible))
    ignored = np.concatenate([sample.crowd for sample in samples]) | (left < MIN_VISIBLE * whole)
    labels, kept = np.concatenate([sample.labels for sample in samples]), left > 0
    return Objects(visible.reshape(-1, 4)[kept], labels[kept], ignored[kept])


def _place(
    canvas: Pixels,
    tile: tuple[int, int, int, int],
    sample: Sample,
    image: Pixels,
    base_scale: float,
    config: AugmentConfig,
    random: np.random.Generator,
) -> Floats:
    """Draw the image in its tile. Returns where its boxes' corners land on the canvas, (boxes, 2, 2)."""
    left, top, right, bottom = tile
    (height, width), most = image.shape[:2], math.log1p(config.scale)
    zoom, stretch, *chances = random.random(8).tolist()
    zoom, stretch = most * (2 * zoom - 1), most * STRETCH * (stretch - 0.5)

    def axis(
        size: int, room: int, scale: float, flip: float, place: float, shift: float, coin: float
    ) -> tuple[float, float]:
        # Anywhere that the image covers the tile or lies within it, and then a little further.
        offset = place * (room - size * scale) + (2 * shift - 1) * config.shift * room
        return (-scale, offset + size * scale) if coin < flip else (scale, offset)

    across, x = axis(width, right - left, base_scale * math.exp(zoom + stretch), config.flip, *chances[:3])
    down, y = axis(height, bottom - top, base_scale * math.exp(zoom - stretch), config.flip_vertical, *chances[3:])
    # OpenCV counts from the middle of the first pixel, and boxes from its corner.
    matrix = np.array([[across, 0, x + (across - 1) / 2], [0, down, y + (down - 1) / 2]])
    canvas[top:bottom, left:right] = cv2.warpAffine(
        image, matrix, (right - left, bottom - top), borderValue=(GREY,) * 3
    )
    scale = across * width / sample.width, down * height / sample.height
    return sample.boxes.reshape(-1, 2, 2) * scale + (x + left, y + top)


def _colour_matrix(config: AugmentConfig, random: np.random.Generator) -> Floats:
    """Brightness, contrast, saturation and hue as one affine map of RGB, (3, 4)."""
    brightness, contrast, saturation = 1 + config.colour * random.uniform(-1, 1, 3)
    angle = math.radians(config.hue * random.uniform(-1, 1))
    turn = np.eye(3) + math.sin(angle) * AROUND_GREY + (1 - math.cos(angle)) * AROUND_GREY @ AROUND_GREY
    linear = brightness * contrast * turn @ (saturation * np.eye(3) + (1 - saturation) * LUMA)
    return np.column_stack([linear, np.full(3, brightness * (1 - contrast) * GREY)])
