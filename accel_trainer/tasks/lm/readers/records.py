"""What a row means (a document, a pair, a chat or a preference), and the keys by which its copies are known."""

import json
import os
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from accel_trainer import UsageError
from accel_trainer.common.splits import key_of, passage_keys
from accel_trainer.tasks.lm.chat.chat import INSTRUCTING_ROLES, Chat, Message
from accel_trainer.tasks.lm.readers.fields import (
    CHAT_FIELDS,
    Cells,
    Fields,
    RowNotes,
    as_json,
    as_text,
    find_key,
    unwrapped,
)
from accel_trainer.tasks.lm.readers.messages import MessageReader, Turn, are_messages

SYSTEM_FIELDS = ("system", "system_prompt")
PROMPT_FIELDS = ("prompt", *CHAT_FIELDS, "instruction", "question", "input")  # Of a preference.

PASSAGE_BYTES = 64
COMPARED_CHARACTERS = 2**14  # Of a document, for its near copies.
#: More different rows than this share a formula, such as a licence or "Tell me a story", and are no copies.
LARGEST_FAMILY = 64


@dataclass(frozen=True)
class Pair:
    prompt: str
    response: str
    system: str = ""
    verbatim: bool = False  # The two are one text that was cut, so nothing may come between them.


class Preference(NamedTuple):
    chosen: Pair | Chat
    rejected: Pair | Chat

    @property
    def prompt(self) -> str:
        """A text that is the same for all answers to one prompt, whether they are written as pairs or as chats."""
        if isinstance(self.chosen, Pair):
            prompt = self.chosen.prompt
            if self.chosen.verbatim:  # Its last line may run on into words with which both answers begin.
                prompt = prompt.rpartition("\n")[0].strip() or prompt
            texts = [self.chosen.system, prompt]
        else:
            texts = [message["content"] for message in self.chosen.messages[: min(self.chosen.trained, default=None)]]
        return " ".join(" ".join(texts).split())


#: A str is running text or a document.
Record = str | Pair | Chat | Preference


def texts_in(record: Record) -> Iterator[str]:
    if isinstance(record, str):
        yield record
    elif isinstance(record, Pair):
        yield from filter(None, [record.system, record.prompt, record.response])
    elif isinstance(record, Preference):
        yield from texts_in(record.chosen)
        yield from texts_in(record.rejected)
    else:
        for message in record.messages:
            yield message.get("reasoning_content", "") + message["content"]
            yield from (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))


class RecordReader:
    """Reads one row. What it does not take stays in `cells`."""

    def __init__(self, cells: Cells, notes: RowNotes) -> None:
        self.cells = cells
        self.where = cells.where
        self.notes = notes
        self.messages = MessageReader(cells.where, notes, cells.has_padding)

    def read(self, fields: Fields) -> Record:
        if fields.kind == "preferences":
            return self._preference()
        name = fields.names[0]
        value = self.cells.require(name)
        if fields.kind == "documents":
            return self._text(value, name)
        if fields.kind == "chats":
            return self._without_empty_replies(self._chat([], self.messages.turns(value, name)))

        response_name = fields.names[1]
        response = self.cells.require(response_name)
        record = self._exchange(self._with_input(value, name), name, response, response_name)
        if isinstance(record, Pair):
            return record
        return self._without_empty_replies(self._with_history_trained(record))

    def question(self, name: str) -> Pair | Chat:
        """The prompt in that field, with an empty response."""
        return self._exchange(self._with_input(self.cells.require(name), name), name, "", "response")

    def _text(self, value: Any, name: str) -> str:
        return as_text(value, self.where, f"the field {name}")

    def _with_input(self, prompt: Any, name: str) -> Any:
        """Alpaca's instruction is about its input, and Dolly's about its context."""
        if name.strip().lower() != "instruction" or not isinstance(prompt, str):
            return prompt
        subject = self.cells.take_text("input", "context")
        return f"{prompt}\n\n{subject}" if prompt and subject.strip() else prompt or subject

    def _exchange(self, prompt: Any, prompt_name: str, response: Any, response_name: str) -> Pair | Chat:
        """A pair or a chat, from two sides that are each a text or messages. Only the response is trained on."""
        if are_messages(prompt) and are_messages(response):  # As in a table's cells. One alone may be the very text.
            prompt = unwrapped(prompt)
            response = unwrapped(response)
        if any(isinstance(side, str) and are_messages(side) for side in (prompt, response)):
            self.notes.add("have a prompt or a response that is messages written as JSON, read as text", self.where)
        is_chat = _is_a_chat(prompt) or _is_a_chat(response) or self.cells.find("history", "tools")
        if not is_chat:
            system = self.cells.take_text(*SYSTEM_FIELDS)
            return Pair(self._text(prompt, prompt_name), self._text(response, response_name), system)
        asked = self._turns(prompt, prompt_name, role="user")
        return self._chat(self._history() + asked, self._turns(response, response_name, role="assistant"))

    def _turns(self, value: Any, name: str, role: str) -> list[Turn]:
        if _is_a_chat(value):
            return self.messages.turns(value, name)
        return [Turn(Message(role=role, content=self._text(value, name)), weighted=role == "assistant")]

    def _history(self) -> list[Turn]:
        history = unwrapped(self.cells.take("history")) or []
        if are_messages(history):
            return self.messages.turns(history, "history")
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise UsageError(f"{self.where}: history should be a list of [prompt, response] pairs.")
        turns = []
        for prompt, response in history:
            turns += self._turns(prompt, "history", "user") + self._turns(response, "history", "assistant")
        return turns

    def _with_history_trained(self, chat: Chat) -> Chat:
        """Alpaca's history holds earlier exchanges of the same example, whose responses are learnt too."""
        history = self._history()
        if not history:
            return chat
        first = chat.messages.index(history[0].message)
        replies = {first + index for index, turn in enumerate(history) if turn.weighted}
        return replace(chat, trained=chat.trained | (replies - {0}))

    def _chat(self, context: list[Turn], taught: list[Turn]) -> Chat:
        """The assistant's turns in `taught` are trained on. A turn that opens the chat answers nothing."""
        opening = self._system_turns([*context, *taught])
        turns = [*opening, *context, *taught]
        first_taught = len(opening) + len(context)
        trained = {index for index in range(first_taught, len(turns)) if turns[index].weighted}
        if 0 in trained:
            self.notes.add("open with the assistant, and that turn is not trained on", self.where)

        tools = self.cells.take("tools", "functions")
        options = unwrapped(self.cells.take("chat_template_kwargs")) or {}
        if not isinstance(options, Mapping):
            raise UsageError(f"{self.where}: chat_template_kwargs should be an object.")
        return Chat(
            messages=[turn.message for turn in turns],
            trained=frozenset(trained - {0}),
            tools=[] if tools is None else self.messages.tools(tools),
            options=as_json(options, self.where, drop_nulls=True),
        )

    def _system_turns(self, turns: list[Turn]) -> list[Turn]:
        """The row's system field, unless the chat has a system message of its own."""
        system = self.cells.take_text(*SYSTEM_FIELDS)
        if not system.strip():
            return []
        if not turns or turns[0].message["role"] not in INSTRUCTING_ROLES:
            return [Turn(Message(role="system", content=system), weighted=False)]
        if turns[0].message["content"] != system:
            self.notes.add("have a system field that is left out for the chat's own system message", self.where)
        return []

    def _without_empty_replies(self, chat: Chat) -> Chat:
        """Leave empty replies untrained, since they would teach the model to say nothing."""
        empty = {index for index in chat.trained if _is_empty(chat.messages[index])}
        if not empty:
            return chat
        self.notes.add("have an empty reply, which is not trained on", self.where)
        return replace(chat, trained=chat.trained - empty)

    def _preference(self) -> Preference:
        chosen = self.cells.require("chosen")
        rejected = self.cells.require("rejected")
        if are_messages(chosen) and are_messages(rejected):
            better = self.messages.turns(chosen, "chosen")
            worse = self.messages.turns(rejected, "rejected")
            may_be_the_very_text = isinstance(chosen, str) and better[0] != worse[0]
            if better[0].message["role"] != "assistant" and not may_be_the_very_text:
                return self._between_whole_chats(better, worse)

        name = self.cells.find(*PROMPT_FIELDS)
        if name is None:
            return self._between_whole_texts(chosen, rejected)
        prompt = self._with_input(self.cells.take(name), name)
        if name.strip().lower() in CHAT_FIELDS and are_messages(prompt):
            prompt = self._without_the_answer(unwrapped(prompt), name, chosen)
        return Preference(
            self._exchange(prompt, name, chosen, "chosen"), self._exchange(prompt, name, rejected, "rejected")
        )

    def _without_the_answer(self, chat: Any, name: str, chosen: Any) -> Any:
        """The chat without the chosen answer, with which it ends if the same rows are meant for SFT too."""
        last = self.messages.turns(chat, name)[-1].message
        if last["role"] != "assistant":
            return chat
        answer = self._turns(unwrapped(chosen) if are_messages(chosen) else chosen, "chosen", "assistant")[-1].message
        if last != answer or not isinstance(chat, list) or len(chat) == 1:
            raise UsageError(f"{self.where}: {name} ends with a reply that is not the chosen one. Remove that reply.")
        return chat[:-1]

    def _between_whole_chats(self, chosen: list[Turn], rejected: list[Turn]) -> Preference:
        """The prompt is the messages that the two share."""
        shared = 0
        while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared].message == rejected[shared].message:
            shared += 1
        if not shared or {chosen[shared].message["role"], rejected[shared].message["role"]} != {"assistant"}:
            raise UsageError(f"{self.where}: chosen and rejected should be the same chat up to an assistant's turn.")
        prompt = chosen[:shared]
        return Preference(self._chat(prompt, chosen[shared:]), self._chat(prompt, rejected[shared:]))

    def _between_whole_texts(self, chosen: Any, rejected: Any) -> Preference:
        """The prompt is the words with which both begin."""
        if not isinstance(chosen, str) or not isinstance(rejected, str):
            raise UsageError(f"{self.where} has chosen and rejected answers, but no prompt.")
        better = self._text(chosen, "chosen")
        worse = self._text(rejected, "rejected")
        shared = os.path.commonprefix([better, worse])  # noqa: RUF071 (they are texts, and not paths)
        prompt = shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)].rstrip(" ")
        if not prompt.strip():
            lack = "no field named prompt" if find_key(self.cells.row, "prompt") is None else "an empty prompt"
            raise UsageError(f"{self.where} has {lack}, and chosen and rejected do not begin alike.")
        cut = len(prompt)
        return Preference(Pair(prompt, better[cut:], verbatim=True), Pair(prompt, worse[cut:], verbatim=True))


def _is_a_chat(value: Any) -> bool:
    return not isinstance(value, str) and are_messages(value)


def _is_empty(reply: Message) -> bool:
    return not (reply["content"].strip() or reply.get("tool_calls") or reply.get("reasoning_content"))


# Keys of copies and near copies


class RowKeys(NamedTuple):
    own: int = 0
    family: int = 0


def keys_of(record: Record) -> RowKeys:
    """Rows with one first prompt are a family. So are documents with one lowest passage, as near copies have."""
    own = key_of(_plain("\0".join(texts_in(record))))
    if not isinstance(record, str):
        prompt = _plain(_prompt_of(record))
        return RowKeys(own, key_of(prompt) if prompt else own)
    passages = passage_keys(np.frombuffer(_plain(record[:COMPARED_CHARACTERS]), np.uint8), PASSAGE_BYTES)
    return RowKeys(own, int(passages.min()) if len(passages) else own)


def _prompt_of(record: Pair | Chat | Preference) -> str:
    if isinstance(record, Preference):
        is_cut_from_a_text = isinstance(record.chosen, Pair) and record.chosen.verbatim
        return record.prompt if is_cut_from_a_text else _prompt_of(record.chosen)
    if isinstance(record, Pair):
        return record.prompt
    return next((message["content"] for message in record.messages if message["role"] == "user"), "")


def _plain(text: str) -> bytes:
    """The text without case, spacing and a closing mark."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".!?").encode()
