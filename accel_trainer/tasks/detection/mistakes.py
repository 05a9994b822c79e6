"""What a detector gets wrong at its threshold: which classes it confuses, and in which images."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from accel_trainer.tasks.detection.data.samples import Sample
from accel_trainer.tasks.detection.detections import Detections
from accel_trainer.tasks.detection.matching import NO_MATCH, match_across_classes

BACKGROUND = -1  # In place of a label.


class Cell(NamedTuple):
    truth: int
    predicted: int


class ImageMistakes(NamedTuple):
    """An object that is found under another class is both missed and false."""

    missed: NDArray[np.bool_]  # (true boxes,)
    false: Detections

    @property
    def total(self) -> int:
        return int(self.missed.sum()) + len(self.false.scores)


@dataclass
class Mistakes:
    threshold: float
    confusion: Counter[Cell]  # Sparse, since it would grow with the square of the classes.
    by_image: dict[int, ImageMistakes]  # The images that have any, worst first.

    @classmethod
    def of(cls, samples: Sequence[Sample], detections: Mapping[int, Detections], threshold: float) -> Self:
        confusion = Counter[Cell]()
        by_image = {}
        for index in sorted(detections):
            sample = samples[index]
            found = detections[index].where(detections[index].scores > threshold)
            truth, ignored = match_across_classes(sample, found)
            true_labels = np.append(sample.labels, BACKGROUND)[np.where(truth == NO_MATCH, len(sample.labels), truth)]
            boxes = np.arange(len(sample.labels))
            unseen = ~np.isin(boxes, truth) & ~sample.crowd
            confusion.update(map(Cell, true_labels[~ignored].tolist(), found.labels[~ignored].tolist()))
            confusion.update(Cell(label, BACKGROUND) for label in sample.labels[unseen].tolist())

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
