"""transformers' detectors. DETR has its real weights; the other families are small, with random ones."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from harness import assert_same_run, checkpoint, cli, series, summary
from labelled import coco_set, picture, scenes
from matplotlib import cbook
from PIL import Image
from safetensors.torch import load_file, save_file
from test_detection import weights_from_the_hub

from accel_trainer import Draw, Progress, load, parse
from accel_trainer.tasks.detection.config import DetectionConfig
from accel_trainer.tasks.detection.models.pretrained_loss import labels_of
from accel_trainer.tasks.detection.task import DetectionTask

KNOWN = ["N/A", "Red", "cat", "N/A", "blue"]
SIZE = 64
QUERIES = {"num_queries": 12, "d_model": 32, "decoder_layers": 2, "decoder_ffn_dim": 32, "decoder_attention_heads": 2}
ENCODER = {"encoder_layers": 1, "encoder_ffn_dim": 32, "encoder_attention_heads": 2, "dropout": 0.0}
STAGES = {"embedding_size": 8, "hidden_sizes": [8, 16, 24, 32], "depths": [1] * 4, "out_indices": [2, 3, 4]}
HYBRID = {"encoder_in_channels": [16, 24, 32], "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}


def detr_like(family, **more):
    kind, processor = (getattr(transformers, family + part) for part in ("Config", "ImageProcessor"))
    config = kind(backbone_config=transformers.ResNetConfig(**STAGES), auxiliary_loss=True, **QUERIES | ENCODER | more)
    return config, processor(size={"shortest_edge": SIZE, "longest_edge": 128})


def rt_detr_like(kind, **more):
    backbone = transformers.RTDetrResNetConfig(**STAGES)
    config = kind(backbone_config=backbone, num_denoising=8, **QUERIES | ENCODER | HYBRID | more)
    return config, transformers.RTDetrImageProcessor(size={"height": SIZE, "width": SIZE})


def yolos():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.YolosConfig(image_size=[SIZE, 96], num_detection_tokens=12, **sizes)
    return config, transformers.YolosImageProcessor(size={"shortest_edge": SIZE, "longest_edge": 128})


FAMILIES = {
    "detr": lambda: detr_like("Detr"),
    "conditional_detr": lambda: detr_like("ConditionalDetr"),
    "deformable_detr": lambda: detr_like("DeformableDetr", num_feature_levels=3),
    "rt_detr": lambda: rt_detr_like(transformers.RTDetrConfig),
    "rt_detr_v2": lambda: rt_detr_like(transformers.RTDetrV2Config),
    "d_fine": lambda: rt_detr_like(transformers.DFineConfig, hidden_size=32),
    "yolos": yolos,
}


def saved(family):
    """Many weights start at zero or nearly, and then all queries would tie."""
    torch.manual_seed(0)
    config, processor = FAMILIES[family]()
    config.id2label = dict(enumerate(KNOWN))
    model = transformers.AutoModelForObjectDetection.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(family)
    processor.save_pretrained(family)
    return family


def task_on_rectangles(name):
    flags = f"--model.name {name} --data.path {coco_set('set')} --data.size {SIZE} --augment.mosaic 0.5"
    return DetectionTask(parse(DetectionConfig, flags.split()))


def assert_agrees_with_transformers(name, image, least_score, pixels):
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    model = transformers.AutoModelForObjectDetection.from_pretrained(name)
    with torch.no_grad():
        outputs = model(**processor(image, return_tensors="pt"))
    (theirs,) = processor.post_process_object_detection(outputs, least_score, [image.size[::-1]])
    ours = load(name, flags=["--precision", "fp32"]).predict(image, min_score=least_score)
    best = theirs["scores"].argsort(descending=True)[:5]
    assert len(best)
    for index in best:
        left, top, right, bottom = theirs["boxes"][index].numpy().clip(0, image.size * 2)
        label = model.config.id2label[theirs["labels"][index].item()]
        assert any(
            row["category"].startswith(label)
            and row["bbox"] == pytest.approx([left, top, right - left, bottom - top], abs=pixels)
            and row["score"] == pytest.approx(theirs["scores"][index].item(), abs=pixels / 100)
            for row in ours
        )


@pytest.mark.parametrize("family", FAMILIES)
def test_untrained_it_finds_what_transformers_does(family):
    _, scene = list(scenes(2).items())[1]
    image = picture(*scene).resize((SIZE, SIZE)) if "rt_" in family or "fine" in family else picture(*scene)
    assert_agrees_with_transformers(saved(family), image, least_score=0.001, pixels=0.02)


def test_so_does_the_real_detr_on_a_photograph():
    weights_from_the_hub("facebook/detr-resnet-50")
    photograph = Image.open(cbook.get_sample_data("grace_hopper.jpg"))
    assert_agrees_with_transformers("facebook/detr-resnet-50", photograph, least_score=0.7, pixels=1)


@pytest.mark.parametrize("family", FAMILIES)
def test_known_classes_keep_their_scores_and_boxes(family):
    task = task_on_rectangles(saved(family))
    model = task.build_model()
    original = transformers.AutoModelForObjectDetection.from_pretrained(family).state_dict()
    assert task.info.classes == ["blue", "green", "red"]
    by_class = 0
    for name, tensor in model.model.state_dict().items():
        if tensor.shape == original[name].shape:
            assert torch.equal(tensor, original[name]), name
        else:
            assert torch.equal(tensor[[0, 2]], original[name][[4, 1]]), name
            assert torch.equal(tensor[3:], original[name][len(KNOWN) :]), name
            by_class += 1
    assert by_class >= 2


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_is_transformers_own_of_each_image_however_the_batch_is_split(family):
    task = task_on_rectangles(saved(family))
    model = task.build_model().eval()  # Without the random queries that some train on.

    def loss_of(*indices):
        indices = np.array(indices)
        batch = task.dataset("train").batch(Draw(indices, 0 * indices, indices.astype(np.uint64), Progress(0, 0, 9)))
        return batch, task.loss(model, batch, None)

    _, whole = loss_of(0, 1, 2)
    parts = [loss_of(0, 1)[1], loss_of(2)[1]]  # Two images, as there are two layers.
    assert whole.count == sum(part.count for part in parts)
    assert whole.total.item() == pytest.approx(sum(part.total.item() for part in parts), rel=1e-4)

    batch, ours = loss_of(2)
    model.model.loss_function = model.model.loss_function.own_loss
    labels = labels_of(batch)
    theirs = model.model((batch.inputs() - model.mean) / model.std, labels=labels).loss
    assert (ours.total / ours.count).item() == pytest.approx(theirs.item(), rel=1e-4)


def fine_tune(out, name, *flags, **options):
    common = f"--model.name {name} --data.path set --data.size {SIZE} --log.every 1 --precision fp32 --eval.every 0"
    return cli("detection --out", out, common, *flags, **options)


@pytest.mark.parametrize("family", ["detr", "d_fine"])
def test_a_fine_tuned_run_needs_its_source_no_more_and_resumes_exactly(run, reference, family):
    coco_set("set")
    flags = "--duration 4 --checkpoint.every 2 --checkpoint.keep all"
    fine_tune(reference, saved(family), flags)
    assert "val/ap" in summary(reference)["initial_metrics"]
    shutil.rmtree(family)
    shutil.copytree(reference, run)
    shutil.rmtree(checkpoint(run, 4))
    (run / "summary.json").unlink()
    fine_tune(run, family, flags)
    assert_same_run(run, reference)
    assert json.loads(cli("evaluate", run, "--precision fp32").stdout) == summary(run)["metrics"]

    square = picture(*next(iter(scenes(1).values()))).resize((SIZE, SIZE))
    best = load(run, flags=["--precision", "fp32"]).predict(square, min_score=0.0)[0]
    cli("export", run, "--to out --nms --min-score 0")
    pixels = np.asarray(square, np.float32).transpose(2, 0, 1)[None] / 255
    _, scores, labels, _ = onnxruntime.InferenceSession("out/model.onnx").run(None, {"images": pixels})
    described = json.loads(Path("out/model.json").read_text())
    assert not described["nms"]["needed"]
    assert (described["classes"][labels[scores.argmax()]], scores.max()) == (
        best["category"],
        pytest.approx(best["score"], abs=1e-4),
    )


def test_two_processes_that_accumulate_take_the_updates_of_one(run, reference):
    coco_set("set")
    fine_tune(reference, saved("detr"), "--duration 3 --batch-size 6")
    fine_tune(run, "detr", "--duration 3 --batch-size 6 --micro-batch-size 1", processes=2)
    for name in ("train/loss", "train/grad_norm"):
        assert series(run, name) == pytest.approx(series(reference, name), rel=1e-3)


@pytest.mark.parametrize("family", ["rt_detr", "deformable_detr", "yolos"])
def test_the_other_families_train_in_bf16(run, family):
    coco_set("set")
    fine_tune(run, saved(family), "--duration 2 --precision bf16")
    assert summary(run)["skipped_updates"] == 0 and min(series(run, "train/grad_norm").values()) > 0


def test_a_model_that_is_no_detector_is_refused(run):
    coco_set("set")
    transformers.ResNetConfig().save_pretrained("classifier")
    fine_tune(run, "classifier", ok=False).refused("none of transformers' own object detectors")


def test_weights_that_are_missing_are_refused_by_name():
    path = Path(saved("detr"), "model.safetensors")
    weights = load_file(path)
    weights["spare"] = weights.pop("bbox_predictor.layers.0.bias")
    save_file(weights, path)
    result = cli("detection --model.name ./detr --data.size 64 --debug --data.path", coco_set("set"), ok=False)
    assert "LOAD REPORT" not in result.refused("would be random: bbox_predictor.layers.0.bias").output
