"""Tables as people save them, as text or in Excel, brought to one form."""

import io
import itertools
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from accel_trainer import UsageError, decode
from accel_trainer import reading as reading_file
from accel_trainer.tasks.traffic.readers.arrays import choose_key, opening
from accel_trainer.tasks.traffic.readers.cells import Cells, as_text, is_missing, looks_like_number, looks_like_time
from accel_trainer.tasks.traffic.readers.reading import Reading
from accel_trainer.tasks.traffic.series import listed

log = logging.getLogger(__name__)

MAX_TEXT_BYTES = 2**29
BLOCK_CHARACTERS = 2**22
MAX_LINE_CHARACTERS = 2**21
#: pandas makes every row as wide as the widest. That may add so many cells, or ten for each that the file has.
MAX_PADDING = 2**24
#: In the order in which they are tried. The comma comes late, because it may be a decimal mark.
SEPARATORS = ("\t", ";", "|", ",", " ")
LINES_FOR_THE_SEPARATOR = 100

_COMMENT = re.compile(r"#(?!N/A)(?!\s*[,;\t|])")  # Not Excel's #N/A, nor a column named #.
_DECLARED_SEPARATOR = re.compile(r'"?sep=(.)"?')
_QUOTED_CELL = re.compile(r'(?<![^\t;|, ])"(?:[^"]|"")*+"')
_DOS_END_OF_FILE = "\x1a"
#: Added to each line as one more cell. pandas fills up a short row, which must be told from one with empty cells.
_END_OF_ROW = _DOS_END_OF_FILE

MAX_SHEET_CELLS = 2**25

#: How many rows the titles are judged by, and whether the last column is ever filled.
ROWS_FOR_TITLES = 100
ROWS_FOR_THE_LAST_COLUMN = 200


# Delimited text


class Delimited(NamedTuple):
    rows: pd.DataFrame  # Indexed by line. Past a row's end its cells are None.
    separator: str


def read_delimited(path: Path, reading: Reading) -> Iterator[Delimited]:
    """Split a text file into rows, a block at a time. Blank lines and comments go, but not rows of empty cells."""
    separator = None
    for lines in _blocks_of_lines(path, reading.config.encoding):
        is_hashed = lines.str.match(_COMMENT)
        hashed = lines[is_hashed]
        lines = lines[~is_hashed]
        if separator is None:
            declared = _DECLARED_SEPARATOR.fullmatch(lines.get(1, "").rstrip(" "))
            lines = lines.iloc[1 if declared else 0 :]
            separator = declared[1] if declared else _guess_separator(lines)
        used = separator if separator.isascii() else "\t"  # pandas splits at single bytes.
        if used != separator:
            lines, hashed = (each.str.replace(separator, used) for each in (lines, hashed))
        rows = _split_lines(lines, used, path)
        if len(hashed) and len(rows):
            rows = pd.concat([rows, _rows_among(hashed, rows, used, path)]).sort_index()
        yield Delimited(rows, used)


def _blocks_of_lines(path: Path, encoding: str | None) -> Iterator[pd.Series]:
    """Lines by their numbers. No block ends inside quotes."""
    number = 1
    pieces: list[str] = []
    size = quotes = 0
    with reading_file(path), path.open("rb") as file:
        for piece in decode(file, path, encoding, "--data.encoding"):
            whole, line_end, begun = piece.replace(_DOS_END_OF_FILE, "").rpartition("\n")
            size += len(piece)
            quotes += whole.count('"')
            if max(size, path.stat().st_size) > MAX_TEXT_BYTES:
                raise UsageError(f"{path} is larger than {MAX_TEXT_BYTES // 2**20:,} MiB, the limit for a text file.")
            if line_end and quotes % 2 == 0 and sum(map(len, pieces)) >= BLOCK_CHARACTERS:
                lines = _numbered_lines("".join([*pieces, whole]), number, path)
                yield lines
                number += len(lines)
                pieces = [begun]
            else:
                pieces.append(whole + line_end + begun)
            quotes += begun.count('"')
    yield _numbered_lines("".join(pieces), number, path)


def _numbered_lines(text: str, first: int, path: Path) -> pd.Series:
    lines = pd.Series(text.split("\n"), dtype=object)
    lines.index += first
    lengths = lines.str.len()
    if lengths.max() > MAX_LINE_CHARACTERS:
        raise UsageError(
            f"{path}, line {lengths.idxmax()} has over {MAX_LINE_CHARACTERS:,} characters, which is the limit."
        )
    return lines


def widths(rows: pd.DataFrame) -> pd.Series:
    return rows.notna().sum(axis=1)


def usual_width(rows: pd.DataFrame) -> int:
    """The commonest width; of equally common ones, the first."""
    return int(widths(rows).value_counts(sort=False).idxmax())


def _guess_separator(lines: pd.Series) -> str:
    """The first of SEPARATORS that most lines have outside quotes."""
    sample = lines[lines.str.strip() != ""].head(LINES_FOR_THE_SEPARATOR)
    unquoted = sample.str.strip(" ").str.replace(_QUOTED_CELL, '""', regex=True)
    common = [each for each in SEPARATORS if unquoted.str.contains(each, regex=False).mean() > 0.5]
    return common[0] if common else ","


def _split_lines(lines: pd.Series, separator: str, path: Path) -> pd.DataFrame:
    if lines.empty:
        return pd.DataFrame()
    if separator == " ":
        lines = lines.str.strip()
    ending = f"{separator}{_END_OF_ROW}\n"
    try:
        # After an empty row, since pandas would take the excess of a wide first row for an index.
        split = pd.read_csv(
            io.StringIO(ending + ending.join(lines) + ending),
            sep=separator,
            names=range(_most_cells(lines, separator, path) + 2),
            dtype=object,
            na_filter=False,
            skipinitialspace=True,
            engine="c",
        ).to_numpy()[1:]
    except ValueError:
        raise _open_quote(lines, separator, path) from None

    codes, texts = pd.factorize(split.ravel())
    codes = codes.reshape(split.shape)
    is_past_the_end = np.logical_or.accumulate((texts == _END_OF_ROW)[codes], axis=1)
    line_breaks = np.array([text.count("\n") for text in texts])[codes].sum(1)
    last_lines = lines.index[np.cumsum(1 + line_breaks) - 1]
    cells = np.array([sys.intern(as_text(text.replace(ending, "\n"))) for text in texts], object)[codes]
    cells[is_past_the_end] = None
    is_blank = is_past_the_end[:, 0] | (is_past_the_end[:, 1] & (cells[:, 0] == ""))
    return pd.DataFrame(cells[~is_blank], last_lines[~is_blank], dtype=object)


def _without_quoted_cells(lines: pd.Series, separator: str) -> pd.Series:
    """Replace each quoted cell with a letter, so that separators in it do not count."""
    quoted_cell = f'(?<![^{re.escape(separator)}]) *+"(?:[^"]|"")*+"'
    return lines.str.replace(quoted_cell, "q", regex=True)


def _most_cells(lines: pd.Series, separator: str, path: Path) -> int:
    unquoted = _without_quoted_cells(lines, separator)
    counts = 1 + unquoted.str.count(" +" if separator == " " else re.escape(separator))
    if counts.max() * len(lines) > MAX_PADDING + 10 * counts.sum():
        raise UsageError(
            f"{path}, line {counts.idxmax()}: {counts.max()} cells, where other rows have {counts.median():.0f}. "
            "Mend that row."
        )
    return int(counts.max())


def _opens_a_quote(lines: pd.Series, separator: str) -> pd.Series:
    return _without_quoted_cells(lines, separator).str.contains(f'(?:^|{re.escape(separator)}) *"')


def _open_quote(lines: pd.Series, separator: str, path: Path) -> UsageError:
    line = _opens_a_quote(lines, separator).idxmax()
    return UsageError(f"{path}, line {line}: the rows from here cannot be split into cells. Is a quote left open?")


def _rows_among(hashed: pd.Series, others: pd.DataFrame, separator: str, path: Path) -> pd.DataFrame:
    """The lines that begin with # and are no comments: `#2 Bridge` is a sensor."""
    width = usual_width(others)
    candidates = _split_lines(hashed[~_opens_a_quote(hashed, separator)], separator, path)
    candidates = candidates[widths(candidates) == width].iloc[:, :width]
    first_line = others.index[0]
    begins_with_data = _is_data(others.iloc[0].dropna().tolist())
    if not begins_with_data:
        candidates = candidates.loc[first_line:]
    first_cells = set(others[0])
    ids_come_first = not _is_data(list(first_cells))

    kept = []
    commented_out = []
    for line, first, *rest in candidates.itertuples(name=None):
        is_the_header = begins_with_data and line == first_line - 1 and not first.startswith("# ")
        without_hash = first.lstrip("# ")
        is_like_the_others = looks_like_time(without_hash) or without_hash in first_cells
        has_an_id = any(map(looks_like_time, rest)) or (ids_come_first and _is_data(rest))
        if not is_like_the_others and (has_an_id or is_the_header):
            kept.append(line)
        elif _is_data([without_hash, *rest]):
            commented_out.append(line)
    if commented_out:
        log.warning(
            "%s: %d row(s) begin with #, from line %d, and are left out.", path, len(commented_out), commented_out[0]
        )
    return candidates.loc[kept]


def _is_data(cells: list[str]) -> bool:
    return any(looks_like_number(cell) or looks_like_time(cell) for cell in cells)


# Excel


class _SheetSurvey(NamedTuple):
    filled_rows: int
    last_row: int
    formulas: set[tuple[int, int]]  # Rows and columns.


def read_sheet(path: Path, reading: Reading) -> pd.DataFrame:
    """The sheet of readings, from its first row, with each cell in its own type."""
    key = reading.config.key
    with opening(path, "an Excel workbook"):
        with closing(_open_workbook(path, with_formulas=True)) as book:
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


def _open_workbook(path: Path, with_formulas: bool) -> Any:
    import openpyxl

    book = openpyxl.load_workbook(path, read_only=True, data_only=not with_formulas)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some writers state a wrong size.
    return book


def _survey(sheet: Any, path: Path) -> _SheetSurvey:
    """Measure a sheet. One stray cell can make a small file stand for a huge grid, which pandas would build."""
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
    return _SheetSurvey(filled_rows, last_row, formulas)


def _require_calculated(path: Path, name: str, formulas: set[tuple[int, int]]) -> None:
    """A program that writes formulas stores no values for them. Only a spreadsheet does."""
    with closing(_open_workbook(path, with_formulas=False)) as book:
        for row in book[name].iter_rows():
            for cell in row:
                has_no_value = cell.value is None and cell.data_type == "n"
                if has_no_value and hasattr(cell, "row") and (cell.row, cell.column) in formulas:
                    raise UsageError(
                        f"{path}, cell {cell.coordinate} is a formula that was never calculated. "
                        "Open the file in a spreadsheet, and save it."
                    )


# From either to cells


def read_cells(path: Path, reading: Reading) -> Cells:
    """A table's cells, without title rows, comments, empty rows or empty outer columns."""
    first, *others = read_blocks(path, reading)
    if not others:
        return first
    grid = np.concatenate([block.grid for block in (first, *others)])
    used = np.flatnonzero((grid != "").any(0))
    lines = np.concatenate([block.lines for block in (first, *others)])
    return Cells(path, grid[:, used[0] : used[-1] + 1], lines, first.separator)


def read_blocks(path: Path, reading: Reading, keep_empty_rows: bool = False) -> Iterator[Cells]:
    """The cells of `read_cells`, a large file's in several blocks. Those still have any empty outer columns."""
    width = None
    blocks = (block for block in _blocks_of_rows(path, reading) if _is_filled(block.rows).any(axis=None))
    for block, following in itertools.pairwise(itertools.chain(blocks, [None])):
        assert block is not None
        rows = block.rows
        filled_lines = rows.index[_is_filled(rows).any(axis=1)]
        is_the_whole = width is None and following is None
        if width is None:
            rows = rows.loc[filled_lines[_count_titles(rows.loc[filled_lines[:ROWS_FOR_TITLES]])] :]
        if following is None:
            rows = rows.loc[: filled_lines[-1]]
        empty_lines = rows.index.difference(filled_lines)
        if not keep_empty_rows:
            rows = rows.drop(empty_lines)

        width = width or usual_width(rows)
        rows = rows.reindex(columns=range(max(width, rows.shape[1])))
        is_filled = _is_filled(rows)
        _require_equal_widths(rows, is_filled, width, path)
        used = rows.columns[is_filled.any()] if is_the_whole else range(width)
        grid = rows.astype(object).where(is_filled, "").loc[:, used[0] : used[-1]].to_numpy(object)
        yield Cells(path, grid, rows.index.to_numpy(), block.separator, min(empty_lines, default=None))
    if width is None:
        raise UsageError(f"{path} is empty: it holds no cells.")


def _blocks_of_rows(path: Path, reading: Reading) -> Iterator[Delimited]:
    suffix = path.suffix.lower()
    if suffix == ".xls":
        raise UsageError(f"{path} is in Excel's old format. Save it as .xlsx or CSV.")
    if suffix in (".xlsx", ".xlsm"):
        rows = read_sheet(path, reading).map(as_text).astype(object)
        rows.index += 1
        yield Delimited(rows, separator="")
    else:
        yield from read_delimited(path, reading)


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


def _require_equal_widths(rows: pd.DataFrame, is_filled: pd.DataFrame, width: int, path: Path) -> None:
    """A separator at the end of some lines is harmless. Any other difference would shift readings."""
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
