"""Detections in original pixels, and their COCO scores."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from accel_trainer.tasks.detection.boxes import Decoded, decode, suppress
from accel_trainer.tasks.detection.config import NmsConfig
from accel_trainer.tasks.detection.data.batches import ImageBatch, LetterboxedImages
from accel_trainer.tasks.detection.data.samples import Floats, Sample

#: By the index of the image: rows of (x, y, width, height, score, class), rounded as they are written.
Detections = dict[int, Floats]

BATCH_SIZE = 8


def detections(decoded: Decoded, images: ImageBatch, data: LetterboxedImages, config: NmsConfig) -> Detections:
    found = {}
    for index, boxes, logits in zip(images.indices.tolist(), decoded.boxes, decoded.class_logits, strict=True):
        sample, rows = data.samples[index], suppress(boxes, logits, config).double().cpu().numpy()
        rows[:, :4] = (rows[:, :4] / data.box_scale(sample)).clip(0, (sample.width, sample.height) * 2)
        rows[:, 2:4] -= rows[:, :2]
        rows[:, :4], rows[:, 4] = rows[:, :4].round(2), rows[:, 4].round(6)
        found[index] = rows[(rows[:, 2:4] > 0).all(1)]
    return found


def detect(model: nn.Module, data: LetterboxedImages, config: NmsConfig) -> Detections:
    """All of `data`, in this process alone."""
    device = next(model.parameters()).device
    found: Detections = {}
    for start in range(0, len(data), BATCH_SIZE):
        for images in data.take(range(start, min(start + BATCH_SIZE, len(data)))):
            inputs = images._replace(pixels=images.pixels.to(device)).inputs()
            found |= detections(decode(model(inputs)), images, data, config)
    return found


def results(samples: Sequence[Sample], found: Detections, classes: Sequence[str]) -> Iterator[dict[str, Any]]:
    """The rows of a COCO results file, with the ids that the data's own files use."""
    for index, sample in enumerate(samples):
        for *box, score, label in found[index].tolist():
            name = classes[int(label)]
            yield {
                "image_id": sample.image_id,
                "file_name": sample.name,
                "category_id": sample.category_ids.get(name, -1),
                "category": name,
                "bbox": box,
                "score": score,
            }


def to_json(rows: Iterable[dict[str, Any]]) -> bytes:
    return ("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n").encode()


@dataclass
class CocoScores:
    metrics: dict[str, float]
    curves: dict[str, Floats]  # By class: the precision at 101 recalls, at an IoU of 0.5.


def score(samples: Sequence[Sample], found: Mapping[int, Floats], classes: Sequence[str]) -> CocoScores:
    """Over the images in `found`. A size or class of which there is no true box has no metric."""
    from faster_coco_eval import COCO, COCOeval_faster

    def coco(annotations: list[dict[str, Any]]) -> Any:
        return COCO(
            {
                "images": [{"id": index + 1} for index in sorted(found)],
                "categories": [{"id": label + 1} for label in range(len(classes))],
                # From 1: the evaluator takes a match with annotation 0 for no match.
                "annotations": [annotation | {"id": number} for number, annotation in enumerate(annotations, 1)],
            }
        )

    truth, predicted = [], []
    for index in sorted(found):
        sample = samples[index]
        boxes = np.hstack([sample.boxes[:, :2], sample.boxes[:, 2:] - sample.boxes[:, :2]])
        columns = (values.tolist() for values in (boxes, sample.labels, sample.areas, sample.crowd))
        truth += [_annotation(index, *row) for row in zip(*columns, strict=True)]
        for *box, value, label in found[index].tolist():
            predicted.append(_annotation(index, box, int(label), box[2] * box[3], False) | {"score": value})

    evaluation = COCOeval_faster(coco(truth), coco(predicted), "bbox", print_function=lambda *_: None)
    evaluation.evaluate()
    evaluation.accumulate()
    precision = evaluation.eval["precision"][..., -1]  # (IoU, recall, class, size), at 100 detections an image.
    parts = {"ap": precision[..., 0], "ap50": precision[0, ..., 0], "ap75": precision[5, ..., 0]}
    parts |= {f"ap_{size}": precision[..., index] for index, size in enumerate(("small", "medium", "large"), 1)}
    for label, name in enumerate(classes):
        parts |= {f"ap/{name}": precision[:, :, label, 0], f"ap50/{name}": precision[0, :, label, 0]}
    metrics = {name: float(values[values >= 0].mean()) for name, values in parts.items() if (values >= 0).any()}
    curves = {name: parts[f"ap50/{name}"] for name in classes if f"ap50/{name}" in metrics}
    return CocoScores({"ap": math.nan, **metrics}, curves)


def _annotation(index: int, box: list[float], label: int, area: float, crowd: bool) -> dict[str, Any]:
    return {"image_id": index + 1, "category_id": label + 1, "bbox": box, "area": area, "iscrowd": int(crowd)}
