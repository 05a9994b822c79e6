"""Ordinary training scripts on synthetic data, each by hand and through `fit` or `Stepper`."""

import copy
import json
import os
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from harness import assert_same_tensors, series, toy, weights
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler, default_collate

from accel_trainer import ExampleOrder, Stepper, UsageError, fit

CPU = {"device": "cpu", "precision": "fp32"}
PLAIN = {**CPU, "threads": 1, "batch_size": 8, "optim": {"clip": 0}, "log": {"every": 1}}
X = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
CLASSES = X[:, :3].argmax(1)
LINE = TensorDataset(X, X.sum(1, keepdim=True))


def constant(update):
    return 1.0


def batches(epochs):
    return torch.from_numpy(ExampleOrder(40, 0).indices(0, 40 * epochs)).split(8)


def network(outputs, *middle):
    torch.manual_seed(outputs)
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, outputs))


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def test_a_classifier_whose_scheduler_counts_epochs():
    def parts():
        model = network(3, nn.BatchNorm1d(8))
        optimizer = torch.optim.SGD(model.parameters(), 0.2, momentum=0.9, weight_decay=0.01)
        return model, optimizer, lr_scheduler.StepLR(optimizer, 3)

    loss = partial(F.cross_entropy, weight=torch.tensor([1.0, 5.0, 0.2]), label_smoothing=0.1)
    reference, optimizer, scheduler = parts()
    for number, ids in enumerate(batches(8), 1):
        step(optimizer, loss(reference(X[ids]), CLASSES[ids]))
        if number % 5 == 0:
            scheduler.step()

    model, _, scheduler = parts()
    call = partial(fit, model, TensorDataset(X, CLASSES), loss=loss, schedule=scheduler, duration="8ep", **PLAIN)
    with pytest.raises(UsageError, match='add schedule_by="epoch"'):
        call()
    assert not list(Path("runs").iterdir())
    call(schedule_by="epoch")
    assert_same_tensors(model.state_dict(), reference.state_dict(), 1e-5)


@pytest.mark.parametrize(
    "scheduler",
    [
        partial(lr_scheduler.CosineAnnealingLR, T_max=20),
        partial(lr_scheduler.MultiStepLR, milestones=[10, 15]),
        partial(lr_scheduler.ExponentialLR, gamma=0.7),
        partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=20),
    ],
)
def test_a_scheduler_that_was_made_for_epochs_is_refused_by_update(scheduler):
    model = network(1)
    schedule = scheduler(torch.optim.SGD(model.parameters(), 0.1))
    with pytest.raises(UsageError, match="schedule_by"):
        fit(model, LINE, loss=nn.MSELoss(), schedule=schedule, duration="20ep", **PLAIN)


def test_a_regressor_that_slows_down_on_a_plateau():
    def parts():
        model = network(1)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        return model, optimizer, lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.5)

    reference, optimizer, scheduler = parts()
    for number, ids in enumerate(batches(10), 1):
        step(optimizer, F.mse_loss(reference(X[ids]), LINE.tensors[1][ids]))
        if number % 5 == 0:
            scheduler.step(F.mse_loss(reference(X), LINE.tensors[1]).item())

    model, own, scheduler = parts()
    fit(model, LINE, LINE, loss=nn.MSELoss(), schedule=scheduler, duration="10ep", out="run", **PLAIN)
    assert_same_tensors(weights(Path("run")), reference.state_dict(), 1e-5)
    assert own.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"] < 0.05


def test_a_gan():
    def parts():
        generator, critic = network(4), network(1, nn.BatchNorm1d(8))
        return generator, critic, *(torch.optim.SGD(each.parameters(), 0.1) for each in (generator, critic))

    real, fake = torch.ones(8, 1), torch.zeros(8, 1)
    noises = torch.randn(5, 8, 4)
    bce = F.binary_cross_entropy_with_logits
    generator, critic, for_generator, for_critic = parts()
    for ids, noise in zip(batches(1), noises, strict=True):
        step(for_critic, bce(critic(torch.cat([X[ids], generator(noise).detach()])), torch.cat([real, fake])))
        step(for_generator, bce(critic(generator(noise)), real))
    expected = nn.ModuleList([generator, critic]).state_dict()

    generator, critic, for_generator, for_critic = parts()
    judging = Stepper(critic, for_critic, loss=bce, **CPU)
    forging = Stepper(generator, for_generator, loss=lambda made, targets: bce(critic(made), targets), **CPU)
    for ids, noise in zip(batches(1), noises, strict=True):
        judging.train_step((torch.cat([X[ids], generator(noise).detach()]), torch.cat([real, fake])))
        forging.train_step((noise, real))
    assert_same_tensors(nn.ModuleList([generator, critic]).state_dict(), expected, 1e-6)


class Distilling(nn.Module):
    """The teacher is in evaluation mode, and not frozen."""

    def __init__(self, is_pretrained):
        super().__init__()
        self.student = network(3)
        layer = transformers.pytorch_utils.Conv1D(8, 8) if is_pretrained else nn.Identity()
        self.teacher = network(3, layer, nn.BatchNorm1d(8), nn.Dropout(0.5)).eval()

    def forward(self, x):
        with torch.no_grad():
            taught = self.teacher(x + 1).softmax(1)
        return F.kl_div(self.student(x).log_softmax(1), taught, reduction="batchmean")


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_a_teacher_and_its_student(is_pretrained):
    reference = Distilling(is_pretrained)
    fitted, stepped = copy.deepcopy(reference), copy.deepcopy(reference)
    sgd = partial(torch.optim.SGD, lr=0.5)
    optimizer = sgd(reference.parameters())
    stepper = Stepper(stepped, sgd, **CPU)
    for ids in batches(2):
        step(optimizer, reference(X[ids]))
        stepper.train_step(X[ids])
        stepped.eval()  # As before the user's own validation.
    fit(fitted, list(X), optimizer=sgd, schedule=constant, duration="2ep", **PLAIN)
    for model in (fitted, stepped):
        assert_same_tensors(model.state_dict(), reference.state_dict(), 1e-6)


class Sentences(IterableDataset):
    """Thirteen in a pass, of unequal lengths, padded with -1."""

    def __iter__(self):
        for number in range(13):
            tokens = torch.arange(number, number + 7) % 5
            yield tokens[:-1], tokens[1:].where(torch.arange(6) <= number % 6, -1)


class NextToken(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.memory, self.head = nn.Embedding(5, 4), nn.GRU(4, 4, batch_first=True), nn.Linear(4, 5)

    def forward(self, tokens, targets):
        logits = self.head(self.memory(self.embedding(tokens))[0])
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)


def test_a_language_model_on_a_stream_with_accumulation():
    reference, model = NextToken(), NextToken()
    adamw = partial(torch.optim.AdamW, lr=0.05)
    optimizer = adamw(reference.parameters())
    rows = chain(*[Sentences()] * 4)
    for _ in range(5):
        step(optimizer, reference(*default_collate(list(islice(rows, 8))))[1])

    settings = {"optimizer": adamw, "schedule": constant, "micro_batch_size": 2, "duration": "3ep", **PLAIN}
    result = fit(model, DataLoader(Sentences(), 8), None, Sentences(), **settings)
    assert_same_tensors(model.state_dict(), reference.state_dict(), 1e-5)
    assert result["metrics"]["test/loss"] == pytest.approx(model(*default_collate(list(Sentences())))[1].item())


SIGNS = X[:, :1].sign().long()


@pytest.mark.parametrize(
    ("targets", "loss"),
    [
        (SIGNS, lambda output, signs: F.soft_margin_loss(output[:, :1], signs.float())),
        (SIGNS[:, 0], lambda output, signs: F.cross_entropy(output, (signs + 1) // 2)),
        (SIGNS[:, 0], lambda output, signs: F.cross_entropy(output, (signs > 0).long(), reduction="none").mean()),
        ((3 * X[:, :3]).long(), lambda output, counts: F.l1_loss(output, counts)),
        (CLASSES, lambda output, classes: F.cross_entropy(output, classes, ignore_index=0)),
        (CLASSES - 1, lambda output, classes: F.cross_entropy(output[classes >= 0], classes[classes >= 0])),
        (CLASSES, lambda output, classes: F.nll_loss(output, classes, torch.tensor([1.0, 9.0, 3.0]))),
    ],
)
def test_only_what_the_loss_ignores_is_not_counted(targets, loss):
    model, data = network(3), TensorDataset(X, targets)
    result = fit(model, data, data, loss=loss, duration=1, eval={"batch_size": 3}, **PLAIN)
    assert result["metrics"]["val/loss"] == pytest.approx(loss(model(X), targets).item(), rel=1e-5)


def test_a_rate_that_the_user_changes_between_calls_or_during_one_is_honoured():
    model = network(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    call = partial(fit, model, LINE, LINE, loss=nn.MSELoss(), optimizer=optimizer, duration=4, **PLAIN)
    call(out="first")
    assert optimizer.param_groups[0]["lr"] == 0.1
    optimizer.param_groups[0]["lr"] = 0.02

    def halve(update, metrics):
        optimizer.param_groups[0]["lr"] /= 2

    call(out="second", schedule=constant, on_evaluation=halve, eval={"every": 2})
    assert list(series(Path("second"), "train/lr").values()) == [0.02, 0.02, 0.01, 0.01]


@pytest.mark.parametrize("replacement", [True, False])
def test_a_weighted_sampler_draws_as_torchs_does_and_anew_in_each_epoch(replacement):
    seen = []

    def noting(examples):
        seen.extend(int(number) for number, _ in examples)
        return default_collate(examples)

    numbers = torch.arange(5.0)[:, None]
    sampler = WeightedRandomSampler([8, 4, 2, 1, 0], 2, replacement)
    loader = DataLoader(TensorDataset(numbers, numbers), 1000, sampler=sampler, collate_fn=noting)
    fit(nn.Linear(1, 1), loader, loss=nn.MSELoss(), duration="3000ep", out="run", **CPU)
    torch.manual_seed(0)
    by_torch = [number for _ in range(3000) for number in sampler]
    shares, expected = (np.bincount(each[-6000:], minlength=5) / 6000 for each in (seen, by_torch))
    assert shares == pytest.approx(expected, abs=0.025) and shares[4] == 0


class Shuffled(IterableDataset):
    """Its passes differ in order and in length, and it augments."""

    def __iter__(self):
        for index in torch.randperm(40)[: np.random.randint(15, 25)]:
            yield X[index] + 0.1 * torch.randn(4), LINE.tensors[1][index]


KINDS = ("weighted", "iterable", "plateau", "epochs")


def fit_each_kind(prefix):
    """As `before`. With STOP_AT in the environment, each run is stopped after that update's validation."""
    for kind in KINDS:
        model = network(1)
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
        own = {
            "weighted": {"train_data": DataLoader(LINE, 8, sampler=WeightedRandomSampler(X[:, 0].abs(), 30))},
            "iterable": {"train_data": Shuffled()},
            "plateau": {"schedule": lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, threshold=0.9, factor=0.7)},
            "epochs": {"schedule": lr_scheduler.StepLR(optimizer, 1, 0.5), "schedule_by": "epoch"},
        }[kind]
        run = Path(f"{prefix}-{kind}")

        def stop(update, metrics, run=run):
            if update == int(os.environ.get("STOP_AT", 0)):
                (run / "STOP").touch()

        settings = {"train_data": LINE, "val_data": LINE, "duration": 18, "eval": {"every": 2}, **PLAIN, **own}
        fit(model, loss=nn.MSELoss(), optimizer=optimizer, on_evaluation=stop, out=str(run), **settings)
    os._exit(0)


def test_samplers_streams_and_schedulers_resume_exactly_on_any_number_of_processes():
    toy("unused", before=partial(fit_each_kind, "reference"))
    for prefix, counts in (("alone", (1, 1, 1)), ("moving", (2, 4, 1))):
        for stop_at, processes in zip((6, 12, 0), counts, strict=True):
            toy("unused", before=partial(fit_each_kind, prefix), env={"STOP_AT": stop_at}, processes=processes)
        for kind in KINDS:
            run, reference = Path(f"{prefix}-{kind}"), Path(f"reference-{kind}")
            assert json.loads((run / "summary.json").read_text())["resumed_from"] in (12, 13)
            assert series(run, "train/lr") == series(reference, "train/lr")
            assert_same_tensors(weights(run), weights(reference), 0 if prefix == "alone" else 1e-5)
    assert len(set(series(Path("reference-plateau"), "train/lr").values())) > 2


class SplitByRank(IterableDataset):
    def __iter__(self):
        return islice(iter(LINE), int(os.environ["RANK"]), None, 2)


def fit_what_is_split_by_rank():
    with pytest.raises(UsageError, match="without splitting it by rank"):
        fit(network(1), SplitByRank(), loss=nn.MSELoss(), **PLAIN)
    os._exit(0)


def test_a_stream_that_splits_itself_among_processes_is_refused():
    toy("unused", before=fit_what_is_split_by_rank, processes=2)
