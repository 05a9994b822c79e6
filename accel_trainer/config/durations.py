"""Lengths of training (`500`, `3ep`, `5%`) and of time (`3h50m`), as users write them."""

import math
import re
from fractions import Fraction
from typing import NamedTuple

Span = int | str

_NUMBER = r"(\d+(?:\.\d+)?|\.\d+)"
_SPAN = re.compile(rf"{_NUMBER} ?(ep|%)|(\d+(?:_\d+)*)")
_TIME = re.compile(rf"(?:{_NUMBER}d)?(?:{_NUMBER}h)?(?:{_NUMBER}m)?(?:{_NUMBER}s)?")
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)")


class Length(NamedTuple):
    amount: Fraction
    unit: str  # "" for updates, "ep" for epochs or "%" of the run.


def parse_span(span: Span) -> Length:
    match = _SPAN.fullmatch(str(span).strip())
    if match is None:
        raise ValueError("expected updates such as 500, epochs such as 3ep, or a share of the run such as 10%")
    amount, unit, updates = match.groups()
    return Length(Fraction(amount), unit) if unit else Length(Fraction(updates), "")


def parse_seconds(text: str) -> float:
    """Seconds in `90s`, `3h50m` or Slurm's `3:50:00`. A bare number is refused, since its unit would be a guess."""
    match = _match_time(text)
    if match is None:
        raise ValueError("expected a time with its unit, such as 90s, 10m or 3h50m")
    days, hours, minutes, seconds = map(float, match.groups(default="0"))
    return 86400 * days + 3600 * hours + 60 * minutes + seconds


def is_time(span: Span | None) -> bool:
    return isinstance(span, str) and _match_time(span) is not None


def _match_time(text: str) -> re.Match[str] | None:
    if not text:
        return None
    return _CLOCK.fullmatch(text) or _TIME.fullmatch(text)


def format_seconds(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(math.ceil(seconds), 60)
    if minutes < 60:
        return f"{minutes}m{rest:02d}s"
    return f"{minutes // 60}h{minutes % 60:02d}m"
