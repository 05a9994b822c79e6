"""A failure on one process ends them all, and is shown once."""

import contextlib
import json
import os
import re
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
from accel_trainer.io.text import printable
from accel_trainer.runtime import launcher
from accel_trainer.runtime.runtime import Runtime

POLL_SECONDS = 0.5
PATIENCE_SECONDS = 3.0
# How long a process whose launcher has died may take to reach the end of an update and save.
ORPHAN_GRACE_SECONDS = 60.0
_BROKEN = re.compile(r"gloo/transport|Gloo connectFullMesh|NCCL (communicator was aborted|error)")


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
        if rank is not None and (isinstance(error, dist.DistError) or _BROKEN.search(str(error))):
            return cls.lost(
                rank, "another process", str(error).partition("\n")[0].partition(". ")[0].rpartition("] ")[2]
            )
        where = "" if rank is None else f"Process {rank} failed:\n"
        return cls("failed", f"{type(error).__name__}: {error}", where + "".join(traceback.format_exception(error)), 1)

    @classmethod
    def lost(cls, rank: int, whom: str, cause: str) -> Self:
        reason = f"Process {rank} lost contact with {whom} ({cause})."
        advice = "The same command resumes from the last checkpoint, on any number of processes."
        return cls("failed", reason, f"error: {reason} {advice} --timeout sets how long to wait.", 1)


class FailureWatch:
    """Around a run. On one process an exception is recorded and passes through.

    On several, the first to fail posts the failure in the process group's store and prints it. The rest learn of it
    through a broken collective or, if they are stuck in one, through a thread that watches the store. All then leave
    by os._exit, because tearing down a broken process group can hang.

    That thread also keeps a heartbeat in the store and listens to the next process's, so that a machine which goes
    silent is noticed even in a wait without a timeout.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.record: Callable[[Failure], None] = lambda failure: None
        self._store = dist.distributed_c10d._get_default_store() if runtime.world_size > 1 else None
        self._key = "accel_trainer/failure"
        self._done = threading.Event()
        self._first: Failure | None = None
        self._heard = 0  # The next process's latest beat.
        self._listener = threading.Thread(target=self._listen, name="heartbeat", daemon=True)
        self._leaving = threading.Lock()
        self._thread = threading.Thread(target=self._watch, name="failure-watch", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        self._listener.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is not None and self._store is not None:
            self._leave(self._first or self._post(Failure.of(error, self.runtime.rank)))
        self._done.set()
        self._thread.join()
        self._listener.join(PATIENCE_SECONDS)
        if error is not None:
            self.record(failure := Failure.of(error))
            launcher.leave_status(failure.exit_status)

    def _post(self, own: Failure) -> Failure:
        """The first failure of any process. If that is `own`, it is printed."""
        posted, store = json.dumps([self.runtime.rank, asdict(own)]), self._store
        first = _briefly(
            lambda: store is not None and self._acknowledge(store, store.compare_set(self._key, "", posted).decode())
        )
        if first in (None, posted):  # None: the store went with a process or launcher that was killed.
            print(printable(own.details), file=sys.stderr, flush=True)
        return self._first or own

    def _acknowledge(self, store: dist.Store, posted: str) -> str:
        if self._first is None:
            self._first = Failure(**json.loads(posted)[1])
            store.add(f"{self._key}/seen", 1)
        return posted

    def _listen(self) -> None:
        """On a thread of its own, because a store on a frozen machine never answers."""
        store, rank, size = self._store, self.runtime.rank, self.runtime.world_size
        with contextlib.suppress(RuntimeError):
            while store is not None and not self._done.wait(POLL_SECONDS):
                store.add(f"{self._key}/beat/{rank}", 1)
                self._heard = store.add(f"{self._key}/beat/{(rank + 1) % size}", 0)
                if store.check([self._key]):
                    self._acknowledge(store, store.get(self._key).decode())

    def _watch(self) -> None:
        runtime, orphaned_for, silent_for, heard = self.runtime, 0.0, 0.0, self._heard
        while not self._done.wait(POLL_SECONDS):
            # Counted in this thread's turns, so that a job that was suspended as a whole is not taken for dead.
            silent_for, heard = (silent_for + POLL_SECONDS) * (heard == self._heard), self._heard
            if launcher.died():
                orphaned_for += POLL_SECONDS
                if orphaned_for > ORPHAN_GRACE_SECONDS:
                    self._leave(Failure("preempted", "launcher died", "The last checkpoint stands.", 1))
            elif self._first is not None and not self._done.wait(PATIENCE_SECONDS):
                self._leave(self._first)
            elif self._store is not None and silent_for > runtime.timeout:
                whom = f"process {(runtime.rank + 1) % runtime.world_size}"
                self._leave(self._post(Failure.lost(runtime.rank, whom, f"no answer for {runtime.config.timeout}")))

    def _leave(self, failure: Failure) -> NoReturn:
        self._leaving.acquire()  # Whichever thread comes second waits here for the end.
        try:
            self.record(failure)
            launcher.leave_status(failure.exit_status)
            sys.stdout.flush()
            # Process 0 may be hosting the store. And once one process leaves, the launcher ends those yet to print.
            _briefly(self._wait_until_seen if self.runtime.is_main else lambda: time.sleep(POLL_SECONDS))
        finally:
            os._exit(failure.exit_status)

    def _wait_until_seen(self) -> None:
        while self._store is not None and self._store.add(f"{self._key}/seen", 0) < self.runtime.world_size:
            time.sleep(0.05)


def _briefly(ask: Callable[[], object]) -> object:
    """The store's answer, or None if it is gone or does not answer soon."""
    answer: list[object] = [None]

    def run() -> None:
        with contextlib.suppress(RuntimeError):
            answer[0] = ask()

    (thread := threading.Thread(target=run, daemon=True)).start()
    thread.join(PATIENCE_SECONDS)
    return answer[0]
