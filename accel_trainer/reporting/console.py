"""The log, on the screen and in train.log, and the progress bar."""

import logging
import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from accel_trainer.config.secrets import masked_text
from accel_trainer.io.display import width_of, wrapped
from accel_trainer.io.text import printable
from accel_trainer.reporting.warnings import PREFIX, Warnings

log = logging.getLogger(__name__)

# A job log gets a line of progress this often at most; metrics.jsonl has every row.
LINE_SECONDS = 5.0


class _Forgiving:
    """A stream on which writing never fails."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            return self._stream.write(text)
        except OSError:
            self._give_up()
            return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            self._give_up()

    def _give_up(self) -> None:
        """Send the stream to the null device, or the flush at exit would fail too and change the exit status."""
        with suppress(OSError), Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def forgiving_console() -> Iterator[None]:
    """A closed terminal or pipe is no reason to lose a run, whoever prints to it."""
    stdout: Any = sys.stdout and _Forgiving(sys.stdout)
    stderr: Any = sys.stderr and _Forgiving(sys.stderr)
    with redirect_stdout(stdout), redirect_stderr(stderr):
        yield


class Transcript(logging.Handler):
    """Prints each message, and keeps it for train.log, which is opened only when all checks have passed.

    Details, which are logged at the level DEBUG, go to the file alone unless `shows_details` is set.
    """

    def __init__(self, to_stderr: bool) -> None:
        super().__init__()
        self.shows_details = False
        self.secrets: dict[str, str] = {}
        self._to_stderr = to_stderr
        self._width = width_of(self._stream)  # Now, because the progress bar stands in for the stream.
        self._warnings = Warnings()
        self._path: Path | None = None
        self._unwritten: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        text = printable(masked_text(record.getMessage(), self.secrets))
        if record.levelno == logging.WARNING:
            self._warnings.add(text)
            text = PREFIX + text
        lowest_shown = logging.DEBUG if self.shows_details else logging.INFO
        if lowest_shown <= record.levelno < logging.ERROR:  # Errors are shown by whoever ends the process.
            self._print(text)
        stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.created))
        self._unwritten.append(f"{stamp} {text}\n")
        self.write_to(self._path)

    def repeat_warnings(self) -> None:
        """Repeat the warnings on the screen alone, from which they may have scrolled."""
        if lines := self._warnings.lines():
            self._print("\n".join(["Warnings from above:", *(f"  - {line}" for line in lines)]))

    @property
    def _stream(self) -> TextIO:
        return sys.stderr if self._to_stderr else sys.stdout

    def _print(self, text: str) -> None:
        stream = self._stream
        text = wrapped(text, self._width)
        encoding = getattr(stream, "encoding", None) or "utf-8"
        with suppress(OSError):  # A closed terminal or pipe is no reason to lose the run.
            print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)

    def write_to(self, path: Path | None) -> None:
        self._path = path
        if path is None:
            return
        # After an error the lines wait for the next try; a disk that stays full is reported by the next save.
        with suppress(OSError):
            with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(self._unwritten)
            self._unwritten.clear()


def start_logging(is_main: bool, to_stderr: bool = False) -> Transcript:
    """Send the package's messages to a new transcript, on process 0 alone."""
    transcript = Transcript(to_stderr)
    logger = logging.getLogger("accel_trainer")
    logger.handlers = [transcript if is_main else logging.NullHandler()]
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    return transcript


class ProgressDisplay:
    """A bar on a terminal, once it is started, and otherwise a line in the log now and then."""

    def __init__(self, total_steps: int) -> None:
        self._total_steps = total_steps
        self._bar: Any = None
        self._bar_task: Any = None
        self._logged_at = -math.inf

    def start(self, step: int) -> None:
        if not sys.stdout.isatty():
            return
        from rich import progress

        self._bar = progress.Progress(
            progress.BarColumn(bar_width=20),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}", markup=False),
            transient=True,
            refresh_per_second=4,
        )
        self._bar_task = self._bar.add_task("", total=self._total_steps, completed=step)
        self._bar.start()

    def advance_to(self, step: int) -> None:
        if self._bar is not None:
            self._bar.update(self._bar_task, completed=step)

    def show(self, step: int, status: str) -> None:
        if self._bar is not None:
            self._bar.update(self._bar_task, description=status)
        elif time.perf_counter() - self._logged_at >= LINE_SECONDS or step == self._total_steps:
            self._logged_at = time.perf_counter()
            log.info("update %d/%d  %s", step, self._total_steps, status)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None
