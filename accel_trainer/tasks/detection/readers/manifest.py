"""A YOLO set's data.yaml: its classes, and where the images of each split are."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from accel_trainer import Split, UsageError, named_split, read_text, walk
from accel_trainer.tasks.detection.data.images import SUFFIXES
from accel_trainer.tasks.detection.readers.entries import class_name, distinct_names
from accel_trainer.tasks.detection.readers.findings import Findings
from accel_trainer.tasks.detection.readers.label_files import ImagesBySplit
from accel_trainer.tasks.detection.readers.layout import Layout
from accel_trainer.tasks.detection.readers.paths import first_named_split, fold, follow, path_steps, read_lines

YAML_SUFFIXES = (".yaml", ".yml")
MAX_YAML_BYTES = 4 * 2**20
MAX_DEPTH = 2  # A data.yaml is looked for in the folder, and in those directly inside it.
SPLIT_KEYS = ("train", "val", "valid", "validation", "test")
NO_VALUE = ("", "null", "~", "None")
_CLASS_NUMBER = re.compile(r"[0-9]{1,5}")


@dataclass
class Manifest:
    """What a data.yaml says. Its `download` script is never run."""

    file: Path
    classes: list[str] | None
    keypoints: bool
    sources: dict[Split | None, list[Path]]  # Folders of images, and lists of them.

    def files(self) -> list[Path]:
        """The images that it names, and the label files that may be theirs."""
        files: list[Path] = []
        for folder in self._image_folders():
            files += walk(folder)
            labels = _labels_folder(folder)
            if labels != folder:
                files += walk(labels)
        return files

    def images(self, layout: Layout, findings: Findings) -> ImagesBySplit:
        images: ImagesBySplit = {split: [] for split in self.sources}
        for split, sources in self.sources.items():
            for source in sources:
                if source.is_dir():
                    images[split] += [file for file in walk(source) if file.suffix.lower() in SUFFIXES]
                else:
                    images[split] += layout.listed_images(source, split, findings)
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


def find_manifest(layout: Layout, findings: Findings) -> Manifest | None:
    """The topmost. Of several side by side, data.yaml."""
    files = layout.with_suffix(*YAML_SUFFIXES)
    files = [file for file in files if len(file.relative_to(layout.root).parts) <= MAX_DEPTH]
    files = [file for file in files if file.parent == layout.root] or files
    files = [file for file in files if fold(file.stem) in ("data", "dataset")] or files
    documents = [read_manifest(file, findings) for file in files]
    manifests = [manifest for manifest in documents if manifest is not None]
    if len(manifests) > 1:
        raise UsageError(f"{manifests[0].file} and {manifests[1].file} both describe data. Give one as --data.path.")
    return manifests[0] if manifests else None


def read_manifest(file: Path, findings: Findings) -> Manifest | None:
    """None if the file is some other YAML."""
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
        classes=_classes(document, file),
        keypoints="kpt_shape" in document,
        sources=_sources(document, file, findings),
    )


def read_class_names(file: Path) -> list[str]:
    """From a file with a name on each line."""
    lines = read_text(file, limit=MAX_YAML_BYTES).rstrip().split("\n")
    names = [class_name(line) for line in lines]
    if "" in names:
        number = names.index("") + 1
        raise UsageError(f"{file}, line {number} is empty, so the classes' numbers are unclear. Remove it.")
    return distinct_names(names, range(len(names)), file)


def numbered_classes(count: int) -> list[str]:
    return [f"class {number}" for number in range(count)]


def _classes(document: dict[str, Any], file: Path) -> list[str] | None:
    names = document.get("names")
    stated = document.get("nc")
    count = int(stated) if isinstance(stated, str) and _CLASS_NUMBER.fullmatch(stated) else None
    if not names:
        return None if count is None else numbered_classes(count)
    if isinstance(names, str):
        names_file = _locate(names, [file.parent])
        if names_file is not None:
            return read_class_names(names_file)

    by_id = _names_by_id(names, file)
    ids = range(max(by_id) + 1)
    if count not in (None, len(by_id), len(ids)):
        raise UsageError(f"{file}: `nc` is {count}, but `names` has {len(by_id)}. Make them agree.")
    return distinct_names([by_id.get(number) or f"class {number}" for number in ids], ids, file)


def _names_by_id(names: Any, file: Path) -> dict[int, str]:
    if isinstance(names, list):
        names = dict(enumerate(names))
    well_formed = isinstance(names, dict) and all(
        _CLASS_NUMBER.fullmatch(str(key)) and isinstance(name, str) for key, name in names.items()
    )
    if not well_formed:
        raise UsageError(f"{file}: `names` should be a list of class names, or a mapping from 0, 1, ... to names.")
    return {int(key): class_name(name) for key, name in names.items()}


def _sources(document: dict[str, Any], file: Path, findings: Findings) -> dict[Split | None, list[Path]]:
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
                findings.note("splits that do not exist, left out", f"{file}: test: {written}")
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
