"""What all models that return a map for each stride share: their decoding, their loss and NMS.

Each position of each map predicts one box, and a score for each class. The loss is that of Generalized Focal Loss
(Li et al., 2020), with task-aligned assignment (Feng et al., 2021). Its shapes all follow from the batch's, so it
never waits for the device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_trainer import Loss, UsageError
from accel_trainer.tasks.detection.config import DetectionLossConfig, NmsConfig
from accel_trainer.tasks.detection.data.batches import Targets
from accel_trainer.tasks.detection.data.boxes import ScoredBoxes, generalised_iou, iou, nms
from accel_trainer.tasks.detection.models.architecture import Architecture, Candidates

#: The pixels from one position to the next, in each map.
STRIDES = (8, 16, 32)
#: The distance from a position to each side is a distribution over this many values, one stride apart.
BINS = 16
#: The first is negative, so that a position can answer for a box too small to contain any.
FIRST_BIN = -1
SIDE_CHANNELS = 4 * BINS

# A box counts as at least this wide and high when positions are looked for, so that even the smallest has some.
MIN_EXTENT = 1.5 * STRIDES[0]
IOU_FLOOR = 0.01  # Added before the logarithm, so that positions with no overlap are still ranked by their scores.
NO_ALIGNMENT = -1e9  # The log alignment of a position that a box cannot have.
NO_CLAIM = -1.0  # In place of an IoU, where a box does not ask for a position.
#: (box, position) pairs that are compared at once. A CPU is several times as fast while they fit in its cache.
PAIRS_ON_A_CPU = 2**19
PAIRS_ON_A_GPU = 2**26


# Decoding


class DenseOutputs(NamedTuple):
    """The positions of all maps, in one row."""

    boxes: Tensor  # (batch, positions, 4), without a gradient.
    class_logits: Tensor  # (batch, positions, classes)
    side_logits: Tensor  # (batch, positions, 4, BINS)
    centres: Tensor  # (positions, 2)
    strides: Tensor  # (positions, 1)


def bin_distances(device: torch.device | None = None) -> Tensor:
    """Each bin's distance, in strides."""
    return torch.arange(FIRST_BIN, FIRST_BIN + BINS, dtype=torch.float32, device=device)


def decode_maps(maps: Sequence[Tensor]) -> DenseOutputs:
    """Join and decode the maps, each of which is (batch, SIDE_CHANNELS + classes, height / stride, width / stride)."""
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
    """Decode boxes, from (..., 4, BINS) to (..., 4). Each side lies at the mean of its distribution."""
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


# Assignment and loss


class _BestPositions(NamedTuple):
    positions: Tensor  # (batch, boxes, top_k)
    alignment: Tensor  # (batch, boxes, top_k), in logarithms.
    claims: Tensor  # (batch, boxes, top_k): the IoU there, or NO_CLAIM.
    inside: Tensor  # (batch, boxes, positions)


class Assignment(NamedTuple):
    positions: Tensor  # (batch, boxes, top_k)
    weights: Tensor  # (batch, boxes, top_k): 1 for a box's best position, 0 for none.
    scores: Tensor  # (batch, boxes, top_k): what the box's class should score there.
    inside: Tensor  # (batch, boxes, positions)


def dense_loss(outputs: DenseOutputs, targets: Targets, config: DetectionLossConfig) -> Loss:
    """The loss, as a sum over matched positions by their weight.

    Each box has a position of weight 1, however badly it is placed, so that rare and small objects are not starved
    while the common ones are learnt.
    """
    assignment = assign(outputs, targets, config)
    class_loss = _class_loss(outputs.class_logits, targets, assignment)

    positions = assignment.positions
    side_logits = outputs.side_logits.flatten(2).take_along_dim(positions.flatten(1)[..., None], 1)
    side_logits = side_logits.view(*positions.shape, 4, BINS)
    centres = outputs.centres[positions]
    strides = outputs.strides[positions]
    truth = targets.boxes[:, :, None]

    predicted = to_boxes(side_logits, centres, strides)
    box_loss = ((1 - generalised_iou(predicted, truth)) * assignment.weights).sum()

    true_distances = torch.cat([centres - truth[..., :2], truth[..., 2:] - centres], -1) / strides
    dfl_loss = (_distribution_focal_loss(side_logits, true_distances) * assignment.weights).sum()

    total = config.box * box_loss + config.dfl * dfl_loss + config.cls * class_loss
    parts = {"box_loss": box_loss, "dfl_loss": dfl_loss, "cls_loss": class_loss}
    return Loss(total, assignment.weights.sum(), parts)


@torch.no_grad()
def assign(outputs: DenseOutputs, targets: Targets, config: DetectionLossConfig) -> Assignment:
    """Each box takes the positions in it that already score and place it best. A contested one goes to the best fit."""
    batch, boxes = targets.labels.shape
    pairs = PAIRS_ON_A_CPU if targets.labels.is_cpu else PAIRS_ON_A_GPU
    size = max(1, pairs // (batch * len(outputs.centres)))
    log_scores = F.logsigmoid(outputs.class_logits).mT
    chunks = [slice(first, first + size) for first in range(0, max(1, boxes), size)]
    found = [_best_positions(outputs, log_scores, targets, chunk, config) for chunk in chunks]
    positions, alignment, claims, inside = (torch.cat(parts, 1) for parts in zip(*found, strict=True))

    won = _settle_claims(claims, positions, len(outputs.centres))
    alignment = alignment.masked_fill(~won, NO_ALIGNMENT)
    weights = (alignment - alignment.amax(2, keepdim=True)).exp() * won
    best_iou = (claims * won).amax(2, keepdim=True)
    return Assignment(positions, weights, weights * best_iou, inside)


def _best_positions(
    outputs: DenseOutputs, log_scores: Tensor, targets: Targets, chunk: slice, config: DetectionLossConfig
) -> _BestPositions:
    """The best positions for a chunk of each image's boxes. `log_scores` is (batch, classes, positions)."""
    boxes = targets.boxes[:, chunk, None]
    inside = _contains(boxes, outputs.centres)
    ious = iou(boxes, outputs.boxes[:, None])  # (batch, boxes, positions)

    # In logarithms, because a high power of a small IoU underflows.
    own_log_scores = log_scores.take_along_dim(targets.labels[:, chunk, None], 1)
    alignment = config.alpha * own_log_scores + config.beta * (ious + IOU_FLOOR).log()
    alignment = alignment.masked_fill(~(inside & targets.real[:, chunk, None]), NO_ALIGNMENT)
    alignment, positions = alignment.topk(min(config.top_k, len(outputs.centres)), 2)

    claims = torch.where(alignment > NO_ALIGNMENT, ious.gather(2, positions), NO_CLAIM)
    return _BestPositions(positions, alignment, claims, inside)


def _contains(boxes: Tensor, centres: Tensor) -> Tensor:
    """Which boxes hold which positions: from (batch, boxes, 1, 4) and (positions, 2) to (batch, boxes, positions)."""
    middle_x, middle_y = ((boxes[..., :2] + boxes[..., 2:]) / 2).unbind(-1)
    half_width, half_height = ((boxes[..., 2:] - boxes[..., :2]).clamp(min=MIN_EXTENT) / 2).unbind(-1)
    x, y = centres.unbind(1)
    return ((x - middle_x).abs() < half_width) & ((y - middle_y).abs() < half_height)


def _settle_claims(claims: Tensor, positions: Tensor, position_count: int) -> Tensor:
    """Whether each box's claim, an IoU, is the highest on its position. All three are (batch, boxes, top_k)."""
    batch, boxes, _ = claims.shape
    places = positions.flatten(1)
    highest = claims.new_full((batch, position_count), NO_CLAIM).scatter_reduce_(1, places, claims.flatten(1), "amax")
    is_highest = claims == highest.gather(1, places).view_as(claims)

    # Of equal claims, the first box's wins.
    box_indices = torch.arange(boxes, device=claims.device)[:, None]
    contenders = torch.where(is_highest, box_indices, boxes).flatten(1)
    winners = places.new_full((batch, position_count), boxes).scatter_reduce_(1, places, contenders, "amin")
    return (winners.gather(1, places).view_as(claims) == box_indices) & (claims >= 0)


def _class_loss(logits: Tensor, targets: Targets, assignment: Assignment) -> Tensor:
    """Cross-entropy at every position and class, but for those within an ignored box of that class."""
    classes = logits.shape[2]
    cells = (assignment.positions * classes + targets.labels[..., None]).flatten(1)
    wanted = torch.zeros_like(logits).flatten(1)
    wanted = wanted.scatter_reduce_(1, cells, assignment.scores.flatten(1), "amax").view_as(logits)

    one_hot = targets.labels[..., None] == torch.arange(classes, device=logits.device)
    ignored_class = one_hot & targets.ignored[..., None]  # (batch, boxes, classes)
    counted = (assignment.inside.mT.float() @ ignored_class.float()) == 0  # (batch, positions, classes)
    counted |= wanted > 0
    return (F.binary_cross_entropy_with_logits(logits, wanted, reduction="none") * counted).sum()


def _distribution_focal_loss(side_logits: Tensor, distances: Tensor) -> Tensor:
    """The mean over the four sides, of logits (..., 4, BINS) against true distances in strides, (..., 4)."""
    # The true distance is shared between the two bins around it.
    true_bin = (distances - FIRST_BIN).clamp(0, BINS - 1)[..., None]
    bins = torch.arange(BINS, device=true_bin.device)
    shares = (1 - (true_bin - bins).abs()).clamp(min=0)
    return -(shares * side_logits.log_softmax(-1)).sum(-1).mean(-1)


# The architecture


class DenseArchitecture(Architecture[DenseOutputs]):
    @property
    def map_channels(self) -> int:
        return SIDE_CHANNELS + len(self.classes)

    def forward(self, model: nn.Module, images: Tensor) -> DenseOutputs:
        return decode_maps(model(images))

    def loss(self, outputs: DenseOutputs, targets: Targets) -> Loss:
        return dense_loss(outputs, targets, self.config.loss)

    def decode(self, outputs: DenseOutputs) -> Candidates:
        return Candidates(outputs.boxes, outputs.class_logits.sigmoid())

    def pick(self, outputs: DenseOutputs, limits: NmsConfig) -> list[ScoredBoxes]:
        images = zip(outputs.boxes, outputs.class_logits, strict=True)
        return [nms(boxes, logits.sigmoid(), limits) for boxes, logits in images]

    @torch.no_grad()
    def check_maps(self, model: nn.Module, flag: str) -> None:
        """Refuse a model that does not return the maps. `flag` is the one that chose it."""
        height = 2 * STRIDES[-1]
        width = 3 * STRIDES[-1]
        wanted = [(1, self.map_channels, height // stride, width // stride) for stride in STRIDES]
        try:
            maps = model.eval()(torch.zeros(1, 3, height, width))
            given: object = [tuple(level.shape) for level in maps]
        except (RuntimeError, AssertionError, TypeError, AttributeError) as error:
            given = f"the error '{error}'"
        if given != wanted:
            raise UsageError(f"{flag}: images of shape (1, 3, {height}, {width}) must give {wanted}, not {given}.")
