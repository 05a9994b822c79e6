import contextlib
import dataclasses
import io
import json

import numpy as np
import pytest
import torch
from harness import real_data
from hypothesis import given
from hypothesis import strategies as st
from labelled import CLASSES, picture, scenes
from torchvision.ops import box_iou, generalized_box_iou

from accel_trainer import Draw, Progress, UsageError
from accel_trainer.tasks.detection.config import AugmentConfig, DetectionConfig, DetectionLossConfig, NmsConfig
from accel_trainer.tasks.detection.data.batches import LetterboxedImages, Targets, TrainingImages
from accel_trainer.tasks.detection.data.boxes import generalised_iou, iou, nms
from accel_trainer.tasks.detection.data.images import GREY, ImageCache
from accel_trainer.tasks.detection.data.samples import Resizing, Sample
from accel_trainer.tasks.detection.data.synthetic import Drawing
from accel_trainer.tasks.detection.models.built_in import BuiltInArchitecture
from accel_trainer.tasks.detection.models.dense_head import (
    BINS,
    FIRST_BIN,
    SIDE_CHANNELS,
    STRIDES,
    assign,
    decode_maps,
    dense_loss,
)
from accel_trainer.tasks.detection.models.detector import DIMENSIONS, Backbone, Detector
from accel_trainer.tasks.detection.scoring.detections import Detections, to_xywh
from accel_trainer.tasks.detection.scoring.metrics import coco_scores


def samples():
    found = []
    for name, (size, objects) in scenes(6).items():
        picture(size, objects).save(content := io.BytesIO(), "PNG")
        boxes, labels = np.array([o[1:] for o in objects], float), np.array([CLASSES.index(o[0]) for o in objects])
        found.append(Sample(name, Drawing(content.getvalue()), *size, boxes, labels, np.zeros(len(labels), bool)))
    return found


def draw(seed, step=0):
    return Draw(np.arange(4), np.zeros(4, int), np.arange(4, dtype=np.uint64) + np.uint64(seed), Progress(step, 0, 10))


def assert_boxes_hold_their_colours(batch, slack=1.5):
    """Each box is filled by its class's colour, and that colour is nowhere else."""
    y, x = np.indices(batch.pixels.shape[1:3]) + 0.5
    for pixels, boxes, labels, real, ignored in zip(
        batch.pixels.numpy(), *(t.numpy() for t in batch.targets), strict=True
    ):
        for label in range(3):
            channel = pixels[..., 2 - label].astype(int)
            coloured = channel - np.delete(pixels, 2 - label, 2).max(2) > 40
            inner, outer = np.zeros_like(coloured), np.zeros_like(coloured)
            for left, top, right, bottom in boxes[(real | ignored) & (labels == label)]:
                for mask, by in ((inner, -slack), (outer, slack)):
                    mask |= (x > left - by) & (x < right + by) & (y > top - by) & (y < bottom + by)
            edges = coloured & ~outer  # The blur of an object that lies just outside a tile is one pixel thick.
            assert coloured[inner].all() and not (edges[1:, 1:] & edges[:-1, :-1] & edges[1:, :-1]).any()


@given(
    seed=st.integers(0, 2**60),
    config=st.builds(
        AugmentConfig,
        mosaic=st.sampled_from([0, 1]),
        scale=st.floats(0, 0.8),
        shift=st.floats(0, 0.3),
        flip_vertical=st.just(0.5),
        crop=st.sampled_from([None, 64]),
    ),
)
def test_boxes_follow_the_pixels_through_every_augmentation(seed, config):
    assert_boxes_hold_their_colours(TrainingImages(samples(), ImageCache(Resizing(96), 0), config).batch(draw(seed)))


@pytest.mark.parametrize("mosaic", [0, 1])
def test_augmented_images_have_objects_and_differ_by_seed(mosaic):
    data = TrainingImages(samples(), ImageCache(Resizing(96), 0), AugmentConfig(mosaic=mosaic))
    first, second = data.batch(draw(0)), data.batch(draw(10))
    assert first.targets.real.any(1).all() and second.targets.real.any(1).all()
    assert (first.pixels != second.pixels).flatten(1).any(1).all()


@given(seed=st.integers(0, 2**60))
def test_a_crop_on_an_object_holds_all_of_it_and_no_border(seed):
    objects = [("red", 600, 10, 630, 40)]
    picture((640, 480), objects).save(content := io.BytesIO(), "PNG")
    sample = Sample("a", Drawing(content.getvalue()), 640, 480, np.array([objects[0][1:]], float))
    sample.labels, sample.crowd = np.array([CLASSES.index("red")]), np.array([False])
    config = AugmentConfig(mosaic=0, scale=0, colour=0, hue=0, crop=64, crop_on_object=1)
    batch = TrainingImages([sample] * 4, ImageCache(Resizing(640), 1), config).batch(draw(seed))
    assert batch.pixels.shape == (4, 64, 64, 3) and not (batch.pixels == GREY).all(3).any()
    sides = batch.targets.boxes[..., 2:] - batch.targets.boxes[..., :2]
    torch.testing.assert_close(sides, torch.full((4, 1, 2), 30.0))
    assert_boxes_hold_their_colours(batch)


def test_a_flip_alone_is_exact():
    flip = AugmentConfig(mosaic=0, scale=0, shift=0, flip=1, colour=0, hue=0)
    sample = samples()[1]
    batch = TrainingImages([sample] * 4, ImageCache(Resizing(96), 0), flip).batch(draw(0))
    assert (batch.pixels[0].numpy() == ImageCache(Resizing(96), 0).load(sample)[:, ::-1]).all()
    assert batch.targets.boxes[0].tolist() == [[96 - c, b, 96 - a, d] for a, b, c, d in sample.boxes]


def test_mosaic_ends_and_the_cache_changes_nothing_and_keeps_its_cap():
    config, cache = AugmentConfig(mosaic=1, mosaic_until=0.5), ImageCache(Resizing(96), 0.04)
    data, plain = (
        TrainingImages(samples(), cache, config),
        TrainingImages(samples(), ImageCache(Resizing(96), 0), config),
    )
    assert data.batch(draw(0, step=4)).targets.boxes.shape[1] > 2 == data.batch(draw(0, step=5)).targets.boxes.shape[1]
    assert torch.equal(data.batch(draw(3)).pixels, plain.batch(draw(3)).pixels)
    assert 0 < sum(pixels.nbytes for pixels in cache._held.values()) <= 0.04 * 2**20


def test_letterbox_pads_each_image_to_its_own_least_frame():
    groups = LetterboxedImages(samples(), ImageCache(Resizing(128), 0)).take(range(6))
    assert [tuple(group.pixels.shape) for group in groups] == [(4, 96, 128, 3), (2, 128, 128, 3)]
    assert [group.object_counts for group in groups] == [[2] * 4, [2] * 2]
    for group in groups:
        assert_boxes_hold_their_colours(group)


def random_maps(seed=0, classes=3):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(1, SIDE_CHANNELS + classes, 64 // stride, 96 // stride) for stride in STRIDES]
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]


def targets(boxes, labels, ignored=None):
    ignored = torch.tensor([ignored or [False] * len(labels)])
    return Targets(torch.tensor([boxes], dtype=torch.float32), torch.tensor([labels]), ~ignored, ignored)


def plain_loss(decoded, boxes, labels, config):
    """One box and one position at a time."""
    scores = decoded.class_logits[0].sigmoid()
    ious = box_iou(boxes, decoded.boxes[0])
    claims = {}
    aligned = scores[:, labels].T.detach() ** config.alpha * (ious + 0.01) ** config.beta
    for g, (left, top, right, bottom) in enumerate(boxes.tolist()):
        inside = [a for a, (x, y) in enumerate(decoded.centres.tolist()) if left < x < right and top < y < bottom]
        for a in sorted(inside, key=lambda a: -aligned[g, a])[: config.top_k]:
            claims[a] = g if a not in claims or ious[g, a] > ious[claims[a], a] else claims[a]
    wanted, box, dfl, count = torch.zeros_like(scores), 0, 0, 0
    for a, g in claims.items():
        own = [other for other in claims if claims[other] == g]
        weight = aligned[g, a] / aligned[g, own].max()
        wanted[a, labels[g]] = weight * ious[g, own].max()
        box += weight * (1 - generalized_box_iou(decoded.boxes[0, a, None], boxes[g, None])[0, 0])
        reach = torch.cat([decoded.centres[a] - boxes[g, :2], boxes[g, 2:] - decoded.centres[a]]) / decoded.strides[a]
        for logs, place in zip(decoded.side_logits[0, a].log_softmax(1), (reach - FIRST_BIN).tolist(), strict=True):
            low = min(int(place), BINS - 2)
            dfl -= weight * (logs[low] * (low + 1 - place) + logs[low + 1] * (place - low)) / 4
        count += weight
    return count, {
        "box_loss": box,
        "dfl_loss": dfl,
        "cls_loss": torch.nn.functional.binary_cross_entropy(scores, wanted, reduction="sum"),
    }


@pytest.mark.parametrize("seed", range(3))
def test_the_losses_equal_a_plain_reference(seed):
    truth, config = targets([[5, 5, 70, 60], [15, 9, 77, 63], [61, 3, 95, 41]], [0, 2, 2]), DetectionLossConfig()
    decoded = decode_maps(random_maps(seed))
    loss = dense_loss(decoded, truth, config)
    torch.testing.assert_close(
        (loss.count, loss.parts), plain_loss(decoded, truth.boxes[0], truth.labels[0], config), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("pairs", [1, 500])
def test_boxes_are_assigned_alike_in_chunks_and_the_first_of_two_equal_boxes_wins(pairs, monkeypatch):
    corners = 60 * torch.rand(20, 2, generator=torch.Generator().manual_seed(0))
    boxes = torch.cat([corners, corners + 25], 1).tolist()
    truth = targets([*boxes, *boxes], [number % 2 for number in range(40)])
    decoded = decode_maps(random_maps(0))
    at_once = assign(decoded, truth, DetectionLossConfig())
    assert at_once.weights[0, :20].any() and not at_once.weights[0, 20:].any()
    monkeypatch.setattr("accel_trainer.tasks.detection.models.dense_head.PAIRS_ON_A_CPU", pairs)
    torch.testing.assert_close(assign(decoded, truth, DetectionLossConfig()), at_once)


def test_both_ious_equal_torchvisions():
    corners = torch.rand(2, 20, 2, 2, generator=torch.Generator().manual_seed(0)).sort(2).values.flatten(2) * 100
    first, second = corners
    torch.testing.assert_close(iou(first[:, None], second), box_iou(first, second))
    torch.testing.assert_close(generalised_iou(first[:, None], second), generalized_box_iou(first, second))


def test_nms_suppresses_within_a_class_and_drops_low_scores_and_broken_boxes():
    boxes = torch.tensor([[0, 0, 10, 10], [0, 0, 10, 11], [20, 20, 30, 30], [0, 0, torch.nan, 5]])
    scores = torch.tensor([[0.9, 0.0], [0.8, 0.7], [0.1, 0.0], [1.0, 1.0]])
    kept = nms(boxes, scores, NmsConfig(min_score=0.2))
    assert torch.equal(kept.boxes, boxes[:2])
    assert kept.labels.tolist() == [0, 1]
    assert kept.scores.tolist() == pytest.approx([0.9, 0.7])


def test_a_box_between_positions_is_still_learnt():
    decoded = decode_maps(random_maps())
    found = assign(decoded, targets([[7, 7, 9, 9]], [1]), DetectionLossConfig())
    assert found.weights.max() == 1
    centres = decoded.centres[found.positions[found.weights > 0]]
    assert sorted(centres.tolist()) == [[4, 4], [4, 12], [8, 8], [12, 4], [12, 12]]


def test_a_crowd_is_neither_object_nor_background_for_its_class():
    maps = random_maps()
    loss = dense_loss(decode_maps(maps), targets([[0, 0, 48, 64]], [1], [True]), DetectionLossConfig())
    loss.total.backward()
    pushed = maps[0].grad[0, SIDE_CHANNELS:] != 0
    assert loss.count == 0 and not pushed[1, :, :6].any() and pushed[1, :, 6:].all() and pushed[[0, 2]].all()


def reference_scores(truth, results):
    """pycocotools' first six figures, and its AP for each category id."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()):
        known = COCO()
        known.dataset = {"info": {}} | truth
        for number, item in enumerate(truth["annotations"], 1):
            item.update(id=number, area=item.get("area", item["bbox"][2] * item["bbox"][3]))
        known.createIndex()
        evaluation = COCOeval(known, known.loadRes([dict(row) for row in results]), "bbox")
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    names = {item["id"]: item["name"] for item in truth["categories"]}
    scores = dict(zip(["ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large"], evaluation.stats, strict=False))
    for index, category in enumerate(evaluation.params.catIds):
        precision = evaluation.eval["precision"][:, :, index, 0, -1]
        scores |= {f"ap/{names[category]}": precision.mean(), f"ap50/{names[category]}": precision[0].mean()}
    return {name: value for name, value in scores.items() if value >= 0}


def test_scores_equal_pycocotools_on_cocos_own_example():
    folder = real_data("detection/coco_metric")
    truth = json.loads((folder / "instances_val2014_100.json").read_text())
    results = json.loads((folder / "instances_val2014_fakebbox100_results.json").read_text())
    labels, data, found = {item["id"]: label for label, item in enumerate(truth["categories"])}, [], {}
    for index, image in enumerate(sorted(truth["images"], key=lambda image: image["id"])):
        own = [item for item in truth["annotations"] if item["image_id"] == image["id"]]
        boxes = np.array([item["bbox"] for item in own]).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        columns = zip(*((labels[a["category_id"]], bool(a["iscrowd"]), a["area"]) for a in own), strict=True)
        data.append(Sample("", None, image["width"], image["height"], boxes, *map(np.array, columns)))
        rows = [row for row in results if row["image_id"] == image["id"]]
        found[index] = Detections(
            xywh=np.array([row["bbox"] for row in rows]).reshape(-1, 4),
            scores=np.array([row["score"] for row in rows]),
            labels=np.array([labels[row["category_id"]] for row in rows], int),
        )
    scores = coco_scores(data, found, [item["name"] for item in truth["categories"]]).metrics
    assert scores == pytest.approx(reference_scores(truth, results), abs=1e-9)
    assert (scores["ap"], scores["ap50"]) == pytest.approx((0.5046, 0.6970), abs=1e-4)


def test_perfect_boxes_score_one_and_none_score_zero():
    data = samples()
    for sample in data:
        sample.areas = np.ones(2)
    perfect = {index: Detections(to_xywh(sample.boxes), np.ones(2), sample.labels) for index, sample in enumerate(data)}
    nothing = Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int))
    assert coco_scores(data, perfect, CLASSES).metrics["ap"] == pytest.approx(1)
    assert coco_scores(data, dict.fromkeys(perfect, nothing), CLASSES).metrics["ap"] == 0


def detector_on(backbone, frozen_stride):
    config = DetectionConfig()
    config.model = dataclasses.replace(config.model, name="pico", backbone=backbone, frozen_stride=frozen_stride)
    return BuiltInArchitecture(config, ["a"]).build(weights_follow=True)


@pytest.mark.parametrize(
    ("stride", "trained_stages", "warning"),
    [(1, 6, "freezes nothing"), (4, 3, None), (32, 0, "freezes all")],
)
def test_a_frozen_stride_that_freezes_nothing_or_all_is_named(stride, trained_stages, warning, monkeypatch):
    warnings = []
    logger = "accel_trainer.tasks.detection.models.built_in.log.warning"
    monkeypatch.setattr(logger, lambda text, *values: warnings.append(text % values))
    body = detector_on("test_resnet", stride).backbone.body
    trained = [stage for stage in body.children() if any(weight.requires_grad for weight in stage.parameters())]
    assert len(trained) == trained_stages
    assert [warning in text for text in warnings] == ([True] if warning else [])


def test_a_backbone_for_one_image_size_is_refused_before_it_is_frozen():
    with pytest.raises(UsageError, match="backbone maxvit_pico_rw_256"):
        detector_on("maxvit_pico_rw_256", 4)


def test_a_head_on_a_backbone_begins_below_a_rare_classs_share_of_the_positions():
    """One object in ten crops, with five positions' worth of score. Above that, its weights all turn negative."""
    model = Detector("nano", 3, Backbone(DIMENSIONS["nano"])).eval()
    with torch.no_grad():
        scores = model(torch.rand(1, 3, 320, 320))[0][:, -3:].sigmoid()
    assert scores.mean() < 0.1 * 5 / 40**2
