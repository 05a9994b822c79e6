"""The score from which a detection counts, and the precision, recall and F1 that it gives."""

from collections.abc import Mapping, Sequence

import numpy as np

from accel_trainer.tasks.detection.data.samples import Floats, Sample
from accel_trainer.tasks.detection.detections import Detections
from accel_trainer.tasks.detection.matching import NO_MATCH, match

#: For weights that were never validated, or that found nothing.
DEFAULT_THRESHOLD = 0.3
THRESHOLDS = np.arange(1, 100) / 100


def scores_at_threshold(
    samples: Sequence[Sample],
    detections: Mapping[int, Detections],
    classes: Sequence[str],
    threshold: float | None,
    min_score: float = 0.0,
) -> dict[str, float]:
    """By class, and their means over the classes that have true boxes.

    Without a `threshold`, the best for F1 is chosen. Nothing is known of scores under `min_score`, so it is no lower.
    """
    thresholds = np.unique(THRESHOLDS.clip(min=min_score)) if threshold is None else np.array([threshold])
    curves, labels = _curves(samples, detections, len(classes), thresholds)
    if not labels:
        return {}
    place = 0 if threshold is not None else _best_place(curves["f1"].mean(axis=0), thresholds)
    metrics = {"threshold": float(thresholds[place])}
    for metric, by_class in curves.items():
        metrics[metric] = float(by_class[:, place].mean())
        metrics |= {f"{metric}/{classes[label]}": float(by_class[row, place]) for row, label in enumerate(labels)}
    return metrics


def _best_place(f1: Floats, thresholds: Floats) -> int:
    """Of equally good ones, the middle one."""
    if not f1.any():
        return int(np.searchsorted(thresholds, DEFAULT_THRESHOLD))
    best = np.flatnonzero(f1 == f1.max())
    return int(best[len(best) // 2])


def _curves(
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
