"""An account of what was in the data and is not trained on as it stood."""

from collections import Counter

MOST_NAMED = 100  # Rows may have keys or roles of their own without end.
LONGEST_NAME = 60


class Notes:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first_places: dict[str, str] = {}
        self._in_this_row: set[str] = set()
        self._unused: dict[str, str] = {}  # Where each field first stood.

    def next_row(self) -> None:
        self._in_this_row.clear()

    def add(self, what: str, where: str) -> None:
        """`what` completes "3 row(s) ...". A row counts once for each."""
        if what in self._in_this_row or (what not in self._counts and len(self._counts) >= MOST_NAMED):
            return
        self._in_this_row.add(what)
        self._counts[what] += 1
        self._first_places.setdefault(what, where)

    def unused(self, field: str, where: str) -> None:
        if len(self._unused) < MOST_NAMED:
            self._unused.setdefault(field[:LONGEST_NAME], where)

    def lines(self) -> list[str]:
        lines = []
        if self._unused:
            first_place = next(iter(self._unused.values()))
            lines.append(f"these fields are not used: {', '.join(self._unused)}; the first is in {first_place}")
        for what, count in self._counts.items():
            lines.append(f"{count:,} row(s) {what}; the first is {self._first_places[what]}")
        return lines
