"""Fetching batches: in this process or in workers, and ahead of time on a GPU."""

import pickle
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, default_collate

from accel_trainer.data.order import ExampleOrder, example_seeds
from accel_trainer.errors import UsageError
from accel_trainer.io.splits import Split
from accel_trainer.runtime import compat
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.runtime.seeding import derive_seed, seed_globals
from accel_trainer.runtime.stopping import follow_trainer
from accel_trainer.task import Batch, BatchDataset, Dataset, Draw, Stream, Task
from accel_trainer.updates import Plan

START_METHOD = "fork" if sys.platform == "linux" else "spawn"  # A fork shares the data, and starts at once.


class MicroBatch(NamedTuple):
    draw: Draw
    batch: Batch
    is_fake: bool = False  # For one that could not be read. Its update must be abandoned.

    @property
    def forward_seed(self) -> int:
        """The seed for dropout, and whatever else the model draws."""
        return derive_seed(int(self.draw.seeds[0]), "forward")


def get_dataset(task: Task[Any], split: Split) -> Dataset | None:
    """The task's split, if it has any examples."""
    dataset = task.dataset(split)
    if dataset is None:
        return None
    if not hasattr(dataset, "__len__"):
        raise UsageError(f"The {split} data set has no length. Give a map-style data set, with __len__.")
    return dataset if len(dataset) else None


def training_draws(plan: Plan, seed: int, rank: int, step: int, position: int) -> Iterator[Draw]:
    """One process's micro-batches, from the update that follows `step` and begins at `position`."""
    order = ExampleOrder(plan.examples, seed)
    for update in range(step, plan.total_steps):
        first = position + rank * plan.share
        for start in range(first, first + plan.share, plan.micro_batch_size):
            stop = start + plan.micro_batch_size
            positions = np.arange(start, stop)
            yield Draw(
                indices=positions if plan.endless else order.indices(start, stop),
                epochs=positions // plan.examples,
                seeds=example_seeds(seed, "train", positions),
                progress=plan.progress(update),
                positions=positions,
            )
        position += plan.batch_size


def load(
    task: Task[Any], dataset: Dataset, draws: Iterable[Draw], runtime: Runtime
) -> Generator[MicroBatch, None, None]:
    """Each draw with its batch, on the device. Close the generator to end its workers."""
    fetcher = _Fetcher(task, dataset)
    cuda = runtime.device.type == "cuda"
    if not task.config.workers or isinstance(dataset, Stream):  # A worker's cursor could not be saved.
        fetched = (fetcher[draw] for draw in draws)
        if cuda:
            yield from _prefetch(map(compat.pin_memory, fetched), runtime.device)
        else:
            yield from fetched
        return

    if START_METHOD != "fork":
        _require_picklable(fetcher)
    loader = DataLoader(
        fetcher,
        batch_size=None,
        sampler=draws,
        collate_fn=_unchanged,
        num_workers=task.config.workers,
        worker_init_fn=follow_trainer,
        multiprocessing_context=START_METHOD,
        pin_memory=cuda,
        generator=torch.Generator(),  # Or it would draw a seed from the global one.
    )
    from_workers = iter(loader)
    try:
        yield from _prefetch(from_workers, runtime.device) if cuda else from_workers
    finally:
        compat.end_workers(from_workers)


class FetchingAhead(Iterator[MicroBatch]):
    """Lets the next micro-batch be made while a GPU works. An error in that is raised when its turn comes."""

    def __init__(self, micro_batches: Iterator[MicroBatch], device: torch.device) -> None:
        self._micro_batches = micro_batches
        self._is_worth_it = device.type != "cpu"
        self._fetched: MicroBatch | Exception | None = None

    def fetch(self) -> None:
        if self._is_worth_it and self._fetched is None:
            try:
                self._fetched = next(self._micro_batches)
            except Exception as error:  # The end of the data is one.
                self._fetched = error

    def __next__(self) -> MicroBatch:
        fetched = self._fetched
        self._fetched = None
        if isinstance(fetched, Exception):
            raise fetched
        return next(self._micro_batches) if fetched is None else fetched


def with_fakes_for_failures(
    micro_batches: Iterator[MicroBatch], on_error: Callable[[Exception], None]
) -> Iterator[MicroBatch]:
    """From an error on, the last one that was read comes again, so that no process misses a collective."""
    latest = next(micro_batches)  # Before the first there is nothing unsaved, and its error may pass through.
    try:
        while True:
            yield latest
            latest = next(micro_batches)
    except Exception as error:  # A data set is the user's code, and may raise anything.
        on_error(error)
    while True:
        yield latest._replace(is_fake=True)


def fetch(task: Task[Any], dataset: Dataset, draw: Draw) -> Batch:
    """One batch, in this process and on the host."""
    return _Fetcher(task, dataset)[draw].batch


def fetch_examples(dataset: Any, draw: Draw) -> list[Any]:
    """Each under its own seed."""
    examples = []
    for index, seed in zip(draw.indices.tolist(), draw.seeds.tolist(), strict=True):
        seed_globals(seed)
        examples.append(dataset[index])
    return examples


class _Fetcher(torch.utils.data.Dataset[MicroBatch]):
    def __init__(self, task: Task[Any], dataset: Any) -> None:
        """Where workers are spawned it is pickled, so it holds no more of the task than it needs."""
        needs_the_task = not isinstance(dataset, BatchDataset) and type(task).collate is not Task.collate
        self.collate = task.collate if needs_the_task or "collate" in vars(task) else default_collate
        self.dataset = dataset

    def __getitem__(self, draw: Draw) -> MicroBatch:
        if isinstance(self.dataset, BatchDataset):
            return MicroBatch(draw, self.dataset.batch(draw))
        return MicroBatch(draw, self.collate(fetch_examples(self.dataset, draw)))


def _require_picklable(fetcher: _Fetcher) -> None:
    try:
        pickle.dumps(fetcher)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UsageError(
            f"On this system workers are sent the data set and its collate function, which cannot be pickled: {error}. "
            "Define them at the top level of a module, or use --workers 0."
        ) from None


def _unchanged(item: Any) -> Any:
    return item


def _prefetch(fetched: Iterable[MicroBatch], device: torch.device) -> Iterator[MicroBatch]:
    """Copy each batch on a side stream while the one before it is in use."""
    side = torch.cuda.Stream(device)
    main = torch.cuda.current_stream(device)
    ready = None
    for draw, batch, _ in fetched:
        # Memory that the side stream reuses may belong to a batch that the main stream is still reading.
        side.wait_stream(main)
        with torch.cuda.stream(side):
            copied = MicroBatch(draw, send_to_device(batch, device, non_blocking=True))
        if ready is not None:
            yield ready
        main.wait_stream(side)
        ready = copied
    if ready is not None:
        yield ready
