"""COCO's average precision, from faster-coco-eval."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from accel_trainer.tasks.detection.data.samples import Floats, Sample
from accel_trainer.tasks.detection.scoring.detections import Detections, to_xywh

# Places along the axes of the evaluator's table of precisions.
IOU_50 = 0
IOU_75 = 5
ANY_SIZE = 0
SIZES = {"small": 1, "medium": 2, "large": 3}
AT_100_DETECTIONS = -1
RECALL_POINTS = 101

Annotation = dict[str, Any]


@dataclass
class CocoScores:
    metrics: dict[str, float]
    curves: dict[str, Floats]  # By class: the precision at each recall point, at an IoU of 0.5.


def coco_scores(samples: Sequence[Sample], detections: Mapping[int, Detections], classes: Sequence[str]) -> CocoScores:
    """Score the images in `detections`. A size or class of which there is no true box has no metric."""
    precision = _precision_table(samples, detections, len(classes))
    any_size = precision[..., ANY_SIZE]
    averaged_over = {"ap": any_size, "ap50": any_size[IOU_50], "ap75": any_size[IOU_75]}
    for size, index in SIZES.items():
        averaged_over[f"ap_{size}"] = precision[..., index]
    for label, name in enumerate(classes):
        averaged_over[f"ap/{name}"] = any_size[:, :, label]
        averaged_over[f"ap50/{name}"] = any_size[IOU_50, :, label]

    metrics = {"ap": math.nan}  # The default --eval.metric is always there.
    for metric, values in averaged_over.items():
        defined = values[values >= 0]
        if defined.size:
            metrics[metric] = float(defined.mean())
    curves = {name: averaged_over[f"ap50/{name}"] for name in classes if f"ap50/{name}" in metrics}
    return CocoScores(metrics, curves)


def _precision_table(samples: Sequence[Sample], detections: Mapping[int, Detections], class_count: int) -> Floats:
    """The precisions, (IoU thresholds, recall points, classes, sizes), with -1 where there is no true box."""
    from faster_coco_eval import COCO, COCOeval_faster

    indices = sorted(detections)
    truth = []
    predicted = []
    for index in indices:
        truth += _true_annotations(index, samples[index])
        predicted += _predicted_annotations(index, detections[index])

    evaluation = COCOeval_faster(
        COCO(_document(truth, indices, class_count)),
        COCO(_document(predicted, indices, class_count)),
        "bbox",
        print_function=lambda *_: None,
    )
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation.eval["precision"][..., AT_100_DETECTIONS]


def _document(annotations: list[Annotation], indices: list[int], class_count: int) -> dict[str, Any]:
    return {
        "images": [{"id": index + 1} for index in indices],
        "categories": [{"id": label + 1} for label in range(class_count)],
        # From 1: the evaluator takes a match with annotation 0 for no match.
        "annotations": [annotation | {"id": number} for number, annotation in enumerate(annotations, 1)],
    }


def _true_annotations(index: int, sample: Sample) -> list[Annotation]:
    objects = zip(
        to_xywh(sample.boxes).tolist(),
        sample.labels.tolist(),
        sample.areas.tolist(),
        sample.crowd.tolist(),
        strict=True,
    )
    return [_annotation(index, xywh, label, area, crowd) for xywh, label, area, crowd in objects]


def _predicted_annotations(index: int, detections: Detections) -> list[Annotation]:
    annotations = []
    for detection in detections.each():
        _, _, width, height = detection.xywh
        annotation = _annotation(index, detection.xywh, detection.label, area=width * height, crowd=False)
        annotation["score"] = detection.score
        annotations.append(annotation)
    return annotations


def _annotation(index: int, xywh: list[float], label: int, area: float, crowd: bool) -> Annotation:
    return {"image_id": index + 1, "category_id": label + 1, "bbox": xywh, "area": area, "iscrowd": int(crowd)}
