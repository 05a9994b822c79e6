"""Detections as the labels of a data set, to be corrected in a labelling tool and trained on."""

import json
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Literal

import yaml

from accel_trainer import UsageError, replace_file
from accel_trainer.tasks.detection.data.samples import Sample
from accel_trainer.tasks.detection.scoring.detections import Detections

Format = Literal["coco", "yolo"]

IMAGES = "images"
COCO_FILE = "annotations.json"
YOLO_FILE = "data.yaml"


def holds_labels(folder: Path) -> bool:
    return (folder / COCO_FILE).exists() or (folder / YOLO_FILE).exists()


def check(names: Sequence[str], label_format: Format, folder: Path) -> None:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UsageError(
            f"--labels needs an empty folder, since labels in {folder} may have been corrected. Change --to."
        )
    if label_format != "yolo":
        return
    by_label_file: dict[str, str] = {}
    for name in names:
        other = by_label_file.setdefault(_label_name(name).casefold(), name)
        if other != name:
            raise UsageError(f"{other} and {name} would share a YOLO label file. Rename one, or give --labels coco.")


def write(
    samples: Sequence[Sample], found: Sequence[Detections], classes: Sequence[str], label_format: Format, folder: Path
) -> None:
    """Write the labels, with a copy of each image."""
    for sample in samples:
        replace_file(folder / IMAGES / sample.name, sample.source.read_bytes())
    if label_format == "coco":
        replace_file(folder / COCO_FILE, _coco(samples, found, classes).encode())
        return
    for sample, detections in zip(samples, found, strict=True):
        replace_file(folder / "labels" / _label_name(sample.name), _yolo(sample, detections).encode())
    manifest = {"train": IMAGES, "names": list(classes)}
    replace_file(folder / YOLO_FILE, yaml.safe_dump(manifest, allow_unicode=True, sort_keys=False).encode())


def _label_name(image_name: str) -> str:
    return str(PurePosixPath(image_name).with_suffix(".txt"))


def _yolo(sample: Sample, detections: Detections) -> str:
    lines = []
    for (left, top, width, height), _, label in detections.each():
        x = (left + width / 2) / sample.width
        y = (top + height / 2) / sample.height
        lines.append(f"{label} {x:.6f} {y:.6f} {width / sample.width:.6f} {height / sample.height:.6f}\n")
    return "".join(lines)


def _coco(samples: Sequence[Sample], found: Sequence[Detections], classes: Sequence[str]) -> str:
    """The text of a COCO file. All ids count from 1, since tools take 0 for none."""
    images = []
    annotations: list[dict[str, object]] = []
    for image_id, (sample, detections) in enumerate(zip(samples, found, strict=True), 1):
        images.append({"id": image_id, "file_name": sample.name, "width": sample.width, "height": sample.height})
        for xywh, score, label in detections.each():
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": label + 1,
                    "bbox": xywh,
                    "area": round(xywh[2] * xywh[3], 2),
                    "iscrowd": 0,
                    "segmentation": [],
                    "score": score,
                }
            )
    categories = [{"id": label + 1, "name": name, "supercategory": ""} for label, name in enumerate(classes)]
    info = {"description": "Labelled by a model, with accel-trainer predict"}
    document = {"info": info, "licenses": [], "images": images, "categories": categories, "annotations": annotations}
    return json.dumps(document, indent=1) + "\n"
