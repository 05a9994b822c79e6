"""The prompt in a row of any format that training reads, or in one that has no answer yet."""

from collections.abc import Iterator, Mapping
from typing import Any

from accel_trainer import UsageError
from accel_trainer.tasks.lm.chat.chat import Chat
from accel_trainer.tasks.lm.readers.fields import (
    CHAT_FIELDS,
    PREFERENCES,
    Cells,
    Fields,
    RowNotes,
    as_text,
    find_key,
)
from accel_trainer.tasks.lm.readers.records import Pair, Preference, RecordReader
from accel_trainer.tasks.lm.readers.row_format import MEDIA_FIELDS
from accel_trainer.tasks.lm.readers.rows import Row, Source

#: A row's prompt is in the first of these that it has.
USUAL_NAMES = (*CHAT_FIELDS, "prompt", "instruction", "question")
#: Beside one of those these are something else, perhaps with the answer in it. So they never stand in for an empty one.
OTHER_NAMES = ("input", "text")


def rows_of(source: Source) -> Iterator[Row]:
    """The source's rows as objects. A bare text, or a line of a text file, becomes the field `prompt`."""
    for where, row in _lines_of(source) if source.is_text else source.rows():
        yield where, {"prompt": row} if type(row) is str else row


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

    usual = USUAL_NAMES if any(find_key(row, name) for name in USUAL_NAMES) else OTHER_NAMES
    name = cells.find(*usual if named is None else [named])
    if name is None:
        raise UsageError(_lack_of_a_prompt(row, where, named))
    if name.strip().lower() in CHAT_FIELDS:
        chat = reader.read(Fields("chats", (name,)))
        assert isinstance(chat, Chat)
        return _unanswered(chat, where)
    if name.strip().lower() == "text" and isinstance(row[name], str):
        return Pair(as_text(row[name], where, f"the field {name}"), "")
    return _unanswered(reader.question(name), where)


def _lack_of_a_prompt(row: Mapping[str, Any], where: str, named: str | None) -> str:
    if blank := next((name for name in ([named] if named else USUAL_NAMES) if find_key(row, name)), None):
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
