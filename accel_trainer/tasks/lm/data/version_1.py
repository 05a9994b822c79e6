"""How format version 1 read rows, faults and all. It must not change.

A run of that version knows its data by a digest of these tokens. So this is how a resume tells data that is now read
better from data that has changed, and how such a run goes on if its data is now refused.
"""

import json
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from accel_trainer import UsageError
from accel_trainer.tasks.lm.chat.template import Span
from accel_trainer.tasks.lm.config import TextConfig
from accel_trainer.tasks.lm.data.cells import Cells, as_text
from accel_trainer.tasks.lm.data.examples import Encoder, WrittenRow
from accel_trainer.tasks.lm.data.fields import DOCUMENTS, Fields, named_by_flags
from accel_trainer.tasks.lm.data.form import Written
from accel_trainer.tasks.lm.data.layout import AskedObjective, Layout, first_row
from accel_trainer.tasks.lm.data.packing import Example
from accel_trainer.tasks.lm.data.source import Source
from accel_trainer.tasks.lm.tokenizers.subwords import as_subwords

ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
USUAL_FIELDS = (
    Fields("chats", ("messages",)),
    Fields("chats", ("conversations",)),
    Fields("pairs", ("prompt", "response")),
    Fields("pairs", ("prompt", "completion")),
    DOCUMENTS,
)
PLACEHOLDER = "\0"

Messages = list[dict[str, Any]]


class Version1Layout(Layout):
    @classmethod
    def of(cls, source: Source, config: TextConfig, objective: AskedObjective) -> Self:
        _, row = first_row(source)
        if isinstance(row, Mapping):
            usual = next((fields for fields in USUAL_FIELDS if fields.are_in(row)), None)
            if fields := named_by_flags(config) or usual:
                return cls(fields, by_flags=True)
        return super().of(source, config, objective)


class Version1Encoder(Encoder):
    def write(self, where: str, row: Any) -> WrittenRow:
        kind = self.fields.kind
        if kind == "text":
            return super().write(where, row)
        values = [Cells(row, where).require(name) for name in self.fields.names] or [row]
        if kind == "chats":
            return WrittenRow(where, [self._write_chat(_messages(values[0], where), where)])
        *prompts, response = [as_text(value, where, "a field") for value in values]
        prompt = prompts[0] + self.form.separator if prompts else ""
        text = prompt + response
        spans = [Span(len(prompt), len(text))] if response.strip() else []
        return WrittenRow(where, [Written(text, spans, add_start=True, add_end=True)])

    def tokenise(self, texts: list[Written]) -> list[Example]:
        """A prompt and its response were tokenised apart."""
        if self.fields.kind != "pairs":
            return super().tokenise(texts)
        examples = []
        for written in texts:
            cut = written.spans[0].start if written.spans else 0
            prompt, response = self.tokenizer.encode_all([written.text[:cut], written.text[cut:]])
            tokens = np.concatenate([prompt, response])
            examples.append(self._between_markers(Example(tokens, np.arange(len(tokens)) >= len(prompt)), written))
        return examples

    def _write_chat(self, messages: Messages, where: str) -> Written:
        text = self._render(messages, where) if messages else ""
        turns: list[Span] = []
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or index == 0:
                continue
            before = self._render(messages[:index], where, to_be_answered=True)
            through = self._render(messages[: index + 1], where).rstrip()
            if through.startswith(before) and text.startswith(through):
                turns.append(Span(len(before), len(through)))
            else:
                turns.append(self._search(text, messages[: index + 1], turns[-1].stop if turns else 0, where))
        return Written(text, turns)

    def _search(self, text: str, messages: Messages, search_from: int, where: str) -> Span:
        """The last of `messages`, for a template that writes a turn differently once it is not the last."""
        *earlier, reply = messages
        marked = self._render([*earlier, reply | {"content": PLACEHOLDER}], where)
        _, _, end_marker = marked.partition(PLACEHOLDER)
        _, _, answer = reply["content"].rpartition("</think>")
        wanted = answer.strip() + end_marker.rstrip()

        question = earlier[-1]["content"].strip()
        question_start = text.find(question, search_from)
        if question_start >= 0:
            search_from = question_start + len(question)
        start = text.find(wanted, search_from)
        if start < 0:
            raise UsageError(f"{where}: the chat template changes message {len(messages)}, so it cannot be found.")
        return Span(start, start + len(wanted))

    def _render(self, messages: Messages, where: str, to_be_answered: bool = False) -> str:
        try:
            return as_subwords(self.tokenizer).inner.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=to_be_answered,
                strftime_now=self.form.style.day.strftime,
            )
        except Exception as error:  # A template raises what it likes.
            raise UsageError(f"{where}: the chat template refuses these messages: {error}") from None


def _messages(value: Any, where: str) -> Messages:
    try:
        return [_message(written, where) for written in (json.loads(value) if isinstance(value, str) else value)]
    except (ValueError, RecursionError, TypeError, AttributeError):
        raise UsageError(f"{where} should have a list of objects with `role` and `content`.") from None


def _message(written: Mapping[str, Any], where: str) -> dict[str, Any]:
    role = as_text(written.get("role") or written.get("from"), where, "a role").lower()
    content = written.get("content", written.get("value"))
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("text") for part in content):
        content = "".join(str(part["text"]) for part in content)
    if content is None and written.get("tool_calls"):
        content = ""

    message = {key: value for key, value in written.items() if value is not None and key not in ("from", "value")}
    message["role"] = ROLES.get(role, role)
    message["content"] = as_text(content, where, "a message")
    return message
