"""Tables as people save them, as text or in Excel, brought to one form."""

from pathlib import Path

import pandas as pd

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.readers.cells import Cells, as_text, is_missing, looks_like_number, looks_like_time
from accel_trainer.tasks.traffic.readers.delimited import read_delimited, usual_width, widths
from accel_trainer.tasks.traffic.readers.reading import Reading
from accel_trainer.tasks.traffic.readers.sheets import read_sheet

#: How many rows the titles are judged by, and whether the last column is ever filled.
ROWS_FOR_TITLES = 100
ROWS_FOR_THE_LAST_COLUMN = 200


def read_cells(path: Path, reading: Reading, keep_empty_rows: bool = False) -> Cells:
    """Without title rows, comments, empty rows or empty outer columns."""
    suffix = path.suffix.lower()
    if suffix == ".xls":
        raise UsageError(f"{path} is in Excel's old format. Save it as .xlsx or CSV.")
    if suffix in (".xlsx", ".xlsm"):
        rows, separator = read_sheet(path, reading).map(as_text).astype(object), ""
        rows.index += 1
    else:
        rows, separator = read_delimited(path, reading)

    filled_lines = rows.index[_is_filled(rows).any(axis=1)]
    if filled_lines.empty:
        raise UsageError(f"{path} is empty: it holds no cells.")
    titles = _count_titles(rows.loc[filled_lines[:ROWS_FOR_TITLES]])
    rows = rows.loc[filled_lines[titles] : filled_lines[-1]]
    empty_lines = rows.index.difference(filled_lines)
    if not keep_empty_rows:
        rows = rows.drop(empty_lines)

    is_filled = _is_filled(rows)
    _require_equal_widths(rows, is_filled, path)
    used_columns = rows.columns[is_filled.any()]
    grid = rows.where(is_filled, "").loc[:, used_columns[0] : used_columns[-1]].to_numpy(object)
    return Cells(path, grid, rows.index.to_numpy(), separator, min(empty_lines, default=None))


def _is_filled(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.notna() & (rows != "")


def _count_titles(rows: pd.DataFrame) -> int:
    """A title has words in it, and far fewer filled cells than the table, or another width. Not all rows are titles."""
    width = usual_width(rows)
    own_widths = widths(rows)
    is_filled = _is_filled(rows)
    fullest = is_filled[own_widths == width].sum(axis=1).max()
    for index, line in enumerate(rows.index):
        filled = rows.loc[line][is_filled.loc[line]]
        has_words = not all(looks_like_number(cell) or is_missing(cell) or looks_like_time(cell) for cell in filled)
        narrower = own_widths[line] < width - 1
        wider = own_widths[line] > width and len(filled) != fullest
        sparse = len(filled) <= fullest / 2
        is_title = has_words and (narrower or wider or sparse)
        if not is_title:
            return index
    return 0


def _require_equal_widths(rows: pd.DataFrame, is_filled: pd.DataFrame, path: Path) -> None:
    """A separator at the end of some lines is harmless. Any other difference would shift readings."""
    width = usual_width(rows)
    own_widths = widths(rows)
    last_column_is_filled = is_filled[width - 1][own_widths == width].head(ROWS_FOR_THE_LAST_COLUMN).any()
    least_width = width if last_column_is_filled else width - 1
    too_narrow = (own_widths < least_width) & is_filled.any(axis=1)
    too_wide = is_filled.iloc[:, width:].any(axis=1)
    wrong = too_narrow | too_wide
    if wrong.any():
        line = wrong.idxmax()
        raise UsageError(
            f"{path}, line {line}: {own_widths[line]} cells, where other rows have {width}. Mend that row."
        )
