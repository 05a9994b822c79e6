"""The numbers of one update, against plain PyTorch, however the batch is split."""

import itertools
import math

import pytest
import torch
from harness import assert_same_tensors, checkpoint, events, series, summary, toy, traced, weights
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from toy import Net, Toy, ToyConfig, ToyModel, arrays

from accel_trainer import Draw, Loss, OptimConfig, Progress
from accel_trainer.counters import MIN_LOSS_SCALE
from accel_trainer.data.loader import MicroBatch
from accel_trainer.data.order import example_seeds
from accel_trainer.loop.step import Step
from accel_trainer.optim.optimizer import Optimizer
from accel_trainer.runtime.runtime import Runtime

PLAIN_SGD = "--optim.name sgd --optim.momentum 0 --optim.weight-decay 0 --schedule.name constant --schedule.warmup 0"


def whole_batch_gradient(run, ids):
    net = Net(ToyModel())
    net.load_state_dict(load_file(checkpoint(run, 0) / "model.safetensors"))
    x, y, mask = (values[ids] for values in arrays("train", 40))
    loss = (net(x) - y)[mask].square().mean()
    loss.backward()
    return net, loss.item(), math.sqrt(sum(p.grad.square().sum() for p in net.parameters()))


@pytest.mark.parametrize(("processes", "micro"), [(1, 12), (1, 1), (2, 6), (2, 1), (3, 2)])
def test_gradient_is_that_of_the_whole_batch(run, tmp_path, processes, micro):
    flags = f"{PLAIN_SGD} --optim.lr 1 --optim.clip 0 --duration 1 --micro-batch-size {micro}"
    toy(run, flags, processes=processes, env={"TOY_TRACE": tmp_path / "trace"})

    ids = traced(tmp_path / "trace")[1]
    counts = arrays("train", 40)[2][ids].sum(1)
    assert len(set(ids)) == 12 and counts.min() == 0 and counts.max() >= 9
    net, loss, norm = whole_batch_gradient(run, ids)
    assert_same_tensors(weights(run), {name: (p - p.grad).detach() for name, p in net.named_parameters()}, 1e-6)
    assert series(run, "train/loss")[1] == pytest.approx(loss, abs=1e-6)
    assert series(run, "train/grad_norm")[1] == pytest.approx(norm, abs=1e-6)
    assert summary(run)["world_size"] == processes
    assert summary(run)["targets_seen"] == counts.sum()


def test_clipping_shortens_the_step_and_the_unclipped_norm_is_logged(run, tmp_path):
    toy(run, PLAIN_SGD, "--optim.lr 1 --optim.clip 0.01 --duration 1", env={"TOY_TRACE": tmp_path / "trace"})
    net, _, norm = whole_batch_gradient(run, traced(tmp_path / "trace")[1])
    assert series(run, "train/grad_norm")[1] == pytest.approx(norm) and norm > 0.1
    assert_same_tensors(weights(run), {n: (p - p.grad * 0.01 / norm).detach() for n, p in net.named_parameters()}, 1e-6)


class Weighted(Toy):
    """A total that is not zero when its count is, as in a batch of images without objects."""

    def loss(self, model, batch, progress):
        return Loss(model(batch["x"]).square().sum(), batch["count"])


@settings(max_examples=30)
@given(st.lists(st.sampled_from([0, 0, 0.25, 1, 3, 5000]), min_size=1, max_size=6))
def test_any_counts_accumulate_to_total_over_count(counts):
    config = ToyConfig(device="cpu", precision="fp32")
    torch.manual_seed(0)
    model, x = nn.Linear(3, 2), torch.randn(len(counts), 4, 3)
    expected = torch.autograd.grad(model(x).square().sum() / (sum(counts) or 1), list(model.parameters()))

    task = Weighted(config)
    optimizer = Optimizer.configured(model, task.parameter_groups(model), OptimConfig(), 0.1)
    positions = torch.arange(4).numpy()
    draw = Draw(positions, positions, example_seeds(0, "train", positions), Progress(0, 0, 1))
    batches = ((draw, {"x": part, "count": count}) for part, count in zip(x, counts, strict=True))
    measurement = Step(task, model, model, optimizer, Runtime(config)).forward_backward(
        itertools.starmap(MicroBatch, batches), len(counts)
    )

    torch.testing.assert_close([p.grad for p in model.parameters()], list(expected), rtol=1e-5, atol=1e-6)
    assert measurement.sums.count == sum(counts)


def test_learning_rates_and_examples_are_the_same_in_every_layout(tmp_path):
    seen = []
    for name, processes, micro in (("one", 1, 12), ("accumulated", 1, 3), ("two", 2, 3)):
        flags = f"--schedule.name cosine --schedule.warmup 3 --micro-batch-size {micro}"
        toy(tmp_path / name, flags, processes=processes, env={"TOY_TRACE": tmp_path / f"{name}-trace"})
        seen.append((series(tmp_path / name, "train/lr"), traced(tmp_path / f"{name}-trace")))
    assert seen[0] == seen[1] == seen[2]
    expected = [0.02 * (n + 1) / 3 for n in range(3)] + [0.01 * (1 + math.cos(math.pi * n / 9)) for n in range(9)]
    assert list(seen[0][0].values()) == pytest.approx(expected)


def test_epochs_resolve_to_updates_and_show_every_example_once(run, tmp_path):
    result = toy(run, "--duration 3ep --eval.every 1ep", env={"TOY_TRACE": tmp_path / "trace"})
    ids = [index for batch in traced(tmp_path / "trace").values() for index in batch]
    epochs = [ids[start : start + 40] for start in (0, 40, 80)]
    assert all(sorted(epoch) == list(range(40)) for epoch in epochs) and epochs[0] != epochs[1]
    assert list(series(run, "val/loss")) == list(series(run, "epoch/loss")) == [4, 7, 10]
    assert (summary(run)["epochs"], summary(run)["examples_seen"]) == (3, 120)
    assert "epoch 3  mean  loss" in result.stdout


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", "float32"), ("bf16", "bfloat16"), ("fp16", "float16")])
def test_precision_on_a_cpu_really_autocasts_and_learns(run, tmp_path, precision, dtype):
    toy(run, f"--precision {precision} --duration 30", env={"TOY_TRACE": tmp_path / "trace"})
    assert all(line.endswith(f'"torch.{dtype}"]') for line in (tmp_path / "trace.0").read_text().splitlines())
    assert bool(series(run, "train/loss_scale")) == (precision == "fp16")
    losses = list(series(run, "epoch/loss").values())
    assert losses[-1] < 0.5 * losses[0]


@pytest.mark.parametrize("processes", [1, 2])
def test_fp16_overflow_skips_the_update_and_halves_the_scale(run, processes):
    faults = {"spike": [3], "spike_by": 1e6, "rank": processes - 1}
    toy(
        run,
        "--precision fp16 --duration 4 --checkpoint.every 1 --checkpoint.keep all",
        processes=processes,
        faults=faults,
    )
    scales = series(run, "train/loss_scale")
    assert scales[4] == scales[3] / 2
    assert [(row["step"], row["reason"]) for row in events(run, "skip")] == [(3, "fp16 overflow")]
    assert_same_tensors(weights(run, "checkpoints/step-00000003"), weights(run, "checkpoints/step-00000002"))


def test_fp16_gradient_norm_is_unscaled(run, reference):
    toy(run, "--precision fp16 --duration 1 --micro-batch-size 1")
    toy(reference, "--duration 1")
    assert series(run, "train/grad_norm")[1] == pytest.approx(series(reference, "train/grad_norm")[1], rel=0.01)


def test_loss_scale_never_reaches_zero(run):
    flags = "--precision fp16 --duration 60 --guard.max-rollbacks 0"
    assert toy(run, flags, faults={"nan_gradient": list(range(61))}, ok=False).codes == [3]
    assert min(row["loss_scale"] for row in events(run, "skip")) == MIN_LOSS_SCALE
    assert events(run, "skip")[-1]["reason"] == "non-finite gradient"


@pytest.mark.parametrize(
    ("flags", "processes", "remedy"),
    [("--batch-size 7", 2, "6 or 8"), ("--batch-size 10 --micro-batch-size 4", 1, "--micro-batch-size 2")],
)
def test_batch_that_cannot_be_split_is_refused_before_anything_is_written(run, flags, processes, remedy):
    run.mkdir()
    result = toy(run, flags, processes=processes, ok=False).refused("cannot be split", remedy)
    assert result.output.count("cannot be split") == 1
    assert not list(run.iterdir())
