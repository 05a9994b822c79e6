"""Which detection found which box, the threshold that follows from that, and what is still wrong."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from accel_trainer.tasks.detection.data.boxes import iou, share_inside
from accel_trainer.tasks.detection.data.samples import Floats, Labels, Sample
from accel_trainer.tasks.detection.scoring.detections import Detections

MIN_IOU = 0.5
NO_MATCH = -1
BACKGROUND = -1  # In place of a label.
#: The score from which a detection counts, for weights that were never validated or that found nothing.
DEFAULT_THRESHOLD = 0.3
THRESHOLDS = np.arange(1, 100) / 100


class Matches(NamedTuple):
    """What each detection found. Both arrays are (detections,)."""

    truth: Labels  # The index of the true box that each found, or NO_MATCH.
    ignored: NDArray[np.bool_]  # Whether it found none, but lies in a crowd of its class.


def match(sample: Sample, detections: Detections) -> Matches:
    """Match detections with boxes as COCO does. Dropping the lowest scores changes no other detection's match."""
    same_class = detections.labels[:, None] == sample.labels
    truth = _match_greedily(_ious(sample, detections) * (same_class & ~sample.crowd))
    inside = share_inside(torch.from_numpy(detections.corners())[:, None], torch.from_numpy(sample.boxes)).numpy()
    in_a_crowd = ((inside >= MIN_IOU) & same_class & sample.crowd).any(axis=1)
    return Matches(truth, in_a_crowd & (truth == NO_MATCH))


def match_across_classes(sample: Sample, detections: Detections) -> Matches:
    """After `match`, a detection that is left over may take a box of another class that is left over."""
    truth, ignored = match(sample, detections)
    free_detections = (truth == NO_MATCH) & ~ignored
    free_boxes = ~np.isin(np.arange(len(sample.boxes)), truth) & ~sample.crowd
    confused = _match_greedily(_ious(sample, detections) * (free_detections[:, None] & free_boxes))
    return Matches(np.where(free_detections, confused, truth), ignored)


def _ious(sample: Sample, detections: Detections) -> Floats:
    return iou(torch.from_numpy(detections.corners())[:, None], torch.from_numpy(sample.boxes)).numpy()


def _match_greedily(ious: Floats) -> Labels:
    """Each detection in turn takes the free box that it fits best. `ious` is (detections, boxes), and is used up."""
    truth = np.full(len(ious), NO_MATCH)
    for detection in np.flatnonzero((ious >= MIN_IOU).any(axis=1)):
        best = ious[detection].argmax()
        if ious[detection, best] >= MIN_IOU:
            truth[detection] = best
            ious[:, best] = 0
    return truth


# The threshold


def scores_at_threshold(
    samples: Sequence[Sample],
    detections: Mapping[int, Detections],
    classes: Sequence[str],
    threshold: float | None,
    min_score: float = 0.0,
) -> dict[str, float]:
    """Precision, recall and F1 by class, and their means over the classes that have true boxes.

    Without a `threshold`, the best for F1 is chosen. Nothing is known of scores under `min_score`, so it is no lower.
    """
    thresholds = np.unique(THRESHOLDS.clip(min=min_score)) if threshold is None else np.array([threshold])
    curves, labels = _curves_by_threshold(samples, detections, len(classes), thresholds)
    if not labels:
        return {}
    place = 0 if threshold is not None else _best_place(curves["f1"].mean(axis=0), thresholds)
    metrics = {"threshold": float(thresholds[place])}
    for metric, by_class in curves.items():
        metrics[metric] = float(by_class[:, place].mean())
        metrics |= {f"{metric}/{classes[label]}": float(by_class[row, place]) for row, label in enumerate(labels)}
    return metrics


def _best_place(f1: Floats, thresholds: Floats) -> int:
    """The best threshold's place; of equally good ones, the middle one."""
    if not f1.any():
        return int(np.searchsorted(thresholds, DEFAULT_THRESHOLD))
    best = np.flatnonzero(f1 == f1.max())
    return int(best[len(best) // 2])


def _curves_by_threshold(
    samples: Sequence[Sample], detections: Mapping[int, Detections], class_count: int, thresholds: Floats
) -> tuple[dict[str, Floats], list[int]]:
    """Each metric as (classes with true boxes, thresholds), and the labels of those classes."""
    true_boxes = np.zeros(class_count)
    claimed = np.zeros((class_count, len(thresholds)))
    right = np.zeros_like(claimed)
    for index, found in detections.items():
        sample = samples[index]
        found = found.where(found.scores > thresholds[0])
        truth, ignored = match(sample, found)
        counts = (found.scores[:, None] > thresholds) & ~ignored[:, None]
        np.add.at(true_boxes, sample.labels[~sample.crowd], 1)
        np.add.at(claimed, found.labels, counts)
        np.add.at(right, found.labels, counts & (truth != NO_MATCH)[:, None])

    labels = np.flatnonzero(true_boxes)
    right = right[labels]
    claimed = claimed[labels]
    wanted = true_boxes[labels, None]
    curves = {"precision": right / claimed.clip(min=1), "recall": right / wanted, "f1": 2 * right / (claimed + wanted)}
    return curves, labels.tolist()


# Mistakes


class ConfusionCell(NamedTuple):
    truth: int
    predicted: int


class ImageMistakes(NamedTuple):
    """What is wrong in one image. An object that is found under another class is both missed and false."""

    missed: NDArray[np.bool_]  # (true boxes,)
    false: Detections

    @property
    def total(self) -> int:
        return int(self.missed.sum()) + len(self.false.scores)


@dataclass
class Mistakes:
    """What a detector gets wrong at its threshold: which classes it confuses, and in which images."""

    threshold: float
    confusion: Counter[ConfusionCell]  # Sparse, since it would grow with the square of the classes.
    by_image: dict[int, ImageMistakes]  # The images that have any, worst first.

    @classmethod
    def of(cls, samples: Sequence[Sample], detections: Mapping[int, Detections], threshold: float) -> Self:
        confusion = Counter[ConfusionCell]()
        by_image = {}
        for index in sorted(detections):
            sample = samples[index]
            found = detections[index].where(detections[index].scores > threshold)
            truth, ignored = match_across_classes(sample, found)
            true_labels = np.append(sample.labels, BACKGROUND)[truth]  # NO_MATCH picks the last.
            boxes = np.arange(len(sample.labels))
            unseen = ~np.isin(boxes, truth) & ~sample.crowd
            confusion.update(map(ConfusionCell, true_labels[~ignored].tolist(), found.labels[~ignored].tolist()))
            confusion.update(ConfusionCell(label, BACKGROUND) for label in sample.labels[unseen].tolist())

            is_right = true_labels == found.labels
            missed = ~np.isin(boxes, truth[is_right]) & ~sample.crowd
            by_image[index] = ImageMistakes(missed, found.where(~is_right & ~ignored))
        worst_first = sorted(by_image.items(), key=lambda item: -item[1].total)
        return cls(threshold, confusion, {index: own for index, own in worst_first if own.total})

    def as_json(self, samples: Sequence[Sample], classes: Sequence[str]) -> bytes:
        def name(label: int) -> str | None:
            return None if label == BACKGROUND else classes[label]

        confusion = [
            {"truth": name(cell.truth), "predicted": name(cell.predicted), "count": count}
            for cell, count in self.confusion.most_common()
        ]
        images = [
            {"file_name": samples[index].name, "missed": int(own.missed.sum()), "false": len(own.false.scores)}
            for index, own in self.by_image.items()
        ]
        return json.dumps({"threshold": self.threshold, "confusion": confusion, "images": images}, indent=1).encode()
