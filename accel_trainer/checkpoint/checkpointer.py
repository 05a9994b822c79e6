"""What a run saves, what it keeps, and where it goes back to."""

import logging
import secrets
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from accel_trainer.checkpoint.storage.folder import DamagedError, Files, verify, write_folder, write_part
from accel_trainer.checkpoint.storage.run_folder import Store
from accel_trainer.checkpoint.storage.shards import Handover, Tensors, part_name
from accel_trainer.checkpoint.storage.writer import BackgroundWriter, Snapshot
from accel_trainer.checkpoint.train_state import TrainState
from accel_trainer.checkpoint.weights import StoredWeights
from accel_trainer.counters import Best
from accel_trainer.errors import RunError, UsageError
from accel_trainer.io.files import to_json
from accel_trainer.runtime.dtensor import gathered, is_sharded, local
from accel_trainer.runtime.runtime import Runtime

log = logging.getLogger(__name__)


def first_whole(store: Store, runtime: Runtime, order: Callable[[int], Any]) -> Path | None:
    """The first checkpoint, by `order` of its step, that is whole. Those before it are set aside, unless none is."""
    problems: dict[Path, str] = {}

    def damage(folder: Path) -> str | None:
        try:
            verify(folder, runtime.rank, runtime.world_size)
        except DamagedError as problem:
            return str(problem)
        return None

    for folder in map(store.folder, sorted(runtime.on_main(store.steps), key=order)):
        if (problem := next(filter(None, runtime.gather(damage(folder))), None)) is None:
            for damaged, reason in problems.items():
                runtime.on_main(partial(store.set_aside, damaged, reason))
            return folder
        problems[folder] = problem
    if problems:
        lines = "".join(f"\n  {folder}: {problem}" for folder, problem in problems.items())
        raise UsageError(f"No checkpoint is usable; all are damaged:{lines}\n{store.remedy}")
    return None


class Saver:
    """All processes call every method together. Process 0 writes; under FSDP each also writes its own rows."""

    def __init__(self, state: TrainState, store: Store, runtime: Runtime, record: dict[str, Any]) -> None:
        """`record` is the content of config.json."""
        self.state, self.store, self.runtime = state, store, runtime
        self.config = runtime.config
        self.writer = BackgroundWriter()
        self._writes = runtime.is_main and not self.config.debug
        self._record = to_json(record)
        self._interval = self.config.checkpoint.seconds
        self._saved_at = time.monotonic()
        self._has_last = runtime.on_main((store.run / "last").exists)

    def overdue(self) -> bool:
        """Whether this process's clock calls for a checkpoint. A failed background write is raised here."""
        self.writer.check()
        return time.monotonic() - self._saved_at >= self._interval

    def save(self, *, checkpoint: bool, beaten: Sequence[str] = (), metrics: dict[str, float] | None = None) -> None:
        """Begin writing a checkpoint with last/, and the `beaten` folders. `metrics` are the present weights'."""
        state, counters = self.state, self.state.counters
        if checkpoint:
            self._saved_at = time.monotonic()
            if counters.step != counters.health.good_step:
                counters.health.unproven_step = counters.step
        sharded = self.runtime.sharded
        if self.config.debug or not (checkpoint or beaten) or not (self._writes or sharded):
            return

        run, averages = self.store.run, state.ema.weights()
        evaluated = self._gathered(averages) if sharded and (beaten or counters.step or self._has_last) else averages
        assets, validated = state.task.assets(), {k: v for k, v in (metrics or {}).items() if k.startswith("val/")}

        def beside(**facts: Any) -> Files:
            described = to_json({"step": counters.step, "metrics": validated, **facts})
            return {**assets, "config.json": self._record, "weights.json": described}

        # best/ goes first, so that no checkpoint ever names best weights that are not on disk.
        folders: dict[Path, Files] = {}
        if "best" in beaten:
            folders[run / "best"] = {"model.safetensors": evaluated, **beside(chosen_on="val")}
        if "best_test" in beaten:
            folders[run / "best_test"] = {"model.safetensors": evaluated, **beside(chosen_on="test", metrics=metrics)}
        if checkpoint:
            averaged = bool(state.ema.averages)
            files = {**state.files(state.model.state_dict() if averaged else averages), **beside()}
            folders[self.store.folder(counters.step)] = files | ({"ema.safetensors": averages} if averaged else {})
        if checkpoint and (counters.step or self._has_last):
            folders[run / "last"] = {"model.safetensors": evaluated, **beside()}
            self._has_last = True
        if sharded:
            self._write_in_parts(folders, self.store.folder(counters.step))
        else:
            self.writer.write(folders)
        self.retain()

    def _gathered(self, weights: Tensors) -> Tensors:
        """best/ and last/ hold the weights whole, so that they load anywhere. One tensor is on the device at a time."""
        self.writer.wait()
        snapshot = Snapshot()
        for name, value in weights.items():
            value = gathered(value)
            snapshot |= {name: value.to("cpu", copy=True).contiguous()} if self._writes else {}
        return snapshot

    def _write_in_parts(self, folders: dict[Path, Files], checkpoint: Path) -> None:
        rank, size = self.runtime.rank, self.runtime.world_size
        token = self.runtime.on_main(lambda: secrets.token_hex(4))
        handover = Handover(checkpoint.with_name(f".{checkpoint.name}.parts-{token}"), size, self.writer.closed)
        own: dict[str, Tensors | bytes] = {}
        for name, content in folders.get(checkpoint, {}).items():
            if isinstance(content, dict) and name != "extras.safetensors":
                own[part_name(name, rank, size)] = {
                    k: local(v) for k, v in content.items() if is_sharded(v) or not rank
                }
            elif not rank:
                own[name] = content

        def store(folder: Path, files: Files) -> None:
            if rank:
                write_part(handover, rank, files)
            else:
                write_folder(folder, files, handover if folder == checkpoint else None)

        self.writer.write((folders if not rank else {}) | ({checkpoint: own} if own else {}), store)

    def wait(self) -> None:
        """Until all that was begun is on disk."""
        self.writer.wait()
        self.runtime.wait_for_all()

    def prove(self) -> None:
        """The present weights gave a sane loss, and have not changed since the newest checkpoint if it is unproven."""
        health = self.state.counters.health
        if health.unproven_step is not None:
            health.good_step, health.unproven_step = health.unproven_step, None
            self.retain()

    def retain(self) -> None:
        if self._writes:
            self.writer.then(self.store.retain, self.config.checkpoint.keep, self.state.counters.health.good_step)

    def restore_good(self) -> None:
        """Load the last good checkpoint, and remove those after it. Skips and rollbacks stay counted."""
        before = self.state.counters
        good = before.health.good_step
        self.wait()
        folder = first_whole(self.store, self.runtime, order=lambda step: (step > good, abs(step - good)))
        if folder is None:
            raise RunError(f"There is no checkpoint in {self.store.root} to roll back to.")
        self.state.restore(folder)
        counters = self.state.counters
        counters.health.skipped, counters.health.rollbacks = before.health.skipped, before.health.rollbacks
        counters.health.bad_in_a_row, counters.health.good_step, counters.health.unproven_step = 0, counters.step, None
        self.runtime.on_main(lambda: self.store.remove_after(counters.step))

    def best(self) -> StoredWeights | None:
        """best/, once it is written. If it is damaged or gone, the search for the best weights begins again."""
        folder = self.store.run / "best"

        def whole() -> bool:
            try:
                verify(folder)
            except DamagedError as problem:
                if folder.exists():
                    self.store.set_aside(folder, problem)
                log.warning("The best weights so far are lost; the best from here on will take their place.")
                return False
            return True

        if self.state.counters.best.step is None or self.config.debug:
            return None
        self.wait()
        if self.runtime.on_main(whole):
            return StoredWeights(folder)
        self.state.counters.best, self.state.counters.evaluated_step = Best(), 0
        return None
