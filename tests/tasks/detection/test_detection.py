import json
import math
import os
import re
import shutil
import subprocess
import sys
from http import HTTPStatus
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from harness import assert_same_run, assert_same_tensors, checkpoint, cli, series, stop_soon, summary, weights
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from labelled import CLASSES, coco, coco_set, images, picture, scenes, voc, write
from PIL import Image
from safetensors.torch import load_file
from test_detection_model import reference_scores
from torchvision.ops import box_convert, box_iou

from accel_trainer import load
from accel_trainer.tasks.detection.config import MODEL_SIZES, ImagesConfig
from accel_trainer.tasks.detection.models.detector import Detector
from accel_trainer.tasks.detection.readers.loading import read_images
from accel_trainer.tasks.detection.scoring.detections import to_xywh

QUICK = "--model.name pico --data.size 96 --batch-size 4 --precision fp32 --log.every 1"
REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.TOO_MANY_REQUESTS)


def detection(out, *flags, **options):
    return cli("detection --out", out, QUICK, *flags, **options)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run that has learnt the rectangles, and its data."""
    folder = tmp_path_factory.mktemp("trained")
    data = coco_set(folder / "set")
    env = {"WANDB_MODE": "offline", "ACCEL_TRAINER_CACHE": folder / "cache", "CUDA_VISIBLE_DEVICES": ""}
    result = detection(folder / "run", "--data.path", data, "--duration 120 --eval.every 60 --wandb.examples", env=env)
    return folder / "run", data, result


def test_it_learns_and_its_predictions_score_the_same_in_pycocotools(trained):
    run, data, result = trained
    metrics = summary(run)["metrics"]
    assert metrics["val/ap50"] > 0.8 and "12 / 24" in result.stdout
    for split in ("val", "test"):
        truth = json.loads((data / split / "_annotations.coco.json").read_text())
        rows = json.loads((run / "predictions" / f"{split}.json").read_text())
        own = {name[len(split) + 1 :]: value for name, value in metrics.items() if name.startswith(f"{split}/ap")}
        assert own == pytest.approx(reference_scores(truth, rows), abs=1e-6)
        names = {item["id"]: item["name"] for item in truth["categories"]}
        files = {item["id"]: item["file_name"] for item in truth["images"]}
        assert all(
            (row["category"], row["file_name"]) == (names[row["category_id"]], files[row["image_id"]]) for row in rows
        )
    assert all(len(series(run, f"train/{part}_loss")) == 120 for part in ("box", "dfl", "cls"))


def test_pictures_are_written_and_sent_to_wandb(trained):
    run = trained[0]
    for name in ("training_batch", "predictions", "precision_recall", "confusion"):
        assert np.asarray(Image.open(run / "pictures" / f"{name}.png")).std() > 10
        assert list(run.glob(f"wandb/offline-run-*/files/media/images/**/{name}*.png"))


def test_the_average_is_exported_and_the_raw_weights_resume(trained):
    saved = checkpoint(trained[0], 120)
    assert_same_tensors(weights(trained[0]), load_file(saved / "ema.safetensors"))
    key = "heads.0.classes.weight"
    assert not torch.equal(weights(trained[0])[key], load_file(saved / "model.safetensors")[key])
    Detector("pico", 3).load_state_dict(weights(trained[0], "best"))


@pytest.mark.parametrize("processes", [1, 3])
def test_scores_are_the_same_on_any_number_of_processes(trained, processes):
    assert (
        json.loads(cli("evaluate", trained[0], "--precision fp32", processes=processes).stdout)
        == summary(trained[0])["metrics"]
    )


def test_other_data_is_scored_by_class_name(trained):
    images("other", scenes(11, seed=1))
    voc("other", scenes(11, seed=1))
    scores = json.loads(cli("evaluate", trained[0], "--precision fp32 --data.path other").stdout)
    assert scores["val/ap"] == pytest.approx(summary(trained[0])["metrics"]["val/ap"], abs=1e-3)
    file = next(Path("other").glob("*.0.xml"))
    write(file, file.read_text().replace("blue", "mauve"))
    cli("evaluate", trained[0], "--data.path other", ok=False).refused("mauve", "line 3")


def test_predict_draws_and_lists_boxes_in_original_pixels(trained):
    ((name, (size, objects)),) = scenes(1).items()
    Path("in/deep").mkdir(parents=True)
    Image.open(trained[1] / "train" / f"{name}.png").resize((size[0] * 4, size[1] * 4)).save("in/deep/a.b.jpg")
    write("in/broken.png", "no")
    cli("predict", trained[0], "in --to out", ok=False).refused("broken.png")
    rows = json.loads(Path("out/predictions.json").read_text())
    assert Image.open("out/deep/a.b.jpg").size == (size[0] * 4, size[1] * 4)
    for label, left, top, right, bottom in objects:
        best = next(row for row in rows if row["category"] == label)
        assert best["bbox"] == pytest.approx(4 * np.array([left, top, right - left, bottom - top]), abs=16)
    before = Path("in/deep/a.b.jpg").read_bytes()
    cli("predict", trained[0], "in/deep/a.b.jpg --to in/deep", ok=False).refused("overwrite")
    assert Path("in/deep/a.b.jpg").read_bytes() == before


def test_predict_spares_a_file_with_the_name_that_a_converted_picture_would_get(trained):
    Image.new("RGB", (64, 64)).save("a.bmp")
    theirs = write("out/a.bmp.png", "someone's")
    cli("predict", trained[0], "a.bmp --to out", ok=False).refused("overwrite")
    assert theirs.read_text() == "someone's"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", ["An image, or a folder"]),
        (". --min-score high", ["--min-score"]),
        (". --min-score 1", ["below 1"]),
        (". --x", ["--x"]),
    ],
)
def test_mistakes_in_predicts_arguments_are_explained(trained, arguments, words):
    cli("predict", trained[0], arguments, ok=False).refused(*words)


def test_exported_onnx_finds_what_the_run_found(trained):
    import onnxruntime

    run, data, _ = trained
    cli("export", run, "--to out")
    rows = json.loads((run / "predictions/test.json").read_text())
    best = next(row for row in rows if row["image_id"] == 10)  # 96 by 64, so it needs no scaling or padding.
    pixels = np.asarray(Image.open(data / "test" / best["file_name"]), np.float32).transpose(2, 0, 1)[None] / 255
    boxes, scores = onnxruntime.InferenceSession("out/model.onnx").run(["boxes", "scores"], {"images": pixels})
    position, label = np.unravel_index(scores[0].argmax(), scores[0].shape)
    x, y, width, height = best["bbox"]
    assert json.loads(Path("out/model.json").read_text())["classes"][label] == best["category"]
    assert [*boxes[0, position], scores.max()] == pytest.approx([x, y, x + width, y + height, best["score"]], abs=0.02)


def test_a_new_stage_keeps_the_classes_that_it_shares(trained, run):
    def edit(document):
        document["categories"][0]["name"] = "zebra"
        document["categories"].append({"id": 1, "name": "extra"})

    images("set", scenes(6))
    coco("set/all.json", scenes(6), ids=(9, 5, 3), edit=edit)
    detection(run, "--data.path set --duration 1 --checkpoint.keep all --init-from", trained[0])
    assert summary(run)["classes"] == ["extra", "red", "green", "zebra"]
    start, before = load_file(checkpoint(run, 0) / "model.safetensors"), weights(trained[0], "best")
    for key, value in start.items():
        rows = (value[[1, 2]], before[key][[2, 1]]) if ".classes." in key else (value, before[key])
        assert torch.equal(*rows), key


@pytest.mark.parametrize(("processes", "resume_at", "workers"), [(1, 3, 0), (1, 5, 2), (2, 4, 0)])
def test_resume_across_the_end_of_mosaic_is_exact(run, reference, processes, resume_at, workers):
    flags = "--data.path", coco_set("set"), "--duration 7 --augment.mosaic 1 --augment.mosaic-until 0.5 --eval.every 2"
    detection(reference, *flags, "--checkpoint.every 1 --checkpoint.keep all", processes=processes)
    shutil.copytree(reference, run)
    for later in range(resume_at + 1, 8):
        shutil.rmtree(checkpoint(run, later))
    (run / "summary.json").unlink()
    detection(run, *flags, f"--workers {workers}", processes=processes)
    assert summary(run)["resumed_from"] == resume_at
    assert_same_run(run, reference)


def test_changed_labels_are_refused_on_resume(run):
    detection(run, "--data.path", coco_set("set"), "--duration 1")
    coco("set/train/_annotations.coco.json", scenes(12), edit=lambda document: document["annotations"].pop())
    detection(run, "--data.path set --duration 2", ok=False).refused("data.train")


def test_a_process_with_only_background_is_harmless_and_its_false_boxes_count(run):
    def keep_one(document):
        del document["annotations"][2:]

    for seed, split in enumerate(("train", "val")):
        images(f"set/{split}", scenes(6, seed))
        coco(f"set/{split}/labels.json", scenes(6, seed), edit=keep_one)
    detection(run, "--data.path set --duration 6 --augment.mosaic 0 --nms.min-score 0", processes=2)
    assert summary(run)["skipped_updates"] == 0 and all(value.isfinite().all() for value in weights(run).values())
    assert all(map(math.isfinite, series(run, "train/grad_norm").values()))
    rows = json.loads((run / "predictions/val.json").read_text())
    truth = json.loads(Path("set/val/labels.json").read_text())
    assert len({row["image_id"] for row in rows}) == 6
    assert summary(run)["metrics"]["val/ap"] == pytest.approx(reference_scores(truth, rows)["ap"], abs=1e-6)


@pytest.mark.parametrize(
    "model",
    [
        *(f"--model.name {size}" for size in MODEL_SIZES),
        "--model.backbone test_resnet --model.no-pretrained",
        "--model.backbone test_vit --model.no-pretrained",
        "--model.name own_models:detector",
        "--precision bf16",
    ],
)
def test_every_model_takes_a_real_update(run, model):
    coco_set("set", [("train", 4)])
    flags = "--data.path set --data.size 64 --data.val-fraction 0 --duration 1 --checkpoint.keep all"
    detection(run, flags, model)
    before, after = (load_file(checkpoint(run, step) / "model.safetensors") for step in (0, 1))
    changed = [not torch.equal(before[key], after[key]) for key in before if key.endswith("weight")]
    assert np.mean(changed) > 0.9 and (summary(run)["parameters"] >= 20e6) == model.endswith("large")


def weights_from_the_hub(repository):
    """Skips the test if the hub cannot be reached or refuses. Any other error, such as a missing file, fails it."""
    try:
        return load_file(hf_hub_download(repository, "model.safetensors"))
    except LocalEntryNotFoundError as error:  # The client's word for: no answer from the hub, and no cached copy.
        pytest.skip(f"the hub cannot be reached: {error}")
    except HfHubHTTPError as error:
        if error.response.status_code not in REFUSALS:
            raise
        pytest.skip(f"the hub refuses {repository}: {error}")


def test_a_pretrained_backbone_starts_from_its_weights_and_then_needs_no_network(run):
    pretrained = weights_from_the_hub("timm/resnet18.a1_in1k")
    flags = "--model.backbone timm/resnet18.a1_in1k --data.size 64 --duration 1 --checkpoint.keep all"
    detection(run, "--data.path", coco_set("set", [("train", 4)]), flags)
    start = load_file(checkpoint(run, 0) / "model.safetensors")
    assert torch.equal(start["backbone.body.layer4.1.conv2.weight"], pretrained["layer4.1.conv2.weight"])

    # A new interpreter, since the hub's client reads these as it is imported, and the harness's forks have it already.
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(Path("empty").absolute())}
    command = [sys.executable, "-m", "accel_trainer", "evaluate", run]
    result = subprocess.run(command, env=offline, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_the_photos_preset_keeps_its_early_stages_and_statistics_and_resumes_exactly(run, reference):
    pretrained = weights_from_the_hub("timm/mobilenetv3_large_100.ra_in1k")
    data = coco_set("set", [("train", 8), ("val", 2)])
    command = f"detection --config detection_photos --data.path {data} --device cpu --data.size 96 --augment.crop 64"
    command += " --model.backbone mobilenetv3_large_100.ra_in1k --model.frozen-stride 4"  # It has batch norms.
    command += " --duration 3 --batch-size 2 --eval.every 0"
    cli(command, "--out", reference)
    trained = load_file(checkpoint(reference, 3) / "model.safetensors")
    backbone = {name.removeprefix("backbone.body."): value for name, value in trained.items() if ".body." in name}
    changed = {name for name, value in backbone.items() if not torch.equal(value, pretrained[name])}
    assert {name.split(".")[1] for name in changed} == set("23456")  # Blocks 0 and 1 end at stride 4.
    assert not any("running" in name for name in changed)

    cli(command, "--out", run, before=stop_soon)
    assert summary(run)["status"] != "finished"
    cli(command, "--out", run)
    assert_same_run(run, reference)
    cli("export", run, "--to exported")


def test_without_data_it_trains_on_synthetic_shapes(run):
    result = cli("detection --debug")
    assert "synthetic shapes" in result.stdout and "val/ap50" in result.stdout and not Path("runs").exists()


def test_class_names_stay_text(run):
    def edit(document):
        for category, name in zip(document["categories"], ["$\\bad{$", "<b>a/b", "_\x1b[31m猫"], strict=True):
            category["name"] = name

    images("set", scenes(6))
    coco("set/all.json", scenes(6), edit=edit)
    result = detection(run, "--data.path set --duration 1 --data.val-fraction 0.5")
    assert "\x1b" not in result.output and "<b>" not in (run / "report.html").read_text()
    assert "val/ap/<b>a/b" in summary(run)["metrics"] and len(CLASSES) == len(summary(run)["classes"])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--data.size 100", ["multiple of 32"]),
        ("--model.name resnet18", ["--model.backbone"]),
        ("--model.backbone resnet19", ["not a timm model", "resnet"]),
        ("--data.path nowhere", ["nowhere", "does not exist"]),
        ("--data.path .", ["no images"]),
        ("--eval.metric loss", ["--eval.mode min"]),
    ],
)
def test_mistakes_are_explained(run, flags, words):
    detection(run, flags, ok=False).refused(*words)
    assert not run.exists()


def predicted(folder):
    return json.loads(Path(folder, "predictions.json").read_text())


def test_the_threshold_is_chosen_on_validation_and_is_predicts_default(trained):
    run, data, _ = trained
    metrics = summary(run)["metrics"]
    threshold = metrics["val/threshold"]
    assert metrics["test/threshold"] == threshold == summary(run)["threshold"] and metrics["val/f1"] > 0.7
    cli("predict", run, data / "test", "--to out --precision fp32")
    tested = json.loads((run / "predictions/test.json").read_text())
    assert [row["bbox"] for row in predicted("out")] == [row["bbox"] for row in tested if row["score"] > threshold]
    assert json.loads(cli("evaluate", run, "--data.path", data / "test").stdout)["val/threshold"] == threshold


def found_share(rows, objects):
    if not rows:
        return 0
    ious = box_iou(
        torch.tensor([box for _, *box in objects]), box_convert(torch.tensor([r["bbox"] for r in rows]), "xywh", "xyxy")
    )
    same_class = torch.tensor([[name == row["category"] for row in rows] for name, *_ in objects])
    return ((ious > 0.5) & same_class).any(1).float().mean().item()


def test_tiles_find_what_shrinking_loses_and_the_shrinking_is_told(trained):
    objects = []
    for number, (_, own) in enumerate(scenes(16, seed=7).values()):
        x, y = 96 * (number % 4), 96 * (number // 4)
        objects += [(name, left + x, top + y, right + x, bottom + y) for name, left, top, right, bottom in own]
    picture((384, 384), objects).save("large.png")
    assert "shrunk a lot" in cli("predict", trained[0], "large.png --to whole").output
    assert "shrunk a lot" not in cli("predict", trained[0], "large.png --to tiled --tile 96").output
    cli("predict", trained[0], "large.png --to sized --size 384")
    whole, tiled, sized = (found_share(predicted(folder), objects) for folder in ("whole", "tiled", "sized"))
    assert whole < 0.3 and sized > 0.8 and tiled > 0.8
    assert len(predicted("tiled")) < 1.3 * len(objects)


@pytest.mark.parametrize("label_format", ["coco", "yolo"])
def test_predicted_labels_are_read_back_and_never_written_over(trained, label_format):
    images("in/deep", scenes(3))
    images("in", scenes(2) | {"empty": ((64, 64), [])})
    cli("predict", trained[0], "in --to out --labels", label_format)
    data = read_images(ImagesConfig("out", val_fraction=0)).images
    read = [
        (str(Path(sample.source).relative_to(Path("out/images").absolute())), data.classes[label], box)
        for sample in data.splits["train"]
        for label, box in zip(sample.labels, to_xywh(sample.boxes).round(2).tolist(), strict=True)
    ]
    assert sorted(read) == sorted((row["file_name"], row["category"], row["bbox"]) for row in predicted("out"))
    assert len(data.splits["train"]) == 6 and len(read) > 6
    assert Path("out/images/empty.png").read_bytes() == Path("in/empty.png").read_bytes()
    cli("predict", trained[0], "in --to out --labels", label_format, ok=False).refused("empty folder")
    cli("predict", trained[0], "in --to out", ok=False).refused("holds a data set")


def test_a_video_is_searched_frame_by_frame_and_written_again(trained):
    frames = [scene for scene in scenes(15).values() if scene[0] == (96, 64)]
    Path("in").mkdir()
    writer = cv2.VideoWriter("in/clip.avi", cv2.VideoWriter.fourcc(*"FFV1"), 12, (96, 64))
    for scene in frames:
        writer.write(np.asarray(picture(*scene))[..., ::-1])
    writer.release()
    write("in/broken.mp4", "no")
    cli("predict", trained[0], "in --to out", ok=False).refused("broken.mp4", "not a video")
    rows = predicted("out")
    shares = [found_share([row for row in rows if row["frame"] == n], own) for n, (_, own) in enumerate(frames)]
    assert np.mean(shares) > 0.8
    written = cv2.VideoCapture("out/clip.avi.mp4")
    assert (written.get(cv2.CAP_PROP_FRAME_COUNT), written.get(cv2.CAP_PROP_FPS)) == (len(frames), 12)
    assert sorted(file.name for file in Path("out").iterdir()) == ["clip.avi.mp4", "predictions.json"]


def test_onnx_with_the_suppression_returns_what_predict_does(trained):
    import onnxruntime

    wide = {name: scene for name, scene in scenes(6).items() if scene[0] == (96, 64)}
    images("in", wide)
    cli("predict", trained[0], "in --to out --precision fp32")
    cli("export", trained[0], "--to exported --nms")
    batch = np.stack([np.asarray(picture(*scene), np.float32).transpose(2, 0, 1) / 255 for scene in wide.values()])
    outputs = onnxruntime.InferenceSession("exported/model.onnx").run(None, {"images": batch})
    described = json.loads(Path("exported/model.json").read_text())
    assert described["nms"]["by_class"] and described["threshold"] == summary(trained[0])["threshold"]
    exported = sorted(zip(*outputs, strict=True), key=lambda row: (row[3], -row[1]))
    for (box, score, label, image), row in zip(exported, predicted("out"), strict=True):
        assert (described["classes"][label], image + 1) == (row["category"], row["image_id"])
        xywh = to_xywh(box[None].clip(0, (96, 64, 96, 64)))[0]
        assert [*xywh, score] == pytest.approx([*row["bbox"], row["score"]], abs=0.02)


def test_the_data_report_names_each_splits_format_and_the_classes_that_it_lacks():
    all_blue = {name: (size, [("blue", 5, 5, 30, 30)]) for name, (size, _) in scenes(seed=7).items()}
    images(Path("held_out"), all_blue)
    voc(Path("held_out"), all_blue)
    shown = cli("inspect detection --data.val-path held_out --data.path", coco_set("set")).stdout
    assert re.search(r"set \(COCO.*val: held_out \(.*VOC", shown)
    assert "classes with no validation boxes, which the validation AP leaves out (2)" in shown
    assert "no training boxes" not in shown


def test_inspect_counts_and_draws_only_when_asked():
    flags = "inspect detection --data.size 96 --data.path", coco_set("set")
    facts = json.loads(cli(*flags, "--json").stdout.splitlines()[-1])
    assert (facts["images"], facts["boxes"]) == (
        {"train": 12, "val": 11, "test": 3},
        {"train": 24, "val": 22, "test": 6},
    )
    assert not Path("runs").exists()
    assert "An augmented batch" in cli(*flags, "--to seen").stdout
    assert np.asarray(Image.open("seen/training_batch.png")).std() > 10


def test_a_large_jpeg_file_is_predicted_from_all_its_pixels(trained):
    picture(*scenes()["shot.0.1"]).resize((960, 640)).save("large.jpg", quality=60)
    detector = load(trained[0])
    found = detector.predict("large.jpg", min_score=0.01)
    assert found and found == detector.predict(np.asarray(Image.open("large.jpg")), min_score=0.01)
