"""Where a run keeps its weights and checkpoints; locking, setting aside and retaining. Process 0 alone changes it."""

import errno
import fcntl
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

_CHECKPOINT_NAME = re.compile(r"step-(\d{8}|[1-9]\d{8,})")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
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
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        while not self._try_lock(self._lock):
            if time.monotonic() > deadline:
                raise UsageError(f"Another job is running in {self.path}. Stop it first, or choose another --out.")
            time.sleep(0.1)
        for folder in recover(self.checkpoints) + recover(self.path):
            log.warning("An earlier job ended while writing %s; that partial copy is removed.", folder)

    def _try_lock(self, descriptor: int) -> bool:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Unlike flock, loader workers do not inherit it.
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            log.warning("The file system of %s has no locks, so a second job there would go unnoticed.", self.path)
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
        """Remove all but the newest `keep` and the one that a rollback would go to."""
        steps = self.steps()
        if not isinstance(keep, int) or not steps:
            return
        good = max((step for step in steps if step <= good_step), default=steps[0])
        for step in steps[:-keep]:
            if step != good:
                remove_folder(self.checkpoint(step))

    def remove_after(self, last: int) -> None:
        for step in reversed(self.steps()):
            if step > last:
                remove_folder(self.checkpoint(step))
