"""What YOLO and VOC share: a label file for each image, and splits that come from lists or folders."""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from accel_trainer import Split, UsageError
from accel_trainer.tasks.detection.readers.entries import Entry, Reading
from accel_trainer.tasks.detection.readers.findings import NAMESAKES, Findings
from accel_trainer.tasks.detection.readers.layout import Layout, SplitList
from accel_trainer.tasks.detection.readers.paths import fold

ImagesBySplit = dict[Split | None, list[Path]]

IN_NO_SPLIT = "labelled images that no split lists, left out"


@dataclass
class LabelFiles:
    """What the label files say, before the images have splits."""

    kind: str
    classes: list[str]
    by_image: dict[Path, Entry]
    first_id: int = 0


def add_entry(
    by_image: dict[Path, Entry], image: Path | None, label_file: Path, layout: Layout, findings: Findings
) -> Entry | None:
    """A new entry for the image that `label_file` labels, if there is one."""
    if image is None:
        has_namesake = layout.has_namesake(label_file.name, layout.split_of(label_file))
        findings.note(NAMESAKES if has_namesake else "label files without an image, left out", label_file)
        return None
    if image in by_image:
        raise UsageError(f"{by_image[image].label_file} and {label_file} both label {image}. Remove one of them.")
    by_image[image] = Entry(image, image.name, label_file=label_file)
    return by_image[image]


def assign_splits(layout: Layout, labels: LabelFiles, chosen: ImagesBySplit | None, findings: Findings) -> Reading:
    """`chosen` is what a data.yaml or the user's list names. Without it, the split lists or the folders decide."""
    if chosen is None:
        lists = layout.split_lists()
        chosen = _by_lists(layout, lists, findings) if lists else _by_folders(layout, labels, findings)

    entries = []
    for split, images in chosen.items():
        entries += _entries_of(split, images, labels, findings)

    in_a_split = {image for images in chosen.values() for image in images}
    for image in labels.by_image:
        if image not in in_a_split:
            findings.note(IN_NO_SPLIT, image)
    return Reading(labels.kind, labels.classes, entries, labels.first_id)


def _by_lists(layout: Layout, lists: list[SplitList], findings: Findings) -> ImagesBySplit:
    chosen: ImagesBySplit = defaultdict(list)
    for split, file in lists:
        chosen[split] += layout.listed_images(file, split, findings)
    if not any(fold(split_list.file.stem) == "train" for split_list in lists):  # Then it was trainval.txt.
        held_out = set(chosen.get("val", ()))
        chosen["train"] = [image for image in chosen["train"] if image not in held_out]
    return chosen


def _by_folders(layout: Layout, labels: LabelFiles, findings: Findings) -> ImagesBySplit:
    chosen: ImagesBySplit = defaultdict(list)
    labelled_folders = {image.parent for image in labels.by_image}
    for image in layout.images:
        split = layout.split_of(image)
        in_a_subfolder_of_a_split = split is not None and image.parent.parent in labelled_folders
        if image.parent in labelled_folders or in_a_subfolder_of_a_split:
            chosen[split].append(image)
        else:
            findings.note("images in folders that have no labels, left out", image)
    return chosen


def _entries_of(split: Split | None, images: list[Path], labels: LabelFiles, findings: Findings) -> list[Entry]:
    if images and not any(image in labels.by_image for image in images):
        findings.note("splits that have no labels, left out", f"{split}, such as {images[0]}")
        return []
    entries = []
    for image in dict.fromkeys(images):
        if image in labels.by_image:
            entries.append(dataclasses.replace(labels.by_image[image], split=split))  # It may be in two splits.
        else:
            findings.note("images without a label file, used as background", image)
            entries.append(Entry(image, image.name, split))
    return entries
