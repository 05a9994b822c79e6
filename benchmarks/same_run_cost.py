"""The share of a run's time that goes to noting its behaviour. The arguments are a recipe and its flags, or `fit`."""

import contextlib
import io
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from accel_trainer import fit
from accel_trainer.api.own_model import repeated_calls
from accel_trainer.cli import main as command
from accel_trainer.loop.same_run import Probe

spent = [0.0]


def timed(function: Callable[..., Any]) -> Callable[..., Any]:
    def timing(*arguments: Any) -> Any:
        began = time.perf_counter()
        result = function(*arguments)
        spent.append(time.perf_counter() - began)
        return result

    return timing


def fit_a_small_network() -> None:
    """On synthetic images of CIFAR-10's number and size, for three epochs."""
    splits = [torch.utils.data.TensorDataset(torch.randn(n, 3, 32, 32), torch.randint(10, (n,))) for n in (50000, 5000)]
    layers = [nn.Conv2d(3, 32, 3, 2), nn.ReLU(), nn.Conv2d(32, 64, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 10)]
    fit(nn.Sequential(*layers), *splits, loss=nn.CrossEntropyLoss(), duration="3ep", batch_size=128)


def main() -> None:
    Probe.__init__, Probe.loss = timed(Probe.__init__), timed(Probe.loss)
    repeated_calls.Call.of = timed(repeated_calls.Call.of)
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        if sys.argv[1] == "fit":
            with contextlib.chdir(folder):
                fit_a_small_network()
        else:
            command([*sys.argv[1:], "--out", folder])
    seconds = time.perf_counter() - began
    print(f"{sum(spent):.3f} s of {seconds:.1f} s: {sum(spent) / seconds:.2%}")


if __name__ == "__main__":
    main()
