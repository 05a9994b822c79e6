"""A source's tokens on disk: made once, and mapped into memory by every process."""

import hashlib
import json
import mmap
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from accel_trainer import built_once
from accel_trainer.tasks.lm.data.examples import Encoder
from accel_trainer.tasks.lm.data.packing import UNKNOWN, Flags, Tokens
from accel_trainer.tasks.lm.data.progress import show_progress
from accel_trainer.tasks.lm.data.sources import Source
from accel_trainer.tasks.lm.tokenizers.tokenizer import Tokenizer

VERSION = 1
TOKENS_FILE = "tokens.bin"
TRAINED_FILE = "trained.bin"  # Empty for running text.
BOUNDS_FILE = "bounds.bin"
FACTS_FILE = "facts.json"


@dataclass(frozen=True)
class Tokenised:
    tokens: Tokens
    trained: Flags | None  # None for running text.
    bounds: Tokens  # Where each row begins, and where the last ends.
    digest: str
    unknown: int  # How many of the tokens are UNKNOWN.
    notes: list[str]  # Of rows that were dropped or truncated.

    @property
    def row_count(self) -> int:
        return len(self.bounds) - 1


class HoldOut(NamedTuple):
    rest: Tokenised
    end: Tokenised | None  # None if there was too little to share.


def hold_out_end(whole: Tokenised, fraction: float, most_tokens: float) -> HoldOut:
    """Set the last share aside, up to `most_tokens`: of the tokens of running text, or else of the rows."""
    size = len(whole.tokens)
    if whole.trained is None:
        kept_rows = whole.row_count
        cut = int(max(size * (1 - fraction), size - most_tokens))
    else:
        by_fraction = int(whole.row_count * (1 - fraction))
        by_tokens = min(whole.row_count - 1, int(whole.bounds.searchsorted(size - most_tokens)))
        kept_rows = max(1, by_fraction, by_tokens)
        cut = int(whole.bounds[kept_rows])
    if cut == size:
        return HoldOut(whole, None)

    rest = replace(whole, tokens=whole.tokens[:cut], bounds=whole.bounds[: kept_rows + 1])
    end = replace(whole, tokens=whole.tokens[cut:], bounds=whole.bounds[kept_rows:] - cut, notes=[])
    if whole.trained is not None:
        rest = replace(rest, trained=whole.trained[:cut])
        end = replace(end, trained=whole.trained[cut:])
    return HoldOut(rest, end)


def tokenised(source: Source, encoder: Encoder) -> Tokenised:
    folder = built_once("tokens", (VERSION, source.key, encoder.key()), partial(_write, source, encoder))
    facts = json.loads((folder / FACTS_FILE).read_text())
    is_running_text = encoder.fields.kind == "text"
    return Tokenised(
        tokens=_mapped(folder / TOKENS_FILE, _stored_dtype(encoder.tokenizer)),
        trained=None if is_running_text else _mapped(folder / TRAINED_FILE, np.bool_),
        bounds=_mapped(folder / BOUNDS_FILE, np.int64),
        digest=facts["digest"],
        unknown=facts["unknown"],
        notes=facts["notes"],
    )


def _stored_dtype(tokenizer: Tokenizer) -> type[np.integer]:
    if tokenizer.size < 2**15:
        return np.int16
    return np.uint16 if tokenizer.fits_16_bits else np.int32


def _write(source: Source, encoder: Encoder, folder: Path) -> None:
    dtype = _stored_dtype(encoder.tokenizer)
    is_running_text = encoder.fields.kind == "text"
    digest = hashlib.sha256()
    size = 0
    unknown = 0
    with (
        (folder / TOKENS_FILE).open("wb") as tokens_file,
        (folder / TRAINED_FILE).open("wb") as trained_file,
        (folder / BOUNDS_FILE).open("wb") as bounds_file,
        show_progress(source, "Tokenising") as advance,
    ):
        bounds_file.write(np.int64(0).tobytes())
        for example in encoder.encode(source.rows(advance)):
            if example is None:
                continue
            size += len(example.tokens)
            unknown += int((example.tokens == UNKNOWN).sum())
            bounds_file.write(np.int64(size).tobytes())
            tokens_file.write(example.tokens.astype(dtype).tobytes())
            digest.update(example.tokens.astype(np.int32).tobytes())
            if not is_running_text:
                flags = example.trained.tobytes()
                trained_file.write(flags)
                digest.update(flags)
    facts = {"digest": digest.hexdigest()[:12], "unknown": unknown, "notes": encoder.notes()}
    (folder / FACTS_FILE).write_text(json.dumps(facts))


def _mapped(path: Path, dtype: type[np.generic]) -> NDArray[Any]:
    if path.stat().st_size == 0:  # An empty file cannot be mapped.
        return np.zeros(0, dtype)
    with path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    content.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(content, dtype)
