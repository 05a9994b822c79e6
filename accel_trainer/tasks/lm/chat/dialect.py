"""The form in which a template wants its messages, found by experiment, and putting a chat into that form."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import product
from typing import Any

from accel_trainer.tasks.lm.chat import trials
from accel_trainer.tasks.lm.chat.chat import THINK_END, THINK_START, Chat, Message, ToolCall
from accel_trainer.tasks.lm.chat.jinja import JinjaTemplate, RawMessage, Request

USUAL_REASONING_KEY = "reasoning_content"
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")  # As Mistral's templates demand.
_REASONING_WORD = re.compile(r"\b\w*(?:reason|think|thought|plan)\w*")


class Reasoning(Enum):
    INLINE = auto()  # Between <think> and </think>, before the content.
    FIELD = auto()  # Under a key of the message.
    PART = auto()  # As the first of the content's parts.


@dataclass(frozen=True)
class Dialect:
    content_as_parts: bool = False
    arguments_as_json: bool = False
    no_empty_content_beside_call: bool = False
    short_ids: bool = False
    reasoning: Reasoning = Reasoning.INLINE
    reasoning_key: str = USUAL_REASONING_KEY
    keeps_inline_reasoning: bool = True
    knows_developer: bool = False

    def adapt(self, chat: Chat) -> Request:
        messages = [self._message(message) for message in chat.messages]
        self._link_results(messages)
        return Request(messages, chat.tools, chat.options)

    def _message(self, message: Message) -> RawMessage:
        raw: RawMessage = dict(message)
        if raw["role"] == "developer" and not self.knows_developer:
            raw["role"] = "system"
        if raw["role"] == "assistant":
            self._place_reasoning(raw)
        if calls := raw.pop("tool_calls", None):
            raw["tool_calls"] = [self._call(call) for call in calls]
        if calls and not raw["content"] and self.no_empty_content_beside_call:
            del raw["content"]
        elif self.content_as_parts and isinstance(raw["content"], str):
            raw["content"] = [{"type": "text", "text": raw["content"]}]
        return raw

    def _place_reasoning(self, raw: RawMessage) -> None:
        reasoning = raw.pop(USUAL_REASONING_KEY, "")
        if not reasoning and not self.keeps_inline_reasoning:
            opening, found, answer = raw["content"].lstrip().partition(THINK_END)
            if found and opening.startswith(THINK_START):
                reasoning = opening.removeprefix(THINK_START).strip()
                raw["content"] = answer.lstrip()
        if not reasoning:
            return
        if self.reasoning is Reasoning.INLINE:
            raw["content"] = f"{THINK_START}\n{reasoning}\n{THINK_END}\n\n{raw['content']}"
        elif self.reasoning is Reasoning.PART:
            raw["content"] = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": raw["content"]}]
        else:
            # transformers gives a template the first two, whichever of them the caller used.
            for key in (USUAL_REASONING_KEY, "thinking", self.reasoning_key):
                raw[key] = reasoning

    def _call(self, call: ToolCall) -> dict[str, Any]:
        function: dict[str, Any] = dict(call["function"])
        if self.arguments_as_json:
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return {**call, "function": function}

    def _link_results(self, messages: list[RawMessage]) -> None:
        """Give each call an id, and each result the id and the name of its call."""
        answered = list(_results_and_calls(messages))  # Before any id is changed.
        calls = (call for message in messages for call in message.get("tool_calls", ()))
        for number, call in enumerate(calls, start=1):
            if not call.get("id") or (self.short_ids and not _SHORT_ID.fullmatch(call["id"])):
                call["id"] = f"call{number:05}"
        for result, call in answered:
            result["tool_call_id"] = call["id"]
            result.setdefault("name", call["function"]["name"])


def _results_and_calls(messages: list[RawMessage]) -> Iterator[tuple[RawMessage, dict[str, Any]]]:
    unanswered: list[dict[str, Any]] = []
    for message in messages:
        if "tool_calls" in message:
            unanswered += message["tool_calls"]
        elif message["role"] != "tool":
            unanswered = []
        elif unanswered:
            yield message, unanswered.pop(_answered_call(message, unanswered))


def _answered_call(result: RawMessage, calls: list[dict[str, Any]]) -> int:
    """Which of `calls` a result answers: by id, or else by name, or else the first."""
    ids = [call.get("id") or "" for call in calls]
    if (result.get("tool_call_id") or None) in ids:
        return ids.index(result["tool_call_id"])
    names = [call["function"]["name"] for call in calls]
    return names.index(result["name"]) if result.get("name") in names else 0


def learn_dialect(writer: JinjaTemplate) -> Dialect:
    dialect = Dialect(knows_developer=re.search("""['"]developer['"]""", writer.source) is not None)
    with_parts = replace(dialect, content_as_parts=True)
    if not _writes_reply(writer, dialect) and _writes_reply(writer, with_parts):
        dialect = with_parts
    return _with_reasoning_form(writer, _with_call_form(writer, dialect))


def _writes_reply(writer: JinjaTemplate, dialect: Dialect) -> bool:
    text = writer.attempt(dialect.adapt(Chat([trials.ASK, trials.REPLY])))
    return trials.QUESTION in text and trials.ANSWER in text


def _with_call_form(writer: JinjaTemplate, dialect: Dialect) -> Dialect:
    chat = Chat([trials.ASK, trials.CALL], tools=trials.TOOLS)
    for short_ids, as_json in product((False, True), repeat=2):
        form = replace(dialect, short_ids=short_ids, arguments_as_json=as_json)
        bare_form = replace(form, no_empty_content_beside_call=True)
        text = writer.attempt(form.adapt(chat))
        bare_text = writer.attempt(bare_form.adapt(chat))
        if _has_sound_arguments(text):
            # Some templates write an empty block for empty content, which no model is meant to generate.
            ends_alike = bare_text.endswith(text[text.index(trials.VALUE) :])
            return bare_form if ends_alike and len(bare_text) < len(text) else form
        if _has_sound_arguments(bare_text):
            return bare_form
    return dialect


def _has_sound_arguments(text: str) -> bool:
    as_python = repr(trials.ARGUMENTS) in text
    encoded_twice = f'{trials.VALUE}\\"' in text
    return trials.VALUE in text and not as_python and not encoded_twice


def _with_reasoning_form(writer: JinjaTemplate, dialect: Dialect) -> Dialect:
    keys = dict.fromkeys([USUAL_REASONING_KEY, *_REASONING_WORD.findall(writer.source)])
    forms = [replace(dialect, reasoning=Reasoning.FIELD, reasoning_key=key) for key in keys]
    if re.search("""['"]thinking['"]""", writer.source):
        forms.append(replace(dialect, reasoning=Reasoning.PART))
    # Some templates write reasoning only beside a call, or only when asked to.
    for form, message in product(forms, (trials.REASONED_REPLY, trials.REASONED_CALL)):
        chat = Chat([trials.ASK, message], tools=trials.TOOLS, options={"enable_thinking": True})
        text = writer.attempt(form.adapt(chat))
        if trials.THOUGHT in text and f"'thinking': '{trials.THOUGHT}'" not in text:
            # Inline reasoning stays if the template finds it there, or if moving it would lose it from every reply.
            keeps_inline = THINK_END in writer.sought_tags() or message is trials.REASONED_CALL
            return replace(form, keeps_inline_reasoning=keeps_inline)
    return dialect
