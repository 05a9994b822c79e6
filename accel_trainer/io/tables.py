"""Figures and tables as plain text, for logs."""

import io
from collections.abc import Iterable, Sequence

NEVER_WRAP = 100_000  # Columns. The text goes to files as well as terminals.


def figure_text(value: float | None) -> str:
    """Four significant digits, or all those before the point: 0.5993, 13.76, 12,345."""
    if value is None:
        return "-"
    if 999.95 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:#.4g}" if value else "0"


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """As in "1 chat" and "2,000 chats". Give `plural` unless it is the noun with an s."""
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
