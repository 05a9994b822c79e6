"""Detection on Aquarium's photographs: the preset, Ultralytics from scratch for half an hour, and tiling.

    python detection_photos.py [preset] [bccd] [tiles] [sets] [peer] [--out RUN]

Every AP is pycocotools', on the validation split. `tiles` uses the preset's run, which --out keeps for another time.
`sets` trains briefly on sets with other sizes of objects, with the chosen size and crop and with fixed ones.
`peer` needs `pip install ultralytics`.
"""

import argparse
import json
import shutil
import tempfile
import time
from pathlib import Path

import torch
import yaml
from common import real_data, run_recipe, timed
from detection_common import (
    BCCD_CLASSES,
    Rows,
    Truth,
    add_parts,
    coco_scores,
    import_ultralytics,
    read_voc,
    read_yolo,
    show,
    ultralytics_rows,
)
from PIL import Image
from torchvision.ops import box_convert, box_iou

MINUTES = 30
#: From scratch on a CPU, Ultralytics learns more from many small images than from few large ones.
PEER_SIZE = 320
CELL = 640  # The photographs' longer side.
GRID = 4
SHORT_RUN = "--duration 400 --eval.every 0 --model.backbone convnext_atto.d2_in1k --model.frozen-stride 4"
CLOSE_UP = 1.4  # Times its largest object.


def preset(data: Path, run: Path, truth: Truth, classes: list[str]) -> None:
    summary = run_recipe("detection", run, "--config", "detection_photos", "--data.path", data)
    scores = coco_scores(truth, classes, json.loads((run / "predictions/val.json").read_text()))
    usage = {
        "crops": summary["examples_seen"],
        "whole command s": summary["wall_seconds"],
        "peak MiB": summary["usage"]["peak_memory_mib"],
    }
    show("detection_photos", scores | usage)


def bccd(run: Path) -> None:
    data = real_data("detection/bccd")
    run_recipe(
        "detection", run, "--config", "detection_photos", "--data.path", data, "--duration", 400, "--eval.every", 0
    )
    rows = json.loads((run / "predictions/test.json").read_text())
    show("BCCD's test list", coco_scores(read_voc(data, "test", BCCD_CLASSES), BCCD_CLASSES, rows))


def write_close_ups(data: Path, folder: Path) -> Path:
    """A set of large objects: the part around the largest object, of each photograph in which that is large."""
    for split in ("train", "valid"):
        (folder / split).mkdir(parents=True)
        for image, objects in read_yolo(data / split).items():
            x, y, w, h = max((box for _, box in objects), key=lambda box: max(box[2:]), default=(0, 0, 0, 0))
            if max(w, h) < CELL / 4:
                continue
            side = CLOSE_UP * max(w, h)
            window = torch.tensor([x + w / 2, y + h / 2]).repeat(2) + torch.tensor([-side, -side, side, side]) / 2
            Image.open(image).crop(window.tolist()).resize((CELL, CELL)).save(folder / split / image.name)
            boxes = box_convert(torch.tensor([box for _, box in objects]), "xywh", "xyxy")
            boxes = (boxes - window[:2].repeat(2)) / side
            visible = box_convert(boxes.clamp(0, 1), "xyxy", "cxcywh")
            is_shown = visible[:, 2:].prod(1) > 0.3 * (boxes[:, 2:] - boxes[:, :2]).prod(1)
            rows = [
                [label, *box]
                for (label, _), box, shown in zip(objects, visible.tolist(), is_shown, strict=True)
                if shown
            ]
            (folder / split / f"{image.stem}.txt").write_text("\n".join(" ".join(map(str, row)) for row in rows))
    return folder


def sets(data: Path, folder: Path) -> None:
    """These scores are the recipe's own."""
    paths = [real_data(f"detection/{name}") for name in ("bccd", "cones_yolo", "chess_coco")]
    for path in [*paths, write_close_ups(data, folder / "close-ups")]:
        for name, flags in {"chosen": [], "fixed": ["--data.size", 512, "--augment.crop", 320]}.items():
            run = folder / f"{path.name}-{name}"
            short = [*SHORT_RUN.split(), *flags]
            metrics = run_recipe("detection", run, "--config", "detection_photos", "--data.path", path, *short)[
                "metrics"
            ]
            stored = json.loads((run / "best/classes.json").read_text())
            scores = {"AP": metrics["val/ap"], "AP50": metrics["val/ap50"]}
            show(f"{path.name}, {name}: size {stored['size']}, crop {stored['crop']}", scores)


def peer(data: Path, folder: Path, truth: Truth, classes: list[str]) -> None:
    """With what suits a CPU: no accumulation, cached images, channels-last, and no validation on the way."""
    ultralytics = import_ultralytics(folder)
    shutil.copytree(data, folder / "data")  # It writes caches beside the labels.
    Path("data.yaml").write_text(f"path: {folder / 'data'}\ntrain: train/images\nval: valid/images\nnames: {classes}\n")
    model = ultralytics.YOLO("yolo11n.yaml")
    model.add_callback("on_train_start", lambda trainer: trainer.model.to(memory_format=torch.channels_last))
    offline = {"amp": False, "plots": False, "pretrained": False, "device": "cpu", "project": str(folder)}
    began = time.perf_counter()
    model.train(
        data="data.yaml", imgsz=PEER_SIZE, batch=16, nbs=16, cache="ram", time=MINUTES / 60, val=False, **offline
    )
    usage = {"epochs": model.trainer.epoch + 1, "s": time.perf_counter() - began}
    rows = ultralytics_rows(model, list(truth), classes, PEER_SIZE)
    show("Ultralytics", coco_scores(truth, classes, rows) | usage)


def predict(run: Path, images: Path, to: Path, *flags: object) -> Rows:
    timed("-m", "accel_trainer", "predict", run, images, "--to", to, *flags)
    return json.loads((to / "predictions.json").read_text())


def found_boxes(truth: Truth, classes: list[str], rows: Rows) -> list[bool]:
    """For each true box in order, whether a detection of its class has taken it, at an IoU of 0.5."""
    found = []
    for image, objects in truth.items():
        boxes = box_convert(torch.tensor([box for _, box in objects]).view(-1, 4), "xywh", "xyxy")
        labels = torch.tensor([label for label, _ in objects])
        taken = torch.zeros(len(objects), dtype=torch.bool)
        own_rows = [row for row in rows if Path(row["file_name"]).name == image.name]
        for row in sorted(own_rows, key=lambda row: -row["score"]):
            overlaps = box_iou(box_convert(torch.tensor([row["bbox"]]), "xywh", "xyxy"), boxes)[0]
            overlaps *= ~taken & (labels == classes.index(row["category"]))
            if (overlaps >= 0.5).any():
                taken[overlaps.argmax()] = True
        found += taken.tolist()
    return found


def write_mosaics(truth: Truth, folder: Path) -> Truth:
    folder.mkdir()
    images = list(truth)
    mosaics: Truth = {}
    for first in range(0, len(images), GRID**2):
        canvas = Image.new("RGB", (GRID * CELL, GRID * CELL))
        path = folder / f"{first}.png"
        mosaics[path] = []
        for place, image in enumerate(images[first : first + GRID**2]):
            left, top = CELL * (place % GRID), CELL * (place // GRID)
            canvas.paste(Image.open(image), (left, top))
            mosaics[path] += [(label, [x + left, y + top, w, h]) for label, (x, y, w, h) in truth[image]]
        canvas.save(path)
    return mosaics


def tiles(data: Path, run: Path, folder: Path, truth: Truth, classes: list[str]) -> None:
    alone = predict(run, data / "valid/images", folder / "alone")
    found_alone = torch.tensor(found_boxes(truth, classes, alone))
    show("one by one", {"true boxes found": int(found_alone.sum()), "detections": len(alone)})
    mosaics = write_mosaics(truth, folder / "mosaics")
    for name, flags in {"tiled": ["--tile", CELL], "whole": []}.items():
        rows = predict(run, folder / "mosaics", folder / name, *flags)
        found = torch.tensor(found_boxes(mosaics, classes, rows))
        kept = float(found[found_alone].float().mean())
        show(
            f"mosaics, {name}", {"share of those": kept, "true boxes found": int(found.sum()), "detections": len(rows)}
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_parts(parser, "preset", "bccd", "tiles", "sets", "peer")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    if "preset" in options.parts and options.out and options.out.exists():
        parser.error(f"{options.out} exists, and a resumed run's time would not be the preset's")
    data = real_data("detection/aquarium")
    classes = yaml.safe_load((data / "data.yaml").read_text())["names"]
    truth = read_yolo(data / "valid")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run = options.out or folder / "run"
        if "preset" in options.parts:
            preset(data, run, truth, classes)
        if "bccd" in options.parts:
            bccd(folder / "bccd")
        if "tiles" in options.parts:
            tiles(data, run, folder, truth, classes)
        if "sets" in options.parts:
            sets(data, folder)
        if "peer" in options.parts:
            peer(data, folder / "peer", truth, classes)


if __name__ == "__main__":
    main()
