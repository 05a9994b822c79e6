"""Chat templates: one for tokenizers that have none, and finding the assistant's turns in what any of them writes."""

from typing import Any, NamedTuple, Protocol

from accel_trainer import UsageError

#: With `role` and `content`, and whatever else the data gives the template.
Message = dict[str, Any]

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role + ':\\n' + message.content }}"
    "{{ (eos_token or '') if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{{ 'assistant:\\n' if add_generation_prompt else '' }}"
)
PLACEHOLDER = "\0"


class Render(Protocol):
    def __call__(self, messages: list[Message], where: str, to_be_answered: bool = False) -> str: ...


class Turn(NamedTuple):
    """Where a message stands in a rendered chat, in characters, with the marker that ends it."""

    start: int
    stop: int


def assistant_turns(text: str, messages: list[Message], render: Render, where: str) -> list[Turn]:
    """`text` is all of `messages`, rendered. A turn that opens the chat answers nothing, and is left out."""
    turns: list[Turn] = []
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or index == 0:
            continue
        so_far = messages[: index + 1]
        turn = _turn_by_prefix(text, so_far, render, where)
        if turn is None:
            search_from = turns[-1].stop if turns else 0
            turn = _turn_by_search(text, so_far, search_from, render, where)
        turns.append(turn)
    return turns


def _turn_by_prefix(text: str, messages: list[Message], render: Render, where: str) -> Turn | None:
    """The last of `messages`, if the template writes a longer chat by adding to a shorter one."""
    before = render(messages[:-1], where, to_be_answered=True)
    through = render(messages, where).rstrip()
    if through.startswith(before) and text.startswith(through):
        return Turn(len(before), len(through))
    return None


def _turn_by_search(text: str, messages: list[Message], search_from: int, render: Render, where: str) -> Turn:
    """The last of `messages`, for a template that writes a turn differently once it is not the last."""
    *earlier, reply = messages
    # A placeholder for the content shows what the template ends the turn with.
    marked = render([*earlier, reply | {"content": PLACEHOLDER}], where)
    _, _, end_marker = marked.partition(PLACEHOLDER)
    _, _, answer = reply["content"].rpartition("</think>")  # Such templates drop an earlier turn's reasoning.
    wanted = answer.strip() + end_marker.rstrip()

    # The question may hold the words of its answer, so the search begins after it.
    question = earlier[-1]["content"].strip()
    question_start = text.find(question, search_from)
    if question_start >= 0:
        search_from = question_start + len(question)
    start = text.find(wanted, search_from)
    if start < 0:
        raise UsageError(f"{where}: the chat template changes message {len(messages)}, so it cannot be found.")
    return Turn(start, start + len(wanted))
