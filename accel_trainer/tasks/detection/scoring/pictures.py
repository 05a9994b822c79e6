"""Boxes on images, and the pictures of a run. An image is a tensor of bytes here, (3, height, width)."""

import colorsys
import functools
import io
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor, resize, to_pil_image
from torchvision.utils import draw_bounding_boxes, make_grid

from accel_trainer import new_figure, to_png
from accel_trainer.tasks.detection.data.batches import TrainingImages
from accel_trainer.tasks.detection.data.images import load
from accel_trainer.tasks.detection.data.samples import Floats, Labels, Pixels, Sample
from accel_trainer.tasks.detection.scoring.detections import Detections
from accel_trainer.tasks.detection.scoring.matching import BACKGROUND, ConfusionCell, Mistakes
from accel_trainer.tasks.detection.scoring.metrics import RECALL_POINTS

WHITE = 255
HUE_STEP = 0.618  # The golden ratio, which keeps the hues of any number of classes apart.
PIXELS_PER_LINE_WIDTH = 400  # Lines and text grow with the image.
LINE_COLOURS = ("yellow", "cyan", "magenta", "orange", "lime", "white")
SHEET_COLUMNS = 4
SHEET_GAP = 6
HEADING_HEIGHT = 20
HEADING_FONT_SIZE = 14
CAPTION_FONT_SIZE = 11
SMALL_OBJECT = 4  # Lines of text. A larger object may have a text on it.
TILE_SIZE = 400
TRAINING_IMAGES = 8
COMPARED_IMAGES = 6
SHOWN_CLASSES = 20
NAMED_CURVES = 10
MAX_NAME_LENGTH = 30


# Boxes and sheets


def draw_boxes(image: Tensor, boxes: Floats, labels: Labels, texts: Sequence[str]) -> Tensor:
    """Draw each box in its class's colour. Its text goes where it hides no small object, or else is left out."""
    if len(boxes) == 0:
        return image
    _, height, width = image.shape
    unit = _line_width(width, height)
    font = _font(7 + 3 * unit)
    colours = [_colour(label) for label in labels.tolist()]
    # The first ends up on top.
    outlined = draw_bounding_boxes(image, torch.tensor(boxes).flip(0), colors=colours[::-1], width=unit + 1)

    picture = to_pil_image(outlined)
    pen = ImageDraw.Draw(picture)
    is_small = (boxes[:, 2:] - boxes[:, :2]).min(axis=1) < SMALL_OBJECT * font.size
    kept_free = boxes[is_small]
    for box, text, colour in zip(boxes, texts, colours, strict=True):
        _, _, text_width, text_height = font.getbbox(text)
        place = _place_for_text(box, text_width + 2, text_height + 2, picture.size, kept_free)
        if place is not None:
            left, top, right, bottom = place.tolist()
            pen.rectangle((left, top, right - 1, bottom - 1), fill=colour)
            pen.text((left + 1, top), text, "white", font)
            kept_free = np.vstack([kept_free, place])
    return pil_to_tensor(picture)


def sheet(tiles: Sequence[Tensor], headings: Sequence[str] = (), captions: Sequence[str] = ()) -> bytes:
    """A PNG of the tiles in rows. The headings repeat across the columns, and each caption is one tile's."""
    if captions:
        tiles = [_with_heading(tile, {0: text}, CAPTION_FONT_SIZE) for tile, text in zip(tiles, captions, strict=True)]
    height = max(tile.shape[1] for tile in tiles)
    width = max(tile.shape[2] for tile in tiles)
    padded = [F.pad(tile, (0, width - tile.shape[2], 0, height - tile.shape[1]), value=WHITE) for tile in tiles]
    grid = make_grid(padded, nrow=SHEET_COLUMNS, padding=SHEET_GAP, pad_value=WHITE)
    if headings:
        lefts = range(SHEET_GAP, grid.shape[2], width + SHEET_GAP)
        grid = _with_heading(grid, dict(zip(lefts, itertools.cycle(headings))), HEADING_FONT_SIZE)
    return encode(grid, "PNG", compress_level=3)


def encode(image: Tensor, file_format: str, **options: Any) -> bytes:
    content = io.BytesIO()
    to_pil_image(image).save(content, file_format, **options)
    return content.getvalue()


def to_pixels(image: Tensor) -> Pixels:
    return image.permute(1, 2, 0).numpy()


def _line_width(width: int, height: int) -> int:
    return max(1, round(max(height, width) / PIXELS_PER_LINE_WIDTH))


def _place_for_text(
    box: Floats, width: float, height: float, image_size: tuple[int, int], kept_free: Floats
) -> Floats | None:
    """The first of above, below, right, left and inside that covers nothing in `kept_free`."""
    left, top, right, bottom = box
    corners = np.array([(left, top - height), (left, bottom), (right, top), (left - width, top), (left, top)])
    corners = np.minimum(corners, np.subtract(image_size, (width, height))).clip(min=0).round()
    for corner in corners:
        end = corner + (width, height)  # noqa: RUF005 (an array)
        covers = (corner < kept_free[:, 2:] - 1) & (end > kept_free[:, :2] + 1)
        if not covers.all(axis=1).any():
            return np.concatenate([corner, end])
    return None


def _with_heading(image: Tensor, texts: Mapping[int, str], font_size: int) -> Tensor:
    """The image under a white row of texts, which are given by their left ends."""
    row = Image.new("RGB", (image.shape[2], HEADING_HEIGHT), "white")
    for left, text in texts.items():
        ImageDraw.Draw(row).text((left, HEADING_HEIGHT), text, "black", _font(font_size), anchor="ld")
    return torch.cat([pil_to_tensor(row), image], dim=1)


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """matplotlib's font, which has more alphabets than Pillow's."""
    import matplotlib

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)


def _colour(label: int) -> tuple[int, ...]:
    rgb = colorsys.hsv_to_rgb(h=label * HUE_STEP % 1, s=0.85, v=0.75)
    return tuple(round(255 * value) for value in rgb)


# The pictures of a run


def with_detections(pixels: Pixels, sample: Sample, detections: Detections, classes: Sequence[str]) -> Tensor:
    """Draw detections on `pixels`, which is the sample's image at any size."""
    scale = pixels.shape[1] / sample.width
    texts = [f"{classes[detection.label]} {detection.score:.2f}" for detection in detections.each()]
    return draw_boxes(_to_tensor(pixels), detections.corners() * scale, detections.labels, texts)


def with_tracks(pixels: Pixels, detections: Detections, ids: Sequence[int], classes: Sequence[str]) -> Tensor:
    texts = [f"{classes[label]} #{track_id}" for label, track_id in zip(detections.labels, ids, strict=True)]
    return draw_boxes(_to_tensor(pixels), detections.corners(), detections.labels, texts)


def with_lines(image: Tensor, lines: Mapping[str, Sequence[float]]) -> Tensor:
    """Draw each line, given as x1, y1, x2 and y2, and list their captions in the corner, in their colours."""
    picture = to_pil_image(image)
    pen = ImageDraw.Draw(picture)
    unit = _line_width(*picture.size)
    font = _font(8 + 4 * unit)
    for number, (caption, ends) in enumerate(lines.items()):
        colour = LINE_COLOURS[number % len(LINE_COLOURS)]
        pen.line(list(ends), colour, width=unit + 1)
        corner = (unit, unit + 1.3 * font.size * number)
        pen.rectangle(pen.textbbox(corner, caption, font), fill="black")
        pen.text(corner, caption, colour, font)
    return pil_to_tensor(picture)


def training_batch(data: TrainingImages, classes: Sequence[str]) -> bytes:
    batch = data.preview(TRAINING_IMAGES)
    scale = TILE_SIZE / max(data.frame)
    images = resize(batch.pixels.permute(0, 3, 1, 2), [round(side * scale) for side in data.frame])
    targets = batch.targets
    tiles = []
    for row, image in enumerate(images):
        present = targets.real[row] | targets.ignored[row]
        boxes = targets.boxes[row, present].numpy() * scale
        labels = targets.labels[row, present].numpy()
        ignored = targets.ignored[row, present].numpy()
        tiles.append(_with_truth(image, boxes, labels, ignored, classes))
    return sheet(tiles)


def beside_truth(
    samples: Sequence[Sample], detections: Mapping[int, Detections], classes: Sequence[str], threshold: float
) -> bytes:
    evenly_spaced = np.linspace(0, len(samples) - 1, COMPARED_IMAGES).astype(int)
    tiles = []
    for index in np.unique(evenly_spaced).tolist():
        sample = samples[index]
        confident = detections[index].where(detections[index].scores > threshold)
        tiles += _truth_and_detections(sample, sample.crowd, confident, classes)
    return sheet(tiles, headings=["truth", f"predicted, score above {threshold:g}"])


def worst_images(samples: Sequence[Sample], mistakes: Mistakes, classes: Sequence[str]) -> bytes:
    tiles = []
    captions = []
    for index, (missed, false) in list(mistakes.by_image.items())[:COMPARED_IMAGES]:
        sample = samples[index]
        tiles += _truth_and_detections(sample, ~missed, false, classes)
        captions += [f"{missed.sum()} missed in {sample.name}", f"{len(false.scores)} false"]
    return sheet(tiles, ["missed; the others are grey", f"false, score above {mistakes.threshold:g}"], captions)


def confusion(mistakes: Mistakes, classes: Sequence[str], split: str) -> bytes:
    """Plot the confusion matrix, shaded by each count's share of its row. Of many classes, the worst are shown."""
    wrong = Counter[int]()
    for cell, count in mistakes.confusion.items():
        for label in set(cell) - {BACKGROUND}:
            wrong[label] += count if cell.truth != cell.predicted else 0
    labels = [*sorted(label for label, _ in wrong.most_common(SHOWN_CLASSES)), BACKGROUND]
    counts = np.array(
        [[mistakes.confusion[ConfusionCell(truth, predicted)] for predicted in labels] for truth in labels]
    )
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)

    side = 4 + 0.3 * len(labels)
    figure = new_figure(side, side)
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, fontsize=8)
    names = ["(nothing)" if label == BACKGROUND else classes[label][:MAX_NAME_LENGTH] for label in labels]
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right", parse_math=False)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    title = f"{split} split, score above {mistakes.threshold:g}"
    if len(wrong) > SHOWN_CLASSES:
        title += f": the {SHOWN_CLASSES} classes with the most mistakes"
    axes.set(xlabel="predicted; the shade is the share of the row", ylabel="truth", title=title)
    axes.grid(visible=False)
    return to_png(figure)


def precision_recall(curves: Mapping[str, Floats], split: str) -> bytes:
    """Plot each class's precision against its recall. Of many classes, the worst are named."""
    figure = new_figure(8, 4.5)
    axes = figure.subplots()
    recall = np.linspace(0, 1, RECALL_POINTS)
    worst_first = sorted(curves, key=lambda name: curves[name].mean())
    for name in worst_first[NAMED_CURVES:]:
        axes.plot(recall, curves[name], color="0.8", linewidth=0.6)

    lines = []
    captions = []
    for name in reversed(worst_first[:NAMED_CURVES]):
        lines += axes.plot(recall, curves[name], linewidth=1.2)
        captions.append(f"{name[:MAX_NAME_LENGTH]}  {curves[name].mean():.3f}")
    mean_curve = np.mean(list(curves.values()), axis=0)
    lines += axes.plot(recall, mean_curve, color="black", linewidth=2.2)
    captions.append(f"all classes  {mean_curve.mean():.3f}")

    # The captions are set afterwards, since matplotlib gives a meaning to `$` and to a leading `_` in a label.
    legend = figure.legend(lines, [""] * len(lines), loc="outside right upper", title="AP50")
    for text, caption in zip(legend.get_texts(), captions, strict=True):
        text.set(text=caption, parse_math=False)
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02), title=f"{split} split, at IoU 0.5")
    return to_png(figure)


def _truth_and_detections(
    sample: Sample, ignored: NDArray[np.bool_], detections: Detections, classes: Sequence[str]
) -> list[Tensor]:
    pixels = load(sample, TILE_SIZE)
    true_boxes = sample.boxes * (pixels.shape[1] / sample.width)
    truth = _with_truth(_to_tensor(pixels), true_boxes, sample.labels, ignored, classes)
    return [truth, with_detections(pixels, sample, detections, classes)]


def _with_truth(
    image: Tensor, boxes: Floats, labels: Labels, ignored: NDArray[np.bool_], classes: Sequence[str]
) -> Tensor:
    """Draw the true boxes. Ignored ones are thin, grey and without text."""
    if ignored.any():
        image = draw_bounding_boxes(image, torch.tensor(boxes[ignored]), colors="lightgrey", width=1)
    real = ~ignored
    return draw_boxes(image, boxes[real], labels[real], [classes[label] for label in labels[real]])


def _to_tensor(pixels: Pixels) -> Tensor:
    return torch.tensor(pixels).permute(2, 0, 1)
