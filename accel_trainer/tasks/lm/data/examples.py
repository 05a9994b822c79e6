"""From rows to examples: their tokens, and which of those are trained on."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from accel_trainer.tasks.lm.data.fields import Fields, text_of
from accel_trainer.tasks.lm.data.packing import Example, Tokens
from accel_trainer.tasks.lm.data.rows import Row
from accel_trainer.tasks.lm.tokenizers.tokenizer import Tokenizer

BATCH_CHARACTERS = 2**19  # Tokenised in one call.
ROW_OVERHEAD = 64  # In characters, so that a batch of empty rows ends too.

#: Where each row stands, and what `Fields.read` made of it.
_Batch = list[tuple[str, list[Any]]]


class Encoder:
    """Also counts the rows that it drops or truncates, for `notes`."""

    def __init__(self, fields: Fields, tokenizer: Tokenizer, length: int, separator: str) -> None:
        """`length` is the most inputs of an example."""
        self.fields = fields
        self.tokenizer = tokenizer
        self.length = length
        self.separator = separator
        self._counts: Counter[str] = Counter()
        self._first_places: dict[str, str] = {}  # Where each of the counted things first happened.

    def key(self) -> object:
        """All that the examples depend on besides the rows, for a cache key."""
        if self.fields.keeps_rows_whole:
            return self.fields, self.tokenizer.digest(), self.length, self.separator
        return self.fields, self.tokenizer.digest()

    def notes(self) -> list[str]:
        return [
            f"{count:,} row(s) {what}; the first is {self._first_places[what]}" for what, count in self._counts.items()
        ]

    def encode(self, rows: Iterable[Row]) -> Iterator[Example | None]:
        """One result for each row; None if it is dropped."""
        encode_batch = {
            "text": self._encode_text,
            "documents": self._encode_documents,
            "pairs": self._encode_pairs,
            "chats": self._encode_chats,
        }[self.fields.kind]
        batch: _Batch = []
        characters = 0
        for where, row in rows:
            values = self.fields.read(where, row)
            batch.append((where, values))
            characters += ROW_OVERHEAD + sum(len(text_of(value)) for value in values)
            if characters >= BATCH_CHARACTERS:
                yield from encode_batch(batch)
                batch = []
                characters = 0
        yield from encode_batch(batch)

    def _encode_text(self, batch: _Batch) -> Iterator[Example | None]:
        for tokens in self.tokenizer.encode_all([text for _, (text,) in batch]):
            yield Example(tokens, np.ones(len(tokens), bool))

    def _encode_documents(self, batch: _Batch) -> Iterator[Example | None]:
        documents = self.tokenizer.encode_all([text for _, (text,) in batch])
        no_prompt = np.zeros(0, np.int64)
        for (where, (text,)), document in zip(batch, documents, strict=True):
            yield self._fit(self._join(no_prompt, document, text), where)

    def _encode_pairs(self, batch: _Batch) -> Iterator[Example | None]:
        responses = self.tokenizer.encode_all([response for _, (_, response) in batch])
        prompts = self.tokenizer.encode_all([prompt + self.separator for _, (prompt, _) in batch])
        for (where, (_, response_text)), prompt, response in zip(batch, prompts, responses, strict=True):
            yield self._fit(self._join(prompt, response, response_text), where)

    def _encode_chats(self, batch: _Batch) -> Iterator[Example | None]:
        for where, messages in batch:
            yield self._fit(self.tokenizer.encode_chat(messages, where), where)

    def _join(self, prompt: Tokens, response: Tokens, response_text: str) -> Example:
        """Between the start and end tokens. The response and the end are trained on, unless the response is blank."""
        start = self.tokenizer.start
        tokens = np.concatenate([start, prompt, response, self.tokenizer.end]).astype(np.int64)
        trained = np.zeros(len(tokens), bool)
        if response_text.strip():
            first_target = max(1, len(start) + len(prompt))  # Nothing comes before the first token to predict it.
            trained[first_target:] = True
        return Example(tokens, trained)

    def _fit(self, example: Example, where: str) -> Example | None:
        """The example, cut to the length if it must fit in one row; None if that leaves nothing to train on."""
        if not example.trained[1:].any():
            self._note("dropped for having no text or no response", where)
            return None
        limit = self.length + 1  # The last token is a target alone.
        if not self.fields.keeps_rows_whole or len(example.tokens) <= limit:
            return example
        if not example.trained[1:limit].any():
            self._note("dropped because the prompt fills --data.context", where)
            return None
        self._note("truncated to --data.context", where)
        return Example(example.tokens[:limit], example.trained[:limit])

    def _note(self, what: str, where: str) -> None:
        self._counts[what] += 1
        self._first_places.setdefault(what, where)
