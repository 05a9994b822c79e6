"""Running one Jinja template, in transformers' sandbox, on messages that are already in the form that it wants."""

import re
from collections.abc import Mapping
from datetime import date
from typing import Any, NamedTuple

from accel_trainer.hf.private import compile_chat_template

#: A message as a template is given it.
RawMessage = dict[str, Any]

REMEDY = "Give another with --data.chat-template: a .jinja file, a model's folder or hub name, or plain."

_QUOTED = r"""(?:'([^'\n]*)'|"([^"\n]*)")"""
_SOUGHT = re.compile(
    rf"{_QUOTED}\s+(?:not\s+)?in\b|\b(?:startswith|endswith|r?split|r?partition|r?find|replace)\(\s*{_QUOTED}"
)
_TAG = re.compile(r"[<\[/][^\\]+")


class Refusal(Exception):
    """Why a chat cannot be written. It completes "FILE, line 3: ..."."""


class TemplateFailure(Refusal):
    """The template itself raised."""


class Request(NamedTuple):
    messages: list[RawMessage]
    tools: list[dict[str, Any]]
    options: Mapping[str, Any]


class JinjaTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], day: date) -> None:
        try:
            self._template = compile_chat_template(source)
        except Exception as error:
            raise Refusal(f"the chat template is not valid Jinja: {error}. {REMEDY}") from None
        self.source = source
        self.special_tokens = special_tokens
        self._variables = {**special_tokens, "documents": None, "strftime_now": day.strftime}

    def write(self, request: Request, to_be_answered: bool = False) -> str:
        variables = {
            **self._variables,
            **request.options,
            "messages": request.messages,
            "tools": request.tools or None,
            "add_generation_prompt": to_be_answered,
        }
        try:
            text: str = self._template.render(variables)
        except Exception as error:  # A template raises what it likes, for instance if roles do not alternate.
            raise TemplateFailure(f"the chat template refuses these messages: {error}") from None
        return text

    def attempt(self, request: Request, to_be_answered: bool = False) -> str:
        """Write for an experiment, giving nothing if the template refuses."""
        try:
            return self.write(request, to_be_answered)
        except TemplateFailure:
            return ""

    def sought_tags(self) -> set[str]:
        """What the template looks for inside messages, such as `</think>` or `/no_think`."""
        quoted = ("".join(groups) for groups in _SOUGHT.findall(self.source))
        return {text for text in quoted if _TAG.fullmatch(text)}
