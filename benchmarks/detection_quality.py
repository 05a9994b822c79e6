"""Detection on BCCD from scratch: the small preset, and the time to the AP that Ultralytics has after 12 minutes.

    python detection_quality.py [peer] [preset] [pretrained]

Every AP is pycocotools' on the test list, from the VOC files as read here. `peer` needs `pip install ultralytics`.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from common import ROOT, real_data, run_recipe, timed
from detection_common import BCCD_CLASSES as CLASSES
from detection_common import add_parts, coco_scores, import_ultralytics, read_voc, show, ultralytics_rows

WIDTH, HEIGHT = 640, 480
PRESET = ROOT / "recipes/configs/detection_small.toml"
LADDER = (50, 100, 200, 400, 800)
#: Ultralytics' settings beside its defaults, and its minutes.
PEERS: dict[str, tuple[dict[str, Any], float]] = {"defaults": ({}, 12), "tuned": ({"nbs": 16, "cache": "ram"}, 4)}


def score(data: Path, predictions: Path) -> dict[str, float]:
    return coco_scores(read_voc(data, "test", CLASSES), CLASSES, json.loads(predictions.read_text()))


def train_peer(name: str, data: Path, folder: Path) -> None:
    """Leaves test.json and seconds.txt in `folder`."""
    ultralytics = import_ultralytics(folder)
    for split in ("train", "val"):
        for kind in ("images", "labels"):
            (folder / split / kind).mkdir(parents=True)
        for path, objects in read_voc(data, split, CLASSES).items():
            file = path.name
            (folder / split / "images" / file).write_bytes(path.read_bytes())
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
    rows = ultralytics_rows(model, list(read_voc(data, "test", CLASSES)), CLASSES, size=320)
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
    add_parts(parser, "peer", "preset", "pretrained")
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
