"""Reading one file, compressed or not, as pieces of text or as rows that know their line.

`datasets` reads Parquet and the hub's sets. Its JSON and CSV readers cannot name a line and turn "007" into 7.
"""

import bz2
import csv
import gzip
import importlib
import itertools
import json
import lzma
import re
import sys
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from accel_trainer import UsageError, decode, missing_extra, reading

Row = tuple[str, Any]  # Where it stands, and its content.
Advance = Callable[[int], object]  # Told how many bytes of the file have been read.

MAX_ROW = 2**26  # Characters.
PIECE = 2**16
COMPRESSED = (".gz", ".bz2", ".xz", ".lzma", ".zst", ".zstd")
FORMATS = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
# Places where no common tokenizer joins the two sides: between words, else before a line end, else before ASCII.
_SEAMS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (r".*[^\W\d_](?= [^\W\d_])", r".*\S(?=\n)", r".*.(?=[ -~\u3000-\u9fff])")
]
_GAP = re.compile(r"[\s,]*")


def format_of(path: Path) -> str:
    path = path.with_suffix("") if path.suffix.lower() in COMPRESSED else path
    return FORMATS.get(path.suffix.lower(), "text")


def blocks(path: Path, encoding: str | None, advance: Advance = int) -> Iterator[str]:
    with reading(path), ExitStack() as stack:
        raw = stack.enter_context(path.open("rb"))
        file, damage = _unpacked(raw, path)
        done = 0
        try:
            for text in decode(stack.enter_context(file), path, encoding, "--data.encoding"):
                if raw.seekable():
                    advance(raw.tell() - done)
                    done = raw.tell()
                yield text
        except damage as error:
            raise UsageError(f"{path} is cut short or damaged, and cannot be unpacked: {error}") from None


def _unpacked(raw: IO[bytes], path: Path) -> tuple[Any, tuple[type[Exception], ...]]:
    suffix = path.suffix.lower()
    if suffix in (".zst", ".zstd"):
        try:
            zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
        except ImportError:
            raise missing_extra(f"Reading {path.name}", "lm") from None
        return zstd.open(raw), (EOFError, zstd.ZstdError)
    if suffix in COMPRESSED:
        module: Any = {".gz": gzip, ".bz2": bz2}.get(suffix, lzma)
        return module.open(raw), (EOFError, OSError, lzma.LZMAError, zlib.error)
    return raw, ()


def pieces(texts: Iterable[str], name: object, end_line: bool) -> Iterator[Row]:
    """Running text, in pieces that can be tokenised apart. With `end_line`, the last ends with a line end."""
    held, whole = "", True
    for text in texts:
        held, start = held + text, 0
        while len(held) - start > PIECE:
            seams = (seam.match(held, start, start + PIECE) for seam in _SEAMS)
            stop = next((found.end() for found in seams if found), start + PIECE)
            # macOS tools write accents as separate marks; the same text must give the same tokens.
            yield str(name), unicodedata.normalize("NFC", held[start:stop])
            start, whole = stop, False
        held = held[start:]
    if held.strip() or not whole:
        yield str(name), unicodedata.normalize("NFC", held + "\n" * (end_line and not held.endswith("\n")))


def _lines(texts: Iterable[str], path: Path) -> Iterator[str]:
    held, number = "", 1
    for text in texts:
        *whole, rest = text.split("\n")
        for line in whole:
            yield held + line + "\n"
            held, number = "", number + 1
        held += rest
        _check_size(len(held), f"{path}, line {number}")
    if held:
        yield held


def _check_size(size: int, where: str) -> None:
    if size > MAX_ROW:
        raise UsageError(f"{where}: the row is over {MAX_ROW:,} characters, which is the limit. Save as JSON Lines.")


def json_rows(texts: Iterable[str], path: Path) -> Iterator[Row]:
    """Objects one after another, as in JSON Lines; an array of them; or one object around such an array."""
    decoder = json.JSONDecoder(strict=False, parse_int=str, parse_float=str, parse_constant=lambda _: None)
    more, text, at, line, first, in_array = iter(texts), "", 0, 1, True, False
    while True:
        gap = _GAP.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, gap), gap
        if text[at : at + 1] == ("]" if in_array else "["):
            at, in_array = at + 1, not in_array
            continue
        try:
            value, end = decoder.raw_decode(text, at)
        except RecursionError:
            raise UsageError(f"{path}, line {line}: the row is nested too deeply.") from None
        except json.JSONDecodeError as error:
            # An error at the end of what has been read may be mended by what follows.
            cut_short = error.msg.startswith("Unterminated") or error.pos > len(text) - 8
            _check_size(len(text) - at if cut_short else 0, f"{path}, line {line}")
            wanted = 1 + (len(text) - at) // 2**20  # Doubling, so that a long row is not parsed over and over.
            if cut_short and (following := list(itertools.islice(more, wanted))):
                text, at = text[at:] + "".join(following), 0
                continue
            if at == len(text) and not in_array:
                return
            problem = "the file ends before its array does" if at == len(text) else f"not valid JSON ({error.msg})"
            raise UsageError(f"{path}, line {line}: {problem}. Mend or remove the row.") from None
        if first and not in_array and (inner := _wrapped(value)) is not None:
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(inner, 1))
        else:
            yield f"{path}, line {line}", value
        line, at, first = line + text.count("\n", at, end), end, False


def _wrapped(value: Any) -> list[Any] | None:
    lists = [value[key] for key in ("data", "rows", "examples", "items") if isinstance(value, dict) and key in value]
    return next((rows for rows in lists if isinstance(rows, list) and rows and isinstance(rows[0], dict)), None)


def csv_rows(texts: Iterable[str], path: Path) -> Iterator[Row]:
    lines, skipped = _lines(texts, path), 0
    for header in lines:
        if header.strip(" \t\n,;") and not re.fullmatch(r'"?sep=."?\s*', header):
            break
        skipped += 1
    else:
        return
    delimiter = max(",;\t|", key=re.sub(r'"[^"]*"', "", header).count)
    delimiter = "\t" if ".tsv" in path.name.lower() and delimiter not in header else delimiter
    spaced = f"{delimiter} " in header  # Then the space belongs to the separator, and not to the text.
    csv.field_size_limit(MAX_ROW)
    reader = csv.reader(itertools.chain([header], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    where = f"{path}, line {skipped + 1}"
    try:
        names = [name.strip().strip('"') for name in next(reader)]
        if len(set(filter(None, names))) < len(list(filter(None, names))):
            raise UsageError(f"{where}: two columns have the same name. Rename one.")
        where = f"{path}, line {skipped + reader.line_num + 1}"
        for cells in reader:
            if "".join(cells).strip() and cells != names:
                if any(cells[len(names) :]) or any(names[len(cells) :]):
                    raise UsageError(
                        f"{where}: {len(cells)} cell(s), but the header has {len(names)}. The first line must name "
                        f"the columns, and text with {delimiter!r} or line ends needs quotes."
                    )
                yield where, {name: cell for name, cell in zip(names, cells, strict=False) if name}
            where = f"{path}, line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        raise UsageError(f"{where}: not valid CSV ({error}). Check the row's quotes.") from None


def dataset_rows(load: Callable[[], Iterable[Any]], name: object) -> Iterator[Row]:
    """The rows of something that `datasets` opens."""
    number = 0
    try:
        for number, row in enumerate(load(), 1):
            yield f"{name}, row {number}", row
    except Exception as error:  # Each loader and the hub's client have errors of their own.
        raise UsageError(f"{name} cannot be read after row {number}: {str(error).strip()[:300]}") from None
