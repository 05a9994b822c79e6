"""Labels and pixels that are easily misread while the loss goes down."""

import json
import math
import struct
from pathlib import Path

import cv2
import datasets
import numpy as np
import pandas as pd
import pytest
from labelled import CLASSES, coco, images, picture, scenes, voc, write, yolo
from PIL import ExifTags, Image, ImageOps
from test_detection_files import FIRST, NAMES, TRAIN, boxes, read, refused

from accel_trainer.tasks.detection.config import ImagesConfig
from accel_trainer.tasks.detection.data.images import load
from accel_trainer.tasks.detection.readers.loading import read_images

ONE = {"a": ((96, 64), [("red", 30, 20, 60, 30)])}


def around_turned(degrees):
    """ONE's box, by turning its four corners."""
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    corners = np.array([(-15, -5), (15, -5), (15, 5), (-15, 5)]) @ [[cosine, sine], [-sine, cosine]] + (45, 25)
    return [*corners.min(0), *corners.max(0)]


def in_coco(**fields):
    coco("set/all.json", ONE, edit=lambda document: document["annotations"][0].update(fields))


def in_voc(inside):
    write("set/a.xml", f"<annotation><object><name>red</name>{inside}</object></annotation>")


BNDBOX = "<bndbox><xmin>31</xmin><ymin>21</ymin><xmax>60</xmax><ymax>30</ymax></bndbox>"
TURNED = {
    "CVAT's COCO": lambda degrees: in_coco(attributes={"occluded": False, "rotation": degrees}),
    "CVAT's VOC": lambda degrees: in_voc(
        f"{BNDBOX}<attributes><attribute><name>rotation</name><value>{degrees}</value></attribute></attributes>"
    ),
    "roLabelImg": lambda degrees: in_voc(
        f"<robndbox><cx>45.5</cx><cy>25.5</cy><w>29</w><h>9</h><angle>{math.radians(degrees)}</angle></robndbox>"
    ),
}


@pytest.mark.parametrize("degrees", [0, 30, 90, 200])
@pytest.mark.parametrize("tool", TURNED)
def test_a_rotated_box_becomes_the_upright_one_around_it(tool, degrees):
    images("set", ONE)
    TURNED[tool](degrees)
    data, notes = read()
    assert data.splits["train"][0].boxes[0] == pytest.approx(around_turned(degrees), abs=1e-6)
    assert ("rotated boxes" in notes) == bool(degrees)


def table(**fields):
    objects = {"bbox": [[30, 20, 30, 10], [0, 0, 20, 20]], "category": ["red", "red"], **fields}
    rows = {"image": [picture(*ONE["a"])], "objects": [objects]}
    datasets.Dataset.from_dict(rows).save_to_disk("set")


@pytest.mark.parametrize(
    "save", [lambda: in_coco(angle=0.5), lambda: in_voc(BNDBOX + "<angle>30</angle>"), lambda: table(angle=[0, 30])]
)
def test_an_angle_of_unknown_meaning_is_refused(save):
    images("set", ONE)
    save()
    refused("turned by", "angle")


def test_a_tables_crowds_are_crowds_and_its_other_fields_are_named():
    table(iscrowd=[0, 1], occluded=[1, 0])
    data, notes = read()
    assert data.splits["train"][0].crowd.tolist() == [False, True]
    assert "not used" in notes and "objects.occluded" in notes


@pytest.mark.parametrize("suffix", [".png", ".tif", ".ppm"])
@pytest.mark.parametrize("bits", [10, 12, 16])
def test_deep_colour_is_scaled_as_deep_grey_is(suffix, bits):
    pixels = np.random.RandomState(0).randint(0, 256, (64, 96, 3))
    Path("set").mkdir()
    cv2.imwrite(f"set/a{suffix}", (pixels[..., ::-1] / 255 * (2**bits - 1)).round().astype(np.uint16))
    voc("set", ONE)
    data, notes = read()
    np.testing.assert_array_equal(load(data.splits["train"][0], 96), pixels)
    assert "16-bit" in notes


@pytest.mark.parametrize("suffix", [".tif", ".png", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("labelled_upright", [True, False])
def test_every_format_is_turned_exactly_once(suffix, orientation, labelled_upright):
    stored = Image.fromarray(np.random.RandomState(0).randint(0, 256, (64, 96, 3), np.uint8))
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    Path("set").mkdir()
    stored.save(f"set/a{suffix}", exif=stored.getexif(), lossless=True)
    expected = ImageOps.exif_transpose(stored) if labelled_upright or orientation < 5 else stored
    voc("set", {"a": (expected.size, ONE["a"][1])})
    (sample,) = read()[0].splits["train"]
    assert (sample.width, sample.height) == expected.size
    np.testing.assert_array_equal(load(sample, 96), expected)


@pytest.mark.parametrize("writer", [yolo, voc, lambda folder, data: coco(f"{folder}/all.json", data)])
def test_a_repeated_box_counts_once(writer):
    images("set", TRAIN)
    write("set/classes.txt", "\n".join(CLASSES))
    writer("set", {name: (size, 2 * objects) for name, (size, objects) in TRAIN.items()})
    data, notes = read()
    assert boxes(data) == {"train": TRAIN}
    assert notes.count("listed twice") == 12


@pytest.mark.parametrize("writer", [yolo, voc])
@pytest.mark.parametrize("folders", [("set/{}", "set/{}"), ("set/images/{}", "set/labels/{}")])
def test_a_label_file_does_not_take_a_namesake_from_another_folder(writer, folders):
    for camera, with_images, with_labels in (("north", "ab", "a"), ("south", "c", "bc")):
        images(folders[0].format(camera), dict.fromkeys(with_images, ONE["a"]))
        writer(folders[1].format(camera), dict.fromkeys(with_labels, ONE["a"]))
    data, notes = read()
    assert {sample.name: len(sample.boxes) for sample in data.splits["train"]} == {"a.png": 1, "b.png": 0, "c.png": 1}
    assert "another folder has one of that name" in notes


def test_nor_does_a_path_in_coco():
    images("set/north", dict.fromkeys("ab", ONE["a"]))
    images("set/south", dict.fromkeys("c", ONE["a"]))
    coco("set/all.json", dict.fromkeys(["north/a", "south/b", "south/c"], ONE["a"]))
    assert [sample.name for sample in read()[0].splits["train"]] == ["north/a.png", "south/c.png"]


@pytest.mark.parametrize("name", [None, "", " "])
def test_a_class_without_a_name_is_named_by_its_number(name):
    images("set", TRAIN)
    coco("set/all.json", TRAIN, edit=lambda document: document["categories"][1].update(name=name))
    data, notes = read()
    assert data.classes == ["blue", "class 7", "red"] and "without a name" in notes


SIDE_FILES = {
    "notes.json": json.dumps({"categories": [{"id": 0, "name": "blue"}], "info": {}}),
    "stats.json": json.dumps({"images": 6, "annotations": 12}),
    "state.json": "{}",
    "metadata.jsonl": json.dumps({"file_name": f"{FIRST}.png", "text": "a caption"}),
    "data.yaml": NAMES,
    "config.yaml": "train:\n  epochs: 3\n",
    "scores.parquet": None,
}


@pytest.mark.parametrize("side_file", SIDE_FILES)
@pytest.mark.parametrize("writer", [yolo, voc, lambda folder, data: coco(f"{folder}/all.json", data)])
def test_a_side_file_never_decides_the_format(side_file, writer):
    images("set/images", TRAIN)
    writer("set/labels", TRAIN)
    write("set/classes.txt", "\n".join(CLASSES))
    if SIDE_FILES[side_file] is None:
        pd.DataFrame({"score": [1.0]}).to_parquet(f"set/{side_file}")
    else:
        write(f"set/{side_file}", SIDE_FILES[side_file])
    assert boxes(read()[0]) == {"train": TRAIN}


def rows_of(data):
    rows = []
    for name, (_, objects) in data.items():
        xywh = [[left, top, right - left, bottom - top] for _, left, top, right, bottom in objects]
        rows.append({"file_name": f"{name}.png", "objects": {"bbox": xywh, "category": [each[0] for each in objects]}})
    return rows


def test_an_image_folder_may_have_its_metadata_in_parquet():
    images("set/train", TRAIN)
    pd.DataFrame(rows_of(TRAIN)).to_parquet("set/train/metadata.parquet")
    assert boxes(read()[0]) == {"train": TRAIN}


def test_a_set_with_several_configurations_is_read_by_the_one_that_is_named():
    for subset, data in (("day", TRAIN), ("night", scenes(2, seed=5))):
        rows = [row | {"image": picture(*scene)} for row, scene in zip(rows_of(data), data.values(), strict=True)]
        datasets.Dataset.from_list(rows).to_parquet(f"set/{subset}/train.parquet")
    configs = "".join(f"- config_name: {name}\n  data_files: {name}/*.parquet\n" for name in ("day", "night"))
    write("set/README.md", f"---\nconfigs:\n{configs}---\n")
    assert boxes(read(subset="day")[0]) == {"train": TRAIN}


@pytest.mark.parametrize("writer", [voc, yolo])
@pytest.mark.parametrize("layout", ["a later round in a subfolder", "a picture among the labels"])
def test_labels_in_a_folder_of_their_own_are_found(writer, layout):
    write("set/classes.txt", "\n".join(CLASSES))
    if layout == "a later round in a subfolder":
        images("set/images", TRAIN)
        writer("set/labels", {FIRST: TRAIN[FIRST]})
        writer("set/labels/round2", {name: scene for name, scene in TRAIN.items() if name != FIRST})
    else:
        images("set/frames", TRAIN)
        writer("set/boxes", TRAIN)
        images("set/boxes", {"preview": ONE["a"]})
    assert boxes(read()[0]) == {"train": TRAIN}


def test_a_caption_that_fits_two_images_does_not_stop_a_coco_set():
    for camera in ("north", "south"):
        images(f"set/{camera}", ONE)
    coco("set/all.json", dict.fromkeys(["north/a", "south/a"], ONE["a"]))
    write("set/notes/a.txt", "A caption.")
    assert len(read()[0].splits["train"]) == 2


def test_a_data_yaml_whose_images_are_elsewhere_comes_before_an_old_coco_file():
    images("elsewhere/images/train", TRAIN)
    yolo("elsewhere/labels/train", TRAIN)
    write("set/data.yaml", f"path: ../elsewhere\ntrain: images/train\nnames: {CLASSES}\n")
    coco("set/old.json", ONE)
    assert boxes(read()[0]) == {"train": TRAIN}


def test_a_tiff_may_state_its_bits_once_for_all_colours():
    images("set", ONE, ".tif")
    voc("set", ONE)
    content = Path("set/a.tif").read_bytes()
    place = content.index(struct.pack("<HHI", ExifTags.Base.BitsPerSample, 3, 3))
    once = struct.pack("<HHIHH", ExifTags.Base.BitsPerSample, 3, 1, 8, 0)
    Path("set/a.tif").write_bytes(content[:place] + once + content[place + len(once) :])
    assert boxes(read()[0]) == {"train": ONE}


def test_a_models_classes_are_matched_in_any_letter_case():
    images("set", ONE)
    voc("set", ONE)
    data = read_images(ImagesConfig(path="set"), ["Blue", "Red"], all_as_val=True)
    assert data.images.splits["val"][0].labels.tolist() == [1]
    assert "another letter case" in str(data.repairs.places)
