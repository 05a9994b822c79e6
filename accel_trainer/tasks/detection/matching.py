"""Which detection found which true box, at an IoU of 0.5."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from accel_trainer.tasks.detection.boxes import iou, share_inside
from accel_trainer.tasks.detection.data.samples import Floats, Labels, Sample
from accel_trainer.tasks.detection.detections import Detections

MIN_IOU = 0.5
NO_MATCH = -1


class Matches(NamedTuple):
    """Both are (detections,)."""

    truth: Labels  # The index of the true box that each found, or NO_MATCH.
    ignored: NDArray[np.bool_]  # Whether it found none, but lies in a crowd of its class.


def match(sample: Sample, detections: Detections) -> Matches:
    """As COCO does. Dropping the lowest scores changes no other detection's match."""
    same_class = detections.labels[:, None] == sample.labels
    truth = _greedily(_ious(sample, detections) * (same_class & ~sample.crowd))
    inside = share_inside(torch.from_numpy(detections.corners())[:, None], torch.from_numpy(sample.boxes)).numpy()
    in_a_crowd = ((inside >= MIN_IOU) & same_class & sample.crowd).any(axis=1)
    return Matches(truth, in_a_crowd & (truth == NO_MATCH))


def match_across_classes(sample: Sample, detections: Detections) -> Matches:
    """After `match`, a detection that is left over may take a box of another class that is left over."""
    truth, ignored = match(sample, detections)
    free_detections = (truth == NO_MATCH) & ~ignored
    free_boxes = ~np.isin(np.arange(len(sample.boxes)), truth) & ~sample.crowd
    confused = _greedily(_ious(sample, detections) * (free_detections[:, None] & free_boxes))
    return Matches(np.where(free_detections, confused, truth), ignored)


def _ious(sample: Sample, detections: Detections) -> Floats:
    return iou(torch.from_numpy(detections.corners())[:, None], torch.from_numpy(sample.boxes)).numpy()


def _greedily(ious: Floats) -> Labels:
    """Each detection in turn takes the free box that it fits best. `ious` is (detections, boxes), and is used up."""
    truth = np.full(len(ious), NO_MATCH)
    for detection in np.flatnonzero((ious >= MIN_IOU).any(axis=1)):
        best = ious[detection].argmax()
        if ious[detection, best] >= MIN_IOU:
            truth[detection] = best
            ious[:, best] = 0
    return truth
