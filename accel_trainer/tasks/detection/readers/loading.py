"""Reading labelled images in whichever format and layout they have."""

import os
import re
from collections import defaultdict
from pathlib import Path

from accel_trainer import SPLITS, Split, UsageError
from accel_trainer.tasks.detection.config import ImagesConfig
from accel_trainer.tasks.detection.data.samples import LabelledImages, Sample
from accel_trainer.tasks.detection.readers import coco, tables, voc, yolo
from accel_trainer.tasks.detection.readers.entries import Entry, Findings, Reading, listed
from accel_trainer.tasks.detection.readers.layout import Layout, arrange, enclosing, fold
from accel_trainer.tasks.detection.readers.repair import probe_all, to_sample
from accel_trainer.tasks.detection.readers.splitting import hold_out, note_shared_images

YAML = (".yaml", ".yml")


def read_images(
    config: ImagesConfig, findings: Findings, classes: list[str] | None = None, whole: bool = False
) -> tuple[str, LabelledImages]:
    """What kind of data it is, and the data. `classes` are a trained model's. With `whole`, all of it is `val`."""
    assert config.path is not None
    readings = [recognise(config.path, config, findings)]
    entries = readings[0].entries
    found = {entry.split for entry in entries}
    for entry in entries:
        if len(found) == 1:  # Whatever its folder is called, it is what the user asked to use.
            entry.split = "val" if whole else "train"
        elif entry.split is None and "train" in found and not whole:
            findings.note("labelled images outside the split folders, left out", entry.source)
        else:
            entry.split = "val" if whole else entry.split or "train"
    others: dict[Split, str | None] = {} if whole else {"val": config.val_path, "test": config.test_path}
    for split, path in others.items():
        if path is not None:
            readings.append(recognise(path, config, findings))
            own = [entry for entry in readings[-1].entries if entry.split == split] or readings[-1].entries
            for entry in own:
                entry.split = split
            entries = [entry for entry in entries if entry.split != split] + own

    classes = classes or list(dict.fromkeys(name for reading in readings for name in reading.classes))
    data = LabelledImages(classes, _samples(entries, classes, readings[0].first_id, config, findings))
    needed: Split = "val" if whole else "train"
    if not any(len(sample.boxes) for sample in data.splits.get(needed, ())):
        reasons = "".join(f"\n  {kind}:{listed(places, 3)}" for kind, places in findings.places.items())
        raise UsageError(f"{config.path} ({readings[0].kind}) has no {'training ' * (not whole)}boxes.{reasons}")
    if "val" not in data.splits and config.val_fraction:
        hold_out(data, config, findings)
    note_shared_images(data, findings)
    return readings[0].kind, data


def _samples(
    entries: list[Entry], classes: list[str], first_id: int, config: ImagesConfig, findings: Findings
) -> dict[Split, list[Sample]]:
    entries = sorted((entry for entry in entries if entry.split), key=_order)
    labels, default_ids = ({name: number for number, name in enumerate(classes, first)} for first in (0, first_id))
    splits: dict[Split, list[Sample]] = defaultdict(list)
    for entry, found in zip(entries, probe_all(entries), strict=True):
        if entry.split and (sample := to_sample(entry, found, labels, findings)):
            sample.image_id = len(splits[entry.split]) + 1 if entry.image_id is None else entry.image_id
            sample.category_ids = entry.category_ids or default_ids
            splits[entry.split].append(sample)
    problems = list(dict.fromkeys(problem for entry in entries for problem in entry.problems))
    if problems and not config.skip_bad:
        raise UsageError(
            f"{len(problems):,} problem(s) in the data:{listed(problems)}\n"
            "Mend them, or add --data.skip-bad to leave those images out."
        )
    for problem in problems:
        findings.note("bad images or labels, left out by --data.skip-bad", problem)
    return {split: splits[split] for split in SPLITS if splits[split]}


def _order(entry: Entry) -> tuple[int, str]:
    """By id, as COCO's evaluator breaks ties between scores; otherwise by name."""
    if isinstance(entry.image_id, int):
        return entry.image_id, ""
    if isinstance(entry.source, tables.Row):
        return entry.source.index, ""
    return 0, f"{entry.image_id or entry.name}\0{entry.source}"


def recognise(written: str, config: ImagesConfig, findings: Findings) -> Reading:
    path = Path(os.path.abspath(Path(written).expanduser()))  # noqa: PTH100 (resolving would leave a linked folder)
    if not path.exists():
        if re.fullmatch(r"[\w-]+/[\w-][\w.-]*", written) and not path.parent.exists():
            return tables.read_table(written, None, config.box_format, findings)
        raise UsageError(f"{written} does not exist. Give a folder of images and labels, or a data.yaml.")
    reading = (_read_folder if path.is_dir() else _read_file)(path, config, findings)
    in_pixels = [box for entry in reading.entries if not entry.fractions for box in entry.boxes]
    if in_pixels and all(max(box.corners) < 2 for box in in_pixels):
        place = next(entry.place(entry.boxes[0].where) for entry in reading.entries if entry.boxes)
        raise UsageError(f"{place}: all boxes look like fractions of the image, but {reading.kind} takes pixels.")
    return reading


def _read_file(file: Path, config: ImagesConfig, findings: Findings) -> Reading:
    suffix = file.suffix.lower()
    if suffix in YAML:
        if (manifest := yolo.read_manifest(file, findings)) is None:
            raise UsageError(f"{file} is not a data.yaml: it has no `train` or `names`.")
        return _read_manifest(manifest, findings)
    if suffix == ".parquet":
        return tables.read_table(str(file), Layout(file.parent, [file]), config.box_format, findings)
    if suffix not in (".json", ".txt", ".xml"):
        raise UsageError(f"{file} is not a data.yaml, a COCO .json, a VOC .xml, a .txt list or a Parquet file.")
    layout = Layout(enclosing(file))
    if suffix == ".json":
        return coco.read_coco(layout, [file], findings)
    is_list = suffix == ".txt" and not layout.image_for(file) and fold(file.name) not in yolo.NAME_FILES
    chosen: dict[Split | None, list[Path]] | None = {None: layout.listed(file, None, findings)} if is_list else None
    manifest = _manifest_in(layout, findings)
    reading = _read_label_files(layout, manifest, chosen, config, findings)
    if is_list:
        findings.places.pop("labelled images that no split lists, left out", None)
    return reading


def _read_folder(folder: Path, config: ImagesConfig, findings: Findings) -> Reading:
    layout, asked = Layout(folder), config.format
    if asked in ("auto", "yolo") and (manifest := _manifest_in(layout, findings)):
        return _read_manifest(manifest, findings)
    if asked == "datasets" or (asked == "auto" and tables.holds_table(layout)):
        return tables.read_table(str(folder), layout, config.box_format, findings)
    if asked in ("auto", "coco") and (files := coco.annotation_files(layout)):
        return coco.read_coco(layout, files, findings)
    if asked == "coco":
        raise UsageError(f"--data.format coco: {folder} has no JSON file with `images` and `annotations`.")
    # One split of a YOLO set has its class names in the folder above.
    above = Layout(folder.parent, folder.parent.glob("data.yaml"))
    return _read_label_files(layout, _manifest_in(above, Findings()), None, config, findings)


def _manifest_in(layout: Layout, findings: Findings) -> yolo.Manifest | None:
    """The topmost. Of several side by side, data.yaml."""
    found = [file for file in layout.ending(*YAML) if len(file.relative_to(layout.root).parts) <= 2]
    found = [file for file in found if file.parent == layout.root] or found
    found = [file for file in found if fold(file.stem) in ("data", "dataset")] or found
    manifests = [manifest for file in found if (manifest := yolo.read_manifest(file, findings))]
    if len(manifests) > 1:
        raise UsageError(f"{manifests[0].file} and {manifests[1].file} both describe data. Give one as --data.path.")
    return manifests[0] if manifests else None


def _read_manifest(manifest: yolo.Manifest, findings: Findings) -> Reading:
    layout = Layout(manifest.file.parent, manifest.files() if manifest.sources else None)
    classes, labelled = yolo.read_yolo(layout, manifest, findings)
    chosen = manifest.images(layout, findings) or None
    return Reading(f"YOLO text, by {manifest.file.name}", classes, arrange(layout, labelled, chosen, findings))


def _read_label_files(
    layout: Layout,
    manifest: yolo.Manifest | None,
    chosen: dict[Split | None, list[Path]] | None,
    config: ImagesConfig,
    findings: Findings,
) -> Reading:
    if not layout.images:
        raise UsageError(f"{layout.root} holds no images. Give the folder that holds both images and labels.")
    labelled: dict[Path, Entry] = {}
    if config.format != "yolo":
        kind, labelled = voc.read_voc(layout, config.voc_origin, findings)
        classes, first_id = sorted({box.name for entry in labelled.values() for box in entry.boxes}), 1
    if not labelled and config.format != "voc":
        (classes, labelled), kind, first_id = yolo.read_yolo(layout, manifest, findings), "YOLO text", 0
    if not labelled:
        raise UsageError(
            f"{layout.root} has {len(layout.images):,} images, but no labels for them. Give the folder that also "
            "holds the COCO .json, or the YOLO .txt or VOC .xml files that are named like the images."
        )
    return Reading(kind, classes, arrange(layout, labelled, chosen, findings), first_id)
