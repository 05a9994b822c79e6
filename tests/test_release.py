"""What the release stored still opens, and its commands still give its results.

The tolerance is for other processors and versions of torch. benchmarks/same_results.py compares every bit.
"""

import json
import re
import shutil
from pathlib import Path

import pinned
import pytest
from harness import cli, summary
from pinned import CASES, STOP_AFTER, STOPPED, VERSION_1

pytestmark = pytest.mark.skipif(not Path(pinned.HERE).exists(), reason="the stored runs name their data through /proc")

GOLDEN = json.loads((VERSION_1 / "golden.json").read_text())


def close_to(expected):
    return pytest.approx(expected, rel=1e-3, abs=1e-4)


@pytest.fixture(autouse=True)
def _inputs(tmp_path):
    shutil.copytree(VERSION_1 / "inputs", tmp_path, dirs_exist_ok=True)


def stopped_run(name):
    (run,) = Path(shutil.copytree(VERSION_1 / name / "runs", "runs")).iterdir()
    return run


def as_released(metrics):
    added_since = {"wape", "threshold", "precision", "recall", "f1"}
    return {name: value for name, value in metrics.items() if name.split("/")[1] not in added_since}


def assert_golden(run, name):
    for curve, values in pinned.losses(run).items():
        assert values == close_to(GOLDEN[name]["losses"][curve]), curve
    assert as_released(summary(run)["metrics"]) == close_to(GOLDEN[name]["metrics"])


@pytest.mark.parametrize("name", CASES)
def test_a_fresh_run_follows_the_golden_curve(name):
    """A forecaster is now trained for gaps, unless it is asked for the protocol that the release had."""
    case = CASES[name]
    if case.flags.startswith("traffic"):
        case = case._replace(flags=f"{case.flags} --data.protocol published")
    assert_golden(pinned.train(case), name)


@pytest.mark.parametrize("name", STOPPED)
def test_the_same_command_finds_and_resumes_a_stopped_run(name):
    run = stopped_run(name)
    assert pinned.train(STOPPED[name]) == run
    assert (summary(run)["status"], summary(run)["resumed_from"]) == ("finished", STOP_AFTER)
    assert "Changed since the checkpoint" not in (run / "train.log").read_text()
    assert_golden(run, name)


def test_a_checkpoint_in_parts_resumes_on_one_process():
    run = stopped_run("fsdp")
    assert pinned.train(STOPPED["fsdp"]._replace(processes=1)) == run
    assert_golden(run, "fsdp")


def cells(text):
    return [float(cell) if cell.replace(".", "", 1).isdecimal() else cell for cell in re.split("[,\n]", text)]


def assert_same_prediction(actual, expected):
    if isinstance(expected, str):
        assert cells(actual) == [cell if isinstance(cell, str) else close_to(cell) for cell in cells(expected)]
        return
    for row, expected_row in zip(actual, expected, strict=True):
        assert row.pop("bbox") == pytest.approx(expected_row.pop("bbox"), abs=0.02)  # Written with two decimals.
        assert row.pop("score") == pytest.approx(expected_row.pop("score"), rel=1e-3)
        assert row == expected_row


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_is_verified_scored_reported_and_predicts(name):
    run = stopped_run(name)
    expected = json.loads((VERSION_1 / name / "expected.json").read_text())
    assert cli("verify", run).stdout.count("ok ") == len(list(run.rglob("manifest.json")))
    assert as_released(pinned.scores(run)) == close_to(expected["scores"])
    assert_same_prediction(pinned.prediction(run, STOPPED[name]), expected["prediction"])
    cli("report", run)
    assert "preempted" in (run / "report.html").read_text()
