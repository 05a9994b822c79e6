"""The keys by which a row's copies and near copies are known, whatever the tokenizer."""

import unicodedata
from typing import NamedTuple

import numpy as np

from accel_trainer.common.splits import key_of, passage_keys
from accel_trainer.tasks.lm.data.records import Pair, Preference, Record, texts_in

PASSAGE_BYTES = 64
COMPARED_CHARACTERS = 2**14  # Of a document, for its near copies.
#: More different rows than this share a formula, such as a licence or "Tell me a story", and are no copies.
LARGEST_FAMILY = 64


class RowKeys(NamedTuple):
    own: int = 0
    family: int = 0


def keys_of(record: Record) -> RowKeys:
    """Rows with one first prompt are a family. So are documents with one lowest passage, as near copies have."""
    own = key_of(_plain("\0".join(texts_in(record))))
    if not isinstance(record, str):
        prompt = _plain(_prompt_of(record))
        return RowKeys(own, key_of(prompt) if prompt else own)
    passages = passage_keys(np.frombuffer(_plain(record[:COMPARED_CHARACTERS]), np.uint8), PASSAGE_BYTES)
    return RowKeys(own, int(passages.min()) if len(passages) else own)


def _prompt_of(record: Record) -> str:
    if isinstance(record, Preference):
        is_cut_from_a_text = isinstance(record.chosen, Pair) and record.chosen.verbatim
        return record.prompt if is_cut_from_a_text else _prompt_of(record.chosen)
    if isinstance(record, Pair | str):
        return getattr(record, "prompt", "")
    return next((message["content"] for message in record.messages if message["role"] == "user"), "")


def _plain(text: str) -> bytes:
    """Without case, spacing and a closing mark."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".!?").encode()
