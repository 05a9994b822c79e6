"""Runs of version 1 whose rows are read differently now. To store them, with that release's checkout at RELEASE:

PYTHONPATH=RELEASE python tests/test_release_readings.py
"""

import json
import os
import shutil
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

import pinned
import pytest
import tiny_models
from harness import cli, summary
from pinned import FINE_TUNING, HERE, STOP_AFTER, VERSION_1, Case

pytestmark = pytest.mark.skipif(not Path(HERE).exists(), reason="the stored runs name their data through /proc")

STORED = VERSION_1 / "readings"
CASE = Case(f"{FINE_TUNING} --model.lora-rank 1 --model.lora-targets v_proj --data.path {HERE}/rows.jsonl", "")
CALL = {"type": "function", "function": {"name": "add", "arguments": "{}"}}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


ROWS = {
    "pairs": lambda q, a: {"prompt": q, "response": a},
    "alpaca_with_text": lambda q, a: {"instruction": q, "output": a, "text": f"{q} {a}"},
    "weights": lambda q, a: {
        "messages": [turn("user", q), turn("assistant", "No.", weight=0), turn("user", "Say."), turn("assistant", a)]
    },
    "preferences": lambda q, a: {
        "messages": [turn("user", "Say."), turn("assistant", "Yes."), turn("user", q)],
        "chosen": turn("assistant", a),
        "rejected": turn("assistant", "No."),
    },
    "calls": lambda q, a: {"messages": [turn("user", q), turn("assistant", None, tool_calls=[CALL])]},
}


def write_inputs(name, count=30):
    shutil.copytree(VERSION_1 / "inputs/llama", "llama", dirs_exist_ok=True)
    tiny_models.write_rows("rows.jsonl", [ROWS[name](*pair.values()) for pair in tiny_models.pairs(count)])


def stopped_run(name):
    write_inputs(name)
    (run,) = Path(shutil.copytree(STORED / name, "runs")).iterdir()
    return run


def resumed(name, *flags):
    run = stopped_run(name)
    assert pinned.train(CASE._replace(flags=" ".join([CASE.flags, *flags]))) == run
    assert (summary(run)["status"], summary(run)["resumed_from"]) == ("finished", STOP_AFTER)
    assert pinned.scores(run)["val/loss"] == pytest.approx(summary(run)["metrics"]["val/loss"], rel=1e-5)
    return run


@pytest.mark.parametrize("name", ["pairs", "alpaca_with_text"])
def test_a_run_keeps_what_its_reader_decided_where_a_default_has_changed(name):
    expected = json.loads((STORED / "losses.json").read_text())[name]
    assert pinned.losses(resumed(name)) == {curve: pytest.approx(each, rel=1e-3) for curve, each in expected.items()}


@pytest.mark.parametrize("name", ["weights", "preferences"])
def test_rows_that_were_misread_are_changed_data(name):
    run = stopped_run(name)
    cli("lm", pinned.SHARED, CASE.flags.removeprefix("lm"), ok=False).refused("train_text", "--accept-changes")
    shutil.rmtree("runs")
    resumed(name, "--accept-changes")
    example = (run / "example_with_trained_spans.txt").read_text()
    assert example.count("⟦") == 1 and "⟦It is 0." in example


def test_rows_that_the_template_cannot_write_are_refused_and_the_weights_still_serve():
    run = stopped_run("calls")
    cli("lm", pinned.SHARED, CASE.flags.removeprefix("lm"), ok=False).refused("tool calls")
    assert cli("predict", run, pinned.PROMPT).stdout


def store():
    losses = {}
    for name in ROWS:
        with chdir(tempfile.mkdtemp()):
            write_inputs(name)
            run = pinned.train(CASE, before=partial(pinned.stop_in_the_middle, "lm"))
            shutil.copytree("runs", STORED / name, ignore=shutil.ignore_patterns(".lock", "*.html", "*.png", "last"))
            pinned.train(CASE)
            losses[name] = pinned.losses(run)
    (STORED / "losses.json").write_text(json.dumps(losses, indent=1) + "\n")


if __name__ == "__main__":
    import conftest  # noqa: F401 (the tests' environment)

    os.environ["ACCEL_TRAINER_CACHE"] = tempfile.mkdtemp()
    store()
