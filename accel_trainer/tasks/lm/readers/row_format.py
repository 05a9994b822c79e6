"""Telling which format each row has. The rows of one source may differ, as long as one objective suits them all."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from accel_trainer import UsageError
from accel_trainer.tasks.lm.chat.chat import Chat
from accel_trainer.tasks.lm.config import TextConfig
from accel_trainer.tasks.lm.readers.fields import (
    MEDIA_FIELDS,
    PREFERENCES,
    USUAL_FIELDS,
    Cells,
    Fields,
    RowNotes,
    as_text,
    named_by_flags,
    require_object,
)
from accel_trainer.tasks.lm.readers.messages import are_messages, read_messages
from accel_trainer.tasks.lm.readers.prompts import last_reply_in, prompt_in
from accel_trainer.tasks.lm.readers.records import Preference, Record, RecordReader, texts_in
from accel_trainer.tasks.lm.readers.rows import Row, Source

AskedObjective = Literal["auto", "sft", "dpo", "grpo", "distill"]

KTO_FIELDS = ("label", "kto_tag")


@dataclass(frozen=True)
class RowFormat:
    """How one source's rows are read. Its repr is in cache keys."""

    fields: Fields  # Those of the first row. For DPO alone their kind is "preferences".
    by_flags: bool = False  # Then every row must have them, and whatever else it has is merely named.
    objective: AskedObjective = "auto"
    reference_field: str | None = None  # Of prompts, if a flag names one.

    @classmethod
    def of(cls, source: Source, config: TextConfig, objective: AskedObjective) -> Self:
        where, row = first_row(source)
        named = named_by_flags(config)
        if objective == "grpo" or (
            objective == "distill" and not source.is_text and _lacks_a_reply(row, where, config)
        ):
            name = config.prompt_field or config.messages_field or config.text_field
            fields = Fields("prompts", () if name is None else (name,))
            return cls(fields, objective=objective, reference_field=config.response_field)
        if objective == "distill":
            objective = "sft"
        if source.is_text and named is not None:
            raise UsageError(
                f"{source.name} is plain text, and has no fields. For rows, add --data.format json or csv."
            )
        if source.is_text:
            return cls(Fields("text"))
        if isinstance(row, str) and named is None:
            return cls(Fields("documents"))

        require_object(row, where)
        if named is not None and not _is_a_preferences_prompt(named, row, where):
            return cls(named, by_flags=True)
        fields = _usual_fields(row, where, objective) or _with_blank_values(row, where)
        if fields == PREFERENCES and objective == "sft":
            fields = Fields("pairs", PREFERENCES.names)
        return cls(fields, objective=objective)

    def read(self, where: str, row: Any, notes: RowNotes) -> Record:
        """A row with chosen and rejected answers gives a Preference, whatever the objective."""
        if self.fields.kind == "text":
            return row
        if self.fields.kind == "prompts":
            return prompt_in({"prompt": row} if type(row) is str else row, where, *self.fields.names)
        if not self.fields.names:
            return as_text(row, where, "the row")

        cells = Cells(row, where)
        record = RecordReader(cells, notes).read(self._fields_of(row, where))
        left_over = cells.left_over()
        if left_over and self.fields.keeps_rows_whole and not self.by_flags:
            _refuse_what_is_not_trained_on(cells, left_over)
        for key in left_over:
            notes.unused(key, where)
        return record

    def texts(self, rows: Iterable[Row]) -> Iterator[str]:
        notes = RowNotes()
        for where, row in rows:
            yield from texts_in(self.read(where, row, notes))

    def has_chats(self, rows: Iterable[Row]) -> bool:
        for where, row in rows:
            record = self.read(where, row, RowNotes())
            if isinstance(record.chosen if isinstance(record, Preference) else record, Chat):
                return True
        return False

    def _fields_of(self, row: Mapping[str, Any], where: str) -> Fields:
        if self.by_flags:
            return self.fields
        own = PREFERENCES if self.fields.names == PREFERENCES.names else self.fields
        if not own.keeps_rows_whole and own.are_in(row):
            return own
        fields = _usual_fields(row, where, self.objective) or own
        if fields.keeps_rows_whole != own.keeps_rows_whole:
            raise UsageError(f"{where}: documents stand among prompts or chats. Give them apart, with --data.mix.")
        if self.objective != "sft" and (fields == PREFERENCES) != (own == PREFERENCES):
            raise UsageError(
                f"{where}: some rows have chosen and rejected answers, and others do not. Give them to separate "
                "runs, or train on the chosen answers with --objective sft."
            )
        return fields


def first_row(source: Source) -> Row:
    first = next(source.rows(), None)
    if first is None:
        raise UsageError(f"{source.name} is empty: it holds no text.")
    return first


def _lacks_a_reply(row: Any, where: str, config: TextConfig) -> bool:
    if not isinstance(row, Mapping):
        return False
    if config.prompt_field is not None:
        return config.response_field is None
    fields = named_by_flags(config) or _usual_fields(row, where, "sft")
    if fields is None:  # The first row may be blank.
        return not any(usual.are_in(row) for usual in USUAL_FIELDS)
    return fields.kind == "chats" and last_reply_in(row, where, *fields.names) is None


def _usual_fields(row: Mapping[str, Any], where: str, objective: AskedObjective) -> Fields | None:
    """For SFT, a row's own response goes before its chosen answer."""
    found = (fields for fields in USUAL_FIELDS if fields.have_values_in(row))
    first = next(found, None)
    if first == PREFERENCES and objective == "sft":
        for other in found:
            if other.keeps_rows_whole and not _is_a_preferences_prompt(other, row, where):
                return other
    return first


def _with_blank_values(row: Mapping[str, Any], where: str) -> Fields:
    for fields in USUAL_FIELDS:
        if fields.are_in(row):
            return fields
    if "completions" in row and "labels" in row:
        raise UsageError(f"{where} has completions with labels, for stepwise supervision, which is not supported.")
    raise UsageError(
        f"{where} has no field named text or messages, but only: {', '.join(row)}. Choose with "
        "--data.text-field, with --data.prompt-field and --data.response-field, or with --data.messages-field."
    )


def _is_a_preferences_prompt(fields: Fields, row: Mapping[str, Any], where: str) -> bool:
    """Whether `fields` name a chat that stops short of the row's chosen and rejected answers."""
    if fields.kind != "chats" or not PREFERENCES.have_values_in(row):
        return False
    chat = Cells(row, where).take(*fields.names)
    return are_messages(chat) and read_messages(chat, where)[-1]["role"] != "assistant"


def _refuse_what_is_not_trained_on(cells: Cells, left_over: list[str]) -> None:
    remedy = "name the fields that are to be read, with --data.messages-field or --data.prompt-field"
    if (media := cells.find(*MEDIA_FIELDS)) in left_over:
        raise UsageError(f"{cells.where} has {media}, and only text is trained on. To go on without, {remedy}.")
    label = cells.find(*KTO_FIELDS)
    if label in left_over and str(cells.row[label]).lower() in ("true", "false", "0", "1"):
        raise UsageError(
            f"{cells.where} has a {label} that calls its answer good or bad, as for KTO, which is not supported. "
            f"Keep the good rows and remove that field or, if it means something else, {remedy}."
        )
