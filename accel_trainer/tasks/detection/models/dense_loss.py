"""Task-aligned assignment (Feng et al., 2021) with the losses of Generalized Focal Loss (Li et al., 2020).

Every shape follows from the batch's, so nothing here waits for the device.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_trainer import Loss
from accel_trainer.tasks.detection.boxes import BINS, FIRST_BIN, Decoded, overlap, to_boxes
from accel_trainer.tasks.detection.config import STRIDES, DetectionLossConfig
from accel_trainer.tasks.detection.data.batches import Targets

# A box counts as at least this wide and high when positions are looked for, so that even the smallest has some.
MIN_EXTENT = 1.5 * STRIDES[0]
UNFIT = -1e9


class Assignment(NamedTuple):
    positions: Tensor  # (batch, boxes, top_k)
    weights: Tensor  # (batch, boxes, top_k): 1 for a box's best position, 0 for none.
    scores: Tensor  # (batch, boxes, top_k): what the box's class should score there.
    inside: Tensor  # (batch, boxes, positions)


@torch.no_grad()
def assign(decoded: Decoded, targets: Targets, config: DetectionLossConfig) -> Assignment:
    """Each box takes the positions in it that already score and place it best. A contested one goes to the best fit."""
    boxes = targets.boxes[:, :, None]
    middle, half = (boxes[..., :2] + boxes[..., 2:]) / 2, (boxes[..., 2:] - boxes[..., :2]).clamp(min=MIN_EXTENT) / 2
    x, y = decoded.centres.unbind(1)
    inside = ((x - middle[..., 0]).abs() < half[..., 0]) & ((y - middle[..., 1]).abs() < half[..., 1])
    iou = overlap(boxes, decoded.boxes[:, None])
    logs = F.logsigmoid(decoded.class_logits).mT.take_along_dim(targets.labels[..., None], 1)
    # In logarithms, because a high power of a small IoU underflows.
    alignment = config.alpha * logs + config.beta * (iou + 0.01).log()
    alignment = alignment.masked_fill(~(inside & targets.real[..., None]), UNFIT)
    alignment, positions = alignment.topk(min(config.top_k, len(x)), 2)

    fit = torch.where(alignment > UNFIT, iou.gather(2, positions), -1.0)
    owners = torch.full_like(iou, -1.0).scatter_(2, positions, fit).max(1, keepdim=True).indices
    own = owners.take_along_dim(positions, 2) == torch.arange(iou.shape[1], device=iou.device)[:, None]
    own &= fit >= 0
    alignment = alignment.masked_fill(~own, UNFIT)
    weights = (alignment - alignment.amax(2, keepdim=True)).exp() * own
    return Assignment(positions, weights, weights * (fit * own).amax(2, keepdim=True), inside)


def detection_loss(decoded: Decoded, targets: Targets, config: DetectionLossConfig) -> Loss:
    """A sum over matched positions, by their weight. Each box has a position of weight 1, however badly it is placed,
    so that rare and small objects are not starved while the common ones are learnt."""
    positions, weights, scores, inside = assign(decoded, targets, config)
    logits, classes = decoded.class_logits, decoded.class_logits.shape[2]

    cells = (positions * classes + targets.labels[..., None]).flatten(1)
    wanted = torch.zeros_like(logits).flatten(1).scatter_reduce_(1, cells, scores.flatten(1), "amax").view_as(logits)
    ignored_class = (targets.labels[..., None] == torch.arange(classes, device=logits.device)) & targets.ignored[
        ..., None
    ]
    counted = ((inside.mT.float() @ ignored_class.float()) == 0) | (wanted > 0)
    class_loss = (F.binary_cross_entropy_with_logits(logits, wanted, reduction="none") * counted).sum()

    sides = decoded.side_logits.flatten(2).take_along_dim(positions.flatten(1)[..., None], 1)
    sides = sides.view(*positions.shape, 4, BINS)
    centres, strides, truth = decoded.centres[positions], decoded.strides[positions], targets.boxes[:, :, None]
    box_loss = ((1 - overlap(to_boxes(sides, centres, strides), truth, generalised=True)) * weights).sum()

    # The true distance is shared between the two bins around it.
    distances = torch.cat([centres - truth[..., :2], truth[..., 2:] - centres], -1) / strides
    place = (distances - FIRST_BIN).clamp(0, BINS - 1)[..., None]
    shares = (1 - (place - torch.arange(BINS, device=place.device)).abs()).clamp(min=0)
    side_loss = (-(shares * sides.log_softmax(-1)).sum(-1).mean(-1) * weights).sum()

    total = config.box * box_loss + config.dfl * side_loss + config.cls * class_loss
    return Loss(total, weights.sum(), {"box_loss": box_loss, "dfl_loss": side_loss, "cls_loss": class_loss})
