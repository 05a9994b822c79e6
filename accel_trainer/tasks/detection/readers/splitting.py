"""Making a validation split, and noticing images that stand in two splits."""

import hashlib
from collections import Counter

from accel_trainer import Split
from accel_trainer.tasks.detection.config import ImagesConfig
from accel_trainer.tasks.detection.data.samples import LabelledImages, Sample
from accel_trainer.tasks.detection.readers.findings import Findings


def hold_out(data: LabelledImages, config: ImagesConfig, findings: Findings) -> None:
    """The choice depends on the seed and the pixels alone, so identical images fall on one side."""
    samples = data.splits["train"]
    copies = Counter(sample.pixel_digest for sample in samples)
    shuffled = sorted(copies, key=lambda digest: hashlib.sha256(f"{config.split_seed} {digest}".encode()).digest())
    wanted = max(1, round(config.val_fraction * len(samples)))

    held_out = set()
    count = 0
    for digest in shuffled[:-1]:  # One is always left to train on.
        if count >= wanted:
            break
        held_out.add(digest)
        count += copies[digest]
    if not held_out:
        return

    data.splits["train"] = [sample for sample in samples if sample.pixel_digest not in held_out]
    data.splits["val"] = [sample for sample in samples if sample.pixel_digest in held_out]
    chosen = f"{count:,} of {len(samples):,} training images, by --data.split-seed {config.split_seed}"
    findings.note("no validation split, so one was made", chosen)


def note_shared_images(data: LabelledImages, findings: Findings) -> None:
    first_seen: dict[str, tuple[Split, Sample]] = {}
    for split, samples in data.splits.items():
        for sample in samples:
            first_split, first = first_seen.setdefault(sample.pixel_digest, (split, sample))
            if first_split != split:
                pair = f"{sample.source} ({split}) is {first.source} ({first_split})"
                findings.note("identical images in two splits, which flatter the scores", pair)
