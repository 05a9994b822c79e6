"""Excel workbooks."""

import logging
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.readers.arrays import choose_key, opening
from accel_trainer.tasks.traffic.readers.reading import Reading
from accel_trainer.tasks.traffic.series import listed

log = logging.getLogger(__name__)

MAX_SHEET_CELLS = 2**25


class _Survey(NamedTuple):
    filled_rows: int
    last_row: int
    formulas: set[tuple[int, int]]  # Rows and columns.


def read_sheet(path: Path, reading: Reading) -> pd.DataFrame:
    """The sheet of readings, from its first row, with each cell in its own type."""
    key = reading.config.key
    with opening(path, "an Excel workbook"):
        with closing(_open(path, with_formulas=True)) as book:
            sheets = [sheet for sheet in book.worksheets if key not in book.sheetnames or key == sheet.title]
            surveys = {sheet.title: _survey(sheet, path) for sheet in sheets}

        # A sheet of notes is no rival to the sheet of readings.
        most_rows = max(survey.filled_rows for survey in surveys.values())
        name = choose_key(path, [name for name, survey in surveys.items() if survey.filled_rows > most_rows / 10], key)
        if others := [other for other, survey in surveys.items() if other != name and survey.filled_rows]:
            log.warning("%s: only the sheet %s is read, and not %s.", path, name, listed(others))

        survey = surveys[name]
        if survey.formulas:
            _require_calculated(path, name, survey.formulas)
        return pd.read_excel(
            path, name, engine="openpyxl", header=None, dtype=object, na_filter=False, nrows=survey.last_row
        )


def _open(path: Path, with_formulas: bool) -> Any:
    import openpyxl

    book = openpyxl.load_workbook(path, read_only=True, data_only=not with_formulas)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some writers state a wrong size.
    return book


def _survey(sheet: Any, path: Path) -> _Survey:
    """One stray cell can make a small file stand for a huge grid, which pandas would build."""
    filled_rows = last_row = width = 0
    formulas = set()
    for row in sheet.iter_rows():
        filled = [cell for cell in row if cell.value is not None]
        if not filled:
            continue
        filled_rows += 1
        last_row = filled[-1].row
        width = max(width, filled[-1].column)
        formulas |= {(cell.row, cell.column) for cell in filled if cell.data_type == "f"}
        if last_row * width > MAX_SHEET_CELLS:
            raise UsageError(
                f"{path}: the sheet {sheet.title} reaches to row {last_row:,} and column {width:,}, which makes over "
                f"{MAX_SHEET_CELLS:,} cells. Delete any stray cell there, or save the table as CSV or Parquet."
            )
    return _Survey(filled_rows, last_row, formulas)


def _require_calculated(path: Path, name: str, formulas: set[tuple[int, int]]) -> None:
    """A program that writes formulas stores no values for them. Only a spreadsheet does."""
    with closing(_open(path, with_formulas=False)) as book:
        for row in book[name].iter_rows():
            for cell in row:
                has_no_value = cell.value is None and cell.data_type == "n"
                if has_no_value and hasattr(cell, "row") and (cell.row, cell.column) in formulas:
                    raise UsageError(
                        f"{path}, cell {cell.coordinate} is a formula that was never calculated. "
                        "Open the file in a spreadsheet, and save it."
                    )
