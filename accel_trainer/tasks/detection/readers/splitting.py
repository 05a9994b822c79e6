"""Making a validation split, and noticing images that stand in two splits."""

import hashlib
from collections import Counter

from accel_trainer.tasks.detection.config import ImagesConfig
from accel_trainer.tasks.detection.data.samples import LabelledImages, Sample
from accel_trainer.tasks.detection.readers.entries import Findings


def hold_out(data: LabelledImages, config: ImagesConfig, findings: Findings) -> None:
    """The choice depends on the seed and the pixels alone, so identical images fall on one side."""
    samples = data.splits["train"]
    copies = Counter(sample.pixel_digest for sample in samples)
    shuffled = sorted(copies, key=lambda digest: hashlib.sha256(f"{config.split_seed} {digest}".encode()).digest())
    held, count = set(), 0
    for digest in shuffled[:-1]:
        if count >= max(1, round(config.val_fraction * len(samples))):
            break
        held.add(digest)
        count += copies[digest]
    if held:
        data.splits["train"] = [sample for sample in samples if sample.pixel_digest not in held]
        data.splits["val"] = [sample for sample in samples if sample.pixel_digest in held]
        chosen = f"{count:,} of {len(samples):,} training images, by --data.split-seed {config.split_seed}"
        findings.note("no validation split, so one was made", chosen)


def note_shared_images(data: LabelledImages, findings: Findings) -> None:
    first: dict[str, tuple[str, Sample]] = {}
    for split, samples in data.splits.items():
        for sample in samples:
            other_split, other = first.setdefault(sample.pixel_digest, (split, sample))
            if other_split != split:
                pair = f"{sample.source} ({split}) is {other.source} ({other_split})"
                findings.note("identical images in two splits, which flatter the scores", pair)
