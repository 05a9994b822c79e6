"""Running a task's StartingPass: shared among the processes, and kept in the data cache as it goes."""

import hashlib
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from accel_trainer.config.durations import format_seconds
from accel_trainer.data.loader import MicroBatch, load, training_draws
from accel_trainer.data.order import example_seeds
from accel_trainer.errors import RunError, out_of_memory
from accel_trainer.io.cache import built_once
from accel_trainer.io.files import replace_file
from accel_trainer.io.splits import Split
from accel_trainer.loop.evaluation import Evaluation
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.runtime.seeding import seed_globals
from accel_trainer.runtime.sharding.deferred import computed
from accel_trainer.runtime.sharding.fsdp import inference
from accel_trainer.task import Dataset, Draw, ExampleValues, Progress, StartingPass, Task
from accel_trainer.updates import Plan

log = logging.getLogger(__name__)

SAVE_SECONDS = 20.0  # Between saves, each with a line of progress. A killed job loses no more.
AT_THE_START = Progress(step=0, epoch=0, total_steps=0)


def pending_pass(task: Task[Any]) -> StartingPass | None:
    """The task's pass, if it has one and lacks some of its values."""
    starting_pass = task.starting_pass
    return starting_pass if starting_pass is not None and starting_pass.missing() else None


def weights_digest(model: nn.Module, runtime: Runtime) -> str:
    """A digest of every value, frozen ones too, of a model that is not sharded.

    All processes must call this together.
    """

    def compute() -> str:
        stored = model.state_dict().keys()
        buffers = [buffer for name, buffer in model.named_buffers() if name in stored]
        digest = hashlib.sha256()
        for tensor in (*model.parameters(), *buffers):
            digest.update(computed(tensor).cpu().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:24]

    return runtime.on_main(compute)


class _CachedValues:
    """The values of a split's first examples, as a chain of files named for their first example and checksum."""

    def __init__(self, key: object) -> None:
        self.key = key

    @property
    def _folder(self) -> Path:
        return built_once("starting-pass", self.key, build=lambda folder: None)

    def read(self, columns: int) -> Tensor:
        """All the values that are stored, (examples, columns)."""
        files = {int(file.name.partition("-")[0]): file for file in self._folder.glob("[0-9]*.safetensors")}
        parts = [torch.empty(0, columns)]
        examples = 0
        while examples in files:
            content = files[examples].read_bytes()
            if files[examples].name != _part_name(examples, content):
                log.warning("%s is damaged, so its values are computed again.", files[examples])
                files[examples].unlink()
                break
            parts.append(safetensors.torch.load(content)["values"])
            examples += len(parts[-1])
        return torch.cat(parts)

    def add(self, first: int, values: Tensor) -> None:
        content = safetensors.torch.save({"values": values})
        with suppress(RunError):  # Another run may be writing the very same, and the values are at hand anyway.
            replace_file(self._folder / _part_name(first, content), content)


def _part_name(first: int, content: bytes) -> str:
    return f"{first}-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"


class PassRunner:
    """All processes call every method together. Only process 0 uses the cache, which the nodes need not share."""

    def __init__(self, starting_pass: StartingPass, evaluation: Evaluation, digest: str) -> None:
        """The model of `evaluation` has the starting weights, and `digest` is their `weights_digest`."""
        self.starting_pass = starting_pass
        self.evaluation = evaluation
        self.runtime = evaluation.runtime
        self.digest = digest
        starting_pass.note_weights(digest)

    def run(self, interrupted: Callable[[], bool]) -> bool:
        """Give the task all its values. Returns whether that was done, and not interrupted."""
        for split, dataset in self.starting_pass.missing().items():
            values = self._all_values(split, dataset, interrupted)
            if values is None:
                return False
            self.starting_pass.keep(split, values)
        return True

    def run_for_debugging(self, training_data: Dataset, plan: Plan) -> None:
        """Run the pass only for the few examples that --debug goes on to use."""
        for split, dataset in self.starting_pass.missing().items():
            drawn_from = training_data if split == "train" else dataset
            with self._batches(drawn_from, self._debugging_draws(split, len(dataset), plan)) as batches:
                found = [self._compute(micro_batch) for micro_batch in batches]
            values = self._unknown_values(dataset)
            self._share(found, values)
            self.starting_pass.keep(split, values)

    def _debugging_draws(self, split: Split, size: int, plan: Plan) -> Iterator[Draw]:
        config = self.runtime.config
        if split == "train":
            return training_draws(plan, config.seed, self.runtime.rank, step=0, position=0)
        examples = min(size, config.eval.max_examples or size)
        return self.evaluation.draws(split, size, examples, self.evaluation.batch_size, AT_THE_START)

    def _all_values(self, split: Split, dataset: Dataset, interrupted: Callable[[], bool]) -> Tensor | None:
        """A split's values: from the cache, as far as it goes, and then from the model. None if that is interrupted."""
        title = self.starting_pass.title
        cache = _CachedValues((self.digest, self.runtime.precision, self.starting_pass.cache_key(split)))
        known = self.runtime.on_main(lambda: cache.read(self.starting_pass.columns))
        size = len(dataset)
        if len(known) == size:
            log.info("Took %s of the %s split from the data cache.", title, split)
            return known

        values = self._unknown_values(dataset)
        values[: len(known)] = known
        log.info(f"Computing {title} of the {split} split: {size - len(known):,} of {size:,} examples are left.")
        began = time.monotonic()
        done = len(known)
        with self._batches(dataset, self._draws(split, done, size)) as batches:
            while done < size:
                reached = self._advance(batches, values, done, interrupted)
                if reached == done:
                    return None
                if self.runtime.is_main:
                    cache.add(done, values[done:reached])
                done = reached
                if done < size:
                    seconds_left = (time.monotonic() - began) * (size - done) / (done - len(known))
                    log.info(f"{title}, {split}: {done:,}/{size:,}  {format_seconds(seconds_left)} left")
        return values

    def _advance(
        self, batches: Iterator[MicroBatch], values: Tensor, done: int, interrupted: Callable[[], bool]
    ) -> int:
        """Fill in `values` after the first `done`, until it is time to save or to stop. Returns how many are done."""
        save_at = time.monotonic() + SAVE_SECONDS
        found = []
        while done < len(values) and not interrupted():
            micro_batch = next(batches, None)  # In the last round, some processes have none.
            if micro_batch is not None:
                found.append(self._compute(micro_batch))
            done = min(len(values), done + self.evaluation.batch_size * self.runtime.world_size)
            (time_to_save,) = self.runtime.any(time.monotonic() >= save_at)
            if time_to_save:
                break
        self._share(found, values)
        return done

    def _draws(self, split: Split, first: int, size: int) -> Iterator[Draw]:
        """This process's batches of the examples from `first` on."""
        batch_size = self.evaluation.batch_size
        for start in range(first + self.runtime.rank * batch_size, size, self.runtime.world_size * batch_size):
            indices = np.arange(start, min(start + batch_size, size))
            seeds = example_seeds(self.runtime.config.seed, split, indices)
            yield Draw(indices, np.zeros_like(indices), seeds, AT_THE_START)

    @contextmanager
    def _batches(self, dataset: Dataset, draws: Iterable[Draw]) -> Iterator[Iterator[MicroBatch]]:
        """While they are taken, the model is in evaluation mode."""
        evaluation = self.evaluation
        remedy = f"Give a smaller --eval.batch-size than {evaluation.batch_size}"
        with (
            out_of_memory(f"computing {self.starting_pass.title}", remedy),
            inference(evaluation.model),
            closing(load(evaluation.task, dataset, draws, self.runtime)) as micro_batches,
        ):
            yield micro_batches

    def _compute(self, micro_batch: MicroBatch) -> ExampleValues:
        seed_globals(micro_batch.forward_seed, self.runtime.device)
        return self.starting_pass.compute(self.evaluation.model, micro_batch.batch)

    def _unknown_values(self, dataset: Dataset) -> Tensor:
        return torch.full((len(dataset), self.starting_pass.columns), math.nan)

    def _share(self, found: list[ExampleValues], values: Tensor) -> None:
        """Put what each process has `found` into the `values` of all."""
        on_the_cpu = [ExampleValues(part.indices.cpu(), part.values.float().cpu()) for part in found]
        for of_one_process in self.runtime.gather(on_the_cpu):
            for part in of_one_process:
                values[part.indices] = part.values
