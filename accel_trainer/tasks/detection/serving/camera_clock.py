"""When each of one camera's videos begins."""

import itertools
import logging
import re
from collections.abc import Iterable, Mapping
from datetime import datetime

from accel_trainer import UsageError
from accel_trainer.common.names import natural_order
from accel_trainer.tasks.detection.readers.entries import listed
from accel_trainer.tasks.detection.serving.video_files import Video

log = logging.getLogger(__name__)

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

    def begin(self, name: str) -> float | None:
        """When the next video begins, if that is known."""
        stated = self._offsets.get(name)
        if stated is not None:  # A name is only right to the second.
            return self._end if self._end is not None and abs(stated - self._end) < 1 else stated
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
