"""Telling which format a path holds, and handing it to that format's reader."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from accel_trainer import UsageError, user_path
from accel_trainer.tasks.detection.config import WHAT_DATA_MAY_BE, ImagesConfig
from accel_trainer.tasks.detection.readers import coco, hub_sets, labelme, voc, yolo
from accel_trainer.tasks.detection.readers.entries import Reading, Repairs
from accel_trainer.tasks.detection.readers.folders import (
    IN_NO_SPLIT,
    FileTree,
    ImagesBySplit,
    LabelFiles,
    assign_splits,
    data_set_folder,
    fold,
)
from accel_trainer.tasks.detection.readers.yolo import YAML_SUFFIXES, Manifest, find_manifest, read_manifest

_HUB_NAME = re.compile(r"[\w-]+/[\w-][\w.-]*")


class _Signs(NamedTuple):
    """The kinds of labels that a folder seems to hold."""

    table: bool
    coco_files: list[Path]
    xml: bool
    txt: bool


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
    if in_pixels and all(max(box.corners) < yolo.MAX_FRACTION for entry in in_pixels for box in entry.boxes):
        first = in_pixels[0]
        place = first.place(first.boxes[0].where)
        raise UsageError(f"{place}: all boxes look like fractions of the image, but {reading.kind} takes pixels.")


def _read_folder(folder: Path, config: ImagesConfig, repairs: Repairs) -> Reading:
    """Read it in the format that its boxes are in. A side file, such as a list of names, never decides that."""
    tree = FileTree(folder)
    signs = _signs_of_labels(tree, config)
    is_labelme = (
        config.format == "auto"
        and not (signs.table or signs.coco_files or signs.xml or signs.txt)
        and labelme.holds_labelme(tree)
    )
    if is_labelme or config.format == "labelme":
        return assign_splits(tree, labelme.read_labelme(tree, repairs), None, repairs)
    if _may_be_yolo(tree, signs, config) and (manifest := find_manifest(tree, repairs)):
        return _read_by_manifest(manifest, repairs)

    if not any(signs):  # Nothing else has labels, so what is wrong with the doubtful files is worth telling.
        signs = _signs_of_labels(tree, config, doubtful_too=True)
    if signs.table:
        return hub_sets.read_table(str(folder), tree, config, repairs)
    for file in tree.with_suffix(".json", ".jsonl", ".parquet"):
        if file not in signs.coco_files:
            repairs.note("files that are not read", file)
    if signs.coco_files:
        return coco.read_coco(tree, signs.coco_files, repairs)
    if config.format == "coco":
        raise UsageError(f"--data.format coco: {folder} has no JSON file with `images` and `annotations`.")

    # One split of a YOLO set has its class names in the folder above.
    above = FileTree(folder.parent, folder.parent.glob("data.yaml"))
    labels = _read_label_files(tree, find_manifest(above, Repairs()), config, repairs)
    return assign_splits(tree, labels, None, repairs)


def _signs_of_labels(tree: FileTree, config: ImagesConfig, doubtful_too: bool = False) -> _Signs:
    is_auto = config.format == "auto"
    is_said_to_be_a_table = config.format == "datasets" or bool(config.subset)
    return _Signs(
        table=is_said_to_be_a_table or (is_auto and hub_sets.holds_table(tree, doubtful_too)),
        coco_files=coco.annotation_files(tree, doubtful_too) if is_auto or config.format == "coco" else [],
        xml=is_auto and tree.has_label_files(".xml"),
        txt=tree.has_label_files(".txt"),
    )


def _may_be_yolo(tree: FileTree, signs: _Signs, config: ImagesConfig) -> bool:
    """With no .txt labels here, a data.yaml may still point to some elsewhere, unless the images have others."""
    if config.format != "auto":
        return config.format == "yolo"
    if signs.txt:
        return True
    images_have_other_labels = bool(tree.images) and (signs.xml or bool(signs.coco_files))
    return not signs.table and not images_have_other_labels


def _read_file(file: Path, config: ImagesConfig, repairs: Repairs) -> Reading:
    suffix = file.suffix.lower()
    if suffix in YAML_SUFFIXES:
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
    if suffix == ".txt" and tree.image_for(file) is None and fold(file.name) not in yolo.NAME_FILES:
        return _read_image_list(file, tree, config, repairs)
    # One label file stands for the whole set.
    labels = _read_label_files(tree, find_manifest(tree, repairs), config, repairs)
    return assign_splits(tree, labels, None, repairs)


def _read_image_list(file: Path, tree: FileTree, config: ImagesConfig, repairs: Repairs) -> Reading:
    chosen: ImagesBySplit = {None: tree.listed_images(file, None, repairs)}
    labels = _read_label_files(tree, find_manifest(tree, repairs), config, repairs)
    reading = assign_splits(tree, labels, chosen, repairs)
    repairs.forget(IN_NO_SPLIT)  # To leave the others out is what the user asked for.
    return reading


def _read_by_manifest(manifest: Manifest, repairs: Repairs) -> Reading:
    tree = FileTree(manifest.file.parent, manifest.files() if manifest.sources else None)
    labels = yolo.read_yolo(tree, manifest, repairs)
    labels.kind += f", by {manifest.file.name}"
    chosen = manifest.images(tree, repairs) if manifest.sources else None
    return assign_splits(tree, labels, chosen, repairs)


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
