"""What a template writes before and after the assistant's turns, found by experiment."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from accel_trainer.tasks.lm.chat import trials
from accel_trainer.tasks.lm.chat.chat import Chat, Message
from accel_trainer.tasks.lm.chat.dialect import Dialect
from accel_trainer.tasks.lm.chat.jinja import JinjaTemplate

_MARKER = r"<[^<>\n]{1,60}>|\[/?[A-Za-z_]+\]"
_CACHED_GAPS = 256


class Ends(NamedTuple):
    """The markers that end one kind of turn. One that the template does not have is empty."""

    last: str  # At the end of a chat.
    earlier: str  # Before another message.


def any_of(texts: Iterable[str]) -> str:
    """A regular expression for any of the texts, which prefers the longest. With no texts it matches nothing."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _common_length(first: list[str], second: list[str]) -> int:
    pairs = zip(first, second, strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


class Markers:
    def __init__(self, writer: JinjaTemplate, dialect: Dialect, options: Mapping[str, Any]) -> None:
        self._writer = writer
        self._dialect = dialect
        self._options = dict(options)
        self.end_token = writer.special_tokens.get("eos_token")
        tokens = [token for token in writer.special_tokens.values() if isinstance(token, str) and token.strip()]
        marker = f"{any_of(tokens)}|{_MARKER}"
        self._marker = re.compile(marker)
        self._atom = re.compile(rf"{marker}|\w+|.", re.DOTALL)
        self.lead = lru_cache(_CACHED_GAPS)(self._lead)
        self.header_length = lru_cache(_CACHED_GAPS)(self._header_length)

    def atoms(self, text: str) -> list[str]:
        """Markers, words and other characters. Texts are compared by these, so that no marker is cut in two."""
        return self._atom.findall(text)

    @cached_property
    def reply(self) -> Ends:
        last = self._after(trials.ANSWER, [trials.ASK, trials.REPLY]).strip()
        earlier = self._after(trials.ANSWER, [trials.ASK, trials.REPLY, trials.ASK_AGAIN]).strip()
        if not last:  # The model stops by writing the next role's marker.
            return Ends("", self._opening_marker(earlier))
        if not earlier or earlier.startswith(last):
            return Ends(self._closing_marker(last), self._closing_marker(last))
        # A chat's end is not a turn's: the template ends the last turn differently, or writes more after it.
        last_end = self._first_marker(last) or last.split()[0]
        return Ends(last_end, last_end if earlier.startswith(last_end) else self._first_marker(earlier))

    @cached_property
    def call(self) -> Ends:
        last = self._after(trials.VALUE, [trials.ASK, trials.CALL]).strip()
        earlier = self._after(trials.VALUE, [trials.ASK, trials.CALL, trials.RESULT]).strip()
        if not self.reply.last:
            return Ends("", self._opening_marker(earlier.removeprefix(last).lstrip()))
        last_end = self._first_reply_end(last) or self._opening_marker(self._closing_marker(last))
        return Ends(last_end, self._first_reply_end(earlier) or last_end)

    @cached_property
    def any_end(self) -> re.Pattern[str]:
        ends = [*self.reply, *self.call]
        if not self.reply.last:
            system: Message = {"role": "system", "content": trials.FOLLOW_UP}
            ends.append(self._opening_marker(self._after(trials.ANSWER, [trials.ASK, trials.REPLY, system]).strip()))
        return re.compile(any_of(filter(None, ends)))

    @cached_property
    def stops(self) -> list[str]:
        """The ends at which generating must stop: not one that also closes the reasoning."""
        within_turn = self._after(trials.THOUGHT, [trials.ASK, trials.REASONED_REPLY])
        ends = dict.fromkeys([*self.reply, *self.call])
        return [end for end in ends if end and (end == self.reply.last or end not in within_turn)]

    @cached_property
    def any_header(self) -> re.Pattern[str]:
        """How the messages that may follow a turn begin, if no marker ends it."""
        last_call = self._after(trials.VALUE, [trials.ASK, trials.CALL]).strip()
        headers = [
            self._after(trials.ANSWER, [trials.ASK, trials.REPLY, trials.ASK_AGAIN]),
            self._after(trials.ANSWER, [trials.ASK, trials.REPLY, trials.REPLY]),
            self._after(trials.VALUE, [trials.ASK, trials.CALL, trials.RESULT]).strip().removeprefix(last_call),
        ]
        first_atoms = [self.atoms(header.strip())[0] for header in headers if header.strip()]
        return re.compile(any_of(first_atoms))

    def _lead(self, role: str) -> str:
        """All that a prompt has after the text of its last message, if that has this role."""
        message: Message = {"role": role, "content": trials.FOLLOW_UP}
        chats = [[trials.ASK, trials.REPLY, message], [message], [trials.ASK]]
        if role == "tool":
            chats.insert(0, [trials.ASK, trials.CALL, trials.RESULT])
        elif role in ("user", "assistant"):
            chats = [[trials.ASK]]
        prompts = (self._write(messages, to_be_answered=True) for messages in chats)
        return trials.ANY_TEXT.split(next(filter(None, prompts), ""))[-1]

    def _header_length(self, role: str, gap: str) -> int:
        """How much of `gap`, which lies between a message with this role and a turn's text, a prompt would hold.

        The two may part early, as where a prompt opens a block of reasoning that an earlier turn does not have.
        """
        lead = self.atoms(self.lead(role))
        atoms = self.atoms(gap)
        for skipped, first in enumerate(lead):
            places = [place for place, atom in enumerate(atoms) if atom == first]
            if places and not first.isspace():
                lengths = {place: _common_length(lead[skipped:], atoms[place:]) for place in places}
                best = max(places, key=lengths.__getitem__)
                return len("".join(atoms[: best + lengths[best]]))
        # There is no header, as where a template joins two replies. Whitespace after the first is not the second's.
        closing = self._after(trials.ANSWER, [trials.ASK, trials.REPLY])
        whitespace = closing[len(closing.rstrip()) :]
        return len(whitespace) if role == "assistant" and gap.startswith(whitespace) else 0

    def _write(self, messages: list[Message], to_be_answered: bool = False) -> str:
        tools = trials.TOOLS if trials.CALL in messages else []
        request = self._dialect.adapt(Chat(messages, tools=tools, options=self._options))
        return self._writer.attempt(request, to_be_answered)

    def _after(self, text: str, messages: list[Message]) -> str:
        """What the template writes after `text`, as far as the next message's text."""
        after = self._write(messages).partition(text)[2]
        return re.split("|".join([trials.FOLLOW_UP, trials.OUTPUT, trials.ANSWER]), after)[0]

    def _opening_marker(self, text: str) -> str:
        found = self._marker.match(text)
        return found[0] if found else ""

    def _first_marker(self, text: str) -> str:
        found = self._marker.search(text)
        return found[0] if found else ""

    def _closing_marker(self, text: str) -> str:
        if not text:
            return ""
        last = self.atoms(text)[-1]
        return last if self._marker.fullmatch(last) else text.split()[-1]

    def _first_reply_end(self, text: str) -> str:
        return min((end for end in self.reply if end and end in text), key=text.index, default="")
