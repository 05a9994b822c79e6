"""Scoring one split: COCO's metrics and the loss, from one forward pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from accel_trainer import Evaluator
from accel_trainer.tasks.detection.config import NmsConfig
from accel_trainer.tasks.detection.data.batches import ImageBatch, LetterboxedImages
from accel_trainer.tasks.detection.models.architecture import Architecture
from accel_trainer.tasks.detection.scoring.detections import DetectionsByImage, in_original_pixels
from accel_trainer.tasks.detection.scoring.matching import scores_at_threshold
from accel_trainer.tasks.detection.scoring.metrics import coco_scores


class BatchLoss(NamedTuple):
    total: float
    weight: float


class ProcessResults(NamedTuple):
    detections: DetectionsByImage
    losses: dict[int, BatchLoss]


class DetectionEvaluator(Evaluator):
    """An evaluator of one split.

    After `compute`, `detections` holds those of all processes. Without a `threshold` it chooses one.
    """

    def __init__(
        self, architecture: Architecture[Any], data: LetterboxedImages, limits: NmsConfig, threshold: float | None
    ) -> None:
        self.threshold = threshold
        self.architecture = architecture
        self.data = data
        self.limits = limits
        self.detections: DetectionsByImage = {}
        self._losses: dict[int, BatchLoss] = {}  # By each batch's first image, to be summed in one order.

    def update(self, model: nn.Module, batch: list[ImageBatch]) -> None:
        for images in batch:
            outputs, loss = self.architecture.forward_with_loss(model, images)
            self._losses[int(images.indices[0])] = BatchLoss(float(loss.total), float(loss.count))
            picked = self.architecture.pick(outputs, self.limits)
            self.detections |= in_original_pixels(picked, images, self.data)

    def state(self) -> ProcessResults:
        return ProcessResults(self.detections, self._losses)

    def compute(self, states: Sequence[ProcessResults]) -> dict[str, float]:
        for state in states:
            self.detections |= state.detections
            self._losses |= state.losses
        samples = self.data.samples
        classes = self.architecture.classes
        coco = coco_scores(samples, self.detections, classes)
        at_threshold = scores_at_threshold(samples, self.detections, classes, self.threshold, self.limits.min_score)
        return coco.metrics | at_threshold | {"loss": self._mean_loss()}

    def _mean_loss(self) -> float:
        total = 0.0
        weight = 0.0
        for first_image in sorted(self._losses):
            total += self._losses[first_image].total
            weight += self._losses[first_image].weight
        return total / (weight or 1)
