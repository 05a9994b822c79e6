"""--eval.at-start, and examples that are scored beside the validation split."""

import json
from pathlib import Path

import pytest
import tiny_models
import torch
from harness import assert_same_run, cli, series, summary, toy
from toy import Rows, Toy, ToyConfig, ToyData

from accel_trainer import EvalConfig, Evaluator, ExtraValidation, train


def test_validating_at_the_start_changes_nothing_else_and_survives_a_stop(run, reference):
    toy(reference, "--model.dropout 0.2")
    assert "initial_metrics" not in summary(reference)
    toy("untrained", "--model.dropout 0.2 --optim.lr 0 --duration 1")
    toy("whole", "--model.dropout 0.2 --eval.at-start")
    toy(run, "--model.dropout 0.2 --eval.at-start", faults={"signal_at": 2})
    output = toy(run, "--model.dropout 0.2 --eval.at-start").stdout
    assert_same_run(run, Path("whole"))

    before = summary(Path("untrained"))["metrics"]["val/loss"]
    assert summary(run)["initial_metrics"]["val/loss"] == before
    assert series(run, "val/loss") == {0: before} | series(reference, "val/loss")
    assert f"results val before val test loss {before:.4f}" in " ".join(output.split())
    assert "did not help" not in output
    assert "before training" in (run / "report.html").read_text()


def test_the_first_scores_outlive_a_rollback_to_the_start_and_a_worse_end_is_told(run):
    toy(run, "--eval.at-start --guard.max-bad-updates 1 --optim.lr 3", faults={"nan_loss": [1]}, ok=False)
    assert summary(run)["status"] == "diverged" and summary(run)["initial_metrics"]
    output = toy("worse", "--eval.at-start --optim.lr 3 --guard.no-blow-ups").stdout
    assert "Training did not help" in output


def test_a_stop_ends_a_long_first_validation(run):
    toy(run, "--eval.at-start --eval.batch-size 2", faults={"signal_in_eval": 0}, before=no_grace)
    assert (summary(run)["status"], summary(run)["step"]) == ("preempted", 0)
    toy(run, "--eval.at-start")
    assert summary(run)["status"] == "finished" and 0 in series(run, "val/loss")


def no_grace():
    from accel_trainer.loop import trainer

    trainer.START_GRACE_SECONDS = 0


class Batches(Evaluator):
    def __init__(self):
        self.sizes = []

    def update(self, model, batch):
        self.sizes.append(len(batch["id"]))

    def state(self):
        return self.sizes

    def compute(self, states):
        return {"examples": sum(states[0]), "batches": len(states[0])}


class WithExtra(Toy):
    def extra_validation(self):
        return [ExtraValidation(Rows("test", 5, augment=False), Batches, batch_size=2)]


@pytest.mark.parametrize("val", [11, 0])
def test_extra_examples_are_scored_beside_the_validation_split_or_in_its_place(run, val):
    config = ToyConfig(out=str(run), data=ToyData(val=val), eval=EvalConfig(metric="examples"))
    metrics = train(WithExtra(config))["metrics"]
    assert (metrics["val/examples"], metrics["val/batches"], "val/loss" in metrics) == (5, 3, val > 0)
    assert (run / "best").exists()


def test_a_pretrained_model_scores_the_same_alone_as_before_its_first_update(run):
    rows = tiny_models.pairs(12)
    data = f"--data.path {tiny_models.write_rows('a.jsonl', rows)} --data.chat-template none"
    data += " --data.prompt-field question --data.response-field answer --precision fp32"
    model = tiny_models.save("llama")
    with torch.no_grad():
        expected = tiny_models.plain_loss(model, rows)[1].item()
    assert json.loads(cli("evaluate", model, data).stdout)["val/loss"] == pytest.approx(expected, abs=1e-5)
    output = cli("lm --model.name", model, data, "--data.val-path a.jsonl --sample.tokens 0 --out", run).stdout
    assert summary(run)["initial_metrics"]["val/loss"] == pytest.approx(expected, abs=1e-5)
    assert "trained tokens/s" in output and "trained on)" in output
    cli("evaluate", model, ok=False).refused("--data.path")
    cli("evaluate", run / "missing", ok=False).refused("does not exist")


def test_inspect_gives_the_sizes_of_a_task_that_has_nothing_more_to_show():
    assert Toy(ToyConfig()).inspect_data(1).facts == {"sizes": {"train": 40, "val": 11, "test": 7}}
    cli("inspect lm.txt", ok=False).refused("a recipe", "detection")
