"""From the --data flags to checked samples in their splits."""

from collections import defaultdict
from dataclasses import dataclass

from accel_trainer import SPLITS, Split, UsageError
from accel_trainer.tasks.detection.config import ImagesConfig
from accel_trainer.tasks.detection.data import synthetic
from accel_trainer.tasks.detection.data.samples import LabelledImages, Sample
from accel_trainer.tasks.detection.data.splits import settle_splits
from accel_trainer.tasks.detection.readers.entries import OUTSIDE_THE_SPLITS, Entry, Reading, Repairs, listed
from accel_trainer.tasks.detection.readers.formats import read_path
from accel_trainer.tasks.detection.readers.hub_sets import Row
from accel_trainer.tasks.detection.readers.joining import joined
from accel_trainer.tasks.detection.readers.repair import probe_with_cache, to_sample

SHOWN_REASONS = 3


@dataclass
class LoadedData:
    source: str  # Where it came from and in which format, in words.
    images: LabelledImages
    repairs: Repairs


def read_images(config: ImagesConfig, classes: list[str] | None = None, all_as_val: bool = False) -> LoadedData:
    """Read, check and split the labelled images.

    `classes` are a trained model's. With `all_as_val`, all that is at the paths is one split to score.
    """
    repairs = Repairs()
    if config.path is None:
        return LoadedData("synthetic shapes, since no --data.path was given", synthetic.shapes(), repairs)

    readings = {path: read_path(path, config, repairs) for path in config.paths}
    sources = [f"{path} ({each.kind})" for path, each in readings.items()]
    reading = joined(readings, repairs)
    if all_as_val:
        for entry in reading.entries:
            entry.split = "val"
    else:
        _give_splits(reading.entries, repairs)
        own_paths: dict[Split, str | None] = {"val": config.val_path, "test": config.test_path}
        for split, path in own_paths.items():
            if path is not None:
                other = read_path(path, config, repairs)
                _replace_split(reading, split, other)
                sources.append(f"{split}: {path} ({other.kind})")

    classes = classes or list(dict.fromkeys(reading.classes))
    entries = sorted((entry for entry in reading.entries if entry.split), key=_sort_key)
    images = LabelledImages(classes, _to_samples(entries, classes, reading.first_id, repairs))
    _report_problems(entries, config.skip_bad, repairs)
    _require_boxes(images, "val" if all_as_val else "train", sources[0], repairs)

    if not all_as_val:
        settle_splits(images, config, repairs)
    return LoadedData("; ".join(sources), images, repairs)


def _give_splits(entries: list[Entry], repairs: Repairs) -> None:
    """Decide which entries are for training. One that still has no split afterwards is left out."""
    splits = {entry.split for entry in entries}
    for entry in entries:
        if len(splits) == 1:  # Whatever its folder is called, it is what the user asked to use.
            entry.split = "train"
        elif entry.split is None and "train" in splits:
            repairs.note(OUTSIDE_THE_SPLITS, entry.source)
        elif entry.split is None:
            entry.split = "train"


def _replace_split(reading: Reading, split: Split, other: Reading) -> None:
    """Replace a split with the same split of `other`, or with all of it if it has no such split."""
    replacement = [entry for entry in other.entries if entry.split == split] or other.entries
    for entry in replacement:
        entry.split = split
    reading.entries = [entry for entry in reading.entries if entry.split != split] + replacement
    reading.classes = reading.classes + other.classes


def _sort_key(entry: Entry) -> tuple[int, str]:
    """Sort by id, as COCO's evaluator breaks ties between scores; otherwise by name."""
    if isinstance(entry.image_id, int):
        return entry.image_id, ""
    if isinstance(entry.source, Row):
        return entry.source.index, ""
    return 0, f"{entry.image_id or entry.name}\0{entry.source}"


def _to_samples(entries: list[Entry], classes: list[str], first_id: int, repairs: Repairs) -> dict[Split, list[Sample]]:
    """Make a sample of each entry that has no problems, and group them by split."""
    labels = {name: label for label, name in enumerate(classes)}
    default_ids = {name: first_id + label for name, label in labels.items()}
    labels |= _in_another_case({box.name for entry in entries for box in entry.boxes}, labels, repairs)
    by_split: dict[Split | None, list[Sample]] = defaultdict(list)
    for entry, probe in zip(entries, probe_with_cache(entries), strict=True):
        sample = to_sample(entry, probe, labels, repairs)
        if sample is None:
            continue
        samples = by_split[entry.split]
        sample.image_id = len(samples) + 1 if entry.image_id is None else entry.image_id
        sample.category_ids = entry.category_ids or default_ids
        samples.append(sample)
    return {split: by_split[split] for split in SPLITS if by_split[split]}


def _in_another_case(names: set[str], labels: dict[str, int], repairs: Repairs) -> dict[str, int]:
    """The labels of those names that are one of a model's classes but for their letter case."""
    found = {}
    for name in sorted(names - labels.keys()):
        alike = [known for known in labels if known.casefold() == name.casefold()]
        if len(alike) == 1:
            found[name] = labels[alike[0]]
            repairs.note("classes that the model has in another letter case", f"{name}, as {alike[0]}")
    return found


def _report_problems(entries: list[Entry], skip_bad: bool, repairs: Repairs) -> None:
    problems = list(dict.fromkeys(problem for entry in entries for problem in entry.problems))
    if problems and not skip_bad:
        raise UsageError(
            f"{len(problems):,} problem(s) in the data:{listed(problems)}\n"
            "Mend them, or add --data.skip-bad to leave those images out."
        )
    for problem in problems:
        repairs.note("bad images or labels, left out by --data.skip-bad", problem)


def _require_boxes(images: LabelledImages, split: Split, source: str, repairs: Repairs) -> None:
    if any(len(sample.boxes) for sample in images.splits.get(split, ())):
        return
    wanted = "training boxes" if split == "train" else "boxes"
    reasons = "".join(f"\n  {kind}:{listed(places, SHOWN_REASONS)}" for kind, places in repairs.places.items())
    raise UsageError(f"{source} has no {wanted}.{reasons}")
