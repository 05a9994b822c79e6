"""A conversation in the one form that templates are given, whichever form the data had."""

from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

THINK_START = "<think>"
THINK_END = "</think>"
INSTRUCTING_ROLES = ("system", "developer")

#: A function's description, as OpenAI writes it: {"type": "function", "function": {"name": ..., "parameters": ...}}.
Tool = dict[str, Any]


class Function(TypedDict):
    name: str
    arguments: dict[str, Any]


class ToolCall(TypedDict):
    type: str
    function: Function
    id: NotRequired[str]


class Message(TypedDict):
    role: str  # system, developer, user, assistant or tool. Another is passed on, for a template that may know it.
    content: str  # It may be empty, and may hold <think>...</think>.
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    trained: frozenset[int] = frozenset()  # Which of the assistant's messages are to be learnt, by index.
    tools: list[Tool] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # A row's variables for the template, as enable_thinking.
