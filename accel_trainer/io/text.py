"""Decoding text files as users save them, and showing users' text safely."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from accel_trainer.errors import UsageError

MAX_TEXT_BYTES = 2**30
BLOCK_BYTES = 2**20

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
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
        return "".join(decode(io.BytesIO(file.read(limit)), path, encoding, encoding_flag))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a missing or unreadable file into a message."""
    try:
        yield
    except FileNotFoundError:
        raise UsageError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from None


def decode(file: IO[bytes], name: object, encoding: str | None = None, flag: str | None = None) -> Iterator[str]:
    """What `read_text` gives, block by block, for a file of any size. `flag` is the one that names an encoding."""
    raw = file.read(BLOCK_BYTES)
    encoding = next((kind for mark, kind in _MARKS if raw.startswith(mark)), encoding or "utf-8")
    remedy = "Save it as UTF-8" + (f", or name its encoding with {flag}" if flag else "")
    try:
        narrow, decoder = b"\0" not in "a".encode(encoding), codecs.getincrementaldecoder(encoding)()
    except LookupError:
        raise UsageError(f"{flag or name}: {encoding} is an unknown encoding. Try cp1252 or shift_jis.") from None
    line, held = 1, ""
    while True:
        if narrow and _looks_binary(raw):
            if _looks_like_utf16(raw):
                raise UsageError(f"{name} seems to be UTF-16 without a byte order mark. {remedy} (utf-16-le or -be).")
            raise BinaryFileError(
                f"{name} is a binary file: it holds NUL or control bytes. Unpack or convert it first."
            )
        try:
            text = held + decoder.decode(raw, final=not raw)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding, "ignore").count("\n")
            raise UsageError(
                f"{name}, line {line}: byte {error.object[error.start]:#04x} is not {encoding}. {remedy}."
            ) from None
        whole = len(text.rstrip("\r")) if raw else len(text)  # The "\n" of a "\r\n" may be in the next block.
        # Marks also turn up inside files that were joined with `cat`.
        text, held = text[:whole].replace("\ufeff", ""), text[whole:]
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
        line += text.count("\n")
        yield text
        if not raw:
            return
        raw = file.read(BLOCK_BYTES)


def _looks_binary(raw: bytes) -> bool:
    head = raw[:8192]
    controls = sum(byte < 8 or 13 < byte < 27 for byte in head)
    return b"\0" in raw or controls > max(2, len(head) // 50)


def _looks_like_utf16(raw: bytes) -> bool:
    head = raw[:4096]
    fewer, more = sorted((head[0::2].count(0), head[1::2].count(0)))
    return fewer == 0 and more > len(head) // 4


def printable(text: str) -> str:
    """`text` with terminal control characters spelled out."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
