"""Validation, the best weights, early stopping and the final test."""

import pytest
import torch
from harness import assert_same_tensors, series, steps_saved, summary, toy, traced, weights
from toy import Net, ToyModel, arrays


def whole_split_loss(state, split, size, **settings):
    net = Net(ToyModel(**settings)).eval()
    net.load_state_dict(state)
    x, y, mask = arrays(split, size)
    with torch.no_grad():
        return (net(x) - y)[mask].square().mean().item()


@pytest.mark.parametrize(("size", "processes"), [(1, 1), (1, 2), (11, 1), (11, 2), (11, 3)])
def test_every_example_is_scored_once(run, tmp_path, size, processes):
    flags = f"--duration 2 --eval.every 0 --data.val {size} --data.test 0 --eval.batch-size 4 --model.batch-norm"
    toy(run, flags, processes=processes, env={"TOY_TRACE": tmp_path / "trace"})
    assert sorted(traced(tmp_path / "trace", training=False)[3]) == list(range(size))
    expected = whole_split_loss(weights(run), "val", size, batch_norm=True)
    assert summary(run)["metrics"]["val/loss"] == pytest.approx(expected, abs=1e-6)


def test_a_cap_spreads_over_the_validation_split_and_spares_the_test_split(run, tmp_path):
    toy(run, "--duration 1 --data.val 20 --eval.max-examples 4", env={"TOY_TRACE": tmp_path / "trace"})
    assert traced(tmp_path / "trace", training=False)[2] == [0, 5, 10, 15, *range(7)]


@pytest.mark.parametrize("processes", [1, 2])
def test_early_stopping_ends_all_processes_and_the_test_uses_the_best_weights(run, processes):
    faults = {"val_losses": [5, "nan", 3, 4, "-inf", 3, 1, 1, 1, 1, 1, 1]}
    toy(
        run,
        "--eval.every 1 --eval.patience 3 --checkpoint.every 1 --checkpoint.keep all",
        processes=processes,
        faults=faults,
    )
    result = summary(run)
    assert (result["status"], result["step"], result["best_step"]) == ("early_stopped", 6, 3)
    assert result["metrics"]["val/loss"] == 3 and steps_saved(run)[-1] == 6
    assert_same_tensors(weights(run, "best"), weights(run, "checkpoints/step-00000003"))
    assert result["metrics"]["test/loss"] == pytest.approx(whole_split_loss(weights(run, "best"), "test", 7), abs=1e-6)


def test_a_metric_can_be_maximised_and_a_first_nan_is_not_the_best(run):
    toy(run, "--duration 4 --eval.every 1 --eval.mode max", faults={"val_losses": ["nan", 2, 7, 3]})
    assert summary(run)["best_step"] == 3
    assert series(run, "val/loss") == {1: None, 2: 2, 3: 7, 4: 3}


def test_the_moving_average_is_what_is_evaluated_and_exported(run):
    toy(run, "--ema.decay 0.9 --eval.every 0")
    assert summary(run)["metrics"]["val/loss"] == pytest.approx(whole_split_loss(weights(run), "val", 11), abs=1e-6)
    assert not torch.equal(weights(run)["last.weight"], weights(run, "checkpoints/step-00000012")["last.weight"])


def test_evaluating_does_not_change_training(run, reference):
    toy(run, "--model.dropout 0.3 --model.batch-norm --ema.decay 0.9 --eval.every 1")
    toy(reference, "--model.dropout 0.3 --model.batch-norm --ema.decay 0.9 --eval.every 0")
    assert_same_tensors(weights(run), weights(reference))


def test_without_validation_data_the_test_split_does_not_stand_in(run):
    result = toy(run, "--data.val 0")
    assert "no validation data" in result.stdout
    assert not (run / "best").exists() and not series(run, "val/loss")
    assert list(series(run, "test/loss")) == [12]
    assert summary(run)["metrics"]["test/loss"] == pytest.approx(whole_split_loss(weights(run), "test", 7), abs=1e-6)


def test_patience_without_validation_data_is_refused(run):
    toy(run, "--data.val 0 --eval.patience 2", ok=False).refused("--eval.patience", "validation")
