"""From what the label files say to samples: open each image once, and fit its boxes to it."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from accel_trainer import built_once, stamp
from accel_trainer.tasks.detection.data.images import Probe, probe
from accel_trainer.tasks.detection.data.samples import Floats, Sample
from accel_trainer.tasks.detection.readers.entries import Entry, Findings
from accel_trainer.tasks.detection.readers.tables import Row

PROBE_VERSION = 1
ROUNDING = 0.01  # Pixels past the border that are not worth a word.
CONVERTED = {"L": "greyscale", "LA": "alpha", "RGBA": "alpha", "I": "16-bit", "I;16": "16-bit", "I;16B": "16-bit"}


def probe_all(entries: list[Entry]) -> list[Probe]:
    sources = [entry.source for entry in entries]

    def build(folder: Path) -> None:
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:
            (folder / "probes.json").write_text(json.dumps(list(threads.map(probe, sources))))

    stamps = [source.stamp() if isinstance(source, Row) else stamp(Path(str(source))) for source in sources]
    folder = built_once("images", (PROBE_VERSION, stamps), build)
    return [Probe(*row) for row in json.loads((folder / "probes.json").read_text())]


def to_sample(entry: Entry, found: Probe, labels: dict[str, int], findings: Findings) -> Sample | None:
    """None if the entry has problems, to which this may add."""
    if found.problem:
        entry.problems.append(f"{entry.source} {found.problem}.")
    entry.problems += [
        f"{entry.place(box.where)}: the class '{box.name}' is not one of the model's."
        for box in entry.boxes
        if box.name not in labels
    ]
    if entry.problems:
        return None
    sample = Sample(entry.name, entry.source, found.width, found.height)
    sample.digest, sample.pixel_digest = found.digest, found.pixel_digest
    if found.sideways and entry.declared == (found.height, found.width) and found.width != found.height:
        sample.width, sample.height, sample.turned = found.height, found.width, False
        findings.note("images labelled without their EXIF rotation, used as stored", entry.source)
    elif found.orientation != 1:
        findings.note("images turned upright by their EXIF orientation", entry.source)
    if found.mode in CONVERTED:
        findings.note(f"{CONVERTED[found.mode]} images, converted to RGB", entry.source)

    boxes = np.array([box.corners for box in entry.boxes], np.float64).reshape(-1, 4)
    if (scale := _scale(entry, sample, boxes, findings)) is None:
        return None
    boxes *= np.tile(scale, 2)
    ordered = np.sort(boxes.reshape(-1, 2, 2), 1).reshape(-1, 4)
    clipped = ordered.clip(0, (sample.width, sample.height) * 2)
    kept = (clipped[:, 2:] - clipped[:, :2] > ROUNDING).all(1)
    for kind, which in (
        ("boxes of zero area or outside their image, left out", ~kept),
        ("boxes with swapped corners, put in order", kept & (ordered != boxes).any(1)),
        ("boxes past the border, clipped", kept & (abs(clipped - ordered) > ROUNDING).any(1)),
    ):
        for index in np.flatnonzero(which):
            findings.note(kind, entry.place(entry.boxes[index].where))

    stated = np.array([box.area or np.nan for box in entry.boxes]) * np.prod(scale)
    sample.boxes = clipped[kept]
    sample.areas = np.where(stated > 0, stated, np.prod(clipped[:, 2:] - clipped[:, :2], 1))[kept]
    sample.labels = np.array([labels[box.name] for box in entry.boxes], np.int64)[kept]
    sample.crowd = np.array([box.crowd for box in entry.boxes], bool)[kept]
    return sample


def _scale(entry: Entry, sample: Sample, boxes: Floats, findings: Findings) -> Floats | None:
    """From the label file's units to the image's pixels."""
    actual = np.array([sample.width, sample.height], np.float64)
    if entry.fractions:
        return actual
    if not entry.declared or min(entry.declared) <= 0 or not len(boxes) or (abs(actual - entry.declared) <= 1).all():
        return np.ones(2)
    scale = actual / entry.declared
    sizes = "is {}x{}, but {} says {:g}x{:g}".format(sample.width, sample.height, entry.labels_from, *entry.declared)
    # Either the image was resized after it was labelled, or the stated size is wrong. Boxes may show which.
    reach = boxes[:, 2:].max(0)
    fits_stated, fits_actual = ((reach <= 1.05 * np.asarray(size)).all() for size in (entry.declared, actual))
    if fits_actual and not fits_stated:
        findings.note("images whose stated size is wrong, with boxes kept as they are", f"{entry.source} {sizes}")
        return np.ones(2)
    if abs(scale[0] / scale[1] - 1) < 0.02:
        findings.note("images resized since they were labelled, with boxes scaled to fit", f"{entry.source} {sizes}")
        return scale
    entry.problems.append(f"{entry.source} {sizes}, so the boxes' places are unclear. Correct the size or the image.")
    return None
