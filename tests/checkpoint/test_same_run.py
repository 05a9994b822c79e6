"""A run is known by its behaviour: an edit is noticed, and an honest resume is not refused."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from harness import assert_same_tensors, series, snapshot, summary, toy, weights
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import Subset, TensorDataset

from accel_trainer import DivergedError, UsageError, fit
from accel_trainer.data.sketch import sketch_of_values

X = torch.randn(600, 3, generator=torch.Generator().manual_seed(0))
Y = X.sum(1, keepdim=True)


class Model(nn.Module):
    def __init__(self, dropout=0.1):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.dropout, self.last = nn.Linear(3, 8), nn.Dropout(dropout), nn.Linear(8, 1)

    def helper(self, x):
        return x.tanh()

    def forward(self, x):
        return self.last(self.dropout(self.helper(self.first(x))))


class Edited(Model):
    def helper(self, x):
        return x.relu()


def worst(predictions, targets):
    return {"score": (predictions - targets).abs().max()}


def call(model=None, optimizer=torch.optim.Adam, **changes):
    model = model or Model()
    given = {"train_data": Subset(TensorDataset(X, Y), range(500)), "val_data": TensorDataset(X[500:], Y[500:])}
    given |= {"loss": nn.MSELoss(), "optimizer": optimizer(model.parameters(), lr=0.05), "metrics": worst}
    return fit(model, **given | {"duration": 8, "device": "cpu", "precision": "fp32", "threads": 1} | changes)


EDITS = {
    "the training data": {"train_data": Subset(TensorDataset(X, -Y), range(500))},
    "the training data: its": {"train_data": Subset(TensorDataset(X, Y), range(100, 600))},
    "the validation data": {"val_data": TensorDataset(X[:100], Y[:100])},
    "the model or the loss": {"loss": nn.L1Loss()},
    "the model or the loss: the": {"model": Edited},
    "dropout": {"model": partial(Model, 0.3)},
    "own_optimizer": {"optimizer": torch.optim.RMSprop},
    "the optimizer's betas": {"optimizer": partial(torch.optim.Adam, betas=(0.5, 0.9))},
    "the optimizer's lr": {"optimizer": lambda weights, lr: torch.optim.Adam(weights, 0.01)},
    "val/score": {"metrics": lambda predictions, targets: {"score": (predictions - targets).abs().mean()}},
}


@pytest.mark.parametrize("named", EDITS)
def test_an_edit_is_refused_by_name_with_out_and_begins_a_new_run_without(named):
    def edited(**settings):
        edit = dict(EDITS[named])
        model = edit.pop("model", Model)()
        before = copy.deepcopy(model.state_dict())
        try:
            return call(model, **edit, **settings)
        except UsageError:
            assert_same_tensors(model.state_dict(), before)
            raise

    first = call()
    before = snapshot(Path(first["folder"]))
    with pytest.raises(UsageError, match=f"(?s){named}.*--accept-changes"):
        edited(out=first["folder"])
    second = edited()
    assert second["folder"] != first["folder"] and second["metrics"] == edited(out="alone")["metrics"]
    assert snapshot(Path(first["folder"])) == before
    assert (call(), edited()) == (first, second)


@pytest.mark.parametrize("edited", [None, lambda update: 1.0 if update < 7 else 0.0])
def test_an_edited_schedule_is_refused(edited):
    call(out="run", schedule=lambda update: 1.0, time_limit="0.001s")
    with pytest.raises(UsageError, match="the schedule"):
        call(out="run", schedule=edited)


@pytest.mark.parametrize("out", [None, "run"])
def test_a_notebook_goes_on_with_the_same_objects(out):
    def objects():
        model = Model()
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(torch.optim.Adam(model.parameters(), 0.05), 8)
        return {"model": model, "optimizer": lambda weights, lr: scheduler.optimizer, "schedule": scheduler}

    same = objects()
    assert [call(**same, out=out, time_limit="0.001s")["step"] for _ in range(2)] == [1, 2]
    result = call(**same, out=out)
    assert result["resumed_from"] == 2 and result["metrics"] == call(**objects(), out="reference")["metrics"]
    assert out is None or call(**same, out=out) == result


def test_a_refusal_leaves_your_optimizer_without_the_other_runs_state():
    call(out="run")
    model = Model()
    own = torch.optim.Adam(model.parameters(), 0.05)
    with pytest.raises(UsageError, match=r"--ema\.decay"):
        call(model, lambda weights, lr: own, out="run", ema={"decay": 0.5})
    assert not own.state


def test_another_teacher_class_weight_or_mirrored_start_is_another_run():
    def with_teacher(seed):
        model = Model()
        torch.manual_seed(seed)
        model.teacher = nn.Sequential(nn.Linear(2, 2)).requires_grad_(False)
        return model

    call(with_teacher(0), out="taught")
    with pytest.raises(UsageError, match="frozen_parts"):
        call(with_teacher(1), out="taught")

    rare = {"train_data": TensorDataset(X, (Y > 9).float()), "val_data": None, "out": "rare"}
    call(loss=nn.BCEWithLogitsLoss(pos_weight=torch.tensor(2.0)), **rare)
    with pytest.raises(UsageError, match="loss_weights"):
        call(loss=nn.BCEWithLogitsLoss(pos_weight=torch.tensor(20.0)), **rare)

    call(checkpoint={"mirror": "mirror"})
    other = Model()
    nn.init.zeros_(other.last.weight)
    with pytest.raises(UsageError, match="first_weights"):
        call(other, checkpoint={"mirror": "mirror"})


def test_a_lower_rate_in_your_own_optimizer_goes_on_after_a_divergence():
    with pytest.raises(DivergedError):
        call(optimizer=lambda weights, lr: torch.optim.Adam(weights, 1e3), out="run")
    assert call(out="run")["metrics"]["val/loss"] < 3


def test_the_fixed_batch_leaves_no_trace_in_a_buffer():
    class Centring(Model):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(8))

        def helper(self, x):
            self.centre.lerp_(x.detach().mean(0), 0.5)
            return x

    for every in (1, 8):
        call(Centring(), out=f"every-{every}", checkpoint={"every": every})
    assert_same_tensors(weights(Path("every-1")), weights(Path("every-8")))


def test_accepted_changes_go_on_and_seek_the_best_weights_afresh(run):
    call(out=str(run))
    harder = {"train_data": TensorDataset(X[:550], -3 * Y[:550]), "val_data": TensorDataset(X[550:], -3 * Y[550:])}
    harder |= {"out": str(run), "duration": 10, "optimizer": torch.optim.SGD}
    model = Model()
    result = call(model, accept_changes=True, **harder)
    assert (result["resumed_from"], result["step"]) == (8, 10) and result["best_step"] > 8
    truth = (model.eval()(X[550:]) + 3 * Y[550:]).square().mean().item()
    assert result["metrics"]["val/loss"] == pytest.approx(truth) and truth > min(series(run, "val/loss").values())
    assert call(**harder) == result


def test_an_honest_resume_is_taken_on_other_processes_precisions_and_layouts(run):
    flags = "--duration 60 --model.dropout 0.3 --model.batch-norm --model.blocks 1 --data.augment --ema.decay 0.9"
    starts = [(1, "fp32"), (2, "bf16"), (3, "fp32"), (1, "fp16"), (2, "fp32 --parallel fsdp"), (1, "bf16 --workers 1")]
    for number, (processes, how) in enumerate(starts, 1):
        toy(run, flags, "--precision", how, processes=processes, faults={"signal_at": 9 * number})
        assert summary(run)["step"] == 9 * number
    toy(run, flags)
    assert "already finished" in toy(run, flags, processes=2).stdout


class Noisy(Model):
    """It draws in evaluation mode too, from a generator that nothing seeds."""

    def helper(self, x):
        generator = torch.Generator()
        generator.seed()
        return x + torch.randn(x.shape, generator=generator)


def test_a_model_that_never_repeats_itself_still_resumes():
    call(Noisy(), out="run", time_limit="0.001s")
    assert call(Noisy(), out="run")["resumed_from"] == 1
    assert call(Noisy(), out="run")["status"] == "finished"


@given(st.integers(1, 300), st.integers(0, 2**20), st.data())
def test_a_sketch_forgives_rounding_and_notices_one_changed_value(size, seed, data):
    values = torch.randn(size, generator=torch.Generator().manual_seed(seed))
    sketch = sketch_of_values(values)
    assert sketch.matches(sketch_of_values(values.nextafter(values + 1)))
    values[data.draw(st.integers(0, size - 1))] += 1
    assert not sketch.matches(sketch_of_values(values))
