"""The prompt in a row of any format that training reads, or in one that has no answer yet."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from accel_trainer import UsageError
from accel_trainer.tasks.lm.chat.chat import Chat
from accel_trainer.tasks.lm.readers.fields import (
    CHAT_FIELDS,
    MEDIA_FIELDS,
    PREFERENCES,
    PROMPT_NAMES,
    Cells,
    Fields,
    RowNotes,
    as_text,
    find_key,
)
from accel_trainer.tasks.lm.readers.messages import are_messages, read_messages
from accel_trainer.tasks.lm.readers.records import Pair, Preference, RecordReader
from accel_trainer.tasks.lm.readers.rows import Row, Source

#: Beside one of PROMPT_NAMES these are something else, perhaps with the answer in it.
#: So they never stand in for an empty one.
OTHER_NAMES = ("input", "text")
REFERENCE_NAMES = ("answer", "solution", "reference", "ground_truth", "response", "completion", "output")


def rows_of(source: Source) -> Iterator[Row]:
    """The source's rows as objects. A bare text, or a line of a text file, becomes the field `prompt`."""
    for where, row in _lines_of(source) if source.is_text else source.rows():
        yield where, {"prompt": row} if type(row) is str else row


def as_prompts(source: Source) -> Source:
    """The source, with each line of a text file as a row."""
    if not source.is_text:
        return source
    return replace(source, shards=[lambda advance: rows_of(source)], is_text=False, key=(source.key, "lines"))


def _lines_of(source: Source) -> Iterator[Row]:
    number = 0
    pending = ""
    file = None
    for name, piece in source.rows():
        if name != file:  # The one before has ended with a line end.
            file, number = name, 0
        *lines, pending = (pending + piece).split("\n")
        for line in lines:
            number += 1
            if line.strip():
                yield f"{file}, line {number}", line.rstrip()
    if pending.strip():
        yield f"{file}, line {number + 1}", pending.rstrip()


def prompt_in(row: Any, where: str, named: str | None = None) -> Pair | Chat:
    """What the model is to answer: a pair without its response, or a chat without its last reply.

    `named` is the field that holds it, if a flag has said so.
    """
    cells = Cells(row, where)
    reader = RecordReader(cells, RowNotes())
    if named is None and (media := cells.find(*MEDIA_FIELDS)):
        raise UsageError(f"{where} has {media}, and only text is read. To go on without, give --data.prompt-field.")
    if named is None and PREFERENCES.have_values_in(row):
        preference = reader.read(PREFERENCES)
        assert isinstance(preference, Preference)
        return _unanswered(preference.chosen, where)

    usual = PROMPT_NAMES if any(find_key(row, name) for name in PROMPT_NAMES) else OTHER_NAMES
    name = cells.find(*usual if named is None else [named])
    if name is None:
        raise UsageError(_lack_of_a_prompt(row, where, named))
    if name.strip().lower() in CHAT_FIELDS or (isinstance(row[name], str) and are_messages(row[name])):
        chat = reader.read(Fields("chats", (name,)))
        assert isinstance(chat, Chat)
        return _unanswered(chat, where)
    if name.strip().lower() == "text" and isinstance(row[name], str):
        return Pair(as_text(row[name], where, f"the field {name}"), "")
    return _unanswered(reader.question(name), where)


def last_reply_in(row: Any, where: str, named: str | None = None) -> str | None:
    """If the row's prompt is a chat that ends with the assistant, what that says."""
    chat = Cells(row, where).take(*PROMPT_NAMES if named is None else [named])
    last = read_messages(chat, where)[-1] if are_messages(chat) else None
    return last["content"] if last is not None and last["role"] == "assistant" else None


def reference_in(row: Any, where: str, named: str | None, prompt_field: str | None) -> str:
    """The right answer: in the field that is `named`, in one of the usual ones, or at the end of a chat."""
    cells = Cells(row, where)
    name = cells.find(*REFERENCE_NAMES if named is None else [named])
    if name is None:
        reference = last_reply_in(row, where, prompt_field) if named is None else None
    elif are_messages(row[name]):
        reference = read_messages(row[name], where)[-1]["content"]
    else:
        reference = as_text(row[name], where, f"the field {name}")
    if reference is None or not reference.strip():
        raise UsageError(
            f"{where} has no {named or 'answer'} for the exact_match reward to compare with. It has: "
            f"{', '.join(row)}. Fill it in, or choose the field with --data.response-field."
        )
    return reference


def _lack_of_a_prompt(row: Mapping[str, Any], where: str, named: str | None) -> str:
    if blank := next((name for name in ([named] if named else PROMPT_NAMES) if find_key(row, name)), None):
        return f"{where} has no prompt: its field {blank} is empty. Fill it in, or remove the row."
    wanted = "prompt or messages" if named is None else named
    return f"{where} has no text in a field named {wanted}. It has: {', '.join(row)}. Choose with --data.prompt-field."


def _unanswered(record: Pair | Chat, where: str) -> Pair | Chat:
    if isinstance(record, Pair):
        return Pair(record.prompt, "", record.system, record.verbatim)
    messages = list(record.messages)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise UsageError(f"{where} has no message to reply to.")
    return Chat(messages, tools=record.tools, options=record.options)
