"""YOLO: a data.yaml, and a text file for each image with a class and fractions of the image on each line."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from accel_trainer import Split, UsageError, named_split, read_text, walk
from accel_trainer.tasks.detection.data.images import SUFFIXES
from accel_trainer.tasks.detection.readers.entries import (
    MAX_CLASSES,
    MAX_FRACTION,
    POLYGONS,
    TWO_CLASS_LISTS,
    Box,
    Entry,
    Repairs,
    bounding_box,
    class_name,
    distinct_names,
    numbered_classes,
    parse_numbers,
    to_corners,
)
from accel_trainer.tasks.detection.readers.folders import (
    FileTree,
    ImagesBySplit,
    LabelFiles,
    add_entry,
    first_named_split,
    fold,
    follow,
    path_steps,
    read_lines,
)

YAML_SUFFIXES = (".yaml", ".yml")
MAX_YAML_BYTES = 4 * 2**20
MAX_MANIFEST_DEPTH = 2  # A data.yaml is looked for in the folder, and in those directly inside it.
SPLIT_KEYS = ("train", "val", "valid", "validation", "test")
NO_VALUE = ("", "null", "~", "None")
NAME_FILES = ("classes.txt", "labels.txt", "_classes.txt", "_darknet.labels")
MAX_UNUSED_IDS = 2000  # Below the highest, where there is no list of names.
BOX_WORDS = 5  # The class and four numbers.
_CLASS_NUMBER = re.compile(r"[0-9]{1,5}")
_OTHER_TEXT = re.compile(r"readme|licen[sc]e|trainval")


# data.yaml


@dataclass
class Manifest:
    """What a data.yaml says. Its `download` script is never run."""

    file: Path
    classes: list[str] | None
    keypoints: bool
    sources: dict[Split | None, list[Path]]  # Folders of images, and lists of them.

    def files(self) -> list[Path]:
        """The images of all splits, and the label files that may be theirs."""
        files: list[Path] = []
        for folder in self._image_folders():
            files += walk(folder)
            labels = _labels_folder(folder)
            if labels != folder:
                files += walk(labels)
        return files

    def images(self, tree: FileTree, repairs: Repairs) -> ImagesBySplit:
        images: ImagesBySplit = {split: [] for split in self.sources}
        for split, sources in self.sources.items():
            for source in sources:
                if source.is_dir():
                    images[split] += [file for file in walk(source) if file.suffix.lower() in SUFFIXES]
                else:
                    images[split] += tree.listed_images(source, split, repairs)
        return images

    def _image_folders(self) -> list[Path]:
        folders = []
        for sources in self.sources.values():
            for source in sources:
                folders += [source] if source.is_dir() else self._folders_in_list(source)
        return folders

    def _folders_in_list(self, image_list: Path) -> list[Path]:
        written = dict.fromkeys("/".join(path_steps(line.text)[:-1]) for line in read_lines(image_list))
        located = [_locate(folder, [image_list.parent, self.file.parent]) for folder in written]
        return [folder for folder in located if folder is not None]


def find_manifest(tree: FileTree, repairs: Repairs) -> Manifest | None:
    """Read the topmost YAML that describes data. Of several side by side, data.yaml is preferred."""
    files = tree.with_suffix(*YAML_SUFFIXES)
    files = [file for file in files if len(file.relative_to(tree.root).parts) <= MAX_MANIFEST_DEPTH]
    files = [file for file in files if file.parent == tree.root] or files
    files = [file for file in files if fold(file.stem) in ("data", "dataset")] or files
    documents = [read_manifest(file, repairs) for file in files]
    manifests = [manifest for manifest in documents if manifest is not None]
    if len(manifests) > 1:
        raise UsageError(f"{manifests[0].file} and {manifests[1].file} both describe data. Give one as --data.path.")
    return manifests[0] if manifests else None


def read_manifest(file: Path, repairs: Repairs) -> Manifest | None:
    """A data.yaml, or None if the file is some other YAML."""
    try:
        # Every value stays text, so that classes named `no` or `007` do too.
        document = yaml.load(read_text(file, limit=MAX_YAML_BYTES), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UsageError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise UsageError(f"{file} is nested too deeply.") from None
    if not isinstance(document, dict) or not any(key in document for key in ("names", "nc", "train")):
        return None
    if isinstance(document.get("train"), dict) and "names" not in document:  # The settings of some training.
        return None
    return Manifest(
        file,
        classes=_manifest_classes(document, file),
        keypoints="kpt_shape" in document,
        sources=_manifest_sources(document, file, repairs),
    )


def read_class_names(file: Path) -> list[str]:
    """The names from a file with a name on each line."""
    lines = read_text(file, limit=MAX_YAML_BYTES).rstrip().split("\n")
    names = [class_name(line) for line in lines]
    if "" in names:
        number = names.index("") + 1
        raise UsageError(f"{file}, line {number} is empty, so the classes' numbers are unclear. Remove it.")
    return distinct_names(names, range(len(names)), file)


def _manifest_classes(document: dict[str, Any], file: Path) -> list[str] | None:
    names = document.get("names")
    stated = document.get("nc")
    count = int(stated) if isinstance(stated, str) and _CLASS_NUMBER.fullmatch(stated) else None
    if not names:
        return None if count is None else numbered_classes(count, {}, file)
    if isinstance(names, str):
        names_file = _locate(names, [file.parent])
        if names_file is not None:
            return read_class_names(names_file)

    by_id = _names_by_id(names, file)
    with_gaps = max(by_id) + 1
    if count not in (None, len(by_id), with_gaps):
        raise UsageError(f"{file}: `nc` is {count}, but `names` has {len(by_id)}. Make them agree.")
    return numbered_classes(with_gaps, by_id, file)


def _names_by_id(names: Any, file: Path) -> dict[int, str]:
    if isinstance(names, list):
        names = dict(enumerate(names))
    well_formed = isinstance(names, dict) and all(
        _CLASS_NUMBER.fullmatch(str(key)) and isinstance(name, str) for key, name in names.items()
    )
    if not well_formed:
        raise UsageError(f"{file}: `names` should be a list of class names, or a mapping from 0, 1, ... to names.")
    return {int(key): class_name(name) for key, name in names.items()}


def _manifest_sources(document: dict[str, Any], file: Path, repairs: Repairs) -> dict[Split | None, list[Path]]:
    root = file.parent
    if isinstance(document.get("path"), str):
        root = _locate(document["path"], [file.parent]) or root

    sources: dict[Split | None, list[Path]] = {}
    for key, value in document.items():
        if key not in SPLIT_KEYS or value in NO_VALUE:
            continue
        paths = value if isinstance(value, list) else [value]
        for written in paths:
            if not isinstance(written, str):
                raise UsageError(f"{file}: `{key}` should be a path, or a list of paths.")
            if source := _locate(written, [root, file.parent]):
                sources.setdefault(named_split(key), []).append(source)
            elif key == "test":  # Exports name a test folder whether or not there is one.
                repairs.note("splits that do not exist, left out", f"{file}: test: {written}")
            else:
                raise UsageError(f"{file}: `{key}: {written}` does not exist. Give it relative to {file.parent}.")
    return sources


def _locate(written: str, bases: list[Path]) -> Path | None:
    if written.startswith(("/", "~")):
        absolute = os.path.expanduser(written)  # noqa: PTH111 (Path raises for an unknown user)
        if found := follow(Path("/"), path_steps(absolute)):
            return found
    for steps in _interpretations(path_steps(written)):
        for base in bases:
            if found := follow(base, steps):
                return found
    return None


def _interpretations(steps: list[str]) -> list[list[str]]:
    """What a path may mean, the likeliest first.

    Paths are often another machine's, or one level off as Roboflow's are, so their tails are tried too.
    """
    inside = [step for step in steps if step != ".."]
    tails = [steps[start:] for start in range(1, len(steps))]
    readings = [inside, steps, *tails]  # `../train` inside the data set comes before a neighbour's folder of that name.
    split = first_named_split(steps[-2:])
    if split is None:
        return readings
    return [reading for reading in readings if any(named_split(step) == split for step in reading)]


def _labels_folder(images: Path) -> Path:
    """The parallel folder for labels, or else the images' own."""
    steps = images.parts
    for index in reversed(range(1, len(steps))):
        if fold(steps[index]) in ("images", "jpegimages"):
            return follow(Path(*steps[:index]), ["labels", *steps[index + 1 :]]) or images
    return follow(images.parent, ["labels", images.name]) or images


# The label files


class _BadLineError(Exception):
    pass


class _Shape(NamedTuple):
    class_name: str
    coordinates: list[float]  # A box's centre and size, or a polygon's points.


def holds_yolo(tree: FileTree) -> bool:
    return tree.has_label_files(".txt")


def read_yolo(tree: FileTree, manifest: Manifest | None, repairs: Repairs) -> LabelFiles:
    name_files = [file for file in tree.files if fold(file.name) in NAME_FILES or file.suffix.lower() == ".names"]
    classes = manifest.classes if manifest else None
    if classes is None and name_files:
        classes = _agreed_classes(name_files)
    elif manifest is not None and classes is not None:
        _note_other_lists(manifest.file, classes, name_files, repairs)
    keypoints = manifest is not None and manifest.keypoints
    not_labels = set(name_files) | {split_list.file for split_list in tree.split_lists()}

    by_image: dict[Path, Entry] = {}
    for file in tree.with_suffix(".txt"):
        if file in not_labels:
            continue
        image = tree.image_for(file)
        if image is None and _OTHER_TEXT.match(fold(file.stem)):
            continue
        if entry := add_entry(by_image, image, file, tree, repairs):
            entry.normalised = True
            _add_boxes(entry, file, classes, keypoints, repairs)

    if classes is None:
        ids = {int(box.name.removeprefix("class ")) for entry in by_image.values() for box in entry.boxes}
        count = max(ids, default=-1) + 1
        if count - len(ids) > MAX_UNUSED_IDS:
            raise UsageError(
                f"{tree.root} has a class {count - 1}, but only {len(ids)} different ones and no names. Mend that "
                "label or, if there are so many classes, list them in data.yaml or classes.txt."
            )
        classes = numbered_classes(count, {}, tree.root)
        if ids:
            repairs.note("no data.yaml or classes.txt, so classes are named by number", tree.root)
    return LabelFiles("YOLO text", classes, by_image)


def _agreed_classes(name_files: list[Path]) -> list[str]:
    names = {file: read_class_names(file) for file in name_files}
    first = name_files[0]
    for file in name_files:
        if names[file] != names[first]:
            raise UsageError(f"{first} and {file} list different classes. Keep one of them.")
    return names[first]


def _note_other_lists(manifest: Path, classes: list[str], name_files: list[Path], repairs: Repairs) -> None:
    """A labelling tool writes its own classes.txt, by which a number may mean another class."""
    for file in dict.fromkeys([*name_files, *manifest.parent.glob("classes.txt")]):
        names = map(class_name, read_text(file, limit=MAX_YAML_BYTES).strip().split("\n"))
        for number, (ours, theirs) in enumerate(zip(classes, names, strict=False)):
            if theirs and ours.casefold() not in (
                theirs.casefold(),
                f"class {number}",
                f"{theirs} ({number})".casefold(),
            ):
                repairs.note(TWO_CLASS_LISTS, f"class {number} is {theirs} in {file}, but {ours} in {manifest}")
                break


def _add_boxes(entry: Entry, file: Path, classes: list[str] | None, keypoints: bool, repairs: Repairs) -> None:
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
            repairs.note(POLYGONS, entry.place(where))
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
    """Split a line at spaces and semicolons, and only failing that at commas, which may be decimal commas."""
    words = line.replace(";", " ").split()
    if len(words) >= BOX_WORDS:
        return [word.rstrip(",") for word in words]
    return line.replace(",", " ").split()
