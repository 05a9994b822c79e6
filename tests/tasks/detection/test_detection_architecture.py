"""A model with its own outputs, loss and decoding works with every command."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from harness import cli, series, summary
from labelled import CLASSES, coco_set
from torch import nn

from accel_trainer import Loss, Progress, parse
from accel_trainer.tasks.detection import task as task_module
from accel_trainer.tasks.detection.config import DetectionConfig, DetectorConfig
from accel_trainer.tasks.detection.data.boxes import ScoredBoxes
from accel_trainer.tasks.detection.models import choose_architecture
from accel_trainer.tasks.detection.models.architecture import Architecture, Candidates
from accel_trainer.tasks.detection.models.detector import Detector
from accel_trainer.tasks.detection.task import DetectionTask


class OneBoxPerClass(nn.Module):
    """Each class's box lies around the mean of its attention over the pixels."""

    def __init__(self, classes):
        super().__init__()
        self.attention = nn.Conv2d(3, classes, 1)
        self.half_size = nn.Parameter(torch.tensor([8.0, 12.0]))

    def forward(self, images):
        logits = 10 * self.attention(images)
        attention = logits.flatten(2).softmax(2).view_as(logits)
        x = (attention.sum(2) * torch.arange(images.shape[3])).sum(2)
        y = (attention.sum(3) * torch.arange(images.shape[2])).sum(2)
        centres = torch.stack([x, y], 2)
        boxes = torch.cat([centres - self.half_size, centres + self.half_size], 2)
        return {"boxes": boxes, "scores": logits.amax((2, 3)).sigmoid()}


class Queries(Architecture):
    """No maps, no strides and no NMS."""

    def build(self, weights_follow):
        return OneBoxPerClass(len(self.classes))

    def forward(self, model, images):
        return model(images)

    def loss(self, outputs, targets):
        predicted = outputs["boxes"].take_along_dim(targets.labels[..., None], 1)
        distance = ((predicted - targets.boxes).abs().mean(2) * targets.real).sum()
        return Loss(distance, targets.real.sum(), {"distance": distance})

    def decode(self, outputs):
        return Candidates(outputs["boxes"], outputs["scores"][..., None] * torch.eye(len(self.classes)))

    def pick(self, outputs, limits):
        scores, labels = outputs["scores"].sort(1, descending=True)
        boxes = outputs["boxes"].take_along_dim(labels[..., None], 1)
        return [ScoredBoxes(*image) for image in zip(boxes, scores, labels, strict=True)]


def use_queries():
    task_module.choose_architecture = Queries


def test_a_new_architecture_trains_scores_predicts_and_exports(run):
    flags = "--data.size 96 --duration 60 --log.every 1 --augment.mosaic 0 --optim.name adamw --optim.lr 0.05"
    cli("detection --precision fp32 --out", run, "--data.path", coco_set("set"), flags, before=use_queries)
    metrics = summary(run)["metrics"]
    assert metrics["val/ap50"] > 0.5
    assert len(series(run, "train/distance")) == 60
    assert json.loads(cli("evaluate", run, "--precision fp32", before=use_queries).stdout) == metrics

    cli("predict", run, "set/test --to drawn --precision fp32", before=use_queries)
    predicted = json.loads(Path("drawn/predictions.json").read_text())
    tested = json.loads((run / "predictions/test.json").read_text())
    assert len(predicted) == 3 * len(CLASSES)
    assert [row["bbox"] for row in predicted] == [row["bbox"] for row in tested]

    cli("export", run, "--to exported", before=use_queries)
    images = np.zeros((2, 3, 64, 96), np.float32)
    boxes, scores = onnxruntime.InferenceSession("exported/model.onnx").run(None, {"images": images})
    assert boxes.shape == (2, len(CLASSES), 4)
    assert scores.shape == (2, len(CLASSES), len(CLASSES))


def small_task(*flags):
    return DetectionTask(parse(DetectionConfig, ["--model.name", "pico", *map(str, flags)]))


def test_evaluation_runs_the_model_once_for_each_batch():
    task = small_task("--data.path", coco_set("set"), "--data.size", 96)
    model = task.build_model().eval()
    calls = []
    model.register_forward_hook(lambda *_: calls.append(1))
    batch = task.dataset("val").take(range(8))
    evaluator = task.evaluator("val", Progress(0, 0, 1))
    with torch.no_grad():
        evaluator.update(model, batch)
    assert len(calls) == len(batch)
    assert {"ap", "loss"} <= evaluator.compute([evaluator.state()]).keys()


@pytest.mark.parametrize(("flags", "size"), [([], 96), (["--data.size", 64], 64)])
def test_the_stored_size_and_other_data_are_used_and_leave_the_config_alone(flags, size):
    Path("classes.json").write_text(json.dumps({"classes": CLASSES, "category_ids": [1, 2, 3], "size": 96}))
    task = small_task(*flags)
    task.load_assets(Path(), training=False)
    task.score_on(str(coco_set("set", [("train", 1)])))
    (batch,) = task.dataset("val").take([0])
    assert max(batch.pixels.shape) == size
    assert task.config == small_task(*flags).config


def built_in_network(classes):
    return Detector("pico", classes)


def adapted_to_other_classes(name):
    """The weights of a model of the classes a and b, and those that a model of b, c and d is given."""
    config = DetectionConfig(model=DetectorConfig(name))
    stored = choose_architecture(config, ["a", "b"]).build(weights_follow=False).state_dict()
    architecture = choose_architecture(config, ["b", "c", "d"])
    model = architecture.build(weights_follow=True)
    model.load_state_dict(architecture.adapt_weights(model, stored, ["a", "b"]))
    return stored, model.state_dict()


def test_a_factorys_detector_keeps_the_classes_that_it_shares():
    stored, adapted = adapted_to_other_classes(f"{__name__}:built_in_network")
    assert torch.equal(adapted["heads.0.classes.weight"][0], stored["heads.0.classes.weight"][1])


def test_another_models_layers_start_afresh_where_their_shape_changes():
    stored, adapted = adapted_to_other_classes("own_models:detector")
    assert len(adapted["levels.0.weight"]) == len(stored["levels.0.weight"]) + 1


def test_another_models_layers_are_kept_where_their_shape_stays():
    architecture = choose_architecture(DetectionConfig(model=DetectorConfig("own_models:detector")), ["b", "c"])
    stored = architecture.build(weights_follow=False).state_dict()
    adapted = architecture.adapt_weights(architecture.build(weights_follow=True), stored, ["a", "b"])
    assert torch.equal(adapted["levels.0.weight"], stored["levels.0.weight"])
