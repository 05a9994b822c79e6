"""Nothing that is scored was trained on, and adding data moves nothing to another split. All data is synthetic."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny_models
from harness import cli, summary
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from labelled import coco_set
from PIL import Image, ImageEnhance

from accel_trainer import parse
from accel_trainer.common.splits import Anchors, TrainedOn
from accel_trainer.tasks.detection.config import ImagesConfig
from accel_trainer.tasks.detection.readers.loading import read_images
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.task import LanguageModelTask

in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
TINY = "--model.width 16 --batch-size 4 --duration 2 --sample.tokens 0 --precision fp32"
FORMS = {
    "pairs": lambda text: {"prompt": text, "response": "yes"},
    "answers": lambda text: {"prompt": text, "response": random.choice(["yes", "no"])},
    "preferences": lambda text: {"prompt": text, "chosen": "yes", "rejected": "no"},
    "documents": lambda text: {"text": text},
}
SPELLINGS = ("row #{}#", "Row #{}#", "row  #{}# ", "row #{}#.")


def numbers_in_each_split(flags):
    inputs = LanguageModelTask(
        parse(LanguageModelConfig, f"--data.tokenizer byte --data.context 32 {flags}".split())
    ).inputs
    found = {"train": set(), "val": set(), "test": set()}
    for part in inputs.description.parts:
        content = part.content
        texts = [
            inputs.tokenizer.decode(content.examples_of(row)[0].tokens.tolist()) for row in range(len(content.rows))
        ]
        found[part.split] |= {int(text.split("#")[1]) for text in texts}
    return found


def write(name, numbers, form, chance):
    rows = [FORMS[form](chance.choice(SPELLINGS).format(number)) for number in numbers]
    chance.shuffle(rows)
    Path(name).parent.mkdir(exist_ok=True)
    tiny_models.write_rows(name, rows)


@in_one_folder
@given(
    form=st.sampled_from(list(FORMS)),
    held_out=st.lists(st.integers(0, 80), min_size=1, max_size=20),
    flags=st.sampled_from(
        [
            "--data.path set/a.jsonl",
            "--data.path set",
            "--data.path set/*.jsonl",
            "--data.path set/* --data.test-path set/b.jsonl",
            "--data.path set/a.jsonl --data.val-path set/valid.jsonl",
            "--data.mix set/a.jsonl=1 set/b.jsonl=2 --data.test-path set/valid.jsonl --data.val-fraction 0.3",
        ]
    ),
    chance=st.randoms(use_true_random=False),
)
def test_no_row_that_is_scored_is_trained_on(form, held_out, flags, chance):
    write("set/a.jsonl", [*range(60), *chance.choices(range(60), k=40)], form, chance)
    write("set/b.jsonl", [*held_out, *range(100, 130)], form, chance)
    write("set/valid.jsonl", held_out, form, chance)
    Path("set/README.md").write_text("About the rows.")
    found = numbers_in_each_split(flags)
    assert found["train"] and found["val"] and not found["train"] & (found["val"] | found["test"])


@in_one_folder
@given(st.sampled_from(list(FORMS)), st.lists(st.integers(0, 400), max_size=200), st.randoms(use_true_random=False))
def test_adding_rows_in_any_order_moves_none(form, further, chance):
    write("a.jsonl", range(100), form, chance)
    write("b.jsonl", [*range(100), *further], form, chance)
    before, after = (numbers_in_each_split(f"--data.path {name}") for name in ("a.jsonl", "b.jsonl"))
    assert before["train"] <= after["train"] and before["val"] <= after["val"] and 3 <= len(before["val"]) <= 20


def test_a_chat_that_goes_on_from_a_held_out_one_is_not_trained_on():
    def chat(*texts):
        return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}

    tiny_models.write_rows("data.jsonl", [chat(f"#{n}#", "a", "b", "c") for n in range(3)])
    tiny_models.write_rows("val_clean.jsonl", [chat("#1#", "a")])
    tiny_models.save("llama")
    assert numbers_in_each_split("--data.path *.jsonl --data.context 90 --data.tokenizer auto --model.name llama") == {
        "train": {0, 2},
        "val": {1},
        "test": set(),
    }


def test_a_file_that_is_sorted_by_label_trains_on_every_label_and_one_prompt_for_all_still_splits():
    tiny_models.write_rows("a.jsonl", [{"prompt": "Give a number.", "response": f"#{n}#"} for n in range(200)])
    found = numbers_in_each_split("--data.path a.jsonl")
    assert {number // 20 for number in found["train"]} == set(range(10)) and 10 <= len(found["val"]) <= 30


def words(count, seed):
    return " ".join(random.Random(seed).choices(["red", "plum", "is", "a", "fruit", "of", "no", "use"], k=count))


@pytest.mark.parametrize("path", ["set", "set/*", "set/*.txt --data.test-path set/test.txt"])
def test_text_files_that_are_named_as_held_out_never_train(path):
    Path("set").mkdir()
    texts = {"train.txt": words(900, 0), "valid.txt": words(90, 1), "test.txt": words(80, 2), "README.md": "About."}
    for name, text in texts.items():
        Path("set", name).write_text(text)
    inputs = LanguageModelTask(parse(LanguageModelConfig, f"--data.path {path}".split())).inputs
    found = {part.split: inputs.tokenizer.decode(part.content.tokens.tolist()) for part in inputs.description.parts}
    assert found == {"train": texts["train.txt"], "val": texts["valid.txt"], "test": texts["test.txt"]}


@given(st.integers(0, 3000), st.integers(400, 2000), st.integers(0, 99))
def test_a_passage_that_was_trained_on_is_found_wherever_it_stands(place, length, seed):
    trained, fresh = np.random.default_rng(seed).integers(0, 50, (2, 3000))
    record = TrainedOn().with_passages(Anchors.of(trained, 32))
    spans = record.unseen_spans(np.concatenate([fresh[:place], trained[500 : 500 + length], fresh[place:]]), 32)
    is_scored = np.zeros(3000 + length, bool)
    for start, stop in spans:
        is_scored[start:stop] = True
    assert is_scored[place : place + length].sum() < 64 and is_scored.sum() > 2600


def test_evaluate_and_a_later_stage_score_only_rows_and_text_that_are_new(run):
    rows = [{"prompt": f"row {n}", "response": words(3, n)} for n in range(90)]
    tiny_models.write_rows("old.jsonl", rows[:60])
    tiny_models.write_rows("all.jsonl", rows)
    tiny_models.write_rows("new.jsonl", rows[60:])
    cli("lm", TINY, "--data.path old.jsonl --data.val-fraction 0 --data.tokenizer byte --out", run)
    whole, new = (cli("evaluate", run, "--data.path", name) for name in ("all.jsonl", "new.jsonl"))
    assert json.loads(whole.stdout) == pytest.approx(json.loads(new.stdout)) and "60 of 90 rows" in whole.stderr
    cli("evaluate", run, "--data.path old.jsonl", ok=False).refused("trained on all of")

    Path("book.txt").write_text(words(2000, 0))
    cli("lm", TINY, "--data.path book.txt --data.val-path all.jsonl --out stage --init-from", run)
    assert summary(Path("stage"))["initial_metrics"] == pytest.approx(json.loads(new.stdout))
    assert "60 of 90 rows" in cli("evaluate stage --data.path all.jsonl").stderr
    Path("longer.txt").write_text(words(500, 1) + words(2000, 0)[:5000])
    Path("start.txt").write_text(words(500, 1))
    longer, start = (json.loads(cli("evaluate stage --data.path", name).stdout) for name in ("longer.txt", "start.txt"))
    assert longer == pytest.approx(start, rel=0.01)


def photograph(name, seed, edit=lambda image, box: (image, box)):
    """A smooth random picture with one box, as YOLO has them."""
    chance = np.random.default_rng(seed)
    image = Image.fromarray(chance.integers(0, 255, (6, 8, 3), np.uint8)).resize((128, 96), Image.Resampling.BICUBIC)
    image, box = edit(image, [*chance.uniform(0.3, 0.7, 2), *chance.uniform(0.1, 0.4, 2)])
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    image.save(name)
    Path(name).with_suffix(".txt").write_text(" ".join(map(str, [0, *box])))


VERSIONS = {
    "{}_saved_again.jpg": lambda image, box: (image.resize((96, 72)), box),
    "{}_mirrored.png": lambda image, box: (image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), [1 - box[0], *box[1:]]),
    "{}_turned.jpg": lambda image, box: (image.rotate(90, expand=True), [box[1], 1 - box[0], box[3], box[2]]),
    "{}_darker.jpg": lambda image, box: (ImageEnhance.Brightness(image).enhance(0.7), box),
}


def photographs_in_each_split(**settings):
    splits = read_images(ImagesConfig("set", **settings)).images.splits
    return {split: {int(sample.name.split("_")[0]) for sample in samples} for split, samples in splits.items()}


def test_versions_of_a_photograph_stay_together_and_new_photographs_move_none():
    for number in range(60):
        photograph(f"set/{number}_.png", number)
        for name, edit in VERSIONS.items():
            photograph(f"set/{name.format(number)}", number, edit)
        for version in range(2):  # Cropped beyond recognition, and named as Roboflow does.
            photograph(f"set/{number + 60}_jpg.rf.{version:032x}.jpg", 1000 * version + number + 60)
    before = photographs_in_each_split()
    assert not before["train"] & before["val"] and 8 <= len(before["val"]) <= 30
    for number in range(200, 260):
        photograph(f"set/{number}_.png", number)
    after = photographs_in_each_split()
    assert before["train"] < after["train"] and before["val"] < after["val"]

    photograph("other/7_copy.jpg", 7)
    assert 7 not in photographs_in_each_split(val_path="other")["train"]


def test_a_name_that_adds_a_word_to_another_is_of_a_version():
    for number in range(40):
        for version, name in enumerate(["{}_tank", "{}_tank_crop", "{}_tank-blurred"]):
            photograph(f"set/{name.format(number)}.png", 100 * version + number)
    found = photographs_in_each_split()
    assert found["val"] and not found["train"] & found["val"]


def test_the_frames_of_a_fixed_camera_are_no_copies():
    def frame(number):
        return lambda image, _: (image.point(lambda value: value + number), [0.1 + number / 50, 0.5, 0.1, 0.1])

    for number in range(40):
        photograph(f"set/{number}_.png", 0, frame(number))
    assert 2 <= len(photographs_in_each_split()["val"]) <= 14


def test_a_detector_that_is_given_its_own_folder_scores_what_it_has_not_seen(run):
    coco_set("set", [("train", 14)])
    cli("detection --model.name pico --data.size 64 --duration 2 --precision fp32 --data.path set --out", run)
    result = cli("evaluate", run, "--data.path set")
    assert json.loads(result.stdout)["val/loss"] == pytest.approx(summary(run)["metrics"]["val/loss"])
    assert "of 14 images, which are not scored" in result.stderr


@pytest.mark.parametrize("suffix", ["csv", "npy"])
def test_a_forecaster_scores_only_the_times_after_its_training(run, suffix):
    times = pd.date_range("2024-01-01", periods=600, freq="h", name="time")
    readings = pd.DataFrame(np.random.default_rng(0).uniform(50, 90, (600, 2)).round(1), times, ["a", "b"])
    for name, part in {"old": readings[:400], "all": readings, "new": readings[400 - 12 :]}.items():
        part.to_csv(f"{name}.csv") if suffix == "csv" else np.save(f"{name}.npy", part.to_numpy())
    flags = (
        "--model.width 4 --duration 2 --data.split 1 0 0 --data.days-before --data.interval 1h --data.start 2024-01-01"
    )
    cli("traffic", flags, f"--data.path old.{suffix} --out", run)
    whole = cli("evaluate", run, f"--data.path all.{suffix}")
    new = cli("evaluate", run, f"--data.path new.{suffix} --data.start", times[400 - 12].isoformat())
    assert json.loads(whole.stdout) == pytest.approx(json.loads(new.stdout)) and "388 of 577 windows" in whole.stderr
    readings[:400].sample(frac=1, random_state=0).set_index(times[:400]).to_csv("elsewhere.csv")
    assert "not scored" not in cli("evaluate", run, "--data.path elsewhere.csv").stderr
    shutil.copy(f"old.{suffix}", f"again.{suffix}")
    cli("evaluate", run, f"--data.path again.{suffix}", ok=False).refused("trained on all of")


def test_what_merely_looks_alike_is_no_copy_and_no_split():
    for number in range(60):
        photograph(f"set/{number % 3}{f'_{number}' * (number > 2)}.png", number)
    assert 3 <= len(read_images(ImagesConfig("set")).images.splits["val"]) <= 18

    Path("texts").mkdir()
    for seed, name in enumerate(["driving_test_part1.txt", "dev_diary.txt", "the_test_of_time.txt"]):
        Path("texts", name).write_text(words(300, seed))
    parts = LanguageModelTask(parse(LanguageModelConfig, ["--data.path", "texts"])).inputs.description.parts
    assert [(part.split, len(part.source.files)) for part in parts] == [("train", 3), ("val", 3)]
