"""Paths as people write them: on any system, in any letter case, and perhaps in a list."""

import os
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from accel_trainer import Split, named_split, read_text
from accel_trainer.tasks.detection.readers.entries import MAX_LABEL_BYTES


class Line(NamedTuple):
    number: int  # From 1.
    text: str


def fold(name: str) -> str:
    """The form in which names are compared."""
    return unicodedata.normalize("NFC", name).casefold()


def path_steps(written: str) -> list[str]:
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
    """Of a list of images or a label file, without quotes, blank lines and comments."""
    lines = []
    for number, line in enumerate(read_text(file, limit=MAX_LABEL_BYTES).split("\n"), 1):
        text = line.strip().strip('"')
        if text and not text.startswith("#"):
            lines.append(Line(number, text))
    return lines
