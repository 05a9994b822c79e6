"""Several sets as one, the sizes that are chosen for a set, and what `inspect` says of it."""

import json
from pathlib import Path

import numpy as np
import pytest
from harness import cli
from hypothesis import given
from hypothesis import strategies as st
from labelled import coco_set, images, scenes, voc, write, yolo
from test_detection_files import NAMES, boxes

from accel_trainer import UsageError
from accel_trainer.tasks.detection.config import ImagesConfig
from accel_trainer.tasks.detection.data.samples import Sample
from accel_trainer.tasks.detection.data.scales import fit_scales
from accel_trainer.tasks.detection.readers.loading import read_images

QUICK = "--model.name pico --batch-size 2 --precision fp32"


def read(*paths):
    return read_images(ImagesConfig(paths, val_fraction=0)).images


def yolo_set(folder, data, names=NAMES):
    images(f"{folder}/images", data)
    yolo(f"{folder}/labels", data)
    write(f"{folder}/data.yaml", f"train: images\n{names}")


def renamed(data, names):
    return {key: (size, [(names[name], *box) for name, *box in objects]) for key, (size, objects) in data.items()}


def test_classes_are_matched_by_name_and_the_first_sets_splits_stay():
    coco_set(Path("first"))
    more = scenes(4, seed=7)
    yolo_set("more", more, "names: [Red, cone, blue]\n")
    alone = boxes(read("first"))
    both = read("first", "more")
    assert boxes(both) == alone | {
        "train": alone["train"] | renamed(more, {"blue": "red", "green": "cone", "red": "blue"})
    }
    assert sorted(both.classes) == ["blue", "cone", "green", "red"]
    assert len({sample.image_id for sample in both.splits["train"]}) == len(both.splits["train"])


def test_corrected_labels_replace_the_first_and_a_held_out_image_stays_held_out():
    first = {"train": scenes(4), "val": scenes(2, seed=1)}
    for split, data in first.items():
        images(f"first/{split}", data)
        voc(f"first/{split}", data)
    corrected = {
        split: {name: (size, objects[:1]) for name, (size, objects) in list(data.items())[:1]}
        for split, data in first.items()
    }
    images("fixed", {name: first[split][name] for split in first for name in corrected[split]})
    voc("fixed", corrected["train"] | corrected["val"])
    assert boxes(read("first", "fixed")) == {split: first[split] | corrected[split] for split in first}


def test_a_folder_that_is_named_as_held_out_does_not_train():
    for split, seed in (("train", 0), ("valid", 1)):
        images(split, scenes(3, seed))
        voc(split, scenes(3, seed))
    assert boxes(read("train", "valid")) == {"train": scenes(3), "val": scenes(3, 1)}


def test_classes_without_names_are_not_matched():
    yolo_set("first", scenes(3))
    yolo_set("more", scenes(3, seed=1), names="nc: 3\n")
    with pytest.raises(UsageError, match="more have no names"):
        read("first", "more")


def test_the_labelling_loop_with_chosen_sizes(monkeypatch):
    coco_set(Path("first"))
    images("new", scenes(4, seed=9))
    fitted = f"{QUICK} --data.size auto --augment.crop auto --duration 4 --log.every 1"
    result = cli("detection --out one --data.path first --data.val-path first/test", fitted)
    assert "--data.size 320 --augment.crop 320" in result.stdout
    cli("predict one new --to labelled --labels yolo --min-score 0")
    assert sorted(file.name for file in Path("labelled").iterdir()) == [
        "data.yaml",
        "images",
        "labels",
        "predictions.json",
    ]

    cli("detection --out two --data.path first labelled --init-from one --duration 1 --batch-size 2")
    assert json.loads(Path("two/config.json").read_text())["data"]["path"] == [
        str(Path(name).absolute()) for name in ("first", "labelled")
    ]
    assert json.loads(Path("two/config.json").read_text())["data"]["val_path"].endswith("first/test")
    two = Path("two").absolute()
    cli("detection --data.path first nowhere", ok=False).refused("nowhere does not exist")
    write("labelled/labels/classes.txt", "red\nblue\ngreen\n")
    cli("inspect detection --data.path first labelled", ok=False).refused("classes.txt", "data.yaml")
    monkeypatch.chdir("new")
    assert "val/ap" in cli("evaluate", two).stdout  # A stored run has its own classes, and opens from anywhere.


@given(st.floats(0.004, 1), st.floats(1, 6), st.integers(64, 6000))
def test_the_chosen_crop_holds_most_boxes(side, spread, width):
    sides = np.geomspace(side / spread, side, 40) * width
    sample = Sample("", Path(), width, width, np.outer(sides, [0, 0, 1, 1]), np.zeros(40, int), np.zeros(40, bool))
    size, crop = fit_scales([sample], "auto", "auto")
    assert size % 32 == crop % 32 == 0 and crop <= min(size, 448) and size <= max(320, width + 32)
    assert (sides * size / width <= crop).mean() >= 0.9


def test_inspect_sums_up_what_it_finds_in_every_image():
    data = scenes(128)
    yolo_set("set", data)
    for name in data:
        write(f"set/labels/{name}.txt", "".join(f"0 0.{n} 0.1 0.{n + 1} 0.1 0.{n} 0.5\n" for n in range(1, 8)))
    printed = cli("inspect detection --data.path set --to seen").stdout
    assert "polygons, replaced by their boxes (896)" in printed and len(printed.splitlines()) < 60
    assert len(Path("seen/data_report.txt").read_text().splitlines()) > 896
