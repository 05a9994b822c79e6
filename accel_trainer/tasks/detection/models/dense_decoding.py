"""From a dense head's maps to boxes. Each position of each map predicts one box, and a score for each class."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

#: The pixels from one position to the next, in each map.
STRIDES = (8, 16, 32)
#: The distance from a position to each side is a distribution over this many values, one stride apart.
BINS = 16
#: The first is negative, so that a position can answer for a box too small to contain any.
FIRST_BIN = -1
SIDE_CHANNELS = 4 * BINS


class DenseOutputs(NamedTuple):
    """The positions of all maps, in one row."""

    boxes: Tensor  # (batch, positions, 4), without a gradient.
    class_logits: Tensor  # (batch, positions, classes)
    side_logits: Tensor  # (batch, positions, 4, BINS)
    centres: Tensor  # (positions, 2)
    strides: Tensor  # (positions, 1)


def bin_distances(device: torch.device | None = None) -> Tensor:
    """In strides."""
    return torch.arange(FIRST_BIN, FIRST_BIN + BINS, dtype=torch.float32, device=device)


def decode_maps(maps: Sequence[Tensor]) -> DenseOutputs:
    """Each map is (batch, SIDE_CHANNELS + classes, height / stride, width / stride)."""
    grids = [_grid(level, stride) for level, stride in zip(maps, STRIDES, strict=True)]
    centres, strides = torch.cat(grids).split([2, 1], 1)
    logits = torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in maps], 1).float()
    side_logits = logits[..., :SIDE_CHANNELS].unflatten(2, (4, BINS))
    return DenseOutputs(
        boxes=to_boxes(side_logits.detach(), centres, strides),
        class_logits=logits[..., SIDE_CHANNELS:],
        side_logits=side_logits,
        centres=centres,
        strides=strides,
    )


def to_boxes(side_logits: Tensor, centres: Tensor, strides: Tensor) -> Tensor:
    """From (..., 4, BINS) to (..., 4). Each side lies at the mean of its distribution."""
    distances = (side_logits.softmax(-1) * bin_distances(side_logits.device)).sum(-1) * strides
    top_left = centres - distances[..., :2]
    bottom_right = centres + distances[..., 2:]
    return torch.cat([top_left, bottom_right], -1)


def _grid(level: Tensor, stride: int) -> Tensor:
    """The centre's x and y, and the stride, at each position of one map: (positions, 3)."""
    height, width = level.shape[2:]
    rows = torch.arange(height, device=level.device) + 0.5
    columns = torch.arange(width, device=level.device) + 0.5
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return stride * torch.stack([x, y, torch.ones_like(x)], -1).flatten(0, 1)
