"""The window that `predict` forecasts from."""

import dataclasses
import logging
from datetime import timedelta, timezone
from typing import NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.config import SeriesConfig
from accel_trainer.tasks.traffic.needs import steps_of_history
from accel_trainer.tasks.traffic.network import Network
from accel_trainer.tasks.traffic.readers.timestamps import to_milliseconds
from accel_trainer.tasks.traffic.series import Floats, Series, listed
from accel_trainer.tasks.traffic.windows import Windows

log = logging.getLogger(__name__)


class LastWindow(NamedTuple):
    batch: dict[str, Tensor]  # Of one.
    times: pd.DatetimeIndex  # Of the steps ahead, with their zone if that is known.


def last_window(series: Series, wanted: list[int], path: str, data: SeriesConfig, network: Network) -> LastWindow:
    """`wanted` are the places of the sensors that the file has."""
    design = network.design
    origin = _origin(series, data) if design.future else len(series.values)
    if origin < data.input_length:
        raise UsageError(f"{path} has {origin} steps, and the model needs the last {data.input_length}.")
    if origin < (best := steps_of_history(data, design, network.interval)):
        log.warning("%s has %d steps. The forecast is better with %d, which the model can use.", path, origin, best)

    times = _times(series, np.arange(origin, origin + data.horizon), data.timezone)
    start = origin - data.input_length
    windows = Windows(_until(series, origin, times), range(start, start + 1), data, design)
    batch = windows.at(np.zeros(1, np.int64))
    for index, column in enumerate(design.future):
        is_absent = batch["future"][0, data.input_length :, wanted, index].isnan().all(1)
        if origin + data.horizon > len(series.values) or (is_absent.all() and column.categories is None):
            raise UsageError(
                f"{path} must have {column.name} for the {data.horizon} steps after its last reading, from "
                f"{times[0]}. Add those rows, and leave their readings empty."
            )
        if is_absent.any():
            log.warning("%s is missing in %d of the %d steps ahead.", column.name, is_absent.sum(), data.horizon)
    _warn_of_gaps(batch["readings"][0].isnan().all(2), series, wanted, network)
    return LastWindow(batch, times)


def _origin(series: Series, data: SeriesConfig) -> int:
    """The step after the last reading. The rows from there on hold what is known ahead."""
    with_readings = np.flatnonzero(series.share_observed(data.input_channels))
    return int(with_readings[-1]) + 1 if with_readings.size else max(0, len(series.values) - data.horizon)


def _times(series: Series, steps: np.ndarray, zone: str | None) -> pd.DatetimeIndex:
    after_the_end = (steps - (len(series.values) - 1)) * series.interval
    if series.end_instant is None:
        return pd.DatetimeIndex(pd.to_datetime(series.clock[-1] + after_the_end, unit="ms"), name="timestamp")
    last_offset = timezone(timedelta(milliseconds=int(series.clock[-1] - series.end_instant)))
    instants = pd.to_datetime(series.end_instant + after_the_end, unit="ms", utc=True)
    return pd.DatetimeIndex(instants.tz_convert(zone or last_offset), name="timestamp")


def _until(series: Series, origin: int, times: pd.DatetimeIndex) -> Series:
    """Cut or lengthened to end with `times`."""

    def fitted(values: Floats) -> Floats:
        steps = origin + len(times)
        padding = np.full((max(0, steps - len(values)), *values.shape[1:]), np.nan, np.float32)
        return np.concatenate([values[:steps], padding])

    return dataclasses.replace(
        series,
        values=fitted(series.values),
        clock=np.concatenate([series.clock[:origin], to_milliseconds(times.tz_localize(None))]),
        covariates={name: each._replace(values=fitted(each.values)) for name, each in series.covariates.items()},
    )


def _warn_of_gaps(missing: Tensor, series: Series, wanted: list[int], network: Network) -> None:
    """`missing` is (steps, sensors)."""
    silent = [series.sensors[place] for place in wanted if missing[:, place].all()]
    if silent:
        log.warning("%d sensor(s) have no reading in the last %d steps: %s.", len(silent), len(missing), listed(silent))
    late = [series.sensors[place] for place in wanted if missing[-1, place]]
    if late and network.design.published:
        log.warning(
            "The last reading is missing for %s. This model was not trained for gaps, so those forecasts may be far "
            "off. One that is trained from scratch, without --data.protocol published, allows for them.",
            listed(late),
        )
