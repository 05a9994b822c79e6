"""Picking the answer out of a reply, in a form in which two answers can be compared."""

import re
from decimal import Decimal

from accel_trainer.tasks.lm.data.messages import END_OF_REASONING

# As in -$1,234.50, perhaps before a full stop. Commas count only between groups of three, so 1,2 is not 12.
_NUMBER = re.compile(r"(?P<sign>[-+]?)\$?(?P<digits>(\d{1,3}(,\d{3})+|\d+)(\.\d+)?|\.\d+)\.?")


def answer_in(reply: str, pattern: str | None) -> str | Decimal | None:
    """None if the reply holds no answer."""
    _, _, conclusion = reply.rpartition(END_OF_REASONING)
    if pattern is None:
        return _single_spaced(conclusion) or None
    picked = [_single_spaced(_picked_by(match)) for match in re.finditer(pattern, conclusion)]
    answers = [text for text in picked if text]  # A pattern such as \d* also matches nothing, everywhere.
    return _as_number_if_possible(answers[-1]) if answers else None


def _picked_by(match: re.Match[str]) -> str:
    """The first group that took part, or all of the match if the pattern has no groups."""
    if not match.groups():
        return match[0]
    return next((group for group in match.groups() if group is not None), "")


def _single_spaced(text: str) -> str:
    return " ".join(text.split())


def _as_number_if_possible(text: str) -> str | Decimal:
    number = _NUMBER.fullmatch(text)
    if number is None:
        return text
    return Decimal(number["sign"] + number["digits"].replace(",", ""))
