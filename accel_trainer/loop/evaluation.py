"""Scoring a split: every example once, on any number of processes."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from accel_trainer.data.loader import load
from accel_trainer.data.order import derive_seed, example_seeds, seed_globals
from accel_trainer.errors import out_of_memory
from accel_trainer.optim.buffers import Buffers
from accel_trainer.runtime.fsdp import whole
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.task import Dataset, Draw, Progress, Split, Task


@dataclass
class Scores:
    metrics: dict[str, float]  # Named like val/loss.
    examples: int
    batches: int  # Per process.
    seconds: float


@contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, with whole weights. All processes must enter together.

    Afterwards each module has its own mode back, so that a frozen BatchNorm stays frozen.
    """
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad(), whole(model):
            yield
    finally:
        for module, training in modes:
            module.training = training


@dataclass
class Evaluation:
    """`model` is the plain one: processes have unequal numbers of batches, which would hang DDP's wrapper."""

    task: Task[Any]
    model: nn.Module
    runtime: Runtime
    batch_size: int
    interrupted: Callable[[], bool] = lambda: False

    def score(
        self, split: Split, dataset: Dataset, progress: Progress, max_examples: int | None = None
    ) -> Scores | None:
        """The split's metrics, the same on every process, or None if the evaluation was interrupted."""
        runtime, began = self.runtime, time.perf_counter()
        examples = min(len(dataset), max_examples or len(dataset))
        rounds = math.ceil(examples / (self.batch_size * runtime.world_size))
        draws = self._draws(split, len(dataset), examples, progress)
        evaluator = self.task.evaluator(split, progress)
        runtime.copy_from_main(Buffers(self.model).tensors())  # Process 0's statistics are the ones that are saved.

        tight = out_of_memory("evaluating", f"Give a smaller --eval.batch-size than {self.batch_size}")
        with tight, inference(self.model), closing(load(self.task, dataset, draws, runtime)) as batches:
            for _ in range(rounds):
                if self.interrupted():
                    return None
                if (fetched := next(batches, None)) is not None:
                    seed_globals(derive_seed(int(fetched[0].seeds[0]), "forward"), runtime.device)
                    evaluator.update(self.model, fetched[1])
        states = runtime.gather(evaluator.state())
        metrics = runtime.on_main(lambda: evaluator.compute(states))
        seconds = time.perf_counter() - began
        return Scores({f"{split}/{name}": float(value) for name, value in metrics.items()}, examples, rounds, seconds)

    def _draws(self, split: Split, size: int, examples: int, progress: Progress) -> Iterator[Draw]:
        for start in range(self.runtime.rank * self.batch_size, examples, self.runtime.world_size * self.batch_size):
            indices = np.arange(start, min(start + self.batch_size, examples)) * size // examples
            yield Draw(indices, np.zeros_like(indices), example_seeds(self.task.config.seed, split, indices), progress)
