"""`accel-trainer predict RUN IMAGE_OR_FOLDER`."""

import io
import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tyro
from PIL import Image, ImageOps
from torch import nn

from accel_trainer import UsageError, parse_arguments, refuse_overwriting, replace_file, user_path, walk
from accel_trainer.tasks.detection import pictures
from accel_trainer.tasks.detection.config import NmsConfig
from accel_trainer.tasks.detection.data.batches import LetterboxedImages
from accel_trainer.tasks.detection.data.images import SUFFIXES, ImageCache, load, probe
from accel_trainer.tasks.detection.data.samples import Sample
from accel_trainer.tasks.detection.detections import Detections, DetectionsByImage, detect, results_file
from accel_trainer.tasks.detection.drawing import encode
from accel_trainer.tasks.detection.model_info import ModelInfo
from accel_trainer.tasks.detection.models.architecture import Architecture
from accel_trainer.tasks.detection.readers.findings import listed

log = logging.getLogger(__name__)

RESULTS_FILE = "predictions.json"
JPEG_QUALITY = 90

_START_OF_RESULTS = re.compile(rb'\[\n(\n\]\n$|\{"image_id": [^\n]*"file_name": [^\n]*"category": )')


@dataclass
class PredictArguments:
    """Find objects in images."""

    input: tyro.conf.Positional[Path]
    """An image, or a folder of them."""
    to: Path = Path("detections")
    """The folder to write."""
    min_score: float = pictures.MIN_SCORE
    """Lower scores are dropped."""


class _Probed(NamedTuple):
    samples: list[Sample]
    problems: list[str]  # One for each file that cannot be read.


def predict(
    model: nn.Module, architecture: Architecture[Any], info: ModelInfo, limits: NmsConfig, argv: list[str]
) -> None:
    arguments = parse_arguments(PredictArguments, argv, "accel-trainer predict RUN")
    _check_min_score(arguments.min_score)
    folder = user_path(arguments.to)
    files = _find_images(user_path(arguments.input), folder)
    _refuse_overwriting(files, folder)

    samples, problems = _probe_all(files, info)
    if samples:
        data = LetterboxedImages(samples, ImageCache(info.image_size, mib=0))
        detections = detect(model, architecture, data, replace(limits, min_score=arguments.min_score))
        _write_results(samples, detections, info.classes, folder)
    if problems:
        raise UsageError(f"{len(problems)} of {len(files)} image(s) could not be read:{listed(problems)}")


def _check_min_score(min_score: float) -> None:
    if not 0 <= min_score < 1:
        raise UsageError(f"--min-score {min_score}: expected a number from 0 to below 1.")


def objects_in(
    image: Any,
    model: nn.Module,
    architecture: Architecture[Any],
    info: ModelInfo,
    limits: NmsConfig,
    min_score: float = pictures.MIN_SCORE,
) -> list[dict[str, Any]]:
    """Best first, each with the `category`, `bbox` and `score` that predictions.json would give it."""
    _check_min_score(min_score)
    source = user_path(image) if isinstance(image, str | Path) else _InMemory(image)
    found = probe(source)
    if found.problem:
        raise UsageError(f"{source} {found.problem}.")
    sample = Sample("", source, found.width, found.height, category_ids=info.category_ids)
    data = LetterboxedImages([sample], ImageCache(info.image_size, mib=0))
    detections = detect(model, architecture, data, replace(limits, min_score=min_score))[0]
    return [
        {"category": info.classes[each.label], "bbox": each.xywh, "score": each.score} for each in detections.each()
    ]


class _InMemory:
    """A PIL image or an array as a file's bytes, so that it is decoded as files are."""

    def __init__(self, image: Any) -> None:
        try:
            picture = image if isinstance(image, Image.Image) else Image.fromarray(np.asarray(image))
        except TypeError:
            raise UsageError("An image as an array must be (height, width, 3), in bytes from 0 to 255.") from None
        self._file = io.BytesIO()
        ImageOps.exif_transpose(picture).save(self._file, "TIFF")

    def __str__(self) -> str:
        return "The image"

    def read_bytes(self) -> bytes:
        return self._file.getvalue()


def _find_images(source: Path, folder: Path) -> dict[str, Path]:
    """By their names in the results."""
    if not source.exists():
        raise UsageError(f"{source} does not exist. Give an image, or a folder of them.")
    if not source.is_dir():
        return {source.name: source}

    images = [file for file in walk(source) if file.suffix.lower() in SUFFIXES]
    output = folder.resolve()
    if _holds_results(folder) and output != source.resolve():  # Earlier pictures may lie within the source.
        images = [file for file in images if output not in file.resolve().parents]
    if not images:
        raise UsageError(f"{source} holds no images ({', '.join(SUFFIXES)}).")
    return {file.relative_to(source).as_posix(): file for file in images}


def _holds_results(folder: Path) -> bool:
    return (folder / RESULTS_FILE).exists()


def _refuse_overwriting(files: dict[str, Path], folder: Path) -> None:
    refuse_overwriting(folder / RESULTS_FILE, "--to", lambda start: bool(_START_OF_RESULTS.match(start)))
    targets = [folder / _picture_name(name) for name in files]
    inputs = {file.resolve() for file in files.values()}
    overwrites_others = not _holds_results(folder) and any(target.exists() for target in targets)
    overwrites_inputs = any(target.resolve() in inputs for target in targets)
    if overwrites_others or overwrites_inputs:
        raise UsageError(f"--to {folder} would overwrite images that are not earlier results. Name another folder.")


def _probe_all(files: dict[str, Path], info: ModelInfo) -> _Probed:
    samples: list[Sample] = []
    problems = []
    for name, file in files.items():
        image = probe(file)
        if image.problem:
            problems.append(f"{file} {image.problem}.")
            continue
        image_id = len(samples) + 1
        samples.append(Sample(name, file, image.width, image.height, image_id=image_id, category_ids=info.category_ids))
    return _Probed(samples, problems)


def _write_results(samples: list[Sample], detections: DetectionsByImage, classes: list[str], folder: Path) -> None:
    for index, sample in enumerate(samples):
        _write_picture(sample, detections[index], classes, folder)
    path = folder / RESULTS_FILE
    replace_file(path, results_file(samples, detections, classes))
    objects = sum(len(found.scores) for found in detections.values())
    log.info("%d object(s) in %d image(s): see %s and the pictures beside it.", objects, len(samples), path)


def _write_picture(sample: Sample, detections: Detections, classes: list[str], folder: Path) -> None:
    """At full size."""
    pixels = load(sample, max(sample.width, sample.height))
    picture = pictures.with_detections(pixels, sample, detections, classes)
    path = folder / _picture_name(sample.name)
    if path.suffix.lower() == ".png":
        replace_file(path, encode(picture, "PNG"))
    else:
        replace_file(path, encode(picture, "JPEG", quality=JPEG_QUALITY))


def _picture_name(image_name: str) -> str:
    """A JPEG stays one, and anything else becomes a PNG."""
    keeps_its_format = Path(image_name).suffix.lower() in (".jpg", ".jpeg", ".png")
    return image_name if keeps_its_format else f"{image_name}.png"
