"""A `datasets` set with an image and its boxes in each row: saved to disk, Parquet, an image folder, or on the hub."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accel_trainer import UsageError, named_split, stamp
from accel_trainer.tasks.detection.readers.entries import (
    Box,
    Entry,
    Findings,
    Reading,
    class_name,
    distinct,
    numbers,
    to_corners,
)
from accel_trainer.tasks.detection.readers.layout import Layout

SAVED = ("dataset_dict.json", "state.json")
BOX_FIELDS = ("bbox", "bboxes", "boxes", "box")
CLASS_FIELDS = ("category", "categories", "category_id", "label", "labels", "class")


@dataclass(frozen=True, eq=False)
class Row:
    table: Any  # Of the image column alone, undecoded.
    index: int
    name: str

    def __str__(self) -> str:
        return f"{self.name}, row {self.index}"

    @property
    def cell(self) -> dict[str, Any]:
        return next(iter(self.table[self.index].values())) or {}

    def read_bytes(self) -> bytes:
        cell = self.cell
        return cell.get("bytes") or Path(cell["path"]).read_bytes()

    def stamp(self) -> tuple[object, ...]:
        files = [Path(file["filename"]) for file in self.table.cache_files] if self.index == 0 else []
        linked = [] if (cell := self.cell).get("bytes") else [Path(cell.get("path") or "")]
        return self.table._fingerprint, self.index, *map(stamp, files + linked)


def holds_table(layout: Layout) -> bool:
    described = any(file.name in (*SAVED, "metadata.jsonl") for file in layout.files)
    return described or bool(layout.ending(".parquet"))


def read_table(name: str, layout: Layout | None, box_format: str, findings: Findings) -> Reading:
    """`layout` is None for a name on the hub."""
    classes: dict[str, None] = {}
    entries = []
    for part, table in _load(name, layout).items():
        split = named_split(part)
        names, found = _read_part(table, f"{name} [{part}]", box_format)
        if split == "test" and not any(entry.boxes for entry in found):
            findings.note("splits that have no labels, left out", f"{name} [{part}]")
            continue
        classes |= dict.fromkeys(names)
        for entry in found:
            entry.split = split
        entries += found
    return Reading(f"a `datasets` set with {box_format} boxes", list(classes), entries)


def _load(name: str, layout: Layout | None) -> dict[str, Any]:
    import datasets

    datasets.disable_progress_bars()
    try:
        if layout is None:
            loaded = datasets.load_dataset(name)
        elif any((layout.root / marker).exists() for marker in SAVED):
            loaded = datasets.load_from_disk(str(layout.root))
        elif files := layout.ending(".parquet"):
            parts: dict[str, list[str]] = {}
            for file in files:
                parts.setdefault(named_split(file.stem) or layout.split(file) or "train", []).append(str(file))
            loaded = datasets.load_dataset("parquet", data_files=parts)
        else:
            loaded = datasets.load_dataset("imagefolder", data_dir=str(layout.root))
    except Exception as error:  # Each loader and the hub's client have errors of their own.
        missing = "does not exist here, and " * (layout is None)
        raise UsageError(f"{name} {missing}cannot be loaded by `datasets`: {str(error).strip()[:300]}") from None
    return loaded if isinstance(loaded, dict) else {"all": loaded}


def _read_part(table: Any, name: str, box_format: str) -> tuple[list[str], list[Entry]]:
    import datasets

    pictures = [column for column, feature in table.features.items() if isinstance(feature, datasets.Image)]
    fields = _fields(dict(table.features))
    box_path, class_path = (
        next((path for wanted in choices for path in fields if path[-1] == wanted), None)
        for choices in (BOX_FIELDS, CLASS_FIELDS)
    )
    if not pictures or box_path is None or class_path is None:
        raise UsageError(
            f"{name} needs an image column, boxes in `bbox` and classes in `category` or `label`, perhaps under "
            f"`objects`. It has {', '.join('.'.join(path) for path in fields)}."
        )
    declared = [class_name(text) for text in getattr(fields[class_path], "names", ())]
    declared = distinct(declared, range(len(declared)), name)
    images = table.select_columns(pictures[:1]).cast_column(pictures[0], datasets.Image(decode=False))

    entries, seen = [], set()
    columns = {box_path[0], class_path[0], *({"image_id", "file_name"} & set(table.column_names))}
    for index, row in enumerate(table.select_columns(sorted(columns))):
        source = Row(images, index, name)
        file_name = row.get("file_name") or Path(source.cell.get("path") or f"{index}").name
        entries.append(entry := Entry(source, file_name, None, image_id=row.get("image_id")))
        try:
            pairs = list(zip(_values(row, box_path), _values(row, class_path), strict=True))
            corners = [to_corners(numbers(box), box_format) for box, _ in pairs]
        except (ValueError, TypeError):
            entry.problems.append(f"{source}: each object needs one class, and a box of four numbers.")
            continue
        for number, ((_, label), box) in enumerate(zip(pairs, corners, strict=True)):
            if label is None or (declared and not 0 <= label < len(declared)):
                entry.problems.append(f"{source}, object {number}: class {label} is outside the list.")
            else:
                seen.add(label)
                entry.boxes.append(Box(declared[label] if declared else _named(label), box, f"object {number}"))
    return declared or [_named(label) for label in sorted(seen)], entries


def _named(label: object) -> str:
    return class_name(label) if isinstance(label, str) else f"class {label}"


def _fields(feature: Any, path: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    """The leaves, by their path. Lists are seen through."""
    while hasattr(feature, "feature"):
        feature = feature.feature
    if not isinstance(feature, dict):
        return {path: feature}
    return {found: leaf for key, inner in feature.items() for found, leaf in _fields(inner, (*path, key)).items()}


def _values(value: Any, path: tuple[str, ...]) -> list[Any]:
    """Objects are stored as a mapping of lists or as a list of mappings."""
    for key in path:
        value = [item[key] for item in value] if isinstance(value, list) else (value or {}).get(key)
    return value or []
