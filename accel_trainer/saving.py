"""What a run saves, what it keeps, and where it goes back to."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from accel_trainer.checkpoint.format import DamagedError, Files, verify
from accel_trainer.checkpoint.store import Store
from accel_trainer.checkpoint.writer import BackgroundWriter
from accel_trainer.counters import Best
from accel_trainer.errors import RunError
from accel_trainer.files import to_json
from accel_trainer.runtime.devices import Runtime
from accel_trainer.state import TrainState
from accel_trainer.stored import StoredWeights

log = logging.getLogger(__name__)


class Saver:
    """All processes call every method together, so that their counters agree. Process 0 does the writing."""

    def __init__(self, state: TrainState, store: Store, runtime: Runtime, record: dict[str, Any]) -> None:
        """`record` is the content of config.json."""
        self.state, self.store, self.runtime = state, store, runtime
        self.config = runtime.config
        self.writer = BackgroundWriter()
        self._writes = runtime.is_main and not self.config.debug
        self._record = to_json(record)
        self._interval = self.config.checkpoint.seconds
        self._saved_at = time.monotonic()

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
        if not self._writes or not (checkpoint or beaten):
            return

        evaluated, assets, run = state.ema.weights(), state.task.assets(), self.store.run
        validated = {name: value for name, value in (metrics or {}).items() if name.startswith("val/")}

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
            files = {**state.files(state.model.state_dict() if averaged else evaluated), **beside()}
            folders[self.store.folder(counters.step)] = files | ({"ema.safetensors": evaluated} if averaged else {})
        if checkpoint and (counters.step or (run / "last").exists()):
            folders[run / "last"] = {"model.safetensors": evaluated, **beside()}
        self.writer.write(folders)
        self.retain()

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

        def choose() -> Path | None:
            self.writer.wait()
            steps, good = self.store.steps(), before.health.good_step
            return self.store.first_whole(sorted(steps, key=lambda step: (step > good, abs(step - good))))

        folder = self.runtime.on_main(choose)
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
            self.writer.wait()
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
        if self.runtime.on_main(whole):
            return StoredWeights(folder)
        self.state.counters.best, self.state.counters.evaluated_step = Best(), 0
        return None
