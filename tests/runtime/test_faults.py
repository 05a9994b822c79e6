"""Faults of large jobs and of other machines, which a CPU can stand in for."""

import time

import pytest
import torch
from harness import summary, toy
from torch import nn
from torch.utils.data import TensorDataset

from accel_trainer import Config, UsageError, fit
from accel_trainer.data import loader
from accel_trainer.optim.optimizer import _move_state_to_the_weights
from accel_trainer.runtime import hardware
from accel_trainer.runtime.failures import Failure

DATA = TensorDataset(torch.ones(8, 3), torch.ones(8, 1))


def write_slowly():
    from accel_trainer.checkpoint.storage import folder

    write = folder._write_file

    def slow(path, content):
        time.sleep(5 if path.name == "state.json" and "00000002" in str(path) else 0)
        return write(path, content)

    folder._write_file = slow


def test_a_write_that_outlasts_the_timeout_ends_no_process(run):
    toy(run, "--timeout 3s --checkpoint.every 2 --duration 6", processes=2, before=write_slowly)
    assert summary(run)["status"] == "finished"


def test_an_nccl_error_is_shown_whole():
    error = torch.distributed.DistBackendError("NCCL error in: a.cpp:77, unhandled.\nLast error:\n/dev/shm is full")
    assert "/dev/shm is full" in Failure.of(error, rank=1).details


def test_an_optimizers_state_follows_its_weights():
    layer = nn.Linear(2, 2)
    optimizer = torch.optim.Adagrad(layer.parameters())
    torch.utils.swap_tensors(layer.weight, nn.Parameter(layer.weight.to("meta")))
    _move_state_to_the_weights(optimizer)
    state = optimizer.state[layer.weight]
    assert state["sum"].is_meta and state["step"].is_cpu


def test_spawned_workers_are_sent_only_the_data_and_its_collate(monkeypatch):
    monkeypatch.setattr(loader, "START_METHOD", "spawn")
    settings = {"loss": lambda a, b: (a - b).square().mean(), "duration": 2, "batch_size": 2, "workers": 1}
    assert fit(nn.Linear(3, 1), DATA, **settings)["status"] == "finished"
    with pytest.raises(UsageError, match="--workers 0"):
        fit(nn.Linear(3, 1), DATA, collate=lambda rows: torch.utils.data.default_collate(rows), **settings)


def test_a_gpu_that_is_passed_over_is_named(monkeypatch, caplog):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert hardware.choose_device_type(Config()) == "cpu" and "MPS" in caplog.text


def test_a_batch_is_fetched_ahead_once_and_its_error_waits_its_turn():
    def batches():
        yield 1
        raise OSError("unreadable")

    ahead = loader.FetchingAhead(batches(), torch.device("cuda"))
    ahead.fetch()
    ahead.fetch()
    assert next(ahead) == 1
    ahead.fetch()
    with pytest.raises(OSError, match="unreadable"):
        next(ahead)
