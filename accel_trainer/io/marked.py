"""Text of which some parts are marked, such as those that a model is trained on."""

import re
from collections.abc import Sequence
from typing import NamedTuple

OPENING = "⟦"
CLOSING = "⟧"

_BRACKETED = re.compile(f"({OPENING}.*?{CLOSING})", re.DOTALL)


class Piece(NamedTuple):
    text: str
    marked: bool


def bracketed(pieces: Sequence[Piece]) -> str:
    """For where there is no colour. The report shows what stands in these brackets in colour again."""
    return "".join(OPENING + piece.text + CLOSING if piece.marked else piece.text for piece in pieces)


def split_at_brackets(text: str) -> list[Piece]:
    """The brackets stay, in the marked pieces."""
    return [Piece(part, marked=index % 2 == 1) for index, part in enumerate(_BRACKETED.split(text))]
