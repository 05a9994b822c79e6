"""Which readings are gaps: codes such as -1 and 255, and some zeros."""

import logging

import numpy as np

from accel_trainer.common.counts import is_a_count_column
from accel_trainer.tasks.traffic.readers.reading import Reading
from accel_trainer.tasks.traffic.series import (
    DAY_MS,
    DAYS_PER_WEEK,
    HOUR_MS,
    Booleans,
    Floats,
    Integers,
    Series,
    in_pieces,
    slot_of_day,
    slot_of_week,
    slots_per_day,
)

log = logging.getLogger(__name__)

#: Each is taken for a code only where it is more than twice any other reading.
HIGH_CODES = (255, 999, 9999, 32767, 65535, 99999, 999999)
#: A quantity that can be negative has more negative values than this.
MAX_NEGATIVE_CODES = 3

#: A time recurs if it is zero in this share of its days or weeks, over and above the share that outages explain.
RECURRING_SHARE = 0.5
LEAST_RECURRENCES = 3
FEWEST_REAL = 5  # For a sensor to be known for them.
#: Zeros fit the readings on either side if those are below this share of the mean, or are counts up to this.
LOW_SHARE = 0.1
LOW_COUNT = 5
LONGEST_LULL_MS = 6 * HOUR_MS
#: Or if the usual counts at those times add up to no more than this, or the counts around them to twice as many.
FEW_MISSED = 8
#: A shorter file cannot show what recurs, and is read as its sensors were in training.
SHORTEST_TO_JUDGE_MS = DAYS_PER_WEEK * DAY_MS


# Codes


def blank_codes(values: Floats, reading: Reading) -> list[float]:
    """Make those of --data.missing-values NaN or, if it lists none for the readings, those that are plainly codes.

    Returns the latter, for a run to remember: a short file may not show them plainly.
    """
    listed_for_readings = [given for given in reading.config.missing_values if "=" not in given]
    found: set[float] = set()
    for channel in np.moveaxis(values, 2, 0):
        if listed_for_readings:
            _blank(channel, _numbers_among(reading.codes()))
            continue
        codes = sorted({*_plain_codes(channel), *reading.known_codes})
        if count := _blank(channel, codes):
            found.update(codes)
            log.warning(
                "%s readings of %s are taken as missing. If they are real, give --data.missing-values none.",
                f"{count:,}",
                " or ".join(f"{code:g}" for code in codes),
            )
    return sorted(found)


def _numbers_among(codes: list[str]) -> list[float]:
    """The codes that are numbers. The others are words, which only a table can hold."""
    return [float(code) for code in codes if code.removeprefix("-").replace(".", "", 1).isdecimal()]


def _blank(channel: Floats, codes: list[float]) -> int:
    """Make NaN of the readings that are one of `codes`, and return how many there were."""
    count = 0
    for piece in in_pieces(channel) if codes else ():
        is_a_code = np.isin(piece, np.array(codes, np.float32))
        piece[is_a_code] = np.nan
        count += int(is_a_code.sum())
    return count


def _plain_codes(channel: Floats) -> list[float]:
    negative: set[float] = set()
    high: set[float] = set()
    largest_other = 0.0
    has_fractions = False
    for piece in in_pieces(channel):
        negative |= set(np.unique(piece[piece < 0])[: MAX_NEGATIVE_CODES + 1].tolist())
        has_fractions = has_fractions or bool((np.floor(piece) < piece).any())
        is_high = np.isin(piece, HIGH_CODES)
        high |= set(np.unique(piece[is_high]).tolist())
        largest_other = max(largest_other, float(np.nanmax(piece, initial=0, where=~is_high)))

    if not largest_other:
        return []
    has_many_values = largest_other > MAX_NEGATIVE_CODES or has_fractions
    are_codes = has_many_values and len(negative) <= MAX_NEGATIVE_CODES and all(code.is_integer() for code in negative)
    return sorted(negative if are_codes else []) + sorted(code for code in high if code > 2 * largest_other)


# Zeros


def blank_gaps(series: Series, with_real_zeros: list[str] | None) -> None:
    """Make NaN of the zeros that are gaps, and note in `series` which sensors mostly have real ones.

    `with_real_zeros` is a trained run's such list.
    """
    is_short = len(series.values) * series.interval < SHORTEST_TO_JUDGE_MS
    known = set(with_real_zeros or ())
    for place, sensor in enumerate(series.sensors):
        if is_a_count_column(sensor):
            series.with_real_zeros.append(sensor)
            continue
        zeros = real = 0
        for readings in series.values[:, place].T:
            is_zero = readings == 0
            if not is_zero.any():
                continue
            if is_short and with_real_zeros is not None:
                is_real = is_zero & (sensor in known)
            else:
                is_real = _real_zeros(readings, series)
            readings[is_zero & ~is_real] = np.nan
            zeros += is_zero.sum()
            real += is_real.sum()
        if real >= FEWEST_REAL and (2 * real >= zeros or real * series.interval >= DAY_MS):
            series.with_real_zeros.append(sensor)


def _real_zeros(readings: Floats, series: Series) -> Booleans:
    """Which zeros of one sensor's channel recur at the same time, or fit the readings around them."""
    is_zero = readings == 0
    is_known = ~np.isnan(readings)
    has_a_value = is_known & ~is_zero
    if not has_a_value.any():
        return np.zeros_like(is_zero)
    slots = slots_per_day(series.interval)
    of_day = slot_of_day(series.clock, slots)
    of_week = slot_of_week(series.clock, slots)
    recurs = is_zero & (_recurring(is_zero, is_known, of_day) | _recurring(is_zero, is_known, of_week))

    # Each run of zeros has a number, and the readings before and after it.
    run = np.cumsum(has_a_value)
    sizes = np.abs(readings[has_a_value])
    around = (np.concatenate([sizes[:1], sizes]) + np.concatenate([sizes, sizes[-1:]])) / 2
    are_counts = bool((sizes % 1 == 0).all())
    is_low = around <= max(LOW_SHARE * sizes.mean(), LOW_COUNT if are_counts else 0)
    unexplained = is_zero & ~recurs
    lengths = np.bincount(run, unexplained, len(around))
    usual = np.bincount(of_day[has_a_value], sizes, slots) / np.bincount(of_day[has_a_value], minlength=slots).clip(1)
    missed = np.bincount(run, unexplained * usual[of_day], len(around))
    is_short = lengths * series.interval <= max(LONGEST_LULL_MS, 2 * series.interval)
    is_sparse = are_counts and sizes.mean() <= LOW_COUNT / 2
    fits = is_low & (is_short | (is_sparse & (lengths * series.interval <= DAY_MS)))
    if are_counts:
        fits |= is_short & ((missed <= FEW_MISSED) | (around * lengths <= 2 * FEW_MISSED))
    return recurs | (is_zero & fits[run])


def _recurring(is_zero: Booleans, is_known: Booleans, slot: Integers) -> Booleans:
    """Whether zeros recur at each step's time.

    An outage takes all times alike, and so shows in the time with the fewest zeros.
    """
    counts = np.bincount(slot, is_known)
    share = np.bincount(slot, is_zero) / counts.clip(1)
    of_outages = share[counts > 0].min()
    is_usual = share - of_outages >= RECURRING_SHARE * (1 - of_outages)
    return (is_usual & (counts * share >= LEAST_RECURRENCES))[slot]
