"""What a model finds, in the pixels of the original images, and the COCO results file that lists it."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from accel_trainer.io.files import replacing
from accel_trainer.tasks.detection.config import NmsConfig
from accel_trainer.tasks.detection.data.batches import ImageBatch, LetterboxedImages
from accel_trainer.tasks.detection.data.boxes import ScoredBoxes
from accel_trainer.tasks.detection.data.samples import Floats, Labels, Sample
from accel_trainer.tasks.detection.models.architecture import Architecture

#: Fixed, so that every image has the same batch, and so the same last bits, on any number of processes.
BATCH_SIZE = 8
BOX_DECIMALS = 2
SCORE_DECIMALS = 6


class Detection(NamedTuple):
    xywh: list[float]
    score: float
    label: int


class Detections(NamedTuple):
    """The detections of one image, best first, rounded as they are written."""

    xywh: Floats  # (detections, 4): left, top, width and height, as COCO has them.
    scores: Floats  # (detections,)
    labels: Labels  # (detections,)

    @classmethod
    def of(cls, detections: Sequence[Detection]) -> "Detections":
        xywh = np.array([each.xywh for each in detections], float).reshape(-1, 4)
        scores = np.array([each.score for each in detections], float)
        return cls(xywh, scores, np.array([each.label for each in detections], np.int64))

    def corners(self) -> Floats:
        top_left = self.xywh[:, :2]
        return np.hstack([top_left, top_left + self.xywh[:, 2:]])

    def where(self, mask: np.ndarray) -> "Detections":
        return Detections(self.xywh[mask], self.scores[mask], self.labels[mask])

    def each(self) -> Iterator[Detection]:
        return map(Detection, self.xywh.tolist(), self.scores.tolist(), self.labels.tolist())


#: By the index of the image among its split's samples.
DetectionsByImage = dict[int, Detections]


def to_xywh(corners: Floats) -> Floats:
    top_left = corners[:, :2]
    return np.hstack([top_left, corners[:, 2:] - top_left])


def detect(
    model: nn.Module, architecture: Architecture[Any], data: LetterboxedImages, limits: NmsConfig
) -> DetectionsByImage:
    """Run the model on all of `data`, in this process alone."""
    device = next(model.parameters()).device
    detections: DetectionsByImage = {}
    for start in range(0, len(data), BATCH_SIZE):
        stop = min(start + BATCH_SIZE, len(data))
        for batch in data.take(range(start, stop)):
            on_device = batch._replace(pixels=batch.pixels.to(device))
            picked = architecture.pick(architecture.forward(model, on_device.inputs()), limits)
            detections |= in_original_pixels(picked, batch, data)
    return detections


def in_original_pixels(picked: Sequence[ScoredBoxes], batch: ImageBatch, data: LetterboxedImages) -> DetectionsByImage:
    """Map what was `picked` in each image of a batch of `data` back to that image's own pixels."""
    detections = {}
    for index, found in zip(batch.indices.tolist(), picked, strict=True):
        sample = data.samples[index]
        detections[index] = _undo_letterbox(found, sample, data.box_scale(sample))
    return detections


def _undo_letterbox(found: ScoredBoxes, sample: Sample, box_scale: Floats) -> Detections:
    """Scale boxes back to the sample's pixels, and drop those that lie wholly in the padding."""
    # Joined, because each copy from the device waits for it.
    joined = torch.column_stack([found.boxes, found.scores, found.labels]).double().cpu()
    boxes, scores, labels = joined.split([4, 1, 1], dim=1)
    corners = sample.clip(boxes.numpy() / box_scale)
    detections = Detections(
        xywh=to_xywh(corners).round(BOX_DECIMALS),
        scores=scores.numpy().ravel().round(SCORE_DECIMALS),
        labels=labels.numpy().ravel().astype(np.int64),
    )
    _, _, widths, heights = detections.xywh.T
    return detections.where((widths > 0) & (heights > 0))


def result_rows(sample: Sample, detections: Detections, classes: Sequence[str]) -> list[dict[str, Any]]:
    """COCO results, with the ids that the data's own files use."""
    return [
        {
            "image_id": sample.image_id,
            "file_name": sample.name,
            "category_id": sample.category_ids.get(classes[label], -1),
            "category": classes[label],
            "bbox": xywh,
            "score": score,
        }
        for xywh, score, label in detections.each()
    ]


def write_results(path: Path, rows: Iterable[dict[str, Any]]) -> int:
    """Write a JSON list of the rows, one to a line and as they come. Returns how many there were."""
    count = 0
    with replacing(path) as aside, aside.open("w") as file:
        file.write("[\n")
        for count, row in enumerate(rows, 1):
            file.write((",\n" if count > 1 else "") + json.dumps(row))
        file.write("\n]\n")
    return count
