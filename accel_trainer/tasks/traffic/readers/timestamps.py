"""From a column of timestamps, written in any of the usual ways, to milliseconds."""

import logging
import re
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.readers.cells import as_text, first_with, looks_like_time, quoted
from accel_trainer.tasks.traffic.series import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS, Integers

log = logging.getLogger(__name__)

#: Names the file and line of a row.
Place = Callable[[int], str]

# Numbers are taken for Excel's days from 1954 to 2119, and for Unix times from 1973.
FIRST_EXCEL_DAY = 20_000
LAST_EXCEL_DAY = 80_000
FIRST_UNIX_SECOND = 1e8
EXCEL_DAY_OF_1970 = 25_569
MONTHS = 12

TIME_OF_DAY = re.compile(r"\d\d?:")
_NUMBER = re.compile(r"\d+([.,]\d+)?")
_FORMAT_BY_DIGITS = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_YEAR_FIRST = re.compile(r"^(\d{4})[/.](\d\d?)[/.]")
_YEAR_LAST = re.compile(r"^(?:[a-zA-Z]+,? )?(?P<first>\d\d?)[-/.](?P<second>\d\d?)[-/.](?P<year>\d{4}|\d\d)(?!\d),?")
_END_OF_DAY = re.compile(r"([ T])24:00(:00)?$")  # As some counters write it.
_OFFSET = re.compile(
    r"(?<=\d) ?(?:Z|UTC|GMT)$"
    r"|(?:(?<=:\d\d)|(?<=\.\d{3})|(?<=\.\d{6})) ?(?:UTC|GMT)?(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?$"
)
_NO_DATE = "?"  # Text that pandas makes NaT of.


class Stamps(NamedTuple):
    clock: Integers  # The wall clock of each row.
    offsets: Integers | None  # Its offset from UTC, if the file says.


class _Parsed(NamedTuple):
    times: pd.DatetimeIndex  # NaT for what is no time.
    offsets: Integers | None


def parse_times(column: pd.Series, date_order: str, place: Place) -> Stamps:
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    texts = [as_text(value) for value in distinct]

    def place_of_text(index: int) -> str:
        return place(first_with(codes, index))

    if all(_NUMBER.fullmatch(text) for text in texts):
        times, offsets = _from_numbers(texts)
    else:
        offsets = _utc_offsets(texts, place_of_text)
        times = _from_texts([_OFFSET.sub("", text) for text in texts], date_order, place_of_text)
    if times.isna().any():
        index = int(times.isna().argmax())
        raise UsageError(
            f"{place_of_text(index)}: {quoted(texts[index])} is not a date and time. Mend or remove that row."
        )
    return Stamps(to_milliseconds(times)[codes], None if offsets is None else offsets[codes])


def to_milliseconds(times: pd.DatetimeIndex) -> Integers:
    return times.round("ms").to_numpy("datetime64[ms]").astype(np.int64)


def _from_numbers(texts: list[str]) -> _Parsed:
    """Read numbers as times: digits run together, Excel's days, or Unix time in any unit, which alone is UTC."""
    digits_format = _FORMAT_BY_DIGITS.get(len(texts[0]))
    if digits_format is not None:
        times = pd.to_datetime(texts, format=digits_format, errors="coerce")
        if not times.isna().any() and times.year.min() >= 1970 and times.year.max() < 2200:
            return _Parsed(times, offsets=None)

    numbers = np.array([float(text.replace(",", ".")) for text in texts])
    median = np.median(numbers)
    if FIRST_EXCEL_DAY < median < LAST_EXCEL_DAY:
        seconds = (numbers - EXCEL_DAY_OF_1970) * (DAY_MS // SECOND_MS)
        return _Parsed(pd.to_datetime(seconds, unit="s", errors="coerce").round("s"), offsets=None)

    # 1 for seconds, 1000 for milliseconds and so on. Less than 1 if the numbers are too small to be times.
    per_second = 1000.0 ** np.floor(np.log10(max(median, 1) / FIRST_UNIX_SECOND) / 3)
    seconds = np.where(per_second >= 1, numbers / per_second, np.nan)
    return _Parsed(pd.to_datetime(seconds, unit="s", errors="coerce"), offsets=np.zeros(len(texts), np.int64))


def _utc_offsets(texts: list[str], place: Place) -> Integers | None:
    """The times' offsets in milliseconds. None if no time has one."""
    matches = [_OFFSET.search(text) for text in texts]
    if not any(matches):
        return None
    if None in matches:
        first_without = matches.index(None)
        if looks_like_time(texts[first_without]):  # Otherwise it will be refused as no time at all.
            raise UsageError(f"{place(first_without)}: this time has no UTC offset, and others have. Add it.")
    return np.array([_offset_ms(match) for match in matches], np.int64)


def _offset_ms(match: re.Match[str] | None) -> int:
    if match is None or match["sign"] is None:
        return 0
    size = int(match["hours"]) * HOUR_MS + int(match["minutes"] or 0) * MINUTE_MS
    return -size if match["sign"] == "-" else size


def _from_texts(texts: list[str], date_order: str, place: Place) -> pd.DatetimeIndex:
    """Settles whether 01/02/2024 has the day or the month first, and reads all the texts that way."""
    if date_order != "auto":
        return _read_dates(texts, day_first=date_order == "day-first")

    # Indices of the texts in which the order matters, and of those that allow one order only.
    order_matters = []
    only_day_first = []
    only_month_first = []
    for index, text in enumerate(texts):
        match = _YEAR_LAST.match(text)
        if match is None:
            continue
        first = int(match["first"])
        second = int(match["second"])
        if first != second:
            order_matters.append(index)
        if first > MONTHS:
            only_day_first.append(index)
        if second > MONTHS:
            only_month_first.append(index)

    if not order_matters:
        return _read_dates(texts, day_first=False)
    if only_day_first and only_month_first:
        one = only_day_first[0]
        other = only_month_first[0]
        raise UsageError(
            f"{place(one)} has the day first ({texts[one]}), but {place(other)} has the month first ({texts[other]}). "
            "Write all dates one way."
        )
    if only_day_first or only_month_first:
        return _read_dates(texts, day_first=bool(only_day_first))

    times = _read_as_consecutive_days(texts)
    if times is None:
        index = order_matters[0]
        raise UsageError(
            f"{place(index)}: {texts[index]} could have the day or the month first, and no other date settles it. "
            "Give --data.date-order day-first or month-first."
        )
    return times


def _read_as_consecutive_days(texts: list[str]) -> pd.DatetimeIndex | None:
    """Readings that run on through midnight show which number is the day: read the other way, they jump a month."""
    readings = {"day": _read_dates(texts, day_first=True), "month": _read_dates(texts, day_first=False)}
    smooth = [first for first, times in readings.items() if _longest_gap(times) < DAY_MS]
    if len(smooth) != 1:
        return None
    log.info("Dates are read with the %s first, since only that makes the days consecutive.", smooth[0])
    return readings[smooth[0]]


def _longest_gap(times: pd.DatetimeIndex) -> int:
    in_order = np.unique(to_milliseconds(times.dropna()))
    return np.diff(in_order).max(initial=0)


def _read_dates(texts: list[str], day_first: bool) -> pd.DatetimeIndex:
    texts = [_with_iso_date(text, day_first) for text in texts]
    extra_days = np.array([1 if _END_OF_DAY.search(text) else 0 for text in texts])
    texts = [_END_OF_DAY.sub(r"\g<1>00:00", text) for text in texts]
    with warnings.catch_warnings(action="ignore"):
        times = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True)
        if times.isna().any():
            times = pd.to_datetime(texts, format="mixed", errors="coerce", utc=True)
    return times.tz_localize(None) + pd.to_timedelta(extra_days, unit="D")


def _with_iso_date(text: str, day_first: bool) -> str:
    """Rewrite a timestamp's date as year-month-day, if that date is all numbers."""
    if not looks_like_time(text) or TIME_OF_DAY.match(text):
        return _NO_DATE
    match = _YEAR_LAST.match(text)
    if match is not None:
        text = _iso_date(match, day_first) + text[match.end() :]
    return _YEAR_FIRST.sub(r"\1-\2-", text)


def _iso_date(match: re.Match[str], day_first: bool) -> str:
    day = int(match["first" if day_first else "second"])
    month = int(match["second" if day_first else "first"])
    if month > MONTHS:
        return _NO_DATE
    year = match["year"]
    if len(year) == 2:
        century = "20" if year < "70" else "19"
        year = century + year
    return f"{year}-{month:02d}-{day:02d}"
