"""Where a run keeps its weights and checkpoints; locking, setting aside and retaining. Process 0 alone changes it."""

import contextlib
import errno
import fcntl
import logging
import os
import platform
import re
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import psutil

from accel_trainer.checkpoint.storage.folder import current, recover, remove_folder
from accel_trainer.errors import TransientError, UsageError
from accel_trainer.io.files import read_json, writing
from accel_trainer.io.statuses import CONCLUDED

log = logging.getLogger(__name__)

# A job whose launcher was just killed needs a moment to save and leave.
LOCK_WAIT_SECONDS = 5.0
# For a holder that is not a process of this machine. NFS keeps a dead machine's locks for up to 90 s.
FOREIGN_LOCK_WAIT_SECONDS = 120.0

_CHECKPOINT_NAME = re.compile(r"step-(\d{8}|[1-9]\d{8,})")


class RunFolder:
    def __init__(self, path: Path, task_names: Collection[str] = ()) -> None:
        """`task_names` are the task's `written_names`."""
        self.path = path
        self.task_names = task_names
        self.checkpoints = path / "checkpoints"
        self.best = path / "best"
        self.best_test = path / "best_test"
        self.last = path / "last"
        self.damaged = path / "damaged"
        self._lock: int | None = None

    def lock(self) -> None:
        """Create the run folder and hold it. The kernel frees the lock when its owner ends, however that happens."""
        if self._lock is not None:
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise UsageError(f"Cannot write in {self.path}: {error.strerror}. Choose another --out.") from None
        self._wait_for_lock(self._lock)
        for folder in recover(self.checkpoints) + recover(self.path):
            log.warning("An earlier job ended while writing %s; that partial copy is removed.", folder)

    def _wait_for_lock(self, descriptor: int) -> None:
        locked = self._locks_within(descriptor, LOCK_WAIT_SECONDS)
        if not locked and not _is_alive_here(os.pread(descriptor, 1024, 0).decode(errors="replace")):
            log.warning("%s is locked by a job that may be dead. Waiting %g s.", self.path, FOREIGN_LOCK_WAIT_SECONDS)
            locked = self._locks_within(descriptor, FOREIGN_LOCK_WAIT_SECONDS)
        if not locked:
            raise TransientError(f"Another job is running in {self.path}. Stop it first, or choose another --out.")

    def is_locked(self) -> bool:
        """Whether it is locked by a job that is running on this machine."""
        try:
            with (self.path / ".lock").open("r+b") as file:
                return not try_lock(file.fileno(), self.path) and _is_alive_here(
                    file.read(1024).decode(errors="replace")
                )
        except OSError:
            return False

    def sign(self) -> None:
        """Say in the lock's file who holds it, so that a second job on this machine need not wait for long."""
        if self._lock is not None:
            with contextlib.suppress(OSError):
                os.ftruncate(self._lock, 0)
                os.pwrite(self._lock, f"{platform.node()} {os.getpid()}".encode(), 0)

    def _locks_within(self, descriptor: int, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not try_lock(descriptor, self.path):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
        return True

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Oldest first. Names decide the order; file times mean nothing after a copy."""
        matches = [_CHECKPOINT_NAME.fullmatch(path.name) for path in self.checkpoints.glob("step-*")]
        return sorted(int(match[1]) for match in matches if match)

    def summary(self) -> dict[str, Any]:
        """The run's summary, which is empty if it is missing or damaged."""
        try:
            return read_json(self.path / "summary.json")
        except UsageError:
            return {}

    def missing_result(self) -> Path | None:
        """best/ or last/, if the summary says that the result is there, and it is not."""
        summary = self.summary()
        if summary.get("best_step") is not None:
            result = self.best
        elif summary.get("status") in CONCLUDED:
            result = self.last
        else:
            return None
        return None if current(result).exists() else result

    @property
    def remedy(self) -> str:
        return (
            "Training will not start from zero over this run. Restore a checkpoint from a copy, or choose another "
            f"--out, with --init-from {self.path} to begin from its weights."
        )

    def set_aside(self, folder: Path, damage: str) -> None:
        target = self.damaged / folder.name
        copies = 1
        while target.exists():
            copies += 1
            target = self.damaged / f"{folder.name}-{copies}"
        with writing(target):
            self.damaged.mkdir(exist_ok=True)
            folder.rename(target)
        log.warning("%s is damaged (%s). It is moved to %s and passed over.", folder, damage, target)

    def retain(self, keep: int | str, good_step: int) -> None:
        steps = self.steps()
        kept = retained(steps, keep, good_step)
        for step in steps:
            if step not in kept:
                remove_folder(self.checkpoint(step))

    def remove_after(self, last: int) -> None:
        for step in reversed(self.steps()):
            if step > last:
                remove_folder(self.checkpoint(step))


def retained(steps: list[int], keep: int | str, good_step: int) -> set[int]:
    """The `steps` to keep, oldest first: the newest `keep`, and the one that a rollback would go to."""
    if not isinstance(keep, int) or not steps:
        return set(steps)
    good = max((step for step in steps if step <= good_step), default=steps[0])
    return {good, *steps[-keep:]}


def _is_alive_here(holder: str) -> bool:
    machine, _, process = holder.rpartition(" ")
    return machine == platform.node() and process.isdecimal() and psutil.pid_exists(int(process))


def try_lock(descriptor: int, path: Path) -> bool:
    """Lock an open file, unless another process has. The lock ends with this process."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Unlike flock, loader workers do not inherit it.
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        log.warning("The file system of %s has no locks, so a second job there would go unnoticed.", path)
    return True
