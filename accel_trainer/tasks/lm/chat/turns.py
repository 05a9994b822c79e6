"""Finding the assistant's turns in a skeleton, and carrying their places over to a chat's real text."""

from bisect import bisect_right
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import groupby
from typing import NamedTuple

from accel_trainer.tasks.lm.chat.markers import Markers
from accel_trainer.tasks.lm.chat.skeleton import SLOT, Kind, Skeleton, spellings

# Turns in a skeleton


class Span(NamedTuple):
    """A part of a text, in characters."""

    start: int
    stop: int


class Turn(NamedTuple):
    """A stretch that the assistant writes. A message has two if a call's result stands between call and content."""

    message: int
    start: int
    stop: int
    is_ended: bool  # By a marker.


class _Run(NamedTuple):
    """A span from the first to the last of a message's slots that follow each other."""

    message: int
    start: int
    stop: int


def find_turns(written: str, skeleton: Skeleton, markers: Markers) -> list[Turn]:
    """Each turn begins where a prompt for it would end, and goes as far as the first end marker after its texts."""
    runs = list(_runs(written, skeleton))
    limits = [run.start for run in runs[1:]] + [len(written)]
    turns = []
    cursor = 0
    role_before = "user"
    for run, limit in zip(runs, limits, strict=False):
        role = skeleton.request.messages[run.message]["role"]
        stop = run.stop
        if role == "assistant":
            start = cursor + markers.header_length(role_before, written[cursor : run.start])
            end = markers.any_end.search(written, run.stop, limit)
            stop = end.end() if end else _unmarked_stop(written, run.stop, limit, markers)
            if limit == len(written) and written[stop:].strip() == markers.end_token:
                stop = len(written.rstrip())  # Phi-3 ends a chat with both, and so does the model.
            turns.append(Turn(run.message, start, stop, is_ended=end is not None))
        cursor = stop
        role_before = role
    return turns


def _runs(written: str, skeleton: Skeleton) -> Iterator[_Run]:
    for message, group in groupby(_places(written, skeleton), key=lambda place: place.message):
        places = list(group)
        yield _Run(message, places[0].start, places[-1].stop)


def _places(written: str, skeleton: Skeleton) -> Iterator[_Run]:
    seen = set()
    for found in SLOT.finditer(written):
        number = int(found[1])
        slot = skeleton.slots[number]
        # An author's name is part of a header, and a function's may be repeated in the header of its result.
        if slot.kind is Kind.NAME or (slot.kind is Kind.FUNCTION and number in seen):
            continue
        seen.add(number)
        tags = skeleton.closing_tags.get(number, "")  # One of them may be a marker, which the text only quotes.
        stop = found.end() + len(tags) if written.startswith(tags, found.end()) else found.end()
        yield _Run(slot.message, found.start(), stop)


def _unmarked_stop(written: str, start: int, limit: int, markers: Markers) -> int:
    """Where a turn without an end marker stops: at the end of the chat, before the next header, or with its text."""
    if limit < len(written):
        header = markers.any_header.search(written, start, limit)
        limit = header.start() if header else start
    return start + len(written[start:limit].rstrip())


# From a skeleton to the real text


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
    """Search for the end of a text that the template has changed. It cannot be told if the text holds `literal`."""
    if not literal.strip() or literal in wanted:
        raise Mismatch
    return text.find(literal, position)


def _has_same_words(written: str, given: str) -> bool:
    words = written.replace("\\", "").split()
    return any(words == spelling.replace("\\", "").split() for spelling in spellings(given))


class TurnPlaces(NamedTuple):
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
