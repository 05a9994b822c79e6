"""Detection on BCCD from scratch: the small preset, and the time to the AP that Ultralytics has after 12 minutes.

    python detection_quality.py [peer] [preset] [pretrained]

Every AP is pycocotools' on the test list, from the VOC files as read here. `peer` needs `pip install ultralytics`.
"""

import argparse
import contextlib
import io
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from common import ROOT, real_data, run_recipe, spread, timed

CLASSES = ["Platelets", "RBC", "WBC"]
WIDTH, HEIGHT = 640, 480
PRESET = ROOT / "recipes/configs/detection_small.toml"
LADDER = (50, 100, 200, 400, 800)
#: Ultralytics' settings beside its defaults, and its minutes.
PEERS: dict[str, tuple[dict[str, Any], float]] = {"defaults": ({}, 12), "tuned": ({"nbs": 16, "cache": "ram"}, 4)}


def labelled(data: Path, split: str) -> dict[str, list[tuple[int, list[int]]]]:
    """By file name: each class and its (x, y, width, height)."""
    found: dict[str, list[tuple[int, list[int]]]] = {}
    for name in (data / f"ImageSets/Main/{split}.txt").read_text().split():
        found[f"{name}.jpg"] = []
        for item in ElementTree.parse(data / f"Annotations/{name}.xml").iter("object"):
            a, b, c, d = (int(item.findtext(f"bndbox/{end}", "")) for end in ("xmin", "ymin", "xmax", "ymax"))
            if c > a and d > b:
                found[f"{name}.jpg"].append(
                    (CLASSES.index(item.findtext("name", "")), [a - 1, b - 1, c - a + 1, d - b + 1])
                )
    return found


def score(data: Path, predictions: Path) -> dict[str, float]:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truth = labelled(data, "test")
    ids = {name: number for number, name in enumerate(truth, 1)}
    boxes = [(ids[name], label, box) for name, objects in truth.items() for label, box in objects]
    known = COCO()
    known.dataset = {
        "info": {},
        "images": [{"id": number} for number in ids.values()],
        "categories": [{"id": label} for label in range(len(CLASSES))],
        "annotations": [
            {"id": n, "image_id": image, "category_id": label, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
            for n, (image, label, box) in enumerate(boxes, 1)
        ],
    }
    rows = [
        row | {"image_id": ids[row["file_name"]], "category_id": CLASSES.index(row["category"])}
        for row in json.loads(predictions.read_text())
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        known.createIndex()
        evaluation = COCOeval(known, known.loadRes(rows), "bbox")
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    by_class = evaluation.eval["precision"][0, :, :, 0, -1].mean(0)
    return {"AP": evaluation.stats[0], "AP50": evaluation.stats[1], **dict(zip(CLASSES, by_class, strict=True))}


def train_peer(name: str, data: Path, folder: Path) -> None:
    """Leaves test.json and seconds.txt in `folder`."""
    folder.mkdir()
    os.chdir(folder)
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(folder)}
    import torch
    import ultralytics.data.utils
    import ultralytics.utils.torch_utils

    ultralytics.settings.update({"sync": False})
    ultralytics.utils.torch_utils.NUM_THREADS = torch.get_num_threads()  # It would leave one core idle.
    ultralytics.data.utils.check_font = lambda *_: None  # It would download one, for plots that are off.
    for split in ("train", "val"):
        for kind in ("images", "labels"):
            (folder / split / kind).mkdir(parents=True)
        for file, objects in labelled(data, split).items():
            (folder / split / "images" / file).write_bytes((data / "JPEGImages" / file).read_bytes())
            lines = (
                f"{k} {(x + w / 2) / WIDTH} {(y + h / 2) / HEIGHT} {w / WIDTH} {h / HEIGHT}\n"
                for k, (x, y, w, h) in objects
            )
            (folder / split / "labels" / file).with_suffix(".txt").write_text("".join(lines))
    (folder / "data.yaml").write_text(f"path: {folder}\ntrain: train/images\nval: val/images\nnames: {CLASSES}\n")

    (settings, minutes), model = PEERS[name], ultralytics.YOLO("yolo11n.yaml")
    if settings:
        model.add_callback("on_train_start", lambda trainer: trainer.model.to(memory_format=torch.channels_last))
    offline = {"amp": False, "plots": False, "pretrained": False}
    began = time.perf_counter()
    # Without validation on the way, so that all of its time goes to training.
    model.train(
        data="data.yaml",
        imgsz=320,
        batch=16,
        time=minutes / 60,
        val=False,
        device="cpu",
        project=str(folder),
        **offline,
        **settings,
    )
    (folder / "seconds.txt").write_text(str(time.perf_counter() - began))
    rows = []
    for file in labelled(data, "test"):
        (found,) = model.predict(str(data / "JPEGImages" / file), imgsz=320, conf=0.001, verbose=False)
        for a, b, c, d, value, label in found.boxes.data.tolist():
            rows.append(
                {"file_name": file, "category": CLASSES[int(label)], "bbox": [a, b, c - a, d - b], "score": value}
            )
    (folder / "test.json").write_text(json.dumps(rows))


def ours(data: Path, out: Path, *flags: object) -> dict[str, float]:
    summary = run_recipe("detection", out, "--config", PRESET, "--data.path", data, *flags)
    usage = summary["usage"]
    return score(data, out / "predictions/test.json") | {
        "images": summary["examples_seen"],
        "training s": summary["train_seconds"],
        "whole command s": summary["wall_seconds"],
        "peak MiB": usage["peak_memory_mib"],
        "data %": 100 * usage["data_seconds"] / summary["train_seconds"],
        "scoring %": 100 * usage["evaluation_seconds"] / usage["total_seconds"],
    }


def show(label: str, *results: dict[str, float]) -> None:
    cells = (
        spread([result[key] for result in results], 3) if results[1:] else f"{results[0][key]:.3f}"
        for key in results[0]
    )
    print(f"{label}: " + ", ".join(f"{key} {cell}" for key, cell in zip(results[0], cells, strict=True)), flush=True)


def race(data: Path, folder: Path) -> None:
    """Ours is the shortest run of the ladder that scores as high, timed from its command's start to its end."""
    rungs: dict[int, dict[str, float]] = {}
    for name in PEERS:
        timed(__file__, "--peer", name, "--folder", folder / name)
        theirs = score(data, folder / name / "test.json") | {"s": float((folder / name / "seconds.txt").read_text())}
        show(f"Ultralytics, {name}", theirs)
        for updates in LADDER:
            if updates not in rungs:
                rungs[updates] = ours(data, folder / f"ladder-{updates}", "--duration", updates, "--eval.every", 0)
                show(f"ours, {updates} updates", rungs[updates])
            if rungs[updates]["AP"] >= theirs["AP"]:
                print(f"  {theirs['s'] / rungs[updates]['whole command s']:.1f} times sooner than {name}", flush=True)
                break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["peer", "preset", "pretrained"])
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options, data = parser.parse_args(), real_data("detection/bccd")
    if options.peer:
        return train_peer(options.peer, data, options.folder)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if "peer" in options.parts:
            race(data, folder)
        if "preset" in options.parts:
            show("preset, 3 seeds", *(ours(data, folder / f"seed-{seed}", "--seed", seed) for seed in range(3)))
        if "pretrained" in options.parts:
            flags = "--model.backbone", "resnet18.a1_in1k", "--duration", 200
            show("resnet18.a1_in1k", ours(data, folder / "pretrained", *flags))


if __name__ == "__main__":
    main()
