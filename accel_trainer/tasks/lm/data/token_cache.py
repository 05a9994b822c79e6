"""A source's tokens on disk: made once, and mapped into memory by every process."""

import hashlib
import json
import mmap
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from accel_trainer import built_once
from accel_trainer.common.splits import Keys, families
from accel_trainer.tasks.lm.data.examples import Encoder
from accel_trainer.tasks.lm.data.packing import UNKNOWN, Example, Flags, Tokens
from accel_trainer.tasks.lm.readers.records import LARGEST_FAMILY
from accel_trainer.tasks.lm.readers.rows import Source, show_progress
from accel_trainer.tasks.lm.tokenizers.tokenizer import Tokenizer

CACHE_VERSION = 7  # Of all that makes tokens of rows: raise it whenever a row may give others.
TOKENS_FILE = "tokens.bin"
TRAINED_FILE = "trained.bin"  # Empty for running text.
EXAMPLES_FILE = "examples.bin"
DETAILS_FILE = "details.json"  # Of prompts, one object after another.
FACTS_FILE = "facts.json"

#: What is kept of each example: where its tokens lie, how many are targets, and its row's keys.
EXAMPLE = np.dtype(
    [("start", "i8"), ("stop", "i8"), ("targets", "i8"), ("own", "u8"), ("family", "u8"), ("prompt", "u8")]
)
#: A prompt's entry also says where its details lie.
PROMPT = np.dtype([*EXAMPLE.descr, ("details_start", "i8"), ("details_stop", "i8")])


@dataclass(frozen=True)
class Facts:
    """The facts of a whole source, whichever splits it is shared out among."""

    digest: str
    unknown: int  # How many of the tokens are UNKNOWN.
    notes: list[str]  # Of what was not used, or was dropped or truncated.
    lengths: list[tuple[int, int]]  # Each length before truncation, rising, and how many examples had it.
    trained_markers: list[int]
    too_long: int  # How many rows were dropped for that.
    is_numeric: dict[str, bool | None]  # As `Encoder.numeric_columns` gives it.


@dataclass(frozen=True)
class Tokenised:
    tokens: Tokens
    trained: Flags | None  # None for running text.
    rows: NDArray[Any]  # Of EXAMPLE, (rows, examples to a row): two for DPO, and otherwise one.
    facts: Facts
    details: NDArray[np.uint8] | None = None  # Only prompts have them, and their rows are of PROMPT.

    @property
    def token_count(self) -> int:
        return len(self.tokens) if self.trained is None else int((self.rows["stop"] - self.rows["start"]).sum())

    @property
    def target_count(self) -> int:
        return len(self.tokens) if self.trained is None else int(self.rows["targets"].sum())

    @cached_property
    def keys(self) -> tuple[Keys, Keys]:
        """The key of each row, and that of its family."""
        own, family = (np.ascontiguousarray(self.rows[name][:, 0]) for name in ("own", "family"))
        prompt = self.rows["prompt"][:, 0]  # The pairs of one prompt stay together, however many they are.
        return own, families(np.where(prompt, prompt, own), family, LARGEST_FAMILY)

    def examples_of(self, row: int) -> list[Example]:
        assert self.trained is not None
        places = [slice(example["start"], example["stop"]) for example in self.rows[row]]
        return [Example(self.tokens[place].astype(np.int64), self.trained[place]) for place in places]

    def details_of(self, row: int) -> dict[str, Any]:
        assert self.details is not None
        (entry,) = self.rows[row]
        return json.loads(self.details[entry["details_start"] : entry["details_stop"]].tobytes())


def tokenised(source: Source, encoder: Encoder) -> Tokenised:
    folder = built_once("tokens", (CACHE_VERSION, source.key, encoder.key()), partial(_write, source, encoder))
    kind = encoder.fields.kind
    return Tokenised(
        tokens=_mapped(folder / TOKENS_FILE, _stored_dtype(encoder.tokenizer)),
        trained=None if kind == "text" else _mapped(folder / TRAINED_FILE, np.bool_),
        rows=_mapped(folder / EXAMPLES_FILE, PROMPT if kind == "prompts" else EXAMPLE).reshape(
            -1, 2 if kind == "preferences" else 1
        ),
        facts=Facts(**json.loads((folder / FACTS_FILE).read_text())),
        details=_mapped(folder / DETAILS_FILE, np.uint8) if kind == "prompts" else None,
    )


def _stored_dtype(tokenizer: Tokenizer) -> type[np.integer]:
    if tokenizer.size < 2**15:
        return np.int16
    return np.uint16 if tokenizer.fits_16_bits else np.int32


def _write(source: Source, encoder: Encoder, folder: Path) -> None:
    tokenizer = encoder.tokenizer
    dtype = _stored_dtype(tokenizer)
    is_running_text = encoder.fields.kind == "text"
    digest = hashlib.sha256()
    size = 0
    unknown = 0
    is_target = np.zeros(tokenizer.size + 1, bool)  # The last place is UNKNOWN's.
    with (
        (folder / TOKENS_FILE).open("wb") as tokens_file,
        (folder / TRAINED_FILE).open("wb") as trained_file,
        (folder / EXAMPLES_FILE).open("wb") as examples_file,
        (folder / DETAILS_FILE).open("wb") as details_file,
        show_progress(source, "Tokenising") as advance,
    ):
        for row in encoder.encode(source.rows(advance)):
            for tokens, trained in row.examples:
                targets = tokens[trained]
                is_target[targets] = True
                unknown += int(np.count_nonzero(tokens == UNKNOWN))
                entry = (size, size + len(tokens), len(targets), *row.keys, row.prompt)
                size += len(tokens)
                if row.details is None:
                    examples_file.write(np.array(entry, EXAMPLE).tobytes())
                else:
                    start = details_file.tell()
                    details_file.write(json.dumps(row.details, default=str).encode())
                    examples_file.write(np.array((*entry, start, details_file.tell()), PROMPT).tobytes())
                    judged_by = row.details["columns"], row.details["reference"]
                    digest.update(json.dumps(judged_by, default=str, sort_keys=True).encode())
                tokens_file.write(tokens.astype(dtype).tobytes())
                digest.update(tokens.astype(np.int32).tobytes())
                if not is_running_text:
                    trained_file.write(trained.tobytes())
                    digest.update(trained.tobytes())

    markers = [marker for marker in sorted(tokenizer.markers.values()) if is_target[marker]]
    facts = Facts(
        digest.hexdigest()[:12],
        unknown,
        encoder.notes.lines(),
        sorted(encoder.lengths.items()),
        markers,
        encoder.too_long,
        encoder.numeric_columns(),
    )
    (folder / FACTS_FILE).write_text(json.dumps(vars(facts)))


def only_spans(content: Tokenised, spans: NDArray[np.int64]) -> Tokenised:
    """Running text with just those (start, stop) spans, on disk like the whole."""

    def write(folder: Path) -> None:
        with (folder / TOKENS_FILE).open("wb") as file:
            for start, stop in spans:
                file.write(content.tokens[start:stop].data)

    key = content.facts.digest, len(content.tokens), content.tokens.dtype, hashlib.sha256(spans.tobytes()).hexdigest()
    return replace(content, tokens=_mapped(built_once("spans", key, write) / TOKENS_FILE, content.tokens.dtype))


def _mapped(path: Path, dtype: Any) -> NDArray[Any]:
    if path.stat().st_size == 0:  # An empty file cannot be mapped.
        return np.zeros(0, dtype)
    with path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    content.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(content, dtype)
