"""What was repaired or left out while the data was read."""

from collections import defaultdict
from collections.abc import Sequence

SHOWN_LINES = 20

# Kinds of finding.
ROTATED = "rotated boxes, replaced by the upright box around them"
REPEATED = "boxes that are listed twice, used once"
CROWDS = "crowd boxes in a table, neither objects nor background"
UNNAMED = "classes without a name, named by number"
NAMESAKES = "labels whose image is missing, left out though another folder has one of that name"
TURNED_BY_DECODER = "TIFF images turned upright by their orientation"
SCALED_COLOUR = "16-bit colour images, scaled to the bits that they use"


class Findings:
    """The places, under a heading for each kind of finding."""

    def __init__(self) -> None:
        self.places: dict[str, list[str]] = defaultdict(list)

    def note(self, kind: str, place: object) -> None:
        self.places[kind].append(str(place))

    def forget(self, kind: str) -> None:
        self.places.pop(kind, None)


def listed(lines: Sequence[str], limit: int | None = SHOWN_LINES) -> str:
    """An indented list to follow a heading. Lines past `limit` are only counted."""
    shown = list(lines[:limit])
    if len(shown) < len(lines):
        shown.append(f"and {len(lines) - len(shown):,} more")
    return "".join(f"\n    {line}" for line in shown)
