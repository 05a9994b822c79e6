"""What ten times the classes, or the boxes in an image, cost: a short run on synthetic images, with its scoring.

python detection_growth.py
"""

import tempfile
from pathlib import Path

import numpy as np
from common import run_recipe
from detection_common import show
from PIL import Image, ImageDraw

SIZE = 320
IMAGES = {"train": 32, "val": 32}
UPDATES = 12
#: Classes, and boxes in each image.
CASES = [(1, 1), (10, 10), (100, 10), (1000, 10), (10, 100), (10, 1000)]


def write_set(folder: Path, classes: int, boxes: int) -> None:
    random = np.random.default_rng(0)
    colours = random.integers(256, size=(classes, 3))
    for split, count in IMAGES.items():
        (folder / split).mkdir(parents=True)
        for number in range(count):
            image = Image.new("RGB", (SIZE, SIZE))
            lines = []
            for label in random.integers(classes, size=boxes):
                centre = random.uniform(0.1, 0.9, 2)
                extent = random.uniform(0.02, 0.1, 2)
                corners = SIZE * np.concatenate([centre - extent / 2, centre + extent / 2])
                ImageDraw.Draw(image).rectangle(corners.tolist(), tuple(colours[label].tolist()))
                lines.append(" ".join(map(str, [label, *centre, *extent])))
            image.save(folder / split / f"{number}.png")
            (folder / split / f"{number}.txt").write_text("\n".join(lines))
    (folder / "classes.txt").write_text("\n".join(f"class {label}" for label in range(classes)))


def main() -> None:
    for classes, boxes in CASES:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_set(folder / "set", classes, boxes)
            flags = ["--data.path", folder / "set", "--duration", UPDATES, "--eval.every", 0]
            summary = run_recipe("detection", folder / "run", *flags)
        usage = {
            "training s": summary["train_seconds"],
            "scoring s": summary["usage"]["evaluation_seconds"],
            "whole command s": summary["wall_seconds"],
            "peak MiB": summary["usage"]["peak_memory_mib"],
        }
        show(f"{classes} classes, {boxes} boxes", usage)


if __name__ == "__main__":
    main()
