"""From the network's maps to boxes. A box is (left, top, right, bottom) in pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from accel_trainer.tasks.detection.config import STRIDES, NmsConfig

#: The distance from a position to each side is a distribution over this many values, one stride apart.
BINS = 16
#: The first is negative, so that a position can answer for a box too small to contain any.
FIRST_BIN = -1
SIDE_CHANNELS = 4 * BINS
NMS_CANDIDATES = 3000


class Decoded(NamedTuple):
    boxes: Tensor  # (batch, positions, 4)
    class_logits: Tensor  # (batch, positions, classes)
    side_logits: Tensor  # (batch, positions, 4, BINS)
    centres: Tensor  # (positions, 2)
    strides: Tensor  # (positions, 1)


def bin_distances(device: torch.device | None = None) -> Tensor:
    return torch.arange(FIRST_BIN, FIRST_BIN + BINS, dtype=torch.float32, device=device)


def decode(maps: Sequence[Tensor]) -> Decoded:
    """Each map is (batch, SIDE_CHANNELS + classes, height / stride, width / stride)."""
    device, places = maps[0].device, []
    for level, stride in zip(maps, STRIDES, strict=True):
        y, x = torch.meshgrid(*(torch.arange(n, device=device) + 0.5 for n in level.shape[2:]), indexing="ij")
        places.append(stride * torch.stack([x, y, torch.ones_like(x)], -1).flatten(0, 1))
    centres, strides = torch.cat(places).split([2, 1], 1)
    flat = torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in maps], 1).float()
    sides = flat[..., :SIDE_CHANNELS].unflatten(2, (4, BINS))
    return Decoded(to_boxes(sides.detach(), centres, strides), flat[..., SIDE_CHANNELS:], sides, centres, strides)


def to_boxes(side_logits: Tensor, centres: Tensor, strides: Tensor) -> Tensor:
    reach = (side_logits.softmax(-1) * bin_distances(side_logits.device)).sum(-1) * strides
    return torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], -1)


def overlap(first: Tensor, second: Tensor, generalised: bool = False) -> Tensor:
    """The IoU of two broadcastable tensors of boxes."""
    (a_left, a_top, a_right, a_bottom), (b_left, b_top, b_right, b_bottom) = first.unbind(-1), second.unbind(-1)
    shared = (a_right.minimum(b_right) - a_left.maximum(b_left)).clamp(min=0)
    shared = shared * (a_bottom.minimum(b_bottom) - a_top.maximum(b_top)).clamp(min=0)
    union = (_area(first) + _area(second) - shared).clamp(min=1e-6)
    if not generalised:
        return shared / union
    hull = torch.cat([first[..., :2].minimum(second[..., :2]), first[..., 2:].maximum(second[..., 2:])], -1)
    return shared / union + union / _area(hull).maximum(union) - 1


def _area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]).clamp(min=0) * (boxes[..., 3] - boxes[..., 1]).clamp(min=0)


def suppress(boxes: Tensor, class_logits: Tensor, config: NmsConfig) -> Tensor:
    """One image's detections, best first, as rows of (box, score, class)."""
    from torchvision.ops import batched_nms

    scores = class_logits.sigmoid().masked_fill(~boxes.isfinite().all(1, keepdim=True), 0).flatten()
    kept = (scores > config.min_score).nonzero()[:, 0]
    kept = kept[scores[kept].argsort(descending=True, stable=True)[:NMS_CANDIDATES]]
    boxes, scores, labels = boxes[kept // class_logits.shape[1]], scores[kept], kept % class_logits.shape[1]
    best = batched_nms(boxes, scores, labels, config.iou)[: config.max_boxes]
    return torch.cat([boxes, scores[:, None], labels[:, None]], 1)[best]
