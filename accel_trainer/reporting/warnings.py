"""A run's warnings, gathered for the end of the log and for the report."""

import re
from collections import Counter
from pathlib import Path
from typing import Self

from accel_trainer.io.jsonl import mapped

PREFIX = "warning: "
MAX_KINDS = 20

_STAMP = rb"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d "
#: A message in train.log goes on until the next line that has a time stamp.
_LOGGED_WARNING = re.compile(rb"^%b%b(.*(?:\n(?!%b).+)*)" % (_STAMP, PREFIX.encode(), _STAMP), re.MULTILINE)
_NUMBER = re.compile(r"\d[\d.,e+-]*")


class Warnings:
    """A run's warnings. Those that differ only in their numbers, like those of skipped updates, are of one kind."""

    def __init__(self) -> None:
        self._first_of_kind: dict[str, str] = {}
        self._others_of_kind: Counter[str] = Counter()

    @classmethod
    def from_log(cls, path: Path) -> Self:
        """The warnings of all the starts of a run."""
        warnings = cls()
        with mapped(path) as content:
            for text in _LOGGED_WARNING.findall(content):
                warnings.add(text.decode(errors="replace"))
        return warnings

    def add(self, text: str) -> None:
        kind = _NUMBER.sub("", text)
        first = self._first_of_kind.setdefault(kind, text)
        if text != first:
            self._others_of_kind[kind] += 1

    def lines(self) -> list[str]:
        lines = []
        for kind, text in list(self._first_of_kind.items())[:MAX_KINDS]:
            others = self._others_of_kind[kind]
            lines.append(f"{text} ({others:,} more like it)" if others else text)
        if left_out := len(self._first_of_kind) - len(lines):
            lines.append(f"train.log has {left_out:,} more.")
        return lines
