"""Fine-tuning DETR on BCCD: the recipe's defaults beside the same number of updates in a plain transformers loop.

    python detection_tuning.py [ours] [peer] [--updates N] [--size PIXELS]

The loop has DETR's published rates and clipping, flips, and a linear decay. Every AP is pycocotools', on the test list.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from common import real_data, run_recipe
from detection_common import BCCD_CLASSES as CLASSES
from detection_common import Truth, add_parts, coco_scores, read_voc, show
from PIL import Image, ImageOps

MODEL = "facebook/detr-resnet-50"
BATCH_SIZE = 4


def ours(data: Path, updates: int, size: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        run = Path(name) / "run"
        flags = ["--model.name", MODEL, "--data.path", data, "--data.size", size, "--duration", updates]
        summary = run_recipe("detection", run, *flags, "--eval.every", 0, "--eval.no-at-start")
        rows = json.loads((run / "predictions/test.json").read_text())
    usage = {
        "validation AP": summary["metrics"]["val/ap"],
        "training s": summary["train_seconds"],
        "whole command s": summary["wall_seconds"],
        "peak MiB": summary["usage"]["peak_memory_mib"],
    }
    show("ours", coco_scores(read_voc(data, "test", CLASSES), CLASSES, rows) | usage)


def peer_batch(processor: Any, truth: Truth, paths: list[Path]) -> Any:
    images = []
    annotations = []
    for path in paths:
        image = Image.open(path)
        objects = truth[path]
        if random.random() < 0.5:
            image = ImageOps.mirror(image)
            objects = [(label, [image.width - x - w, y, w, h]) for label, (x, y, w, h) in objects]
        boxes = [{"category_id": label, "bbox": box, "area": box[2] * box[3]} for label, box in objects]
        images.append(image)
        annotations.append({"image_id": 0, "annotations": boxes})
    return processor(images=images, annotations=annotations, return_tensors="pt")


def peer(data: Path, updates: int, size: int) -> None:
    transformers.set_seed(0)
    processor = transformers.AutoImageProcessor.from_pretrained(
        MODEL, size={"shortest_edge": size, "longest_edge": size}
    )
    model = transformers.AutoModelForObjectDetection.from_pretrained(
        MODEL, id2label=dict(enumerate(CLASSES)), ignore_mismatched_sizes=True
    )
    backbone = [parameter for name, parameter in model.named_parameters() if "backbone" in name]
    others = [parameter for name, parameter in model.named_parameters() if "backbone" not in name]
    optimizer = torch.optim.AdamW([{"params": others}, {"params": backbone, "lr": 1e-5}], lr=1e-4, weight_decay=1e-4)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, updates // 20, updates)

    truth = read_voc(data, "train", CLASSES)
    order: list[Path] = []
    while len(order) < updates * BATCH_SIZE:
        order += random.sample(list(truth), len(truth))
    model.train()
    began = time.perf_counter()
    for first in range(0, updates * BATCH_SIZE, BATCH_SIZE):
        model(**peer_batch(processor, truth, order[first : first + BATCH_SIZE])).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    seconds = time.perf_counter() - began

    model.eval()
    test = read_voc(data, "test", CLASSES)
    rows = []
    for path in test:
        image = Image.open(path)
        with torch.no_grad():
            outputs = model(**processor(images=image, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, 0.002, [(image.height, image.width)])
        for box, score, label in zip(found["boxes"].tolist(), found["scores"].tolist(), found["labels"], strict=True):
            left, top, right, bottom = box
            xywh = [left, top, right - left, bottom - top]
            rows.append({"file_name": path.name, "category": CLASSES[label], "bbox": xywh, "score": score})
    show("transformers", coco_scores(test, CLASSES, rows) | {"training s": seconds})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_parts(parser, "ours", "peer")
    parser.add_argument("--updates", type=int, default=320)
    parser.add_argument("--size", type=int, default=416)
    options = parser.parse_args()
    data = real_data("detection/bccd")
    if "ours" in options.parts:
        ours(data, options.updates, options.size)
    if "peer" in options.parts:
        peer(data, options.updates, options.size)


if __name__ == "__main__":
    main()
