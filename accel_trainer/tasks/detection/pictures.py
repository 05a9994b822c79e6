"""The pictures of a run: a training batch, predictions beside the truth, and precision-recall curves."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision.transforms.functional import resize

from accel_trainer import Draw, Progress, new_figure, to_png
from accel_trainer.tasks.detection.data.batches import TrainingImages
from accel_trainer.tasks.detection.data.images import load
from accel_trainer.tasks.detection.data.samples import Floats, Labels, Pixels, Sample
from accel_trainer.tasks.detection.detections import Detections
from accel_trainer.tasks.detection.drawing import draw_boxes, draw_ignored_boxes, sheet
from accel_trainer.tasks.detection.metrics import RECALL_POINTS

TILE_SIZE = 320
TRAINING_IMAGES = 8
COMPARED_IMAGES = 6
MIN_SCORE = 0.3
NAMED_CURVES = 10
MAX_NAME_LENGTH = 30


def with_detections(pixels: Pixels, sample: Sample, detections: Detections, classes: Sequence[str]) -> Tensor:
    """`pixels` is the sample's image, at any size."""
    scale = pixels.shape[1] / sample.width
    texts = [f"{classes[detection.label]} {detection.score:.2f}" for detection in detections.each()]
    return draw_boxes(_to_tensor(pixels), detections.corners() * scale, detections.labels, texts)


def training_batch(data: TrainingImages, classes: Sequence[str]) -> bytes:
    """Images from all over the split, augmented as at the first update."""
    indices = np.arange(TRAINING_IMAGES) * len(data) // TRAINING_IMAGES
    seeds = np.arange(TRAINING_IMAGES, dtype=np.uint64)
    batch = data.batch(Draw(indices, np.zeros_like(indices), seeds, Progress(step=0, epoch=0, total_steps=1)))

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


def beside_truth(samples: Sequence[Sample], detections: Mapping[int, Detections], classes: Sequence[str]) -> bytes:
    evenly_spaced = np.linspace(0, len(samples) - 1, COMPARED_IMAGES).astype(int)
    tiles = []
    for index in np.unique(evenly_spaced).tolist():
        sample = samples[index]
        pixels = load(sample, TILE_SIZE)
        true_boxes = sample.boxes * (pixels.shape[1] / sample.width)
        confident = detections[index].where(detections[index].scores >= MIN_SCORE)
        tiles.append(_with_truth(_to_tensor(pixels), true_boxes, sample.labels, sample.crowd, classes))
        tiles.append(with_detections(pixels, sample, confident, classes))
    return sheet(tiles, headings=["truth", f"predicted, score {MIN_SCORE} or more"])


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
