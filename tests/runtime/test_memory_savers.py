"""Activation checkpointing for any model, and AdamW in eight bits."""

import copy
import pickle

import pytest
import torch
from harness import assert_same_run, assert_same_tensors, checkpoint, series, toy
from torch import nn

from accel_trainer import OptimConfig, ParameterGroup, UsageError, fit
from accel_trainer.optim.optimizer import Optimizer
from accel_trainer.runtime.activation_checkpointing import checkpoint_activations


def block():
    return nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Dropout(0.3), nn.GELU(), nn.Linear(64, 8))


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([block(), block()])

    def forward(self, x):
        for each in self.blocks:
            x = x + each(x)
        return x


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = block(), block()

    def forward(self, x):
        return self.decoder(self.encoder(x))


SHAPES = [Listed, Named, lambda: nn.Sequential(block(), block())]


@pytest.mark.parametrize("make", SHAPES)
def test_recomputing_keeps_less_for_the_backward_pass(make):
    def kept_numbers(model):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda _: None):
            model(torch.randn(32, 8))
        return sum(kept)

    model = make()
    plain = kept_numbers(model)
    checkpoint_activations(model)
    assert kept_numbers(model) < plain / 10


@pytest.mark.parametrize("make", SHAPES)
def test_fit_gives_the_same_bits_with_it_and_leaves_a_plain_model(make):
    data = torch.utils.data.TensorDataset(torch.randn(32, 8), torch.randn(32, 8))
    plain = make()
    recomputed = copy.deepcopy(plain)
    settings = {"loss": nn.MSELoss(), "duration": 4, "batch_size": 8, "precision": "fp32"}
    fit(plain, data, out="plain", **settings)
    fit(recomputed, data, out="recomputed", activation_checkpointing=True, **settings)
    assert_same_tensors(pickle.loads(pickle.dumps(recomputed)).state_dict(), plain.state_dict())


def test_a_model_without_blocks_is_refused():
    with pytest.raises(UsageError, match="single layers"):
        checkpoint_activations(nn.Sequential(nn.Linear(2, 2), nn.ReLU()))


def test_a_block_that_changes_its_input_in_place_trains_as_without_it():
    class Residual(Listed):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([nn.Linear(8, 8), nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8))])

    plain = Residual()
    recomputed = copy.deepcopy(plain)
    checkpoint_activations(recomputed)
    for x in torch.randn(2, 4, 8):
        for model in (plain, recomputed):
            model(x).square().sum().backward()
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(plain.parameters(), recomputed.parameters(), strict=True))


def test_adamw8bit_takes_bitsandbytes_steps_and_keeps_a_weights_layout():
    from accel_trainer.optim.adamw8bit import bitsandbytes

    ours = nn.Conv2d(32, 32, 3).to(memory_format=torch.channels_last)
    theirs = copy.deepcopy(ours).to(memory_format=torch.contiguous_format)
    config = OptimConfig("adamw8bit", weight_decay=0.1)
    optimizer = Optimizer.configured(ours, [ParameterGroup(list(ours.parameters()))], config, lr=0.01)
    reference = bitsandbytes.optim.AdamW8bit(theirs.parameters(), lr=0.01, weight_decay=0.1)
    for _ in range(3):
        for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            other.grad = torch.randn_like(other)
            own.grad = torch.empty_like(own).copy_(other.grad)
        optimizer.step(1.0)
        reference.step()
    assert torch.equal(ours.weight, theirs.weight) and torch.equal(ours.bias, theirs.bias)
    assert ours.weight.is_contiguous(memory_format=torch.channels_last)


def test_adamw8bit_resumes_exactly_in_a_third_of_the_space_and_is_refused_under_fsdp(run, reference, tmp_path):
    model = "--model.width 128 --model.awkward --optim.lr 0.003"
    flags = f"{model} --optim.name adamw8bit"
    toy(reference, flags, processes=2)
    toy(run, flags, processes=2, faults={"signal_at": 5})
    toy(run, flags, processes=2)
    assert_same_run(run, reference)

    toy(tmp_path / "full", model)
    assert series(run, "train/loss") == pytest.approx(series(tmp_path / "full", "train/loss"), rel=0.05)
    sizes = [(checkpoint(each, 12) / "optimizer.safetensors").stat().st_size for each in (run, tmp_path / "full")]
    assert sizes[0] < 0.4 * sizes[1]
    toy(tmp_path / "sharded", flags, "--parallel fsdp", processes=2, ok=False).refused("adamw8bit", "FSDP")
