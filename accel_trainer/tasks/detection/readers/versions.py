"""Finding the images that are versions of one photograph: saved again, resized, flipped, turned or augmented."""

import re
from collections.abc import Container, Iterator
from pathlib import PurePath

import numpy as np
from scipy.fft import dctn
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from accel_trainer.common.splits import Keys, as_keys, key_of
from accel_trainer.tasks.detection.data.images import THUMBNAIL_SIZE
from accel_trainer.tasks.detection.data.samples import Floats, Sample

#: Roboflow names each version PHOTOGRAPH.rf.HASH, and other tools add a word for what they did.
_OF_A_VERSION = re.compile(
    r"(_(jpe?g|png|bmp|webp))*\.rf\.[0-9a-f]{8,}$|^aug(mented)?\d*[_-](?=\D)"
    r"|[_-](aug(mented)?|[hv]?flip(ped)?|rot(ated)?)[_-]?\d*$",
    re.IGNORECASE,
)
_LAST_WORD = re.compile(r"[ _-]+[^ _-]+$")
FREQUENCIES = 4  # Of a thumbnail, in each direction, by which candidates are found.
NEIGHBOURS = 6
NEAR = 0.15
LEAST_CORRELATION = 0.95
#: A fixed camera's frames look alike too. Versions also have the same boxes, to this share of the image.
BOX_SLACK = 0.015


def own_keys(samples: list[Sample]) -> Keys:
    return as_keys(key_of((sample.pixel_digest or sample.name).encode()) for sample in samples)


def name_keys(samples: list[Sample]) -> Keys:
    """The key of each image's original if a tool has named it as a version, and otherwise its own key."""
    stems = [PurePath(sample.name).stem for sample in samples]
    originals = [_original_of(stem, ()) for stem in stems]
    of_names = as_keys(key_of(name.encode(errors="replace")) for name in originals)
    return np.where(np.not_equal(stems, originals), of_names, own_keys(samples))


def _original_of(stem: str, all_stems: Container[str]) -> str:
    """Another image's name with a word added, as in tank14_crop, is a version's too."""
    shortened = _LAST_WORD.sub("", stem)
    return _OF_A_VERSION.sub("", shortened if shortened in all_stems else stem)


def family_keys(samples: list[Sample]) -> Keys:
    """The same for all versions of a photograph: the lowest key among them, of their names if those tell."""
    stems = [PurePath(sample.name).stem for sample in samples]
    all_stems = set(stems)
    originals = [_original_of(stem, all_stems) for stem in stems]
    with_versions = {original for stem, original in zip(stems, originals, strict=True) if original != stem}
    own = own_keys(samples)
    keys = as_keys(
        key_of(name.encode(errors="replace")) if name in with_versions else key
        for name, key in zip(originals, own, strict=True)
    )

    pairs = [*_alike(samples), *_equal(own), *_equal(keys)]
    firsts, seconds = np.array(pairs, np.int64).reshape(-1, 2).T
    links = coo_array((np.ones(len(pairs)), (firsts, seconds)), shape=(len(samples), len(samples)))
    count, groups = connected_components(links, directed=False)
    lowest = np.full(count, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(lowest, groups, keys)
    return lowest[groups]


def _equal(keys: Keys) -> Iterator[tuple[int, int]]:
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    return ((index, first) for index, first in enumerate(firsts[groups].tolist()) if index != first)


def _alike(samples: list[Sample]) -> Iterator[tuple[int, int]]:
    """Each is compared with its nearest few, by features that flips and turns leave alone."""
    blank = bytes(THUMBNAIL_SIZE**2)
    grey = np.frombuffer(b"".join(sample.thumbnail or blank for sample in samples), np.uint8)
    thumbnails = grey.reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE).astype(np.float32)
    thumbnails -= thumbnails.mean((1, 2), keepdims=True)
    thumbnails /= np.linalg.norm(thumbnails, axis=(1, 2), keepdims=True) + 1e-6

    spectrum = np.abs(dctn(thumbnails, axes=(1, 2), norm="ortho")[:, :FREQUENCIES, :FREQUENCIES])
    rows, columns = np.triu_indices(FREQUENCIES)
    features = np.hstack(
        [(spectrum + spectrum.transpose(0, 2, 1))[:, rows, columns] / 2, list(map(_of_its_boxes, samples))]
    )
    distances, nearest = KDTree(features).query(features, NEIGHBOURS, distance_upper_bound=NEAR)
    is_a_candidate = np.isfinite(distances) & (nearest != np.arange(len(samples))[:, None])
    firsts, seconds = np.nonzero(is_a_candidate)[0], nearest[is_a_candidate]
    for first, second in zip(firsts.tolist(), seconds.tolist(), strict=True):
        if _is_a_version(samples[first], thumbnails[first], samples[second], thumbnails[second]):
            yield first, second


def _fractions(sample: Sample) -> Floats:
    """The boxes' corners from the image's centre, as (boxes, 2 corners, x and y)."""
    return sample.boxes.reshape(-1, 2, 2) / (sample.width, sample.height) - 0.5


def _of_its_boxes(sample: Sample) -> list[float]:
    """Their number, and the mean nearer and further distance of their corners from the centre's axes."""
    distances = np.sort(np.abs(_fractions(sample)).mean(1), axis=1)
    return [len(distances), *(0.5 * NEAR / BOX_SLACK * distances.sum(0) / max(1, len(distances)))]


def _is_a_version(first: Sample, thumbnail: Floats, second: Sample, other: Floats) -> bool:
    if sorted(first.labels) != sorted(second.labels):
        return False
    for transposed in (False, True):
        turned = thumbnail.T if transposed else thumbnail
        for across, down in ((1, 1), (-1, 1), (1, -1), (-1, -1)):
            if np.vdot(turned[::down, ::across], other) >= LEAST_CORRELATION:
                corners = np.sort(_fractions(first)[..., :: -1 if transposed else 1] * (across, down), axis=1)
                gaps = np.abs(corners[:, None] - _fractions(second)).max((2, 3))
                if not len(gaps) or gaps.min(1).max() <= BOX_SLACK:
                    return True
    return False
