"""Scoring a split: every example once, on any number of processes."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from accel_trainer.counters import Scores
from accel_trainer.data.loader import MicroBatch, get_dataset, load
from accel_trainer.data.order import example_seeds
from accel_trainer.errors import out_of_memory
from accel_trainer.io.splits import Split
from accel_trainer.optim.buffers import Buffers
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.runtime.seeding import seed_globals
from accel_trainer.runtime.sharding.fsdp import inference
from accel_trainer.task import Dataset, Draw, Evaluator, ExtraValidation, Progress, Task


class Part(NamedTuple):
    """Examples that one evaluator scores."""

    dataset: Dataset
    evaluator: Callable[[Progress], Evaluator]
    batch_size: int | None = None


def parts_of(task: Task[Any], split: Split) -> list[Part]:
    """The split itself, if there is one, and with validation whatever else the task scores."""
    parts = []
    dataset = get_dataset(task, split)
    if dataset is not None:
        parts.append(Part(dataset, partial(task.evaluator, split)))
    if split == "val":
        parts += [_as_part(extra) for extra in task.extra_validation()]
    return parts


def _as_part(extra: ExtraValidation) -> Part:
    return Part(extra.dataset, lambda progress: extra.evaluator(), extra.batch_size)


@dataclass
class Evaluation:
    """`model` is the plain one: processes have unequal numbers of batches, which would hang DDP's wrapper."""

    task: Task[Any]
    model: nn.Module
    runtime: Runtime
    batch_size: int
    interrupted: Callable[[], bool] = lambda: False  # All processes ask together.
    #: If given, it takes an error in reading or scoring a batch, which then interrupts the evaluation.
    on_error: Callable[[Exception], None] | None = None

    def score(
        self, split: Split, parts: list[Part], progress: Progress, max_examples: int | None = None
    ) -> Scores | None:
        """The split's metrics, the same on every process, or None if the evaluation was interrupted."""
        total = Scores({}, batches=0, seconds=0.0)
        for part in parts:
            scores = self._score_part(split, part, progress, max_examples)
            if scores is None:
                return None
            total = Scores(
                total.metrics | scores.metrics, total.batches + scores.batches, total.seconds + scores.seconds
            )
        return total

    def _score_part(self, split: Split, part: Part, progress: Progress, max_examples: int | None) -> Scores | None:
        runtime = self.runtime
        began = time.perf_counter()
        dataset = part.dataset
        batch_size = part.batch_size or self.batch_size
        examples = min(len(dataset), max_examples or len(dataset))
        rounds = math.ceil(examples / (batch_size * runtime.world_size))
        draws = self.draws(split, len(dataset), examples, batch_size, progress)
        evaluator = part.evaluator(progress)
        runtime.copy_from_main(Buffers(self.model).tensors())  # Process 0's statistics are the ones that are saved.

        failed = False
        with (
            self._out_of_memory(),  # In gathering the weights.
            inference(self.model),
            closing(load(self.task, dataset, draws, runtime)) as micro_batches,
        ):
            for _ in range(rounds):
                if self.interrupted():
                    return None
                failed = failed or not self._score_next(evaluator, micro_batches)
        if any(runtime.any(failed)):
            return None

        states = runtime.gather(evaluator.state())
        metrics = runtime.on_main(lambda: evaluator.compute(states))
        named = {f"{split}/{name}": float(value) for name, value in metrics.items()}
        return Scores(named, batches=rounds, seconds=time.perf_counter() - began)

    def _score_next(self, evaluator: Evaluator, micro_batches: Iterator[MicroBatch]) -> bool:
        """Returns whether that went well."""
        try:
            with self._out_of_memory():
                micro_batch = next(micro_batches, None)  # In the last round, some processes have none.
                if micro_batch is not None:
                    seed_globals(micro_batch.forward_seed, self.runtime.device)
                    evaluator.update(self.model, micro_batch.batch)
        except Exception as error:
            if self.on_error is None:
                raise
            self.on_error(error)
            return False
        return True

    def _out_of_memory(self) -> AbstractContextManager[None]:
        return out_of_memory("evaluating", f"Give a smaller --eval.batch-size than {self.batch_size}")

    def draws(self, split: Split, size: int, examples: int, batch_size: int, progress: Progress) -> Iterator[Draw]:
        """This process's batches of `examples` that are spread evenly over the split's `size`."""
        first = self.runtime.rank * batch_size
        stride = self.runtime.world_size * batch_size
        for start in range(first, examples, stride):
            places = np.arange(start, min(start + batch_size, examples))
            indices = places * size // examples
            seeds = example_seeds(self.task.config.seed, split, indices)
            yield Draw(indices, np.zeros_like(indices), seeds, progress)
