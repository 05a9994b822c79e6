"""Telling which format a path holds, and handing it to that format's reader. `FORMATS`, at the end, lists them."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from accel_trainer import UsageError, user_path
from accel_trainer.tasks.detection.config import WHAT_DATA_MAY_BE, ImagesConfig
from accel_trainer.tasks.detection.readers import coco, hub_sets, labelme, voc, yolo
from accel_trainer.tasks.detection.readers.entries import MAX_FRACTION, UNREAD_FILES, Reading, Repairs
from accel_trainer.tasks.detection.readers.folders import (
    IN_NO_SPLIT,
    FileTree,
    LabelFiles,
    assign_splits,
    data_set_folder,
    fold,
)
from accel_trainer.tasks.detection.readers.yolo import Manifest, find_manifest, read_manifest

_HUB_NAME = re.compile(r"[\w-]+/[\w-][\w.-]*")


class Format(NamedTuple):
    """A format of labels: whether a folder seems to hold it, and how such a folder is read."""

    holds: Callable[[FileTree], bool]
    read: Callable[[FileTree, ImagesConfig, Repairs], Reading]


def read_path(written: str, config: ImagesConfig, repairs: Repairs) -> Reading:
    path = Path(os.path.abspath(user_path(written)))  # noqa: PTH100 (resolving would leave a linked folder)
    if not path.exists():
        if _HUB_NAME.fullmatch(written) and not path.parent.exists():
            return hub_sets.read_table(written, None, config, repairs)
        raise UsageError(f"{written} does not exist. {WHAT_DATA_MAY_BE}")
    reading = _read_folder(path, config, repairs) if path.is_dir() else _read_file(path, config, repairs)
    _refuse_fractions_for_pixels(reading)
    return reading


def _refuse_fractions_for_pixels(reading: Reading) -> None:
    in_pixels = [entry for entry in reading.entries if entry.boxes and not entry.normalised]
    if in_pixels and all(max(box.corners) < MAX_FRACTION for entry in in_pixels for box in entry.boxes):
        first = in_pixels[0]
        place = first.place(first.boxes[0].where)
        raise UsageError(f"{place}: all boxes look like fractions of the image, but {reading.kind} takes pixels.")


def _read_folder(folder: Path, config: ImagesConfig, repairs: Repairs) -> Reading:
    """Read a folder in the format that its boxes are in. A side file, such as a list of names, never decides that."""
    tree = FileTree(folder)
    name = _evident_format(tree, config)
    if _may_be_yolo(tree, name, config) and (manifest := find_manifest(tree, repairs)):
        return _read_by_manifest(manifest, repairs)
    return FORMATS[name or _doubtful_format(tree)].read(tree, config, repairs)


def _evident_format(tree: FileTree, config: ImagesConfig) -> str | None:
    """The format that the flags name, or else the first that the folder holds."""
    if config.subset and config.format not in ("auto", "datasets"):
        raise UsageError(f"--data.subset is for a `datasets` set, and cannot go with --data.format {config.format}.")
    if config.subset:
        return "datasets"
    if config.format != "auto":
        return config.format
    return next((name for name, candidate in FORMATS.items() if candidate.holds(tree)), None)


def _doubtful_format(tree: FileTree) -> str:
    """The format to try where nothing evidently has labels, since what is wrong with a file is then worth telling."""
    if hub_sets.holds_table(tree, doubtful_too=True):
        return "datasets"
    if coco.holds_coco(tree, doubtful_too=True):
        return "coco"
    return "voc"  # Its files may name their images inside.


def _may_be_yolo(tree: FileTree, evident_format: str | None, config: ImagesConfig) -> bool:
    """Whether to follow a data.yaml. It may point to labels elsewhere, unless the images here have others."""
    if config.format != "auto":
        return config.format == "yolo"
    is_coco_without_images = evident_format == "coco" and not tree.images
    return evident_format is None or is_coco_without_images or yolo.holds_yolo(tree)


def _read_file(file: Path, config: ImagesConfig, repairs: Repairs) -> Reading:
    suffix = file.suffix.lower()
    if suffix in yolo.YAML_SUFFIXES:
        manifest = read_manifest(file, repairs)
        if manifest is None:
            raise UsageError(f"{file} is not a data.yaml: it has no `train` or `names`.")
        return _read_by_manifest(manifest, repairs)
    if suffix == ".parquet":
        return hub_sets.read_table(str(file), FileTree(file.parent, [file]), config, repairs)
    if suffix not in (".json", ".txt", ".xml"):
        raise UsageError(f"{file} is not a data.yaml, a COCO .json, a VOC .xml, a .txt list or a Parquet file.")

    tree = FileTree(data_set_folder(file))
    if suffix == ".json":
        return coco.read_coco(tree, [file], repairs)
    is_image_list = suffix == ".txt" and tree.image_for(file) is None and fold(file.name) not in yolo.NAME_FILES
    listed_images = tree.listed_images(file, None, repairs) if is_image_list else None
    labels = _read_label_files(tree, find_manifest(tree, repairs), config, repairs)
    if listed_images is None:  # One label file stands for the whole set.
        return assign_splits(tree, labels, repairs)
    reading = assign_splits(tree, labels, repairs, {None: listed_images})
    repairs.places.pop(IN_NO_SPLIT, None)  # To leave the others out is what the user asked for.
    return reading


def _read_by_manifest(manifest: Manifest, repairs: Repairs) -> Reading:
    tree = FileTree(manifest.file.parent, manifest.files() if manifest.sources else None)
    labels = yolo.read_yolo(tree, manifest, repairs)
    labels.kind += f", by {manifest.file.name}"
    chosen = manifest.images(tree, repairs) if manifest.sources else None
    return assign_splits(tree, labels, repairs, chosen)


def _read_label_files(tree: FileTree, manifest: Manifest | None, config: ImagesConfig, repairs: Repairs) -> LabelFiles:
    if not tree.images:
        raise UsageError(f"{tree.root} holds no images. Give the folder that holds both images and labels.")
    if config.format != "yolo":
        labels = voc.read_voc(tree, config.voc_origin, repairs)
        if labels.by_image:
            return labels
    if config.format != "voc":
        labels = yolo.read_yolo(tree, manifest, repairs)
        if labels.by_image:
            return labels
    raise UsageError(
        f"{tree.root} has {len(tree.images):,} images, but no labels for them. Give the folder that also "
        "holds the COCO .json, or the YOLO .txt, VOC .xml or labelme .json files that are named like the images."
    )


def _read_table_folder(tree: FileTree, config: ImagesConfig, repairs: Repairs) -> Reading:
    return hub_sets.read_table(str(tree.root), tree, config, repairs)


def _read_coco_folder(tree: FileTree, config: ImagesConfig, repairs: Repairs) -> Reading:
    files = coco.annotation_files(tree)
    if not files and not yolo.holds_yolo(tree):  # Beside other labels, a doubtful file is a side file.
        files = coco.annotation_files(tree, doubtful_too=True)
    if not files:
        raise UsageError(f"--data.format coco: {tree.root} has no JSON file with `images` and `annotations`.")
    _note_unread_files(tree, files, repairs)
    return coco.read_coco(tree, files, repairs)


def _read_voc_or_yolo_folder(tree: FileTree, config: ImagesConfig, repairs: Repairs) -> Reading:
    _note_unread_files(tree, [], repairs)
    # One split of a YOLO set has its class names in the folder above.
    above = FileTree(tree.root.parent, tree.root.parent.glob("data.yaml"))
    labels = _read_label_files(tree, find_manifest(above, Repairs()), config, repairs)
    return assign_splits(tree, labels, repairs)


def _note_unread_files(tree: FileTree, read_files: list[Path], repairs: Repairs) -> None:
    for file in tree.with_suffix(".json", ".jsonl", ".parquet"):
        if file not in read_files:
            repairs.note(UNREAD_FILES, file)


#: By their names in --data.format. Of several that a folder holds, the first is read.
FORMATS = {
    "datasets": Format(hub_sets.holds_table, _read_table_folder),
    "coco": Format(coco.holds_coco, _read_coco_folder),
    "voc": Format(voc.holds_voc, _read_voc_or_yolo_folder),
    "yolo": Format(yolo.holds_yolo, _read_voc_or_yolo_folder),
    "labelme": Format(labelme.holds_labelme, labelme.read_labelme),
}
