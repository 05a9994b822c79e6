"""A `datasets` set with an image and its boxes in each row: saved to disk, Parquet, an image folder, or on the hub."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from accel_trainer import UsageError, named_split, stamp
from accel_trainer.tasks.detection.readers.entries import (
    Box,
    Entry,
    Reading,
    class_name,
    distinct_names,
    parse_numbers,
    to_corners,
)
from accel_trainer.tasks.detection.readers.findings import Findings
from accel_trainer.tasks.detection.readers.layout import Layout

SAVED_MARKERS = ("dataset_dict.json", "state.json")  # What `save_to_disk` writes.
BOX_FIELDS = ("bbox", "bboxes", "boxes", "box")
CLASS_FIELDS = ("category", "categories", "category_id", "label", "labels", "class")
SHOWN_ERROR_LENGTH = 300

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
        fingerprint = self.table._fingerprint  # noqa: SLF001 (`datasets` has no public name for it)
        return fingerprint, self.index, *map(stamp, files)


class _Schema(NamedTuple):
    image_column: str
    boxes: FieldPath
    labels: FieldPath
    classes: list[str]  # Those that a ClassLabel declares, if it is one.


class _Part(NamedTuple):
    classes: list[str]
    entries: list[Entry]


def holds_table(layout: Layout) -> bool:
    if any(file.name in SAVED_MARKERS or file.name == "metadata.jsonl" for file in layout.files):
        return True
    return bool(layout.with_suffix(".parquet"))


def read_table(name: str, layout: Layout | None, box_format: str, findings: Findings) -> Reading:
    """`layout` is None for a name on the hub."""
    classes: list[str] = []
    entries = []
    for part_name, table in _load_parts(name, layout).items():
        split = named_split(part_name)
        place = f"{name} [{part_name}]"
        part = _read_part(table, place, box_format)
        if split == "test" and not any(entry.boxes for entry in part.entries):
            findings.note("splits that have no labels, left out", place)
            continue
        for entry in part.entries:
            entry.split = split
        classes += part.classes
        entries += part.entries
    return Reading(f"a `datasets` set with {box_format} boxes", list(dict.fromkeys(classes)), entries)


def _load_parts(name: str, layout: Layout | None) -> dict[str, Any]:
    import datasets

    datasets.disable_progress_bars()
    try:
        if layout is None:
            loaded = datasets.load_dataset(name)
        elif any((layout.root / marker).exists() for marker in SAVED_MARKERS):
            loaded = datasets.load_from_disk(str(layout.root))
        elif parquet := _parquet_files_by_split(layout):
            loaded = datasets.load_dataset("parquet", data_files=parquet)
        else:
            loaded = datasets.load_dataset("imagefolder", data_dir=str(layout.root))
    except Exception as error:  # Each loader and the hub's client have errors of their own.
        subject = f"{name} does not exist here, and" if layout is None else name
        cause = str(error).strip()[:SHOWN_ERROR_LENGTH]
        raise UsageError(f"{subject} cannot be loaded by `datasets`: {cause}") from None
    return loaded if isinstance(loaded, dict) else {"all": loaded}


def _parquet_files_by_split(layout: Layout) -> dict[str, list[str]]:
    files: dict[str, list[str]] = defaultdict(list)
    for file in layout.with_suffix(".parquet"):
        split = named_split(file.stem) or layout.split_of(file) or "train"
        files[split].append(str(file))
    return dict(files)


def _read_part(table: Any, place: str, box_format: str) -> _Part:
    import datasets

    schema = _schema(table, place)
    images = table.select_columns([schema.image_column]).cast_column(schema.image_column, datasets.Image(decode=False))
    optional_columns = {"image_id", "file_name"} & set(table.column_names)
    columns = {schema.boxes[0], schema.labels[0]} | optional_columns

    entries = []
    labels_seen: set[Any] = set()
    for index, row in enumerate(table.select_columns(sorted(columns))):
        source = Row(images, index, place)
        file_name = row.get("file_name") or Path(source.cell.get("path") or str(index)).name
        entry = Entry(source, file_name, image_id=row.get("image_id"))
        labels_seen |= _add_boxes(entry, row, schema, box_format)
        entries.append(entry)
    classes = schema.classes or [_undeclared_class(label) for label in sorted(labels_seen)]
    return _Part(classes, entries)


def _add_boxes(entry: Entry, row: dict[str, Any], schema: _Schema, box_format: str) -> set[Any]:
    """Returns the labels of the boxes that were added, as the table has them."""
    try:
        boxes = [to_corners(parse_numbers(box), box_format) for box in _values(row, schema.boxes)]
        objects = list(zip(boxes, _values(row, schema.labels), strict=True))
    except (ValueError, TypeError):
        entry.problems.append(f"{entry.source}: each object needs one class, and a box of four numbers.")
        return set()

    labels = set()
    for number, (corners, label) in enumerate(objects):
        where = f"object {number}"
        if label is None or (schema.classes and not 0 <= label < len(schema.classes)):
            entry.problems.append(f"{entry.place(where)}: class {label} is outside the list.")
            continue
        name = schema.classes[label] if schema.classes else _undeclared_class(label)
        entry.boxes.append(Box(name, corners, where))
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
    return _Schema(image_columns[0], boxes, labels, distinct_names(names, range(len(names)), place))


def _leaf_fields(feature: Any, path: FieldPath = ()) -> dict[FieldPath, Any]:
    """Lists are seen through."""
    while hasattr(feature, "feature"):
        feature = feature.feature
    if not isinstance(feature, dict):
        return {path: feature}
    leaves: dict[FieldPath, Any] = {}
    for key, inner in feature.items():
        leaves |= _leaf_fields(inner, (*path, key))
    return leaves


def _find_field(fields: dict[FieldPath, Any], names: tuple[str, ...]) -> FieldPath | None:
    """Earlier names are preferred."""
    for name in names:
        for path in fields:
            if path[-1] == name:
                return path
    return None


def _values(row: dict[str, Any], path: FieldPath) -> list[Any]:
    """One for each object. Objects are stored as a list of mappings or as a mapping of lists."""
    value: Any = row
    for key in path:
        if isinstance(value, list):
            value = [item[key] for item in value]
        elif value:
            value = value.get(key)
    return value or []
