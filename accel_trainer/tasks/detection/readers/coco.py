"""COCO: one JSON file for a split, or for everything."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from accel_trainer import Split, UsageError, named_split, read_json
from accel_trainer.tasks.detection.data.samples import Source
from accel_trainer.tasks.detection.readers.entries import (
    ANGLE_FIELDS,
    NAMESAKES,
    POLYGONS,
    UNKNOWN_ANGLE,
    Box,
    Entry,
    Reading,
    Repairs,
    bounding_box,
    class_name,
    distinct_names,
    is_set,
    is_turned,
    parse_numbers,
    to_corners,
)
from accel_trainer.tasks.detection.readers.folders import FileTree, fold

MAX_BYTES = 2 * 2**30
SNIFFED_BYTES = 2**16
_LIST_OF_RECORDS = re.compile(rb'"(images|annotations)"\s*:\s*\[\s*\{')
_KEY = re.compile(rb'"(images|annotations|categories)"')

Id = int | str
EntriesById = dict[Id, Entry | None]  # None for an image that does not exist.


class _Contents(NamedTuple):
    category_ids: dict[str, int]
    entries: list[Entry]


def holds_coco(tree: FileTree, doubtful_too: bool = False) -> bool:
    return bool(annotation_files(tree, doubtful_too))


def annotation_files(tree: FileTree, doubtful_too: bool = False) -> list[Path]:
    """The files that look like COCO's. Beside `instances` files, its captions and keypoints are passed over."""
    files = [file for file in tree.with_suffix(".json") if _looks_like_coco(file, doubtful_too)]
    return [file for file in files if fold(file.name).startswith("instances")] or files


def _looks_like_coco(file: Path, doubtful_too: bool) -> bool:
    """Whether a file begins like COCO's.

    A short one that only lists categories, or counts images, is doubtful: it stands beside labels of many kinds.
    """
    try:
        with file.open("rb") as raw:
            head = raw.read(SNIFFED_BYTES)
    except OSError:
        return False
    is_long = len(head) == SNIFFED_BYTES
    head = head.replace(b"\0", b"")  # So that UTF-16 matches too.
    if doubtful_too or is_long:
        return fold(file.name).startswith("instances") or _KEY.search(head) is not None
    return _LIST_OF_RECORDS.search(head) is not None


def read_coco(tree: FileTree, files: list[Path], repairs: Repairs) -> Reading:
    several = len(files) > 1
    splits: dict[Path, Split | None] = dict.fromkeys(files)
    if several:
        splits = {file: named_split(file.stem) or tree.split_of(file) for file in files}

    category_ids: dict[str, int] = {}
    entries: list[Entry] = []
    labelled_by: dict[tuple[Source, Split | None], Path] = {}
    for file, split in splits.items():
        if split is None and "train" in splits.values():
            repairs.note("annotation files of no split, left out", file)
            continue
        document = read_json(file, MAX_BYTES)
        may_be_unlabelled = several and (split == "test" or "images" not in document)
        if may_be_unlabelled and not document.get("annotations"):
            repairs.note("annotation files without annotations, left out", file)
            continue
        contents = _read_document(document, file, tree, split, repairs)
        for entry in contents.entries:
            other = labelled_by.setdefault((entry.source, split), file)
            if other != file:
                raise UsageError(f"{other} and {file} both label {entry.source}. Give one of them as --data.path.")
        category_ids = contents.category_ids | category_ids  # Where files disagree, the first one's id orders a class.
        entries += contents.entries
    classes = sorted(category_ids, key=lambda name: category_ids[name])
    return Reading("COCO JSON", classes, entries)


def _read_document(
    document: dict[str, Any], file: Path, tree: FileTree, split: Split | None, repairs: Repairs
) -> _Contents:
    try:
        annotations = document["annotations"]
        names = _category_names(document["categories"], annotations, file, repairs)
        by_id = _read_images(document["images"], file, tree, split, repairs)
        _read_annotations(annotations, by_id, names, file, repairs)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"an entry lacks {error}" if isinstance(error, KeyError) else "an entry has the wrong type"
        raise UsageError(
            f"{file} is not COCO JSON: {cause}. It needs `images` (id, file_name), `categories` (id, name) "
            "and `annotations` (image_id, category_id, bbox)."
        ) from None

    category_ids = {name: number for number, name in names.items()}
    entries = [entry for entry in by_id.values() if entry is not None]
    for entry in entries:
        entry.category_ids = category_ids
    return _Contents(category_ids, entries)


def _id(value: Any) -> Id:
    """An id in the form in which it is compared: 7, 7.0 and "7" are the same."""
    if isinstance(value, str) and not value.strip().isdecimal():
        return value
    return int(value)


def _category_names(categories: list[Any], annotations: list[Any], file: Path, repairs: Repairs) -> dict[int, str]:
    used_ids = {_id(annotation["category_id"]) for annotation in annotations}
    pairs = [(int(category["id"]), class_name(category["name"])) for category in categories]
    names = dict(pairs)
    if len(names) < len(set(pairs)):
        raise UsageError(f"{file}: two categories have the same id. Give each its own.")
    for number in [number for number, name in names.items() if not name]:
        repairs.note("classes without a name, named by number", f"{file}, category {number}")
        names[number] = f"class {number}"
    # Roboflow adds a parent category without boxes, which may have the name of its only child.
    used_names = {name for number, name in names.items() if number in used_ids}
    ids = sorted(number for number, name in names.items() if number in used_ids or name not in used_names)
    distinct = distinct_names([names[number] for number in ids], ids, file)
    return dict(zip(ids, distinct, strict=True))


def _read_images(images: list[Any], file: Path, tree: FileTree, split: Split | None, repairs: Repairs) -> EntriesById:
    by_id: EntriesById = {}
    file_split = split or tree.split_of(file)
    for image in images:
        written = image.get("file_name") or image["coco_url"]
        image_id = _id(image["id"])
        if image_id in by_id:
            raise UsageError(f"{file}: two images have the id {image_id}, so their boxes cannot be told apart.")
        path = tree.find_image(written, file, file_split)
        if path is None:
            has_namesake = tree.has_namesake(written, file_split)
            kind = NAMESAKES if has_namesake else "labelled images that do not exist, left out"
            repairs.note(kind, f"{file}: {written}")
            by_id[image_id] = None
            continue
        width, height = parse_numbers([image.get("width") or 0, image.get("height") or 0])
        by_id[image_id] = Entry(
            source=path,
            name=written,
            split=split or tree.split_of(path),
            label_file=file,
            stated_size=(width, height),
            image_id=image_id,
        )
    if by_id and all(entry is None for entry in by_id.values()):
        raise UsageError(f"None of the images in {file}, such as {written}, is under {tree.root}.")
    return by_id


def _read_annotations(
    annotations: list[Any], by_id: EntriesById, names: dict[int, str], file: Path, repairs: Repairs
) -> None:
    for index, annotation in enumerate(annotations):
        where = f"annotation {annotation.get('id', index)}"
        image_id = _id(annotation["image_id"])
        if image_id not in by_id:
            repairs.note("boxes of an image that is not listed, left out", f"{file}, {where}")
            continue
        entry = by_id[image_id]
        if entry is None:
            continue
        category = annotation["category_id"]
        if _id(category) in names:
            _add_box(entry, annotation, names[int(category)], where, repairs)
        else:
            entry.problems.append(f"{entry.place(where)}: category {category} is outside the list of categories.")


def _add_box(entry: Entry, annotation: dict[str, Any], name: str, where: str, repairs: Repairs) -> None:
    attributes = annotation.get("attributes")
    attributes = attributes if isinstance(attributes, dict) else {}
    try:
        if annotation.get("bbox"):
            corners = to_corners(parse_numbers(annotation["bbox"]), "xywh")
            (degrees,) = parse_numbers([attributes.get("rotation") or 0])
        else:
            polygons = annotation.get("segmentation") or ()
            corners = bounding_box(parse_numbers(value for polygon in polygons for value in polygon))
            degrees = 0
            repairs.note(POLYGONS, entry.place(where))
        (area,) = parse_numbers([annotation.get("area") or 0])
    except (ValueError, TypeError):
        entry.problems.append(f"{entry.place(where)}: `bbox` should be four numbers: x, y, width and height.")
        return
    if angles := [field for field in ANGLE_FIELDS if annotation.get("bbox") and is_turned(annotation.get(field))]:
        entry.problems.append(f"{entry.place(where)}: {UNKNOWN_ANGLE.format(angles[0])}")
        return
    entry.boxes.append(Box(name, corners, where, is_set(annotation.get("iscrowd")), area or None, degrees))
