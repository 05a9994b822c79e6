"""The files of a data set: which split a folder means, and which image a name or a label file means."""

import dataclasses
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from accel_trainer import Split, UsageError, named_split, read_text, walk
from accel_trainer.tasks.detection.data.images import SUFFIXES
from accel_trainer.tasks.detection.readers.entries import (
    MAX_LABEL_BYTES,
    NAMESAKES,
    UNLABELLED_SPLITS,
    Entry,
    Reading,
    Repairs,
)

#: Folder names that say what kind of file is inside, and nothing about which images they belong to.
KIND_FOLDERS = frozenset(
    {"images", "image", "imgs", "img", "jpegimages", "labels", "label", "annotations", "xmls", "xml"}
)
LIST_FOLDERS = frozenset({"imagesets", "main"})
GENERIC_FOLDERS = KIND_FOLDERS | LIST_FOLDERS
_LIST_NAME = re.compile(r"(autosplit_)?(train|val|dev|test)(ing|val|id|idation|-dev)?[-_]?(\d*|list|set|files|images)")
IN_NO_SPLIT = "labelled images that no split lists, left out"

Subject = tuple[str, ...]  # Which images a folder is about.
ImagesBySplit = dict[Split | None, list[Path]]


# Paths as people write them


class Line(NamedTuple):
    number: int  # From 1.
    text: str


def fold(name: str) -> str:
    """The form in which names are compared."""
    return unicodedata.normalize("NFC", name).casefold()


def path_steps(written: str) -> list[str]:
    """The names in a path that was written on any system."""
    path = PurePosixPath(written.strip().replace("\\", "/"))
    return [step for step in path.parts if step not in ("/", ".")]


def follow(start: Path, steps: Sequence[str]) -> Path | None:
    """The existing path that `steps` lead to, in any letter case. Links are not resolved."""
    path = start
    for step in steps:
        following = path.parent if step == ".." else _child(path, step)
        if following is None:
            return None
        path = following
    return path


def _child(folder: Path, name: str) -> Path | None:
    if os.path.lexists(folder / name):
        return folder / name
    if os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on some paths that cannot be looked at)
        for child in sorted(folder.iterdir()):
            if fold(child.name) == fold(name):
                return child
    return None


def first_named_split(names: Iterable[str]) -> Split | None:
    for name in names:
        if split := named_split(name):
            return split
    return None


def read_lines(file: Path) -> list[Line]:
    """The lines of a list of images or a label file, without quotes, blank lines and comments."""
    lines = []
    for number, line in enumerate(read_text(file, limit=MAX_LABEL_BYTES).split("\n"), 1):
        text = line.strip().strip('"')
        if text and not text.startswith("#"):
            lines.append(Line(number, text))
    return lines


# Layout


class SplitList(NamedTuple):
    split: Split
    file: Path


class _Closeness(NamedTuple):
    """How well an image fits a reference to it. Earlier fields count for more."""

    shared_written_folders: int
    same_split: bool
    same_subject: bool
    shared_subject_folders: int
    same_name_in_any_case: bool
    same_name: bool


def data_set_folder(label_file: Path) -> Path:
    """The data set's folder, seen from one of its label files."""
    folder = label_file.parent
    while fold(folder.name) in GENERIC_FOLDERS or _is_split_of_a_kind(folder):
        folder = folder.parent
    return folder


def _is_split_of_a_kind(folder: Path) -> bool:
    """Whether a folder is like labels/train: one split of one kind of file."""
    return named_split(folder.name) is not None and fold(folder.parent.name) in KIND_FOLDERS


class FileTree:
    """A data set's `files`, or else all that are under `root`, with its images indexed by name."""

    def __init__(self, root: Path, files: Iterable[Path] | None = None) -> None:
        self.root = root
        self.files = list(dict.fromkeys(walk(root) if files is None else files))
        self.images = self.with_suffix(*SUFFIXES)
        self._subject = cache(self._subject_of)
        self._labels_reach = cache(self._compare_subjects)
        self._images_by_stem: dict[str, list[Path]] = defaultdict(list)
        self._image_stems: dict[Subject, set[str]] = defaultdict(set)
        for image in self.images:
            self._images_by_stem[fold(image.stem)].append(image)
            self._image_stems[self._subject(image.parent)].add(fold(image.stem))
        self._label_stems: dict[tuple[Subject, str], set[str]] = defaultdict(set)
        for file in self.with_suffix(".txt", ".xml"):
            if fold(file.stem) in self._images_by_stem:
                self._label_stems[self._subject(file.parent), file.suffix].add(fold(file.stem))
        image_folders = {image.parent for image in self.images}
        self._image_folder_names = {fold(folder.name) for folder in image_folders} - GENERIC_FOLDERS
        self._splits_with_images = {self._folder_split(folder) for folder in image_folders}

    def with_suffix(self, *suffixes: str) -> list[Path]:
        return [file for file in self.files if file.suffix.lower() in suffixes]

    def split_of(self, file: Path) -> Split | None:
        """The split that a file's folders name."""
        return self._folder_split(file.parent)

    def image_for(self, label_file: Path) -> Path | None:
        image = self.find_image(label_file.stem, label_file, self.split_of(label_file), is_stem=True)
        return image if image is not None and self.may_label(label_file, image) else None

    def may_label(self, label_file: Path, image: Path) -> bool:
        """Whether the file may label the image: not across folders that are numbered apart, like two cameras'."""
        return self._labels_reach(self._subject(label_file.parent), self._subject(image.parent), label_file.suffix)

    def _compare_subjects(self, own: Subject, other: Subject, suffix: str) -> bool:
        if own == other:
            return True
        own_labels = self._label_stems[own, suffix]
        other_labels = self._label_stems[other, suffix]
        if own_labels.isdisjoint(self._image_stems[own]):
            names_repeat = not own_labels.isdisjoint(other_labels)
            return not names_repeat
        is_a_subfolder = other[: len(own)] == own
        return is_a_subfolder and other_labels.isdisjoint(self._image_stems[other])

    def has_label_files(self, suffix: str) -> bool:
        """Whether any file with that suffix is named like an image."""
        return any(fold(file.stem) in self._images_by_stem for file in self.with_suffix(suffix))

    def has_namesake(self, written: str, split: Split | None) -> bool:
        name = (path_steps(written) or [""])[-1]
        namesakes = self._images_by_stem.get(fold(PurePosixPath(name).stem), [])
        return any(self.split_of(image) in (split, None) for image in namesakes)

    def find_image(self, written: str, referrer: Path, split: Split | None, is_stem: bool = False) -> Path | None:
        """The image that the file `referrer` means by `written`: a path from anywhere, or a name without its suffix."""
        *folders, name = path_steps(written) or [""]
        has_suffix = not is_stem and PurePosixPath(name).suffix.lower() in SUFFIXES
        stem = PurePosixPath(name).stem if has_suffix else name
        candidates = self._images_by_stem.get(fold(stem), [])
        if split is not None and split in self._splits_with_images:  # A namesake in another split is another picture.
            allowed = {split, None} | {named_split(folder) for folder in folders}
            candidates = [image for image in candidates if self.split_of(image) in allowed]
        if folders and fold(folders[-1]) in self._image_folder_names and not named_split(folders[-1]):
            candidates = [image for image in candidates if fold(folders[-1]) in map(fold, image.parent.parts)]
        if not candidates:
            return None
        if len(candidates) == 1:
            return candidates[0]

        written_folders = [fold(folder) for folder in folders]
        referrer_subject = self._subject(referrer.parent)

        def closeness(image: Path) -> _Closeness:
            image_folders = [fold(folder) for folder in image.parent.parts]
            subject = self._subject(image.parent)
            return _Closeness(
                shared_written_folders=_common_prefix_length(reversed(written_folders), reversed(image_folders)),
                same_split=self.split_of(image) == split,
                same_subject=subject == referrer_subject,
                shared_subject_folders=_common_prefix_length(subject, referrer_subject),
                same_name_in_any_case=fold(image.name) == fold(name),
                same_name=name in (image.name, image.stem),
            )

        *_, second, best = sorted(candidates, key=closeness)
        if closeness(second) == closeness(best):
            raise UsageError(f"{referrer}: '{written}' could mean {second} or {best}. Rename or remove one of them.")
        return best

    def split_lists(self) -> list[SplitList]:
        """Files like train.txt and ImageSets/Main/val.txt. trainval.txt counts only where there is no train.txt."""
        files = [file for file in self.with_suffix(".txt") if _LIST_NAME.fullmatch(fold(file.stem))]
        files = [file for file in files if self.image_for(file) is None]
        in_main = [file for file in files if fold(file.parent.name) == "main"]  # VOC's other lists are for other tasks.
        lists = []
        for file in in_main or files:
            if fold(file.stem) == "trainval" and follow(file.parent, ["train.txt"]):
                continue
            if split := named_split(file.stem):
                lists.append(SplitList(split, file))
        return lists

    def listed_images(self, file: Path, split: Split | None, repairs: Repairs) -> list[Path]:
        images = []
        for line in read_lines(file):
            image = self.find_image(line.text, file, split)
            if image is None:
                repairs.note("listed images that do not exist, left out", f"{file}, line {line.number}: {line.text}")
            else:
                images.append(image)
        return images

    def _folder_split(self, folder: Path) -> Split | None:
        return first_named_split(self._steps_from_root(folder))

    def _steps_from_root(self, folder: Path) -> tuple[str, ...]:
        """A folder's parts below the root or, if it is outside, from where the two paths part."""
        return folder.parts[_common_prefix_length(folder.parts, self.root.parts) :]

    def _subject_of(self, folder: Path) -> Subject:
        """Which images a folder is about: the same for images/train, train/images and Train/Labels."""
        steps = [fold(step) for step in self._steps_from_root(folder)]
        return tuple(named_split(step) or step for step in steps if step not in GENERIC_FOLDERS)


def _common_prefix_length(first: Iterable[str], second: Iterable[str]) -> int:
    length = 0
    for one, other in zip(first, second, strict=False):
        if one != other:
            break
        length += 1
    return length


# Formats with a label file for each image


@dataclass
class LabelFiles:
    """What the label files say, before the images have splits."""

    kind: str
    classes: list[str]
    by_image: dict[Path, Entry]
    first_id: int = 0


def add_entry(
    by_image: dict[Path, Entry], image: Path | None, label_file: Path, tree: FileTree, repairs: Repairs
) -> Entry | None:
    """A new entry for the image that `label_file` labels, if there is one."""
    if image is None:
        has_namesake = tree.has_namesake(label_file.name, tree.split_of(label_file))
        repairs.note(NAMESAKES if has_namesake else "label files without an image, left out", label_file)
        return None
    if image in by_image:
        raise UsageError(f"{by_image[image].label_file} and {label_file} both label {image}. Remove one of them.")
    by_image[image] = Entry(image, image.name, label_file=label_file)
    return by_image[image]


def assign_splits(tree: FileTree, labels: LabelFiles, repairs: Repairs, chosen: ImagesBySplit | None = None) -> Reading:
    """Put the images in splits: as `chosen` by a data.yaml or the user's list, or else by split lists or folders."""
    if chosen is None:
        lists = tree.split_lists()
        chosen = _splits_by_lists(tree, lists, repairs) if lists else _splits_by_folders(tree, labels, repairs)

    entries = []
    for split, images in chosen.items():
        entries += _entries_of(split, images, labels, repairs)

    in_a_split = {image for images in chosen.values() for image in images}
    for image in labels.by_image:
        if image not in in_a_split:
            repairs.note(IN_NO_SPLIT, image)
    return Reading(labels.kind, labels.classes, entries, labels.first_id)


def _splits_by_lists(tree: FileTree, lists: list[SplitList], repairs: Repairs) -> ImagesBySplit:
    chosen: ImagesBySplit = defaultdict(list)
    for split, file in lists:
        chosen[split] += tree.listed_images(file, split, repairs)
    if not any(fold(split_list.file.stem) == "train" for split_list in lists):  # Then it was trainval.txt.
        held_out = set(chosen.get("val", ()))
        chosen["train"] = [image for image in chosen["train"] if image not in held_out]
    return chosen


def _splits_by_folders(tree: FileTree, labels: LabelFiles, repairs: Repairs) -> ImagesBySplit:
    chosen: ImagesBySplit = defaultdict(list)
    labelled_folders = {image.parent for image in labels.by_image}
    for image in tree.images:
        split = tree.split_of(image)
        in_a_subfolder_of_a_split = split is not None and image.parent.parent in labelled_folders
        if image.parent in labelled_folders or in_a_subfolder_of_a_split:
            chosen[split].append(image)
        else:
            repairs.note("images in folders that have no labels, left out", image)
    return chosen


def _entries_of(split: Split | None, images: list[Path], labels: LabelFiles, repairs: Repairs) -> list[Entry]:
    if images and not any(image in labels.by_image for image in images):
        repairs.note(UNLABELLED_SPLITS, f"{split}, such as {images[0]}")
        return []
    entries = []
    for image in dict.fromkeys(images):
        if image in labels.by_image:
            entries.append(dataclasses.replace(labels.by_image[image], split=split))  # It may be in two splits.
        else:
            repairs.note("images without a label file, used as background", image)
            entries.append(Entry(image, image.name, split))
    return entries
