"""What the detection benchmarks share. Labels are read and scored here without any of the recipe's code."""

import argparse
import contextlib
import io
import os
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch
from common import spread
from PIL import Image

BCCD_CLASSES = ["Platelets", "RBC", "WBC"]

#: For each image, its objects: a class and (x, y, width, height) in pixels.
Truth = dict[Path, list[tuple[int, list[float]]]]
#: As in the recipe's predictions, with `file_name`, `category`, `bbox` and `score`.
Rows = list[dict[str, Any]]


def read_voc(data: Path, split: str, classes: list[str]) -> Truth:
    truth: Truth = {}
    for name in (data / f"ImageSets/Main/{split}.txt").read_text().split():
        objects = truth[data / f"JPEGImages/{name}.jpg"] = []
        for item in ElementTree.parse(data / f"Annotations/{name}.xml").iter("object"):
            left, top, right, bottom = (int(item.findtext(f"bndbox/{end}")) for end in ("xmin", "ymin", "xmax", "ymax"))
            if right > left and bottom > top:
                box = [left - 1, top - 1, right - left + 1, bottom - top + 1]
                objects.append((classes.index(item.findtext("name")), box))
    return truth


def read_yolo(split: Path) -> Truth:
    truth: Truth = {}
    for image in sorted((split / "images").iterdir()):
        width, height = Image.open(image).size
        objects = truth[image] = []
        for line in (split / "labels" / f"{image.stem}.txt").read_text().splitlines():
            label, x, y, w, h = map(float, line.split())
            objects.append((int(label), [(x - w / 2) * width, (y - h / 2) * height, w * width, h * height]))
    return truth


def coco_scores(truth: Truth, classes: list[str], rows: Rows) -> dict[str, float]:
    """By pycocotools, with each class's AP50."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    ids = {image.name: number for number, image in enumerate(truth, 1)}
    boxes = [(ids[image.name], label, box) for image, objects in truth.items() for label, box in objects]
    known = COCO()
    known.dataset = {
        "info": {},
        "images": [{"id": number} for number in ids.values()],
        "categories": [{"id": label} for label in range(len(classes))],
        "annotations": [
            {"id": n, "image_id": image, "category_id": label, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
            for n, (image, label, box) in enumerate(boxes, 1)
        ],
    }
    results = [
        row | {"image_id": ids[Path(row["file_name"]).name], "category_id": classes.index(row["category"])}
        for row in rows
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        known.createIndex()
        evaluation = COCOeval(known, known.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    by_class = evaluation.eval["precision"][0, :, :, 0, -1].mean(0)
    overall = {"AP": evaluation.stats[0], "AP50": evaluation.stats[1], "AP small": evaluation.stats[3]}
    return overall | dict(zip(classes, by_class, strict=True))


def show(label: str, *results: dict[str, float]) -> None:
    """Several results are shown as a median and a range."""
    cells = []
    for key in results[0]:
        values = [result[key] for result in results]
        cells.append(f"{key} {spread(values, 3)}" if len(values) > 1 else f"{key} {values[0]:.3f}")
    print(f"{label}: {', '.join(cells)}", flush=True)


def import_ultralytics(folder: Path) -> Any:
    """Offline, and working in a new `folder`."""
    folder.mkdir()
    os.chdir(folder)
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(folder)}
    import ultralytics.data.utils
    import ultralytics.utils.torch_utils

    ultralytics.settings.update({"sync": False})
    ultralytics.utils.torch_utils.NUM_THREADS = torch.get_num_threads()  # It would leave one core idle.
    ultralytics.data.utils.check_font = lambda *_: None  # It would download one, for plots that are off.
    return ultralytics


def ultralytics_rows(model: Any, images: list[Path], classes: list[str], size: int) -> Rows:
    rows = []
    for image in images:
        (found,) = model.predict(str(image), imgsz=size, conf=0.001, verbose=False)
        for left, top, right, bottom, score, label in found.boxes.data.tolist():
            box = [left, top, right - left, bottom - top]
            rows.append({"file_name": image.name, "category": classes[int(label)], "bbox": box, "score": score})
    return rows


def add_parts(parser: argparse.ArgumentParser, *parts: str) -> None:
    """The parts of a benchmark to run, by default all. argparse's `choices` would refuse that default."""

    def known(word: str) -> str:
        if word not in parts:
            raise argparse.ArgumentTypeError(f"choose from {', '.join(parts)}")
        return word

    parser.add_argument("parts", nargs="*", type=known, default=parts)
