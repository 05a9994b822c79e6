"""A failure on one process ends them all, and is shown once."""

import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass
from types import TracebackType
from typing import NoReturn, Self

import torch.distributed as dist

from accel_trainer.errors import DivergedError, RunError
from accel_trainer.runtime import launcher
from accel_trainer.runtime.devices import Runtime
from accel_trainer.text import printable

POLL_SECONDS = 0.5
PATIENCE_SECONDS = 3.0
# How long a process whose launcher has died may take to reach the end of an update and save.
ORPHAN_GRACE_SECONDS = 60.0


@dataclass
class Failure:
    status: str
    reason: str
    details: str
    exit_status: int

    @classmethod
    def of(cls, error: BaseException, rank: int | None = None) -> Self:
        if isinstance(error, RunError):
            status = "diverged" if isinstance(error, DivergedError) else "failed"
            return cls(status, str(error), f"error: {error}", error.exit_status)
        if isinstance(error, KeyboardInterrupt):
            return cls("preempted", "SIGINT", "Interrupted again; the last checkpoint stands.", 130)
        where = "" if rank is None else f"Process {rank} failed:\n"
        return cls("failed", f"{type(error).__name__}: {error}", where + "".join(traceback.format_exception(error)), 1)


class FailureWatch:
    """Around a run. On one process an exception is recorded and passes through.

    On several, the first to fail posts the failure in the process group's store and prints it. The rest learn of it
    through a broken collective or, if they are stuck in one, through a thread that watches the store. All then leave
    by os._exit, because tearing down a broken process group can hang.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.record: Callable[[Failure], None] = lambda failure: None
        self._store = dist.distributed_c10d._get_default_store() if runtime.world_size > 1 else None
        self._key = f"accel_trainer/failure/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._done = threading.Event()
        self._first: Failure | None = None
        self._store_gone = False
        self._thread = threading.Thread(target=self._watch, name="failure-watch", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._done.set()
        self._thread.join()
        if error is not None and self._store is None:
            self.record(Failure.of(error))
        elif error is not None and self._store is not None:
            self._leave(self._first or self._post(self._store, Failure.of(error, self.runtime.rank)))

    def _post(self, store: dist.Store, own: Failure) -> Failure:
        """The first failure of any process. If that is `own`, it is printed."""
        posted = json.dumps([self.runtime.rank, asdict(own)])
        try:
            first = store.compare_set(self._key, "", posted).decode()
        except RuntimeError:  # The store went with a process or launcher that was killed.
            print(printable(f"Process {self.runtime.rank} lost the others: {own.reason}"), file=sys.stderr, flush=True)
            return own
        if first == posted:
            print(printable(own.details), file=sys.stderr, flush=True)
        return self._acknowledge(store, first)

    def _acknowledge(self, store: dist.Store, posted: str) -> Failure:
        self._first = Failure(**json.loads(posted)[1])
        store.add(f"{self._key}/seen", 1)
        return self._first

    def _watch(self) -> None:
        orphaned_for = 0.0
        while not self._done.wait(POLL_SECONDS):
            if launcher.died():
                orphaned_for += POLL_SECONDS
                if orphaned_for > ORPHAN_GRACE_SECONDS:
                    self._leave(Failure("preempted", "launcher died", "The last checkpoint stands.", 1))
            elif (failure := self._posted()) and not self._done.wait(PATIENCE_SECONDS):
                self._leave(failure)

    def _posted(self) -> Failure | None:
        try:
            if self._store is not None and not self._store_gone and self._store.check([self._key]):
                return self._acknowledge(self._store, self._store.get(self._key).decode())
        except RuntimeError:
            self._store_gone = True  # The next collective will say so.
        return None

    def _leave(self, failure: Failure) -> NoReturn:
        try:
            self.record(failure)
            sys.stdout.flush()
            # Process 0 may be hosting the store. And once one process leaves, the launcher ends those yet to print.
            deadline = time.monotonic() + (PATIENCE_SECONDS if self.runtime.is_main else POLL_SECONDS)
            while self._store is not None and time.monotonic() < deadline:
                if self.runtime.is_main and self._store.add(f"{self._key}/seen", 0) >= self.runtime.world_size:
                    break
                time.sleep(0.05)
        finally:
            os._exit(failure.exit_status)
