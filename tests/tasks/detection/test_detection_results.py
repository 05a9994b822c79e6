"""The threshold, the mistakes, and merging across tiles."""

import contextlib
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from accel_trainer.tasks.detection.data.samples import Sample
from accel_trainer.tasks.detection.scoring import metrics
from accel_trainer.tasks.detection.scoring.detections import Detections, to_xywh
from accel_trainer.tasks.detection.scoring.matching import BACKGROUND, THRESHOLDS, Mistakes, scores_at_threshold
from accel_trainer.tasks.detection.serving import finder

CLASSES = ["a", "b", "c"]


def sample(boxes, labels, crowd=None, size=(200, 200)):
    boxes = np.array(boxes, float).reshape(-1, 4)
    crowd = np.zeros(len(boxes), bool) if crowd is None else np.array(crowd)
    return Sample("", None, *size, boxes, np.array(labels, int), crowd, to_xywh(boxes)[:, 2:].prod(1))


def found(boxes, scores, labels):
    order = np.argsort(-np.array(scores), kind="stable")
    xywh = to_xywh(np.array(boxes, float).reshape(-1, 4))
    return Detections(xywh[order], np.array(scores)[order], np.array(labels, int)[order])


def crowded_scenes(seed):
    random = np.random.RandomState(seed)
    samples, detections = [], {}
    for index in range(6):
        corners = random.uniform(0, 60, (8, 2))
        boxes = np.hstack([corners, corners + random.uniform(30, 60, (8, 2))])
        labels = random.randint(3, size=8)
        samples.append(sample(boxes, labels, random.rand(8) < 0.15))
        chosen = random.randint(8, size=14)
        guessed = np.where(random.rand(14) < 0.8, labels[chosen], random.randint(3, size=14))
        detections[index] = found(boxes[chosen] + random.uniform(-9, 9, (14, 4)), random.rand(14), guessed)
    return samples, detections


def counts_by_pycocotools(samples, detections, threshold):
    """For each class: right detections, counted detections and true boxes."""
    indices = list(detections)
    truth = [row for index in indices for row in metrics._true_annotations(index, samples[index])]
    rows = [row for index in indices for row in metrics._predicted_annotations(index, detections[index])]
    with contextlib.redirect_stdout(io.StringIO()):
        known = COCO()
        known.dataset = metrics._document(truth, indices, len(CLASSES)) | {"info": {}}
        known.createIndex()
        evaluation = COCOeval(known, known.loadRes(rows), "bbox")
        evaluation.evaluate()
    counts = np.zeros((len(CLASSES), 3))
    for image in filter(None, evaluation.evalImgs):
        if image["aRng"] == evaluation.params.areaRng[0]:
            counted = (np.array(image["dtScores"]) > threshold) & ~image["dtIgnore"][0].astype(bool)
            right = counted & (image["dtMatches"][0] > 0)
            counts[image["category_id"] - 1] += right.sum(), counted.sum(), (np.array(image["gtIgnore"]) == 0).sum()
    return counts


@pytest.mark.parametrize("seed", range(5))
def test_precision_recall_and_the_confusion_matrix_agree_with_pycocotools(seed):
    samples, detections = crowded_scenes(seed)
    scores = scores_at_threshold(samples, detections, CLASSES, 0.4)
    confusion = Mistakes.of(samples, detections, 0.4).confusion
    for label, (right, claimed, wanted) in enumerate(counts_by_pycocotools(samples, detections, 0.4)):
        own = [scores[f"{metric}/{CLASSES[label]}"] for metric in ("precision", "recall", "f1")]
        assert own == pytest.approx([right / claimed, right / wanted, 2 * right / (claimed + wanted)])
        assert confusion[label, label] == right
        assert sum(count for cell, count in confusion.items() if cell.predicted == label) == claimed
        assert sum(count for cell, count in confusion.items() if cell.truth == label) == wanted


def test_the_chosen_threshold_has_the_best_f1():
    scenes = *crowded_scenes(0), CLASSES
    chosen = scores_at_threshold(*scenes, None)
    assert chosen == scores_at_threshold(*scenes, chosen["threshold"])
    assert chosen["f1"] == max(scores_at_threshold(*scenes, threshold)["f1"] for threshold in THRESHOLDS)
    assert chosen["f1"] > scores_at_threshold(*scenes, 0.9)["f1"]


def test_the_threshold_is_never_below_the_scores_that_were_kept():
    box = [0, 0, 20, 20]
    scores = scores_at_threshold([sample([box], [0])], {0: found([box], [0.62], [0])}, CLASSES, None, min_score=0.5)
    assert 0.5 <= scores["threshold"] < 0.62
    assert scores["threshold"] == 0.56  # The middle of those that are equally good.
    assert scores_at_threshold([sample([box], [0])], {0: found([box], [0.62], [0])}, CLASSES, None)["threshold"] == 0.31


def test_mistakes_are_told_apart_and_the_worst_image_comes_first():
    box, other, elsewhere = [0, 0, 20, 20], [50, 50, 70, 70], [100, 100, 120, 120]
    samples = [sample([box], [0]), sample([box], [0]), sample([box, other], [0, 1]), sample([], [])]
    detections = [
        found([box], [0.9], [0]),
        found([box], [0.2], [0]),
        found([box, elsewhere], [0.9, 0.8], [2, 1]),
        found([], [], []),
    ]
    mistakes = Mistakes.of(samples, dict(enumerate(detections)), 0.5)
    assert mistakes.confusion == {(0, 0): 1, (0, BACKGROUND): 1, (0, 2): 1, (1, BACKGROUND): 1, (BACKGROUND, 1): 1}
    assert [(index, own.total) for index, own in mistakes.by_image.items()] == [(2, 4), (1, 1)]


@given(st.integers(64, 900), st.integers(64, 900), st.integers(64, 300))
def test_tiles_cover_the_image_and_overlap(width, height, side):
    windows = np.array(finder.tile_windows(sample([], [], size=(width, height)), side))
    assert [*windows[:, :2].min(0), *windows[:, 2:].max(0)] == [0, 0, width, height]
    assert (windows[:, 2:] - windows[:, :2] == (min(side, width), min(side, height))).all()
    for axis in (0, 1):
        assert np.diff(np.unique(windows[:, axis])).max(initial=0) <= (1 - finder.TILE_OVERLAP) * side + 1


@given(st.integers(0, 1000), st.booleans())
def test_a_perfect_detectors_pieces_merge_into_each_object_once(seed, sees_the_whole):
    """One object in each cell of a grid, from tiny to larger than a tile."""
    random = np.random.RandomState(seed)
    cells = 250 * np.array([(x, y) for x in range(3) for y in range(2)])
    sizes = random.uniform(8, random.choice([30, 240], (6, 1)), (6, 2))
    corners = cells + random.rand(6, 2) * (245 - sizes)
    boxes = np.hstack([corners, corners + sizes])
    image = sample(boxes, [0] * 6, size=(750, 500))

    def seen(window):
        parts = boxes.clip(window[:2] * 2, window[2:] * 2) - window[:2] * 2
        parts = parts[(to_xywh(parts)[:, 2:] > 0).all(1)]
        return found(parts, random.uniform(0.5, 1, len(parts)), [0] * len(parts))

    windows = finder.tile_windows(image, 160)
    whole = seen((0, 0, 750, 500)) if sees_the_whole else found([], [], [])
    merged = finder.merge_tiles(image, windows, [seen(window) for window in windows], whole).corners()
    np.testing.assert_allclose(merged[np.argsort(merged[:, 0])], boxes[np.argsort(boxes[:, 0])], atol=0.02)
