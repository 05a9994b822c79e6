"""Feeding damaged files to the readers. Each must give a result or a message. benchmarks/fuzz.py does it at length."""

import json
import logging
import random
import re
import shutil
import signal
import traceback
import warnings
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout, suppress
from io import StringIO
from pathlib import Path

import labelled
import numpy as np
import pandas as pd
import scipy.io
import tiny_models
from toy import Toy, ToyConfig

from accel_trainer import RunError, load, parse, train
from accel_trainer.cli.verify import verify_run
from accel_trainer.reporting.html.page import rebuild_report
from accel_trainer.tasks.detection.config import ImagesConfig
from accel_trainer.tasks.detection.readers.loading import read_images
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.task import LanguageModelTask
from accel_trainer.tasks.traffic.config import SeriesConfig
from accel_trainer.tasks.traffic.data.loading import load_series

SECONDS_FOR_ONE = 20
PRESET = Path(__file__).parent.parent / "recipes/configs/lm_shakespeare_fast.toml"
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1e308,
    10**30,
    float("nan"),
    "",
    " ",
    "x",
    "\0",
    "\ud800",
    "../a",
    [],
    [[]],
    [None],
    {},
]
ODD_VALUES += [{"a": 1}, ["a", 1], "9" * 400, "[", "{}", 0.5]
ODD_WORDS = [
    "",
    "-1",
    "nan",
    "inf",
    "1e999",
    "9" * 30,
    '"',
    "'",
    ",",
    "\n",
    "\0",
    "[",
    "{",
    "<",
    "&",
    "*a",
    "#",
    "é",
    "²",
]
ODD_WORDS += [
    "0001-01-01",
    "9999-12-31 23:59",
    "2024-02-30",
    "25:61",
    "+99:00",
    "true",
    "null",
    "1,5",
    "=1",
    "\t",
    "~x",
]


def with_an_odd_value(value, chance):
    if isinstance(value, dict | list) and value and chance.random() < 0.85:
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if chance.random() < 0.15:
            del value[key]
        else:
            value[key] = with_an_odd_value(value[key], chance)
        return value
    return chance.choice(ODD_VALUES)


def damaged(path, chance):
    content = path.read_bytes()
    lines = content.splitlines(keepends=True) or [b""]
    line = chance.randrange(len(lines))
    place = chance.randrange(len(content) + 1)
    how = chance.random()
    with suppress(ValueError):  # It may be damaged already.
        if how < 0.7 and path.suffix == ".json":
            return json.dumps(with_an_odd_value(json.loads(content), chance)).encode()
        if how < 0.7 and path.suffix == ".jsonl":
            lines[line] = json.dumps(with_an_odd_value(json.loads(lines[line]), chance)).encode() + b"\n"
            return b"".join(lines)
    if how < 0.8 and (words := list(re.finditer(rb"[\w.:+-]+" if how < 0.4 else rb"\w+", content))):
        word = chance.choice(words)
        return content[: word.start()] + chance.choice(ODD_WORDS).encode() + content[word.end() :]
    if how < 0.85:
        return content[:place]
    if how < 0.92:
        return content[:place] + chance.randbytes(2) + content[place + 2 :]
    lines[line] *= chance.choice([0, 2])
    return b"".join(lines)


# Each of these writes sound files in the working folder, and returns each that may be damaged with what reads it.


def config_files():
    shutil.copy(PRESET, "preset.toml")
    Path("settings.json").write_text('{"duration": "3ep", "optim": {"betas": [0.9, 0.99]}, "data": {"mix": ["a=1"]}}')
    names = ("preset.toml", "settings.json")
    return {Path(name): lambda name=name: parse(LanguageModelConfig, ["--config", name]) for name in names}


def run_folders():
    def go_on(duration):
        return train(Toy(parse(ToyConfig, f"--out run --duration {duration} --eval.every 0".split())))

    def use():
        uses = [lambda: verify_run(Path("run")), lambda: rebuild_report(Path("run"))]
        for each in [*uses, lambda: load("run", Toy).evaluate(), lambda: go_on(2), lambda: go_on(3)]:
            with suppress(RunError):
                each()

    go_on(2)
    names = ["summary.json", "config.json", "metrics.jsonl", "best/manifest.json", "best/weights.json"]
    names += [f"checkpoints/step-00000002/{name}" for name in ("manifest.json", "state.json", "model.safetensors")]
    return {Path("run", name): use for name in names}


def rows():
    def read(name):
        flags = ["--data.path", name, "--data.tokenizer", "words", "--data.context", "512"]
        return LanguageModelTask(parse(LanguageModelConfig, flags)).inspect_data(2)

    tiny_models.tokenizer(template=None).inner.save_pretrained("words")
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    asked = {"role": "user", "content": [{"type": "text", "text": "Add."}]}
    answered = {"role": "assistant", "content": "1", "weight": 1, "reasoning_content": "Hm."}
    used_a_tool = [asked, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "1"}, answered]
    files = {
        "chats.jsonl": {"messages": used_a_tool, "tools": [{"type": "function", "function": {"name": "add"}}]},
        "share.jsonl": {
            "conversations": [{"from": "human", "value": "A"}, {"from": "gpt", "value": "B"}],
            "system": "C",
        },
        "alpaca.jsonl": {"instruction": "A", "input": "B", "output": "C", "history": [["D", "E"]]},
        "preferences.jsonl": {"prompt": [asked], "chosen": [answered], "rejected": "2"},
        "documents.jsonl": {"text": "Once upon a time. " * 40},
    }
    for name, row in files.items():
        tiny_models.write_rows(name, [row] * 3)
    Path("array.json").write_text(json.dumps([files["alpaca.jsonl"]] * 3))
    Path("pairs.csv").write_text('prompt,response\nA,"B, C"\nD,E\nF,G\n')
    return {Path(name): lambda name=name: read(name) for name in (*files, "array.json", "pairs.csv")}


def tables():
    times = pd.date_range("2024-03-30 22:00", periods=8, freq="h", name="time")
    wide = pd.DataFrame({"a": np.arange(8.0) + 1, "b": np.arange(8) / 4 + 1}, times)
    wide.to_csv("wide.csv")
    wide.tz_localize("UTC").to_csv("zoned.csv", sep=";", decimal=",")
    wide.reset_index().melt("time", var_name="sensor").to_csv("long.csv", index=False)
    wide.to_csv("bare.csv", index=False, header=False)
    wide.to_parquet("wide.parquet")
    wide.to_excel("wide.xlsx")
    np.savez("wide.npz", data=wide.to_numpy())
    np.save("wide.npy", wide.to_numpy())
    scipy.io.savemat("wide.mat", {"flow": wide.to_numpy()})
    wide.assign(date=times.date, hour=times.hour).to_csv("hours.csv", index=False)
    Path("by_day.csv").write_text("site,date,0:00,1:00,2:00,3:00\na,2024-01-01,1,2,3,4\nb,2024-01-01,5,6,7,8\n")
    files = sorted(Path().glob("[!.]*.*"))
    readers = {path: lambda path=path: load_series(str(path), SeriesConfig()) for path in files}
    wide.assign(sky=["rain", "sun"] * 4).to_csv("weather.csv")
    with_covariates = SeriesConfig(past_columns=("b",), future_columns=("sky",))
    readers[Path("weather.csv")] = lambda: load_series("weather.csv", with_covariates)
    Path("days").mkdir()
    wide[:4].to_csv("days/1.csv")
    wide[4:].to_csv("days/2.csv")
    return readers | {Path("days/2.csv"): lambda: load_series("days", SeriesConfig())}


def labels():
    scenes = labelled.scenes(3)
    for folder in ("coco", "voc", "labelme", "yolo/images/train"):
        labelled.images(folder, scenes)
    labelled.coco(Path("coco/labels.json"), scenes)
    labelled.voc("voc", scenes)
    labelled.labelme("labelme", scenes)
    labelled.yolo("yolo/labels/train", scenes)
    Path("yolo/data.yaml").write_text(f"train: images/train\nnc: 3\nnames: {list(labelled.CLASSES)}\n")
    patterns = "coco/*.json", "voc/*.xml", "voc/*.png", "labelme/*.json", "yolo/*/*/*.txt"
    files = [sorted(Path().glob(pattern))[0] for pattern in patterns]
    return {
        path: lambda path=path: read_images(ImagesConfig(path=path.parts[0]), None, all_as_val=False)
        for path in (*files, Path("yolo/data.yaml"))
    }


READERS = {each.__name__: each for each in (config_files, run_folders, rows, tables, labels)}


class Hang(BaseException):
    """Not an Exception, which a reader might take for its library's."""


@contextmanager
def quietly_and_in_time():
    def ring(number, frame):
        raise Hang

    previous = signal.signal(signal.SIGALRM, ring)
    signal.alarm(SECONDS_FOR_ONE)
    logging.disable()
    try:
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)


def faults(name, seeds):
    """For each seed, None or a description of what went wrong. It uses the folders `sound` and `trial`."""
    home = Path.cwd()
    Path("sound").mkdir()
    with chdir("sound"), quietly_and_in_time():
        readers = READERS[name]()
        for read in set(readers.values()):
            read()
    for seed in seeds:
        chance = random.Random(seed)
        shutil.rmtree(home / "trial", ignore_errors=True)
        shutil.copytree(home / "sound", home / "trial")
        path = chance.choice(list(readers))
        with chdir(home / "trial"):
            for _ in range(chance.choice([1, 1, 2, 3])):
                path.write_bytes(content := damaged(path, chance))
            try:
                with quietly_and_in_time(), suppress(RunError):
                    readers[path]()
                fault = None
            except (Exception, Hang):
                fault = f"{name}, seed {seed}: {path} as {content[:300]!r}\n{traceback.format_exc(limit=-3)}"
        yield fault
