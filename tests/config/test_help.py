"""--help leads with the common flags, and its values are those that a run would use."""

import json
import re
import subprocess
from pathlib import Path
from subprocess import PIPE

import pytest
import tiny_models
from harness import BIN, cli

from accel_trainer import Config, UsageError, parse

MODEL = "--model.name ./tiny --data.path pairs.jsonl"


def leading_values(command):
    lead, _, rest = cli(command, "--help").stdout.partition("All flags follow.")
    assert all(len(line) <= 100 or line.split() == [f"[{Path('tiny').absolute()}]"] for line in lead.splitlines())
    assert "--guard.spike" in rest
    entries = re.split(r"\n  (?=--)", lead)[1:]
    assert 10 <= len(entries) <= 14 and entries[0].startswith("--data.path")
    return {entry.split()[0]: found[1] for entry in entries if (found := re.search(r"\[(.*)\]$", entry))}


@pytest.mark.parametrize(
    "command",
    [
        "lm",
        "lm --config lm_shakespeare_fast --optim.name adamw",
        f"lm {MODEL}",
        f"lm {MODEL} --model.lora-rank 2",
        "detection --model.name pico",
        "traffic",
        "traffic --data.protocol published",
        "traffic --model.name agcrn --batch-size 1 --data.input-length 2 --data.horizon 1",
    ],
)
def test_the_values_shown_are_those_that_a_run_uses(command, run):
    tiny_models.save("llama", "tiny")
    tiny_models.write_rows("pairs.jsonl", [{"prompt": f"What is {n}?", "completion": f"It is {n}."} for n in range(20)])
    shown = leading_values(command)
    cli(command, "--time-limit 1s --eval.max-examples 2 --out run")
    used = json.loads((run / "config.json").read_text())
    assert float(shown["--optim.lr"]) == pytest.approx(used["resolved"]["lr"])
    assert (shown["--duration"], shown["--batch-size"]) == (str(used["duration"]), str(used["batch_size"]))


def test_the_version_is_printed():
    assert re.fullmatch(r"accel-trainer \d+\.\d+\.\d+\n", cli("--version").stdout)


def test_help_ends_quietly_when_its_reader_has_left():
    with subprocess.Popen([BIN / "accel-trainer", "lm", "--help"], stdout=PIPE, stderr=PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_help_shows_no_none_among_a_flags_values(capsys):
    with pytest.raises(SystemExit):
        parse(Config, ["--help"])
    shown = capsys.readouterr().out
    assert "--out STR" in shown and "{None}" not in shown


@pytest.mark.parametrize(
    ("theirs", "ours"), [("--learning_rate=1e-4", "--optim.lr"), ("--num-train-epochs", "--duration")]
)
def test_trainers_flags_are_answered_with_ours(theirs, ours):
    with pytest.raises(UsageError, match=f"Use {ours}"):
        parse(Config, [theirs])
