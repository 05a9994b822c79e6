"""Faults that may pass, of a network or a file system: telling them from mistakes, and trying again."""

import errno
import logging
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypeVar

from accel_trainer.errors import RunError, TransientError, UsageError

log = logging.getLogger(__name__)
T = TypeVar("T")

WAIT_SECONDS = (1.0, 4.0, 15.0)  # Before each further try.
PASSING_ERRNOS = (
    *(errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ENOTCONN),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH),
)
#: HTTP clients' classes for a connection that failed, by name, so that none of those libraries need be imported.
CONNECTION_ERRORS = {"ConnectionError", "TimeoutError", "TransportError", "ClientConnectionError", "Timeout"}
TOO_MANY_REQUESTS = 429
FIRST_SERVER_ERROR = 500


def may_pass(error: BaseException | None) -> bool:
    """Whether the same call could succeed later. Libraries wrap errors, so its causes count too."""
    while error is not None:
        classes = {kind.__name__ for kind in type(error).__mro__}
        if "OfflineModeIsEnabled" in classes:  # The hub's client takes that for a connection error.
            return False
        if classes & CONNECTION_ERRORS or (isinstance(error, OSError) and error.errno in PASSING_ERRNOS):
            return True
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(status, int):
            return status == TOO_MANY_REQUESTS or status >= FIRST_SERVER_ERROR
        error = error.__cause__ or error.__context__
    return False


def read_error(cause: BaseException, message: str) -> RunError:
    """What to raise when reading something has failed: the user's mistake, unless `cause` may pass."""
    if may_pass(cause):
        return TransientError(f"{message.rstrip('.')}. This may pass: run the same command again.")
    return UsageError(message)


def retried(function: Callable[[], T]) -> T:
    """Call it again after each TransientError, a few times."""
    for seconds in WAIT_SECONDS:
        try:
            return function()
        except TransientError as error:
            _wait(seconds, error)
    return function()


def resumed(read: Callable[[], Iterator[T]], skip: int = 0) -> Iterator[T]:
    """What `read` gives after its first `skip` items. After a TransientError it is read again, up to the same place."""
    waits = list(WAIT_SECONDS)
    while True:
        try:
            for item in islice(read(), skip, None):
                yield item
                skip += 1
                waits = list(WAIT_SECONDS)
            return
        except TransientError as error:
            if not waits:
                raise
            _wait(waits.pop(0), error)


def _wait(seconds: float, error: TransientError) -> None:
    log.warning("Trying again in %g s: %s.", seconds, str(error).partition(". This may pass")[0])
    time.sleep(seconds)
