"""Fitting text to a terminal."""

import shutil
import textwrap
from typing import TextIO

#: The lines that every run prints are at most this wide, on a terminal or not.
WIDTH = 100


def width_of(stream: TextIO | None) -> int | None:
    """None unless it is a terminal. In a file or a pipe each message stays one line, for grep."""
    if stream is None or not stream.isatty():
        return None
    return shutil.get_terminal_size().columns


def wrapped(text: str, width: int | None) -> str:
    """Long lines are broken between words. A flag or a path is never broken."""
    if width is None:
        return text
    lines = []
    for line in text.split("\n"):
        if len(line) <= width:
            lines.append(line)
            continue
        indent = " " * (len(line) - len(line.lstrip(" ")) + 2)
        lines += textwrap.wrap(line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return "\n".join(lines)
