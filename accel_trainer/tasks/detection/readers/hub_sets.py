"""A `datasets` set with an image and its boxes in each row: saved to disk, Parquet, an image folder, or on the hub."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from accel_trainer import Split, UsageError, named_split, stamp
from accel_trainer.hf.private import fingerprint_of
from accel_trainer.tasks.detection.config import ImagesConfig
from accel_trainer.tasks.detection.readers.entries import (
    ANGLE_FIELDS,
    UNKNOWN_ANGLE,
    UNLABELLED_SPLITS,
    Box,
    Entry,
    Reading,
    Repairs,
    class_name,
    distinct_names,
    is_set,
    is_turned,
    parse_numbers,
    to_corners,
)
from accel_trainer.tasks.detection.readers.folders import FileTree

SAVED_MARKERS = ("dataset_dict.json", "state.json")  # What `save_to_disk` writes.
BOX_FIELDS = ("bbox", "bboxes", "boxes", "box")
CLASS_FIELDS = ("category", "categories", "category_id", "label", "labels", "class")
CROWD_FIELDS = ("iscrowd", "is_crowd", "crowd")
OPTIONAL_COLUMNS = ("image_id", "file_name")
METADATA_FILES = ("metadata.jsonl", "metadata.parquet")  # Beside the images of an image folder.
SNIFFED_BYTES = 2**20
SHOWN_ERROR_LENGTH = 300
_BOX_FIELD = re.compile(rf"\b({'|'.join(BOX_FIELDS)})\b")

FieldPath = tuple[str, ...]  # A column, and the keys within it.


@dataclass(frozen=True, eq=False)
class Row:
    """The source of an image in a table."""

    table: Any  # Of the image column alone, undecoded.
    index: int
    name: str

    def __str__(self) -> str:
        return f"{self.name}, row {self.index}"

    @property
    def cell(self) -> dict[str, Any]:
        """The image's `bytes`, or its `path`."""
        (cell,) = self.table[self.index].values()
        return cell or {}

    def read_bytes(self) -> bytes:
        cell = self.cell
        return cell.get("bytes") or Path(cell["path"]).read_bytes()

    def stamp(self) -> tuple[object, ...]:
        """What changes when the image does. The first row stands for the table's own files."""
        files = []
        if self.index == 0:
            files += [Path(file["filename"]) for file in self.table.cache_files]
        cell = self.cell
        if not cell.get("bytes"):
            files.append(Path(cell.get("path") or ""))
        return fingerprint_of(self.table), self.index, *map(stamp, files)


class _Schema(NamedTuple):
    image_column: str
    boxes: FieldPath
    labels: FieldPath
    classes: list[str]  # Those that a ClassLabel declares, if it is one.
    crowds: FieldPath | None
    angles: FieldPath | None
    unused: list[str]


def holds_table(tree: FileTree, doubtful_too: bool = False) -> bool:
    """Whether the files are a `datasets` set.

    A state.json, a metadata.jsonl or a Parquet file alone is doubtful: other programs leave those beside their labels.
    """
    files = [file for file in tree.files if file.name in METADATA_FILES or file.suffix.lower() == ".parquet"]
    if doubtful_too:
        return bool(files) or any(file.name in SAVED_MARKERS for file in tree.files)
    return _was_saved(tree) or any(map(_names_boxes, files))


def _was_saved(tree: FileTree) -> bool:
    has_state = (tree.root / "state.json").exists() and bool(tree.with_suffix(".arrow"))
    return has_state or (tree.root / "dataset_dict.json").exists()


def _names_boxes(file: Path) -> bool:
    import pyarrow.parquet

    try:
        if file.suffix.lower() == ".parquet":
            return _BOX_FIELD.search(str(pyarrow.parquet.read_schema(file))) is not None
        with file.open(errors="replace") as text:
            return _BOX_FIELD.search(text.read(SNIFFED_BYTES)) is not None
    except (OSError, ValueError):
        return False


def read_table(name: str, tree: FileTree | None, config: ImagesConfig, repairs: Repairs) -> Reading:
    """Read the set in `tree` or, without one, the set of that name on the hub."""
    reading = Reading(f"a `datasets` set with {config.box_format} boxes", classes=[], entries=[])
    for part_name, table in _load_parts(name, tree, config.subset).items():
        _add_part(reading, table, named_split(part_name), f"{name} [{part_name}]", config.box_format, repairs)
    return reading


def _load_parts(name: str, tree: FileTree | None, subset: str | None) -> dict[str, Any]:
    import datasets

    datasets.disable_progress_bars()
    try:
        if tree is None or subset is not None:
            loaded = datasets.load_dataset(name, subset)
        elif _was_saved(tree):
            loaded = datasets.load_from_disk(str(tree.root))
        elif parquet := _parquet_files_by_split(tree):
            loaded = datasets.load_dataset("parquet", data_files=parquet)
        else:
            loaded = datasets.load_dataset("imagefolder", data_dir=str(tree.root))
    except Exception as error:  # Each loader and the hub's client have errors of their own.
        subject = f"{name} does not exist here, and" if tree is None else name
        cause = str(error).strip()[:SHOWN_ERROR_LENGTH]
        if "Config name is missing" in cause:
            raise UsageError(f"{name} has several configurations. Choose one with --data.subset. {cause}") from None
        raise UsageError(f"{subject} cannot be loaded by `datasets`: {cause}") from None
    return loaded if isinstance(loaded, dict) else {"all": loaded}


def _parquet_files_by_split(tree: FileTree) -> dict[str, list[str]]:
    files: dict[str, list[str]] = defaultdict(list)
    tables = [file for file in tree.with_suffix(".parquet") if file.name not in METADATA_FILES]
    has_metadata = any(file.name in METADATA_FILES and _names_boxes(file) for file in tree.files)
    for file in list(filter(_names_boxes, tables)) or ([] if has_metadata else tables):
        split = named_split(file.stem) or tree.split_of(file) or "train"
        files[split].append(str(file))
    return dict(files)


def _add_part(reading: Reading, table: Any, split: Split | None, place: str, box_format: str, repairs: Repairs) -> None:
    import datasets

    schema = _schema(table, place)
    images = table.select_columns([schema.image_column]).cast_column(schema.image_column, datasets.Image(decode=False))
    fields = [schema.boxes, schema.labels, schema.crowds, schema.angles]
    columns = {field[0] for field in fields if field} | (set(OPTIONAL_COLUMNS) & set(table.column_names))
    if schema.unused:
        repairs.note("fields that are not used", f"{place}: {', '.join(schema.unused)}")

    entries = []
    labels_seen: set[Any] = set()
    for index, row in enumerate(table.select_columns(sorted(columns))):
        source = Row(images, index, place)
        file_name = row.get("file_name") or Path(source.cell.get("path") or str(index)).name
        entry = Entry(source, file_name, split, image_id=row.get("image_id"))
        labels_seen |= _add_boxes(entry, row, schema, box_format)
        for box in entry.boxes:
            if box.crowd:
                repairs.note("crowd boxes in a table, neither objects nor background", entry.place(box.where))
        entries.append(entry)

    if split == "test" and not any(entry.boxes for entry in entries):
        repairs.note(UNLABELLED_SPLITS, place)
        return
    reading.classes += schema.classes or [_undeclared_class(label) for label in sorted(labels_seen)]
    reading.entries += entries


def _add_boxes(entry: Entry, row: dict[str, Any], schema: _Schema, box_format: str) -> set[Any]:
    """Add a row's boxes to its entry, and return their labels as the table has them."""
    try:
        boxes = [to_corners(parse_numbers(box), box_format) for box in _values(row, schema.boxes)]
        crowds = (schema.crowds and _values(row, schema.crowds)) or [0] * len(boxes)
        objects = list(zip(boxes, _values(row, schema.labels), crowds, strict=True))
    except (ValueError, TypeError):
        entry.problems.append(f"{entry.source}: each object needs one class, and a box of four numbers.")
        return set()

    if schema.angles and any(map(is_turned, _values(row, schema.angles))):
        entry.problems.append(f"{entry.source}: {UNKNOWN_ANGLE.format('.'.join(schema.angles))}")
        return set()

    labels = set()
    for number, (corners, label, crowd) in enumerate(objects):
        where = f"object {number}"
        if label is None or (schema.classes and not 0 <= label < len(schema.classes)):
            entry.problems.append(f"{entry.place(where)}: class {label} is outside the list.")
            continue
        name = schema.classes[label] if schema.classes else _undeclared_class(label)
        entry.boxes.append(Box(name, corners, where, is_set(crowd)))
        labels.add(label)
    return labels


def _undeclared_class(label: object) -> str:
    return class_name(label) if isinstance(label, str) else f"class {label}"


def _schema(table: Any, place: str) -> _Schema:
    import datasets

    image_columns = [column for column, feature in table.features.items() if isinstance(feature, datasets.Image)]
    fields = _leaf_fields(dict(table.features))
    boxes = _find_field(fields, BOX_FIELDS)
    labels = _find_field(fields, CLASS_FIELDS)
    if not image_columns or boxes is None or labels is None:
        present = ", ".join(".".join(path) for path in fields)
        raise UsageError(
            f"{place} needs an image column, boxes in `bbox` and classes in `category` or `label`, perhaps under "
            f"`objects`. It has {present}."
        )
    names = [class_name(name) for name in getattr(fields[labels], "names", ())]
    of_objects = {path: feature for path, feature in fields.items() if _is_beside(path, boxes, table)}
    crowds = _find_field(of_objects, CROWD_FIELDS)
    angles = _find_field(of_objects, ANGLE_FIELDS)
    used = [(image_columns[0],), boxes, labels, crowds, angles, *((column,) for column in OPTIONAL_COLUMNS)]
    unused = [".".join(path) for path in fields if path not in used]
    classes = distinct_names(names, range(len(names)), place)
    return _Schema(image_columns[0], boxes, labels, classes, crowds, angles, unused)


def _is_beside(path: FieldPath, boxes: FieldPath, table: Any) -> bool:
    """Whether the field at `path` has a value for each box, and not one for the image."""
    if len(boxes) > 1:
        return path[0] == boxes[0]
    return hasattr(table.features[path[0]], "feature")


def _leaf_fields(feature: Any, path: FieldPath = ()) -> dict[FieldPath, Any]:
    """The innermost features by their paths, looking through lists."""
    while hasattr(feature, "feature"):
        feature = feature.feature
    if not isinstance(feature, dict):
        return {path: feature}
    leaves: dict[FieldPath, Any] = {}
    for key, inner in feature.items():
        leaves |= _leaf_fields(inner, (*path, key))
    return leaves


def _find_field(fields: dict[FieldPath, Any], names: tuple[str, ...]) -> FieldPath | None:
    """The field that has the earliest of these names."""
    for name in names:
        for path in fields:
            if path[-1] == name:
                return path
    return None


def _values(row: dict[str, Any], path: FieldPath) -> list[Any]:
    """A field's value for each object. Objects are stored as a list of mappings or as a mapping of lists."""
    value: Any = row
    for key in path:
        if isinstance(value, list):
            value = [item[key] for item in value]
        elif value:
            value = value.get(key)
    return value or []
