"""Finding objects in an image, whole or tile by tile, with the options of `predict`."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torchvision.ops import nms

from accel_trainer import UsageError
from accel_trainer.tasks.detection.config import MIN_SIZE, NmsConfig, check_size
from accel_trainer.tasks.detection.data.batches import LetterboxedImages
from accel_trainer.tasks.detection.data.boxes import iou
from accel_trainer.tasks.detection.data.images import ImageCache, load
from accel_trainer.tasks.detection.data.samples import Pixels, Resizing, Sample, Window
from accel_trainer.tasks.detection.models.architecture import Architecture
from accel_trainer.tasks.detection.scoring.detections import BOX_DECIMALS, Detections, detect, to_xywh

#: The least share of a tile that its neighbour has too. An object up to that size is whole in some tile.
TILE_OVERLAP = 0.25
#: A box that ends within this share of a tile's side from an inner edge may go on beyond it.
TILE_EDGE = 0.015
SAME_OBJECT_IOU = 0.5
#: Boxes of two classes must overlap more to be one object, so that a rider and the bicycle stay two.
ACROSS_CLASSES_IOU = 0.7


# Tiles


def tile_windows(sample: Sample, side: int) -> list[Window]:
    width = min(side, sample.width)
    height = min(side, sample.height)
    return [
        Window(left, top, left + width, top + height)
        for top in _tile_starts(sample.height, height)
        for left in _tile_starts(sample.width, width)
    ]


def _tile_starts(length: int, side: int) -> list[int]:
    steps = math.ceil((length - side) / (side * (1 - TILE_OVERLAP)))
    return np.linspace(0, length - side, steps + 1).round().astype(int).tolist()


def merge_tiles(
    sample: Sample, tiles: Sequence[Window], in_tiles: Sequence[Detections], in_whole: Detections
) -> Detections:
    """Merge what the tiles found. The whole image, seen at once, adds the objects that may be too large for one."""
    side = max(tiles[0].right, tiles[0].bottom)
    whole = Window(0, 0, sample.width, sample.height)
    found = [*in_tiles, in_whole.where(in_whole.xywh[:, 2:].max(axis=1) > TILE_OVERLAP * side)]
    views = np.repeat(np.array([*tiles, whole], float), [len(each.scores) for each in found], axis=0)
    boxes = np.concatenate([each.corners() for each in found]) + np.tile(views[:, :2], 2)
    scores = np.concatenate([each.scores for each in found])
    labels = np.concatenate([each.labels for each in found])
    is_cut = ((abs(boxes - views) < TILE_EDGE * side) & (views != whole)).any(axis=1)

    merged_boxes = []
    merged_scores = []
    merged_labels = []
    for label in np.unique(labels):
        own = np.flatnonzero(labels == label)
        own = own[np.lexsort((-scores[own], is_cut[own]))]
        for members, box in _join_pieces(torch.from_numpy(boxes[own]), torch.from_numpy(views[own]), is_cut[own]):
            merged_boxes.append(box.tolist())
            merged_scores.append(scores[own[members]].max())
            merged_labels.append(label)
    xywh = to_xywh(np.reshape(merged_boxes, (-1, 4))).round(BOX_DECIMALS)
    merged = Detections(xywh, np.array(merged_scores, float), np.array(merged_labels, np.int64))
    return merged.where(np.argsort(-merged.scores, kind="stable"))


def _join_pieces(boxes: Tensor, views: Tensor, is_cut: np.ndarray) -> list[tuple[np.ndarray, Tensor]]:
    """Which boxes make up each object, and its box. Whole boxes come first, and then the higher scores.

    A whole box stands for all that agree with it. Cut ones are joined, for as long as further pieces are found.
    """
    objects = []
    free = np.ones(len(boxes), bool)
    for first in range(len(boxes)):
        if not free[first]:
            continue
        free[first] = False
        members = [first]
        for member in members:  # It grows meanwhile.
            if member == first or is_cut[first]:
                candidates = np.flatnonzero(free & _touch(boxes[member].numpy(), boxes.numpy()))
                agreeing = candidates[_agree(boxes[member], views[member], boxes[candidates], views[candidates])]
                free[agreeing] = False
                members += agreeing.tolist()
        pieces = boxes[members if is_cut[first] else [first]]
        objects.append((np.array(members), torch.cat([pieces[:, :2].amin(0), pieces[:, 2:].amax(0)])))
    return objects


def _touch(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.asarray(((others[:, :2] < box[2:]) & (others[:, 2:] > box[:2])).all(axis=1))


def _agree(box: Tensor, view: Tensor, others: Tensor, their_views: Tensor) -> np.ndarray:
    """Whether boxes from two views coincide within the part of the image that both views show."""
    least = view[:2].maximum(their_views[:, :2]).repeat(1, 2)
    most = view[2:].minimum(their_views[:, 2:]).repeat(1, 2)
    overlap = iou(box.clamp(least, most), others.clamp(least, most))
    return ((overlap > SAME_OBJECT_IOU) & (their_views != view).any(1)).numpy()


# Finding objects


class InMemory:
    """A PIL image or an array in a file's place, so that it is decoded as files are."""

    def __init__(self, image: Any) -> None:
        self._image = image

    def __str__(self) -> str:
        return "The image"

    def read_bytes(self) -> bytes:
        try:
            picture = self._image if isinstance(self._image, Image.Image) else Image.fromarray(np.asarray(self._image))
        except TypeError:
            raise UsageError("An image as an array must be (height, width, 3), in bytes from 0 to 255.") from None
        file = io.BytesIO()
        ImageOps.exif_transpose(picture).save(file, "TIFF", compression="raw")
        return file.getvalue()


def sample_of(pixels: Pixels) -> Sample:
    height, width = pixels.shape[:2]
    return Sample("", InMemory(pixels), width, height)


@dataclass(frozen=True)
class Finder:
    """A detector with all that it needs to find objects in an image: whole, or tile by tile."""

    model: nn.Module
    architecture: Architecture[Any]
    resizing: Resizing
    limits: NmsConfig
    tile: int | None = None  # Its side, in the image's own pixels.
    labels: Sequence[int] | None = None  # The classes to keep, if not all.
    across_classes: bool = False

    @property
    def wanted_labels(self) -> Sequence[int]:
        return range(len(self.architecture.classes)) if self.labels is None else self.labels

    def find(self, samples: Sequence[Sample]) -> list[Detections]:
        if self.tile is None:
            found = self._find_in_each(samples)
        else:
            found = [self._find_by_tiles(sample, self.tile) for sample in samples]
        if self.across_classes:
            found = [_best_of_each_object(detections) for detections in found]
        return [detections.where(np.isin(detections.labels, self.wanted_labels)) for detections in found]

    def shrinks_by(self, sample: Sample) -> float:
        longer_side = max(sample.width, sample.height)
        return min(longer_side, self.tile or longer_side) / self.resizing.longer_side

    def _find_in_each(self, samples: Sequence[Sample]) -> list[Detections]:
        data = LetterboxedImages(list(samples), ImageCache(self.resizing, mib=0))
        detections = detect(self.model, self.architecture, data, self.limits)
        return [detections[index] for index in range(len(samples))]

    def _find_by_tiles(self, sample: Sample, side: int) -> Detections:
        (in_the_whole,) = self._find_in_each([sample])
        windows = tile_windows(sample, side)
        if len(windows) == 1:
            return in_the_whole
        pixels = load(sample, max(sample.width, sample.height))
        crops = [sample_of(pixels[top:bottom, left:right]) for left, top, right, bottom in windows]
        return merge_tiles(sample, windows, self._find_in_each(crops), in_the_whole)


def _best_of_each_object(detections: Detections) -> Detections:
    kept = nms(torch.from_numpy(detections.corners()), torch.from_numpy(detections.scores), ACROSS_CLASSES_IOU)
    return detections.where(np.sort(kept.numpy()))


@dataclass(kw_only=True)
class PredictOptions:
    min_score: float | None = None
    """Lower scores are dropped. Default: the threshold that was chosen on validation data, or else 0.3."""
    size: int | None = None
    """Pixels along the longer side, as the model sees an image or a tile. Default: as in training."""
    tile: int | None = None
    """Search a large image in tiles of so many of its own pixels. About the size of the training photographs."""
    classes: tuple[str, ...] = ()
    """Keep only these classes, as in car truck bus. Default: all."""
    suppress_across_classes: bool = False
    """Of boxes of several classes on one object, keep the best. Tracking always does."""

    def finder(
        self, model: nn.Module, architecture: Architecture[Any], resizing: Resizing, limits: NmsConfig
    ) -> Finder:
        """Check the options and make a finder of them. `resizing` and `limits` hold what they leave open."""
        if self.min_score is not None:
            check_min_score(self.min_score)
            limits = replace(limits, min_score=self.min_score)
        if self.size is not None:
            check_size("--size", self.size)
            resizing = architecture.resizing(self.size)
        if self.tile is not None and self.tile < MIN_SIZE:
            raise UsageError(f"--tile {self.tile}: expected a tile's side in pixels, at least {MIN_SIZE}.")
        labels = _labels_of(self.classes, architecture.classes) if self.classes else None
        return Finder(model, architecture, resizing, limits, self.tile, labels, self.suppress_across_classes)


def _labels_of(written: Sequence[str], classes: Sequence[str]) -> list[int]:
    """Names may be in any letter case, and joined by commas."""
    labels = set()
    for word in [written] if isinstance(written, str) else written:
        for name in [word] if word in classes else filter(None, map(str.strip, word.split(","))):
            alike = [known for known in classes if known.casefold() == name.casefold()]
            if not alike:
                raise UsageError(f"--classes {name}: the model has no such class. It has {', '.join(classes)}.")
            labels.add(classes.index(name if name in classes else alike[0]))
    return sorted(labels)


def check_min_score(min_score: float) -> None:
    if not 0 <= min_score < 1:
        raise UsageError(f"--min-score {min_score}: expected a number from 0 to below 1.")
