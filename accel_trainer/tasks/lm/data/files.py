"""One file, compressed or not, as blocks of text."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from fsspec.compression import compr, register_compression
from fsspec.utils import infer_compression

from accel_trainer import RunError, UsageError, decode, may_pass, missing_extra, reading

#: Told how many more bytes of the file have been read.
Advance = Callable[[int], None]

ZSTD_SUFFIXES = (".zst", ".zstd")
# fsspec knows more, such as .zip, of which it would read the first member and pass over the rest.
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".lzma", *ZSTD_SUFFIXES)
FORMATS = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}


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
