"""Putting the names of files and sensors in the order that people expect."""

import re

MAX_DIGITS = 30


def natural_order(text: str) -> tuple[str, str]:
    """A sort key that compares numbers by value: a2 comes before a10."""
    padded = re.sub(r"\d+", lambda digits: digits[0].zfill(MAX_DIGITS), text)
    return padded, text
