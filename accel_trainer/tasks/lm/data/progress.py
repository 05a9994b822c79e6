"""Showing how much of a source has been read."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from accel_trainer.tasks.lm.data.files import Advance, no_progress
from accel_trainer.tasks.lm.data.source import Source

log = logging.getLogger(__name__)

QUIET_BYTES = 2**23  # A source up to this size is not worth lines in the log.


@contextmanager
def show_progress(source: Source, doing: str) -> Iterator[Advance]:
    """A bar on a terminal, and elsewhere a line for each tenth."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(doing, total=source.size)
            yield lambda size: bar.advance(task, size)
    elif source.size is not None and source.size > QUIET_BYTES:
        yield _log_tenths(f"{doing} {source.name}", source.size)
    else:
        yield no_progress


def _log_tenths(title: str, total: int) -> Advance:
    done = 0

    def advance(size: int) -> None:
        nonlocal done
        tenths_before = 10 * done // total
        done += size
        if 10 * done // total > tenths_before:
            log.info("%s: %d%%", title, 100 * done // total)

    return advance
