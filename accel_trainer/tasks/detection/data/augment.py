"""Composing a training image. Pixels and boxes go through one and the same transform."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from accel_trainer.tasks.detection.config import AugmentConfig
from accel_trainer.tasks.detection.data.images import GREY, GREY_RGB
from accel_trainer.tasks.detection.data.samples import Floats, Labels, Pixels, Sample, Window

MIN_VISIBLE = 0.3  # An object of which a crop leaves less than this is ignored.
MOSAIC_IMAGES = 4
MOSAIC_SCALE = 0.8
MOSAIC_CENTRE = (0.25, 0.75)  # The range in which the four images meet, as a share of each side.
STRETCH = 0.25  # The largest change of the aspect ratio, as a share of the largest change of scale.
LUMA = np.array([0.299, 0.587, 0.114])
# Cross product with the grey axis, about which the hue turns.
AROUND_GREY = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)

cv2.setNumThreads(0)  # Its threads would fight torch's for the cores, and can hang in a forked worker.


class Objects(NamedTuple):
    """What one canvas shows."""

    boxes: Floats
    labels: Labels
    ignored: NDArray[np.bool_]


class _AxisMap(NamedTuple):
    """A map from the image to its tile, along one axis: scale * coordinate + offset. A flip has a negative scale."""

    scale: float
    offset: float

    @property
    def opencv_offset(self) -> float:
        """OpenCV counts from the middle of the first pixel, and boxes from its corner."""
        return self.offset + (self.scale - 1) / 2


def compose(
    canvas: Pixels,
    samples: Sequence[Sample],
    load: Callable[[Sample], Pixels],
    config: AugmentConfig,
    random: np.random.Generator,
) -> Objects:
    """Fill `canvas` with one image or, given four, a mosaic of them."""
    height, width = canvas.shape[:2]
    if len(samples) == 1:
        tiles = [Window(0, 0, width, height)]
        scale = 1.0
    else:
        tiles = _mosaic_tiles(width, height, random)
        scale = MOSAIC_SCALE

    corners = []
    for tile, sample in zip(tiles, samples, strict=True):
        corners.append(_place(canvas, tile, sample, load(sample), scale, config, random))
    if config.colour or config.hue:
        cv2.transform(canvas, _colour_matrix(config, random), dst=canvas)
    return _visible_objects(np.concatenate(corners), tiles, samples)


def _mosaic_tiles(width: int, height: int, random: np.random.Generator) -> list[Window]:
    x = int(width * random.uniform(*MOSAIC_CENTRE))
    y = int(height * random.uniform(*MOSAIC_CENTRE))
    return [Window(0, 0, x, y), Window(x, 0, width, y), Window(0, y, x, height), Window(x, y, width, height)]


def _place(
    canvas: Pixels,
    tile: Window,
    sample: Sample,
    image: Pixels,
    base_scale: float,
    config: AugmentConfig,
    random: np.random.Generator,
) -> Floats:
    """Draw the image in its tile. Returns where its boxes' corners land on the canvas, (boxes, 2, 2)."""
    height, width = image.shape[:2]
    tile_width = tile.right - tile.left
    tile_height = tile.bottom - tile.top

    max_log_zoom = math.log1p(config.scale)
    log_zoom = max_log_zoom * (2 * random.random() - 1)
    log_stretch = max_log_zoom * STRETCH * (random.random() - 0.5)
    x_scale = base_scale * math.exp(log_zoom + log_stretch)
    y_scale = base_scale * math.exp(log_zoom - log_stretch)
    x = _random_axis_map(width, tile_width, x_scale, config.shift, config.flip, random)
    y = _random_axis_map(height, tile_height, y_scale, config.shift, config.flip_vertical, random)
    # The boxes are in the pixels of the file, which was resized as it was loaded.
    corners = sample.boxes.reshape(-1, 2, 2) * (width / sample.width, height / sample.height)
    objects = corners[~sample.crowd]
    if config.crop is not None and len(objects) > 0 and random.random() < config.crop_on_object:
        if config.crop_by_class:
            labels = sample.labels[~sample.crowd]
            objects = objects[labels == random.choice(np.unique(labels))]
        shown = objects[random.integers(len(objects))]
        x = _moved_to_show(x, shown[:, 0], width, tile_width, random)
        y = _moved_to_show(y, shown[:, 1], height, tile_height, random)

    matrix = np.array([[x.scale, 0, x.opencv_offset], [0, y.scale, y.opencv_offset]])
    warped = cv2.warpAffine(image, matrix, (tile_width, tile_height), borderValue=GREY_RGB)
    canvas[tile.top : tile.bottom, tile.left : tile.right] = warped

    box_scale = (x.scale * width / sample.width, y.scale * height / sample.height)
    box_offset = (x.offset + tile.left, y.offset + tile.top)
    return sample.boxes.reshape(-1, 2, 2) * box_scale + box_offset


def _random_axis_map(
    length: int, room: int, scale: float, max_shift: float, flip_chance: float, random: np.random.Generator
) -> _AxisMap:
    """Place the image anywhere that it covers the tile or lies within it, and then shift it a little further."""
    place, shift, coin = random.random(3).tolist()
    offset = place * (room - length * scale) + (2 * shift - 1) * max_shift * room
    if coin < flip_chance:
        return _AxisMap(-scale, offset + length * scale)
    return _AxisMap(scale, offset)


def _moved_to_show(axis: _AxisMap, ends: Floats, length: int, room: int, random: np.random.Generator) -> _AxisMap:
    """Move the image so that the tile has the object with these `ends`, or all that fits, and no needless border."""
    offset = random.uniform(*_offsets_that_show(axis.scale * ends, room))
    least, most = _offsets_that_show(axis.scale * np.array([0, length]), room)
    return _AxisMap(axis.scale, min(max(offset, least), most))


def _offsets_that_show(ends: Floats, room: int) -> tuple[float, float]:
    """The least and the greatest offset at which a span lies within the tile, or covers it."""
    at_the_start = -ends.min()
    at_the_end = room - ends.max()
    return min(at_the_start, at_the_end), max(at_the_start, at_the_end)


def _visible_objects(corners: Floats, tiles: Sequence[Window], samples: Sequence[Sample]) -> Objects:
    """Crop each box, (boxes, 2, 2), to the tile of its image."""
    corners = np.sort(corners, axis=1)  # A flip swaps them.
    counts = [len(sample.boxes) for sample in samples]
    bounds = np.array(tiles).repeat(counts, axis=0).reshape(-1, 2, 2)
    visible = np.minimum(np.maximum(corners, bounds[:, :1]), bounds[:, 1:])
    visible_area = _area(visible)

    labels = np.concatenate([sample.labels for sample in samples])
    crowd = np.concatenate([sample.crowd for sample in samples])
    ignored = crowd | (visible_area < MIN_VISIBLE * _area(corners))
    kept = visible_area > 0
    return Objects(visible.reshape(-1, 4)[kept], labels[kept], ignored[kept])


def _area(corners: Floats) -> Floats:
    return (corners[:, 1] - corners[:, 0]).prod(axis=1)


def _colour_matrix(config: AugmentConfig, random: np.random.Generator) -> Floats:
    """Brightness, contrast, saturation and hue as one affine map of RGB, (3, 4)."""
    brightness, contrast, saturation = 1 + config.colour * random.uniform(-1, 1, 3)
    angle = math.radians(config.hue * random.uniform(-1, 1))
    # Rodrigues' rotation formula.
    turn_hue = np.eye(3) + math.sin(angle) * AROUND_GREY + (1 - math.cos(angle)) * AROUND_GREY @ AROUND_GREY
    saturate = saturation * np.eye(3) + (1 - saturation) * LUMA
    linear = brightness * contrast * turn_hue @ saturate
    offset = np.full(3, brightness * (1 - contrast) * GREY)
    return np.column_stack([linear, offset])
