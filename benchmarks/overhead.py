"""What the loop and loader cost over a bare PyTorch loop with the same model, optimizer and clipping.

The machine's speed drifts, so the two take turns within one process: every few updates, the task's loss hook runs
as many bare updates on a second model. The trainer's time is all the rest, logging and offline W&B included.
Flags after the recipe's name go to the recipe.
"""

import contextlib
import io
import itertools
import statistics
import sys
import tempfile
import time
from typing import Any

import numpy as np
import torch
from torch import nn

from accel_trainer import Draw, Loss, Progress, Task, parse, train
from accel_trainer.api.recipes import load_recipe
from accel_trainer.optim.optimizer import Optimizer

TURN = 10


class BareLoop:
    """Its batches are made beforehand, so all of the trainer's loading counts against the trainer."""

    def __init__(self, task: Task[Any], device: torch.device) -> None:
        self.task, self.model, config = task, task.build_model().to(device), task.config
        self.dtype = {"bf16": torch.bfloat16, "fp32": None}[config.precision]
        self.device = device
        self.optimizer = Optimizer.for_task(task, self.model, bool(self.dtype))
        dataset: Any = task.dataset("train")
        indices = np.random.default_rng(0).integers(len(dataset), size=(TURN, config.batch_size))
        self.progress = Progress(0, 0, 1)
        batches = [dataset.batch(Draw(row, row * 0, row.astype(np.uint64), self.progress)) for row in indices]
        self.batches = [{name: value.to(device) for name, value in batch.items()} for batch in batches]

    def turn(self) -> None:
        for batch in self.batches:
            with torch.autocast(self.device.type, self.dtype, enabled=self.dtype is not None):
                loss = self.task.loss(self.model, batch, self.progress)
            (loss.total / loss.count).backward()
            if self.task.config.optim.clip:
                nn.utils.clip_grad_norm_(self.optimizer.parameters, self.task.config.optim.clip, foreach=True)
            for part in self.optimizer.parts:
                part.step()
                part.zero_grad()


def main() -> None:
    config_class, task_class = (load_recipe(sys.argv[1], part) for part in ("config", "task"))
    marks: list[tuple[float, float]] = []

    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    class TakingTurns(task_class):
        bare: BareLoop | None = None

        def loss(self, model: nn.Module, batch: Any, progress: Progress) -> Loss:
            if model.training and progress.step % TURN == 0:
                self.bare = self.bare or BareLoop(task_class(self.config), next(model.parameters()).device)
                began = now()
                self.bare.turn()
                marks.append((began, now()))
            return super().loss(model, batch, progress)

    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        defaults = f"--out {out} --duration 400 --eval.every 0 --precision fp32 --wandb.mode offline"
        train(TakingTurns(parse(config_class, [*defaults.split(), *sys.argv[2:]])))

    turns = [(end - began, following - end) for (began, end), (following, _) in itertools.pairwise(marks[2:])]
    bare, ours = (1000 * statistics.fmean(seconds) / TURN for seconds in zip(*turns, strict=True))
    low, median, high = statistics.quantiles([100 * (b / a - 1) for a, b in turns])
    print(f"bare {bare:.2f} ms, trainer {ours:.2f} ms an update: {100 * (ours / bare - 1):+.1f}%")
    print(f"over {len(turns)} turns of {TURN} updates: median {median:+.1f}%, quartiles {low:+.1f}% and {high:+.1f}%")


if __name__ == "__main__":
    main()
