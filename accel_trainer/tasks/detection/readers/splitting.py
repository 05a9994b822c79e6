"""Making a validation split, and keeping what is scored apart from what is trained on."""

import hashlib
import itertools
import logging
from collections import Counter

import numpy as np

from accel_trainer import Split
from accel_trainer.common.splits import TrainedOn, families, held_out
from accel_trainer.tasks.detection.config import ImagesConfig
from accel_trainer.tasks.detection.data.samples import LabelledImages, Sample
from accel_trainer.tasks.detection.readers.findings import Findings
from accel_trainer.tasks.detection.readers.versions import family_keys, name_keys, own_keys

log = logging.getLogger(__name__)


def settle_splits(data: LabelledImages, config: ImagesConfig, findings: Findings) -> None:
    if config.split_by == "content":
        _leave_out_what_is_scored(data, findings)
    if "val" in data.splits or not config.val_fraction:
        return
    samples = data.splits["train"]
    if config.split_by == "content":
        is_held = held_out(families(own_keys(samples), family_keys(samples)), config.val_fraction, config.split_seed)
    else:
        is_held = _by_count(samples, config)
    if is_held.any():
        data.splits["train"] = list(itertools.compress(samples, ~is_held))
        data.splits["val"] = list(itertools.compress(samples, is_held))
        chosen = f"{is_held.sum():,} of {len(samples):,} training images, by --data.split-seed {config.split_seed}"
        findings.note("no validation split, so one was made", chosen)


def _by_count(samples: list[Sample], config: ImagesConfig) -> np.ndarray:
    """Images with the same pixels stay together."""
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


def _leave_out_what_is_scored(data: LabelledImages, findings: Findings) -> None:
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
        findings.note("training images that are held out too, or are versions of such, left out", sample.source)


def leave_out_what_was_trained_on(data: LabelledImages, record: TrainedOn) -> None:
    """Of the splits that are scored, with any versions of it. A split that has nothing else goes."""
    splits: list[Split] = [split for split in data.splits if split != "train" and len(record.examples)]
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
