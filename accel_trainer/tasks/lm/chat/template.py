"""Rendering a chat with a Jinja template, and finding the assistant's turns in the result."""

from collections.abc import Mapping
from datetime import date
from functools import cached_property
from typing import Any

from accel_trainer import UsageError
from accel_trainer.tasks.lm.chat.chat import Chat
from accel_trainer.tasks.lm.chat.jinja import REMEDY, JinjaTemplate, Refusal
from accel_trainer.tasks.lm.chat.renderer import Rendered, Renderer

_PLAIN_TOOLS = (
    "{% if tools %}{{ 'tools:\\n' }}{% for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}{% endif %}"
)
_PLAIN_REASONING = (
    "{% if message.reasoning_content %}{{ '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}"
)
_PLAIN_CALLS = (
    "{% for call in message.tool_calls or [] %}"
    "{{ '\\n' if message.content or not loop.first else '' }}"
    "{{ '<tool_call>' }}{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}"
    "{{ '</tool_call>' }}{% endfor %}"
)

#: What a row's options may not set: what we give the template, and the functions that it calls.
RESERVED_OPTIONS = frozenset(
    {"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template"}
    | {"strftime_now", "raise_exception", "namespace", "dict", "range"}
    | {f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}
)


def plain_template(with_start_token: bool) -> str:
    """The template for a tokenizer that has none, or whose own cannot write the data.

    Each message is its role, a colon and a line break, then its text. The end token closes the assistant's.
    """
    return (
        ("{{ bos_token }}" if with_start_token else "")
        + _PLAIN_TOOLS
        + "{% for message in messages %}{{ message.role + ':\\n' }}"
        + _PLAIN_REASONING
        + "{{ message.content or '' }}"
        + _PLAIN_CALLS
        + "{{ (eos_token or '') if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
        + "{{ 'assistant:\\n' if add_generation_prompt else '' }}"
    )


class ChatTemplate:
    def __init__(self, source: str | Mapping[str, str], special_tokens: Mapping[str, str], day: date) -> None:
        """`source` is a tokenizer's `chat_template`, which may be several by name. Templates see `day` as today."""
        self.special_tokens = special_tokens
        self.day = day
        self._sources = {"default": source} if isinstance(source, str) else dict(source)
        self._renderers: dict[str, Renderer] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Compiled templates cannot be pickled, so a worker process starts afresh."""
        return ChatTemplate, (self._sources, self.special_tokens, self.day)

    def render(self, chat: Chat, where: str) -> Rendered:
        try:
            return self._renderer_for(chat).render(chat)
        except Refusal as refusal:
            raise UsageError(f"{where}: {refusal}") from None

    def prompt(self, chat: Chat, where: str) -> str:
        """The chat, and what opens the assistant's next turn."""
        try:
            return self._renderer_for(chat).prompt(chat)
        except Refusal as refusal:
            raise UsageError(f"{where}: {refusal}") from None

    @cached_property
    def turn_ends(self) -> list[str]:
        """What the assistant writes last in a trained turn, after which generating must stop. A reply's comes first."""
        names = [name for name in ("default", "tool_use") if name in self._sources]
        try:
            stops = [stop for name in names for stop in self._renderer(name).markers({}).stops]
        except Refusal as refusal:
            raise UsageError(f"Chats cannot be written: {refusal}") from None
        return list(dict.fromkeys(stops))

    @cached_property
    def uses_date(self) -> bool:
        """Whether `day` can change what is written. The sandbox has no other way to the clock."""
        return any("strftime_now" in source for source in self._sources.values())

    def _renderer_for(self, chat: Chat) -> Renderer:
        for name in chat.options:
            if name in RESERVED_OPTIONS or name in self.special_tokens:
                raise Refusal(f"the row's variables for the chat template may not set {name!r}. Remove it.")
        return self._renderer("tool_use" if chat.tools and "tool_use" in self._sources else "default")

    def _renderer(self, name: str) -> Renderer:
        if name not in self._renderers:
            if name not in self._sources:
                names = ", ".join(sorted(self._sources))
                raise Refusal(f"none of the tokenizer's chat templates ({names}) is the default. {REMEDY}")
            self._renderers[name] = Renderer(JinjaTemplate(self._sources[name], self.special_tokens, self.day))
        return self._renderers[name]
