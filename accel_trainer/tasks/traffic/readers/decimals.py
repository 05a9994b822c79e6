"""From cells to numbers, with a decimal point or a decimal comma."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.readers.cells import MISSING, Cells, first_with, looks_like_number, quoted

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

    def values(self, texts: pd.Series) -> pd.Series:
        """NaN for what is no number. pandas' own `thousands` would read 1,5 as 15."""
        numbers = texts[texts.str.fullmatch(self.pattern())]
        with_a_point = numbers.str.replace(self.thousands_mark, "").str.replace(self.decimal_mark, ".")
        return with_a_point.astype(np.float64).reindex(texts.index)


_NOTATIONS = {"point": _Notation(".", ","), "comma": _Notation(",", ".")}


def to_numbers(cells: NDArray[np.object_], source: Cells, names: Sequence[str], decimal: str) -> NDArray[np.float64]:
    """The values of (rows, columns) of cells, NaN where missing. The decimal mark is decided from them all."""
    codes, texts = pd.factorize(cells.ravel())
    plain = pd.Series(texts, dtype=object)
    plain = plain.str.replace(_SPACE_BETWEEN_THOUSANDS, "", regex=True).str.replace(_MINUS_SIGN, "-")
    if decimal == "auto":
        decimal = _guess_decimal(plain, source)
    values = _NOTATIONS[decimal].values(plain)

    is_wrong = values.isna() & ~plain.str.lower().isin(MISSING)
    if is_wrong.any():
        index = is_wrong.idxmax()
        row, column = divmod(first_with(codes, index), cells.shape[1])
        raise UsageError(
            f"{source.place(row)}, column {names[column]}: "
            f"{quoted(texts[index])} is not a number with a decimal {decimal}. "
            "Mend it, leave a missing reading empty, or list it in --data.missing-values."
        )
    return values.to_numpy()[codes].reshape(cells.shape)


def _guess_decimal(texts: pd.Series, source: Cells) -> str:
    """point or comma, by a vote of the numbers that can be read in one way only."""
    marked = texts[texts.map(looks_like_number).astype(bool) & texts.str.contains("[.,]")]
    is_ambiguous = marked.str.fullmatch(_EITHER_MARK)
    votes = marked[~is_ambiguous].map(_decimal_of)
    if len(votes):
        return str(votes.value_counts(sort=False).idxmax())

    # Semicolons suggest that a point is between thousands.
    doubtful = marked[marked.str.contains("[.,]" if source.separator == ";" else ",")]
    if len(doubtful):
        raise UsageError(
            f"{source.path}: {doubtful.iloc[-1]} may hold a decimal mark or a thousands mark. Give --data.decimal."
        )
    return "point"


def _decimal_of(number: str) -> str:
    """A mark that repeats is between thousands, so the decimal one is the other."""
    last = max(".,", key=number.rfind)
    if number.count(last) == 1:
        return "comma" if last == "," else "point"
    return "point" if last == "," else "comma"
