"""A small synthetic set of coloured rectangles, and writers for each format."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = ["blue", "green", "red"]
COLOURS = {"blue": (0, 0, 255), "green": (0, 255, 0), "red": (255, 0, 0)}


def scenes(count=6, seed=0):
    """By name: the size, and rows of (class, left, top, right, bottom) that do not overlap."""
    random = np.random.RandomState(seed)
    found = {}
    for number in range(count):
        width, height = (96, 64) if number % 3 else (64, 80)
        objects = []
        for column in range(2):
            left = 3 + column * width // 2 + random.randint(6)
            top = 3 + random.randint(20)
            right = left + random.randint(12, 22)
            bottom = top + random.randint(14, 36)
            objects.append((CLASSES[(number + column) % 3], left, top, right, bottom))
        found[f"shot.{seed}.{number}"] = (width, height), objects
    return found


def picture(size, objects):
    width, height = size
    pixels = np.zeros((height, width, 3), np.uint8)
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
        lines = []
        for label, left, top, right, bottom in objects:
            x = (left + right) / 2 / width
            y = (top + bottom) / 2 / height
            lines.append(f"{CLASSES.index(label)} {x} {y} {(right - left) / width} {(bottom - top) / height}\n")
        write(Path(folder, name + ".txt"), "".join(lines))


def voc(folder, data, first=1):
    for name, ((width, height), objects) in data.items():
        lines = [
            "<annotation>",
            f"<filename>old.png</filename><size><width>{width}</width><height>{height}</height></size>",
        ]
        for label, left, top, right, bottom in objects:
            box = f"<xmin>{left + first}</xmin><ymin>{top + first}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax>"
            lines.append(f"<object><name>{label}</name><bndbox>{box}</bndbox></object>")
        write(Path(folder, name + ".xml"), "\n".join([*lines, "</annotation>"]))


def labelme(folder, data):
    """Rectangles are drawn from any corner, and every other object is a polygon."""
    for name, ((width, height), objects) in data.items():
        shapes = []
        for number, (label, left, top, right, bottom) in enumerate(objects):
            points = [[right, top], [left, bottom], *([[left, top]] * (number % 2))]
            shapes.append({"label": label, "points": points, "shape_type": "polygon" if number % 2 else "rectangle"})
        document = {"shapes": shapes, "imagePath": f"..\\{name}.png", "imageWidth": width, "imageHeight": height}
        write(Path(folder, name + ".json"), json.dumps(document))


def coco(path, data, ids=(0, 7, 90), edit=None):
    document = {
        "images": [],
        "annotations": [],
        "categories": [{"id": i, "name": n} for i, n in zip(ids, CLASSES, strict=True)],
    }
    for number, (name, ((width, height), objects)) in enumerate(data.items()):
        document["images"].append({"id": 10 * number, "file_name": name + ".png", "width": width, "height": height})
        for label, left, top, right, bottom in objects:
            annotation = {
                "image_id": 10 * number,
                "category_id": ids[CLASSES.index(label)],
                "bbox": [left, top, right - left, bottom - top],
                "id": len(document["annotations"]),
                "iscrowd": 0,
            }
            document["annotations"].append(annotation)
    if edit:
        edit(document)
    return write(path, json.dumps(document))


def coco_set(root, counts=(("train", 12), ("val", 11), ("test", 3))):
    for seed, (split, count) in enumerate(counts):
        images(Path(root, split), scenes(count, seed))
        coco(Path(root, split, "_annotations.coco.json"), scenes(count, seed))
    return Path(root)
