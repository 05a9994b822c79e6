"""From cells to numbers, with a decimal point or a decimal comma."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.readers.cells import Cells, first_with, is_missing, looks_like_number, quoted

_SPACE_BETWEEN_THOUSANDS = re.compile(r"[' \u00a0\u202f\u2019](?=\d{3}(?!\d))")  # Or an apostrophe.
_MINUS_SIGN = "\u2212"
_EITHER_MARK = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 or 1.234.


class _Notation(NamedTuple):
    decimal_mark: str
    thousands_mark: str

    def pattern(self) -> re.Pattern[str]:
        decimal = re.escape(self.decimal_mark)
        thousands = re.escape(self.thousands_mark)
        whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{thousands}\d{{3}})+)"
        return re.compile(rf"[+-]?(?:{whole}(?:{decimal}\d*)?|{decimal}\d+)(?:[eE][+-]?\d+)?")

    def value(self, text: str) -> float:
        return float(text.replace(self.thousands_mark, "").replace(self.decimal_mark, "."))


_NOTATIONS = {"point": _Notation(".", ","), "comma": _Notation(",", ".")}


def to_numbers(cells: NDArray[np.object_], source: Cells, names: Sequence[str], decimal: str) -> NDArray[np.float64]:
    """The values of (rows, columns) of cells, NaN where missing. The decimal mark is decided from them all."""
    codes, texts = pd.factorize(cells.ravel())
    plain = [_SPACE_BETWEEN_THOUSANDS.sub("", text).replace(_MINUS_SIGN, "-") for text in texts]
    if decimal == "auto":
        decimal = _guess_decimal(plain, source)
    notation = _NOTATIONS[decimal]
    valid = notation.pattern()

    values = np.full(len(texts), np.nan)
    for index, text in enumerate(plain):
        if valid.fullmatch(text):
            values[index] = notation.value(text)
        elif not is_missing(text):
            row, column = divmod(first_with(codes, index), cells.shape[1])
            raise UsageError(
                f"{source.place(row)}, column {names[column]}: "
                f"{quoted(texts[index])} is not a number with a decimal {decimal}. "
                "Mend it, leave a missing reading empty, or list it in --data.missing-values."
            )
    return values[codes].reshape(cells.shape)


def _guess_decimal(texts: Iterable[str], source: Cells) -> str:
    """point or comma, by a vote of the numbers that can be read in one way only."""
    votes = Counter[str]()
    ambiguous = {}  # An example for each mark.
    for text in texts:
        marks = re.findall("[.,]", text)
        if not marks or not looks_like_number(text):
            continue
        last = marks[-1]
        if _EITHER_MARK.fullmatch(text):
            ambiguous[last] = text
        elif marks.count(last) == 1:
            votes["comma" if last == "," else "point"] += 1
        else:  # A mark that repeats is between thousands, so the decimal one is the other.
            votes["point" if last == "," else "comma"] += 1
    if votes:
        [(decimal, _)] = votes.most_common(1)
        return decimal

    example = ambiguous.get(",")
    if example is None and source.separator == ";":  # Semicolons suggest that a point is between thousands.
        example = ambiguous.get(".")
    if example is not None:
        raise UsageError(f"{source.path}: {example} may hold a decimal mark or a thousands mark. Give --data.decimal.")
    return "point"
