"""The way to a GPU, as far as a CPU can follow it."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from toy import Toy, ToyConfig

from accel_trainer.data import loader
from accel_trainer.updates import Plan


@pytest.mark.parametrize("updates", [1, 3])
def test_prefetching_hands_on_each_batch_once_in_order_pinned_and_moved(monkeypatch, updates):
    """CUDA's streams, pinning and copies are stand-ins here. test_gpu.py has the real ones."""
    for name in ("Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *device: ("pinned", tensor))
    monkeypatch.setattr(loader, "send_to_device", lambda batch, device, non_blocking: (device.type, batch))

    task = Toy(ToyConfig(duration=updates))
    data = task.dataset("train")
    draws = list(loader.training_draws(Plan(task.config, len(data), 1), seed=0, rank=0, step=0, position=0))
    fetched = list(loader.load(task, data, draws, SimpleNamespace(device=torch.device("cuda"))))

    assert len(fetched) == updates
    for draw, micro_batch in zip(draws, fetched, strict=True):
        device, batch = micro_batch.batch
        mark, ids = batch["id"]
        assert (device, mark, ids.tolist()) == ("cuda", "pinned", draw.indices.tolist())
        assert micro_batch.draw.seeds.tolist() == draw.seeds.tolist()
