"""Several data sets as one, as when corrected labels join the set that a model was first trained on."""

import re
from pathlib import Path

from accel_trainer import UsageError, named_split
from accel_trainer.tasks.detection.readers.entries import OUTSIDE_THE_SPLITS, Entry, Reading, Repairs
from accel_trainer.tasks.detection.readers.repair import probe_with_cache

_NUMBERED = re.compile(r"class \d+")


def joined(readings: dict[str, Reading], repairs: Repairs) -> Reading:
    """`readings` are by their paths. Each keeps its splits. One without any trains, unless its name holds it out."""
    if len(readings) == 1:
        return next(iter(readings.values()))
    spellings = _spellings(readings, repairs)
    classes = list(dict.fromkeys(spellings.values()))
    entries: list[Entry] = []
    earlier: dict[str, list[Entry]] = {}  # By the digest of their pixels.
    for number, (path, reading) in enumerate(readings.items(), 1):
        own_classes = {spellings[name] for name in reading.classes}
        if lacking := [name for name in classes if name not in own_classes]:
            repairs.note(
                "sets that lack some classes, whose objects are background there", f"{path}: {', '.join(lacking)}"
            )
        has_training = any(entry.split == "train" for entry in reading.entries)
        own: dict[str, list[Entry]] = {}
        for entry, image in zip(reading.entries, probe_with_cache(reading.entries), strict=True):
            if entry.split is None and has_training:
                repairs.note(OUTSIDE_THE_SPLITS, entry.source)
                continue
            entry.split = entry.split or named_split(Path(path).stem) or "train"
            entry.name = f"{number}-{Path(path).stem}/{entry.name}"
            entry.image_id = entry.category_ids = None  # Each set has its own, which would collide.
            entry.boxes = [box._replace(name=spellings.get(box.name, box.name)) for box in entry.boxes]
            if not image.problem:
                _take_the_place(entry, earlier.pop(image.pixel_digest, []), repairs)
                own.setdefault(image.pixel_digest, []).append(entry)
            entries.append(entry)
        earlier |= own
    return Reading("several sets", classes, [entry for entry in entries if entry.split])


def _spellings(readings: dict[str, Reading], repairs: Repairs) -> dict[str, str]:
    """Each class's name in the whole. A name that an earlier set has in another letter case becomes that."""
    numbered = [path for path, each in readings.items() if each.classes and all(map(_NUMBERED.fullmatch, each.classes))]
    if numbered:
        raise UsageError(
            f"The classes of {numbered[0]} have no names, so they cannot be matched with those of another set. "
            "List them in a data.yaml or classes.txt there."
        )
    spellings: dict[str, str] = {}
    for path, reading in readings.items():
        known = {name.casefold(): name for name in spellings.values() if name not in reading.classes}
        for name in reading.classes:
            if spellings.setdefault(name, known.get(name.casefold(), name)) != name:
                repairs.note("classes that an earlier set has in another letter case", f"{path}: {name}")
    return spellings


def _take_the_place(entry: Entry, replaced: list[Entry], repairs: Repairs) -> None:
    """An image that an earlier set has too takes the later labels. If either set holds it out, it stays held out."""
    for old in replaced:
        repairs.note("images that a later set has too, used with its labels", f"{old.source}, as {entry.source}")
        if old.split != "train":
            entry.split = old.split
        old.split = None
