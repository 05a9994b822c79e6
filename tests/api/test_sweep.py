"""`accel-trainer sweep`, and a trial under `wandb agent`."""

import json
import signal
from pathlib import Path

import pytest
from harness import Word, assert_same_run, cli, snapshot, summary

LM = "lm --model.width 16 --model.layers 1 --duration 4 --batch-size 4 --data.context 8 --sample.tokens 0"
LM += " --data.path book.txt --precision fp32 --guard.loss-limit 20 --guard.max-rollbacks 0 --optim.name sgd"


@pytest.fixture(autouse=True)
def _book(_isolated):
    Path("book.txt").write_text("Once upon a time, and so on.\n" * 40)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_sweep_resumes_passes_a_diverged_trial_and_ranks(reference, processes):
    line = f"sweep {LM} --try optim.lr=0.001,1e4,0.1 --try seed=1 --out grid"
    stopped = Path("grid/optim.lr=0.1,seed=1")
    stopped.mkdir(parents=True)
    (stopped / "STOP").touch()
    assert "stopped in trial 3 of 3" in cli(line, processes=processes).output
    ended = snapshot(Path("grid/optim.lr=0.001,seed=1")) | snapshot(Path("grid/optim.lr=1e4,seed=1"))

    output = cli(line, processes=processes).stdout
    assert ended.items() <= snapshot(Path("grid")).items()
    trials = json.loads(Path("grid/sweep.json").read_text())["trials"]
    ranked = [("0.1", "finished"), ("0.001", "finished"), ("1e4", "diverged")]
    assert [(trial["settings"]["optim.lr"], trial["status"]) for trial in trials] == ranked
    table = [row.split() for row in output[output.index("rank ") :].splitlines()[1:4]]
    assert [(row[1], row[-1]) for row in table] == ranked
    assert all(Path(trial["folder"]).name in Path("grid/comparison.html").read_text() for trial in trials)
    cli(LM, "--optim.lr 0.1 --seed 1 --out", reference, processes=processes)
    assert_same_run(stopped, reference)
    cli(line, "--optim.clip 2", ok=False).refused("other settings", "--optim.clip")
    Path("book.txt").write_text("Once upon a time, and so on.\n" * 41)
    cli(line, ok=False).refused("other data")


def signal_in_the_conclusion():
    from accel_trainer.tasks.lm.task import LanguageModelTask

    LanguageModelTask.conclude = lambda *arguments: signal.raise_signal(signal.SIGUSR1) or {}


def test_a_signal_that_comes_as_a_trial_ends_stops_the_sweep():
    output = cli("sweep", LM, "--try seed=1,2 --out grid", before=signal_in_the_conclusion).output
    assert "stopped in trial 1 of 2" in output and not Path("grid/seed=2").exists()


def test_a_sweep_in_which_all_diverge_says_so():
    result = cli("sweep", LM, "--try optim.lr=1e4 --out grid", ok=False)
    assert result.codes == [3] and "Every trial diverged" in result.stderr


@pytest.mark.parametrize(
    ("tried", "words"),
    [
        ("", "something to try"),
        ("--try optim.lr", "expected a name"),
        ("--try optim.rl=1,2", "Did you mean --optim.lr"),
        ("--try optim.lr=1,fast", "fast"),
        ("--try data.path=book.txt,boko.txt", "boko.txt does not exist"),
        ("--try seed=1 --try seed=2", "twice"),
    ],
)
def test_a_mistake_in_any_trial_is_refused_before_the_first(tried, words):
    cli("sweep", LM, tried, "--out grid", ok=False).refused(words)
    assert not Path("grid").exists()


def test_trials_of_wandb_agent_take_its_flags_and_get_folders_of_their_own():
    for trial, beta in (("abc", 0.5), ("def", 0.6)):
        flags = [Word(f"--optim.betas=[{beta}, 0.9]"), "--ema.warmup=False --optim.adam_lr=None"]
        cli(LM, *flags, "--out grid", env={"WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": trial})
        settings = json.loads(Path("grid", trial, "config.json").read_text())
        assert settings["optim"]["betas"] == [beta, 0.9] and summary(Path("grid", trial))["status"] == "finished"


def test_a_second_data_path_is_named():
    Path("other.txt").write_text("Another tale, and so on.\n" * 40)
    assert "only the last is used" in cli(LM, "--data.path other.txt --debug").stderr
