"""The tables that are printed: the data before training, and the results by class after it."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from accel_trainer import SPLITS
from accel_trainer.tasks.detection.data.samples import LabelledImages
from accel_trainer.tasks.detection.readers.findings import Findings, listed

SHOWN_CLASSES = 100


def describe(source: str, data: LabelledImages, findings: Findings, brief: bool) -> str:
    splits = [split for split in SPLITS if split in data.splits]
    rows: dict[int, list[str]] = {label: [] for label in range(len(data.classes))}
    totals, empty, crowds = [], [], []
    for samples in map(data.splits.__getitem__, splits):
        objects = [sample.labels[~sample.crowd] for sample in samples]
        boxes, images = (
            np.bincount(np.concatenate(labels), minlength=len(rows))
            for labels in (objects, [np.unique(labels) for labels in objects])
        )
        for label, cells in rows.items():
            cells.append(f"{images[label]:,} / {boxes[label]:,}")
        totals.append(f"{len(samples):,} / {boxes.sum():,}")
        empty.append(sum(not len(sample.boxes) for sample in samples))
        crowds.append(sum(sample.crowd.sum() for sample in samples))

    line = functools.partial(_line, data.classes)
    table = [line("images / boxes", list(splits)), line("all", totals)]
    table += [
        line(label, [f"{count:,}" for count in counts])
        for label, counts in (("without objects", empty), ("crowd boxes", crowds))
        if any(counts)
    ]
    table += [line(data.classes[label], cells) for label, cells in rows.items()]
    notes = dict(findings.places)
    if splits[0] == "train" and (unused := [data.classes[label] for label, c in rows.items() if c[0] == "0 / 0"]):
        notes["classes with no training boxes, which cannot be learnt"] = unused
    return f"Data: {source}{listed(table, SHOWN_CLASSES if brief else None)}" + "".join(
        f"\n  {kind} ({len(places):,}):{listed(places) if brief else listed(places, None)}"
        for kind, places in notes.items()
    )


def by_class(classes: Sequence[str], scores: Mapping[str, float]) -> str:
    columns = [f"{split}/{name}" for split in SPLITS for name in ("ap", "ap50") if f"{split}/{name}" in scores]
    rows = {
        name: [f"{scores[key]:.3f}" if (key := f"{column}/{name}") in scores else "-" for column in columns]
        for name in classes
    }
    lines = [_line(classes, name, cells) for name, cells in [("", columns), *rows.items()] if set(cells) != {"-"}]
    return listed(lines, SHOWN_CLASSES)


def _line(classes: Sequence[str], label: str, cells: Sequence[str]) -> str:
    return f"{label:<{max(16, *map(len, classes))}}" + "".join(f"{cell:>18}" for cell in cells)
