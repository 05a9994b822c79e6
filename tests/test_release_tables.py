"""Forecasters of version 1 whose tables are read differently now, or whose preset has changed. To store them:

PYTHONPATH=RELEASE python tests/test_release_tables.py
"""

import json
import os
import shutil
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pinned
import pytest
from harness import cli, summary
from pinned import HERE, STOP_AFTER, TRAFFIC, VERSION_1, Case

pytestmark = pytest.mark.skipif(not Path(HERE).exists(), reason="the stored runs name their data through /proc")

STORED = VERSION_1 / "tables"
TIMES = pd.date_range("2024-10-11", periods=120, freq="h", name="time")
FLOWS = pd.DataFrame({"flow": 50.0 + np.arange(120) % 24}, TIMES)
#: Each table, the flags that it is read with, and whether it is read otherwise now.
TABLES = {
    "weather": (FLOWS.assign(sky=["rain", "sun"] * 60), "--data.value-column flow", False),
    "absent_hour": (FLOWS.drop(pd.Timestamp("2024-10-13 02:00")), "", True),
    "codes": (FLOWS.mask(FLOWS == 60, -1), "", True),
    "published_preset": (FLOWS, "--config traffic_stid --model.dropout 0", False),
    "own_preset": (FLOWS, "--config traffic_pems08", False),
}


def case_of(name):
    table, flags, _ = TABLES[name]
    table.to_csv("flows.csv")
    return Case(f"{TRAFFIC} --model.layers 1 --model.width 1 {flags}", "")


@pytest.mark.parametrize("name", TABLES)
def test_the_same_command_resumes_unless_the_table_was_misread(name):
    (run,) = Path(shutil.copytree(STORED / name, "runs")).iterdir()
    case = case_of(name)
    if TABLES[name][2]:
        cli("traffic", pinned.SHARED, case.flags.removeprefix("traffic"), ok=False).refused("--accept-changes")
        assert pinned.train(case._replace(flags=f"{case.flags} --accept-changes")) == run
    else:
        assert pinned.train(case) == run
        expected = json.loads((STORED / "losses.json").read_text())[name]
        assert pinned.losses(run) == {curve: pytest.approx(values, rel=1e-3) for curve, values in expected.items()}
    assert (summary(run)["status"], summary(run)["resumed_from"]) == ("finished", STOP_AFTER)


def test_an_old_run_and_its_later_stages_take_a_code_in_a_new_file_for_a_gap():
    (run,) = Path(shutil.copytree(STORED / "own_preset", "runs")).iterdir()
    FLOWS.to_csv("flows.csv")
    cli("traffic", pinned.SHARED, TRAFFIC.removeprefix("traffic"), "--model.width 1 --out stage --init-from", run)
    is_late = np.isin(np.arange(120), (30, 60, 118))[:, None]
    FLOWS.mask(is_late, 9999).to_csv("coded.csv")
    FLOWS.mask(is_late).to_csv("empty.csv")
    for each in (run, "stage"):
        assert cli("predict", each, "coded.csv").stdout == cli("predict", each, "empty.csv").stdout


def test_such_a_run_warns_of_a_late_reading():
    (run,) = Path(shutil.copytree(STORED / "own_preset", "runs")).iterdir()
    FLOWS.mask(FLOWS == 73).to_csv("late.csv")
    assert "not trained for gaps" in cli("predict", run, "late.csv").stderr


def store():
    losses = {}
    for name in TABLES:
        with chdir(tempfile.mkdtemp()):
            run = pinned.train(case_of(name), before=partial(pinned.stop_in_the_middle, "traffic"))
            shutil.copytree("runs", STORED / name, ignore=shutil.ignore_patterns(".lock", "*.html", "*.png", "last"))
            pinned.train(case_of(name))
            losses[name] = pinned.losses(run)
    (STORED / "losses.json").write_text(json.dumps(losses, indent=1) + "\n")


if __name__ == "__main__":
    import conftest  # noqa: F401 (the tests' environment)

    os.environ["ACCEL_TRAINER_CACHE"] = tempfile.mkdtemp()
    store()
