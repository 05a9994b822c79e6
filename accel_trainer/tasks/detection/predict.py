"""`accel-trainer predict RUN IMAGE_OR_FOLDER`."""

import argparse
import dataclasses
import io
import logging
from pathlib import Path

from torch import nn

from accel_trainer import UsageError, replace_file, walk
from accel_trainer.tasks.detection import metrics, pictures
from accel_trainer.tasks.detection.config import DetectionConfig
from accel_trainer.tasks.detection.data.batches import LetterboxedImages
from accel_trainer.tasks.detection.data.images import SUFFIXES, ImageCache, load, probe
from accel_trainer.tasks.detection.data.samples import Sample
from accel_trainer.tasks.detection.readers.findings import listed

log = logging.getLogger(__name__)

RESULTS = "predictions.json"


def predict(model: nn.Module, config: DetectionConfig, ids: dict[str, int], argv: list[str]) -> None:
    """`ids` has each class's category id, in the model's order."""
    parser = argparse.ArgumentParser("accel-trainer predict RUN", description="Find objects in images.")
    parser.add_argument("input", type=Path, help="an image, or a folder of them")
    parser.add_argument("--to", type=Path, default=Path("detections"), help="the folder to write (default: detections)")
    parser.add_argument("--min-score", type=float, default=pictures.MIN_SCORE, help="default: %(default)s")
    options = parser.parse_args(argv)
    source, folder = options.input.expanduser(), options.to.expanduser()
    if not 0 <= options.min_score < 1:
        raise UsageError(f"--min-score {options.min_score}: expected a number from 0 to below 1.")
    files = _images(source, folder)

    samples: list[Sample] = []
    problems = []
    for name, file in files.items():
        if (found := probe(file)).problem:
            problems.append(f"{file} {found.problem}.")
        else:
            samples.append(Sample(name, file, found.width, found.height, image_id=len(samples) + 1, category_ids=ids))
    if samples:
        data, classes = LetterboxedImages(samples, ImageCache(config.data.pixels, 0)), list(ids)
        detections = metrics.detect(model, data, dataclasses.replace(config.nms, min_score=options.min_score))
        for index, sample in enumerate(samples):
            pixels = load(sample, max(sample.width, sample.height))
            drawn = pictures.draw_detections(pixels, sample, detections[index], classes)
            is_jpeg = Path(sample.name).suffix.lower() in (".jpg", ".jpeg")
            drawn.save(content := io.BytesIO(), "JPEG" if is_jpeg else "PNG", quality=90)
            kept_suffix = is_jpeg or sample.name.lower().endswith(".png")
            replace_file(folder / (sample.name + ".png" * (not kept_suffix)), content.getvalue())
        rows = list(metrics.results(samples, detections, classes))
        replace_file(folder / RESULTS, metrics.to_json(rows))
        log.info(
            "%d object(s) in %d image(s): see %s and the pictures beside it.", len(rows), len(samples), folder / RESULTS
        )
    if problems:
        raise UsageError(f"{len(problems)} of {len(files)} image(s) could not be read:{listed(problems)}")


def _images(source: Path, folder: Path) -> dict[str, Path]:
    """By their names in the results."""
    if not source.exists():
        raise UsageError(f"{source} does not exist. Give an image, or a folder of them.")
    files = {source.name: source}
    if source.is_dir():
        earlier = folder.resolve() if (folder / RESULTS).exists() and folder.resolve() != source.resolve() else None
        found = (f for f in walk(source) if f.suffix.lower() in SUFFIXES and earlier not in f.resolve().parents)
        files = {file.relative_to(source).as_posix(): file for file in found}
    if not files:
        raise UsageError(f"{source} holds no images ({', '.join(SUFFIXES)}).")
    targets = [folder / name for name in files]
    foreign = not (folder / RESULTS).exists() and any(target.exists() for target in targets)
    if foreign or {target.resolve() for target in targets} & {file.resolve() for file in files.values()}:
        raise UsageError(f"--to {folder} would overwrite images that are not earlier results. Name another folder.")
    return files
