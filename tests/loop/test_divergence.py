"""Bad updates are skipped, and a run that keeps going wrong goes back."""

import pytest
from harness import assert_same_tensors, cli, events, series, steps_saved, summary, toy, traced, weights


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(
    ("fault", "reason"), [("nan_loss", "non-finite loss"), ("nan_gradient", "non-finite gradient")]
)
def test_a_nan_on_one_process_is_skipped_by_all_and_logged_as_what_it_is(run, precision, fault, reason):
    flags = f"--precision {precision} --model.batch-norm --ema.decay 0.9 --duration 5 --checkpoint.every 1"
    result = toy(
        run, flags, "--checkpoint.keep all", processes=2, faults={fault: [3], "rank": int(precision != "fp32")}
    )
    reason = "fp16 overflow" if (precision, fault) == ("fp16", "nan_gradient") else reason
    (event,) = [event for event in events(run, "skip") if event["step"] == 3]
    assert event["reason"] == reason and (event["loss"] == "nan") == (fault == "nan_loss")
    assert f"Update 3 skipped: {reason}" in result.stdout and series(run, "train/loss")[3] is None
    assert_same_tensors(weights(run, "checkpoints/step-00000003"), weights(run, "checkpoints/step-00000002"))
    assert all(tensor.isfinite().all() for tensor in weights(run).values())
    assert summary(run)["status"] == "finished"


def test_spikes_are_skipped_on_request_only(run, reference):
    toy(run, "--duration 30 --guard.spike 8", faults={"spike": [20]})
    toy(reference, "--duration 30", faults={"spike": [20]})
    assert [(event["step"], event["reason"]) for event in events(run, "skip")] == [(20, "loss spike")]
    assert not events(reference, "skip")


@pytest.mark.parametrize(
    ("flags", "wreck_by", "noticed"), [("--guard.max-bad-updates 3", 1e30, 11), ("--guard.loss-limit 100", 50, 9)]
)
@pytest.mark.parametrize("processes", [1, 2])
def test_rollback_goes_to_a_checkpoint_that_proved_good_and_passes_over_the_data(
    run, reference, tmp_path, flags, wreck_by, noticed, processes
):
    """Update 8 looks sound but ruins the weights, so checkpoint 8 is bad and, with keep 1, must not displace 4."""
    toy(reference, "--duration 30", env={"TOY_TRACE": tmp_path / "plain"})
    flags += " --duration 14 --checkpoint.every 4 --checkpoint.keep 1 --eval.every 2 --workers 1"
    faults = {"wreck_at": 8, "wreck_by": wreck_by}
    result = toy(run, flags, processes=processes, faults=faults, env={"TOY_TRACE": tmp_path / "trace"})

    (event,) = events(run, "rollback")
    assert (event["step"], event["from_step"], event["examples_passed_over"]) == (4, noticed, (noticed - 4) * 12)
    assert f"Rolled back from update {noticed} to 4" in result.stdout
    assert [event["step"] for event in events(run, "skip")] == list(range(9, noticed + 1))
    assert traced(tmp_path / "trace")[14] == traced(tmp_path / "plain")[14 + noticed - 4]
    assert list(series(run, "train/loss")) == list(range(1, 15)) and max(series(run, "val/loss").values()) < 2
    assert (summary(run)["status"], summary(run)["rollbacks"], steps_saved(run)) == ("finished", 1, [14])


def test_a_resume_after_a_rollback_passes_over_the_same_data(run, reference):
    flags, wreck = "--duration 20 --guard.loss-limit 100", {"wreck_at": 3, "wreck_by": 50}
    toy(reference, flags, faults=wreck)
    assert events(reference, "rollback")[0]["step"] == 0
    toy(run, flags, faults={"signal_at": 12, "signal": "SIGKILL", "sleep": 0.03, **wreck}, ok=False)
    toy(run, flags)
    assert (summary(run)["resumed_from"], summary(run)["rollbacks"]) == (0, 1)
    assert_same_tensors(weights(run), weights(reference))


@pytest.mark.parametrize("processes", [1, 2])
def test_a_run_that_keeps_failing_ends_as_diverged_with_its_good_checkpoint(run, processes):
    flags = "--duration 30 --checkpoint.every 2 --checkpoint.keep 1 --guard.max-bad-updates 5 --guard.max-rollbacks 2"
    flags += " --eval.every 0"
    faults = {"nan_loss": list(range(8, 31)), "rank": processes - 1}
    for _ in range(2):  # A scheduler that tries again gets the same answer.
        result = toy(run, flags, processes=processes, faults=faults, ok=False)
        assert result.codes == [3] * processes and "Traceback" not in result.output
        assert result.stderr.count("diverged") == 1 and "step-00000006" in result.stderr
        assert (summary(run)["status"], summary(run)["rollbacks"], steps_saved(run)) == ("diverged", 2, [6])
        assert len(events(run, "rollback")) == 2 and len(events(run, "diverged")) == 1
    cli("verify", run)
    toy(run, flags, "--optim.lr 0.01")
    assert (summary(run)["status"], summary(run)["resumed_from"]) == ("finished", 6)


def test_last_does_not_keep_ruined_weights_after_divergence(run):
    flags = "--checkpoint.every 2 --guard.loss-limit 100 --guard.max-rollbacks 0"
    toy(run, flags, faults={"wreck_at": 6, "wreck_by": 50}, ok=False)
    assert_same_tensors(weights(run), weights(run, "checkpoints/step-00000004"))
