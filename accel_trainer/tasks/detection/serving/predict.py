"""`accel-trainer predict RUN INPUT`, and the same from Python."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from accel_trainer import UsageError, counted, refuse_overwriting, replace_file, user_path, walk
from accel_trainer.common.counts import PARTIAL_ROWS_FILE
from accel_trainer.tasks.detection.data.images import SUFFIXES, load, probe
from accel_trainer.tasks.detection.data.samples import Sample, Source
from accel_trainer.tasks.detection.models.model_info import ModelInfo
from accel_trainer.tasks.detection.readers.entries import listed
from accel_trainer.tasks.detection.scoring import pictures
from accel_trainer.tasks.detection.scoring.detections import Detections, result_rows, write_results
from accel_trainer.tasks.detection.serving import labels, video_files
from accel_trainer.tasks.detection.serving.counts import COUNTS_FILE, UNFINISHED_FILE
from accel_trainer.tasks.detection.serving.finder import Finder, InMemory, PredictOptions
from accel_trainer.tasks.detection.serving.labels import Format
from accel_trainer.tasks.detection.serving.videos import VideoOptions, VideoSearch, drawn_name, tracks_name

log = logging.getLogger(__name__)

RESULTS_FILE = "predictions.json"
JPEG_QUALITY = 90
SHOWN_SUFFIXES = 10
#: From here on, a warning says that images are shrunk.
MUCH_SHRINKING = 3.0

_START_OF_RESULTS = re.compile(rb'\[\n(\n\]\n$|\{"image_id": [^\n]*"file_name": [^\n]*"category": )')


@dataclass
class PredictArguments(VideoOptions, PredictOptions):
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
    arguments.check(has_videos=bool(videos))
    if arguments.labels and videos:
        raise UsageError(f"--labels is for images, and {next(iter(videos))} is a video. Save its frames as images.")
    if arguments.labels:
        labels.check(list(files), arguments.labels, folder)
    else:
        _refuse_overwriting(files, _output_names(files, arguments), folder)
    search = VideoSearch(videos, arguments, finder, folder)

    samples: list[Sample] = []
    problems = []  # One for each file that cannot be read.
    for name, file in images.items():
        try:
            samples.append(_probed_sample(name, file, len(samples) + 1, info))
        except UsageError as error:
            problems.append(str(error))
    of_videos = {
        name: Sample(name, video.file, *video.size, image_id=number, category_ids=info.category_ids)
        for number, (name, video) in enumerate(search.videos.items(), len(samples) + 1)
    }
    _warn_of_shrinking([*samples, *of_videos.values()], finder)
    found = finder.find(samples)
    rows = []
    for sample, detections in zip(samples, found, strict=True):
        rows += result_rows(sample, detections, info.classes)
    if samples or of_videos:  # First of all, since it marks the folder as ours.
        write_results(folder / RESULTS_FILE, rows)
    if arguments.labels and samples:
        labels.write(samples, found, info.classes, arguments.labels, folder)
    else:
        for sample, detections in zip(samples, found, strict=True):
            _write_picture(sample, detections, info.classes, folder)

    objects = len(rows)
    if of_videos:
        objects = write_results(folder / RESULTS_FILE, itertools.chain(rows, search.rows(of_videos)))
    problems += search.problems
    if read := len(samples) + len(of_videos):
        beside = "labels" if arguments.labels else "drawn copies"
        log.info(
            "%s with a score above %g in %s: see %s and the %s beside it.",
            counted(objects, "detection" if of_videos else "object"),
            finder.limits.min_score,
            counted(read, "file"),
            folder / RESULTS_FILE,
            beside,
        )
    if problems:
        raise UsageError(f"{counted(len(problems), 'problem')} in {counted(len(files), 'file')}:{listed(problems)}")


def objects_in(image: Any, finder: Finder, info: ModelInfo) -> list[dict[str, Any]]:
    """An image's objects, best first, each with the `category`, `bbox` and `score` of predictions.json."""
    source = user_path(image) if isinstance(image, str | Path) else InMemory(image)
    (detections,) = finder.find([_probed_sample("", source, 1, info)])
    return [
        {"category": info.classes[each.label], "bbox": each.xywh, "score": each.score} for each in detections.each()
    ]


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
    return Path(name).suffix.lower() in video_files.SUFFIXES


def _find_files(source: Path, folder: Path) -> dict[str, Path]:
    """The input files, by their names in the results."""
    if not source.exists():
        raise UsageError(f"{source} does not exist. Give an image, or a folder of them.")
    if not source.is_dir():
        return {source.name: source}

    files = list(walk(source))
    images = [file for file in files if file.suffix.lower() in (*SUFFIXES, *video_files.SUFFIXES)]
    if others := Counter(file.suffix or file.name for file in set(files) - set(images)):
        kinds = ", ".join(f"{count:,} {suffix}" for suffix, count in others.most_common(SHOWN_SUFFIXES))
        log.info("%s: these files are neither images nor videos, and are left out: %s.", source, kinds)
    output = folder.resolve()
    if _holds_results(folder) and output != source.resolve():  # Earlier pictures may lie within the source.
        images = [file for file in images if output not in file.resolve().parents]
    if not images:
        raise UsageError(f"{source} holds no images or videos ({', '.join(SUFFIXES + video_files.SUFFIXES)}).")
    return {file.relative_to(source).as_posix(): file for file in images}


def _holds_results(folder: Path) -> bool:
    return (folder / RESULTS_FILE).exists()


def _output_names(names: Iterable[str], options: VideoOptions) -> list[str]:
    """The files that are written beside predictions.json."""
    outputs = [COUNTS_FILE, UNFINISHED_FILE, PARTIAL_ROWS_FILE] if options.lines else []
    for name in names:
        outputs.append(drawn_name(name) if _is_video(name) else _picture_name(name))
        if _is_video(name) and options.tracks:
            outputs.append(tracks_name(name))
    return outputs


def _refuse_overwriting(files: dict[str, Path], outputs: list[str], folder: Path) -> None:
    refuse_overwriting(folder / RESULTS_FILE, "--to", lambda start: bool(_START_OF_RESULTS.match(start)))
    if _holds_results(folder) and labels.holds_labels(folder):
        raise UsageError(f"--to {folder} holds a data set. Name another folder.")
    targets = [folder / name for name in outputs]
    if COUNTS_FILE in outputs and (folder / COUNTS_FILE).exists():
        counted_before = {file for file in walk(folder) if file.suffix == ".txt" and file.with_suffix(".mp4").exists()}
        if others := counted_before - set(targets):
            other = min(others).with_suffix("").name
            raise UsageError(f"--to {folder} holds the counts of other videos, such as {other}. Name another folder.")
    inputs = {file.resolve() for file in files.values()}
    overwrites_others = not _holds_results(folder) and any(target.exists() for target in targets)
    overwrites_inputs = any(target.resolve() in inputs for target in targets)
    if overwrites_others or overwrites_inputs:
        raise UsageError(f"--to {folder} would overwrite files that are not earlier results. Name another folder.")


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
    """The name of an image's drawn copy. A JPEG stays one, and any other image becomes a PNG."""
    keeps_its_format = Path(image_name).suffix.lower() in (".jpg", ".jpeg", ".png")
    return image_name if keeps_its_format else f"{image_name}.png"
