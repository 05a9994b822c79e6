"""Saving a run's state, keeping the right checkpoints, and finding one that is intact."""

import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from accel_trainer.checkpoint import sharded
from accel_trainer.checkpoint.behaviour import Behaviour
from accel_trainer.checkpoint.contents import Save, folders_for, without_copies
from accel_trainer.checkpoint.mirror import Mirror
from accel_trainer.checkpoint.storage.folder import Files, damage_in
from accel_trainer.checkpoint.storage.run_folder import RunFolder
from accel_trainer.checkpoint.storage.writer import BackgroundWriter
from accel_trainer.checkpoint.train_state import TrainState
from accel_trainer.checkpoint.weights import StoredWeights
from accel_trainer.config.durations import parse_span
from accel_trainer.errors import RunError, UsageError
from accel_trainer.io.files import to_json
from accel_trainer.io.splits import Split
from accel_trainer.machine import are_large
from accel_trainer.runtime.runtime import Runtime


class Checkpointer:
    """All processes call every method together. Under --debug nothing is written."""

    def __init__(
        self,
        state: TrainState,
        run_folder: RunFolder,
        runtime: Runtime,
        record: dict[str, Any],
        mirror: Mirror | None,
        behaviour_at: Callable[[int], Behaviour],
    ) -> None:
        """`record` is the content of config.json. `behaviour_at` tries the present weights, given their update."""
        self._behaviour_at = behaviour_at
        self.mirror = mirror
        self.state = state
        self.run_folder = run_folder
        self.runtime = runtime
        self._config = runtime.config.checkpoint
        self._enabled = not runtime.config.debug
        self._config_json = to_json(record)
        self._writer = BackgroundWriter()
        self._interval = self._config.seconds
        self._saved_at = time.monotonic()
        self._has_last = runtime.on_main(run_folder.last.exists) or parse_span(runtime.config.duration)[0] == 0

    # Saving

    def overdue(self) -> bool:
        """Whether this process's clock calls for a checkpoint."""
        return time.monotonic() - self._saved_at >= self._interval

    def save(self, improved: Collection[Split] = (), metrics: Mapping[str, float] | None = None) -> None:
        """Begin writing a checkpoint and last/, after the best weights of any split on which these have `improved`."""
        self._saved_at = time.monotonic()
        # Untrained weights are no result. But after a rollback to them, last/ must not keep the ones that diverged.
        self._has_last = self._has_last or self.state.counters.step > 0
        self._write(Save(checkpoint=True, last=self._has_last, improved=improved, metrics=metrics or {}))

    def save_best(self, improved: Collection[Split], metrics: Mapping[str, float]) -> None:
        """Begin writing the best weights alone."""
        self._write(Save(improved=improved, metrics=metrics))

    def save_initial(self) -> None:
        """Save before the first update, so that there is always a checkpoint to go back to."""
        self.save()
        self.wait()
        self._writer.release()  # The next save may be a long way off.

    def _write(self, save: Save) -> None:
        if not self._enabled:
            return
        if save.checkpoint:
            self.state.behaviour = self._behaviour_at(self.state.counters.step)
        # The write before may outlast --timeout, and so may the copying. So all wait for both, without a limit.
        self.wait()
        if self.runtime.sharded:
            sharded.write_in_parts(self._folders_for(save), self._writer, self.runtime)
        elif self.runtime.is_main:
            self._writer.write(self._folders_for(save))
        self.remove_old()
        self.runtime.wait_for_all()

    def _folders_for(self, save: Save) -> dict[Path, Files]:
        evaluated = self.state.ema.weights()
        stores_much = are_large(evaluated.values())
        was_never_whole = stores_much and self.runtime.model_was_deferred
        exported = evaluated
        if self.runtime.sharded and save.has_weights_folders and not was_never_whole:
            exported = sharded.gather_on_main(evaluated, self.runtime)
        folders = folders_for(save, self.state, self.run_folder, self._config_json, evaluated, exported)
        return without_copies(folders) if stores_much else folders

    def remove_old(self) -> None:
        """Once what was begun is written, keep only the newest checkpoints and the last good one."""
        if self._enabled and self.runtime.is_main:
            good_step = self.state.counters.health.good_step
            self._writer.then(self.run_folder.retain, self._config.keep, good_step)
            if self.mirror is not None:
                self._writer.then(self.mirror.notify, good_step)

    def start_mirror(self) -> None:
        """Once the run folder is this job's."""
        if self.mirror is not None:
            self.mirror.start(self.state.counters.health.good_step)

    def wait_for_mirror(self) -> None:
        """A process may call this alone."""
        if self.mirror is not None:
            self.mirror.close()

    def raise_if_failed(self) -> None:
        """Pass on the error of a write in the background."""
        self._writer.check()

    def wait(self) -> None:
        """Until all that was begun is on disk."""
        self._writer.wait()
        self.runtime.wait_for_all()

    def close(self) -> None:
        """A process may call this alone."""
        self._writer.close()

    # Loading

    def go_back_to(self, step: int) -> None:
        """Load the intact checkpoint at or nearest before `step`, or failing that after, and remove the later ones."""
        self.wait()
        checkpoint = _first_intact(self.run_folder, self.runtime, order=lambda saved: (saved > step, abs(saved - step)))
        if checkpoint is None:
            raise RunError(f"There is no checkpoint in {self.run_folder.checkpoints} to roll back to.")
        reached = self.state.counters.step
        self.state.load(checkpoint)
        self.runtime.on_main(lambda: self.run_folder.remove_after(self.state.counters.step))
        if self.mirror is not None:
            self.mirror.abandon_after(self.state.counters.step, reached)

    def set_aside_damaged_best(self) -> None:
        def check() -> None:
            best = self.run_folder.best
            damage = damage_in(best) if best.exists() else None
            if damage:
                self.run_folder.set_aside(best, damage)

        self.wait()
        self.runtime.on_main(check)

    def best_on_test(self) -> StoredWeights | None:
        """best_test/, if it is there and intact."""
        return self.runtime.on_main(lambda: StoredWeights.if_intact(self.run_folder.best_test))

    def best(self) -> StoredWeights | None:
        """best/, if it is there."""
        exists = self.runtime.on_main(self.run_folder.best.exists)
        return StoredWeights(self.run_folder.best) if exists else None


def latest(run_folder: RunFolder, runtime: Runtime) -> Path | None:
    """The newest intact checkpoint, which a run needs before it has any state. Newer ones are set aside."""
    return _first_intact(run_folder, runtime, order=lambda step: -step)


def _first_intact(run_folder: RunFolder, runtime: Runtime, order: Callable[[int], Any]) -> Path | None:
    """The first checkpoint, by `order` of its step, that is intact. Those before it are set aside, unless none is."""
    damaged: dict[Path, str] = {}
    for step in sorted(runtime.on_main(run_folder.steps), key=order):
        checkpoint = run_folder.checkpoint(step)
        findings = runtime.gather(damage_in(checkpoint, runtime.rank, runtime.world_size))
        if any(findings):
            damaged[checkpoint] = next(finding for finding in findings if finding)
            continue
        for folder, damage in damaged.items():
            runtime.on_main(partial(run_folder.set_aside, folder, damage))
        return checkpoint
    if damaged:
        lines = "".join(f"\n  {folder}: {damage}" for folder, damage in damaged.items())
        raise UsageError(f"No checkpoint is usable; all are damaged:{lines}\n{run_folder.remedy}")
    return None
