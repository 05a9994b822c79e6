"""The pictures of a run: a training batch, and what the detector finds and gets wrong."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision.transforms.functional import resize

from accel_trainer import new_figure, to_png
from accel_trainer.tasks.detection.data.batches import TrainingImages
from accel_trainer.tasks.detection.data.images import load
from accel_trainer.tasks.detection.data.samples import Floats, Labels, Pixels, Sample
from accel_trainer.tasks.detection.detections import Detections
from accel_trainer.tasks.detection.drawing import draw_boxes, draw_ignored_boxes, sheet
from accel_trainer.tasks.detection.metrics import RECALL_POINTS
from accel_trainer.tasks.detection.mistakes import BACKGROUND, Cell, Mistakes

TILE_SIZE = 400
TRAINING_IMAGES = 8
COMPARED_IMAGES = 6
SHOWN_CLASSES = 20
NAMED_CURVES = 10
MAX_NAME_LENGTH = 30


def with_detections(pixels: Pixels, sample: Sample, detections: Detections, classes: Sequence[str]) -> Tensor:
    """`pixels` is the sample's image, at any size."""
    scale = pixels.shape[1] / sample.width
    texts = [f"{classes[detection.label]} {detection.score:.2f}" for detection in detections.each()]
    return draw_boxes(_to_tensor(pixels), detections.corners() * scale, detections.labels, texts)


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
        pixels = load(sample, TILE_SIZE)
        true_boxes = sample.boxes * (pixels.shape[1] / sample.width)
        confident = detections[index].where(detections[index].scores > threshold)
        tiles.append(_with_truth(_to_tensor(pixels), true_boxes, sample.labels, sample.crowd, classes))
        tiles.append(with_detections(pixels, sample, confident, classes))
    return sheet(tiles, headings=["truth", f"predicted, score above {threshold:g}"])


def worst_images(samples: Sequence[Sample], mistakes: Mistakes, classes: Sequence[str]) -> bytes:
    tiles = []
    captions = []
    for index, (missed, false) in list(mistakes.by_image.items())[:COMPARED_IMAGES]:
        sample = samples[index]
        pixels = load(sample, TILE_SIZE)
        true_boxes = sample.boxes * (pixels.shape[1] / sample.width)
        tiles.append(_with_truth(_to_tensor(pixels), true_boxes, sample.labels, ~missed, classes))
        tiles.append(with_detections(pixels, sample, false, classes))
        captions += [f"{missed.sum()} missed in {sample.name}", f"{len(false.scores)} false"]
    return sheet(tiles, ["missed; the others are grey", f"false, score above {mistakes.threshold:g}"], captions)


def confusion(mistakes: Mistakes, classes: Sequence[str], split: str) -> bytes:
    """Counts, shaded by their share of the row. Of many classes, those with the most mistakes."""
    wrong = Counter[int]()
    for cell, count in mistakes.confusion.items():
        for label in set(cell) - {BACKGROUND}:
            wrong[label] += count if cell.truth != cell.predicted else 0
    labels = [*sorted(label for label, _ in wrong.most_common(SHOWN_CLASSES)), BACKGROUND]
    counts = np.array([[mistakes.confusion[Cell(truth, predicted)] for predicted in labels] for truth in labels])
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
    """Of many classes, the worst are named."""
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


def _with_truth(
    image: Tensor, boxes: Floats, labels: Labels, ignored: NDArray[np.bool_], classes: Sequence[str]
) -> Tensor:
    image = draw_ignored_boxes(image, boxes[ignored])
    real = ~ignored
    return draw_boxes(image, boxes[real], labels[real], [classes[label] for label in labels[real]])


def _to_tensor(pixels: Pixels) -> Tensor:
    return torch.tensor(pixels).permute(2, 0, 1)
