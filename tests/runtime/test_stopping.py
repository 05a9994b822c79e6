"""Signals, time limits, the STOP file and exceptions end all processes together."""

import os
import signal
import time

import psutil
import pytest
from harness import (
    assert_same_run,
    checkpoint,
    series,
    signal_each,
    start_toy,
    steps_saved,
    summary,
    toy,
    traced,
    wait_until,
)


@pytest.mark.parametrize(("name", "rank"), [("SIGTERM", 1), ("SIGUSR1", 0), ("SIGINT", 1)])
def test_a_signal_to_one_process_makes_all_save_at_the_same_update(run, tmp_path, name, rank):
    toy(run, processes=2, faults={"signal_at": 5, "signal": name, "rank": rank}, env={"TOY_TRACE": tmp_path / "trace"})
    assert [summary(run)[key] for key in ("status", "stop_reason", "step")] == ["preempted", name, 5]
    assert steps_saved(run)[-1] == 5
    assert {step: len(ids) for step, ids in traced(tmp_path / "trace").items()} == dict.fromkeys(range(1, 6), 12)


def test_a_signal_that_also_reaches_the_loader_workers_does_not_spoil_the_save(run):
    job = start_toy(run, "--workers 2 --duration 100000 --eval.every 0 --checkpoint.every 20")
    wait_until(lambda: steps_saved(run)[-1:] > [0])
    process = psutil.Process(job.processes[0].pid)
    family = [*process.children(), process]
    assert len(family) == 3
    signal_each(family, signal.SIGTERM)
    result = job.wait()
    assert result.codes == [0] and "Traceback" not in result.output
    assert summary(run)["status"] == "preempted" and steps_saved(run)[-1] == summary(run)["step"]
    assert not any(member.is_running() for member in family)


def test_the_stop_file_stops_the_run_and_is_removed(run):
    job = start_toy(run, "--duration 100000", processes=2)
    wait_until((run / "summary.json").exists)
    (run / "STOP").touch()
    assert job.wait().codes == [0, 0]
    assert [summary(run)[key] for key in ("status", "stop_reason")] == ["preempted", "STOP file"]
    assert not (run / "STOP").exists() and steps_saved(run)[-1] == summary(run)["step"]


def test_a_run_gets_to_its_end_through_time_limits(run, reference):
    toy(reference, "--duration 3 --data.val 0 --data.test 0")
    for step in (1, 2, 3):
        toy(run, "--duration 3 --data.val 0 --data.test 0 --time-limit 0.05s", faults={"sleep": 0.1})
        assert [summary(run)[key] for key in ("status", "stop_reason", "step")] == ["preempted", "time limit", step]
    toy(run, "--duration 3 --data.val 0 --data.test 0")
    assert_same_run(run, reference)


@pytest.mark.parametrize(("split", "step"), [("val", 6), ("val", 12), ("test", 12)])
def test_a_stop_interrupts_a_long_evaluation_which_the_resume_repeats(run, reference, tmp_path, split, step):
    flags = f"--eval.every 6 --eval.batch-size 1 --data.val {40 * (split == 'val')} --data.test 40 --ema.decay 0.9"
    toy(reference, flags, processes=2)
    toy(run, flags, processes=2, faults={"signal_in_eval": step, "rank": 1}, env={"TOY_TRACE": tmp_path / "trace"})
    assert (summary(run)["status"], summary(run)["step"]) == ("preempted", step)
    assert len(traced(tmp_path / "trace", training=False)[step + 1]) == 2
    assert step not in series(run, f"{split}/loss")
    toy(run, flags, processes=2)
    assert_same_run(run, reference)


def test_a_second_ctrl_c_ends_a_stuck_run(run):
    job = start_toy(run, "--checkpoint.every 2", faults={"hang_at": 3})
    wait_until(checkpoint(run, 2).exists)
    os.kill(job.processes[0].pid, signal.SIGINT)
    time.sleep(2.5)
    assert job.processes[0].is_alive()
    os.kill(job.processes[0].pid, signal.SIGINT)
    job.wait(60)
    assert summary(run)["status"] == "preempted" and steps_saved(run)[-1] == 2


@pytest.mark.parametrize(("processes", "ranks"), [(1, {}), (2, {"rank": 1}), (2, {"rank": 0}), (3, {})])
def test_an_exception_ends_all_processes_and_is_shown_once(run, processes, ranks):
    result = start_toy(run, "--checkpoint.every 2", processes=processes, faults={"raise_at": 6, **ranks}).wait(90)
    assert result.codes == [1] * processes
    assert result.output.count("the toy broke") == result.output.count("Traceback") == 1, result.output
    assert summary(run)["status"] == "failed" and "ZeroDivisionError" in summary(run)["stop_reason"]
    assert "the toy broke" in (run / "train.log").read_text()
    toy(run)
    assert (summary(run)["status"], summary(run)["resumed_from"]) == ("finished", 4)


def test_an_exception_ends_a_process_that_is_stuck_elsewhere(run):
    result = start_toy(run, processes=2, faults={"raise_at": 3, "rank": 1, "others_hang": True}).wait(90)
    assert result.codes == [1, 1] and result.output.count("the toy broke") == 1
    assert summary(run)["status"] == "failed"
