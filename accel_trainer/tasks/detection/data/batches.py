"""Batches of images: augmented for training, letterboxed for scoring."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from accel_trainer import BatchDataset, Draw, Progress
from accel_trainer.tasks.detection.config import AugmentConfig
from accel_trainer.tasks.detection.data.augment import MOSAIC_IMAGES, Objects, compose
from accel_trainer.tasks.detection.data.images import GREY, ImageCache
from accel_trainer.tasks.detection.data.samples import Floats, Frame, Pixels, Sample

FRAME_QUANTILE = 0.85  # Of the training images' widths and heights.


class Targets(NamedTuple):
    """Each image's boxes, padded to one length. Padding is neither real nor ignored."""

    boxes: Tensor  # (batch, boxes, 4): left, top, right and bottom, in the batch's pixels.
    labels: Tensor  # (batch, boxes)
    real: Tensor  # (batch, boxes): an object to be found.
    ignored: Tensor  # (batch, boxes): a crowd or a sliver, which is neither an object nor background.


class ImageBatch(NamedTuple):
    pixels: Tensor  # (batch, height, width, 3), in bytes.
    targets: Targets
    indices: Tensor  # (batch,), into the split's samples.
    object_counts: Sequence[int] = ()  # Of each image's real targets. Plain numbers need no wait for the device.

    def inputs(self) -> Tensor:
        """The images as a model takes them: (batch, 3, height, width) from 0 to 1, laid out channels-last."""
        return self.pixels.permute(0, 3, 1, 2) / 255


class TrainingImages(BatchDataset):
    def __init__(self, samples: list[Sample], cache: ImageCache, config: AugmentConfig) -> None:
        self.samples = samples
        self.cache = cache
        self.config = config
        # One frame for the whole run, which most images fit: a few portraits do not make all landscapes square.
        sizes = [cache.resizing.size_of(sample) for sample in samples]
        width, height = np.quantile(sizes, FRAME_QUANTILE, axis=0, method="higher")
        if isinstance(config.crop, int):
            width = min(width, config.crop)
            height = min(height, config.crop)
        self.frame = cache.resizing.frame_around(width, height)

    def __len__(self) -> int:
        return len(self.samples)

    def batch(self, draw: Draw) -> ImageBatch:
        mosaic_allowed = draw.progress.step < self.config.mosaic_until * draw.progress.total_steps
        pixels = np.empty((len(draw.indices), self.frame.height, self.frame.width, 3), np.uint8)
        objects = []
        for canvas, index, seed in zip(pixels, draw.indices, draw.seeds, strict=True):
            random = np.random.default_rng(seed)
            samples = self._ingredients(index, mosaic_allowed, random)
            objects.append(compose(canvas, samples, partial(self.cache.load, quickly=True), self.config, random))
        return _collate(pixels, objects, draw.indices.tolist())

    def preview(self, count: int) -> ImageBatch:
        """Images from all over the split, augmented as at the first update."""
        indices = np.arange(count) * len(self) // count
        seeds = np.arange(count, dtype=np.uint64)
        return self.batch(Draw(indices, np.zeros_like(indices), seeds, Progress(step=0, epoch=0, total_steps=1)))

    def _ingredients(self, index: int, mosaic_allowed: bool, random: np.random.Generator) -> list[Sample]:
        """The image itself, alone or at any place in a mosaic with random others."""
        wants_mosaic = random.random() < self.config.mosaic
        if not (wants_mosaic and mosaic_allowed):
            return [self.samples[index]]
        others = random.integers(len(self), size=MOSAIC_IMAGES - 1)
        return [self.samples[chosen] for chosen in random.permutation([index, *others])]


class LetterboxedImages(BatchDataset):
    """Images to score, each in the corner of its own least frame, so that its result does not depend on the others.

    A batch is therefore a list, with one entry for each frame. Sorting by frame keeps those lists short.
    """

    def __init__(self, samples: list[Sample], cache: ImageCache) -> None:
        self.samples = samples
        self.cache = cache
        self._frames = [cache.resizing.frame_around(*cache.resizing.size_of(sample)) for sample in samples]
        self._order = sorted(range(len(samples)), key=self._frame_of)

    def __len__(self) -> int:
        return len(self.samples)

    def batch(self, draw: Draw) -> list[ImageBatch]:
        return self.take(draw.indices.tolist())

    def take(self, places: Sequence[int]) -> list[ImageBatch]:
        """The images at these places in the order by frame."""
        indices = [self._order[place] for place in places]
        return [self._letterbox(list(group), frame) for frame, group in itertools.groupby(indices, self._frame_of)]

    def box_scale(self, sample: Sample) -> Floats:
        """What a box's four numbers are multiplied by on their way into the frame."""
        return np.tile(self.cache.resizing.scale_of(sample), 2)

    def _frame_of(self, index: int) -> Frame:
        return self._frames[index]

    def _letterbox(self, indices: list[int], frame: Frame) -> ImageBatch:
        pixels = np.full((len(indices), frame.height, frame.width, 3), GREY, np.uint8)
        objects = []
        for canvas, index in zip(pixels, indices, strict=True):
            sample = self.samples[index]
            image = self.cache.load(sample)
            height, width = image.shape[:2]
            canvas[:height, :width] = image
            objects.append(Objects(sample.boxes * self.box_scale(sample), sample.labels, ignored=sample.crowd))
        return _collate(pixels, objects, indices)


def _collate(pixels: Pixels, objects: list[Objects], indices: list[int]) -> ImageBatch:
    most_boxes = max(len(image.labels) for image in objects)
    shape = (len(objects), max(1, most_boxes))
    boxes = np.zeros((*shape, 4), np.float32)
    labels = np.zeros(shape, np.int64)
    real = np.zeros(shape, bool)
    ignored = np.zeros(shape, bool)
    for row, image in enumerate(objects):
        count = len(image.labels)
        boxes[row, :count] = image.boxes
        labels[row, :count] = image.labels
        real[row, :count] = ~image.ignored
        ignored[row, :count] = image.ignored
    targets = Targets(
        boxes=torch.from_numpy(boxes),
        labels=torch.from_numpy(labels),
        real=torch.from_numpy(real),
        ignored=torch.from_numpy(ignored),
    )
    return ImageBatch(torch.from_numpy(pixels), targets, torch.tensor(indices), real.sum(1).tolist())
