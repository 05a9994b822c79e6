"""Numbers that stand for a missing reading, such as -1 and 255."""

import logging

import numpy as np

from accel_trainer.tasks.traffic.readers.reading import Reading
from accel_trainer.tasks.traffic.series import Floats, in_pieces

log = logging.getLogger(__name__)

#: Each is taken for a code only where it is more than twice any other reading.
HIGH_CODES = (255, 999, 9999, 32767, 65535, 99999, 999999)
#: A quantity that can be negative has more negative values than this.
MAX_NEGATIVE_CODES = 3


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
    """The others are words, which only a table can hold."""
    return [float(code) for code in codes if code.removeprefix("-").replace(".", "", 1).isdecimal()]


def _blank(channel: Floats, codes: list[float]) -> int:
    """Returns how many there were."""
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
