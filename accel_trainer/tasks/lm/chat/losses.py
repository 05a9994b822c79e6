"""What a template left out of a chat: a cause to refuse it, or a loss to warn of."""

from accel_trainer.tasks.lm.chat.skeleton import Kind, Skeleton
from accel_trainer.tasks.lm.chat.writer import REMEDY, Refusal

NO_CALLS = f"the chat template cannot write tool calls. {REMEDY}"
NO_RESULTS = f"the chat template cannot write the results of tool calls. {REMEDY}"

# Each completes "3 row(s) ...".
REASONING = "have reasoning that the chat template leaves out"
EARLIER_REASONING = "have reasoning in earlier turns, which the chat template leaves out"
SYSTEM = "have system text that the chat template leaves out"
TOOLS = "have tool definitions that the chat template leaves out"
BESIDE_CALL = "have text beside a tool call, which the chat template leaves out"
PART_OF_REPLY = "have a reply of which the chat template leaves out a part"
REWRITTEN = "have text that the chat template rewrites"
NO_END = "have a reply that the chat template ends with no marker, so that the model does not learn to stop"


def find_losses(skeleton: Skeleton, written: set[int], trained: frozenset[int]) -> list[str]:
    """`written` has the numbers of the slots that the template wrote."""
    messages = skeleton.request.messages
    lost = [slot for number, slot in enumerate(skeleton.slots) if number not in written and slot.kind is not Kind.NAME]
    if not lost:
        return []
    kept = {skeleton.slots[number] for number in written}
    kept_kinds = {slot.kind for slot in kept}
    kept_messages = {slot.message for slot in kept if slot.kind is not Kind.NAME}
    last_reply = max((index for index, message in enumerate(messages) if message["role"] == "assistant"), default=0)

    losses = []
    for slot in lost:
        message = messages[slot.message]
        if slot.kind in (Kind.FUNCTION, Kind.ARGUMENT):
            if Kind.FUNCTION not in kept_kinds:
                raise Refusal(NO_CALLS)
            calls = "some of the parallel tool calls" if len(message["tool_calls"]) > 1 else "all or part of the call"
            raise Refusal(f"the chat template leaves out {calls} in message {slot.message + 1}. {REMEDY}")
        if message["role"] == "tool":
            raise Refusal(NO_RESULTS)
        if slot.message in trained and slot.message not in kept_messages and "tool_calls" not in message:
            raise vanished(slot.message)
        if slot.kind is Kind.REASONING:
            losses.append(REASONING if slot.message == last_reply else EARLIER_REASONING)
        elif "tool_calls" in message:
            losses.append(BESIDE_CALL)
        elif slot.message in trained and slot not in kept:
            raise vanished(slot.message)
        elif slot.message in trained:
            losses.append(PART_OF_REPLY)
        elif message["role"] in ("system", "developer"):
            losses.append(SYSTEM)
        else:
            losses.append(f"have text with the role {message['role']!r}, which the chat template leaves out")
    return list(dict.fromkeys(losses))


def vanished(index: int) -> Refusal:
    return Refusal(f"the chat template leaves out the reply in message {index + 1}. {REMEDY}")
