"""Deferred tensors against plain ones."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from accel_trainer import UsageError, computed, deferred_file, deferred_weights, is_deferred
from accel_trainer.checkpoint.storage.shards import StoredTensors
from accel_trainer.runtime.sharding.deferred import Deferred, Rows

STEPS = {
    "normal": lambda x: x.normal_(std=0.5),
    "truncated": lambda x: nn.init.trunc_normal_(x, std=0.1),
    "zero a row": lambda x: (x[0].zero_(), x)[1],
    "scale": lambda x: x.mul_(3),
    "transpose": lambda x: x.T.contiguous(),
    "round": lambda x: x.bfloat16().float(),
    "join": lambda x: torch.cat([x, x * 2], 1),
    "stack": lambda x: torch.stack([x, x + 1]).flatten(0, 1),
    "halve": lambda x: x.chunk(2, 1)[0].clone(),
    "mean row": lambda x: (x[-1:].copy_(x.mean(0)), x)[1],
    "real values": lambda x: x.copy_(torch.arange(x.numel()).view(x.shape)),
}


@given(st.lists(st.sampled_from(sorted(STEPS)), max_size=5), st.integers(0, 5), st.integers(0, 5))
def test_any_rows_after_any_steps_are_those_of_a_plain_tensor(steps, first, count):
    def make():
        torch.manual_seed(0)
        tensor = torch.empty(5, 6).uniform_()
        for name in steps:
            tensor = STEPS[name](tensor)
        return tensor, torch.rand(1)

    expected, next_draw = make()
    with deferred_weights():
        found, deferred_next_draw = make()
    rows = slice(first, first + count)
    assert torch.equal(computed(found, Rows(rows)), expected[rows]) and deferred_next_draw == next_draw


def test_a_model_of_any_size_takes_no_memory_and_undrawn_weights_are_nan():
    with deferred_weights(drawn=False):
        layer = nn.Linear(2**10, 2**30, bias=False)
    assert is_deferred(layer) and computed(layer.weight, Rows(slice(5, 7))).isnan().all()


def test_a_copy_keeps_the_values_that_its_source_had(tmp_path):
    save_file({"w": torch.ones(2, 2)}, tmp_path / "w.safetensors")
    weight = deferred_file(tmp_path / "w.safetensors")["w"]
    doubled = weight * 2
    weight.zero_()
    assert isinstance(doubled, Deferred) and doubled.tolist() == [[2, 2], [2, 2]] and not computed(weight).any()
    with pytest.raises(NotImplementedError):
        weight.t_()


def test_a_file_that_is_replaced_between_two_reads_is_refused(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"w": torch.ones(2, 2)}, path)
    weight = StoredTensors(path).deferred()["w"]
    save_file({"w": torch.zeros(2, 2)}, tmp_path / "newer")
    (tmp_path / "newer").replace(path)
    with pytest.raises(UsageError, match="was replaced"):
        computed(weight)
