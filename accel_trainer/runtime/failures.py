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

import torch
import torch.distributed as dist

from accel_trainer.config.secrets import masked_text
from accel_trainer.config.validation import given_secrets
from accel_trainer.errors import INTERRUPTED_STATUS, DivergedError, RunError
from accel_trainer.io.text import printable
from accel_trainer.runtime import compat
from accel_trainer.runtime.launch import launcher
from accel_trainer.runtime.runtime import Runtime

POLL_SECONDS = 0.5
PATIENCE_SECONDS = 3.0
# How long a process whose launcher has died may take to reach the end of an update and save.
ORPHAN_GRACE_SECONDS = 60.0

_BROKEN_CONNECTION = re.compile(r"gloo/transport|Gloo connectFullMesh|NCCL communicator was aborted")
# Keys in the process group's store.
_FIRST_FAILURE = "accel_trainer/failure"
_SEEN_BY = "accel_trainer/failure/seen"
_HEARTBEAT = "accel_trainer/heartbeat/{rank}"


@dataclass
class Failure:
    status: str  # For summary.json, as is the reason.
    reason: str
    details: str  # What is printed.
    exit_status: int = 1

    @classmethod
    def of(cls, error: BaseException, rank: int | None = None) -> Self:
        """`rank` is given if there are other processes."""
        if isinstance(error, RunError):
            status = "diverged" if isinstance(error, DivergedError) else "failed"
            return cls(status, str(error), f"error: {error}", error.exit_status)
        if isinstance(error, KeyboardInterrupt):
            return cls("preempted", "SIGINT", "Interrupted; any earlier checkpoint stands.", INTERRUPTED_STATUS)
        details = "".join(traceback.format_exception(error))
        if rank is not None:
            if "NCCL error" in str(error):  # Its cause, such as a full /dev/shm, is on the later lines.
                return cls("failed", f"Process {rank}: {error}", f"error: Process {rank}: {error}")
            if isinstance(error, dist.DistError) or _BROKEN_CONNECTION.search(str(error)):
                return cls.lost_contact(rank, "another process", _first_sentence(error))
            details = f"Process {rank} failed:\n{details}"
        return cls("failed", f"{type(error).__name__}: {error}", details)

    @classmethod
    def lost_contact(cls, rank: int, whom: str, cause: str) -> Self:
        reason = f"Process {rank} lost contact with {whom} ({cause})."
        advice = "The same command resumes from the last checkpoint, on any number of processes."
        return cls("failed", reason, f"error: {reason} {advice} --timeout sets how long to wait.")


def _first_sentence(error: BaseException) -> str:
    """An error's first sentence, without the `[file:line] ` that torch puts before it."""
    first_line = str(error).partition("\n")[0]
    sentence = first_line.partition(". ")[0]
    return sentence.rpartition("] ")[2]


class DeviceProgress:
    """Whether a GPU still gets through its work. The process that feeds a hung one is alive and well."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.default_stream(device) if device.type == "cuda" else None
        self._marker: torch.cuda.Event | None = None

    def has_advanced(self) -> bool:
        """Whether it has finished all that it had been given when this last said yes."""
        if self._stream is None:
            return True
        if self._marker is not None and not self._marker.query():
            return False
        self._marker = self._stream.record_event()
        return True


class FailureWatch:
    """Around a run. On one process an exception is recorded and passes through.

    On several, the first to fail posts the failure in the process group's store and prints it. The rest learn of it
    through a broken collective or, if they are stuck in one, through a thread that watches the store. All then leave
    by os._exit, because tearing down a broken process group can hang.

    Each also keeps a heartbeat in the store and listens to the next process's, so that a machine which goes silent is
    noticed even in a wait without a timeout. A process whose GPU hangs goes silent too.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.record: Callable[[Failure], None] = lambda failure: None
        self._store = compat.default_store() if runtime.world_size > 1 else None
        self._neighbour = (runtime.rank + 1) % runtime.world_size
        self._neighbours_beats = 0
        self._first_failure: Failure | None = None
        self._done = threading.Event()
        self._leaving = threading.Lock()
        # Two threads, because the one that asks the store never returns if the store's machine is frozen.
        self._listener = threading.Thread(target=self._listen, name="heartbeat", daemon=True)
        self._watcher = threading.Thread(target=self._watch, name="failure-watch", daemon=True)

    def __enter__(self) -> Self:
        self._watcher.start()
        self._listener.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is not None and self._store is not None:
            self._leave(self._first_failure or self._post(Failure.of(error, self.runtime.rank)))
        self._done.set()
        self._watcher.join()
        self._listener.join(PATIENCE_SECONDS)
        if error is not None:
            failure = Failure.of(error)
            self.record(failure)
            launcher.leave_status(failure.exit_status)

    def _post(self, own: Failure) -> Failure:
        """The first failure of any process. If that is `own`, it is printed."""
        store = self._store
        assert store is not None
        posted = json.dumps({"rank": self.runtime.rank, "failure": asdict(own)})

        def post_unless_another_has() -> str:
            first = store.compare_set(_FIRST_FAILURE, "", posted).decode()
            self._acknowledge(store, first)
            return first

        first = _ask_briefly(post_unless_another_has)
        if first in (None, posted):  # None: the store went with a process or launcher that was killed.
            secrets = given_secrets(self.runtime.config)
            print(printable(masked_text(own.details, secrets)), file=sys.stderr, flush=True)
        return self._first_failure or own

    def _acknowledge(self, store: dist.Store, posted: str) -> None:
        if self._first_failure is None:
            self._first_failure = Failure(**json.loads(posted)["failure"])
            store.add(_SEEN_BY, 1)

    def _listen(self) -> None:
        store = self._store
        if store is None:
            return
        progress = DeviceProgress(self.runtime.device)
        with contextlib.suppress(RuntimeError):
            while not self._done.wait(POLL_SECONDS):
                if progress.has_advanced():
                    store.add(_HEARTBEAT.format(rank=self.runtime.rank), 1)
                self._neighbours_beats = store.add(_HEARTBEAT.format(rank=self._neighbour), 0)
                if store.check([_FIRST_FAILURE]):
                    self._acknowledge(store, store.get(_FIRST_FAILURE).decode())

    def _watch(self) -> None:
        # Counted in this thread's turns, so that a job that was suspended as a whole is not taken for dead.
        orphaned_for = 0.0
        silent_for = 0.0
        beats = self._neighbours_beats
        while not self._done.wait(POLL_SECONDS):
            silent_for += POLL_SECONDS
            if beats != self._neighbours_beats:
                beats = self._neighbours_beats
                silent_for = 0.0

            if launcher.died():
                orphaned_for += POLL_SECONDS
                if orphaned_for > ORPHAN_GRACE_SECONDS:
                    self._leave(Failure("preempted", "launcher died", "The last checkpoint stands."))
            elif self._first_failure is not None and not self._done.wait(PATIENCE_SECONDS):
                self._leave(self._first_failure)
            elif self._store is not None and silent_for > self.runtime.timeout:
                cause = f"no answer for {self.runtime.config.timeout}"
                lost = Failure.lost_contact(self.runtime.rank, f"process {self._neighbour}", cause)
                self._leave(self._post(lost))

    def _leave(self, failure: Failure) -> NoReturn:
        self._leaving.acquire()  # Whichever thread comes second waits here for the end.
        try:
            self.record(failure)
            launcher.leave_status(failure.exit_status)
            sys.stdout.flush()
            # Process 0 may be hosting the store. And once one process leaves, the launcher ends those yet to print.
            if self.runtime.is_main:
                _ask_briefly(self._wait_until_all_have_seen)
            else:
                time.sleep(POLL_SECONDS)
        finally:
            os._exit(failure.exit_status)

    def _wait_until_all_have_seen(self) -> None:
        while self._store is not None and self._store.add(_SEEN_BY, 0) < self.runtime.world_size:
            time.sleep(0.05)


def _ask_briefly(ask: Callable[[], object]) -> object:
    """The store's answer, or None if it is gone or does not answer soon."""
    answer: object = None

    def run() -> None:
        nonlocal answer
        with contextlib.suppress(RuntimeError):
            answer = ask()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(PATIENCE_SECONDS)
    return answer
