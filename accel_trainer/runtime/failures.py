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
        self._leaving = threading.Lock()
        self._thread = threading.Thread(target=self._watch, name="failure-watch", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._done.set()
        if error is None:
            self._thread.join()
        elif self._store is None:
            self.record(Failure.of(error))
        else:
            self._leave(self._post(self._store, Failure.of(error, self.runtime.rank)))

    def _post(self, store: dist.Store, own: Failure) -> Failure:
        posted = json.dumps([self.runtime.rank, asdict(own)])
        try:
            first = store.compare_set(self._key, "", posted).decode()
        except RuntimeError:  # The store went with the process or launcher that failed first.
            first, own.details = posted, f"Process {self.runtime.rank} lost the others: {own.reason.splitlines()[0]}"
        if first == posted:
            print(printable(own.details), file=sys.stderr, flush=True)
        else:
            time.sleep(POLL_SECONDS)  # Leaving makes the launcher end the first, which may not have printed yet.
        return Failure(**json.loads(first)[1])

    def _watch(self) -> None:
        orphaned_for = 0.0
        while not self._done.wait(POLL_SECONDS):
            if launcher.died():
                orphaned_for += POLL_SECONDS
                if orphaned_for > ORPHAN_GRACE_SECONDS:
                    self._leave(Failure("preempted", "launcher died", "The last checkpoint stands.", 1))
            elif (failure := self._posted()) and not self._done.wait(3):
                self._leave(failure)

    def _posted(self) -> Failure | None:
        try:
            if self._store is not None and self._store.check([self._key]):
                return Failure(**json.loads(self._store.get(self._key))[1])
        except RuntimeError:
            self._done.wait()  # The store is gone, and the next collective will say so.
        return None

    def _leave(self, failure: Failure) -> NoReturn:
        with self._leaving:
            try:
                self.record(failure)
                sys.stdout.flush()
            finally:
                os._exit(failure.exit_status)
