"""YOLO: a text file for each image, with a class and fractions of the image on each line."""

import re
from pathlib import Path
from typing import NamedTuple

from accel_trainer import UsageError
from accel_trainer.tasks.detection.readers.entries import (
    MAX_CLASSES,
    Box,
    Entry,
    bounding_box,
    parse_numbers,
    to_corners,
)
from accel_trainer.tasks.detection.readers.findings import Findings
from accel_trainer.tasks.detection.readers.label_files import LabelFiles, add_entry
from accel_trainer.tasks.detection.readers.layout import Layout
from accel_trainer.tasks.detection.readers.manifest import Manifest, numbered_classes, read_class_names
from accel_trainer.tasks.detection.readers.paths import fold, read_lines

NAME_FILES = ("classes.txt", "labels.txt", "_classes.txt", "_darknet.labels")
# Boxes do run past the border, but not by a whole image.
MAX_FRACTION = 2.0
MAX_UNUSED_IDS = 2000  # Below the highest, where there is no list of names.
BOX_WORDS = 5  # The class and four numbers.
_OTHER_TEXT = re.compile(r"readme|licen[sc]e|trainval")


class _BadLineError(Exception):
    pass


class _Shape(NamedTuple):
    class_name: str
    coordinates: list[float]  # A box's centre and size, or a polygon's points.


def read_yolo(layout: Layout, manifest: Manifest | None, findings: Findings) -> LabelFiles:
    name_files = [file for file in layout.files if fold(file.name) in NAME_FILES or file.suffix.lower() == ".names"]
    classes = manifest.classes if manifest else None
    if classes is None and name_files:
        classes = _agreed_classes(name_files)
    keypoints = manifest is not None and manifest.keypoints
    not_labels = set(name_files) | {split_list.file for split_list in layout.split_lists()}

    by_image: dict[Path, Entry] = {}
    for file in layout.with_suffix(".txt"):
        if file in not_labels:
            continue
        image = layout.image_for(file)
        if image is None and _OTHER_TEXT.match(fold(file.stem)):
            continue
        if entry := add_entry(by_image, image, file, layout, findings):
            entry.normalised = True
            _add_boxes(entry, file, classes, keypoints, findings)

    if classes is None:
        ids = {int(box.name.removeprefix("class ")) for entry in by_image.values() for box in entry.boxes}
        count = max(ids, default=-1) + 1
        if count - len(ids) > MAX_UNUSED_IDS:
            raise UsageError(
                f"{layout.root} has a class {count - 1}, but only {len(ids)} different ones and no names. Mend that "
                "label or, if there are so many classes, list them in data.yaml or classes.txt."
            )
        classes = numbered_classes(count)
        if ids:
            findings.note("no data.yaml or classes.txt, so classes are named by number", layout.root)
    return LabelFiles("YOLO text", classes, by_image)


def _agreed_classes(name_files: list[Path]) -> list[str]:
    names = {file: read_class_names(file) for file in name_files}
    first = name_files[0]
    for file in name_files:
        if names[file] != names[first]:
            raise UsageError(f"{first} and {file} list different classes. Keep one of them.")
    return names[first]


def _add_boxes(entry: Entry, file: Path, classes: list[str] | None, keypoints: bool, findings: Findings) -> None:
    try:
        lines = read_lines(file)
    except UsageError as error:
        entry.problems.append(str(error))
        return
    for line in lines:
        where = f"line {line.number}"
        try:
            shape = _parse_line(line.text, classes, keypoints)
        except _BadLineError as problem:
            entry.problems.append(f"{entry.place(where)}: {problem}.")
            continue
        if len(shape.coordinates) == 4:
            corners = to_corners(shape.coordinates, "cxcywh")
        else:
            findings.note("polygons, replaced by their boxes", entry.place(where))
            corners = bounding_box(shape.coordinates)
        entry.boxes.append(Box(shape.class_name, corners, where))


def _parse_line(line: str, classes: list[str] | None, keypoints: bool) -> _Shape:
    words = _words(line)
    if keypoints:  # They follow the box.
        words = words[:BOX_WORDS]
    try:
        numbers = parse_numbers(words)
    except ValueError:
        numbers = []

    coordinates = numbers[1:]
    is_polygon = len(coordinates) >= 6 and len(coordinates) % 2 == 0
    if len(coordinates) != 4 and not is_polygon:
        raise _BadLineError(f"expected `class x_centre y_centre width height` or a polygon, not {line[:60]!r}")

    label = numbers[0]
    limit = MAX_CLASSES if classes is None else len(classes)
    if not label.is_integer() or not 0 <= label < limit:
        known = "" if classes is None else f" of {limit} classes (0 to {limit - 1})"
        raise _BadLineError(f"class {words[0]} is outside the list{known}")

    largest = max(coordinates, key=abs)
    if abs(largest) > MAX_FRACTION:
        raise _BadLineError(f"{largest:g} looks like pixels, but YOLO boxes are fractions of the image, 0 to 1")
    name = f"class {label:.0f}" if classes is None else classes[int(label)]
    return _Shape(name, coordinates)


def _words(line: str) -> list[str]:
    """Commas separate words only if spaces and semicolons do not. Otherwise they may be decimal commas."""
    words = line.replace(";", " ").split()
    if len(words) >= BOX_WORDS:
        return [word.rstrip(",") for word in words]
    return line.replace(",", " ").split()
