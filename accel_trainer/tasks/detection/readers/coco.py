"""COCO: one JSON file for a split, or for everything."""

from pathlib import Path
from typing import Any

from accel_trainer import Split, UsageError, named_split, read_json
from accel_trainer.tasks.detection.readers.entries import (
    Box,
    Entry,
    Findings,
    Reading,
    around,
    class_name,
    distinct,
    numbers,
    to_corners,
)
from accel_trainer.tasks.detection.readers.layout import Layout, fold

MAX_BYTES = 2 * 2**30
SNIFFED_BYTES = 2**16


def annotation_files(layout: Layout) -> list[Path]:
    """Those that look like COCO's. Beside `instances` files, its captions and keypoints are passed over."""
    files = layout.ending(".json")
    return [file for file in files if fold(file.name).startswith("instances")] or list(filter(_looks_like_coco, files))


def _looks_like_coco(file: Path) -> bool:
    try:
        with file.open("rb") as raw:
            head = raw.read(SNIFFED_BYTES).replace(b"\0", b"")
    except OSError:
        return False
    return any(key in head for key in (b'"images"', b'"annotations"', b'"categories"'))


def read_coco(layout: Layout, files: list[Path], findings: Findings) -> Reading:
    splits = {file: (named_split(file.stem) or layout.split(file)) if len(files) > 1 else None for file in files}
    classes: dict[str, int] = {}
    entries: list[Entry] = []
    seen: dict[tuple[object, Split | None], Path] = {}
    for file, split in splits.items():
        if split is None and "train" in splits.values():
            findings.note("annotation files of no split, left out", file)
            continue
        document = read_json(file, MAX_BYTES)
        if not document.get("annotations") and (split == "test" or "images" not in document) and len(files) > 1:
            findings.note("annotation files without annotations, left out", file)
            continue
        try:
            names, found = _read_document(document, file, layout, split, findings)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            lacking = f"an entry lacks {error}" if isinstance(error, KeyError) else "an entry has the wrong type"
            raise UsageError(
                f"{file} is not COCO JSON: {lacking}. It needs `images` (id, file_name), `categories` (id, name) "
                "and `annotations` (image_id, category_id, bbox)."
            ) from None
        for entry in found:
            if (other := seen.setdefault((entry.source, split), file)) != file:
                raise UsageError(f"{other} and {file} both label {entry.source}. Give one of them as --data.path.")
        classes, entries = names | classes, entries + found
    return Reading("COCO JSON", sorted(classes, key=classes.__getitem__), entries)


def _read_document(
    document: dict[str, Any], file: Path, layout: Layout, split: Split | None, findings: Findings
) -> tuple[dict[str, int], list[Entry]]:
    annotations = document["annotations"]
    names = _categories(document["categories"], {_id(item["category_id"]) for item in annotations}, file)
    ids = {name: number for number, name in names.items()}
    entries: dict[int | str, Entry | None] = {}
    for item in document["images"]:
        written, image_id = item.get("file_name") or item["coco_url"], _id(item["id"])
        if image_id in entries:
            raise UsageError(f"{file}: two images have the id {image_id}, so their boxes cannot be told apart.")
        if (image := layout.find(written, file, split or layout.split(file))) is None:
            findings.note("labelled images that do not exist, left out", f"{file}: {written}")
            entries[image_id] = None
            continue
        width, height = numbers([item.get("width") or 0, item.get("height") or 0])
        entries[image_id] = Entry(
            image, written, split or layout.split(image), file, [], False, (width, height), image_id, ids
        )
    if entries and not any(entries.values()):
        raise UsageError(f"None of the images in {file}, such as {written}, is under {layout.root}.")

    for index, item in enumerate(annotations):
        where, image_id, category = f"annotation {item.get('id', index)}", _id(item["image_id"]), item["category_id"]
        if image_id not in entries:
            findings.note("boxes of an image that is not listed, left out", f"{file}, {where}")
        elif (entry := entries[image_id]) is None:
            continue
        elif _id(category) not in names:
            entry.problems.append(f"{entry.place(where)}: category {category} is outside the list of categories.")
        else:
            _add_box(entry, item, names[int(category)], where, findings)
    return ids, [entry for entry in entries.values() if entry is not None]


def _id(value: Any) -> int | str:
    """7, 7.0 and "7" are the same id."""
    if isinstance(value, str) and not value.strip().isdecimal():
        return value
    return int(value)


def _categories(items: list[Any], used: set[int | str], file: Path) -> dict[int, str]:
    names = {int(item["id"]): class_name(item["name"]) for item in items}
    if len(names) < len({(int(item["id"]), class_name(item["name"])) for item in items}):
        raise UsageError(f"{file}: two categories have the same id. Give each its own.")
    # Roboflow adds a parent category without boxes, which may have the name of its only child.
    in_use = {name for number, name in names.items() if number in used}
    ids = sorted(number for number, name in names.items() if number in used or name not in in_use)
    return dict(zip(ids, distinct([names[number] for number in ids], ids, file), strict=True))


def _add_box(entry: Entry, item: dict[str, Any], name: str, where: str, findings: Findings) -> None:
    try:
        if item.get("bbox"):
            corners = to_corners(numbers(item["bbox"]), "xywh")
        else:
            corners = around(numbers(value for polygon in item.get("segmentation") or () for value in polygon))
            findings.note("polygons, replaced by their boxes", entry.place(where))
        (area,) = numbers([item.get("area") or 0])
    except (ValueError, TypeError):
        entry.problems.append(f"{entry.place(where)}: `bbox` should be four numbers: x, y, width and height.")
    else:
        entry.boxes.append(Box(name, corners, where, item.get("iscrowd") in (1, "1"), area or None))
