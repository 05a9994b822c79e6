"""What is said of the data before training and under `inspect`, and the results by class after it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from accel_trainer import SPLITS, Inspection, text_table
from accel_trainer.tasks.detection.data.batches import ImageBatch, TrainingImages
from accel_trainer.tasks.detection.data.samples import Sample
from accel_trainer.tasks.detection.readers.entries import SHOWN_LINES, listed
from accel_trainer.tasks.detection.readers.loading import LoadedData
from accel_trainer.tasks.detection.scoring import pictures

SHOWN_TABLE_LINES = 100
SHOWN_PLACES = 3  # Of each kind of finding. The report's file has them all.
REPORT_FILE = "data_report.txt"
NO_FIGURE = "-"
TINY_SIDE = 8  # Pixels.
ABSENT_CLASSES = {
    "train": "classes with no training boxes, which cannot be learnt",
    "val": "classes with no validation boxes, which the validation AP leaves out",
    "test": "classes with no test boxes, which the test AP leaves out",
}


@dataclass
class _SplitCounts:
    images: int
    empty_images: int
    crowd_boxes: int
    images_by_class: NDArray[np.int64]
    boxes_by_class: NDArray[np.int64]  # Crowds apart.


def describe_data(data: LoadedData, brief: bool) -> str:
    """A table of the splits, and then what was repaired or left out."""
    classes = data.images.classes
    splits = data.images.splits
    counts = {split: _count(splits[split], len(classes)) for split in SPLITS if split in splits}
    table = text_table(["images / boxes", *counts], _count_rows(list(counts.values()), classes))

    notes = dict(data.repairs.places)
    limits = dict.fromkeys(ABSENT_CLASSES.values(), SHOWN_LINES)
    is_trained = counts["train"].boxes_by_class > 0 if "train" in counts else True
    for split, own in counts.items():
        is_absent = own.boxes_by_class == 0
        if split != "train":  # What training lacks has been named.
            is_absent &= is_trained
        absent = [classes[label] for label in np.flatnonzero(is_absent)]
        if absent:
            notes[ABSENT_CLASSES[split]] = absent

    text = f"Data: {data.source}"
    text += listed(table.splitlines(), SHOWN_TABLE_LINES if brief else None)
    for kind, places in notes.items():
        text += f"\n  {kind} ({len(places):,}):"
        text += listed(places, limits.get(kind, SHOWN_PLACES) if brief else None)
    if brief and any(len(places) > limits.get(kind, SHOWN_PLACES) for kind, places in notes.items()):
        text += f"\n  {REPORT_FILE} lists them all, in the run's folder or in that of `inspect --to`."
    return text


def in_full(data: LoadedData) -> bytes:
    return describe_data(data, brief=False).encode(errors="replace")


def _count(samples: Sequence[Sample], class_count: int) -> _SplitCounts:
    labels_by_image = [sample.labels[~sample.crowd] for sample in samples]
    classes_by_image = [np.unique(labels) for labels in labels_by_image]
    return _SplitCounts(
        images=len(samples),
        empty_images=sum(len(sample.boxes) == 0 for sample in samples),
        crowd_boxes=sum(int(sample.crowd.sum()) for sample in samples),
        images_by_class=np.bincount(np.concatenate(classes_by_image), minlength=class_count),
        boxes_by_class=np.bincount(np.concatenate(labels_by_image), minlength=class_count),
    )


def _count_rows(splits: Sequence[_SplitCounts], classes: Sequence[str]) -> list[list[str]]:
    totals = [f"{split.images:,} / {split.boxes_by_class.sum():,}" for split in splits]
    rows = [["all", *totals]]
    if any(split.empty_images for split in splits):
        rows.append(["without objects", *(f"{split.empty_images:,}" for split in splits)])
    if any(split.crowd_boxes for split in splits):
        rows.append(["crowd boxes", *(f"{split.crowd_boxes:,}" for split in splits)])
    for label, name in enumerate(classes):
        cells = [f"{split.images_by_class[label]:,} / {split.boxes_by_class[label]:,}" for split in splits]
        rows.append([name, *cells])
    return rows


def _describe_box_sizes(training: TrainingImages) -> str:
    resizing = training.cache.resizing
    sides = []
    for sample in training.samples:
        sizes = sample.boxes[:, 2:] - sample.boxes[:, :2]
        sides.append((sizes * resizing.scale_of(sample)).min(axis=1))
    shorter = np.concatenate(sides)
    return (
        f"At --data.size {resizing.longer_side}, a training box's shorter side has {np.median(shorter):.0f} pixels at "
        f"the median.\n{(shorter < TINY_SIDE).mean():.0%} have under {TINY_SIDE}, below which objects are hard to find."
    )


def scores_by_class(classes: Sequence[str], metrics: Mapping[str, float]) -> str:
    """A table of the metrics, with a row for each class that has any."""
    columns = [f"{split}/{metric}" for split in SPLITS for metric in ("ap", "ap50")]
    final_split = "test" if "test/f1" in metrics else "val"
    columns += [f"{final_split}/{metric}" for metric in ("precision", "recall", "f1")]
    columns = [column for column in columns if column in metrics]
    rows = []
    for name in classes:
        scores = [metrics.get(f"{column}/{name}") for column in columns]
        if any(score is not None for score in scores):
            cells = [NO_FIGURE if score is None else f"{score:.3f}" for score in scores]
            rows.append([name, *cells])
    return listed(text_table(["", *columns], rows).splitlines(), SHOWN_TABLE_LINES)


def inspection(data: LoadedData, training: TrainingImages, examples: int) -> Inspection:
    """What `accel-trainer inspect` shows: the data report, and some training examples as the model gets them."""
    classes = data.images.classes
    splits = data.images.splits
    sections = {"Data report": describe_data(data, brief=True), "Sizes": _describe_box_sizes(training)}
    if examples:
        title = f"An augmented batch, {training.frame.width}x{training.frame.height}"
        sections[title] = _describe_batch(training.preview(examples), training, classes)
    facts = {
        "images": {split: len(samples) for split, samples in splits.items()},
        "boxes": {split: sum(int((~each.crowd).sum()) for each in samples) for split, samples in splits.items()},
        "classes": classes,
        "source": data.source,
        "findings": {kind: len(places) for kind, places in data.repairs.places.items()},
    }
    files = {
        "training_batch.png": lambda: pictures.training_batch(training, classes),
        REPORT_FILE: lambda: in_full(data),
    }
    return Inspection(sections, facts, files)


def _describe_batch(batch: ImageBatch, training: TrainingImages, classes: Sequence[str]) -> str:
    rows = []
    targets = batch.targets
    for row, index in enumerate(batch.indices.tolist()):
        counts = Counter(classes[label] for label in targets.labels[row, targets.real[row]].tolist())
        objects = ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "none"
        rows.append([training.samples[index].name, int(targets.ignored[row].sum()), objects])
    return text_table(["image", "ignored", "objects, with those of a mosaic's other images"], rows)
