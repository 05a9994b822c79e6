"""Lengths of training (`500`, `3ep`, `5%`) and of time (`3h50m`), as users write them."""

import math
import re
from fractions import Fraction

Span = int | str

_NUMBER = r"(\d+(?:\.\d+)?|\.\d+)"
_SPAN = re.compile(rf"{_NUMBER} ?(ep|%)|(\d+(?:_\d+)*)")
_TIME = re.compile(rf"(?:{_NUMBER}d)?(?:{_NUMBER}h)?(?:{_NUMBER}m)?(?:{_NUMBER}s)?")
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)")


def parse_span(span: Span) -> tuple[Fraction, str]:
    """The amount and its unit: "" for updates, "ep" for epochs or "%" of the run."""
    match = _SPAN.fullmatch(str(span).strip())
    if match is None:
        raise ValueError("expected updates such as 500, epochs such as 3ep, or a share of the run such as 10%")
    return Fraction(match[1] or match[3]), match[2] or ""


def parse_seconds(text: str) -> float:
    """Seconds in `90s`, `3h50m` or Slurm's `3:50:00`. A bare number is refused, since its unit would be a guess."""
    match = _CLOCK.fullmatch(text) or _TIME.fullmatch(text)
    if match is None or not text:
        raise ValueError("expected a time with its unit, such as 90s, 10m or 3h50m")
    return sum(float(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))


def is_time(span: Span | None) -> bool:
    return isinstance(span, str) and bool(span) and bool(_CLOCK.fullmatch(span) or _TIME.fullmatch(span))


def format_seconds(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(math.ceil(seconds), 60)
    return f"{minutes}m{rest:02d}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02d}m"
