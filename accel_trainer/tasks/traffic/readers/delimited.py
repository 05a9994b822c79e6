"""CSV and its kin, as rows of text."""

import io
import logging
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from accel_trainer import UsageError, read_text
from accel_trainer.tasks.traffic.readers.cells import as_text, looks_like_number, looks_like_time
from accel_trainer.tasks.traffic.readers.reading import Reading

log = logging.getLogger(__name__)

MAX_TEXT_BYTES = 2**29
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


class Delimited(NamedTuple):
    rows: pd.DataFrame  # Indexed by line. Past a row's end its cells are None.
    separator: str


def read_delimited(path: Path, reading: Reading) -> Delimited:
    """Blank lines and comments are left out, but not rows of empty cells."""
    text = read_text(path, reading.config.encoding, encoding_flag="--data.encoding", limit=MAX_TEXT_BYTES)
    lines = pd.Series(text.replace(_DOS_END_OF_FILE, "").split("\n"), dtype=object)
    lines.index += 1
    lengths = lines.str.len()
    if lengths.max() > MAX_LINE_CHARACTERS:
        raise UsageError(
            f"{path}, line {lengths.idxmax()} has over {MAX_LINE_CHARACTERS:,} characters, which is the limit."
        )

    is_hashed = lines.str.match(_COMMENT)
    hashed = lines[is_hashed]
    declared = _DECLARED_SEPARATOR.fullmatch(lines[1].rstrip(" "))
    lines = lines[~is_hashed].iloc[1 if declared else 0 :]
    separator = declared[1] if declared else _guess_separator(lines)
    if not separator.isascii():
        lines = lines.str.replace(separator, "\t")  # pandas splits at single bytes.
        hashed = hashed.str.replace(separator, "\t")
        separator = "\t"
    rows = _split(lines, separator, path)
    if len(hashed) and len(rows):
        rows = pd.concat([rows, _rows_among(hashed, rows, separator, path)]).sort_index()
    return Delimited(rows, separator)


def widths(rows: pd.DataFrame) -> pd.Series:
    return rows.notna().sum(axis=1)


def usual_width(rows: pd.DataFrame) -> int:
    """Of equally common ones, the first."""
    return int(widths(rows).value_counts(sort=False).idxmax())


def _guess_separator(lines: pd.Series) -> str:
    """The first that most lines have outside quotes."""
    sample = lines[lines.str.strip() != ""].head(LINES_FOR_THE_SEPARATOR)
    unquoted = sample.str.strip(" ").str.replace(_QUOTED_CELL, '""', regex=True)
    common = [each for each in SEPARATORS if unquoted.str.contains(each, regex=False).mean() > 0.5]
    return common[0] if common else ","


def _split(lines: pd.Series, separator: str, path: Path) -> pd.DataFrame:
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
    cells = np.array([as_text(text.replace(ending, "\n")) for text in texts], object)[codes]
    cells[is_past_the_end] = None
    is_blank = is_past_the_end[:, 0] | (is_past_the_end[:, 1] & (cells[:, 0] == ""))
    return pd.DataFrame(cells[~is_blank], last_lines[~is_blank], dtype=object)


def _without_quoted_cells(lines: pd.Series, separator: str) -> pd.Series:
    """A letter stands in for each, so that separators in it do not count."""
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
    """Of the lines that begin with #, those that are no comments: `#2 Bridge` is a sensor."""
    width = usual_width(others)
    candidates = _split(hashed[~_opens_a_quote(hashed, separator)], separator, path)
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
