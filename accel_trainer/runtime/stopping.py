"""Requests to stop: signals, the time limit, the STOP file, the death of the launcher, and data that cannot be read."""

import os
import signal
import sys
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any, Self

from accel_trainer.config.durations import parse_seconds
from accel_trainer.runtime.launch import launcher
from accel_trainer.runtime.runtime import Runtime

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
BY_THE_USER = ("SIGINT", "STOP file")
#: EX_TEMPFAIL: under launch/node.sh, the exit status of a run that any other reason has stopped.
RESTART_STATUS = 75
# One Ctrl-C arrives twice, from the terminal and from the launcher. A later one is the user insisting.
INSIST_AFTER_SECONDS = 2.0


class StopRequests:
    """Notes this process's own reason to stop. The loop asks at points where all processes can stop together."""

    def __init__(self, runtime: Runtime, folder: Path, time_limit: str | None) -> None:
        self.runtime = runtime
        self._file = folder / "STOP"
        self._deadline = time.monotonic() + parse_seconds(time_limit) if time_limit else None
        self._reason: str | None = None
        self._error: Exception | None = None
        self._interrupted_at: float | None = None
        #: Until then there is nothing to save, so Ctrl-C ends the process at once.
        self.is_set_up = False
        #: Until then the time limit waits, or a validation that takes longer would end every start at the same place.
        self.has_advanced = False
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
                if not under_nohup:
                    self._previous_handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._reason = self._reason or signal.Signals(number).name
        if number == signal.SIGINT:
            self._interrupted_at = self._interrupted_at or time.monotonic()
            if not self.is_set_up or time.monotonic() - self._interrupted_at > INSIST_AFTER_SECONDS:
                raise KeyboardInterrupt

    def because_of(self, error: Exception) -> None:
        """Stop for an error that has left the state sound. `accept` raises it, once the state is saved."""
        self._error = self._error or error
        self._reason = self._reason or "error"

    def has_error(self) -> bool:
        """Whether any process has one. All must call this together."""
        return self.runtime.any(self._error is not None)[0]

    def requested_here(self) -> bool:
        if self._reason is None:
            if self._deadline is not None and self.has_advanced and time.monotonic() > self._deadline:
                self._reason = "time limit"
            elif self.runtime.is_main and os.access(self._file, os.F_OK):
                self._reason = "STOP file"
            elif launcher.died():
                self._reason = "launcher died"
        return self._reason is not None

    def requested(self) -> bool:
        """Whether any process wants to stop. All must call this together."""
        return self.runtime.any(self.requested_here())[0]

    def accept(self) -> str:
        """The reason for stopping, now that the state is saved. All must call this together."""
        if self._error is not None:
            raise self._error
        if self.runtime.is_main and not self.runtime.config.debug:
            self._file.unlink(missing_ok=True)
        return next(reason for reason in self.runtime.gather(self._reason) if reason)


def tell_the_launcher(stop_reason: str | None) -> None:
    """Whether the job should be started again. The reason is None if it was not stopped."""
    wants_restart = stop_reason is not None and stop_reason not in BY_THE_USER
    launcher.leave_status(RESTART_STATUS if wants_restart else 0)
    if wants_restart and launcher.status_file():
        sys.exit(RESTART_STATUS)  # After a 0, torchrun would wait for a node that may be gone.


def follow_trainer(worker_id: int) -> None:
    """Make a loader worker end with its trainer, and not of a signal meant for the job, which would spoil the save."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    trainer = os.getppid()

    def watch() -> None:
        while os.getppid() == trainer:
            time.sleep(0.5)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
