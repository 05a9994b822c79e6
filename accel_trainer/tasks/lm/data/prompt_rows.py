"""Prompts that the model answers itself in training, with all else that their rows hold."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from accel_trainer import UsageError
from accel_trainer.tasks.lm.chat.chat import Chat, Message
from accel_trainer.tasks.lm.config import EXACT_MATCH, LanguageModelConfig
from accel_trainer.tasks.lm.data.examples import Encoded, Encoder
from accel_trainer.tasks.lm.data.packing import Example
from accel_trainer.tasks.lm.data.prompt_format import PromptFormat
from accel_trainer.tasks.lm.readers.fields import PROMPT_NAMES, with_numbers
from accel_trainer.tasks.lm.readers.prompts import last_reply_in, reference_in
from accel_trainer.tasks.lm.readers.records import Pair, keys_of
from accel_trainer.tasks.lm.readers.row_format import RowFormat
from accel_trainer.tasks.lm.readers.rows import CsvRow, Number, Row

MOST_COLUMNS = 1000
_NUMBER_OR_NOTHING = re.compile(r"(-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?)?")


@dataclass(frozen=True)
class PromptRow:
    tokens: list[int]
    seed: int  # Decides what is sampled for it.
    where: str
    prompt: str | list[Message]  # A text if the row had one, and otherwise messages.
    columns: dict[str, Any]  # Each that any row of its file has, with None where this one lacks it.
    reference: str | None  # The right answer, if a reward needs one.

    @classmethod
    def of(
        cls, tokens: list[int], seed: int, details: Mapping[str, Any], is_numeric: Mapping[str, bool | None]
    ) -> Self:
        """`details` and `is_numeric` are what `PromptEncoder` gave."""
        columns = {name: details["columns"].get(name) for name in is_numeric}
        for name, value in columns.items():
            if is_numeric[name]:
                columns[name] = Number(value).parsed() if value else None
        return cls(tokens, seed, details["where"], details["prompt"], columns, details["reference"])


@dataclass(frozen=True)
class PromptBatch:
    rows: list[PromptRow]


class PromptEncoder(Encoder):
    """Each row becomes one example with no targets. It counts as long as its prompt and the longest reply."""

    def __init__(
        self,
        row_format: RowFormat,
        form: PromptFormat,
        length: int,
        token_limit: int | None,
        config: LanguageModelConfig,
    ) -> None:
        super().__init__(row_format, form, length, token_limit)
        self.reply_tokens = config.rollout.max_tokens
        self.has_rewards = config.objective == "grpo"
        self.needs_reference = any(not term.place and term.name == EXACT_MATCH for term in config.reward_terms)
        self._is_numeric: dict[str, bool | None] = {}

    def key(self) -> object:
        return super().key(), self.reply_tokens, self.needs_reference

    def numeric_columns(self) -> dict[str, bool | None]:
        return self._is_numeric

    def encode(self, rows: Iterable[Row]) -> Iterator[Encoded]:
        for where, row in rows:
            self.notes.next_row()
            yield self._encode_row(where, {"prompt": row} if type(row) is str else row)

    def _encode_row(self, where: str, row: Any) -> Encoded:
        prompt = self.row_format.read(where, row, self.notes)
        assert isinstance(prompt, Pair | Chat)
        tokens = np.array(self.form.tokens_of_prompt(prompt, where), np.int64)
        self._require_known(tokens, where)
        self.lengths[len(tokens) + self.reply_tokens] += 1
        if len(tokens) + self.reply_tokens > self.length + 1:
            self.notes.add("dropped because the prompt and --rollout.max-tokens exceed --data.context", where)
            self.too_long += 1
            return Encoded([], keys_of(prompt))

        prompt_field = next(iter(self.fields.names), None)
        reference = None
        if self.needs_reference:
            reference = reference_in(row, where, self.row_format.reference_field, prompt_field)
        if not self.has_rewards:
            self._note_what_is_unused(row, where, prompt_field)
        details = {
            "where": where,
            "prompt": prompt.prompt if isinstance(prompt, Pair) else prompt.messages,
            "columns": self._columns_of(row, where) if self.has_rewards else {},
            "reference": reference,
        }
        return Encoded([Example(tokens, np.zeros(len(tokens), bool))], keys_of(prompt), details=details)

    def _columns_of(self, row: Mapping[str, Any], where: str) -> dict[str, Any]:
        """A CSV column that holds nothing but numbers is given as numbers, as `datasets` would give it."""
        columns = {name: with_numbers(value, where) for name, value in row.items() if name != "prompt"}
        for name, value in columns.items():
            may_be_a_number = bool(_NUMBER_OR_NOTHING.fullmatch(value)) if isinstance(row, CsvRow) else None
            self._is_numeric[name] = self._is_numeric.get(name, True) and may_be_a_number
        if len(self._is_numeric) > MOST_COLUMNS:
            raise UsageError(f"{where}: the rows so far have over {MOST_COLUMNS:,} fields, which is the limit.")
        return columns

    def _note_what_is_unused(self, row: Mapping[str, Any], where: str, prompt_field: str | None) -> None:
        if last_reply_in(row, where, prompt_field) is not None:
            self.notes.add("end with a reply, which the model's own replaces, since the first row has none", where)
        for name in row:
            if name.strip().lower() not in (*PROMPT_NAMES, "system", "tools") and name != prompt_field:
                self.notes.unused(name, where)
