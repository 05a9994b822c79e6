"""Which of a table's columns is what: sensor ids, readings, covariates or notes."""

import logging
import re
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from accel_trainer import UsageError
from accel_trainer.common.counts import is_a_count_column
from accel_trainer.tasks.traffic.readers.arrays import is_numeric
from accel_trainer.tasks.traffic.readers.cells import NUMBER, as_text, is_missing, looks_like_number
from accel_trainer.tasks.traffic.readers.reading import Reading
from accel_trainer.tasks.traffic.readers.table import Table
from accel_trainer.tasks.traffic.readers.time_columns import refuse_times_as_ids
from accel_trainer.tasks.traffic.series import Covariate, Integers, listed

log = logging.getLogger(__name__)

SENSOR_NAME = re.compile(
    r"(sensor|station|detector|node|site|link|segment|location|counter).?(id|no|name)?|id", re.IGNORECASE
)
ROW_NUMBER_NAME = re.compile(r"id$|^(row|record|index|no\b|nr\b)", re.IGNORECASE)
#: These name ids only above text.
PLACE_NAME = re.compile(r"(road|street|route|highway|junction|place|camera|loop).?(id|name)?|name", re.IGNORECASE)
STATUS_NAME = re.compile(
    r"(?<![a-z])(status|quality|qc|flags?|observed|valid(ity)?|confidence|health|errors?|points|samples|imputed)(?![a-z])",
    re.IGNORECASE,
)
QUANTITY_NAMES = {
    "weather": re.compile(r"^(temp|temperature|rain|snow|precip\w*|wind|humidity|clouds?)([_ ].*)?$", re.IGNORECASE),
    "flow": re.compile(r"(?<![a-z])(flow|volume)(?![a-z])", re.IGNORECASE),
    "speed": re.compile(r"(?<![a-z])speed(?![a-z])", re.IGNORECASE),
    "occupancy": re.compile(r"(?<![a-z])occ(upancy)?(?![a-z])", re.IGNORECASE),
}
MOST_STATUSES = 12
#: A column is nearly constant if one value fills this share of so many rows or more.
CONSTANT_SHARE = 0.9
ROWS_TO_BE_CONSTANT = 48
SAMPLED_ROWS = 2000
#: A network may have a few stuck sensors. If this share of the columns is constant, they may be something else.
DOUBTFUL_SHARE = 0.3

#: A table is wide if more than this share of its rows have a time of their own.
DISTINCT_TIMES_IF_WIDE = 0.7
#: In a column of ids, at most this share of rows repeat an id at the same time.
MAX_REPEATED_IDS = 0.05
#: And there are at most this many ids for each row of the fullest time.
MAX_IDS_PER_ROW = 3
#: Ids take turns or come in blocks, so that one tells the next in at least this share of the rows. Readings do not.
MIN_FORESEEN_IDS = 0.9
MIN_ROWS_PER_ID = 3
#: Of the times with several rows, at least this share has different readings, if the rows are of different sensors.
MIN_DIFFERING_TIMES = 0.02
#: A column that goes up by one for so many rows holds no readings.
MIN_NUMBERED_ROWS = 12

#: Among categories `None` and `-` say something, such as that there is no holiday.
NO_CATEGORY = frozenset(["", "na", "n/a", "#n/a", "nan", "<na>", "null"])


# Ids, readings and notes


def id_columns(table: Table, times: pd.Series, columns: list[int], reading: Reading) -> list[int]:
    """The columns that say which sensor a row is of. None do in a wide table, which has a column for each sensor."""
    config = reading.config
    if config.sensor_column == "none":
        return []
    if config.sensor_column is not None:
        return table.find_all(config.sensor_column, "--data.sensor-column")
    named = [column for column in columns if SENSOR_NAME.fullmatch(table.name(column))]
    asked = asked_value_columns(table, reading)
    candidates = [column for column in columns if column not in asked and _could_hold_ids(table, column)]
    if len(columns) < 2 or not candidates:
        return []
    if of_the_run := [column for column in candidates if _holds_known_ids(table, column, reading.sensors)]:
        return of_the_run[:1]
    named += [each for each in candidates if PLACE_NAME.fullmatch(table.name(each)) and not holds_numbers(table, each)]
    if _mostly_distinct(times):
        return [column for column in named if column in candidates and _recurs_as_ids_do(table, column)][:1]

    column = _likeliest_ids(table, times, candidates, asked, named)
    if column is None:
        return []
    if column not in named:
        refuse_times_as_ids(table, times, column)
        log.info("Column %s is read as the sensor's id; --data.sensor-column overrides that.", table.name(column))
    return [column]


def _could_hold_ids(table: Table, column: int) -> bool:
    """Whether a column could hold ids: not if it tells of quality, or if whole files lack it."""
    if STATUS_NAME.search(table.name(column)):
        return False
    if table.source.files is None:
        return True
    is_filled = table.frame[column].notna() & (table.frame[column] != "")
    return bool(is_filled.groupby(table.source.files).any().all())


def _holds_known_ids(table: Table, column: int, sensors: list[str]) -> bool:
    """Whether a column holds a trained run's ids as text. Numbers prove nothing, since readings may equal them."""
    return not holds_numbers(table, column) and bool(set(table.sample(column)) & set(sensors))


def _mostly_distinct(times: pd.Series) -> bool:
    return times.nunique() > DISTINCT_TIMES_IF_WIDE * len(times)


def _recurs_as_ids_do(table: Table, column: int) -> bool:
    """Whether the values recur in a column that is named like ids, where each row has a time of its own."""
    if not holds_numbers(table, column):
        return True
    ids = table.frame[column].map(as_text)
    if ids.nunique() * MIN_ROWS_PER_ID > len(ids) and ids.nunique() > 1:
        return False
    successions = pd.DataFrame({"id": ids, "next": ids.shift(-1)}).value_counts()
    return bool(successions.groupby("id").max().sum() >= MIN_FORESEEN_IDS * (len(ids) - 1))


def _likeliest_ids(
    table: Table, times: pd.Series, candidates: list[int], asked: list[int], named: list[int]
) -> int | None:
    """A sensor's id tells apart the rows of one time, and recurs far more often than a reading does."""
    rows = table.frame[candidates + asked].assign(time=times).drop_duplicates()
    most_rows_of_a_time = rows["time"].value_counts().max()
    recurring = [column for column in candidates if rows[column].nunique() <= MAX_IDS_PER_ROW * most_rows_of_a_time]
    telling_apart = [column for column in recurring if rows.duplicated(["time", column]).mean() <= MAX_REPEATED_IDS]
    if likely := [column for column in named if column in (telling_apart or recurring)]:
        return likely[0]

    # Rows of one time that have the same readings are copies, whatever else tells them apart.
    likeliest = min(telling_apart or recurring, key=lambda column: rows[column].nunique(), default=None)
    readings = asked or [column for column in candidates if column != likeliest and holds_numbers(table, column)]
    times_that_differ = (rows.drop_duplicates(["time", *readings])["time"].value_counts() > 1).sum()
    times_that_repeat = (rows["time"].value_counts() > 1).sum()
    return likeliest if times_that_differ > MIN_DIFFERING_TIMES * times_that_repeat else None


def asked_value_columns(table: Table, reading: Reading) -> list[int]:
    if table.value_column is not None:
        return [table.value_column]
    names = reading.config.value_column
    return [] if names is None else table.find_all(names, "--data.value-column")


def the_value_column(table: Table, columns: list[int]) -> int:
    """The column of readings, out of a long table's other `columns`, when none was asked for."""
    candidates = [column for column in columns if holds_numbers(table, column)] or columns
    candidates = [column for column in candidates if not is_a_status(table, column)] or candidates
    if len(candidates) != 1:
        choices = ", ".join(table.name(column) for column in candidates) or "none"
        raise UsageError(
            f"{table.source.path}: name the column of readings with --data.value-column. It has {choices}."
        )
    return candidates[0]


def holds_numbers(table: Table, column: int) -> bool:
    return any(looks_like_number(cell) for cell in table.sample(column))


def without_row_numbers(table: Table, columns: list[int], times: pd.Series | None = None) -> list[int]:
    """A column that is named like an id, and has another whole number in every row, numbers the rows."""
    # The numbers may begin again in each file. So would a long table's ids, in a file for each time.
    may_begin_again = table.source.files is not None and (times is None or _mostly_distinct(times))
    file_of_row = pd.factorize(table.source.files)[0] if may_begin_again else [0] * len(table.frame)
    numbering = [column for column in columns if _numbers_the_rows(table, column, pd.Series(file_of_row))]
    return columns if numbering == columns else [column for column in columns if column not in numbering]


def _numbers_the_rows(table: Table, column: int, file_of_row: pd.Series) -> bool:
    if len(table.frame) < MIN_NUMBERED_ROWS or not ROW_NUMBER_NAME.search(table.name(column)):
        return False
    rows = pd.DataFrame({"file": file_of_row, "number": pd.to_numeric(table.frame[column], errors="coerce")})
    steps = rows.sort_values(["file", "number"])["number"].diff()
    return bool((steps == 1).mean() > 0.5 and not rows.duplicated().any())


def sensor_columns(table: Table, columns: list[int], reading: Reading) -> list[int]:
    """The sensors among a wide table's numbers. Those that are plainly no sensors go, and doubtful ones are refused."""
    if table.names is None or len(columns) < 2 or all(is_a_count_column(table.name(each)) for each in columns):
        return columns
    of_the_run = [column for column in columns if table.name(column) in reading.sensors]
    kept = [column for column in columns if column in of_the_run or not is_a_status(table, column)] or columns
    if of_the_run:  # The others are left out later, by their ids.
        return kept

    quantities = {column: quantity_of(table.name(column)) for column in kept}
    doubtful = [column for column in kept if quantities[column] == "weather"]
    if len({*quantities.values()} - {None}) > 1:
        doubtful = [column for column in kept if quantities[column]]
    constant = [column for column in kept if _is_nearly_constant(table, column) and _commonest(table, column)]
    if len(constant) >= DOUBTFUL_SHARE * len(kept):
        doubtful += constant
    if doubtful and (len(set(doubtful)) < len(kept) or len(set(quantities.values())) > 1):
        names = listed([table.name(column) for column in dict.fromkeys(doubtful)])
        raise UsageError(
            f"{table.source.path}: not all of its columns seem to be sensors of one kind ({names}). Name those that "
            "are with --data.value-column, separated by commas."
        )
    return kept


def quantity_of(name: str) -> str | None:
    if is_a_count_column(name):
        return None
    return next((quantity for quantity, pattern in QUANTITY_NAMES.items() if pattern.search(name)), None)


def is_a_status(table: Table, column: int) -> bool:
    """Whether a column tells of quality: by its name, and by having few values or mostly one."""
    if not STATUS_NAME.search(table.name(column)) or is_a_count_column(table.name(column)):
        return False
    if re.search(STATUS_NAME.pattern + " [a-z]{3}", table.name(column), re.IGNORECASE):  # As in Health Centre.
        return _is_nearly_constant(table, column)
    shares = _value_shares(table, column)
    return len(shares) <= MOST_STATUSES or bool(shares.iloc[0] >= 0.5)


def _is_nearly_constant(table: Table, column: int) -> bool:
    shares = _value_shares(table, column)
    return len(table.frame) >= ROWS_TO_BE_CONSTANT and len(shares) > 0 and bool(shares.iloc[0] >= CONSTANT_SHARE)


def _commonest(table: Table, column: int) -> float:
    """The commonest value, or 0 unless it is a positive number. A dead or quiet sensor's is zero, or a code."""
    return max(0.0, float(np.nan_to_num(pd.to_numeric(_value_shares(table, column).index[0], errors="coerce"))))


def _value_shares(table: Table, column: int) -> pd.Series:
    values = table.frame[column].iloc[:: len(table.frame) // SAMPLED_ROWS + 1]
    return values[values != ""].value_counts(normalize=True)


def without_notes(table: Table, columns: list[int]) -> list[int]:
    """In a wide table, a column that has words and never a digit is no sensor."""
    if table.names is None:
        return columns
    notes = [column for column in columns if _holds_notes(table, column)]
    return columns if notes == columns else [column for column in columns if column not in notes]


def _holds_notes(table: Table, column: int) -> bool:
    values = table.frame[column]
    if is_numeric(values.dtype) or any(NUMBER.match(cell) for cell in table.sample(column)):
        return False
    texts = [as_text(value) for value in values.unique()]
    content = "".join(text for text in texts if not is_missing(text))
    return content != "" and not re.search(r"\d", content)


# Covariates


class _CovariateCells(NamedTuple):
    values: NDArray[np.floating]  # (rows,), NaN where missing.
    categories: list[str] | None


def find_covariates(table: Table, reading: Reading) -> dict[str, int]:
    for given in reading.config.missing_values:
        name = given.rpartition("=")[0]
        if name and name.lower() not in map(str.lower, reading.covariates):
            raise UsageError(
                f"--data.missing-values {given}: {name} is no covariate. The readings' codes take no name."
            )
    return {name: table.find(name, "The covariate") for name in reading.covariates}


def covariates_on_the_grid(
    table: Table, columns: dict[str, int], slot_of_row: Integers, shape: tuple[int, int], reading: Reading
) -> dict[str, Covariate]:
    """Put covariates in `shape`, (steps, sensors) or if wide (steps, 1). A row's slot is its flat place in that."""
    covariates = {}
    for name, column in columns.items():
        values, categories = _read_covariate(table, name, column, reading)
        by_slot = pd.Series(values).groupby(slot_of_row)
        merged = by_slot.mean() if categories is None else by_slot.min()
        if differing := int((by_slot.nunique() > 1).sum()):
            taken = "mean" if categories is None else "first in the alphabet"
            log.warning("%s has several values for one time in %d cases. The %s is used.", name, differing, taken)
        grid = np.full(shape, np.nan, np.float32)
        grid.flat[merged.index.to_numpy()] = merged.to_numpy()
        covariates[name] = Covariate(grid, categories)
    return covariates


def _read_covariate(table: Table, name: str, column: int, reading: Reading) -> _CovariateCells:
    codes = reading.codes(name)
    places, distinct = pd.factorize(table.frame[column], use_na_sentinel=False)
    texts = pd.Series([as_text(value) for value in distinct], dtype=object)
    texts = texts.mask(texts.isin(codes), "")

    is_categorical = reading.covariates[name]
    if is_categorical is None:
        is_filled = ~texts.map(is_missing).to_numpy(bool)[places]
        is_a_number = texts.map(looks_like_number).to_numpy(bool)[places]
        is_categorical = bool(is_a_number.sum() < is_filled.sum() / 2)
    if is_categorical:
        categories = sorted({text for text in texts if text.lower() not in NO_CATEGORY})
        numbered = texts.map({category: number for number, category in enumerate(categories)})
        return _CovariateCells(numbered.to_numpy(np.float64)[places], categories)

    values = table.numbers([column], reading.config.decimal, codes)[:, 0]
    is_a_code = np.isin(values, pd.to_numeric(pd.Series(codes), errors="coerce"))
    return _CovariateCells(np.where(is_a_code | np.isinf(values), np.nan, values), None)
