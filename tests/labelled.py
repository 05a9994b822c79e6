"""A small synthetic set of coloured rectangles, and writers for each format."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = ["blue", "green", "red"]
COLOURS = {"blue": (0, 0, 255), "green": (0, 255, 0), "red": (255, 0, 0)}


def scenes(count=6, seed=0):
    """By name: the size, and rows of (class, left, top, right, bottom) that do not overlap."""
    random, found = np.random.RandomState(seed), {}
    for number in range(count):
        width, height = (96, 64) if number % 3 else (64, 80)
        objects = []
        for column in range(2):
            left, top = 3 + column * width // 2 + random.randint(6), 3 + random.randint(20)
            right, bottom = left + random.randint(12, 22), top + random.randint(14, 36)
            objects.append((CLASSES[(number + column) % 3], left, top, right, bottom))
        found[f"shot.{seed}.{number}"] = (width, height), objects
    return found


def picture(size, objects):
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    for name, left, top, right, bottom in objects:
        pixels[top:bottom, left:right] = COLOURS[name]
    return Image.fromarray(pixels)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return Path(path)


def images(folder, data, suffix=".png"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, scene in data.items():
        picture(*scene).save(Path(folder, name + suffix))


def yolo(folder, data):
    for name, ((width, height), objects) in data.items():
        rows = (
            (CLASSES.index(label), (a + c) / 2 / width, (b + d) / 2 / height, (c - a) / width, (d - b) / height)
            for label, a, b, c, d in objects
        )
        write(Path(folder, name + ".txt"), "".join(" ".join(map(str, row)) + "\n" for row in rows))


def voc(folder, data, first=1):
    for name, ((width, height), objects) in data.items():
        lines = [
            "<annotation>",
            f"<filename>old.png</filename><size><width>{width}</width><height>{height}</height></size>",
        ]
        for label, a, b, c, d in objects:
            box = f"<xmin>{a + first}</xmin><ymin>{b + first}</ymin><xmax>{c}</xmax><ymax>{d}</ymax>"
            lines.append(f"<object><name>{label}</name><bndbox>{box}</bndbox></object>")
        write(Path(folder, name + ".xml"), "\n".join([*lines, "</annotation>"]))


def coco(path, data, ids=(0, 7, 90), edit=None):
    document = {
        "images": [],
        "annotations": [],
        "categories": [{"id": i, "name": n} for i, n in zip(ids, CLASSES, strict=True)],
    }
    for number, (name, ((width, height), objects)) in enumerate(data.items()):
        document["images"].append({"id": 10 * number, "file_name": name + ".png", "width": width, "height": height})
        for label, a, b, c, d in objects:
            row = {"image_id": 10 * number, "category_id": ids[CLASSES.index(label)], "bbox": [a, b, c - a, d - b]}
            document["annotations"].append(row | {"id": len(document["annotations"]), "iscrowd": 0})
    if edit:
        edit(document)
    return write(path, json.dumps(document))


def coco_set(root, counts=(("train", 12), ("val", 11), ("test", 3))):
    for seed, (split, count) in enumerate(counts):
        images(Path(root, split), scenes(count, seed))
        coco(Path(root, split, "_annotations.coco.json"), scenes(count, seed))
    return Path(root)
