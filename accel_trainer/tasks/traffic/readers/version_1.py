"""The guesses by which format version 1 read a table. Its runs keep them, since their weights fit what was read."""

import re

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from accel_trainer.tasks.traffic.series import DAY_MS, HOUR_MS, SUNDAY, Integers, weekday

COMMENT = re.compile(r"#(?!N/A)(?!\s*[,;\t|])")  # Not Excel's #N/A, nor a column named #.
CHANGE_MONTHS = (3, 4, 9, 10, 11)
CHANGE_HOURS = (1, 2, 3)


def sensor_column(frame: pd.DataFrame, times: pd.Series, columns: list[int], may_be_wide: bool) -> int | None:
    """Where no column is named like an id."""
    rows = frame.assign(time=times).drop_duplicates()
    mostly_distinct = times.nunique() > 0.7 * len(times) or rows["time"].nunique() > 0.7 * len(rows)
    if (may_be_wide and mostly_distinct) or len(columns) < 2:
        return None
    telling_apart = [column for column in columns if rows.duplicated(["time", column]).mean() <= 0.05]
    likeliest = min(telling_apart or columns, key=lambda column: rows[column].nunique())
    if rows[likeliest].nunique() > 3 * rows["time"].value_counts().max():
        return None
    return likeliest


def clocks_may_change_at(hours: Integers) -> NDArray[np.bool_]:
    """Early on any Sunday in spring or autumn."""
    in_the_months = pd.to_datetime(hours, unit="ms").month.isin(CHANGE_MONTHS)
    return (weekday(hours) == SUNDAY) & np.isin(hours % DAY_MS // HOUR_MS, CHANGE_HOURS) & in_the_months
