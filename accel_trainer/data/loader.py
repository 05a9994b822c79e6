"""Fetching batches: in this process or in workers, and ahead of time on a GPU."""

import itertools
import sys
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

from accel_trainer.data.order import ExampleOrder, example_seeds, seed_globals
from accel_trainer.errors import UsageError
from accel_trainer.plan import Plan
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.runtime.stopping import follow_trainer
from accel_trainer.task import Batch, BatchDataset, Dataset, Draw, Split, Stream, Task


def get_dataset(task: Task[Any], split: Split) -> Dataset | None:
    """The task's split, if it has any examples."""
    dataset = task.dataset(split)
    if dataset is not None and not hasattr(dataset, "__len__"):
        raise UsageError(f"The {split} data set has no length. Give a map-style data set, with __len__.")
    return dataset if dataset is not None and len(dataset) else None


def training_draws(plan: Plan, seed: int, rank: int, step: int, position: int) -> Iterator[Draw]:
    """One process's micro-batches, from the update that follows `step` and begins at `position`."""
    order = ExampleOrder(plan.examples, seed)
    size, share = plan.micro_batch_size, plan.share
    for update, first in zip(range(step, plan.total_steps), itertools.count(position, plan.batch_size)):
        for start in range(first + rank * share, first + (rank + 1) * share, size):
            positions = np.arange(start, start + size)
            seeds = example_seeds(seed, "train", positions)
            indices = positions if plan.endless else order.indices(start, start + size)
            yield Draw(indices, positions // plan.examples, seeds, plan.progress(update))


class _Fetcher(torch.utils.data.Dataset[tuple[Draw, Batch]]):
    def __init__(self, task: Task[Any], dataset: Any) -> None:
        self.task, self.dataset = task, dataset

    def __getitem__(self, draw: Draw) -> tuple[Draw, Batch]:
        if isinstance(self.dataset, BatchDataset):
            return draw, self.dataset.batch(draw)
        examples = []
        for index, seed in zip(draw.indices.tolist(), draw.seeds.tolist(), strict=True):
            seed_globals(seed)
            examples.append(self.dataset[index])
        return draw, self.task.collate(examples)


def _unchanged(item: Any) -> Any:
    return item


def load(
    task: Task[Any], dataset: Dataset, draws: Iterable[Draw], runtime: Runtime
) -> Generator[tuple[Draw, Batch], None, None]:
    """Each draw with its batch, on the device. Close the generator to end its workers."""
    fetcher, cuda = _Fetcher(task, dataset), runtime.device.type == "cuda"
    if not task.config.workers or isinstance(dataset, Stream):  # A worker's cursor could not be saved.
        fetched: Iterator[tuple[Draw, Batch]] = map(fetcher.__getitem__, draws)
        yield from _prefetch(((d, pin_memory(b)) for d, b in fetched), runtime.device) if cuda else fetched
        return
    workers: Any = iter(
        DataLoader(
            fetcher,
            batch_size=None,
            sampler=draws,
            collate_fn=_unchanged,
            num_workers=task.config.workers,
            worker_init_fn=follow_trainer,
            multiprocessing_context="fork" if sys.platform == "linux" else None,  # Shares the data, and starts at once.
            pin_memory=cuda,
            generator=torch.Generator(),
        )
    )
    try:
        yield from _prefetch(workers, runtime.device) if cuda else workers
    finally:
        workers._shutdown_workers()
        for worker in workers._workers:  # One that is stuck in an example ignores the SIGTERM it was just sent.
            worker.kill()


def _prefetch(fetched: Iterable[tuple[Draw, Batch]], device: torch.device) -> Iterator[tuple[Draw, Batch]]:
    """Copy each batch on a side stream while the one before it is in use."""
    side, main = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    ready = None
    for draw, batch in fetched:
        # Memory that the side stream reuses may belong to a batch that the main stream is still reading.
        side.wait_stream(main)
        with torch.cuda.stream(side):
            copied = draw, send_to_device(batch, device, non_blocking=True)
        if ready is not None:
            yield ready
        main.wait_stream(side)
        ready = copied
    if ready is not None:
        yield ready
