"""Where the turns of all chats of one shape lie, and carrying that over to the real text of one of them."""

from bisect import bisect_right
from difflib import SequenceMatcher
from typing import NamedTuple

from accel_trainer.tasks.lm.chat.markers import Markers
from accel_trainer.tasks.lm.chat.skeleton import SLOT, spellings
from accel_trainer.tasks.lm.chat.turns import Span


class Mismatch(Exception):
    """The template did not treat a chat as it treated the chat's skeleton."""


class Place(NamedTuple):
    literal: int
    offset: int


class Alignment(NamedTuple):
    starts: list[int]  # Of each literal, in the real text.
    is_rewritten: bool  # Whether the template changed the words of some text.


class Outline:
    """What a template wrote for a skeleton, cut into its own text (the literals) and the slots between."""

    def __init__(self, written: str, slot_count: int) -> None:
        """Slots from `slot_count` on stay in the literals."""
        found = [slot for slot in SLOT.finditer(written) if int(slot[1]) < slot_count]
        self.slots = [int(slot[1]) for slot in found]
        self._starts = [0] + [slot.end() for slot in found]
        stops = [slot.start() for slot in found] + [len(written)]
        self.literals = [written[start:stop] for start, stop in zip(self._starts, stops, strict=True)]

    def place(self, position: int) -> Place:
        literal = bisect_right(self._starts, position) - 1
        return Place(literal, position - self._starts[literal])

    def align(self, text: str, texts: list[str]) -> Alignment:
        """Check that `text` is this outline with `texts` in its slots."""
        if not text.startswith(self.literals[0]):
            raise Mismatch
        starts = [0]
        is_rewritten = False
        position = len(self.literals[0])
        for slot, literal in zip(self.slots, self.literals[1:], strict=True):
            stop = _stop_of_spelling(text, position, texts[slot], literal)
            if stop is None:
                is_last = len(starts) == len(self.slots)
                stop = len(text) - len(literal) if is_last else _stop_by_search(text, position, texts[slot], literal)
                if stop < position or not text.startswith(literal, stop):
                    raise Mismatch
                is_rewritten = is_rewritten or not _has_same_words(text[position:stop], texts[slot])
            starts.append(stop)
            position = stop + len(literal)
        if position != len(text):
            raise Mismatch
        return Alignment(starts, is_rewritten)


def _stop_of_spelling(text: str, position: int, wanted: str, literal: str) -> int | None:
    for spelling in spellings(wanted):
        stop = position + len(spelling)
        if text.startswith(spelling, position) and text.startswith(literal, stop):
            return stop
    return None


def _stop_by_search(text: str, position: int, wanted: str, literal: str) -> int:
    """For a text that the template has changed. If it holds what follows it, its end cannot be told."""
    if not literal.strip() or literal in wanted:
        raise Mismatch
    return text.find(literal, position)


def _has_same_words(written: str, given: str) -> bool:
    words = written.replace("\\", "").split()
    return any(words == spelling.replace("\\", "").split() for spelling in spellings(given))


class Layout(NamedTuple):
    outline: Outline
    turns: list[tuple[Place, Place]]  # The start and stop of each trained one.
    ending: str  # A marker to be added, for a template that leaves the last turn open.
    losses: list[str]

    def spans(self, alignment: Alignment) -> list[Span]:
        starts = alignment.starts
        return [
            Span(starts[start.literal] + start.offset, starts[stop.literal] + stop.offset) for start, stop in self.turns
        ]


def without_blanks(place: Place, marked: Outline, outline: Outline, markers: Markers) -> Place:
    """Move a place in an outline that has slots for blank messages to the outline that has none."""
    before = marked.literals[place.literal]
    after = outline.literals[place.literal]
    if SLOT.sub("", before) == after:
        return Place(place.literal, len(SLOT.sub("", before[: place.offset])))

    # The template writes a blank message differently, for instance without the line break before its text.
    old_atoms = markers.atoms(SLOT.sub("\0", before))
    new_atoms = markers.atoms(after)
    count = len(markers.atoms(SLOT.sub("\0", before[: place.offset])))
    kept = 0
    for old, new, size in SequenceMatcher(None, old_atoms, new_atoms, autojunk=False).get_matching_blocks():
        if old < count and size:
            kept = new + min(size, count - old)
    return Place(place.literal, len("".join(new_atoms[:kept])))
