"""docs/architecture.md is true, and the tests' own checks can fail."""

import copy
import inspect
import json
import re
import sys

import pytest
from conftest import QUICK, WITH_CHARTS
from harness import ROOT, assert_same_run, cli, real_data, rows, summary, toy
from toy import Toy, ToyConfig

from accel_trainer import OptimConfig, RunMode, Task, train

PAGE = (ROOT / "docs/architecture.md").read_text()
PACKAGE = ROOT / "accel_trainer"
METHODS = [name for name, _ in inspect.getmembers(Task, inspect.isfunction) if not name.startswith("_")]


def test_each_path_that_the_page_names_exists():
    paths = [str(path) + "/" * path.is_dir() for path in ROOT.glob("[atbd]*/**/*")]
    for name in re.findall(r"`([\w/]+(?:\.py|/))`", PAGE):
        assert (ROOT / name).exists() or any(path.endswith(f"/{name}") for path in paths), name


def test_the_package_has_few_loose_modules():
    assert len(list(PACKAGE.glob("*.py"))) <= 8


def recording(task):
    """The names of its methods, in the order in which each is first called."""
    called = {}

    def record(name, method):
        def recorded(*arguments, **options):
            called[name] = None
            return method(*arguments, **options)

        return recorded

    for name in METHODS:
        setattr(task, name, record(name, getattr(task, name)))
    return called


def test_a_tasks_methods_are_called_in_the_documented_order(run):
    toy(run, faults={"signal_at": 2})
    task = Toy(ToyConfig(out=str(run), optim=OptimConfig()))
    called = recording(task)
    train(task)

    steps = re.findall(r"^\| \d+ \|(.*?)\|", PAGE, re.MULTILINE)
    documented = list(dict.fromkeys(re.findall(r"`(\w+)", "".join(steps))))
    documented.remove("load_weights")  # That is for --init-from.
    documented.remove("make_batches")  # This task has none of its own, so only the default evaluator calls it.
    documented.insert(documented.index("evaluator") + 1, "make_batches")
    assert list(called) == documented
    assert all(f"`{name}" in PAGE for name in METHODS)
    stored = run / "checkpoints/step-00000002"
    validation = {name: value for name, value in summary(run)["metrics"].items() if name.startswith("val/")}
    assert task.run_mode == RunMode(stored=stored, resuming=True, machine=task.run_mode.machine, validation=validation)


def test_each_entry_of_the_lists_of_tests_exists():
    for entry in (*QUICK, *WITH_CHARTS):
        path, _, test = entry.partition("::")
        assert (ROOT / "tests" / path).exists(), entry
        assert not test or f"def {test}" in (ROOT / "tests" / path).read_text(), entry


@pytest.mark.parametrize("settings", [{"debug": True}, {"micro_batch_size": "auto"}])
def test_training_leaves_the_config_as_it_was(settings):
    config = ToyConfig(**settings)
    before = copy.deepcopy(config)
    task = Toy(config)
    train(task)
    assert task.config is config and config == before


@pytest.mark.parametrize("lost", ["train/loss", "train/lr", "val/loss", "test/absolute", "epoch/loss"])
def test_two_runs_that_both_lack_a_metric_do_not_pass_for_the_same(run, lost):
    toy(run)
    assert_same_run(run, run)
    kept = [{name: value for name, value in row.items() if name != lost} for row in rows(run)]
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in kept))
    with pytest.raises(AssertionError):
        assert_same_run(run, run)


def test_real_data_that_was_offered_and_is_missing_is_a_failure(monkeypatch, tmp_path):
    monkeypatch.setenv("ACCEL_TRAINER_DATA", str(tmp_path))
    with pytest.raises(AssertionError, match="is not under"):
        real_data("text/tinyshakespeare.txt")


def require_a_warm_server():
    assert "warm" in sys.modules


def test_the_server_gets_to_the_end_of_its_warming():
    """It passes over an ImportError in silence, and the tests then take half as long again."""
    cli("--version", before=require_a_warm_server)
