"""Cutting a large image into tiles that overlap, and merging what is found in them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from accel_trainer.tasks.detection.boxes import iou
from accel_trainer.tasks.detection.data.samples import Sample
from accel_trainer.tasks.detection.detections import BOX_DECIMALS, Detections, to_xywh

#: The least share of a tile that its neighbour has too. An object up to that size is whole in some tile.
OVERLAP = 0.25
#: A box that ends within this share of a tile's side from an inner edge may go on beyond it.
EDGE = 0.015
SAME_OBJECT_IOU = 0.5


class Window(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


def windows(sample: Sample, side: int) -> list[Window]:
    width = min(side, sample.width)
    height = min(side, sample.height)
    return [
        Window(left, top, left + width, top + height)
        for top in _starts(sample.height, height)
        for left in _starts(sample.width, width)
    ]


def _starts(length: int, side: int) -> list[int]:
    steps = math.ceil((length - side) / (side * (1 - OVERLAP)))
    return np.linspace(0, length - side, steps + 1).round().astype(int).tolist()


def merge(sample: Sample, tiles: Sequence[Window], in_tiles: Sequence[Detections], in_whole: Detections) -> Detections:
    """The whole image, seen at once, adds the objects that may be too large for a tile."""
    side = max(tiles[0].right, tiles[0].bottom)
    whole = Window(0, 0, sample.width, sample.height)
    found = [*in_tiles, in_whole.where(in_whole.xywh[:, 2:].max(axis=1) > OVERLAP * side)]
    views = np.repeat(np.array([*tiles, whole], float), [len(each.scores) for each in found], axis=0)
    boxes = np.concatenate([each.corners() for each in found]) + np.tile(views[:, :2], 2)
    scores = np.concatenate([each.scores for each in found])
    labels = np.concatenate([each.labels for each in found])
    is_cut = ((abs(boxes - views) < EDGE * side) & (views != whole)).any(axis=1)

    merged_boxes = []
    merged_scores = []
    merged_labels = []
    for label in np.unique(labels):
        own = np.flatnonzero(labels == label)
        own = own[np.lexsort((-scores[own], is_cut[own]))]
        for members, box in _objects(torch.from_numpy(boxes[own]), torch.from_numpy(views[own]), is_cut[own]):
            merged_boxes.append(box.tolist())
            merged_scores.append(scores[own[members]].max())
            merged_labels.append(label)
    xywh = to_xywh(np.reshape(merged_boxes, (-1, 4))).round(BOX_DECIMALS)
    merged = Detections(xywh, np.array(merged_scores, float), np.array(merged_labels, np.int64))
    return merged.where(np.argsort(-merged.scores, kind="stable"))


def _objects(boxes: Tensor, views: Tensor, is_cut: np.ndarray) -> list[tuple[np.ndarray, Tensor]]:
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
