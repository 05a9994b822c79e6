"""The log, on the screen and in train.log, and the progress bar."""

import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from accel_trainer.io.text import printable

if TYPE_CHECKING:
    from rich.progress import Progress


class Transcript(logging.Handler):
    """Prints each message, and keeps it for train.log, which is opened only when all checks have passed."""

    def __init__(self) -> None:
        super().__init__()
        self.to_stderr = False
        self._path: Path | None = None
        self._unwritten: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        text = printable(("warning: " if record.levelno == logging.WARNING else "") + record.getMessage())
        try:
            if record.levelno < logging.ERROR:  # Errors are shown by whoever ends the process.
                stream = sys.stderr if self.to_stderr else sys.stdout
                encoding = getattr(stream, "encoding", None) or "utf-8"
                print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
        except OSError:
            pass  # A closed terminal or pipe is no reason to lose the run.
        self._unwritten.append(f"{logging.Formatter().formatTime(record, '%Y-%m-%d %H:%M:%S')} {text}\n")
        self.write_to(self._path)

    def write_to(self, path: Path | None) -> None:
        self._path = path
        if path is not None:
            try:
                with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                    file.writelines(self._unwritten)
                self._unwritten.clear()
            except OSError:
                pass  # The lines wait for the next try; a disk that stays full is reported by the next save.


def start_logging(is_main: bool) -> Transcript:
    """Send the package's messages to a new transcript, on process 0 alone."""
    transcript, logger = Transcript(), logging.getLogger("accel_trainer")
    logger.handlers = [transcript if is_main else logging.NullHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    return transcript


class ProgressBar:
    """Drawn on a terminal only."""

    def __init__(self, step: int, total: int) -> None:
        self._progress: Progress | None = None
        if sys.stdout.isatty():
            from rich import progress

            self._progress = progress.Progress(
                progress.BarColumn(bar_width=20),
                progress.MofNCompleteColumn(),
                progress.TextColumn("{task.description}", markup=False),
                transient=True,
                refresh_per_second=4,
            )
            self._task = self._progress.add_task("", total=total, completed=step)
            self._progress.start()

    @property
    def visible(self) -> bool:
        return self._progress is not None

    def show(self, step: int, status: str | None = None) -> None:
        if self._progress is not None:
            self._progress.update(self._task, completed=step, description=status)

    def close(self) -> None:
        if self._progress is not None:
            self._progress.stop()
            self._progress = None
