"""Decoding text files as users save them, and showing users' text safely."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from accel_trainer.errors import UsageError
from accel_trainer.io.retry import read_error

MAX_TEXT_BYTES = 2**30
BLOCK_CHARACTERS = 2**20

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Each careless write on Windows, as by Python's csv module, puts one more \r before a \n.
_LINE_END = re.compile(r"\r(?:\r{0,2}\n)?")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class BinaryFileError(UsageError):
    """The file is not text."""


def read_text(
    path: Path, encoding: str | None = None, *, encoding_flag: str | None = None, limit: int = MAX_TEXT_BYTES
) -> str:
    """The file's text with "\\n" line ends. A byte order mark decides the encoding, then `encoding`, then UTF-8."""
    with reading(path), path.open("rb") as file:
        if path.stat().st_size > limit:
            raise UsageError(f"{path} is larger than {limit / 2**20:,.0f} MiB, the limit for this kind of file.")
        # A device or a pipe has no size, and may have no end. A read reserves all the memory that it asks for.
        content = io.BytesIO(file.read() if path.is_file() else file.read(limit))
        return "".join(decode(content, path, encoding, encoding_flag))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a missing or unreadable file into a message."""
    try:
        yield
    except FileNotFoundError:
        raise UsageError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise read_error(error, f"Cannot read {path}: {error.strerror or error}.") from None


def decode(file: IO[bytes], name: object, encoding: str | None = None, flag: str | None = None) -> Iterator[str]:
    """What `read_text` gives, block by block, for a file of any size. `flag` is the one that names an encoding."""
    remedy = f"Save it as UTF-8, or name its encoding with {flag}" if flag else "Save it as UTF-8"
    buffered = io.BufferedReader(_Borrowed(file))
    encoding = _marked_encoding(buffered.peek()) or encoding or "utf-8"
    try:
        # A byte that does not decode is kept as a surrogate, so that its line can be named.
        text = io.TextIOWrapper(buffered, encoding, errors="surrogateescape", newline="")
    except LookupError:
        raise UsageError(f"{flag or name}: {encoding} is an unknown encoding. Try cp1252 or shift_jis.") from None

    line = 1
    try:
        for block in _blocks(text):
            if "\0" in block:
                raise BinaryFileError(
                    f"{name} holds NUL bytes, so it is a binary file, or UTF-16 without a byte order mark. "
                    f"If it is an archive, unpack it. {remedy}."
                )
            block.encode()  # Fails at the first surrogate.
            line += block.count("\n")
            yield block
    except UnicodeEncodeError as error:
        line += error.object.count("\n", 0, error.start)
        byte = ord(error.object[error.start]) & 0xFF
        raise UsageError(f"{name}, line {line}: byte {byte:#04x} is not {encoding}. {remedy}.") from None
    except UnicodeError as error:  # Damaged UTF-16 or UTF-32, whose bytes have no surrogates.
        raise UsageError(f"{name}, line {line} or later: it is not {encoding} ({error}). {remedy}.") from None


def _marked_encoding(start: bytes) -> str | None:
    return next((encoding for mark, encoding in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), None)


def _blocks(text: IO[str]) -> Iterator[str]:
    """There is always a last block, which is empty."""
    while block := text.read(BLOCK_CHARACTERS):
        while block.endswith("\r") and (more := text.read(1024)):  # Do not cut a line end in two.
            block += more
        block = block.replace("\ufeff", "")  # Files that were joined with `cat` have marks inside.
        yield _LINE_END.sub("\n", block)
    yield ""


class _Borrowed(io.RawIOBase):
    """Anything with `read`, as a stream that TextIOWrapper can take, and close without closing the original."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        content = self._file.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)


def printable(text: str) -> str:
    """`text` with terminal control characters spelled out."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
