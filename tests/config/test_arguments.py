"""The arguments of a task's own commands, and the names of run folders."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from tyro.conf import Positional

from accel_trainer import Config, UsageError, parse, parse_arguments
from accel_trainer.config.naming import run_path


@dataclass
class Request:
    prompt: Positional[str]
    top_k: int = 0


@pytest.mark.parametrize(
    "prompt", ["", "None", "a=b", "-5", "- a list", "-x=1 so y", "-- an SQL comment", "--top-k is a flag"]
)
def test_a_prompt_stays_text_before_or_after_the_flags(prompt):
    for argv in ([prompt, "--top-k", "2"], ["--top-k=2", prompt], ["--top=2", prompt], ["--top-k", "2", "--", prompt]):
        assert parse_arguments(Request, argv, "predict") == Request(prompt, 2)


@pytest.mark.parametrize(
    ("argv", "named"), [(["a", "--top-k", "x"], "--top-k"), (["a", "--tpk"], "--tpk"), ([], "STR")]
)
def test_a_wrong_argument_is_named(argv, named):
    with pytest.raises(UsageError, match=named):
        parse_arguments(Request, argv, "predict")


@dataclass
class OwnConfig(Config):
    sample: int = 0


def test_a_users_setting_named_like_the_language_models_names_a_run_of_its_own():
    assert run_path("mine", OwnConfig(sample=3)) != run_path("mine", OwnConfig())


def test_a_stopped_run_with_the_same_settings_is_found_under_any_name():
    stored = Path("runs/mine-44136fa3")
    stored.mkdir(parents=True)
    (stored / "config.json").write_text(json.dumps({"task": "mine", "sample": 3}))
    assert run_path("mine", parse(OwnConfig, ["--sample", "3"])) == stored
    assert run_path("mine", parse(OwnConfig, ["--sample", "4"])) != stored
