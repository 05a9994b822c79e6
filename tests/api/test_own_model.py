"""`fit`, `Stepper` and recipes/custom.py, against plain PyTorch loops."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import BIN, ROOT, assert_same_tensors, free_port, series, summary
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from accel_trainer import Stepper, UsageError, fit
from accel_trainer.data.order import ExampleOrder

X = torch.randn(24, 5, 4, generator=torch.Generator().manual_seed(0))
# Five tokens an example, of which from none to all are labelled.
Y = X[..., :3].argmax(-1).where(torch.arange(5) < torch.arange(24)[:, None] % 6, -100)
CPU = {"device": "cpu", "precision": "fp32"}
PLAIN = {**CPU, "threads": 1, "duration": 6, "batch_size": 8, "micro_batch_size": 1, "optim": {"clip": 0}}


def token_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


class Net(nn.Module):
    def __init__(self, returns="logits", dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.returns = (
            nn.Sequential(nn.Linear(4, 8), nn.Dropout(dropout), nn.Tanh(), nn.Linear(8, 3)),
            returns,
        )
        self.unused = nn.Linear(1, 1)

    def forward(self, x, labels=None):
        logits = self.layers(x)
        if self.returns == "logits":
            return logits
        return (
            {"loss": token_loss(logits, labels)} if self.returns == "mapping" else (logits, token_loss(logits, labels))
        )


def plain_loop(build_optimizer, build_scheduler=None):
    model = Net()
    optimizer = build_optimizer(model.parameters())
    scheduler = build_scheduler and build_scheduler(optimizer)
    for ids in torch.from_numpy(ExampleOrder(24, 0).indices(0, 48)).split(8):
        optimizer.zero_grad()
        token_loss(model(X[ids]), Y[ids]).backward()
        optimizer.step()
        scheduler and scheduler.step()
    return model.state_dict()


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.5, momentum=0.5)


@pytest.mark.parametrize(
    ("returns", "data", "loss"),
    [
        ("mapping", [{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)], None),
        ("pair", TensorDataset(X, Y), None),
        ("logits", TensorDataset(X, Y), token_loss),
        ("logits", DataLoader([{"x": x, "y": y} for x, y in zip(X, Y, strict=True)], 8), token_loss),
    ],
)
def test_each_kind_of_model_trains_as_a_plain_loop_on_whole_batches_does(returns, data, loss):
    model = Net(returns)
    result = fit(model, data, None, data, loss=loss, optimizer=sgd, schedule=lambda step: 1.0, **PLAIN)
    assert_same_tensors(model.state_dict(), plain_loop(sgd), 1e-5)
    assert result["metrics"]["test/loss"] == pytest.approx(token_loss(model.layers(X), Y).item(), abs=1e-5)
    assert "forward" not in vars(model) and Path(result["folder"], "report.html").exists()


class Counting(torch.optim.Optimizer):
    """Keeps plain numbers, in its state and in its groups."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "turns": 0})

    def step(self):
        for group in self.param_groups:
            group["turns"] += 1
            for p in (p for p in group["params"] if p.grad is not None):
                self.state[p]["n"] = self.state[p].get("n", 0) + 1
                p.data -= group["lr"] * p.grad * group["turns"] / self.state[p]["n"] ** 2


@pytest.mark.parametrize(
    ("optimizer", "scheduler"),
    [
        (lambda p: torch.optim.NAdam(p, 0.1), lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=7)),
        (lambda p: torch.optim.Adafactor(p, 0.1), lambda o: torch.optim.lr_scheduler.StepLR(o, 2, 0.5)),
        (Counting, lambda o: torch.optim.lr_scheduler.ExponentialLR(o, 0.9)),
    ],
)
def test_your_own_optimizer_and_scheduler_survive_a_resume(run, optimizer, scheduler):
    for start, status in enumerate(("preempted", "preempted", "finished")):
        if status == "preempted":
            run.mkdir(exist_ok=True)
            (run / "STOP").touch()
        own = optimizer((model := Net()).parameters())
        result = fit(
            model, TensorDataset(X, Y), loss=token_loss, optimizer=own, schedule=scheduler(own), out=str(run), **PLAIN
        )
        assert (result["status"], result["resumed_from"]) == (status, start or None)
    assert_same_tensors(model.state_dict(), plain_loop(optimizer, scheduler), 1e-4)
    by_hand = scheduler(optimizer(Net().parameters()))
    rates = []
    for _ in range(6):
        rates += by_hand.get_last_lr()
        by_hand.optimizer.step()
        by_hand.step()
    assert series(run, "train/lr") == {6: rates[-1]} and [own.param_groups[0]["lr"]] == by_hand.get_last_lr()


def test_twice_in_one_process_only_the_same_call_is_the_same_run():
    def call(model, data=X, **settings):
        return fit(model, TensorDataset(data, Y), TensorDataset(X, Y), loss=token_loss, **PLAIN | settings)

    first, again = Net(), Net()
    result = call(first)
    assert call(again) == result
    assert_same_tensors(again.state_dict(), first.state_dict())
    others = [call(first), call(Net(), 2 * X), call(Net(), precision="bf16")]
    assert len({each["folder"] for each in [result, *others]}) == 4
    assert others[0]["metrics"]["val/loss"] < result["metrics"]["val/loss"]


class Unrepeatable(IterableDataset):
    def __init__(self):
        self.rows = zip(X, Y, strict=True)

    def __iter__(self):
        return self.rows


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"loss": lambda logits, y: token_loss(logits, y).detach()}, "no gradient"),
        ({"loss": lambda logits, y: token_loss(logits, y).item()}, "no gradient"),
        ({"loss": None}, "pass a function as `loss`"),
        ({"train_data": []}, "empty"),
        ({"train_data": Unrepeatable()}, "other examples when it is read again"),
        ({"train_data": list(X)}, "needs targets"),
        ({"optimizer": sgd(Net().parameters())}, "not the model's"),
        ({"epochs": 3}, "unknown setting 'epochs'"),
    ],
)
def test_the_usual_mistakes_say_what_to_do(changes, words):
    with pytest.raises(UsageError, match=words):
        fit(Net(), **{"train_data": TensorDataset(X, Y), "loss": token_loss, **PLAIN} | changes)


def test_the_stepper_equals_a_plain_loop_and_leaves_your_generator_alone():
    model = Net("pair")
    stepper, state = Stepper(model, sgd, **CPU), torch.get_rng_state()
    for ids in torch.from_numpy(ExampleOrder(24, 0).indices(0, 48)).split(8):
        expected = copy.deepcopy(model)(X[ids], Y[ids])
        scored = stepper.eval_step((X[ids], Y[ids]))
        result = stepper.train_step(*((X[part], Y[part]) for part in ids.split(3)))
        assert [result.loss, scored.loss] == pytest.approx([expected[1].item()] * 2, abs=1e-6)
        torch.testing.assert_close(torch.cat([logits for logits, _ in result.outputs]), expected[0])
    assert torch.equal(state, torch.get_rng_state())
    assert_same_tensors(model.state_dict(), plain_loop(sgd), 1e-5)
    assert result.loss_scale is None and not result.outputs[0][0].requires_grad


def test_the_stepper_saves_its_scaler_and_your_values():
    def make():
        return Stepper(Net(dropout=0.3), loss=token_loss, precision="fp16", device="cpu", clip=1.0)

    first = make()
    results = [first.train_step((x, Y)) for x in (X, X * float("nan"), X)]
    assert [result.skipped for result in results] == [None, "non-finite loss", None]
    first.optimizer.param_groups[0]["lr"] = 0.05
    first.save("saved", epoch=3, folder=("a", 1), seen=torch.arange(2))
    expected = first.train_step((X, Y))
    second = make()
    values = second.load("saved")
    result = second.train_step((X, Y))
    assert (result.loss, result.loss_scale, second.step) == (expected.loss, results[0].loss_scale / 2, 4)
    assert_same_tensors(second.model.state_dict(), first.model.state_dict())
    assert (values["epoch"], values["folder"], values["seen"].tolist()) == (3, ("a", 1), [0, 1])
    with pytest.raises(UsageError, match="not a checkpoint"):
        second.save(".")


TWO_PROCESSES = f"""
import json, sys, torch
sys.path[:0] = {[str(ROOT / "tests"), str(ROOT / "tests/api")]!r}
from test_own_model import *
models = [Net(), Net(), Net()]
for model, parallel in zip(models, ("ddp", "fsdp")):
    own = dict(loss=token_loss, optimizer=sgd, schedule=lambda step: 1.0)
    fit(model, TensorDataset(X, Y), parallel=parallel, out=parallel, **own, **PLAIN)
stepper = Stepper(models[2], sgd, loss=token_loss, **CPU)
for ids in torch.from_numpy(ExampleOrder(24, 0).indices(0, 48)).split(8):
    own = ids.chunk(2)[torch.distributed.get_rank()]
    stepper.train_step((X[own], Y[own]))
stepper.save("stepper")
"""


def test_two_processes_fit_twice_and_step_with_an_unused_parameter():
    from safetensors.torch import load_file

    Path("script.py").write_text(TWO_PROCESSES)
    command = [BIN / "torchrun", "--nproc-per-node", "2", "--master-port", str(free_port()), "script.py"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    for folder in ("ddp/last", "fsdp/last", "stepper"):
        assert_same_tensors(load_file(f"{folder}/model.safetensors"), plain_loop(sgd), 1e-5)


def test_the_custom_recipe_is_short_and_gets_everything(run):
    recipe = ROOT / "recipes/custom.py"
    command = [sys.executable, recipe, "--out", run, "--duration", "300", "--optim.lr", "0.02", "--profile"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert summary(run)["metrics"]["test/accuracy"] > 0.95 and len(recipe.read_text().splitlines()) < 35
    assert "Top costs" in output and "aten::addmm" in {
        e.get("name") for e in json.loads((run / "profile.json").read_text())["traceEvents"]
    }
