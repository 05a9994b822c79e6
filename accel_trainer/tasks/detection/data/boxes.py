"""The geometry of boxes, for any model. A box is (left, top, right, bottom) in pixels."""

from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from accel_trainer.tasks.detection.config import NmsConfig

MIN_UNION = 1e-6
NMS_CANDIDATES = 3000


class ScoredBoxes(NamedTuple):
    """What a model found in one image, best first."""

    boxes: Tensor  # (detections, 4)
    scores: Tensor  # (detections,), from 0 to 1.
    labels: Tensor  # (detections,)


def iou(first: Tensor, second: Tensor) -> Tensor:
    """Intersection over union, of two broadcastable tensors of boxes, (..., 4)."""
    intersection = _intersection(first, second)
    return intersection / _union(first, second, intersection)


def share_inside(boxes: Tensor, others: Tensor) -> Tensor:
    return _intersection(boxes, others) / _area(boxes).clamp(min=MIN_UNION)


def generalised_iou(first: Tensor, second: Tensor) -> Tensor:
    """The IoU, less the share of the box around both that neither covers (Rezatofighi et al., 2019)."""
    intersection = _intersection(first, second)
    union = _union(first, second, intersection)
    top_left = first[..., :2].minimum(second[..., :2])
    bottom_right = first[..., 2:].maximum(second[..., 2:])
    hull = torch.cat([top_left, bottom_right], -1)
    return intersection / union + union / _area(hull).maximum(union) - 1


def best_pairs(boxes: Tensor, scores: Tensor, min_score: float, most: int) -> ScoredBoxes:
    """The best of one image's boxes, (boxes, 4), by their scores, (boxes, classes).

    A box may be taken for several classes.
    """
    classes = scores.shape[1]
    finite = boxes.isfinite().all(1, keepdim=True)
    scores = scores.masked_fill(~finite, 0).flatten()  # One for each pair of a box and a class.
    pairs = (scores > min_score).nonzero().squeeze(1)
    ranking = scores[pairs].argsort(descending=True, stable=True)
    pairs = pairs[ranking[:most]]
    return ScoredBoxes(boxes[pairs // classes], scores[pairs], pairs % classes)


def nms(boxes: Tensor, scores: Tensor, config: NmsConfig) -> ScoredBoxes:
    """Non-maximum suppression within each class, among the `best_pairs`."""
    boxes, scores, labels = best_pairs(boxes, scores, config.min_score, NMS_CANDIDATES)
    kept = batched_nms(boxes, scores, labels, config.iou)[: config.max_boxes]
    return ScoredBoxes(boxes[kept], scores[kept], labels[kept])


def _intersection(first: Tensor, second: Tensor) -> Tensor:
    left, top, right, bottom = first.unbind(-1)
    other_left, other_top, other_right, other_bottom = second.unbind(-1)
    width = (right.minimum(other_right) - left.maximum(other_left)).clamp(min=0)
    height = (bottom.minimum(other_bottom) - top.maximum(other_top)).clamp(min=0)
    return width * height


def _union(first: Tensor, second: Tensor, intersection: Tensor) -> Tensor:
    return (_area(first) + _area(second) - intersection).clamp(min=MIN_UNION)


def _area(boxes: Tensor) -> Tensor:
    width = (boxes[..., 2] - boxes[..., 0]).clamp(min=0)
    height = (boxes[..., 3] - boxes[..., 1]).clamp(min=0)
    return width * height
