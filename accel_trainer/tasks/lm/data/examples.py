"""From rows to examples: their tokens, and which of those are trained on."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from accel_trainer import UsageError
from accel_trainer.common.splits import key_of
from accel_trainer.tasks.lm.chat.chat import Chat
from accel_trainer.tasks.lm.chat.turns import Span
from accel_trainer.tasks.lm.data.packing import Example, Tokens
from accel_trainer.tasks.lm.data.prompt_format import PromptFormat, Written
from accel_trainer.tasks.lm.readers.fields import RowNotes
from accel_trainer.tasks.lm.readers.records import Pair, Preference, RowKeys, keys_of
from accel_trainer.tasks.lm.readers.row_format import RowFormat
from accel_trainer.tasks.lm.readers.rows import Row

BATCH_CHARACTERS = 2**19  # Tokenised in one call.
ROW_OVERHEAD = 64  # In characters, so that a batch of empty rows ends too.


class Encoded(NamedTuple):
    """What one row became."""

    examples: list[Example]  # None if it is dropped; for DPO the chosen and the rejected; otherwise one.
    keys: RowKeys
    prompt: int = 0  # For a row with chosen and rejected answers, the key of its exact prompt.
    details: dict[str, Any] | None = None  # For a prompt, what rewards are told of its row.


class WrittenRow(NamedTuple):
    where: str
    texts: list[Written]
    keys: RowKeys
    prompt: int = 0


class Encoder:
    def __init__(self, row_format: RowFormat, form: PromptFormat, length: int, token_limit: int | None = None) -> None:
        """`length` is the most inputs of an example. The model lacks the tokenizer's own ids from `token_limit` on."""
        self.row_format = row_format
        self.fields = row_format.fields
        self.form = form
        self.tokenizer = form.tokenizer
        self.length = length
        self.token_limit = token_limit
        self.notes = RowNotes()
        self.lengths: Counter[int] = Counter()  # How many examples had each number of tokens, before any was cut.
        self.too_long = 0  # How many rows were dropped for that.

    def numeric_columns(self) -> dict[str, bool | None]:
        """Of prompts, each further column and whether its CSV cells are all numbers; None outside CSV files."""
        return {}

    def key(self) -> object:
        """All that the examples depend on besides the rows, for a cache key."""
        shared = (type(self).__name__, self.row_format, self.tokenizer.digest(), self.token_limit)
        return (*shared, self.length, self.form.key()) if self.fields.keeps_rows_whole else shared

    def encode(self, rows: Iterable[Row]) -> Iterator[Encoded]:
        """One result for each row."""
        batch: list[WrittenRow] = []
        characters = 0
        for where, row in rows:
            self.notes.next_row()
            written = self.write(where, row)
            batch.append(written)
            characters += ROW_OVERHEAD + sum(len(text.text) for text in written.texts)
            if characters >= BATCH_CHARACTERS:
                yield from self._encode_batch(batch)
                batch = []
                characters = 0
        yield from self._encode_batch(batch)

    # From rows to texts

    def write(self, where: str, row: Any) -> WrittenRow:
        record = self.row_format.read(where, row, self.notes)
        keys = RowKeys() if self.fields.kind == "text" else keys_of(record)
        if isinstance(record, str):
            return WrittenRow(where, [self._write_text(record, where)], keys)
        if not isinstance(record, Preference):
            return WrittenRow(where, [self._write_example(record, where)], keys)

        prompt = key_of(record.prompt.encode())
        if self.fields.kind != "preferences":
            self.notes.unused("rejected", where)
            return WrittenRow(where, [self._write_example(record.chosen, where)], keys, prompt)
        if record.chosen == record.rejected:
            self.notes.add("have the same answer as chosen and as rejected, which teaches nothing", where)
        return WrittenRow(where, [self._write_answer(answer, where) for answer in record], keys, prompt)

    def _write_text(self, text: str, where: str) -> Written:
        if self.fields.kind == "text":
            return Written(text, [Span(0, len(text))])
        return self.form.write_document(text, where, self.notes)

    def _write_example(self, record: Pair | Chat, where: str) -> Written:
        if isinstance(record, Pair) and not record.response.strip():
            return Written("", [])
        return self.form.write(record, where, self.notes)

    def _write_answer(self, record: Pair | Chat, where: str) -> Written:
        """One side of a preference. It may be empty, and as in TRL it runs on past its end marker to the text's end."""
        written = self.form.write(record, where, self.notes)
        ends_with_it = isinstance(record, Pair) or len(record.messages) - 1 in record.trained
        if not written.spans or not ends_with_it:
            return written
        *earlier, last = written.spans
        return written._replace(spans=[*earlier, Span(last.start, len(written.text))])

    # From texts to tokens

    def tokenise(self, texts: list[Written]) -> list[Example]:
        """Each text is tokenised whole, as it will be when the model is used."""
        if self.fields.keeps_rows_whole:
            examples = self.tokenizer.encode_spans([text.text for text in texts], [text.spans for text in texts])
        else:
            encoded = self.tokenizer.encode_all([text.text for text in texts])
            examples = [Example(tokens, np.ones(len(tokens), bool)) for tokens in encoded]
        if self.fields.kind == "text":
            return examples
        return [self._between_markers(example, text) for example, text in zip(examples, texts, strict=True)]

    def _between_markers(self, example: Example, written: Written) -> Example:
        start = self.tokenizer.start if written.add_start else []
        end = self.tokenizer.end if written.add_end else []
        tokens = np.concatenate([start, example.tokens, end]).astype(np.int64)
        trained = np.concatenate([np.zeros(len(start), bool), example.trained, np.ones(len(end), bool)])
        trained[:1] = False  # Nothing comes before the first token to predict it.
        return Example(tokens, trained if written.spans else np.zeros_like(trained))

    def _encode_batch(self, batch: list[WrittenRow]) -> Iterator[Encoded]:
        tokenised = iter(self.tokenise([text for row in batch for text in row.texts]))
        for row in batch:
            self.notes.next_row()
            examples = [next(tokenised) for _ in row.texts]
            for example in examples:
                self._require_known(example.tokens, row.where)
            fitted = examples if self.fields.kind == "text" else self._fit(examples, row.where)
            yield Encoded(fitted, row.keys, row.prompt)

    def _require_known(self, tokens: Tokens, where: str) -> None:
        if self.token_limit is None or tokens.max(initial=0) < self.token_limit:
            return
        if lacking := set(tokens[tokens >= self.token_limit].tolist()) - self.tokenizer.new_ids:
            token = self.tokenizer.decode([min(lacking)])
            raise UsageError(
                f"{where} has the token {token!r}, which the tokenizer knows and the model does not. "
                "Remove it, or have it learnt with --data.new-tokens."
            )

    def _fit(self, examples: list[Example], where: str) -> list[Example]:
        """A row's examples, cut to the length if each must fit in one row; none if one is left with no target."""
        if not all(example.trained[1:].any() for example in examples):
            self.notes.add("dropped for having no text or no response", where)
            return []
        self.lengths.update(len(example.tokens) for example in examples)
        limit = self.length + 1  # The last token is a target alone.
        if not self.fields.keeps_rows_whole or all(len(example.tokens) <= limit for example in examples):
            return examples
        if not all(example.trained[1:limit].any() for example in examples):
            self.notes.add("dropped because the prompt fills --data.context", where)
            self.too_long += 1
            return []
        if len(examples) > 1 and np.array_equal(examples[0].tokens[:limit], examples[1].tokens[:limit]):
            self.notes.add("dropped because their answers differ only past --data.context", where)
            self.too_long += 1
            return []
        self.notes.add("truncated to --data.context", where)
        return [Example(example.tokens[:limit], example.trained[:limit]) for example in examples]
