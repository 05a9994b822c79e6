"""Choosing the size of the images and of the training crops from the boxes.

Small objects ask for a large image. A crop makes that cheap, but must hold the large objects.
"""

import logging
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from accel_trainer.tasks.detection.config import SIZE_MULTIPLE
from accel_trainer.tasks.detection.data.samples import Sample

log = logging.getLogger(__name__)

#: All but this share of the boxes get at least so many pixels a side, as far as the limits allow.
SMALL_SHARE = 0.1
SMALL_PIXELS = 40
#: This share of the boxes fit in a crop, with so much room to spare.
LARGE_SHARE = 0.9
ROOM = 1.25
LEAST_SIDE = 320
MOST_SIZE = 1280
MOST_CROP = 448  # The area of a crop decides how long a run takes.


class Scales(NamedTuple):
    size: int  # Pixels along an image's longer side.
    crop: int | None


def fit_scales(samples: Sequence[Sample], size: int | Literal["auto"], crop: int | Literal["auto"] | None) -> Scales:
    """Choose whichever of the two is auto, and say so."""
    if size != "auto" and crop != "auto":
        return Scales(size, crop)
    small, large = _small_and_large(samples)
    if size == "auto":
        wanted = SMALL_PIXELS / small
        own_size = float(np.median([max(sample.width, sample.height) for sample in samples]))
        largest_crop = MOST_CROP if crop == "auto" else crop or MOST_SIZE
        fitting_the_crop = max(largest_crop, largest_crop / (ROOM * large))
        size = max(LEAST_SIDE, _rounded(min(wanted, own_size, fitting_the_crop, MOST_SIZE)))
    if crop == "auto":
        crop = min(size, max(LEAST_SIDE, _rounded(ROOM * large * size)))
    log.info(
        "Chosen from the boxes: --data.size %d%s. A small object then has %.0f pixels a side, and a large one %.0f.",
        *(size, f" --augment.crop {crop}" if crop else "", small * size, large * size),
    )
    return Scales(size, crop)


def _small_and_large(samples: Sequence[Sample]) -> tuple[float, float]:
    """A small box's mean side and a large one's longer side, as shares of the image. Classes count alike, as in AP."""
    sides = np.concatenate(
        [((each.boxes[:, 2:] - each.boxes[:, :2]) / max(each.width, each.height))[~each.crowd] for each in samples]
    )
    labels = np.concatenate([each.labels[~each.crowd] for each in samples])
    if not len(labels):
        return 1.0, 1.0
    weights = 1 / np.bincount(labels)[labels]
    small = np.quantile(np.sqrt(sides.prod(1)), SMALL_SHARE, weights=weights, method="inverted_cdf")
    large = np.quantile(sides.max(1), LARGE_SHARE, weights=weights, method="inverted_cdf")
    return float(small), float(large)


def _rounded(pixels: float) -> int:
    return SIZE_MULTIPLE * round(pixels / SIZE_MULTIPLE)
