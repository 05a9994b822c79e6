"""A damaged file gives a result or a message, and a small one never costs much."""

import zipfile
from pathlib import Path

import fuzzing
import labelled
import numpy as np
import openpyxl
import pytest

from accel_trainer import UsageError, parse
from accel_trainer.tasks.detection.config import ImagesConfig
from accel_trainer.tasks.detection.readers.loading import read_images
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.traffic.config import SeriesConfig
from accel_trainer.tasks.traffic.data.loading import load_series


@pytest.mark.parametrize("name", fuzzing.READERS)
def test_a_damaged_file_gives_a_result_or_a_message(name):
    found = list(fuzzing.faults(name, range(8 if name == "run_folders" else 100)))
    assert found and not any(found), "\n".join(filter(None, found))


def test_a_key_of_thousands_of_parts_is_refused_before_it_is_parsed():
    Path("deep.toml").write_text("a." * 30_000 + "a = 1\n")
    with pytest.raises(UsageError, match="nested too deeply"):
        parse(LanguageModelConfig, ["--config", "deep.toml"])
    Path("wide.toml").write_text(f"# {'.' * 300}\nsample.prompts = {['a.b'] * 300}\nsample.temperature = 0.5")
    assert len(parse(LanguageModelConfig, ["--config", "wide.toml"]).sample.prompts) == 300


def test_tables_past_a_limit_are_refused_before_they_are_read():
    book = openpyxl.Workbook()
    book.active.append(["time", "a"])
    book.active["XFD20000"] = "stray"
    book.save("stray.xlsx")
    with zipfile.ZipFile("large.npz", "w") as archive, archive.open("data.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": (2**16, 2**15)})
    Path("line.csv").write_text("1," * 2**21)
    for name, words in {"stray.xlsx": "row 20,000", "large.npz": "cells, and the limit", "line.csv": "line 1"}.items():
        with pytest.raises(UsageError, match=words):
            load_series(name, SeriesConfig())


def test_one_huge_class_number_without_names_is_taken_for_a_mistake():
    labelled.images("set", labelled.scenes(2))
    for image in Path("set").glob("*.png"):
        image.with_suffix(".txt").write_text("30000 0.5 0.5 0.2 0.2\n")
    with pytest.raises(UsageError, match="class 30000"):
        read_images(ImagesConfig(path="set"), None, all_as_val=False)
