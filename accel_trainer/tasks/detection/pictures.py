"""Boxes drawn on images, and precision-recall curves."""

import colorsys
import io
import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from accel_trainer import new_figure, to_png
from accel_trainer.tasks.detection.data.batches import ImageBatch
from accel_trainer.tasks.detection.data.images import fitted_size, load
from accel_trainer.tasks.detection.data.samples import Floats, Pixels, Sample
from accel_trainer.tasks.detection.metrics import Detections

TILE = 320
COLUMNS = 4
COMPARED = 6
MIN_SCORE = 0.3
NAMED_CURVES = 10


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """matplotlib's, which has more alphabets than Pillow's."""
    import matplotlib

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)


def _colour(label: int) -> tuple[int, ...]:
    return tuple(round(255 * value) for value in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.85, 0.75))


def draw(image: Image.Image, boxes: Floats, labels: Sequence[int], texts: Sequence[str]) -> Image.Image:
    """The first box ends up on top. One without text is drawn thin and grey."""
    pen, unit = ImageDraw.Draw(image), max(1, round(max(image.size) / 400))
    font = _font(7 + 3 * unit)
    for box, label, text in reversed(list(zip(boxes.tolist(), labels, texts, strict=True))):
        pen.rectangle(box, outline=_colour(label) if text else "lightgrey", width=unit + 1 if text else 1)
        if text:
            _, _, width, height = pen.textbbox((0, 0), text, font)
            left, top = max(0, min(box[0], image.width - width - 2)), max(0, box[1] - height - 1)
            pen.rectangle((left, top, left + width + 2, top + height + 1), _colour(label))
            pen.text((left + 1, top), text, "white", font)
    return image


def draw_detections(pixels: Pixels, sample: Sample, rows: Floats, classes: Sequence[str]) -> Image.Image:
    labels = rows[:, 5].astype(int).tolist()
    boxes = np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:4]]) * (pixels.shape[1] / sample.width)
    texts = [f"{classes[label]} {score:.2f}" for label, score in zip(labels, rows[:, 4], strict=True)]
    return draw(Image.fromarray(pixels), boxes, labels, texts)


def training_batch(batch: ImageBatch, classes: Sequence[str]) -> bytes:
    tiles, (boxes, labels, real, ignored) = [], (tensor.numpy() for tensor in batch.targets)
    for index, pixels in enumerate(batch.pixels.numpy()):
        scale, shown = TILE / max(pixels.shape), real[index] | ignored[index]
        image = Image.fromarray(pixels).resize((round(pixels.shape[1] * scale), round(pixels.shape[0] * scale)))
        texts = [classes[label] * bool(is_real) for label, is_real in zip(labels[index], real[index], strict=True)]
        tiles.append(draw(image, boxes[index][shown] * scale, labels[index][shown].tolist(), texts[: shown.sum()]))
    return _sheet(tiles)


def beside_truth(samples: Sequence[Sample], found: Detections, classes: Sequence[str]) -> bytes:
    tiles = []
    for index in dict.fromkeys(np.linspace(0, len(samples) - 1, COMPARED).astype(int).tolist()):
        sample, rows = samples[index], found[index]
        pixels, scale = load(sample, TILE), fitted_size(sample, TILE)[0] / sample.width
        texts = [classes[label] * (not crowd) for label, crowd in zip(sample.labels, sample.crowd, strict=True)]
        tiles.append(draw(Image.fromarray(pixels), sample.boxes * scale, sample.labels.tolist(), texts))
        tiles.append(draw_detections(pixels, sample, rows[rows[:, 4] >= MIN_SCORE], classes))
    return _sheet(tiles, ["truth", f"predicted, score {MIN_SCORE} or more"] * (COLUMNS // 2))


def _sheet(tiles: Sequence[Image.Image], headings: Sequence[str] = ()) -> bytes:
    width, height = (max(sides) + 6 for sides in zip(*(tile.size for tile in tiles), strict=True))
    columns, top = min(COLUMNS, len(tiles)), 24 * bool(headings)
    sheet = Image.new("RGB", (columns * width, top + math.ceil(len(tiles) / columns) * height), "white")
    for column, heading in enumerate(headings[:columns]):
        ImageDraw.Draw(sheet).text((column * width + 3, 4), heading, "black", _font(14))
    for index, tile in enumerate(tiles):
        sheet.paste(tile, (index % columns * width + 3, top + index // columns * height + 3))
    sheet.save(content := io.BytesIO(), "PNG", compress_level=3)
    return content.getvalue()


def precision_recall(curves: Mapping[str, Floats], split: str) -> bytes:
    """Of many classes, the worst are named."""
    figure, recall = new_figure(8, 4.5), np.linspace(0, 1, 101)
    axes, ranked = figure.subplots(), sorted(curves, key=lambda name: curves[name].mean())
    for name in ranked[NAMED_CURVES:]:
        axes.plot(recall, curves[name], color="0.8", linewidth=0.6)
    named = [(name[:30], curves[name]) for name in reversed(ranked[:NAMED_CURVES])]
    named += [("all classes", np.mean(list(curves.values()), 0))]
    lines = [axes.plot(recall, curve, linewidth=1.2)[0] for _, curve in named]
    lines[-1].set(color="black", linewidth=2.2)
    legend = figure.legend(lines, [""] * len(lines), loc="outside right upper", title="AP50")
    for text, (name, curve) in zip(legend.get_texts(), named, strict=True):
        text.set(text=f"{name}  {curve.mean():.3f}", parse_math=False)
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02), title=f"{split} split, at IoU 0.5")
    return to_png(figure)
