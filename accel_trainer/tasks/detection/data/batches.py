"""Batches of images: augmented for training, letterboxed for scoring."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from accel_trainer import BatchDataset, Draw
from accel_trainer.tasks.detection.config import STRIDES, AugmentConfig
from accel_trainer.tasks.detection.data.augment import Objects, compose
from accel_trainer.tasks.detection.data.images import GREY, ImageCache, fitted
from accel_trainer.tasks.detection.data.samples import Pixels, Sample
from accel_trainer.tasks.detection.models.dense_loss import Targets


class Images(NamedTuple):
    pixels: Tensor  # (batch, height, width, 3), in bytes.
    targets: Targets
    indices: Tensor  # (batch,), into the split's samples.

    def inputs(self) -> Tensor:
        """(batch, 3, height, width) from 0 to 1, laid out channels-last."""
        return self.pixels.permute(0, 3, 1, 2) / 255


def frame(width: float, height: float) -> tuple[int, int]:
    """The least (height, width) that holds such an image and that the network takes."""
    step = STRIDES[-1]
    return math.ceil(height / step) * step, math.ceil(width / step) * step


class TrainingImages(BatchDataset):
    def __init__(self, samples: list[Sample], cache: ImageCache, config: AugmentConfig) -> None:
        self.samples, self.cache, self.config = samples, cache, config
        # One frame for the whole run, which most images fit: a few portraits do not make all landscapes square.
        self.frame = frame(*np.quantile([fitted(sample, cache.size) for sample in samples], 0.85, 0, method="higher"))

    def __len__(self) -> int:
        return len(self.samples)

    def batch(self, draw: Draw) -> Images:
        mosaics = draw.progress.step < self.config.mosaic_until * draw.progress.total_steps
        pixels, objects = np.empty((len(draw.indices), *self.frame, 3), np.uint8), []
        for canvas, index, seed in zip(pixels, draw.indices, draw.seeds, strict=True):
            random, chosen = np.random.default_rng(seed), [index]
            if random.random() < self.config.mosaic and mosaics:
                chosen = list(random.permutation([index, *random.integers(len(self), size=3)]))
            objects.append(compose(canvas, [self.samples[i] for i in chosen], self.cache, self.config, random))
        return _batch(pixels, objects, draw.indices.tolist())


class LetterboxedImages(BatchDataset):
    """Each image lies in the corner of its own least frame, so its result does not depend on those beside it.

    A batch is therefore a list, with one entry for each frame. Sorting by frame keeps those lists short.
    """

    def __init__(self, samples: list[Sample], cache: ImageCache) -> None:
        self.samples, self.cache = samples, cache
        self._frames = [frame(*fitted(sample, cache.size)) for sample in samples]
        self._order = sorted(range(len(samples)), key=self._frames.__getitem__)

    def __len__(self) -> int:
        return len(self.samples)

    def batch(self, draw: Draw) -> list[Images]:
        return self.take(draw.indices.tolist())

    def take(self, places: Sequence[int]) -> list[Images]:
        groups = itertools.groupby((self._order[place] for place in places), self._frames.__getitem__)
        return [self._letterbox(list(indices), shape) for shape, indices in groups]

    def _letterbox(self, indices: list[int], shape: tuple[int, int]) -> Images:
        pixels, objects = np.full((len(indices), *shape, 3), GREY, np.uint8), []
        for canvas, sample in zip(pixels, map(self.samples.__getitem__, indices), strict=True):
            image = self.cache(sample)
            canvas[: image.shape[0], : image.shape[1]] = image
            objects.append(Objects(sample.boxes * self.scale(sample), sample.labels, sample.crowd))
        return _batch(pixels, objects, indices)

    def scale(self, sample: Sample) -> np.ndarray:
        """What a box's four numbers are multiplied by on their way into the frame."""
        return np.tile(np.divide(fitted(sample, self.cache.size), (sample.width, sample.height)), 2)


def _batch(pixels: Pixels, objects: list[Objects], indices: list[int]) -> Images:
    shape = len(objects), max(1, *(len(found.labels) for found in objects))
    boxes, labels = np.zeros((*shape, 4), np.float32), np.zeros(shape, np.int64)
    real, ignored = np.zeros(shape, bool), np.zeros(shape, bool)
    for row, found in enumerate(objects):
        used = row, slice(len(found.labels))
        boxes[used], labels[used], real[used], ignored[used] = found.boxes, found.labels, ~found.ignored, found.ignored
    targets = Targets(*map(torch.from_numpy, (boxes, labels, real, ignored)))
    return Images(torch.from_numpy(pixels), targets, torch.tensor(indices))
