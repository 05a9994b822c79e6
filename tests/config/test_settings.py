"""Flags and config files."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT, cli
from toy import Toy, ToyConfig

import accel_trainer
from accel_trainer import UsageError, parse, train
from accel_trainer.config.durations import parse_seconds
from accel_trainer.config.naming import run_path
from accel_trainer.tasks.lm.config import LanguageModelConfig


def lm(flags):
    return parse(LanguageModelConfig, flags.split())


def test_flags_beat_the_file_which_beats_the_defaults():
    Path("a.toml").write_bytes(b'\xef\xbb\xbfbatch-size = 6\r\nduration = "2ep"\r\n[optim]\r\nlr = 1\r\nclip = 2.0\r\n')
    config = lm("--optim.clip 3 --config a.toml --optim.betas 0.5 0.6")
    assert (config.batch_size, config.duration, config.optim.lr, config.optim.clip) == (6, "2ep", 1.0, 3.0)
    assert (config.optim.name, config.optim.betas) == ("muon", (0.5, 0.6))


def test_the_usual_spellings_of_a_flag_all_work():
    config = lm("--batch_size=6 --debug=True --optim.nesterov false --log.tensorboard --checkpoint.keep all")
    assert (config.batch_size, config.debug, config.optim.nesterov, config.log.tensorboard) == (6, True, False, True)
    assert config.checkpoint.keep == "all"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--bach-size 4", "Did you mean --batch-size?"),
        ("--lr 0.1", "Use --optim.lr"),
        ("--precision fp8", "--precision"),
        ("--batch-size 0", "--batch-size is 0"),
        ("--optim.lr nan", "--optim.lr is nan"),
        ("--model.dropout 1", "--model.dropout is 1.0"),
        ("--checkpoint.keep 0", "--checkpoint.keep is 0"),
        ("--duration 3epochs", "--duration 3epochs: expected updates"),
        ("--duration 0", "at least one update"),
        ("--time-limit 90", "--time-limit 90: expected a time"),
        ("--schedule.name multistep", "--schedule.milestones"),
        ("--model.heads 5", "--model.heads 5"),
        ("--config none.toml", "none.toml does not exist"),
        ("--config", "--config needs a value"),
    ],
)
def test_a_wrong_flag_is_named(flags, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        lm(flags)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[optim]\nweight_decya = 1", "unknown setting 'optim.weight_decya'. Did you mean optim.weight_decay?"),
        ("[model]\nbatch_size = 1", "Did you mean batch_size or eval.batch_size?"),
        ("model = 'decoder'", "is a section"),
        ("batch_size = true", "a.toml: batch_size is True"),
        ("seed = 1\nseed = = 2\n", "line 2"),
        ("seed = " + "[" * 20 + "]" * 20, "nested"),
        ("seed = " + "[" * 5000 + "]" * 5000, "nested"),
        ("#" * 2**21, "larger than"),
    ],
    ids=range(8),
)
def test_a_wrong_file_is_named(text, message):
    Path("a.toml").write_text(text)
    with pytest.raises(UsageError, match=re.escape(message)):
        lm("--config a.toml")


def test_a_file_cannot_name_code_to_run_without_the_users_word():
    Path("a.toml").write_text("trust_code = true\n[model]\nname = 'mine:build'")
    with pytest.raises(UsageError, match="--trust-code"):
        lm("--config a.toml")
    assert lm("--config a.toml --trust-code").model.name == lm("--config a.toml --model.name mine:build").model.name


def test_a_mistake_ends_with_status_2_and_writes_nothing(tmp_path):
    cli("lm --bach-size 3", ok=False).refused("--batch-size")
    cli("lm --device cuda", ok=False).refused("no CUDA device")
    cli("evalute run", ok=False).refused("Did you mean evaluate?")
    cli("evaluate nowhere", ok=False).refused("nowhere does not exist")
    assert not list(tmp_path.iterdir())


def test_the_default_folder_depends_on_what_is_computed_and_not_on_how():
    def folder(flags):
        return run_path("lm", lm(flags))

    assert folder("") == folder("--micro-batch-size 2 --threads 1 --time-limit 1h --checkpoint.every 5 --workers 2")
    different = ["", "--seed 1", "--duration 5", "--optim.lr 0.1", "--data.path a", "--data.path b", "--precision fp16"]
    assert len(set(map(folder, different))) == len(different)
    assert re.fullmatch(r"runs/lm-[0-9a-f]{8}", str(folder("")))


def test_train_works_twice_in_one_process_and_a_runs_config_repeats_it(run, reference):
    first = train(Toy(ToyConfig(out=str(reference), device="cpu", precision="bf16", seed=3)))
    other = train(Toy(ToyConfig(out="other", device="cpu", precision="fp32", seed=3)))
    again = train(Toy(parse(ToyConfig, ["--config", str(reference / "config.json"), "--out", str(run)])))
    assert first["metrics"] == again["metrics"] != other["metrics"]
    assert again == json.loads((run / "summary.json").read_text())


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("3h50m", 13800), ("1.5h", 5400), ("1-02:00:30", 93630)])
def test_times(text, seconds):
    assert parse_seconds(text) == seconds


@pytest.mark.parametrize("preset", sorted(ROOT.glob("recipes/configs/lm_*.toml")), ids=lambda path: path.stem)
def test_presets_load(preset):
    assert lm(f"--config {preset}") != LanguageModelConfig()


def test_help_does_not_wait_for_torch():
    code = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); "
    code += "from accel_trainer.cli import main; main()"
    output = subprocess.run(
        [sys.executable, "-c", code, "lm", "--help"], capture_output=True, text=True, check=True
    ).stdout
    assert "--optim.lr" in output and output.endswith("False\n")


def test_every_public_name_loads():
    assert all(getattr(accel_trainer, name) is not None for name in accel_trainer.__all__)
