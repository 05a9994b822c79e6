import json
import shutil
from pathlib import Path
from typing import get_args, get_type_hints

import numpy as np
import pytest
from harness import real_data
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from labelled import CLASSES, coco, images, labelme, picture, scenes, voc, write, yolo
from PIL import Image

from accel_trainer import UsageError
from accel_trainer.tasks.detection.config import ImagesConfig
from accel_trainer.tasks.detection.data.images import load
from accel_trainer.tasks.detection.readers.entries import Box, Entry, Reading
from accel_trainer.tasks.detection.readers.formats import FORMATS, Format
from accel_trainer.tasks.detection.readers.loading import read_images

TRAIN, VAL = scenes(6), scenes(3, seed=1)
BOTH = {"train": TRAIN, "val": VAL}
FIRST = next(iter(TRAIN))
NAMES = "names: [blue, green, red]\n"


def read(path="set", **settings):
    loaded = read_images(ImagesConfig(str(path), **{"val_fraction": 0, **settings}))
    notes = [f"{kind}: {place}" for kind, places in loaded.repairs.places.items() for place in places]
    return loaded.images, "\n".join(notes)


def boxes(data):
    return {
        split: {
            Path(s.name).stem: (
                (s.width, s.height),
                [(data.classes[k], *b) for k, b in zip(s.labels, s.boxes.round(6), strict=True)],
            )
            for s in samples
        }
        for split, samples in data.splits.items()
    }


def refused(*words, **options):
    with pytest.raises(UsageError) as caught:
        read(**options)
    assert all(str(word) in str(caught.value) for word in words), caught.value


def coco_own():
    for split, data in BOTH.items():
        images(f"set/{split}2017", data)
        coco(f"set/annotations/instances_{split}2017.json", data)
        write(f"set/annotations/captions_{split}2017.json", '{"images": [], "annotations": [{"caption": "x"}]}')


def coco_roboflow():
    for folder, data, ids in (("train", TRAIN, (1, 2, 3)), ("valid", VAL, (4, 5, 6))):
        images(f"set/{folder}", data)
        dummy = {"id": 0, "name": "blue"}
        coco(f"set/{folder}/_annotations.coco.json", data, ids, lambda d, dummy=dummy: d["categories"].insert(0, dummy))


def coco_one_image_folder():
    images("set/train", TRAIN | VAL)
    for split, data in BOTH.items():
        coco(f"set/{split}.json", data)


def yolo_images_first():
    for split, data in BOTH.items():
        images(f"set/images/{split}", data)
        yolo(f"set/labels/{split}", data)
    write(
        "set/data.yaml",
        "path: /content/gone\ntrain: images/train\nval: images/val\ntest:\n"
        "names:\n  0: blue\n  1: green\n  2: red\ndownload: touch ran",
    )


def yolo_other_case_and_windows_paths():
    for folder, data in (("Train", TRAIN), ("Valid", VAL)):
        images(f"set/{folder}/Images", data, ".PNG")
        yolo(f"set/{folder}/Labels", data)
    write("set/DATA.YML", "train: C:\\Users\\me\\train\\images\nval: ../valid/images\nnc: 3\n" + NAMES)


def yolo_without_yaml():
    for split, data in BOTH.items():
        images(f"set/{split}", data)
        yolo(f"set/{split}", data)
        write(f"set/{split}/classes.txt", "\r\n".join(CLASSES) + "\r\n\r\n")


def yolo_lists():
    images("set/images", TRAIN | VAL)
    yolo("set/labels", TRAIN | VAL)
    for split, data in BOTH.items():
        write(f"set/{split}.txt", "".join(f"./images/{name}.png\n" for name in data))
    write("set/data.yaml", "train: train.txt\nval: val.txt\n" + NAMES)


def darknet():
    images("set/obj", TRAIN | VAL)
    yolo("set/obj", TRAIN | VAL)
    for split, data in (("train", TRAIN), ("valid", VAL)):
        write(f"set/{split}.txt", "".join(f"data/obj/{name}.png\n" for name in data))
    write("set/obj.names", "\n".join(CLASSES))


def yolo_linked():
    for split, data in BOTH.items():
        images(f"elsewhere/{split}", data)
        yolo(f"set/{split}/labels", data)
        Path(f"set/{split}/images").symlink_to(Path(f"elsewhere/{split}").resolve())
    Path("set/train/loop").symlink_to(Path("set").resolve())
    write("set/data.yaml", "train: train/images\nval: val/images\n" + NAMES)


def voc_own():
    images("set/VOC2012/JPEGImages", TRAIN | VAL)
    images("set/VOC2012/SegmentationClass", TRAIN)
    voc("set/VOC2012/Annotations", TRAIN | VAL)
    for name, data in (BOTH | {"trainval": TRAIN | VAL, "red_train": VAL}).items():
        write(f"set/VOC2012/ImageSets/Main/{name}.txt", "\n".join(data))
    write("set/VOC2012/ImageSets/Segmentation/val.txt", FIRST)


def voc_beside_images():
    for split, data in BOTH.items():
        images(f"set/{split}", data)
        voc(f"set/{split}", data)
    write("set/__MACOSX/train/._x.xml", "junk")


def labelme_beside_images():
    for split, data in BOTH.items():
        images(f"set/{split}", data)
        labelme(f"set/{split}", data)


def table(data):
    import datasets

    objects = [
        {"bbox": [[a, b, c - a, d - b] for _, a, b, c, d in rows], "category": [CLASSES.index(row[0]) for row in rows]}
        for _, rows in data.values()
    ]
    inner = {
        "bbox": datasets.List(datasets.List(datasets.Value("float32"))),
        "category": datasets.List(datasets.ClassLabel(names=CLASSES)),
    }
    features = datasets.Features({"image": datasets.Image(), "file_name": datasets.Value("string"), "objects": inner})
    columns = {
        "image": [picture(*s) for s in data.values()],
        "file_name": [f"{n}.png" for n in data],
        "objects": objects,
    }
    return datasets.Dataset.from_dict(columns, features)


def saved_by_datasets():
    import datasets

    datasets.DatasetDict(train=table(TRAIN), validation=table(VAL)).save_to_disk("set")


def parquet():
    for split, data in (("train", TRAIN), ("validation", VAL)):
        table(data).to_parquet(f"set/data/{split}-00000-of-00001.parquet")


def image_folder():
    for split, data in BOTH.items():
        images(f"set/{split}", data)
        rows = (
            {
                "file_name": f"{name}.png",
                "objects": [{"bbox": [a, b, c - a, d - b], "label": k} for k, a, b, c, d in objects],
            }
            for name, (_, objects) in data.items()
        )
        write(f"set/{split}/metadata.jsonl", "\n".join(map(json.dumps, rows)))


LAYOUTS = [
    image_folder,
    coco_own,
    coco_roboflow,
    coco_one_image_folder,
    yolo_images_first,
    yolo_other_case_and_windows_paths,
]
LAYOUTS += [yolo_without_yaml, yolo_lists, darknet, yolo_linked, voc_own, voc_beside_images, saved_by_datasets, parquet]
LAYOUTS += [labelme_beside_images]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_format_and_layout_gives_the_same_boxes(layout):
    layout()
    data, _ = read()
    assert (data.classes, boxes(data)) == (CLASSES, BOTH)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("layout", "path", "expected"),
    [
        (coco_own, "set/annotations/instances_val2017.json", {"val": VAL}),
        (yolo_lists, "set/data.yaml", BOTH),
        (yolo_lists, "set/val.txt", {"val": VAL}),
        (voc_own, "set/VOC2012/ImageSets/Main/val.txt", {"val": VAL}),
        (voc_own, f"set/VOC2012/Annotations/{FIRST}.xml", BOTH),
        (yolo_linked, "set/val", {"val": VAL}),
    ],
)
def test_a_file_or_one_split_can_be_named(layout, path, expected):
    layout()
    assert list(boxes(read(path)[0]).values()) == list(expected.values())


def test_the_flag_offers_every_format():
    assert set(get_args(get_type_hints(ImagesConfig)["format"])) == {"auto", *FORMATS}


@pytest.mark.parametrize(
    ("flag", "chosen"), [("auto", "coco"), *((name, name) for name in FORMATS if name != "datasets")]
)
def test_of_several_formats_in_a_folder_the_flag_chooses_one(flag, chosen):
    writers = {"coco": lambda folder, data: coco(f"{folder}/all.json", data), "voc": voc, "yolo": yolo}
    writers["labelme"] = labelme
    size, _ = TRAIN[FIRST]
    own = {name: {FIRST: (size, [("red", 8, 8, 20 + number, 30)])} for number, name in enumerate(writers)}
    images("set", {FIRST: TRAIN[FIRST]})
    write("set/classes.txt", "\n".join(CLASSES))
    for name, writer in writers.items():
        writer("set", own[name])
    assert boxes(read(format=flag)[0]) == {"train": own[chosen]}


@pytest.mark.parametrize("flag", ["auto", "csv"])
def test_a_new_format_needs_only_an_entry_in_the_table(flag, monkeypatch):
    def read_csv(tree, config, repairs):
        (image,) = tree.images
        name, *corners = image.with_suffix(".csv").read_text().split(",")
        box = Box(name, tuple(map(float, corners)), "line 1")
        return Reading("CSV", [name], [Entry(image, image.name, boxes=[box])])

    monkeypatch.setitem(FORMATS, "csv", Format(lambda tree: tree.has_label_files(".csv"), read_csv))
    data = {"a": ((64, 64), [("red", 8, 9, 20, 30)])}
    images("set", data)
    write("set/a.csv", "red,8,9,20,30")
    assert boxes(read(format=flag)[0]) == {"train": data}


def test_another_path_takes_the_place_of_a_split():
    coco_own()
    data, _ = read("set/annotations/instances_val2017.json", val_path="set/annotations/instances_train2017.json")
    assert boxes(data) == {"train": VAL, "val": TRAIN}


def test_namesakes_in_two_splits_keep_their_own_labels():
    same_names = dict(zip(TRAIN, VAL.values(), strict=False))
    for split, data in (("train", TRAIN), ("val", same_names)):
        images(f"set/{split}/images", data)
        yolo(f"set/{split}/labels", data)
    write("set/classes.txt", "\n".join(CLASSES))
    Path(f"set/val/images/{FIRST}.png").unlink()
    data, notes = read()
    del same_names[FIRST]
    assert boxes(data) == {"train": TRAIN, "val": same_names}
    assert "label files without an image" in notes


def test_made_split_is_seeded_and_keeps_identical_images_together():
    originals = scenes(10)
    data = {f"{copy}{name}": scene for copy in "ab" for name, scene in originals.items()}
    for copy, suffix in (("a", ".png"), ("b", ".bmp")):
        images("set", {name: scene for name, scene in data.items() if name[0] == copy}, suffix)
    voc("set", data)
    splits = [boxes(read(val_fraction=0.3, split_seed=seed)[0]) for seed in (0, 0, 1)]
    assert splits[0] == splits[1] != splits[2]
    for split in splits:
        assert split["val"] and not {name[1:] for name in split["val"]} & {name[1:] for name in split["train"]}


def test_repairs_are_made_and_named_by_file_and_line():
    yolo_without_yaml()
    write(f"set/train/{FIRST}.txt", "0 0.9 0.5 0.4 0.5\n\n1 0.5 0.5 0 0.2\n2 0.25 0.25 0.75 0.25 0.5 0.75\n")
    names = list(TRAIN)
    write(f"set/train/{names[1]}.txt", "")
    Path(f"set/train/{names[2]}.txt").unlink()
    Path(f"set/train/{names[3]}.png").unlink()
    shutil.copy(f"set/train/{names[4]}.png", "set/val")
    data, notes = read()
    found = boxes(data)["train"]
    assert found[FIRST][1] == [("blue", 44.8, 20, 64, 60), ("red", 16, 20, 48, 60)]
    assert found[names[1]][1] == found[names[2]][1] == [] and names[3] not in found
    for kind, place in [
        ("past the border", f"{FIRST}.txt, line 1"),
        ("zero area", f"{FIRST}.txt, line 3"),
        ("polygons", f"{FIRST}.txt, line 4"),
        ("without a label file", f"{names[2]}.png"),
        ("without an image", f"{names[3]}.txt"),
        ("are held out too", f"{names[4]}.png"),
    ]:
        assert any(kind in line and place in line for line in notes.splitlines()), (kind, notes)


def test_coco_crowds_polygons_and_unused_categories():
    def edit(document):
        first, second = document["annotations"][:2]
        first["iscrowd"] = 1
        del second["bbox"]
        second["segmentation"] = [[1, 2, 9, 2, 9, 7], [20, 30, 21, 30, 21, 31]]
        document["categories"].append({"id": 3, "name": "unseen"})

    images("set", TRAIN)
    coco("set/result.json", TRAIN, edit=edit)
    data, _ = read()
    sample = data.splits["train"][0]
    assert data.classes == ["blue", "unseen", "green", "red"]
    assert (sample.crowd.tolist(), sample.boxes[1].tolist(), sample.image_id) == ([True, False], [1, 2, 21, 31], 0)


def test_voc_that_counts_from_zero_is_recognised():
    data = TRAIN | {"corner": ((64, 64), [("red", 0, 0, 20, 20)])}
    images("set", data)
    voc("set", data, first=0)
    assert boxes(read()[0]) == {"train": data}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("3 0.5 0.5 0.1 0.1", ["class 3 is outside"]),
        ("-1 0.5 0.5 0.1 0.1", ["class -1 is outside"]),
        ("0 30 40 10 10", ["pixels", "fractions"]),
        ("0 0.5 0.5 0.1", ["expected"]),
        ("0 0.5 0.5 0.1 0.1 0.9", ["expected"]),
        ("0 nan 0.5 0.1 0.1", ["expected"]),
    ],
)
def test_a_bad_yolo_line_is_named_or_its_image_skipped(line, words):
    yolo_without_yaml()
    write(f"set/train/{FIRST}.txt", f"0 0.5 0.5 0.1 0.1\n{line}\n")
    refused(f"{FIRST}.txt, line 2", "--data.skip-bad", *words)
    data, notes = read(skip_bad=True)
    assert set(boxes(data)["train"]) == set(TRAIN) - {FIRST} and f"{FIRST}.txt, line 2" in notes


def test_corrupt_and_huge_images_are_named_even_after_they_were_once_sound():
    voc_beside_images()
    read()
    names = [f"set/train/{name}.png" for name in TRAIN]
    Image.fromarray(np.random.RandomState(0).randint(0, 255, (80, 64, 3), np.uint8)).save(names[0], "JPEG")
    Path(names[0]).write_bytes(Path(names[0]).read_bytes()[:2000])
    write(names[1], "<html>not found</html>")
    Image.new("1", (12000, 12000)).save(names[2])
    refused(f"{names[0]} is corrupt", f"{names[1]} is corrupt", f"{names[2]} is too large")


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda d: d["annotations"][1].update(category_id=5), ["annotation 1", "category 5 is outside"]),
        (lambda d: d["annotations"][1].update(bbox=[1, 2, 3]), ["annotation 1", "four numbers"]),
        (lambda d: [a.update(bbox=[0.1, 0.1, 0.5, 0.5]) for a in d["annotations"]], ["fractions"]),
        (lambda d: d["images"][1].update(id=0), ["two images have the id 0"]),
        (lambda d: d["images"][0].update(width=640), ["is 64x80", "640x80"]),
        (lambda d: d.pop("categories"), ["not COCO JSON", "categories"]),
    ],
)
def test_bad_coco_is_named(edit, words):
    images("set", TRAIN)
    coco("set/labels.json", TRAIN, edit=edit)
    refused("labels.json", *words)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("<annotation>\n<object><name>red</name></object></annotation>", ["line 2", "xmin"]),
        ("<annotation>\n\n<object>", ["line 3", "not valid XML"]),
        ('<!DOCTYPE a [<!ENTITY b "bb">]><annotation>&b;</annotation>', ["entities"]),
        ("<a>" * 100_000, ["nested"]),
    ],
    ids=["no box", "cut short", "entity", "deep"],
)
def test_bad_voc_is_named(text, words):
    voc_beside_images()
    write(f"set/train/{FIRST}.xml", text)
    refused(f"{FIRST}.xml", *words)


def test_yaml_is_read_as_text_and_never_run():
    yolo_images_first()
    write("set/data.yaml", "train: images/train\nx: !!python/object/apply:os.mkdir [ran]\nnames: [no, 007, null]")
    assert read()[0].classes == ["no", "007", "null"] and not Path("ran").exists()
    write("set/data.yaml", "train: images/train\nval: images/validation\n" + NAMES)
    refused("data.yaml", "images/validation", "does not exist")
    write("set/data.yaml", "train: " + "[" * 5000)
    refused("data.yaml")


def test_boxes_follow_an_image_that_was_resized_after_labelling():
    voc_beside_images()
    picture(*TRAIN[FIRST]).resize((32, 40)).save(f"set/train/{FIRST}.png")
    data, notes = read()
    assert boxes(data)["train"][FIRST][1] == [(k, *(v / 2 for v in box)) for k, *box in TRAIN[FIRST][1]]
    assert "resized" in notes


@pytest.mark.parametrize("labelled_upright", [True, False])
def test_boxes_lie_on_their_objects_in_images_with_exif_rotation(labelled_upright):
    voc_beside_images()
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = picture(*TRAIN[FIRST])
    stored = stored.transpose(Image.Transpose.ROTATE_90) if labelled_upright else stored
    stored.save(f"set/train/{FIRST}.png", exif=exif)
    data, notes = read()
    assert boxes(data) == BOTH and "EXIF" in notes
    assert (load(data.splits["train"][0], 80) == np.asarray(picture(*TRAIN[FIRST]))).all()


@pytest.mark.parametrize("kind", ["L", "P", "LA", "RGBA", "CMYK", "16-bit", "12-bit"])
def test_every_kind_of_pixel_loads_as_the_same_rgb(kind):
    voc_beside_images()
    grey = np.linspace(0, 255, 64 * 80).astype(np.uint8).reshape(80, 64)
    deep = {"16-bit": 257, "12-bit": 16}.get(kind)
    image = Image.fromarray(grey.astype(np.uint16) * deep) if deep else Image.fromarray(grey).convert(kind)
    image.save(f"set/train/{FIRST}.png", "TIFF" if kind == "CMYK" else "PNG")
    assert abs(load(read()[0].splits["train"][0], 80).astype(int) - grey[..., None]).max() <= 1


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(
    end=st.sampled_from(["\n", "\r\n", "\r", " \n\n"]),
    gap=st.sampled_from([" ", "\t", "  ", ", ", ",", ";"]),
    comma=st.booleans(),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_label_files_as_people_save_them_give_the_same_boxes(end, gap, comma, encoding):
    yolo_without_yaml()
    for file in Path("set").glob("*/shot*.txt"):
        text = file.read_text().replace(" ", gap).replace("\n", end)
        file.write_bytes((text.replace(".", ",") if comma and "," not in gap else text).encode(encoding))
    assert boxes(read()[0]) == BOTH


@pytest.mark.parametrize(
    ("name", "sizes", "classes"),
    [
        ("bccd", {"train": 205, "val": 87, "test": 72}, 3),
        ("chess_coco", {"train": 8, "val": 4, "test": 2}, 14),
        ("cones_yolo", {"train": 24, "val": 8, "test": 4}, 2),
        ("cones_yolo/data.yaml", {"train": 24, "val": 8, "test": 4}, 2),
    ],
)
def test_real_exports_load_unedited(name, sizes, classes):
    path = real_data(f"detection/{name}")
    data, notes = read(path)
    assert ({split: len(samples) for split, samples in data.splits.items()}, len(data.classes)) == (sizes, classes)
    assert notes.count("zero area") == 2 * (name == "bccd")
    if name == "chess_coco":
        annotations = json.loads((path / "train/_annotations.coco.json").read_text())["annotations"]
        assert sum(len(sample.boxes) for sample in data.splits["train"]) == len(annotations)
