"""The text that a record becomes, in training and in a prompt, and how a run stores that choice."""

import json
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, Self

from accel_trainer import UsageError, read_json
from accel_trainer.tasks.lm.chat.chat import Chat, Message
from accel_trainer.tasks.lm.chat.template import ChatTemplate
from accel_trainer.tasks.lm.chat.turns import Span
from accel_trainer.tasks.lm.migrate import migrated_format
from accel_trainer.tasks.lm.readers.fields import WHOLE_ROWS, Kind, RowNotes
from accel_trainer.tasks.lm.readers.records import Pair
from accel_trainer.tasks.lm.tokenizers.tokenizer import Tokenizer

HAD_MARKERS = "already have a start or end marker, which is not doubled"
TRIAL_QUESTION = "\0"
FORMAT_FILE = "format.json"


@dataclass(frozen=True)
class Style:
    """What a run settles about the form when it begins, and keeps."""

    kind: Kind
    takes_chats: bool  # Whether prompts go through the chat template.
    pairs_as_chats: bool
    day: date  # Some templates write today's date.


class Written(NamedTuple):
    text: str
    spans: list[Span]  # What is trained on.
    add_start: bool = False
    add_end: bool = False  # The end marker, which is then trained on too.


@dataclass(frozen=True)
class PromptFormat:
    """The form in which the model reads a record, in training and when it is prompted."""

    style: Style
    tokenizer: Tokenizer
    separator: str

    @property
    def kind(self) -> Kind:
        return self.style.kind

    @property
    def takes_chats(self) -> bool:
        return self.style.takes_chats

    @cached_property
    def template(self) -> ChatTemplate:
        return self.tokenizer.template(self.style.day)

    def key(self) -> object:
        """All that decides how prompts and chats are written, besides the tokenizer's files."""
        day = self.style.day if self.tokenizer.has_template and self.template.uses_date else None
        return self.separator, self.style.pairs_as_chats, day

    # Training

    def write_document(self, text: str, where: str, notes: RowNotes) -> Written:
        bare = self._without_end(self._without_start(text), [self.tokenizer.end_text])
        return self._between_markers("", text, where, notes) if bare.strip() else Written("", [])

    def _between_markers(self, prompt: str, response: str, where: str, notes: RowNotes) -> Written:
        """A marker that the text has stays in it, once, so that the tokens are the tokenizer's own for that text."""
        start, end = self.tokenizer.start_text, self.tokenizer.end_text
        text = prompt + response
        has_start = bool(start) and text.lstrip().startswith(start)
        has_end = bool(end) and response.rstrip().endswith(end)
        if has_start or has_end:
            notes.add(HAD_MARKERS, where)
        if has_start:
            text = _with_one_start(text, start)
        first_trained = max(0, len(text) - len(response))
        if has_end:
            text = self._without_end(text, [end]) + end
        return Written(text, [Span(first_trained, len(text))], add_start=not has_start, add_end=not has_end)

    def write(self, record: Pair | Chat, where: str, notes: RowNotes) -> Written:
        if isinstance(record, Chat):
            return self._write_chat(record, where, notes)
        if self.style.pairs_as_chats and self._is_rendered(record.prompt):
            notes.add("have a prompt that is already in the chat template's form, and is left so", where)
            if record.system:
                notes.unused("system", where)
            return self._write_rendered_pair(record)
        if self.style.pairs_as_chats and not record.verbatim:
            return self._write_chat(_as_chat(record), where, notes)
        if self.style.pairs_as_chats:
            notes.add("have no prompt of their own, and are trained on as they stand, without the template", where)
        return self._write_plain_pair(record, where, notes)

    def _write_plain_pair(self, pair: Pair, where: str, notes: RowNotes) -> Written:
        prompt = pair.prompt
        if not pair.verbatim:
            prompt = self._plain_prompt(pair.system, prompt) + self.separator
        return self._between_markers(prompt, pair.response, where, notes)

    def _write_rendered_pair(self, pair: Pair) -> Written:
        start = self.tokenizer.start_text
        has_start = bool(start) and pair.prompt.lstrip().startswith(start)
        prompt = _with_one_start(pair.prompt, start) if has_start else pair.prompt
        turn_end = next(iter(self.template.turn_ends), "")
        text = prompt + self._without_end(pair.response, self._end_markers) + turn_end
        return Written(text, [Span(len(prompt), len(text))], add_start=not has_start, add_end=not turn_end)

    def _write_chat(self, chat: Chat, where: str, notes: RowNotes) -> Written:
        if not chat.trained:
            return Written("", [])
        messages = [self._bare_message(message) for message in chat.messages]
        if messages != chat.messages:
            notes.add(HAD_MARKERS, where)
        rendered = self.template.render(replace(chat, messages=list(map(self._as_text, messages))), where)
        for loss in rendered.losses:
            notes.add(loss, where)
        return Written(rendered.text, rendered.spans)

    def _bare_message(self, message: Message) -> Message:
        content = self._without_end(self._without_start(message["content"]), self._end_markers)
        return message if len(content) == len(message["content"]) else {**message, "content": content}

    def _as_text(self, message: Message) -> Message:
        """A marker within a message is text, and ends no turn. The assistant may write those that have other uses."""
        only = self._turn_markers if message["role"] == "assistant" else None
        content = self.tokenizer.as_text(message["content"], only)
        return message if content == message["content"] else {**message, "content": content}

    @cached_property
    def _turn_markers(self) -> frozenset[str]:
        return frozenset(
            {*self._end_markers, *(marker for marker in self.tokenizer.markers if marker in self._trial_prompt)}
        )

    def _without_start(self, text: str) -> str:
        marker = self.tokenizer.start_text
        while marker and text.lstrip().startswith(marker):
            text = text.lstrip().removeprefix(marker).removeprefix(" ")
        return text

    def _without_end(self, text: str, markers: list[str]) -> str:
        while ending := next((marker for marker in markers if marker and text.rstrip().endswith(marker)), None):
            text = text.rstrip().removesuffix(ending)
        return text

    @cached_property
    def _end_markers(self) -> list[str]:
        """A template may end a turn with ordinary text, which is the user's to write too."""
        tokens = [end for end in self.template.turn_ends if end in self.tokenizer.markers]
        return [self.tokenizer.end_text, *tokens]

    def _is_rendered(self, prompt: str) -> bool:
        return bool(self._after_a_question) and prompt.rstrip().endswith(self._after_a_question)

    @cached_property
    def _after_a_question(self) -> str:
        """What the template writes between the user's text and the reply."""
        return self._trial_prompt.partition(TRIAL_QUESTION)[2].strip()

    @cached_property
    def _trial_prompt(self) -> str:
        return self.template.prompt(Chat([Message(role="user", content=TRIAL_QUESTION)]), "A trial prompt")

    # Prompting

    def tokens_of_prompt(self, prompt: Pair | Chat, where: str) -> list[int]:
        """A row's prompt, as it would stand before its response in training."""
        if isinstance(prompt, Chat):
            return self.prompt_tokens(prompt, where)
        if prompt.verbatim or (self.takes_chats and self._is_rendered(prompt.prompt)):
            return self._with_start(prompt.prompt)
        return self.prompt_tokens(Chat(_as_chat(prompt).messages[:-1]), where)

    def prompt_tokens(self, chat: Chat, where: str = "The prompt") -> list[int]:
        """Without `takes_chats` there may be only the user's message, after a system message if this is not text."""
        messages = chat.messages
        if self.takes_chats:
            bare = [self._as_text(self._bare_message(message)) for message in messages]
            return self.tokenizer.encode(self.template.prompt(replace(chat, messages=bare), where)).tolist()

        roles = [message["role"] for message in messages]
        if roles != ["user"] and (roles != ["system", "user"] or self.kind not in WHOLE_ROWS):
            raise UsageError(f"{where} is a chat. This model was not trained on chats, so it takes one prompt alone.")
        text = messages[-1]["content"]
        if self.kind in WHOLE_ROWS:
            system = messages[0]["content"] if len(messages) > 1 else ""
            text = self._plain_prompt(system, text) + self._separator_in_a_prompt
        return self._with_start(text)

    def _with_start(self, text: str) -> list[int]:
        tokenizer = self.tokenizer
        if tokenizer.start_text and text.lstrip().startswith(tokenizer.start_text):
            return tokenizer.encode(_with_one_start(text, tokenizer.start_text)).tolist()
        return [*tokenizer.start, *tokenizer.encode(text).tolist()]

    def _plain_prompt(self, system: str, prompt: str) -> str:
        return system + self.separator + self._without_start(prompt) if system else prompt

    def template_of_pairs(self) -> str:
        """A chat template that writes what `write` does without one, for the programs that will prompt an export."""
        start = "{{ bos_token }}" if self.tokenizer.start else ""
        if start and self._loses_its_space_after_the_start():
            start += "{{ ' ' }}"
        end = "eos_token" if self.tokenizer.end_text else json.dumps("\n")
        return (
            start + "{% for message in messages %}{{ message.content }}"
            f"{{% if message.role == 'assistant' %}}{{{{ {end} }}}}"
            f"{{% elif not (loop.last and add_generation_prompt) %}}{{{{ {json.dumps(self.separator)} }}}}"
            f"{{% else %}}{{{{ {json.dumps(self._separator_in_a_prompt)} }}}}{{% endif %}}{{% endfor %}}"
        )

    def _loses_its_space_after_the_start(self) -> bool:
        """SentencePiece puts a space before a text, and some of its ports do not when a marker comes first."""
        tokenizer = self.tokenizer
        after_the_marker = tokenizer.encode(tokenizer.start_text + "a").tolist()
        return after_the_marker != [*tokenizer.start, *tokenizer.encode("a").tolist()]

    @property
    def _separator_in_a_prompt(self) -> str:
        """In training, a space at its end became part of the response's first token."""
        return self.separator.removesuffix(" ") if self.tokenizer.kind == "subword" else self.separator


def _with_one_start(text: str, marker: str) -> str:
    """A text with one start marker, where it began with several or with spaces."""
    text = text.lstrip()
    while text.removeprefix(marker).lstrip().startswith(marker):
        text = text.removeprefix(marker).lstrip()
    return text


def _as_chat(pair: Pair) -> Chat:
    messages = [Message(role="user", content=pair.prompt), Message(role="assistant", content=pair.response)]
    if pair.system:
        messages.insert(0, Message(role="system", content=pair.system))
    return Chat(messages, trained=frozenset({len(messages) - 1}))


@dataclass(frozen=True)
class StoredFormat:
    """What a run settled about its data, so that a resume reads it alike and predicting needs none."""

    style: Style
    context: int
    cut_at: int | None  # The length to which examples were cut, if the context was then chosen to suit them.
    commits: dict[str, str]  # Of the hub's data sets, by name.
    split_by: Literal["content", "position"]
    needs_all_named: bool  # Whether a folder has splits only if every file is named for one.

    @classmethod
    def read(cls, folder: Path) -> Self:
        stored = migrated_format(read_json(folder / FORMAT_FILE), folder)
        style = Style(
            stored["kind"], stored["takes_chats"], stored["pairs_as_chats"], date.fromisoformat(stored["day"])
        )
        return cls(style, *(stored[name] for name in ("context", "cut_at", "commits", "split_by", "needs_all_named")))

    def as_json(self) -> bytes:
        others = {name: value for name, value in vars(self).items() if name != "style"}
        return json.dumps(vars(self.style) | others, default=date.isoformat).encode()
