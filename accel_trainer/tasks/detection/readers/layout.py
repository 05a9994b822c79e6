"""The files of a data set: which split a folder means, and which image a name or a label file means."""

import dataclasses
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from accel_trainer import Split, UsageError, named_split, read_text, walk
from accel_trainer.tasks.detection.data.images import SUFFIXES
from accel_trainer.tasks.detection.readers.entries import MAX_LABEL_BYTES, Entry, Findings

#: Folder names that say what kind of file is inside, and nothing about which images they belong to.
KINDS = frozenset({"images", "image", "imgs", "img", "jpegimages", "labels", "label", "annotations", "xmls", "xml"})
LIST_FOLDERS = frozenset({"imagesets", "main"})
_LIST = re.compile(r"(autosplit_)?(train|val|dev|test)(ing|val|id|idation|-dev)?[-_]?(\d*|list|set|files|images)")


def fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def parts(written: str) -> list[str]:
    """Of a path as written on any system."""
    return [part for part in PurePosixPath(written.strip().replace("\\", "/")).parts if part not in ("/", ".")]


def follow(folder: Path, steps: Sequence[str]) -> Path | None:
    """The existing path that `steps` lead to, in any letter case. Links are not resolved."""
    for step in steps:
        if step == "..":
            folder = folder.parent
        elif os.path.lexists(folder / step):
            folder /= step
        elif os.path.isdir(folder) and (same := [p for p in sorted(folder.iterdir()) if fold(p.name) == fold(step)]):  # noqa: PTH112
            folder = same[0]
        else:
            return None
    return folder


def enclosing(file: Path) -> Path:
    """The data set's folder, seen from one of its label files."""
    folder = file.parent
    while fold(folder.name) in KINDS | LIST_FOLDERS or (named_split(folder.name) and fold(folder.parent.name) in KINDS):
        folder = folder.parent
    return folder


class Layout:
    def __init__(self, root: Path, files: Iterable[Path] | None = None) -> None:
        self.root = root
        self.files = list(dict.fromkeys(walk(root) if files is None else files))
        self.images = self.ending(*SUFFIXES)
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for image in self.images:
            self._by_stem[fold(image.stem)].append(image)
        self._image_splits = set(map(self._folder_split, {image.parent for image in self.images}))

    def ending(self, *suffixes: str) -> list[Path]:
        return [file for file in self.files if file.suffix.lower() in suffixes]

    def split(self, file: Path) -> Split | None:
        return self._folder_split(file.parent)

    def _folder_split(self, folder: Path) -> Split | None:
        return next(filter(None, map(named_split, self._steps(folder))), None)

    def _steps(self, folder: Path) -> tuple[str, ...]:
        own, root = folder.parts, self.root.parts
        return own[next((i for i, (a, b) in enumerate(zip(own, root, strict=False)) if a != b), len(root)) :]

    def _subject(self, folder: Path) -> list[str]:
        """The same for images/train, train/images and Train/Labels."""
        return [
            named_split(step) or step for step in map(fold, self._steps(folder)) if step not in KINDS | LIST_FOLDERS
        ]

    def image_for(self, label_file: Path) -> Path | None:
        return self.find(label_file.stem, label_file, self.split(label_file), bare=True)

    def find(self, written: str, near: Path, split: Split | None, bare: bool = False) -> Path | None:
        """The image that the file `near` means by `written`: a path from anywhere, or a name without its suffix."""
        *folders, name = parts(written) or [""]
        has_suffix = not bare and PurePosixPath(name).suffix.lower() in SUFFIXES
        found = self._by_stem.get(fold(PurePosixPath(name).stem if has_suffix else name), [])
        if split is not None and split in self._image_splits:  # A namesake in another split is another picture.
            named = set(map(named_split, folders))
            found = [image for image in found if self.split(image) in (split, None, *named)]
        if len(found) < 2:
            return found[0] if found else None

        def closeness(image: Path) -> tuple[int, ...]:
            own, theirs = self._subject(image.parent), self._subject(near.parent)
            return (
                _shared(map(fold, reversed(folders)), map(fold, reversed(image.parent.parts))),
                self.split(image) == split,
                own == theirs,
                _shared(own, theirs),
                fold(image.name) == fold(name),
                name in (image.name, image.stem),
            )

        *_, second, best = sorted(found, key=closeness)
        if closeness(second) == closeness(best):
            raise UsageError(f"{near}: '{written}' could mean {second} or {best}. Rename or remove one of them.")
        return best

    def split_lists(self) -> list[tuple[Split, Path]]:
        """Files like train.txt and ImageSets/Main/val.txt. trainval.txt counts only where there is no train.txt."""
        lists = [file for file in self.ending(".txt") if _LIST.fullmatch(fold(file.stem)) and not self.image_for(file)]
        lists = [file for file in lists if fold(file.parent.name) == "main"] or lists
        lists = [f for f in lists if fold(f.stem) != "trainval" or not follow(f.parent, ["train.txt"])]
        return [(split, file) for file in lists if (split := named_split(file.stem))]

    def listed(self, file: Path, split: Split | None, findings: Findings) -> list[Path]:
        images = []
        for number, line in list_lines(file):
            if (image := self.find(line, file, split)) is None:
                findings.note("listed images that do not exist, left out", f"{file}, line {number}: {line}")
            else:
                images.append(image)
        return images


def list_lines(file: Path) -> list[tuple[int, str]]:
    lines = enumerate((line.strip().strip('"') for line in read_text(file, limit=MAX_LABEL_BYTES).split("\n")), 1)
    return [(number, line) for number, line in lines if line and not line.startswith("#")]


def _shared(first: Iterable[str], second: Iterable[str]) -> int:
    count = 0
    for a, b in zip(first, second, strict=False):
        if a != b:
            break
        count += 1
    return count


def arrange(
    layout: Layout, labelled: dict[Path, Entry], chosen: dict[Split | None, list[Path]] | None, findings: Findings
) -> list[Entry]:
    """Give each image its split, for formats with a label file for each image. `chosen` is what a data.yaml names."""
    if chosen is None and (lists := layout.split_lists()):
        chosen = defaultdict(list)
        for split, file in lists:
            chosen[split] += layout.listed(file, split, findings)
        if not any(fold(file.stem) == "train" for _, file in lists):  # Then it was trainval.txt.
            held_out = set(chosen.get("val", ()))
            chosen["train"] = [image for image in chosen["train"] if image not in held_out]
    if chosen is None:
        chosen, with_labels = defaultdict(list), {image.parent for image in labelled}
        for image in layout.images:
            if image.parent in with_labels or (image.parent.parent in with_labels and layout.split(image)):
                chosen[layout.split(image)].append(image)
            else:
                findings.note("images in folders that have no labels, left out", image)

    entries, used = [], {image for images in chosen.values() for image in images}
    for kept_in, images in chosen.items():
        if images and not any(image in labelled for image in images):
            findings.note("splits that have no labels, left out", f"{kept_in}, such as {images[0]}")
            continue
        for image in dict.fromkeys(images):
            if image not in labelled:
                findings.note("images without a label file, used as background", image)
            entry = labelled.get(image) or Entry(image, image.name, None)
            entries.append(dataclasses.replace(entry, split=kept_in))
    for image in labelled:
        if image not in used:
            findings.note("labelled images that no split lists, left out", image)
    return entries


def claim(labelled: dict[Path, Entry], image: Path | None, file: Path, findings: Findings) -> Entry | None:
    """A new entry for the image that `file` labels, if there is one."""
    if image is None:
        findings.note("label files without an image, left out", file)
        return None
    if image in labelled:
        raise UsageError(f"{labelled[image].labels_from} and {file} both label {image}. Remove one of them.")
    labelled[image] = Entry(image, image.name, None, file)
    return labelled[image]
