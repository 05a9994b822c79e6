"""Messages as OpenAI and ShareGPT write them, in the one form that templates are given."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from accel_trainer import UsageError
from accel_trainer.tasks.lm.chat.chat import THINK_END, THINK_START, Message, Tool, ToolCall
from accel_trainer.tasks.lm.readers.fields import LONGEST_NAME, Cells, RowNotes, as_json, as_text, find_key, unwrapped

ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
CALLING_ROLES = ("function_call", "tool_call")  # Such a message is the assistant's, and its text is the call.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
TEXT_PARTS = ("text", "input_text", "output_text")
REASONING_PARTS = ("thinking", "reasoning")
MEDIA_PARTS = ("image", "audio", "input_image", "input_audio")
CALL_KEYS = ("name", "function", "type", "id", "index")


class Turn(NamedTuple):
    message: Message
    weighted: bool  # False if the data says that it is not to be learnt.


class _Content(NamedTuple):
    text: str
    reasoning: str = ""


def read_messages(value: Any, where: str) -> list[Message]:
    return [turn.message for turn in MessageReader(where, RowNotes()).turns(value, "the chat")]


def are_messages(value: Any) -> bool:
    """Whether the value is one message or several, and not a text."""
    value = unwrapped(value)
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, Mapping):
        return False
    has_role = any(find_key(first, name) for name in ("role", "from"))
    return has_role and any(find_key(first, name) for name in ("content", "value", "tool_calls"))


class MessageReader:
    """Reads the messages of one row."""

    def __init__(self, where: str, notes: RowNotes, has_padding: bool = False) -> None:
        """With `has_padding`, a null in a call's arguments is another row's key, which a table has added."""
        self.where = where
        self.notes = notes
        self.has_padding = has_padding

    def turns(self, value: Any, field: str) -> list[Turn]:
        value = unwrapped(value)
        if isinstance(value, Mapping) and are_messages(value):
            value = [value]
        if not isinstance(value, list) or not all(isinstance(message, Mapping) for message in value):
            raise UsageError(f"{self.where}: {field} should be a list of objects with `role` and `content`.")
        return [self._turn(written, f"message {number} of {field}") for number, written in enumerate(value, 1)]

    def tools(self, value: Any) -> list[Tool]:
        """A bare function, as ShareGPT has it, is wrapped as OpenAI's are."""
        listed = unwrapped(value)
        if isinstance(listed, Mapping):
            listed = [listed]
        if isinstance(listed, list):
            listed = [unwrapped(tool) for tool in listed]
        if not isinstance(listed, list) or not all(isinstance(tool, Mapping) for tool in listed):
            raise UsageError(f"{self.where}: tools should be a list of objects that describe functions.")
        tools = as_json(listed, self.where, drop_nulls=self.has_padding and not isinstance(value, str))
        wrapped = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
        for function in (tool["function"] for tool in wrapped):
            if not isinstance(function, Mapping) or not isinstance(function.get("name", ""), str):
                raise UsageError(f"{self.where}: a tool's function should be an object whose name is a text.")
        return wrapped

    def _turn(self, written: Mapping[str, Any], name: str) -> Turn:
        cells = Cells(written, self.where)
        role = as_text(cells.take("role", "from"), self.where, f"the role of {name}").strip().lower()
        message = self._calling_message(cells, name) if role in CALLING_ROLES else self._message(cells, role, name)
        weighted = self._is_weighted(cells, name) if message["role"] == "assistant" else False
        if message["role"] != "assistant" and str(written.get("weight")) in ("0", "0.0"):
            cells.take("weight")  # It says what holds anyway.
        for key in cells.left_over():
            self.notes.unused(f"{key} (of a message)", self.where)
        return Turn(message, weighted)

    def _message(self, cells: Cells, role: str, name: str) -> Message:
        role = ROLES.get(role, role)
        if role not in KNOWN_ROLES:
            shown = repr(role[:LONGEST_NAME])
            self.notes.add(f"have the unknown role {shown}, whose text is not trained on", self.where)

        content = self._content(cells.take("content", "value"), role, name)
        message = Message(role=role, content=content.text)
        if role == "assistant":
            if reasoning := content.reasoning or cells.take_text(*REASONING_FIELDS):
                message["reasoning_content"] = reasoning
            if calls := self._calls(cells.take("tool_calls", "function_call"), name):
                message["tool_calls"] = calls
        has_content = any(cells.row.get(find_key(cells.row, key)) is not None for key in ("content", "value"))
        if not has_content and not message.keys() & {"tool_calls", "reasoning_content"}:
            raise UsageError(f"{self.where}: {name} has no content, or it is null.")

        if role == "tool" and (call_id := cells.take_text("tool_call_id")):
            message["tool_call_id"] = call_id
        if speaker := cells.take_text("name"):
            message["name"] = speaker
        return message

    def _calling_message(self, cells: Cells, name: str) -> Message:
        written = cells.take("content", "value")
        thought = ""
        if isinstance(written, str) and written.lstrip().startswith(THINK_START):
            before, end, written = written.partition(THINK_END)
            thought = as_text(before + end, self.where, name)
        calls = self._calls(written, name)
        if not calls:
            raise UsageError(f"{self.where}: {name} should be a call, and is empty.")
        return Message(role="assistant", content=thought, tool_calls=calls)

    def _is_weighted(self, cells: Cells, name: str) -> bool:
        weight = cells.take("weight")
        if weight is None or str(weight) in ("1", "1.0", "True"):
            return True
        if str(weight) in ("0", "0.0", "False"):
            return False
        raise UsageError(f"{self.where}: {name} has the weight {str(weight)[:LONGEST_NAME]}. Only 0 and 1 are known.")

    def _content(self, value: Any, role: str, name: str) -> _Content:
        if value is None:
            return _Content("")
        is_a_part = _is_part_of_a_result if role == "tool" else _is_part
        if isinstance(value, list) and all(map(is_a_part, value)):
            return self._parts(value, role, name)
        if role == "tool" and isinstance(value, list | Mapping):  # A result that was not made a text.
            return _Content(json.dumps(as_json(value, self.where, self.has_padding), ensure_ascii=False))
        return _Content(as_text(value, self.where, name))

    def _parts(self, parts: list[Any], role: str, name: str) -> _Content:
        texts = []
        thoughts = []
        for part in parts:
            cells = Cells({"text": part} if isinstance(part, str) else part, self.where)
            kind = cells.take_text("type") or "text"
            if kind in TEXT_PARTS:
                texts.append(cells.take_text("text", "value", "content"))
            elif kind in REASONING_PARTS and role == "assistant":
                thoughts.append(cells.take_text(*REASONING_PARTS, "text", "value", "content"))
            else:
                shown = repr(kind[:LONGEST_NAME])
                raise UsageError(f"{self.where}: {name} has a part of type {shown}, and only text is trained on.")
            for key in cells.left_over():
                self.notes.unused(f"{key} (of a message's part)", self.where)
        return _Content("".join(texts), "".join(thoughts))

    def _calls(self, value: Any, name: str) -> list[ToolCall]:
        if value is None:
            return []
        drop_nulls = self.has_padding and not isinstance(value, str)
        listed = unwrapped(value)
        return [self._call(call, name, drop_nulls) for call in (listed if isinstance(listed, list) else [listed])]

    def _call(self, written: Any, name: str, drop_nulls: bool) -> ToolCall:
        function = (written.get("function") or written) if isinstance(written, Mapping) else None
        if not isinstance(function, Mapping) or not function.get("name"):
            raise UsageError(f"{self.where}: a call in {name} should be JSON with `name` and `arguments`.")

        cells = Cells(function, self.where)
        given = cells.take("arguments", "parameters", "args", "input") or {}
        beside = [] if function is written else Cells(written, self.where).left_over()
        for key in (*cells.left_over(), *beside):
            if key not in CALL_KEYS:
                self.notes.unused(f"{key} (of a call)", self.where)
        arguments = unwrapped(given)
        if not isinstance(arguments, Mapping):
            raise UsageError(f"{self.where}: the arguments of a call in {name} are not a JSON object.")
        call = ToolCall(
            type="function",
            function={
                "name": as_text(function["name"], self.where, f"the name of a call in {name}"),
                "arguments": as_json(arguments, self.where, drop_nulls and not isinstance(given, str)),
            },
        )
        if written.get("id"):
            call["id"] = as_text(written["id"], self.where, f"the id of a call in {name}")
        return call


def _is_part(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, Mapping) and bool(value.keys() & {"type", "text"}))


def _is_part_of_a_result(value: Any) -> bool:
    """A tool's result may well be a list of its own, of texts or of things that have a type."""
    return isinstance(value, Mapping) and str(value.get("type")).startswith((*TEXT_PARTS, *MEDIA_PARTS))
