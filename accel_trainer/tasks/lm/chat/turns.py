"""Finding the assistant's turns in what a template wrote for a skeleton."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from accel_trainer.tasks.lm.chat.markers import Markers
from accel_trainer.tasks.lm.chat.skeleton import SLOT, Kind, Skeleton


class Span(NamedTuple):
    """A part of a text, in characters."""

    start: int
    stop: int


class Turn(NamedTuple):
    """A message has two if the template writes a call's result between the call and the content."""

    message: int
    start: int
    stop: int
    is_ended: bool  # By a marker.


class _Run(NamedTuple):
    """From the first to the last of a message's slots that follow each other."""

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
