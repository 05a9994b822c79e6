"""--checkpoint.mirror: keeping a copy of the run in another store, in the background. Process 0 alone has one."""

import json
import logging
import math
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from accel_trainer.checkpoint.behaviour import Behaviour
from accel_trainer.checkpoint.storage.folder import current
from accel_trainer.checkpoint.storage.run_folder import RunFolder, retained
from accel_trainer.checkpoint.storage.store import Store, opened, staged, steps_in
from accel_trainer.config.durations import parse_seconds
from accel_trainer.config.schema import CheckpointConfig
from accel_trainer.config.tree import differences
from accel_trainer.errors import UsageError
from accel_trainer.io.files import to_json
from accel_trainer.io.ownership import WRITTEN
from accel_trainer.io.statuses import ENDED

log = logging.getLogger(__name__)

MARKER = "mirror.json"  # Says which run the store holds.
LOGS = ("config.json", "metrics.jsonl", "train.log", "report.html", "loss.png")
FIRST_RETRY_SECONDS = 1.0
LONGEST_RETRY_SECONDS = 30.0
ANNOUNCED_AFTER_SECONDS = 5.0
LAST_TRIES = 3  # When the run has ended, and the store answers but the copy fails.
WARNING_SECONDS = 300.0  # Between warnings, while the store keeps failing.


class Mirror:
    """One thread makes the store like the run folder, again and again. So a slow store skips checkpoints."""

    def __init__(self, config: CheckpointConfig, run_folder: RunFolder, store: Store) -> None:
        self.url = str(config.mirror)
        self.config = config
        self.run_folder = run_folder
        self.store = store
        #: After `close`: the error's message, if the store lacks something.
        self.shortfall: str | None = None
        self._marker: dict[str, Any] = {}
        self._is_marked = False
        self._is_started = False
        self._may_hold_parts = True
        self._failures = 0
        self._good_step = 0
        self._abandoned_after: int | None = None
        self._reached = 0  # The furthest update that this run folder is known to have had.
        self._sent: dict[str, tuple[int, int]] = {}  # Each log's size and time, when it was last sent.
        self._changed = threading.Condition()
        self._rounds_asked = 0
        self._rounds_done = 0
        self._closed = False
        self._problem: str | None = None
        self._warned_at = -math.inf

    # For the training thread

    def claim(self, marker: dict[str, Any], names: set[str] | None, earlier_id: str | None) -> None:
        """Claim the mirror before the first update.

        `names` is None if the store is away, and it is then claimed when it is back.
        `earlier_id` is of a run in this folder that ended before it had results, and whose claim this one takes over.
        """
        self._marker = marker
        if names is None:
            return
        try:
            if MARKER not in names:
                with suppress(FileExistsError):
                    self.store.create(MARKER, to_json(marker))
            names = self.store.names()
            if not has_results(names) and self.stored_marker(names)["run_id"] == earlier_id:
                self.store.write(MARKER, to_json(marker))
            self._keep_claim()
        except UsageError:
            raise
        except Exception as error:  # Each store's client has errors of its own.
            log.debug("The mirror is claimed with its first copy: %s", describe(error))

    def check(self, names: set[str], marker: Mapping[str, Any]) -> None:
        """Refuse a store with these `names` unless it is free, or holds the run that `marker` describes."""
        if MARKER not in names:
            if in_the_way := sorted({name.partition("/")[0] for name in names} & set(WRITTEN)):
                raise UsageError(f"{self.url} holds a {in_the_way[0]} that is not a mirror's. Name another place.")
            return
        theirs = self.stored_marker(names)
        if theirs["run_id"] == marker["run_id"]:
            return
        # The same command on a new machine has another id if it found nothing to fetch, or the store was away.
        if self._is_marked or not _takes_the_same_course(theirs, marker, has_results(names)):
            freeing = "" if has_results(names) else f" or, if that run is over, delete its {MARKER} and all beside it"
            raise UsageError(f"{self.url} holds another run than {self.run_folder.path}. Name another place{freeing}.")

    def stored_marker(self, names: set[str]) -> dict[str, Any]:
        """If that file is damaged, the newest checkpoint says as much."""
        with suppress(ValueError, LookupError, TypeError):
            marker = json.loads(self.store.read(MARKER) or b"")
            parts = {"identity": {**marker["identity"]}, "settings": {**marker["settings"]}}
            return {"run_id": marker["run_id"], "behaviour": Behaviour.of(marker.get("behaviour", {})), **parts}
        with suppress(ValueError, LookupError, TypeError):
            newest = self._name(self.run_folder.checkpoint(steps_in(names)[-1]))
            state = json.loads(self.store.read(f"{newest}/state.json") or b"")
            settings = json.loads(self.store.read(f"{newest}/config.json") or b"")
            parts = {"identity": {**state["identity"]}, "settings": {**settings}}
            return {"run_id": state["run_id"], "behaviour": Behaviour(), **parts}
        raise UsageError(f"Which run {self.url} holds cannot be told, as its {MARKER} is damaged. Name another place.")

    def start(self, good_step: int) -> None:
        self._is_started = True
        # A daemon, since a store may never answer.
        threading.Thread(target=self._keep_copying, name="mirror", daemon=True).start()
        self.notify(good_step)

    def notify(self, good_step: int) -> None:
        """The run folder has changed."""
        with self._changed:
            self._good_step = good_step
            self._rounds_asked += 1
            self._changed.notify_all()

    def abandon_after(self, step: int, reached: int) -> None:
        """The run has rolled back to `step`, from the update that it had `reached`."""
        with self._changed:
            self._reached = max(self._reached, reached)
            self._abandoned_after = step if self._abandoned_after is None else min(step, self._abandoned_after)

    def close(self) -> None:
        """Wait until the store has all that the run folder has, for as long as the copy advances."""
        if not self._is_started or self._closed:
            return
        self.notify(self._good_step)
        patience = parse_seconds(self.config.mirror_wait)
        began = time.monotonic()
        last_failure = self._failures + LAST_TRIES
        is_announced = False
        with self._changed:
            while self._rounds_done < self._rounds_asked:
                advanced_at = began if self._failures >= last_failure else max(began, self.store.answered_at)
                if time.monotonic() - advanced_at > patience:
                    break
                if not is_announced and time.monotonic() - began > ANNOUNCED_AFTER_SECONDS:
                    is_announced = True
                    log.info("Waiting for the mirror %s.", self.url)
                self._changed.wait(0.1)
            is_complete = self._rounds_done == self._rounds_asked
            self._closed = True
            self._changed.notify_all()
        if is_complete:
            log.info("  mirror   %s", self.url)
        else:
            self.shortfall = (
                f"The mirror {self.url} is incomplete: {self._problem or f'no answer in {self.config.mirror_wait}'}. "
                f"Keep {self.run_folder.path}: the same command sends the rest."
            )

    # In the background

    def _keep_copying(self) -> None:
        pause = FIRST_RETRY_SECONDS
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._rounds_done < self._rounds_asked)
                if self._closed:
                    return
                asked = self._rounds_asked
            try:
                self._copy()
            except Exception as error:  # Each store's client has errors of its own.
                self._report(error)
                self._pause(pause)
                pause = min(2 * pause, LONGEST_RETRY_SECONDS)
                continue
            if self._problem is not None:
                log.info("The mirror %s is up to date again.", self.url)
            self._problem = None
            self._warned_at = -math.inf
            pause = FIRST_RETRY_SECONDS
            with self._changed:
                self._rounds_done = asked
                self._changed.notify_all()

    def _pause(self, seconds: float) -> None:
        """A new checkpoint, or the end of the run, is worth another try."""
        time.sleep(FIRST_RETRY_SECONDS)
        with self._changed:
            self._changed.wait(seconds - FIRST_RETRY_SECONDS)

    def _report(self, error: Exception) -> None:
        self._problem = describe(error)
        self._failures += 1
        self._may_hold_parts = True
        if time.monotonic() - self._warned_at >= WARNING_SECONDS and not self._closed:
            self._warned_at = time.monotonic()
            log.warning("The mirror %s is behind, and is tried again: %s. Training goes on.", self.url, self._problem)

    def _copy(self) -> None:
        """Best weights and logs go before the checkpoint, so that none there names what the store lacks."""
        run_folder = self.run_folder
        names = self._keep_claim()
        if self._may_hold_parts:
            self.store.abort_unfinished_uploads()
            self._may_hold_parts = False
        summary = run_folder.summary()
        steps = run_folder.steps()
        if not steps:
            return
        newest_there = max(steps_in(names), default=0)
        if newest_there > max(steps[-1], self._reached):
            raise UsageError(f"it holds update {newest_there}, from which this run would go on if started again")
        self._remove_abandoned(names)

        newest = run_folder.checkpoint(steps[-1])
        with opened(newest) as checkpoint:  # Now, since a slow store takes longer over the rest than retention does.
            for folder in (run_folder.best, run_folder.best_test):
                self._upload(folder)
            self._send_files(LOGS)
            self.store.upload(checkpoint, self._name(newest))
        for step in reversed(steps[:-1]):
            self._upload(run_folder.checkpoint(step))
        if summary.get("status") in ENDED:
            self._upload(run_folder.last)
            self._send_files(self._results(summary))
        if summary:
            self.store.write("summary.json", to_json(summary))
        self._retain()

    def _keep_claim(self) -> set[str]:
        """Each round, since the store may have been away at the start, or have been emptied since."""
        names = self.store.names()
        self.check(names, self._marker)
        if MARKER not in names or not self._is_marked:
            self.store.write(MARKER, to_json(self._marker))
            self._is_marked = True
            self._sent = {}
        return names

    def _remove_abandoned(self, names: set[str]) -> None:
        last = self._abandoned_after
        if last is None:
            return
        for step in reversed(steps_in(names, complete=False)):
            if step > last:
                self._remove_checkpoint(step)
        with self._changed:
            if self._abandoned_after == last:
                self._abandoned_after = None

    def _retain(self) -> None:
        names = self.store.names()
        kept = retained(steps_in(names), self.config.keep, self._good_step)
        for step in steps_in(names, complete=False):
            if step not in kept:
                self._remove_checkpoint(step)

    def _remove_checkpoint(self, step: int) -> None:
        name = self._name(self.run_folder.checkpoint(step))
        self.store.remove(staged(name))
        self.store.remove(name)

    def _upload(self, folder: Path) -> None:
        with opened(current(folder)) as files:
            self.store.upload(files, self._name(folder))

    def _name(self, path: Path) -> str:
        return path.relative_to(self.run_folder.path).as_posix()

    def _results(self, summary: Mapping[str, Any]) -> list[str]:
        """The task's pictures, samples and predictions."""
        written = [self.run_folder.path / name for name in self.run_folder.task_names]
        files = [file for path in written for file in (path, *path.rglob("*"))]
        return [*summary.get("exhibits", ()), *map(self._name, files)]

    def _send_files(self, names: tuple[str, ...] | list[str]) -> None:
        for name in names:
            path = self.run_folder.path / name
            if not path.is_file():
                continue
            status = path.stat()
            version = (status.st_size, status.st_mtime_ns)
            if self._sent.get(name) != version:
                self.store.write(name, path.read_bytes())
                self._sent[name] = version


def has_results(names: set[str]) -> bool:
    """A run that never got past its first checkpoint is not worth keeping, and its mended command may differ."""
    return any(steps_in(names)) or "best/manifest.json" in names


def describe(error: BaseException) -> str:
    first_line = str(error).partition("\n")[0].rstrip(".")
    return first_line[:200] if isinstance(error, UsageError) else f"{type(error).__name__}: {first_line[:200]}"


def _takes_the_same_course(theirs: Mapping[str, Any], ours: Mapping[str, Any], has_results: bool) -> bool:
    """Whether two markers are of one run.

    Without results the first weights do not count, since a script may draw new ones each time.
    """
    if any(differences(theirs[part], ours[part]) for part in ("identity", "settings")):
        return False
    stored, now = theirs["behaviour"], Behaviour.of(ours["behaviour"])
    if has_results:
        stored, now = replace(stored, loss=stored.first_loss), replace(now, loss=now.first_loss)
    return not any(
        compare(now)
        for compare in (stored.other_data, stored.other_code, stored.other_optimizer, stored.other_schedule)
    )
