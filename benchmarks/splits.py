"""The time and memory of reading and splitting synthetic data as it grows, with and without the search for copies.

python splits.py [rows] [images]
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import measured
from PIL import Image


def chats(folder: Path, count: int) -> None:
    """Every tenth repeats an earlier prompt."""
    with (folder / "chats.jsonl").open("w") as file:
        for row in range(count):
            number = row // 2 if row % 10 == 0 else row
            turns = {"user": f"What is {number} and {number % 97}?", "assistant": f"It is {number + number % 97}."}
            file.write(json.dumps({"messages": [{"role": role, "content": turns[role]} for role in turns]}) + "\n")


def images(folder: Path, count: int) -> None:
    """Every tenth is saved again, mirrored."""
    chance = np.random.default_rng(0)
    for number in range(count * 10 // 11):
        image = Image.fromarray(chance.integers(0, 255, (6, 8, 3), np.uint8)).resize((64, 48))
        x, y = chance.uniform(0.2, 0.8, 2)
        versions = {f"{number}": (image, x)}
        if number % 10 == 0:
            versions[f"other{number}"] = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), 1 - x
        for name, (picture, centre) in versions.items():
            picture.save(folder / f"{name}.jpg")
            (folder / f"{name}.txt").write_text(f"0 {centre} {y} 0.2 0.2")


CASES = {
    "rows": (
        chats,
        (100_000, 1_000_000),
        "lm --data.tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --data.context 128",
        "position",
    ),
    "images": (images, (10_000, 100_000), "detection", "count"),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        write, counts, flags, plainly = CASES[name]
        for count in counts:
            with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as cache:
                write(Path(data), count)
                os.environ["ACCEL_TRAINER_CACHE"] = cache
                for label, way in (("first", "content"), ("cached", "content"), (f"cached, by {plainly}", plainly)):
                    command = ["inspect", *flags.split(), "--data.path", data, "--data.split-by", way]
                    _, seconds, memory = measured("-m", "accel_trainer", *command)
                    print(f"{count:,} {name}, {label}: {seconds:.1f} s, {memory:.0f} MiB", flush=True)
