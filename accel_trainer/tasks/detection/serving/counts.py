"""One camera's videos on one clock, and their crossings as counts.csv."""

import csv
import io
import itertools
import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path

from accel_trainer import UsageError, counted, replace_file
from accel_trainer.common.counts import PARTIAL_ROWS_FILE, count_column
from accel_trainer.common.names import natural_order
from accel_trainer.tasks.detection.readers.entries import listed
from accel_trainer.tasks.detection.serving.crossings import Crossing, Line
from accel_trainer.tasks.detection.serving.video_files import Video

log = logging.getLogger(__name__)

COUNTS_FILE = "counts.csv"
UNFINISHED_FILE = "counts.unfinished"
NO_DATE = datetime(1970, 1, 1)
_DATE = r"(?<!\d)(20\d\d)[-_./]?(\d\d)[-_./]?(\d\d)"
#: The first is as in 2026-06-01/channel1/08.15.00, and the second as in 20260601_081500 and 2026-06-01 at 08-15 AM.
_TIMES = (
    re.compile(_DATE + r"/(?:.*/)?(\d\d)[-_.:](\d\d)[-_.:](\d\d)()"),
    re.compile(_DATE + r"(?:[-_ T/]| at )?(\d\d)[-_.:h/]?(\d\d)(?:[-_.:m/]?(\d\d))?(?: ?([AP])M)?"),
)
_FOUR_DIGITS = re.compile(_DATE + r"\D(\d{4})(?!\d)")
#: Recorders repeat a moment at the start of the next file. Files that share more are of different cameras.
MOST_OVERLAP_SECONDS = 5.0
WHOLE_INTERVAL = 0.9
SHOWN_TIMES = 5


# When each video begins


class CameraClock:
    """Times are in seconds from `start`, which is when the first video begins."""

    def __init__(self, videos: Mapping[str, Video], all_names: Iterable[str], start: datetime | None) -> None:
        """`all_names` include those of the files that could not be opened."""
        names = list(all_names)
        times = _times_in(names, videos, has_a_start=start is not None)
        self.order = sorted(names, key=lambda name: (times.get(name, NO_DATE), natural_order(name)))
        first = times.get(self.order[0], NO_DATE)
        self.start = start or first
        self._offsets = {name: (time - first).total_seconds() for name, time in times.items()}
        self._end: float | None = 0.0  # Of the latest video. None if that is not known.
        self._refuse_other_cameras(videos)

        if start is None and not times:
            log.warning("Times count from %s. --start gives the time of the first frame.", NO_DATE)
        if times:
            log.info("The files' names give their times. %s begins at %s.", self.order[0], self.start)
        elif len(names) > 1:
            log.info("Each file is taken to begin where the one before it ends:%s", listed(self.order))

    def begin(self, name: str) -> float:
        """When the next video begins."""
        stated = self._offsets.get(name)
        if stated is not None:  # A name is only right to the second.
            return self._end if self._end is not None and abs(stated - self._end) < 1 else stated
        if self._end is None:
            raise UsageError(f"{name} is not counted: it follows a damaged file, so its time is not known.")
        return self._end

    def end(self, seconds: float | None) -> None:
        self._end = seconds

    def _refuse_other_cameras(self, videos: Mapping[str, Video]) -> None:
        for earlier, later in itertools.pairwise(name for name in self.order if name in videos):
            seconds = videos[earlier].stated_seconds or 0
            overlap = self._offsets[earlier] + seconds - self._offsets[later] if self._offsets else 0
            if videos[earlier].size != videos[later].size:
                cause = "have frames of different sizes"
            elif overlap > min(MOST_OVERLAP_SECONDS, seconds / 2):
                cause = f"share {overlap:.0f} seconds, going by their names"
            else:
                continue
            raise UsageError(f"{earlier} and {later} {cause}. --line counts the videos of one camera at a time.")


def _times_in(names: list[str], videos: Mapping[str, Video], has_a_start: bool) -> dict[str, datetime]:
    """The time in each name, or none at all if each file begins where the one before it ends."""
    times = {name: time for name in names if (time := _time_in(name))}
    if _may_be_numbered(names, videos) or (not times and len({each[0] for each in _matches(_DATE, names)}) > 1):
        if not has_a_start:
            raise UsageError(
                f"{names[0]} and the others have dates in their names, but no clear time. Name them as in "
                "20260601_080000 or, if they were recorded without a break, give --start."
            )
        return {}
    if times and len(times) < len(names):
        raise UsageError(
            f"{min(times)} has a time in its name and {min(set(names) - set(times))} has none, so their order "
            "is unclear. Name all of them in one way."
        )
    return times


def _matches(pattern: str | re.Pattern[str], names: list[str]) -> list[re.Match[str]]:
    return [match for name in names if (match := re.search(pattern, name))]


def _may_be_numbered(names: list[str], videos: Mapping[str, Video]) -> bool:
    """Whether the names count up, as 20260601_0001 and 20260601_0002 do, although the videos are no minute long."""
    numbers = sorted(int(match[4]) for match in _matches(_FOUR_DIGITS, names))
    counts_up = len(numbers) > 1 and all(later == earlier + 1 for earlier, later in itertools.pairwise(numbers))
    return counts_up and not any(round(video.stated_seconds or 0) in (59, 60, 61) for video in videos.values())


def _time_in(name: str) -> datetime | None:
    match = next(filter(None, (pattern.search(name) for pattern in _TIMES)), None)
    if match is None:
        return None
    year, month, day, hour, minute, second = map(int, match.groups("0")[:6])
    if half_of_day := match[7]:
        hour = hour % 12 + (12 if half_of_day == "P" else 0)
    try:
        return datetime(year, month, day, hour, minute, second)
    except ValueError:
        return None


# The table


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
