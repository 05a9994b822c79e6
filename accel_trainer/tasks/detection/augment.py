"""Composing a training image. Pixels and boxes go through one and the same transform."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from accel_trainer.tasks.detection.config import AugmentConfig
from accel_trainer.tasks.detection.images import GREY
from accel_trainer.tasks.detection.samples import Floats, Pixels, Sample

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
        x, y = (random.uniform(0.25, 0.75, 2) * (width, height)).astype(int)
        tiles, scale = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)], MOSAIC_SCALE
    placed = [
        _place(canvas, tile, sample, pixels(sample), scale, config, random)
        for tile, sample in zip(tiles, samples, strict=True)
    ]
    if config.colour or config.hue:
        cv2.transform(canvas, _colour_matrix(config, random), dst=canvas)
    return Objects(*map(np.concatenate, zip(*placed, strict=True)))


def _place(
    canvas: Pixels,
    tile: tuple[int, int, int, int],
    sample: Sample,
    image: Pixels,
    base_scale: float,
    config: AugmentConfig,
    random: np.random.Generator,
) -> Objects:
    corner, room, size = np.array(tile[:2]), np.subtract(tile[2:], tile[:2]), np.array(image.shape[1::-1])
    zoom, stretch = random.uniform(-1, 1, 2) * math.log1p(config.scale)
    scale = base_scale * np.exp(zoom + np.array([0.5, -0.5]) * STRETCH * stretch)
    # Anywhere that the image covers the tile or lies within it, and then a little further.
    offset = random.random(2) * (room - size * scale) + random.uniform(-1, 1, 2) * config.shift * room
    flipped = random.random(2) < (config.flip, config.flip_vertical)
    offset, scale = offset + flipped * size * scale, np.where(flipped, -scale, scale)

    # OpenCV counts from the middle of the first pixel, and boxes from its corner.
    matrix = np.column_stack([np.diag(scale), offset + (scale - 1) / 2])
    canvas[tile[1] : tile[3], tile[0] : tile[2]] = cv2.warpAffine(image, matrix, room.tolist(), borderValue=(GREY,) * 3)

    corners = np.sort(sample.boxes.reshape(-1, 2, 2) * (size / (sample.width, sample.height) * scale) + offset, 1)
    visible = corners.clip(0, room)
    whole, left = (np.prod(points[:, 1] - points[:, 0], 1) for points in (corners, visible))
    kept = left > 0
    ignored = sample.crowd | (left < MIN_VISIBLE * whole)
    return Objects((visible + corner).reshape(-1, 4)[kept], sample.labels[kept], ignored[kept])


def _colour_matrix(config: AugmentConfig, random: np.random.Generator) -> Floats:
    """Brightness, contrast, saturation and hue as one affine map of RGB, (3, 4)."""
    brightness, contrast, saturation = 1 + config.colour * random.uniform(-1, 1, 3)
    angle = math.radians(config.hue * random.uniform(-1, 1))
    turn = np.eye(3) + math.sin(angle) * AROUND_GREY + (1 - math.cos(angle)) * AROUND_GREY @ AROUND_GREY
    linear = brightness * contrast * turn @ (saturation * np.eye(3) + (1 - saturation) * LUMA)
    return np.column_stack([linear, np.full(3, brightness * (1 - contrast) * GREY)])
