"""Columns that say something about a step besides its readings, as numbers or as categories."""

import logging
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.readers.cells import as_text, is_missing, looks_like_number
from accel_trainer.tasks.traffic.readers.reading import Reading
from accel_trainer.tasks.traffic.readers.table import Table
from accel_trainer.tasks.traffic.series import Covariate, Integers

log = logging.getLogger(__name__)

#: Among categories `None` and `-` say something, such as that there is no holiday.
NO_CATEGORY = frozenset(["", "na", "n/a", "#n/a", "nan", "<na>", "null"])


class _Column(NamedTuple):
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


def on_the_grid(
    table: Table, columns: dict[str, int], slot_of_row: Integers, shape: tuple[int, int], reading: Reading
) -> dict[str, Covariate]:
    """`shape` is (steps, sensors), or (steps, 1) for a wide table, and a row's slot is its place in that, flattened."""
    covariates = {}
    for name, column in columns.items():
        values, categories = _read_column(table, name, column, reading)
        by_slot = pd.Series(values).groupby(slot_of_row)
        merged = by_slot.mean() if categories is None else by_slot.min()
        if differing := int((by_slot.nunique() > 1).sum()):
            taken = "mean" if categories is None else "first in the alphabet"
            log.warning("%s has several values for one time in %d cases. The %s is used.", name, differing, taken)
        grid = np.full(shape, np.nan, np.float32)
        grid.flat[merged.index.to_numpy()] = merged.to_numpy()
        covariates[name] = Covariate(grid, categories)
    return covariates


def _read_column(table: Table, name: str, column: int, reading: Reading) -> _Column:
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
        return _Column(numbered.to_numpy(np.float64)[places], categories)

    values = table.numbers([column], reading.config.decimal, codes)[:, 0]
    is_a_code = np.isin(values, pd.to_numeric(pd.Series(codes), errors="coerce"))
    return _Column(np.where(is_a_code | np.isinf(values), np.nan, values), None)
