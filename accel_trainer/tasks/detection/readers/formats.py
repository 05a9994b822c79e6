"""Telling which format a path holds, and handing it to that format's reader."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from accel_trainer import UsageError, user_path
from accel_trainer.tasks.detection.config import WHAT_DATA_MAY_BE, ImagesConfig
from accel_trainer.tasks.detection.readers import coco, labelme, tables, voc, yolo
from accel_trainer.tasks.detection.readers.entries import Reading
from accel_trainer.tasks.detection.readers.findings import Findings
from accel_trainer.tasks.detection.readers.label_files import IN_NO_SPLIT, ImagesBySplit, LabelFiles, assign_splits
from accel_trainer.tasks.detection.readers.layout import Layout, data_set_folder
from accel_trainer.tasks.detection.readers.manifest import YAML_SUFFIXES, Manifest, find_manifest, read_manifest
from accel_trainer.tasks.detection.readers.paths import fold

_HUB_NAME = re.compile(r"[\w-]+/[\w-][\w.-]*")


class _Signs(NamedTuple):
    """The kinds of labels that a folder seems to hold."""

    table: bool
    coco_files: list[Path]
    xml: bool
    txt: bool


def read_path(written: str, config: ImagesConfig, findings: Findings) -> Reading:
    path = Path(os.path.abspath(user_path(written)))  # noqa: PTH100 (resolving would leave a linked folder)
    if not path.exists():
        if _HUB_NAME.fullmatch(written) and not path.parent.exists():
            return tables.read_table(written, None, config, findings)
        raise UsageError(f"{written} does not exist. {WHAT_DATA_MAY_BE}")
    reading = _read_folder(path, config, findings) if path.is_dir() else _read_file(path, config, findings)
    _refuse_fractions_for_pixels(reading)
    return reading


def _refuse_fractions_for_pixels(reading: Reading) -> None:
    in_pixels = [entry for entry in reading.entries if entry.boxes and not entry.normalised]
    if in_pixels and all(max(box.corners) < yolo.MAX_FRACTION for entry in in_pixels for box in entry.boxes):
        first = in_pixels[0]
        place = first.place(first.boxes[0].where)
        raise UsageError(f"{place}: all boxes look like fractions of the image, but {reading.kind} takes pixels.")


def _read_folder(folder: Path, config: ImagesConfig, findings: Findings) -> Reading:
    """In the format that its boxes are in. A side file, such as a list of names, never decides that."""
    layout = Layout(folder)
    signs = _signs_of_labels(layout, config)
    is_labelme = (
        config.format == "auto"
        and not (signs.table or signs.coco_files or signs.xml or signs.txt)
        and labelme.holds_labelme(layout)
    )
    if is_labelme or config.format == "labelme":
        return assign_splits(layout, labelme.read_labelme(layout, findings), None, findings)
    if _may_be_yolo(layout, signs, config) and (manifest := find_manifest(layout, findings)):
        return _read_by_manifest(manifest, findings)

    if not any(signs):  # Nothing else has labels, so what is wrong with the doubtful files is worth telling.
        signs = _signs_of_labels(layout, config, doubtful_too=True)
    if signs.table:
        return tables.read_table(str(folder), layout, config, findings)
    for file in layout.with_suffix(".json", ".jsonl", ".parquet"):
        if file not in signs.coco_files:
            findings.note("files that are not read", file)
    if signs.coco_files:
        return coco.read_coco(layout, signs.coco_files, findings)
    if config.format == "coco":
        raise UsageError(f"--data.format coco: {folder} has no JSON file with `images` and `annotations`.")

    # One split of a YOLO set has its class names in the folder above.
    above = Layout(folder.parent, folder.parent.glob("data.yaml"))
    labels = _read_label_files(layout, find_manifest(above, Findings()), config, findings)
    return assign_splits(layout, labels, None, findings)


def _signs_of_labels(layout: Layout, config: ImagesConfig, doubtful_too: bool = False) -> _Signs:
    is_auto = config.format == "auto"
    is_said_to_be_a_table = config.format == "datasets" or bool(config.subset)
    return _Signs(
        table=is_said_to_be_a_table or (is_auto and tables.holds_table(layout, doubtful_too)),
        coco_files=coco.annotation_files(layout, doubtful_too) if is_auto or config.format == "coco" else [],
        xml=is_auto and layout.has_label_files(".xml"),
        txt=layout.has_label_files(".txt"),
    )


def _may_be_yolo(layout: Layout, signs: _Signs, config: ImagesConfig) -> bool:
    """With no .txt labels here, a data.yaml may still point to some elsewhere, unless the images have others."""
    if config.format != "auto":
        return config.format == "yolo"
    if signs.txt:
        return True
    images_have_other_labels = bool(layout.images) and (signs.xml or bool(signs.coco_files))
    return not signs.table and not images_have_other_labels


def _read_file(file: Path, config: ImagesConfig, findings: Findings) -> Reading:
    suffix = file.suffix.lower()
    if suffix in YAML_SUFFIXES:
        manifest = read_manifest(file, findings)
        if manifest is None:
            raise UsageError(f"{file} is not a data.yaml: it has no `train` or `names`.")
        return _read_by_manifest(manifest, findings)
    if suffix == ".parquet":
        return tables.read_table(str(file), Layout(file.parent, [file]), config, findings)
    if suffix not in (".json", ".txt", ".xml"):
        raise UsageError(f"{file} is not a data.yaml, a COCO .json, a VOC .xml, a .txt list or a Parquet file.")

    layout = Layout(data_set_folder(file))
    if suffix == ".json":
        return coco.read_coco(layout, [file], findings)
    if suffix == ".txt" and layout.image_for(file) is None and fold(file.name) not in yolo.NAME_FILES:
        return _read_image_list(file, layout, config, findings)
    # One label file stands for the whole set.
    labels = _read_label_files(layout, find_manifest(layout, findings), config, findings)
    return assign_splits(layout, labels, None, findings)


def _read_image_list(file: Path, layout: Layout, config: ImagesConfig, findings: Findings) -> Reading:
    chosen: ImagesBySplit = {None: layout.listed_images(file, None, findings)}
    labels = _read_label_files(layout, find_manifest(layout, findings), config, findings)
    reading = assign_splits(layout, labels, chosen, findings)
    findings.forget(IN_NO_SPLIT)  # To leave the others out is what the user asked for.
    return reading


def _read_by_manifest(manifest: Manifest, findings: Findings) -> Reading:
    layout = Layout(manifest.file.parent, manifest.files() if manifest.sources else None)
    labels = yolo.read_yolo(layout, manifest, findings)
    labels.kind += f", by {manifest.file.name}"
    chosen = manifest.images(layout, findings) if manifest.sources else None
    return assign_splits(layout, labels, chosen, findings)


def _read_label_files(
    layout: Layout, manifest: Manifest | None, config: ImagesConfig, findings: Findings
) -> LabelFiles:
    if not layout.images:
        raise UsageError(f"{layout.root} holds no images. Give the folder that holds both images and labels.")
    if config.format != "yolo":
        labels = voc.read_voc(layout, config.voc_origin, findings)
        if labels.by_image:
            return labels
    if config.format != "voc":
        labels = yolo.read_yolo(layout, manifest, findings)
        if labels.by_image:
            return labels
    raise UsageError(
        f"{layout.root} has {len(layout.images):,} images, but no labels for them. Give the folder that also "
        "holds the COCO .json, or the YOLO .txt, VOC .xml or labelme .json files that are named like the images."
    )
