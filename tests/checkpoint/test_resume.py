"""The same command again continues the same run."""

import shutil
import signal

import pytest
from harness import (
    assert_same_run,
    assert_same_tensors,
    checkpoint,
    events,
    series,
    snapshot,
    start_toy,
    steps_saved,
    summary,
    toy,
    traced,
    wait_until,
    weights,
)

EVERYTHING = (
    "--model.dropout 0.2 --model.batch-norm --model.awkward --data.augment --ema.decay 0.9 --precision fp16 "
    "--eval.every 3 --log.every 2 --guard.spike 50"
)
OVERFLOW = {"spike": [2], "spike_by": 1e6}


def test_resume_from_every_update_of_two_epochs_gives_an_identical_run(tmp_path, reference):
    flags = f"{EVERYTHING} --duration 2ep --data.train 48 --optim.name muon"
    toy(reference, flags, faults=OVERFLOW, env={"TOY_TRACE": tmp_path / "all"})
    assert len(events(reference, "skip")) >= 1
    for step in range(1, 9):
        run, trace = tmp_path / f"run{step}", tmp_path / f"trace{step}"
        toy(run, flags, faults={"signal_at": step, **OVERFLOW}, env={"TOY_TRACE": trace})
        assert (summary(run)["status"], summary(run)["step"]) == ("preempted", step)
        toy(run, flags, faults=OVERFLOW, env={"TOY_TRACE": trace})
        assert summary(run)["resumed_from"] == step
        assert traced(trace) == traced(tmp_path / "all")
        assert_same_run(run, reference)


@pytest.mark.parametrize(
    ("processes", "optimizer", "workers"), [(1, "adamw", 2), (1, "sgd", 0), (2, "adam", 1), (3, "adamw", 0)]
)
def test_resume_after_sigkill_in_second_epoch_gives_an_identical_run(run, reference, processes, optimizer, workers):
    flags = f"{EVERYTHING} --optim.name {optimizer} --micro-batch-size 2 --checkpoint.every 5"
    toy(reference, flags, processes=processes, faults=OVERFLOW)
    faults = {"signal_at": 9, "signal": "SIGKILL", "sleep": 0.03, **OVERFLOW}
    killed = toy(run, flags, f"--workers {workers}", processes=processes, faults=faults, ok=False)
    assert -signal.SIGKILL in killed.codes
    toy(run, flags, f"--workers {workers}", processes=processes, faults=OVERFLOW)
    assert summary(run)["resumed_from"] == 5
    assert_same_run(run, reference)


def test_fp32_resume_on_three_processes_is_bit_identical(run, reference):
    flags = "--model.width 256 --model.dropout 0.1 --model.blocks 2 --optim.name muon"
    toy(reference, flags, processes=3)
    toy(run, flags, processes=3, faults={"signal_at": 5})
    toy(run, flags, processes=3)
    assert_same_run(run, reference)


@pytest.mark.parametrize(("first", "second", "micro"), [(2, 1, 12), (1, 3, 2), (3, 2, 4)])
def test_resume_in_another_layout_keeps_examples_learning_rate_and_loss(tmp_path, run, reference, first, second, micro):
    # Muon shares four matrices of one shape out, which leaves the third process none.
    flags = "--duration 55 --data.augment --optim.name muon --model.blocks 3"
    toy(reference, flags, env={"TOY_TRACE": tmp_path / "all"})
    toy(run, flags, processes=first, faults={"signal_at": 5}, env={"TOY_TRACE": tmp_path / "split"})
    toy(run, flags, f"--micro-batch-size {micro}", processes=second, env={"TOY_TRACE": tmp_path / "split"})
    assert (summary(run)["resumed_from"], summary(run)["world_size"]) == (5, second)
    assert traced(tmp_path / "split") == traced(tmp_path / "all")
    assert series(run, "train/lr") == series(reference, "train/lr")
    assert series(run, "train/loss") == pytest.approx(series(reference, "train/loss"), abs=1e-4)


def test_resume_fetches_no_example_twice(run, tmp_path):
    toy(run, "--duration 300 --eval.every 0", faults={"signal_at": 298})
    toy(run, "--duration 300 --eval.every 0", env={"TOY_TRACE": tmp_path / "trace"})
    assert list(traced(tmp_path / "trace")) == [299, 300]


def test_patience_and_the_best_metric_survive_a_resume(run):
    flags, losses = "--eval.every 1 --eval.patience 4", {"val_losses": [3, 2, 4, 4, 4, 4, 1, 1, 1, 1, 1, 1]}
    toy(run, flags, faults={"signal_at": 5, **losses})
    toy(run, flags, faults=losses)
    assert (summary(run)["status"], summary(run)["step"], summary(run)["best_step"]) == ("early_stopped", 6, 2)
    assert "nothing to do" in toy(run, flags, faults=losses).stdout


def test_a_finished_run_does_nothing_and_overwrites_nothing(run):
    toy(run)
    before = snapshot(run)
    assert "nothing to do" in toy(run, processes=2).stdout
    assert "nothing to do" in toy(run, "--duration 3.6ep").stdout
    toy(run, "--duration 5", ok=False).refused("--duration 12 -> 5")
    assert snapshot(run) == before


def test_a_longer_duration_extends_the_run_and_says_how_the_schedule_changes(run, reference):
    toy(run, "--schedule.name constant --schedule.warmup 2")
    result = toy(run, "--schedule.name constant --schedule.warmup 2 --duration 20")
    assert "extended from 12 to 20 updates" in result.stdout and "0.02 for update 13" in result.stdout
    toy(reference, "--schedule.name constant --schedule.warmup 2 --duration 20")
    assert (summary(run)["status"], summary(run)["resumed_from"]) == ("finished", 12)
    assert series(run, "train/loss") == series(reference, "train/loss")
    assert_same_tensors(weights(run), weights(reference))


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("--batch-size 6", "batch_size: 12 -> 6"),
        ("--model.width 20", "model.width: 16 -> 20"),
        ("--data.train 41", "data.train: 40 -> 41"),
        ("--seed 1", "seed: 0 -> 1"),
        ("--optim.name sgd", "optim.name: adamw -> sgd"),
        ("--duration 3", "has taken 5 updates"),
    ],
)
def test_another_run_in_the_same_folder_is_refused_with_the_difference(run, change, shown):
    toy(run, faults={"signal_at": 5})
    before = snapshot(run)
    toy(run, change, ok=False).refused(shown)
    assert snapshot(run) == before


def test_a_changed_learning_rate_or_precision_is_taken_and_reported(run):
    toy(run, "--schedule.name constant --precision fp16", faults={"signal_at": 5})
    assert "--optim.lr 0.02 -> 0.001" in toy(run, "--schedule.name constant --optim.lr 0.001").stdout
    assert [series(run, "train/lr")[step] for step in (5, 6)] == [0.02, 0.001]


def test_a_command_that_failed_before_any_result_can_be_mended(run):
    toy(run, faults={"raise_at": 1}, ok=False)
    assert summary(run)["status"] == "failed"
    toy(run, "--model.width 20")
    assert (summary(run)["status"], summary(run)["resumed_from"]) == ("finished", None)


def test_init_from_starts_a_named_stage_with_the_weights_and_the_model_settings(run, reference):
    toy(reference, "--model.width 20")
    flags = "--stage tuning --data.train 24 --checkpoint.keep all --init-from", reference
    toy(run, *flags, faults={"signal_at": 4})
    assert_same_tensors(weights(run, "checkpoints/step-00000000"), weights(reference, "best"))
    assert (summary(run)["stage"], summary(run)["resumed_from"]) == ("tuning", None)

    toy(run.parent / "other", *flags, "--model.width 8", ok=False).refused("first.weight", "(20, 8)", "(8, 8)")
    shutil.rmtree(reference)
    toy(run, *flags)
    assert (summary(run)["status"], summary(run)["resumed_from"]) == ("finished", 4)


def test_a_second_job_is_refused_and_a_dead_jobs_lock_does_not_block(run):
    live = start_toy(run, "--checkpoint.every 2 --workers 1", faults={"hang_at": 4})
    wait_until(checkpoint(run, 2).exists)
    second = toy(run, ok=False)
    assert second.codes == [1] and "Another job is running" in second.stderr
    assert summary(run)["status"] == "running"
    live.processes[0].kill()
    toy(run)
    live.wait()
    assert (summary(run)["status"], summary(run)["resumed_from"], steps_saved(run)[-1]) == ("finished", 2, 12)


def test_a_folder_with_someone_elses_config_is_left_alone(run):
    run.mkdir()
    (run / "config.json").write_text('{"hidden_size": 768}')
    toy(run, ok=False).refused("config.json", "--out")
    assert (run / "config.json").read_text() == '{"hidden_size": 768}'
