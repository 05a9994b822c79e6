"""Making a validation split, and keeping each photograph's versions apart from what is scored.

A version is the same photograph saved again, resized, flipped, turned or augmented.
"""

import hashlib
import itertools
import logging
import re
from collections import Counter
from collections.abc import Container, Iterator
from pathlib import PurePath

import numpy as np
from scipy.fft import dctn
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from accel_trainer import Split
from accel_trainer.common.splits import Keys, TrainedOn, as_keys, families, held_out, key_of
from accel_trainer.tasks.detection.config import ImagesConfig
from accel_trainer.tasks.detection.data.images import THUMBNAIL_SIZE
from accel_trainer.tasks.detection.data.samples import Floats, LabelledImages, Sample
from accel_trainer.tasks.detection.readers.entries import Repairs

log = logging.getLogger(__name__)

SPLIT_MADE = "no validation split, so one was made"

#: Roboflow names each version PHOTOGRAPH.rf.HASH, and other tools add a word for what they did.
_OF_A_VERSION = re.compile(
    r"(_(jpe?g|png|bmp|webp))*\.rf\.[0-9a-f]{8,}$|^aug(mented)?\d*[_-](?=\D)"
    r"|[_-](aug(mented)?|[hv]?flip(ped)?|rot(ated)?)[_-]?\d*$",
    re.IGNORECASE,
)
_LAST_WORD = re.compile(r"[ _-]+[^\W\d_][^ _-]*$")
#: Names that any data set may have.
_NUMBERED = re.compile(r"(frame|image|img|pic|photo)?[ _-]?0*\d{1,3}", re.IGNORECASE)
FREQUENCIES = 4  # Of a thumbnail, in each direction, by which candidates are found.
NEIGHBOURS = 6
MAX_FEATURE_DISTANCE = 0.15
LEAST_CORRELATION = 0.95
#: A fixed camera's frames look alike too. Versions also have the same boxes, to this share of the image.
BOX_SLACK = 0.015


# Finding versions


def own_keys(samples: list[Sample]) -> Keys:
    return as_keys(key_of((sample.pixel_digest or sample.name).encode()) for sample in samples)


def name_keys(samples: list[Sample]) -> Keys:
    """The key of each image's original if a tool has named it as a version, and otherwise its own key."""
    stems = [PurePath(sample.name).stem for sample in samples]
    originals = [_original_of(stem, ()) for stem in stems]
    of_names = as_keys(key_of(name.encode(errors="replace")) for name in originals)
    is_telling = [stem != name and not _NUMBERED.fullmatch(name) for stem, name in zip(stems, originals, strict=True)]
    return np.where(is_telling, of_names, own_keys(samples))


def _original_of(stem: str, all_stems: Container[str]) -> str:
    """The name without what marks a version. A word added to another image's name, as in tank14_crop, does too."""
    shortened = _LAST_WORD.sub("", stem)
    return _OF_A_VERSION.sub("", shortened if shortened in all_stems else stem)


def family_keys(samples: list[Sample]) -> Keys:
    """A key that all versions of a photograph share: the lowest of theirs, from their names if those tell."""
    stems = [PurePath(sample.name).stem for sample in samples]
    all_stems = set(stems)
    originals = [_original_of(stem, all_stems) for stem in stems]
    with_versions = {original for stem, original in zip(stems, originals, strict=True) if original != stem}
    own = own_keys(samples)
    keys = as_keys(
        key_of(name.encode(errors="replace")) if name in with_versions else key
        for name, key in zip(originals, own, strict=True)
    )

    pairs = [*_pairs_that_look_alike(samples), *_pairs_with_equal_keys(own), *_pairs_with_equal_keys(keys)]
    firsts, seconds = np.array(pairs, np.int64).reshape(-1, 2).T
    links = coo_array((np.ones(len(pairs)), (firsts, seconds)), shape=(len(samples), len(samples)))
    count, groups = connected_components(links, directed=False)
    lowest = np.full(count, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(lowest, groups, keys)
    return lowest[groups]


def _pairs_with_equal_keys(keys: Keys) -> Iterator[tuple[int, int]]:
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    return ((index, first) for index, first in enumerate(firsts[groups].tolist()) if index != first)


def _pairs_that_look_alike(samples: list[Sample]) -> Iterator[tuple[int, int]]:
    """Find versions by comparing each image with its nearest few, by features that flips and turns leave alone."""
    blank = bytes(THUMBNAIL_SIZE**2)
    grey = np.frombuffer(b"".join(sample.thumbnail or blank for sample in samples), np.uint8)
    thumbnails = grey.reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE).astype(np.float32)
    thumbnails -= thumbnails.mean((1, 2), keepdims=True)
    thumbnails /= np.linalg.norm(thumbnails, axis=(1, 2), keepdims=True) + 1e-6

    spectrum = np.abs(dctn(thumbnails, axes=(1, 2), norm="ortho")[:, :FREQUENCIES, :FREQUENCIES])
    rows, columns = np.triu_indices(FREQUENCIES)
    pixel_features = (spectrum + spectrum.transpose(0, 2, 1))[:, rows, columns] / 2
    features = np.hstack([pixel_features, [_box_features(sample) for sample in samples]])
    distances, nearest = KDTree(features).query(features, NEIGHBOURS, distance_upper_bound=MAX_FEATURE_DISTANCE)
    is_a_candidate = np.isfinite(distances) & (nearest != np.arange(len(samples))[:, None])
    firsts, seconds = np.nonzero(is_a_candidate)[0], nearest[is_a_candidate]
    for first, second in zip(firsts.tolist(), seconds.tolist(), strict=True):
        if _is_a_version(samples[first], thumbnails[first], samples[second], thumbnails[second]):
            yield first, second


def _centred_corners(sample: Sample) -> Floats:
    """The boxes' corners from the image's centre, as (boxes, 2 corners, x and y)."""
    return sample.boxes.reshape(-1, 2, 2) / (sample.width, sample.height) - 0.5


def _box_features(sample: Sample) -> list[float]:
    """The boxes' number, and the mean nearer and further distance of their corners from the centre's axes."""
    distances = np.sort(np.abs(_centred_corners(sample)).mean(1), axis=1)
    return [len(distances), *(0.5 * MAX_FEATURE_DISTANCE / BOX_SLACK * distances.sum(0) / max(1, len(distances)))]


def _is_a_version(first: Sample, thumbnail: Floats, second: Sample, other: Floats) -> bool:
    if sorted(first.labels) != sorted(second.labels):
        return False
    for transposed in (False, True):
        turned = thumbnail.T if transposed else thumbnail
        for across, down in ((1, 1), (-1, 1), (1, -1), (-1, -1)):
            if np.vdot(turned[::down, ::across], other) >= LEAST_CORRELATION:
                corners = np.sort(_centred_corners(first)[..., :: -1 if transposed else 1] * (across, down), axis=1)
                gaps = np.abs(corners[:, None] - _centred_corners(second)).max((2, 3))
                if not len(gaps) or gaps.min(1).max() <= BOX_SLACK:
                    return True
    return False


# Splitting


def settle_splits(data: LabelledImages, config: ImagesConfig, repairs: Repairs) -> None:
    if config.split_by == "content":
        _leave_out_what_is_scored(data, repairs)
    if "val" in data.splits or not config.val_fraction:
        return
    samples = data.splits["train"]
    if config.split_by == "content":
        is_held = held_out(families(own_keys(samples), family_keys(samples)), config.val_fraction, config.split_seed)
    else:
        is_held = _held_out_by_count(samples, config)
    if is_held.any():
        data.splits["train"] = list(itertools.compress(samples, ~is_held))
        data.splits["val"] = list(itertools.compress(samples, is_held))
        chosen = f"{is_held.sum():,} of {len(samples):,} training images, by --data.split-seed {config.split_seed}"
        repairs.note(SPLIT_MADE, chosen)


def _held_out_by_count(samples: list[Sample], config: ImagesConfig) -> np.ndarray:
    """Whether each image is held out. Images with the same pixels stay together."""
    copies = Counter(sample.pixel_digest for sample in samples)
    shuffled = sorted(copies, key=lambda digest: hashlib.sha256(f"{config.split_seed} {digest}".encode()).digest())
    wanted = max(1, round(config.val_fraction * len(samples)))
    chosen = set()
    for digest in shuffled[:-1]:  # One is always left to train on.
        if wanted <= 0:
            break
        chosen.add(digest)
        wanted -= copies[digest]
    return np.array([sample.pixel_digest in chosen for sample in samples])


def _leave_out_what_is_scored(data: LabelledImages, repairs: Repairs) -> None:
    training = data.splits["train"]
    scored = [sample for split, samples in data.splits.items() if split != "train" for sample in samples]
    if not scored:
        return
    keys = families(own_keys(training + scored), family_keys(training + scored))
    is_shared = np.isin(keys[: len(training)], keys[len(training) :])
    if is_shared.all():
        log.warning("All the training images are scored too, so the scores show only what was memorised.")
        return
    data.splits["train"] = list(itertools.compress(training, ~is_shared))
    for sample in itertools.compress(training, is_shared):
        repairs.note("training images that are held out too, or are versions of such, left out", sample.source)


def leave_out_what_was_trained_on(data: LabelledImages, record: TrainedOn) -> None:
    """Take what was trained on, and its versions, out of the splits that are scored.

    A split that has nothing else goes.
    """
    if not len(record.examples):
        return
    splits: list[Split] = [split for split in data.splits if split != "train"]
    for split in splits:
        samples = data.splits[split]
        own = own_keys(samples)
        keys = families(own, family_keys(samples))
        is_seen = np.isin(keys, keys[record.has(own, name_keys(samples))])
        if is_seen.any():
            count = f"{is_seen.sum():,} of {len(samples):,}"
            log.warning("%s: the weights were trained on %s images, which are not scored.", split, count)
        data.splits[split] = list(itertools.compress(samples, ~is_seen))
        if is_seen.all():
            del data.splits[split]
