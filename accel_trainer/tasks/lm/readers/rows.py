"""Rows that know where they stand, and sources that give them again and again.

`datasets` reads Parquet and the hub's sets. Its JSON and CSV readers cannot name a line and turn "007" into 7, so
json_rows.py and csv_rows.py do that.
"""

import importlib
import logging
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

from fsspec.compression import compr, register_compression
from fsspec.utils import infer_compression

from accel_trainer import RunError, Split, UsageError, decode, may_pass, missing_extra, read_error, reading, resumed

log = logging.getLogger(__name__)


ZSTD_SUFFIXES = (".zst", ".zstd")
# fsspec knows more, such as .zip, of which it would read the first member and pass over the rest.
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".lzma", *ZSTD_SUFFIXES)
FORMATS = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}

MAX_ROW_CHARACTERS = 2**26
PIECE_CHARACTERS = 2**16
QUIET_BYTES = 2**23  # A source up to this size is not worth lines in the log.

# Places where no common tokenizer joins the two sides, the safest first. Each pattern finds the last such place.
_SEAMS = (
    re.compile(r".*[^\W\d_](?= [^\W\d_])", re.DOTALL),  # Between words.
    re.compile(r".*\S(?=\n)", re.DOTALL),  # Before a line end.
    re.compile(r".*.(?=[ -~\u3000-\u9fff])", re.DOTALL),  # Before ASCII or CJK.
)

#: Told how many more bytes of the file have been read.
Advance = Callable[[int], None]
#: Where a row stands, for messages, and its content. A plain tuple: its repr is in cache keys, and there are millions.
Row = tuple[str, Any]
#: Reads one file, or one part of a `datasets` set, from its beginning.
Shard = Callable[[Advance], Iterator[Row]]


# Files


def no_progress(size: int) -> None:
    """The `Advance` of a read that nobody watches."""


def format_of(path: Path) -> str:
    if path.suffix.lower() in COMPRESSED_SUFFIXES:
        path = path.with_suffix("")
    return FORMATS.get(path.suffix.lower(), "text")


def read_blocks(path: Path, encoding: str | None, advance: Advance = no_progress) -> Iterator[str]:
    # Not fsspec.open, which takes a path for a URL or a pattern, and hides the place in the compressed file.
    with reading(path), path.open("rb") as raw, _decompressed(raw, path) as file:
        done = 0
        for block in decode(file, path, encoding, "--data.encoding"):
            if raw.seekable():
                advance(raw.tell() - done)
                done = raw.tell()
            yield block


@contextmanager
def _decompressed(raw: IO[bytes], path: Path) -> Iterator[IO[bytes]]:
    """The content of `raw`. Damage that is met while reading it becomes a message."""
    suffix = path.suffix.lower()
    if suffix not in COMPRESSED_SUFFIXES:
        yield raw
        return
    if suffix in ZSTD_SUFFIXES:
        _register_zstd(path)
    decompressor = compr[infer_compression(path.name)]
    try:
        with decompressor(raw, mode="r") as file:
            yield file
    except (RunError, MemoryError):
        raise
    except Exception as error:  # fsspec takes whichever library is installed, and each has errors of its own.
        if may_pass(error):
            raise
        raise UsageError(f"{path} is cut short or damaged, and cannot be unpacked: {error}") from None


def _register_zstd(path: Path) -> None:
    """fsspec does not know the suffix .zstd, and its older versions do not look for Python's own module."""
    try:
        zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
    except ImportError:
        raise missing_extra(f"Reading {path.name}", "lm") from None
    extensions = [suffix.removeprefix(".") for suffix in ZSTD_SUFFIXES]
    register_compression("zstd", zstd.ZstdFile, extensions, force=True)


# Rows


class Number(str):
    """A number in JSON, as it was written: most are to be read as text, in which 1.50 is not 1.5."""

    def parsed(self) -> int | float:
        try:
            return int(self)
        except ValueError:
            return float(self)


class TableRow(dict[str, Any]):
    """A row from `datasets`, in which each object has the keys of all the column's objects, as nulls."""


class CsvRow(dict[str, Any]):
    """A row whose cells are all text, whatever they stand for."""


def check_row_size(characters: int, where: str) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise UsageError(
            f"{where}: the row is over {MAX_ROW_CHARACTERS:,} characters, which is the limit. Save as JSON Lines."
        )


def text_pieces(blocks: Iterable[str], name: str, end_line: bool) -> Iterator[Row]:
    """Running text, in pieces that can be tokenised apart. With `end_line`, the last ends with a line end."""
    pending = ""
    was_cut = False
    for block in blocks:
        pending += block
        start = 0
        while len(pending) - start > PIECE_CHARACTERS:
            stop = _end_of_piece(pending, start)
            yield name, _composed(pending[start:stop])
            start = stop
            was_cut = True
        pending = pending[start:]

    if was_cut or pending.strip():
        if end_line and not pending.endswith("\n"):
            pending += "\n"
        yield name, _composed(pending)


def _end_of_piece(text: str, start: int) -> int:
    limit = start + PIECE_CHARACTERS
    for seam in _SEAMS:
        if found := seam.match(text, start, limit):
            return found.end()
    return limit


def _composed(text: str) -> str:
    """macOS tools write accents as separate marks; the same text must give the same tokens."""
    return unicodedata.normalize("NFC", text)


def dataset_rows(load: Callable[[], Iterable[Any]], name: str) -> Iterator[Row]:
    """The rows of something that `datasets` opens."""
    number = 0
    try:
        for number, row in enumerate(load(), 1):
            yield f"{name}, row {number}", TableRow(row)
    except Exception as error:  # Each loader and the hub's client have errors of their own.
        raise read_error(error, f"{name} cannot be read after row {number}: {str(error).strip()[:300]}") from None


# Sources


@dataclass
class Source:
    name: str
    shards: list[Shard]
    is_text: bool  # Running text, and not rows.
    key: object  # Changes when the content does. Its repr is in cache keys.
    size: int | None = None  # In bytes.
    outline: object = None  # What stays the same when the data is moved. Its repr is in a stream's identity.
    commit: str | None = None  # Of a set on the hub, if the hub told it.
    files: tuple[Path, ...] = ()  # Resolved.

    def rows(self, advance: Advance = no_progress) -> Iterator[Row]:
        for shard in self.shards:
            yield from resumed(partial(shard, advance))

    def first_rows(self, most_files: int) -> Iterator[Row]:
        """The first row of each file.

        The shards of a `datasets` set have the same columns, so the first speaks for all.
        """
        is_a_set = self.size is None
        for shard in self.shards[: 1 if is_a_set else most_files]:
            if first := next(shard(no_progress), None):
                yield first


@dataclass(frozen=True)
class Selection:
    splits: Mapping[Split, str] = field(default_factory=dict)  # The set's own names for those that the flags choose.
    required: bool = True  # Whether data that lacks one of those is refused.
    revision: str | None = None
    held_out_files: frozenset[Path] = frozenset()  # Those that other flags name.
    #: As a stored run may have settled: a folder has splits only if every file is named for one.
    needs_all_named: bool = False


def flag_for(split: Split) -> str:
    return "--data.split" if split == "train" else f"--data.{split}-split"


# Progress


@contextmanager
def show_progress(source: Source, doing: str) -> Iterator[Advance]:
    """A bar on a terminal, and elsewhere a line for each tenth."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(doing, total=source.size)
            yield lambda size: bar.advance(task, size)
    elif source.size is not None and source.size > QUIET_BYTES:
        yield _log_tenths(f"{doing} {source.name}", source.size)
    else:
        yield no_progress


def _log_tenths(title: str, total: int) -> Advance:
    done = 0

    def advance(size: int) -> None:
        nonlocal done
        tenths_before = 10 * done // total
        done += size
        if 10 * done // total > tenths_before:
            log.info("%s: %d%%", title, 100 * done // total)

    return advance
