"""The checkpoints of one run folder: finding, setting aside and retaining them. Process 0 alone uses this."""

import errno
import fcntl
import itertools
import logging
import os
import re
import time
from pathlib import Path

from accel_trainer.checkpoint.storage.folder import recover, remove_folder
from accel_trainer.errors import UsageError
from accel_trainer.io.files import writing

log = logging.getLogger(__name__)

# A job whose launcher was just killed needs a moment to save and leave.
LOCK_WAIT_SECONDS = 5.0


class Store:
    def __init__(self, run: Path) -> None:
        self.run = run
        self.root = run / "checkpoints"
        self.damaged = run / "damaged"
        self._lock: int | None = None

    def lock(self) -> None:
        """Create the run folder and hold it. The kernel frees the lock when its owner ends, however that happens."""
        if self._lock is not None:
            return
        try:
            self.run.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.run / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise UsageError(f"Cannot write in {self.run}: {error.strerror}. Choose another --out.") from None
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        while not self._try_lock(self._lock):
            if time.monotonic() > deadline:
                raise UsageError(f"Another job is running in {self.run}. Stop it first, or choose another --out.")
            time.sleep(0.1)
        for folder in recover(self.root) + recover(self.run):
            log.warning("An earlier job ended while writing %s; that partial copy is removed.", folder)

    def _try_lock(self, descriptor: int) -> bool:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Unlike flock, loader workers do not inherit it.
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            log.warning("The file system of %s has no locks, so a second job there would go unnoticed.", self.run)
        return True

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def folder(self, step: int) -> Path:
        return self.root / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Oldest first. Names decide the order; file times mean nothing after a copy."""
        names = (re.fullmatch(r"step-(\d{8}|[1-9]\d{8,})", path.name) for path in self.root.glob("step-*"))
        return sorted(int(match[1]) for match in names if match)

    @property
    def remedy(self) -> str:
        return (
            "Training will not start from zero over this run. Restore a checkpoint from a copy, or choose another "
            f"--out, with --init-from {self.run} to begin from its weights."
        )

    def set_aside(self, folder: Path, problem: object) -> None:
        names = (folder.name + (f"-{n}" if n > 1 else "") for n in itertools.count(1))
        target = next(self.damaged / name for name in names if not (self.damaged / name).exists())
        with writing(target):
            self.damaged.mkdir(exist_ok=True)
            folder.rename(target)
        log.warning("%s is damaged (%s). It is moved to %s and passed over.", folder, problem, target)

    def retain(self, keep: int | str, good_step: int) -> None:
        """Remove all but the newest `keep` and the one that a rollback would go to."""
        steps = self.steps()
        if isinstance(keep, int) and steps:
            good = max((step for step in steps if step <= good_step), default=steps[0])
            for step in steps[:-keep]:
                if step != good:
                    remove_folder(self.folder(step))

    def remove_after(self, last: int) -> None:
        for step in reversed(self.steps()):
            if step > last:
                remove_folder(self.folder(step))
