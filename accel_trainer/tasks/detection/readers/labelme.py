"""labelme: a JSON file for each image, with shapes."""

import contextlib
import math
from pathlib import Path
from typing import Any

from accel_trainer import UsageError, read_json
from accel_trainer.tasks.detection.config import ImagesConfig
from accel_trainer.tasks.detection.readers.entries import (
    MAX_LABEL_BYTES,
    UNREAD_FILES,
    Box,
    Corners,
    Entry,
    Reading,
    Repairs,
    bounding_box,
    class_name,
    parse_numbers,
)
from accel_trainer.tasks.detection.readers.folders import FileTree, LabelFiles, add_entry, assign_splits

TRIED_FILES = 8
WITH_AN_AREA = ("rectangle", "polygon", "circle", "mask", "rotation", "oriented_rectangle")


def holds_labelme(tree: FileTree) -> bool:
    beside_images = [file for file in tree.with_suffix(".json") if tree.image_for(file) is not None]
    for file in beside_images[:TRIED_FILES]:
        with contextlib.suppress(UsageError):
            if isinstance(read_json(file, MAX_LABEL_BYTES).get("shapes"), list):
                return True
    return False


def read_labelme(tree: FileTree, config: ImagesConfig, repairs: Repairs) -> Reading:
    by_image: dict[Path, Entry] = {}
    for file in tree.with_suffix(".json"):
        image = tree.image_for(file)
        try:
            labels = read_json(file, MAX_LABEL_BYTES)
        except UsageError as error:
            if entry := add_entry(by_image, image, file, tree, repairs):
                entry.problems.append(str(error))
            continue
        if not isinstance(labels.get("shapes"), list):
            repairs.note(UNREAD_FILES, file)
        elif entry := add_entry(by_image, image, file, tree, repairs):
            with contextlib.suppress(ValueError):
                width, height = parse_numbers([labels.get("imageWidth"), labels.get("imageHeight")])
                entry.stated_size = (width, height)
            for number, shape in enumerate(labels["shapes"], 1):
                _add_shape(entry, shape, f"shape {number}", repairs)
    classes = sorted({box.name for entry in by_image.values() for box in entry.boxes})
    return assign_splits(tree, LabelFiles("labelme", classes, by_image), repairs)


def _add_shape(entry: Entry, shape: Any, where: str, repairs: Repairs) -> None:
    try:
        name = class_name(shape["label"])
        kind = shape.get("shape_type") or "polygon"
        if kind not in WITH_AN_AREA:
            repairs.note("points and lines, left out", entry.place(where))
        elif name:
            entry.boxes.append(Box(name, _corners_of(kind, shape["points"]), where))
        else:
            entry.problems.append(f"{entry.place(where)} has no label.")
    except (LookupError, TypeError, ValueError):
        entry.problems.append(f"{entry.place(where)} should have a label, and points that are pairs of numbers.")


def _corners_of(kind: str, points: Any) -> Corners:
    numbers = parse_numbers([number for x, y in points for number in (x, y)])
    if kind != "circle":
        return bounding_box(numbers)
    x, y, x_on_it, y_on_it = numbers
    radius = math.hypot(x_on_it - x, y_on_it - y)
    return x - radius, y - radius, x + radius, y + radius
