"""A source's tokens on disk: made once, and mapped into memory by every process."""

import contextlib
import hashlib
import json
import logging
import mmap
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from accel_trainer import built_once
from accel_trainer.tasks.lm.data.examples import Encoder
from accel_trainer.tasks.lm.data.packing import UNKNOWN, Flags, Tokens
from accel_trainer.tasks.lm.data.files import Advance
from accel_trainer.tasks.lm.data.sources import Source

log = logging.getLogger(__name__)

VERSION = 1
WORTH_A_LINE = 2**23  # Bytes.


@dataclass
class Tokenised:
    tokens: Tokens
    trained: Flags | None  # None for running text.
    bounds: Tokens  # Where each row begins, and where the last ends.
    digest: str
    unknown: int
    notes: list[str]

    def split(self, fraction: float, most_tokens: float) -> tuple[Self, Self | None]:
        """The rest, and the last share: of the tokens of running text, or else of the rows."""
        size, rows = len(self.tokens), len(self.bounds) - 1
        if self.trained is None:
            row, cut = rows, int(max(size * (1 - fraction), size - most_tokens))
        else:
            row = max(1, int(rows * (1 - fraction)), min(rows - 1, int(self.bounds.searchsorted(size - most_tokens))))
            cut = int(self.bounds[row])
        if cut == size:
            return self, None
        flags = (None, None) if self.trained is None else (self.trained[:cut], self.trained[cut:])
        return (
            type(self)(self.tokens[:cut], flags[0], self.bounds[: row + 1], self.digest, self.unknown, self.notes),
            type(self)(self.tokens[cut:], flags[1], self.bounds[row:] - cut, self.digest, self.unknown, []),
        )


def tokenised(source: Source, encoder: Encoder) -> Tokenised:
    dtype = np.int16 if encoder.tokenizer.size < 2**15 else np.uint16 if encoder.tokenizer.fits_16_bits else np.int32
    running = encoder.fields.kind == "text"

    def build(folder: Path) -> None:
        digest, size, unknown = hashlib.sha256(), 0, 0
        with contextlib.ExitStack() as stack:
            tokens, trained, bounds = (stack.enter_context((folder / name).open("wb")) for name in _FILES)
            bounds.write(bytes(8))
            for example in filter(None, encoder.encode(source.rows(stack.enter_context(progress(source))))):
                size, unknown = size + len(example.tokens), unknown + int((example.tokens == UNKNOWN).sum())
                tokens.write(example.tokens.astype(dtype).tobytes())
                digest.update(example.tokens.astype(np.int32).tobytes() + example.trained.tobytes() * (not running))
                trained.write(example.trained.tobytes() * (not running))
                bounds.write(np.int64(size).tobytes())
        facts = {"digest": digest.hexdigest()[:12], "unknown": unknown, "notes": encoder.notes()}
        (folder / "facts.json").write_text(json.dumps(facts))

    folder = built_once("tokens", (VERSION, source.key, encoder.key()), build)
    tokens, trained, bounds = map(_mapped, (folder / name for name in _FILES), (dtype, np.bool_, np.int64))
    return Tokenised(tokens, None if running else trained, bounds, **json.loads((folder / "facts.json").read_text()))


_FILES = ("tokens.bin", "trained.bin", "bounds.bin")


def _mapped(path: Path, dtype: Any) -> Any:
    if not path.stat().st_size:
        return np.zeros(0, dtype)
    with path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    content.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(content, dtype)


@contextlib.contextmanager
def progress(source: Source, doing: str = "Tokenising") -> Iterator[Advance]:
    """A bar on a terminal, and elsewhere a line for each tenth."""
    total, done = source.size, 0
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(doing, total=total)
            yield lambda size: bar.advance(task, size)
        return

    def advance(size: int) -> None:
        nonlocal done
        if total and total > WORTH_A_LINE and 10 * (done + size) // total > 10 * done // total:
            log.info("%s %s: %d%%", doing, source.name, 100 * (done + size) // total)
        done += size

    yield advance
