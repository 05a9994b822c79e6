"""Text for people: tables, figures, marked spans, and fitting them to a terminal."""

import io
import re
import shutil
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TextIO

# Text of which some parts are marked, such as those that a model is trained on.

OPENING = "⟦"
CLOSING = "⟧"

_BRACKETED = re.compile(f"({OPENING}.*?{CLOSING})", re.DOTALL)


class Piece(NamedTuple):
    text: str
    marked: bool


def bracketed(pieces: Sequence[Piece]) -> str:
    """Marked text in brackets, for where there is no colour.

    The report shows what stands in these brackets in colour again.
    """
    return "".join(OPENING + piece.text + CLOSING if piece.marked else piece.text for piece in pieces)


def split_at_brackets(text: str) -> list[Piece]:
    """The brackets stay, in the marked pieces."""
    return [Piece(part, marked=index % 2 == 1) for index, part in enumerate(_BRACKETED.split(text))]


# Fitting text to a terminal.

#: The lines that every run prints are at most this wide, on a terminal or not.
WIDTH = 100


def width_of(stream: TextIO | None) -> int | None:
    """The stream's width, or None unless it is a terminal.

    In a file or a pipe each message stays one line, for grep.
    """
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


# Figures and tables as plain text, for logs.

NEVER_WRAP = 100_000  # Columns. The text goes to files as well as terminals.


def figure_text(value: float | None) -> str:
    """Four significant digits, or all those before the point: 0.5993, 13.76, 12,345."""
    if value is None:
        return "-"
    if 999.95 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:#.4g}" if value else "0"


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """A number with its noun, as in "1 chat" and "2,000 chats". Give `plural` unless it is the noun with an s."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {plural or noun + 's'}"


def text_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Labels in the first column and figures, aligned to the right, in the others. Cells are never read as markup."""
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False, padding=(0, 1))
    table.add_column(header[0])
    for title in header[1:]:
        table.add_column(title, justify="right")
    for row in rows:
        table.add_row(*map(str, row))

    text = io.StringIO()
    console = Console(file=text, width=NEVER_WRAP, color_system=None, markup=False, emoji=False, force_jupyter=False)
    console.print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
