"""The messages with which a template is tried. Each text is one that no template writes by itself."""

import re

from accel_trainer.tasks.lm.chat.chat import Message, Tool

QUESTION = "trial1x"
ANSWER = "trial2x"
THOUGHT = "trial3x"
FUNCTION = "trial4x"
VALUE = "trial5x"
OUTPUT = "trial6x"
FOLLOW_UP = "trial7x"
DESCRIPTION = "trial8x"
ANY_TEXT = re.compile(r"trial\dx|call00001")  # The second is the id that the call gets if its own is too long.

ARGUMENTS = {"key": VALUE}
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
TOOLS: list[Tool] = [
    {"type": "function", "function": {"name": FUNCTION, "description": DESCRIPTION, "parameters": _PARAMETERS}}
]

ASK: Message = {"role": "user", "content": QUESTION}
ASK_AGAIN: Message = {"role": "user", "content": FOLLOW_UP}
REPLY: Message = {"role": "assistant", "content": ANSWER}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "id": "call_trial9x", "function": {"name": FUNCTION, "arguments": ARGUMENTS}}],
}
RESULT: Message = {"role": "tool", "content": OUTPUT}
REASONED_REPLY: Message = {**REPLY, "reasoning_content": THOUGHT}
REASONED_CALL: Message = {**CALL, "reasoning_content": THOUGHT}
