"""`accel-trainer predict RUN INPUT`, and the same from Python."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tyro

from accel_trainer import UsageError, counted, refuse_overwriting, replace_file, user_path, walk
from accel_trainer.tasks.detection.data.images import SUFFIXES, load, probe
from accel_trainer.tasks.detection.data.samples import Sample, Source
from accel_trainer.tasks.detection.models.model_info import ModelInfo
from accel_trainer.tasks.detection.readers.entries import listed
from accel_trainer.tasks.detection.scoring import pictures
from accel_trainer.tasks.detection.scoring.detections import Detections, result_rows, results_file
from accel_trainer.tasks.detection.serving import labels, video
from accel_trainer.tasks.detection.serving.finder import Finder, InMemory, PredictOptions
from accel_trainer.tasks.detection.serving.labels import Format

log = logging.getLogger(__name__)

RESULTS_FILE = "predictions.json"
JPEG_QUALITY = 90
#: From here on, a warning says that images are shrunk.
MUCH_SHRINKING = 3.0

_START_OF_RESULTS = re.compile(rb'\[\n(\n\]\n$|\{"image_id": [^\n]*"file_name": [^\n]*"category": )')


@dataclass
class PredictArguments(PredictOptions):
    """Find objects in images and videos."""

    input: tyro.conf.Positional[Path]
    """An image, or a folder of them. Videos are taken too."""
    to: Path = Path("detections")
    """The folder to write."""
    labels: Format | None = None
    """In place of drawn pictures, write a data set: copies of the images, labelled with what was found."""


def predict(arguments: PredictArguments, finder: Finder, info: ModelInfo) -> None:
    folder = user_path(arguments.to)
    files = _find_files(user_path(arguments.input), folder)
    videos = {name: file for name, file in files.items() if _is_video(name)}
    images = {name: file for name, file in files.items() if not _is_video(name)}
    if arguments.labels and videos:
        raise UsageError(f"--labels is for images, and {next(iter(videos))} is a video. Save its frames as images.")
    if arguments.labels:
        labels.check(list(files), arguments.labels, folder)
    else:
        _refuse_overwriting(files, folder)

    samples: list[Sample] = []
    problems = []  # One for each file that cannot be read.
    for name, file in images.items():
        try:
            samples.append(_probed_sample(name, file, len(samples) + 1, info))
        except UsageError as error:
            problems.append(str(error))
    _warn_of_shrinking(samples, finder)
    found = finder.find(samples)
    rows = []
    for sample, detections in zip(samples, found, strict=True):
        rows += result_rows(sample, detections, info.classes)
    if samples or videos:  # First of all, since it marks the folder as ours.
        replace_file(folder / RESULTS_FILE, results_file(rows))
    if arguments.labels and samples:
        labels.write(samples, found, info.classes, arguments.labels, folder)
    else:
        for sample, detections in zip(samples, found, strict=True):
            _write_picture(sample, detections, info.classes, folder)

    for number, (name, file) in enumerate(videos.items(), len(samples) + 1):
        try:
            rows += _rows_of_video(file, name, number, finder, info, folder)
        except UsageError as error:
            problems.append(str(error))
        replace_file(folder / RESULTS_FILE, results_file(rows))
    if read := len(files) - len(problems):
        beside = "labels" if arguments.labels else "drawn copies"
        log.info(
            "%s with a score above %g in %s: see %s and the %s beside it.",
            counted(len(rows), "object"),
            finder.limits.min_score,
            counted(read, "file"),
            folder / RESULTS_FILE,
            beside,
        )
    if problems:
        raise UsageError(f"{len(problems)} of {counted(len(files), 'file')} could not be read:{listed(problems)}")


def objects_in(image: Any, finder: Finder, info: ModelInfo) -> list[dict[str, Any]]:
    """An image's objects, best first, each with the `category`, `bbox` and `score` of predictions.json."""
    source = user_path(image) if isinstance(image, str | Path) else InMemory(image)
    (detections,) = finder.find([_probed_sample("", source, 1, info)])
    return [
        {"category": info.classes[each.label], "bbox": each.xywh, "score": each.score} for each in detections.each()
    ]


def _rows_of_video(
    file: Path, name: str, number: int, finder: Finder, info: ModelInfo, folder: Path
) -> list[dict[str, Any]]:
    sample, by_frame = video.annotate(file, folder / _picture_name(name), finder, info.classes)
    sample = replace(sample, name=name, image_id=number, category_ids=info.category_ids)
    _warn_of_shrinking([sample], finder)
    rows = []
    for frame, detections in enumerate(by_frame):
        rows += [row | {"frame": frame} for row in result_rows(sample, detections, info.classes)]
    return rows


def _warn_of_shrinking(samples: Sequence[Sample], finder: Finder) -> None:
    shrunk = [sample for sample in samples if finder.shrinks_by(sample) >= MUCH_SHRINKING]
    if shrunk:
        most = max(shrunk, key=finder.shrinks_by)
        log.warning(
            "%d file(s) are shrunk a lot to fit the model's %d pixels: %s, of %dx%d, %.1f times. If small objects are "
            "missed, give %s or a larger --size.",
            *(len(shrunk), finder.resizing.longer_side, most.name, most.width, most.height, finder.shrinks_by(most)),
            "a smaller --tile" if finder.tile else "--tile, with about the size of the training photographs,",
        )


def _is_video(name: str) -> bool:
    return Path(name).suffix.lower() in video.SUFFIXES


def _find_files(source: Path, folder: Path) -> dict[str, Path]:
    """The input files, by their names in the results."""
    if not source.exists():
        raise UsageError(f"{source} does not exist. Give an image, or a folder of them.")
    if not source.is_dir():
        return {source.name: source}

    images = [file for file in walk(source) if file.suffix.lower() in (*SUFFIXES, *video.SUFFIXES)]
    output = folder.resolve()
    if _holds_results(folder) and output != source.resolve():  # Earlier pictures may lie within the source.
        images = [file for file in images if output not in file.resolve().parents]
    if not images:
        raise UsageError(f"{source} holds no images or videos ({', '.join(SUFFIXES + video.SUFFIXES)}).")
    return {file.relative_to(source).as_posix(): file for file in images}


def _holds_results(folder: Path) -> bool:
    return (folder / RESULTS_FILE).exists()


def _refuse_overwriting(files: dict[str, Path], folder: Path) -> None:
    refuse_overwriting(folder / RESULTS_FILE, "--to", lambda start: bool(_START_OF_RESULTS.match(start)))
    if _holds_results(folder) and labels.holds_labels(folder):
        raise UsageError(f"--to {folder} holds a data set. Name another folder.")
    targets = [folder / _picture_name(name) for name in files]
    inputs = {file.resolve() for file in files.values()}
    overwrites_others = not _holds_results(folder) and any(target.exists() for target in targets)
    overwrites_inputs = any(target.resolve() in inputs for target in targets)
    if overwrites_others or overwrites_inputs:
        raise UsageError(f"--to {folder} would overwrite images that are not earlier results. Name another folder.")


def _probed_sample(name: str, source: Source, image_id: int, info: ModelInfo) -> Sample:
    image = probe(source)
    if image.problem:
        raise UsageError(f"{source} {image.problem}.")
    return Sample(name, source, image.width, image.height, image_id=image_id, category_ids=info.category_ids)


def _write_picture(sample: Sample, detections: Detections, classes: list[str], folder: Path) -> None:
    """Draw the boxes at full size."""
    pixels = load(sample, max(sample.width, sample.height))
    picture = pictures.with_detections(pixels, sample, detections, classes)
    path = folder / _picture_name(sample.name)
    if path.suffix.lower() == ".png":
        replace_file(path, pictures.encode(picture, "PNG"))
    else:
        replace_file(path, pictures.encode(picture, "JPEG", quality=JPEG_QUALITY))


def _picture_name(image_name: str) -> str:
    """The name of a file's drawn copy. A JPEG stays one, any other image becomes a PNG, and a video an MP4."""
    if _is_video(image_name):
        return image_name if image_name.lower().endswith(".mp4") else f"{image_name}.mp4"
    keeps_its_format = Path(image_name).suffix.lower() in (".jpg", ".jpeg", ".png")
    return image_name if keeps_its_format else f"{image_name}.png"
