"""The crossings in each interval of time, as counts.csv."""

import csv
import io
import itertools
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path

from accel_trainer import UsageError, counted, replace_file
from accel_trainer.common.counts import PARTIAL_ROWS_FILE, count_column
from accel_trainer.tasks.detection.readers.entries import listed
from accel_trainer.tasks.detection.serving.camera_clock import NO_DATE
from accel_trainer.tasks.detection.serving.crossings import Crossing, Line

log = logging.getLogger(__name__)

COUNTS_FILE = "counts.csv"
UNFINISHED_FILE = "counts.unfinished"
WHOLE_INTERVAL = 0.9
SHOWN_TIMES = 5


class CountTable:
    """Intervals lie on the clock, so that 15 minutes begin at a quarter past, whenever the video does."""

    def __init__(self, lines: Sequence[Line], classes: Mapping[int, str], start: datetime, interval: float) -> None:
        """`classes` are those to count, by their labels. `interval` is in seconds."""
        self.totals = Counter[tuple[str, str]]()  # By line and direction.
        self._columns = {
            (line.name, direction, label): count_column(line.name, direction, name)
            for line in lines
            for direction in line.directions
            for label, name in classes.items()
        }
        self._midnight = start.replace(hour=0, minute=0, second=0, microsecond=0)
        self._start = (start - self._midnight).total_seconds()
        self._interval = interval
        self._rows: dict[int, Counter[str]] = defaultdict(Counter)
        self._seconds_watched: dict[int, float] = defaultdict(float)

    def add(self, crossings: Iterable[Crossing]) -> None:
        for seconds, line, direction, label in crossings:
            if column := self._columns.get((line, direction, label)):
                self._rows[self._row_at(seconds)][column] += 1
                self.totals[line, direction] += 1

    def note_watched(self, seconds: float, length: float) -> None:
        """Only an interval with some video gets a row, so that each zero in the table is real."""
        self._seconds_watched[self._row_at(seconds)] += length

    def refuse_replacing_another_day(self, file: Path) -> None:
        """The same videos may be counted again. Counts that begin on another day are of others."""
        if not file.is_file():
            return
        with file.open(errors="replace") as lines:
            day = next(itertools.islice(lines, 1, None), "")[: len("2026-06-01")]
        if day not in ("", str(NO_DATE.date()), str(self._midnight.date())):
            raise UsageError(f"{file} holds counts from {day}, which would be lost. Remove it, or give another --to.")

    def write_unfinished(self, folder: Path) -> None:
        replace_file(folder / UNFINISHED_FILE, self._as_csv())

    def write(self, folder: Path, frame_seconds: float) -> None:
        """`frame_seconds` is the time between two searched frames, by which a row's video may fall short."""
        partial = {
            str(self._time_of(row)): round(seconds / self._interval, 3)
            for row, seconds in sorted(self._seconds_watched.items())
            if seconds + frame_seconds < WHOLE_INTERVAL * self._interval
        }
        replace_file(folder / PARTIAL_ROWS_FILE, json.dumps(partial, indent=1).encode())
        replace_file(folder / COUNTS_FILE, self._as_csv())
        (folder / UNFINISHED_FILE).unlink(missing_ok=True)

        totals = sum(self._rows.values(), Counter[str]())
        shown = [f"{column}: {totals[column]:,}" for column in self._columns.values() if totals[column]]
        log.info("%s in %s%s", counted(totals.total(), "crossing"), COUNTS_FILE, f":{listed(shown)}" if shown else ".")
        if partial:
            shares = [f"{time}: {share:.0%}" for time, share in partial.items()]
            log.warning("These rows count only the part of their time that has video:%s", listed(shares, SHOWN_TIMES))

    def _as_csv(self) -> bytes:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(["time", *self._columns.values()])
        for row in sorted({*self._rows, *self._seconds_watched}):
            counts = self._rows.get(row, Counter())
            writer.writerow([self._time_of(row), *(counts[column] for column in self._columns.values())])
        return text.getvalue().encode()

    def _row_at(self, seconds: float) -> int:
        return int(round(self._start + seconds, 4) // self._interval)

    def _time_of(self, row: int) -> datetime:
        return self._midnight + timedelta(seconds=row * self._interval)
