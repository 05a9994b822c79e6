"""YOLO: a text file for each image, with a class and shares of the image on each line, and perhaps a data.yaml."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from accel_trainer import Split, UsageError, named_split, read_text, walk
from accel_trainer.tasks.detection.data.images import SUFFIXES
from accel_trainer.tasks.detection.readers.entries import (
    MAX_CLASSES,
    Box,
    Entry,
    Findings,
    around,
    class_name,
    distinct,
    numbers,
    to_corners,
)
from accel_trainer.tasks.detection.readers.layout import Layout, claim, fold, follow, list_lines, parts

MAX_YAML_BYTES = 4 * 2**20
NAME_FILES = ("classes.txt", "labels.txt", "_classes.txt", "_darknet.labels")
# Boxes do run past the border, but not by a whole image.
MAX_FRACTION = 2.0


@dataclass
class Manifest:
    """What a data.yaml says. Its `download` script is never run."""

    file: Path
    classes: list[str] | None
    keypoints: bool
    sources: dict[Split | None, list[Path]] = field(default_factory=dict)  # Folders of images, and lists of them.

    def files(self) -> list[Path]:
        """The images that it names, and the label files that may be theirs."""
        folders = []
        for source in (source for sources in self.sources.values() for source in sources):
            if source.is_dir():
                folders.append(source)
            else:
                written = dict.fromkeys("/".join(parts(line)[:-1]) for _, line in list_lines(source))
                folders += filter(None, (_locate(folder, [source.parent, self.file.parent]) for folder in written))
        return [file for folder in folders for place in {folder, _labels_folder(folder)} for file in walk(place)]

    def images(self, layout: Layout, findings: Findings) -> dict[Split | None, list[Path]]:
        def named(source: Path, split: Split | None) -> list[Path]:
            if source.is_dir():
                return [file for file in walk(source) if file.suffix.lower() in SUFFIXES]
            return layout.listed(source, split, findings)

        return {split: [i for s in sources for i in named(s, split)] for split, sources in self.sources.items()}


def read_manifest(file: Path, findings: Findings) -> Manifest | None:
    """None if the file is some other YAML."""
    try:
        # Every value stays text, so that classes named `no` or `007` do too.
        document = yaml.load(read_text(file, limit=MAX_YAML_BYTES), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UsageError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise UsageError(f"{file} is nested too deeply.") from None
    if not isinstance(document, dict) or not {"names", "nc", "train"} & document.keys():
        return None
    manifest = Manifest(file, _classes(document, file), "kpt_shape" in document)
    base = _locate(document["path"], [file.parent]) if isinstance(document.get("path"), str) else None
    for key, value in document.items():
        if key not in ("train", "val", "valid", "validation", "test") or value in ("", "null", "~", "None"):
            continue
        for written in value if isinstance(value, list) else [value]:
            if not isinstance(written, str):
                raise UsageError(f"{file}: `{key}` should be a path, or a list of paths.")
            if source := _locate(written, [base or file.parent, file.parent]):
                manifest.sources.setdefault(named_split(key), []).append(source)
            elif key == "test":  # Exports name a test folder whether or not there is one.
                findings.note("splits that do not exist, left out", f"{file}: test: {written}")
            else:
                raise UsageError(f"{file}: `{key}: {written}` does not exist. Give it relative to {file.parent}.")
    return manifest


def _locate(written: str, bases: list[Path]) -> Path | None:
    """Paths are often another machine's, or one level off as Roboflow's are, so their ends are tried too."""
    steps = parts(written)
    if written.startswith(("/", "~")) and (found := follow(Path("/"), parts(str(Path(written).expanduser())))):
        return found
    # `../train` inside the data set comes before a neighbour's folder of that name.
    ends = [[step for step in steps if step != ".."], steps, *(steps[i:] for i in range(1, len(steps)))]
    split = next(filter(None, map(named_split, steps[-2:])), None)
    ends = [end for end in ends if split is None or split in map(named_split, end)]
    return next(filter(None, (follow(base, end) for end in ends for base in bases)), None)


def _labels_folder(images: Path) -> Path:
    for index in reversed(range(1, len(images.parts))):
        if fold(images.parts[index]) in ("images", "jpegimages"):
            return follow(Path(*images.parts[:index]), ["labels", *images.parts[index + 1 :]]) or images
    return follow(images.parent, ["labels", images.name]) or images


def _classes(document: dict[str, Any], file: Path) -> list[str] | None:
    names, count = document.get("names"), document.get("nc", "")
    count = int(count) if isinstance(count, str) and re.fullmatch(r"[0-9]{1,5}", count) else None
    if isinstance(names, str) and names and (names_file := _locate(names, [file.parent])):
        return _read_names(names_file)
    if not names:
        return None if count is None else [f"class {number}" for number in range(count)]
    by_id = dict(enumerate(names)) if isinstance(names, list) else names
    if not isinstance(by_id, dict) or not all(
        re.fullmatch(r"[0-9]{1,5}", str(key)) and isinstance(name, str) for key, name in by_id.items()
    ):
        raise UsageError(f"{file}: `names` should be a list of class names, or a mapping from 0, 1, ... to names.")
    by_id = {int(key): class_name(name) for key, name in by_id.items()}
    if count not in (None, len(by_id), max(by_id) + 1):
        raise UsageError(f"{file}: `nc` is {count}, but `names` has {len(by_id)}. Make them agree.")
    ids = range(max(by_id) + 1)
    return distinct([by_id.get(number, "") or f"class {number}" for number in ids], ids, file)


def _read_names(file: Path) -> list[str]:
    lines = read_text(file, limit=MAX_YAML_BYTES).rstrip().split("\n")
    if not all(names := [class_name(line) for line in lines]):
        raise UsageError(
            f"{file}, line {names.index('') + 1} is empty, so the classes' numbers are unclear. Remove it."
        )
    return distinct(names, range(len(names)), file)


def read_yolo(layout: Layout, manifest: Manifest | None, findings: Findings) -> tuple[list[str], dict[Path, Entry]]:
    """The classes, and an entry for each image that has a file."""
    name_files = [file for file in layout.files if fold(file.name) in NAME_FILES or file.suffix.lower() == ".names"]
    classes = manifest.classes if manifest else None
    if classes is None and name_files:
        classes, *others = map(_read_names, name_files)
        if differing := [file for file, other in zip(name_files[1:], others, strict=True) if other != classes]:
            raise UsageError(f"{name_files[0]} and {differing[0]} list different classes. Keep one of them.")
    not_labels = {*name_files, *(file for _, file in layout.split_lists())}

    labelled: dict[Path, Entry] = {}
    for file in layout.ending(".txt"):
        if file in not_labels:
            continue
        image = layout.image_for(file)
        if image is None and re.match(r"readme|licen[sc]e|trainval", fold(file.stem)):
            continue
        if entry := claim(labelled, image, file, findings):
            entry.fractions = True
            _fill(entry, file, classes, bool(manifest and manifest.keypoints), findings)
    if classes is None:
        ids = [int(box.name.split()[1]) for entry in labelled.values() for box in entry.boxes]
        classes = [f"class {number}" for number in range(max(ids, default=-1) + 1)]
        if ids:
            findings.note("no data.yaml or classes.txt, so classes are named by number", layout.root)
    return classes, labelled


def _fill(entry: Entry, file: Path, classes: list[str] | None, keypoints: bool, findings: Findings) -> None:
    try:
        lines = list_lines(file)
    except UsageError as error:
        entry.problems.append(str(error))
        return
    for number, line in lines:
        where, words = f"line {number}", line.replace(";", " ").split()
        words = [word.rstrip(",") for word in words] if len(words) >= 5 else line.replace(",", " ").split()
        try:
            label, *values = numbers(words[:5] if keypoints else words)
        except ValueError:
            label, values = 0, []
        if len(values) != 4 and (len(values) < 6 or len(values) % 2):
            problem = f"expected `class x_centre y_centre width height` or a polygon, not {line[:60]!r}"
        elif not label.is_integer() or not 0 <= label < (MAX_CLASSES if classes is None else len(classes)):
            known = "" if classes is None else f" of {len(classes)} classes (0 to {len(classes) - 1})"
            problem = f"class {words[0]} is outside the list{known}"
        elif max(map(abs, values)) > MAX_FRACTION:
            problem = f"{max(values, key=abs):g} looks like pixels, but YOLO boxes are fractions of the image, 0 to 1"
        else:
            if len(values) > 4:
                findings.note("polygons, replaced by their boxes", entry.place(where))
            corners = around(values) if len(values) > 4 else to_corners(values, "cxcywh")
            entry.boxes.append(Box(f"class {label:.0f}" if classes is None else classes[int(label)], corners, where))
            continue
        entry.problems.append(f"{entry.place(where)}: {problem}.")
