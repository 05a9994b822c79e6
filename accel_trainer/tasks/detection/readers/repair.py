"""From what the label files say to samples: open each image once, and fit its boxes to it."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from accel_trainer import built_once, content_key
from accel_trainer.tasks.detection.data.images import DEEP_COLOUR, SIDEWAYS, UPRIGHT, Probe, probe
from accel_trainer.tasks.detection.data.samples import Floats, Sample
from accel_trainer.tasks.detection.readers.entries import Box, Entry, Repairs, upright_around
from accel_trainer.tasks.detection.readers.hub_sets import Row

PROBE_VERSION = 3
PROBES_FILE = "probes.json"
MAX_THREADS = 8
ROUNDING = 0.01  # Pixels past the border that are not worth a word.
SIZE_SLACK = 1  # Pixels by which a stated size may be off.
OVERHANG = 1.05  # Boxes that reach no further than this times a size still fit that size.
ASPECT_SLACK = 0.02  # The relative change of aspect ratio that resizing may cause.
CONVERTED_MODES = {
    "L": "greyscale",
    "LA": "alpha",
    "RGBA": "alpha",
    "I": "16-bit",
    "I;16": "16-bit",
    "I;16B": "16-bit",
}


def probe_with_cache(entries: list[Entry]) -> list[Probe]:
    """Probe each entry's image, or take the results from the data cache."""
    sources = [entry.source for entry in entries]

    def build(folder: Path) -> None:
        with ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1)) as threads:
            probes = list(threads.map(probe, sources))
        (folder / PROBES_FILE).write_text(json.dumps(probes))

    places = [source.stamp() if isinstance(source, Row) else str(Path(str(source)).absolute()) for source in sources]
    content = content_key(Path(place) for place in places if isinstance(place, str))
    folder = built_once("images", (PROBE_VERSION, places, content), build)
    return [Probe(*fields) for fields in json.loads((folder / PROBES_FILE).read_text())]


def to_sample(entry: Entry, image: Probe, labels: dict[str, int], repairs: Repairs) -> Sample | None:
    """The sample, or None if the entry has problems, to which this may add. `labels` has each class's index."""
    if image.problem:
        entry.problems.append(f"{entry.source} {image.problem}.")
    for box in entry.boxes:
        if box.name not in labels:
            entry.problems.append(f"{entry.place(box.where)}: the class '{box.name}' is not one of the model's.")
    if entry.problems:
        return None

    sample = _without_boxes(entry, image, repairs)
    entry.boxes = _each_once(entry, repairs)
    angles = [box.degrees for box in entry.boxes]
    _note_boxes("rotated boxes, replaced by the upright box around them", angles, entry, repairs)
    upright = [upright_around(box.corners, box.degrees) if box.degrees else box.corners for box in entry.boxes]
    boxes = np.array(upright, np.float64).reshape(-1, 4)
    scale = _scale_to_pixels(entry, sample, boxes, repairs)
    if scale is None:
        return None
    boxes *= np.tile(scale, 2)

    ordered = np.sort(boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    clipped = sample.clip(ordered)
    sizes = clipped[:, 2:] - clipped[:, :2]
    kept = (sizes > ROUNDING).all(axis=1)
    swapped = (ordered != boxes).any(axis=1)
    overhanging = (abs(clipped - ordered) > ROUNDING).any(axis=1)
    _note_boxes("boxes of zero area or outside their image, left out", ~kept, entry, repairs)
    _note_boxes("boxes with swapped corners, put in order", kept & swapped, entry, repairs)
    _note_boxes("boxes past the border, clipped", kept & overhanging, entry, repairs)

    stated_areas = np.array([box.area or np.nan for box in entry.boxes]) * np.prod(scale)
    sample.boxes = clipped[kept]
    sample.areas = np.where(stated_areas > 0, stated_areas, sizes.prod(axis=1))[kept]
    sample.labels = np.array([labels[box.name] for box in entry.boxes], np.int64)[kept]
    sample.crowd = np.array([box.crowd for box in entry.boxes], bool)[kept]
    return sample


def _each_once(entry: Entry, repairs: Repairs) -> list[Box]:
    """Drop repeated boxes, which would count as objects that no detector can find."""
    distinct: dict[Box, Box] = {}
    for box in entry.boxes:
        if distinct.setdefault(box._replace(where="", area=None), box) is not box:
            repairs.note("boxes that are listed twice, used once", entry.place(box.where))
    return list(distinct.values())


def _without_boxes(entry: Entry, image: Probe, repairs: Repairs) -> Sample:
    """A sample of the image alone, turned the way in which it was labelled."""
    sample = Sample(
        entry.name, entry.source, image.width, image.height, digest=image.digest, pixel_digest=image.pixel_digest
    )
    sample.thumbnail = bytes.fromhex(image.thumbnail)
    states_stored_size = image.width != image.height and entry.stated_size == (image.height, image.width)
    if image.orientation in SIDEWAYS and states_stored_size:
        sample.width = image.height
        sample.height = image.width
        sample.apply_exif = False
        repairs.note("images labelled without their EXIF rotation, used as stored", entry.source)
    elif image.orientation != UPRIGHT and not image.turned_by_decoder:
        repairs.note("images turned upright by their EXIF orientation", entry.source)
    if image.turned_by_decoder:
        repairs.note("TIFF images turned upright by their orientation", entry.source)
    if image.mode == DEEP_COLOUR:
        sample.deep_colour = True
        repairs.note("16-bit colour images, scaled to the bits that they use", entry.source)
    if image.mode in CONVERTED_MODES:
        repairs.note(f"{CONVERTED_MODES[image.mode]} images, converted to RGB", entry.source)
    return sample


def _note_boxes(kind: str, mask: ArrayLike, entry: Entry, repairs: Repairs) -> None:
    for index in np.flatnonzero(mask):
        repairs.note(kind, entry.place(entry.boxes[index].where))


def _scale_to_pixels(entry: Entry, sample: Sample, boxes: Floats, repairs: Repairs) -> Floats | None:
    """The factors, for x and y, from the label file's units to the image's pixels. None if they are unclear."""
    actual = np.array([sample.width, sample.height], np.float64)
    if entry.normalised:
        return actual
    unscaled = np.ones(2)
    if entry.stated_size is None or len(boxes) == 0:
        return unscaled
    stated = np.array(entry.stated_size)
    if stated.min() <= 0 or (abs(actual - stated) <= SIZE_SLACK).all():
        return unscaled

    stated_width, stated_height = entry.stated_size
    mismatch = (
        f"{entry.source} is {sample.width}x{sample.height}, "
        f"but {entry.label_file} says {stated_width:g}x{stated_height:g}"
    )
    # Either the image was resized after it was labelled, or the stated size is wrong. Boxes may show which.
    reach = boxes[:, 2:].max(axis=0)
    fits_actual = (reach <= OVERHANG * actual).all()
    fits_stated = (reach <= OVERHANG * stated).all()
    if fits_actual and not fits_stated:
        repairs.note("images whose stated size is wrong, with boxes kept as they are", mismatch)
        return unscaled
    scale = actual / stated
    if abs(scale[0] / scale[1] - 1) < ASPECT_SLACK:
        repairs.note("images resized since they were labelled, with boxes scaled to fit", mismatch)
        return scale
    entry.problems.append(f"{mismatch}, so the boxes' places are unclear. Correct the size or the image.")
    return None
