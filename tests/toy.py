"""A tiny regression task with very unequal counts, which can be told to go wrong.

Faults come from the TOY_FAULTS variable, so that a faulty command and a sound one are the same command.
"""

import json
import os
import random
import signal
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from accel_trainer import Config, Evaluator, LogConfig, Loss, OptimConfig, RunError, Span, Task, parse, train

FEATURES, TARGETS = 8, 16


@dataclass
class ToyData:
    train: int = 40
    val: int = 11
    test: int = 7
    augment: bool = False


@dataclass
class ToyModel:
    width: int = 16
    dropout: float = 0.0
    blocks: int = 0
    batch_norm: bool = False
    awkward: bool = False  # Tied weights, a channels-last convolution and a parameter that is never used.


@dataclass
class ToyConfig(Config):
    duration: Span = 12
    batch_size: int = 12
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "fp32"  # On some CPUs auto means bf16.
    optim: OptimConfig = field(default_factory=lambda: OptimConfig(lr=0.02))
    log: LogConfig = field(default_factory=lambda: LogConfig(every=1))
    data: ToyData = field(default_factory=ToyData)
    model: ToyModel = field(default_factory=ToyModel)


def arrays(split, size):
    """Inputs, targets, and a mask that leaves from 0 to 16 targets in an example."""
    generator = np.random.RandomState({"train": 1, "val": 2, "test": 3}[split])
    x = generator.randn(size, FEATURES).astype(np.float32)
    y = np.tanh(x @ np.random.RandomState(0).randn(FEATURES, TARGETS)).astype(np.float32)
    mask = np.arange(TARGETS) < np.array([16, 0, 1, 0, 2, 0, 9])[np.arange(size) % 7, None]
    return torch.from_numpy(x), torch.from_numpy(y), torch.from_numpy(mask)


class Rows:
    def __init__(self, split, size, augment):
        self.split, self.augment = split, augment
        self.x, self.y, self.mask = arrays(split, size)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.randn(FEATURES) + np.random.randn() + random.random() if self.augment else 0
        return {"id": index, "x": self.x[index] + 0.05 * noise, "y": self.y[index], "mask": self.mask[index]}


class Net(nn.Module):
    def __init__(self, settings):
        super().__init__()
        width = settings.width
        self.first = nn.Linear(FEATURES, width)
        self.norm = nn.BatchNorm1d(width) if settings.batch_norm else nn.LayerNorm(width)
        self.dropout = nn.Dropout(settings.dropout)
        self.middle = nn.Linear(width, width)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(settings.blocks))
        self.awkward = settings.awkward
        if settings.awkward:
            self.twin = nn.Linear(width, width)
            self.twin.weight = self.middle.weight
            self.conv = nn.Conv2d(width // 4, width // 4, 3, padding=1).to(memory_format=torch.channels_last)
            self.unused = nn.Parameter(torch.ones(3))
        self.last = nn.Linear(width, TARGETS)

    def forward(self, x):
        x = self.middle(self.dropout(self.norm(self.first(x)).tanh())).tanh()
        for block in self.blocks:
            x = x + block(x).tanh()
        if self.awkward:
            x = self.conv(self.twin(x).view(len(x), -1, 2, 2)).flatten(1)
        self.dtype_seen = x.dtype
        return self.last(x)


class Scripted(Evaluator):
    """Gives the values in a list, by update; other processes than the first disagree."""

    def __init__(self, value):
        self.value = value

    def update(self, model, batch):
        pass

    def state(self):
        return None

    def compute(self, states):
        return {"loss": float(self.value) if os.environ.get("RANK", "0") == "0" else random.random()}


class Toy(Task):
    name = "toy"
    unit = "targets"

    def __init__(self, config):
        super().__init__(config)
        self.faults = json.loads(os.environ.get("TOY_FAULTS", "{}"))
        self.rank = int(os.environ.get("RANK", 0))
        self.extra = {"last_step": -1, "by_epoch": {}, "trace": torch.zeros(2)}

    def build_model(self):
        world = int(os.environ.get("WORLD_SIZE", 1))
        if world > 1:  # Several processes that each think they are alone would pass many tests.
            ones = torch.ones(1, device="cuda" if torch.cuda.is_initialized() else "cpu")
            dist.all_reduce(ones)
            assert dist.get_world_size() == ones.item() == world
        assert torch.get_num_threads() == (self.config.threads or torch.get_num_threads())
        self.net = Net(self.config.model)
        return self.net

    def dataset(self, split):
        size = getattr(self.config.data, split)
        if "slow_data" in self.faults and split == "train" and self.rank == 0:
            Path(os.environ.get("TOY_READY", os.devnull)).write_text("")
            time.sleep(self.faults["slow_data"])
        return Rows(split, size, self.config.data.augment and split == "train") if size else None

    def evaluator(self, split, progress):
        if split == "val" and "val_losses" in self.faults:
            return Scripted(self.faults["val_losses"][progress.step - 1])
        return super().evaluator(split, progress)

    def loss(self, model, batch, progress):
        error = (model(batch["x"]) - batch["y"]) * batch["mask"]
        total = error.square().sum()
        if path := os.environ.get("TOY_TRACE"):
            row = [self.net.training, progress.step + 1, batch["id"].tolist(), str(self.net.dtype_seen)]
            with open(f"{path}.{self.rank}", "a") as file:  # noqa: PTH123
                print(json.dumps(row), file=file)
        if self.net.training and self.extra["last_step"] != progress.step:
            self.extra["last_step"] = progress.step
            self.extra["by_epoch"][progress.epoch] = self.extra["by_epoch"].get(progress.epoch, 0) + 1
            self.extra["trace"] = self.extra["trace"] * 0.5 + progress.step
        if self.faults.get("rank", self.rank) == self.rank:
            total = self._go_wrong(total, progress.step + 1)
        elif self.faults.get("others_hang") and self.faults["raise_at"] == progress.step + 1:
            time.sleep(600)
        return Loss(total, batch["mask"].sum(), {"absolute": error.abs().sum()})

    def _go_wrong(self, total, update):
        faults = self.faults
        if not self.net.training:
            time.sleep(faults.get("eval_sleep", 0))
            if faults.get("signal_in_eval") == update - 1:
                os.kill(os.getpid(), signal.SIGTERM)
            return total
        time.sleep(faults.get("sleep", 0))
        if faults.get("signal_at") == update and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
            os.kill(os.getpid(), getattr(signal, faults.get("signal", "SIGTERM")))
        if faults.get("raise_at") == update:
            raise ZeroDivisionError("the toy " + "broke")
        if faults.get("allocate_at") == update:
            torch.empty(2**55, device=total.device)
        if faults.get("hang_at") == update:
            time.sleep(600)
        if faults.get("wreck_at") == update:  # Once: the weights are ruined after a sound update.
            del faults["wreck_at"]
            self.net.last.bias.register_post_accumulate_grad_hook(_once(lambda p: p.data.add_(faults["wreck_by"])))
        if update in faults.get("nan_loss", ()):
            if isinstance(self.net.norm, nn.BatchNorm1d):
                self.net.norm.running_mean.data.fill_(float("nan"))
            return total * float("nan")
        if update in faults.get("nan_gradient", ()):
            return total + (total - total.detach()).abs().sqrt()
        return total * (faults.get("spike_by", 1e3) if update in faults.get("spike", ()) else 1)

    def state_dict(self):
        return self.extra

    def load_state_dict(self, state):
        self.extra = state


def _once(function):
    pending = [function]

    def hook(parameter):
        if pending:
            pending.pop()(parameter)

    return hook


def main(argv):
    try:
        train(Toy(parse(ToyConfig, argv)))
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)


if __name__ == "__main__":
    main(sys.argv[1:])
