"""Rendering a chat with a Jinja template, and finding the assistant's turns in the result."""

from collections.abc import Mapping
from datetime import date
from functools import cached_property
from typing import NamedTuple

from accel_trainer import UsageError
from accel_trainer.tasks.lm.chat.chat import Chat


class Span(NamedTuple):
    """A part of a text, in characters."""

    start: int
    stop: int


class Rendered(NamedTuple):
    text: str
    spans: list[Span]  # What is trained on, in order: each trained turn with the marker that ends it.
    #: What the template left out. Each completes "3 row(s) ...", and is the same for every row with that loss.
    losses: list[str]


def plain_template(with_start_token: bool) -> str:
    """For a tokenizer that has none."""
    return (
        ("{{ bos_token }}" if with_start_token else "")
        + "{% for message in messages %}{{ message.role + ':\\n' + message.content }}"
        "{{ (eos_token or '') if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
        "{{ 'assistant:\\n' if add_generation_prompt else '' }}"
    )


class ChatTemplate:
    def __init__(self, source: str | Mapping[str, str], special_tokens: Mapping[str, str], day: date) -> None:
        """`source` is a tokenizer's `chat_template`, which may be several by name. Templates see `day` as today."""
        self.source = source
        self.special_tokens = special_tokens
        self.day = day

    def render(self, chat: Chat, where: str) -> Rendered:
        text = self._write(chat, where, add_generation_prompt=False)
        spans = []
        for index in sorted(chat.trained):
            before = self.prompt(Chat(chat.messages[:index], tools=chat.tools), where)
            through = self._write(Chat(chat.messages[: index + 1], tools=chat.tools), where, False).rstrip()
            spans.append(Span(len(before), len(through)))
        return Rendered(text, spans, [])

    def prompt(self, chat: Chat, where: str) -> str:
        """The chat, and what opens the assistant's next turn."""
        return self._write(chat, where, add_generation_prompt=True)

    @cached_property
    def turn_ends(self) -> list[str]:
        """What the assistant writes last in a trained turn, after which generating must stop. A reply's comes first."""
        chat = Chat([{"role": "user", "content": "Q"}, {"role": "assistant", "content": "\0"}])
        return [self._write(chat, "A trial", False).partition("\0")[2].strip()]

    @cached_property
    def uses_date(self) -> bool:
        """Whether `day` can change what is written."""
        return "strftime_now" in str(self.source)

    def _write(self, chat: Chat, where: str, add_generation_prompt: bool) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            texts, _ = render_jinja_template(
                [chat.messages],
                tools=chat.tools or None,
                chat_template=self.source if isinstance(self.source, str) else self.source["default"],
                add_generation_prompt=add_generation_prompt,
                strftime_now=self.day.strftime,
                **self.special_tokens,
            )
        except Exception as error:  # A template raises what it likes, for instance if roles do not alternate.
            raise UsageError(f"{where}: the chat template refuses these messages: {error}") from None
        return texts[0]
