"""How the commands on a stored run share a command line with its task."""

import shutil
from pathlib import Path

import pytest
from harness import Word, cli
from pinned import VERSION_1


@pytest.fixture
def run():
    (stored,) = (VERSION_1 / "stream/runs").iterdir()
    return shutil.copytree(stored, Path("run"))


def test_the_recipes_flags_may_stand_anywhere_among_the_tasks(run):
    prompt = Word("-- so --device=cpu")
    first = cli("predict", run, "--device cpu", prompt, "--threads=1 --max-tokens 3 --trust-code").stdout
    second = cli("predict", run, "--max-tokens=3 --precision fp32 --", prompt).stdout
    assert first == second and first.startswith(prompt.text)
    assert cli("predict", run, "--max-tokens 0 -- --device").stdout == "--device\n"


def test_help_is_the_tasks(run):
    assert "--max-tokens" in cli("predict", run, "--help").stdout
    assert "--eval.batch-size" in cli("evaluate", run, "--help").stdout
    assert "--dtype" in cli("export", run, "--help").stdout


@pytest.mark.parametrize("command", ["report", "verify"])
def test_the_other_commands_give_the_general_help(run, command):
    assert cli(command, run, "--help").stdout.startswith("usage: accel-trainer COMMAND")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("predict", "takes one run folder first"),
        ("predict run a --device", "--device"),
        ("predict run a --device tpu", "tpu"),
        ("predict run a --colour red", "--colour"),
        ("evaluate run --data.pth x", "Did you mean --data.path?"),
        ("export run", "needs --to DIR"),
        ("verify run run", "takes one run folder first"),
        ("report run --to page.pdf", "--to FILE.html"),
    ],
)
def test_a_mistake_is_named(run, line, words):
    cli(line, ok=False).refused(words)


def test_runs_may_stand_on_both_sides_of_the_pages_name(run):
    shutil.copytree(run, "other")
    cli("report run --to both.html other")
    assert "2 runs" in Path("both.html").read_text()
