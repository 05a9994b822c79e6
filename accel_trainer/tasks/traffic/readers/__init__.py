"""Files of readings and of road graphs. pandas and h5py load only for the formats that need them."""

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from accel_trainer import UsageError, missing_extra
from accel_trainer.tasks.traffic.config import FileConfig
from accel_trainer.tasks.traffic.readers.codes import blank_codes
from accel_trainer.tasks.traffic.readers.files import find_files, is_array
from accel_trainer.tasks.traffic.readers.reading import Reading
from accel_trainer.tasks.traffic.readers.untimed import read_arrays
from accel_trainer.tasks.traffic.series import (
    ASSUMED_INTERVAL,
    ASSUMED_START,
    Floats,
    Series,
    Untimed,
    in_pieces,
    show_interval,
    without_timestamps,
)

log = logging.getLogger(__name__)


def read_series(path: Path, reading: Reading | FileConfig) -> Series:
    """`path` is a file, a folder or a pattern."""
    if isinstance(reading, FileConfig):
        reading = Reading(reading)
    files = find_files(path)
    found: Series | Untimed
    with _reading(files[0], "--data.path"):
        if is_array(files[0]):
            found = read_arrays(files, reading)
        else:
            from accel_trainer.tasks.traffic.readers.layouts import read_table

            found = read_table(path, files, reading)

    series = found if isinstance(found, Series) else _with_clock(found, path, reading)
    with np.errstate(over="ignore"):
        series.values = np.require(series.values, np.float32, ["C_CONTIGUOUS", "WRITEABLE"])
    if any(np.isinf(piece).any() for piece in in_pieces(series.values)):
        step, sensor, _ = np.argwhere(np.isinf(series.values))[0]
        raise UsageError(f"{path}: sensor {series.sensors[sensor]} is infinite at step {step}. Make that reading NaN.")
    series.codes = blank_codes(series.values, reading)
    return series


def read_graph(path: Path, sensors: list[str], named: bool) -> Floats:
    """Edge weights, (sensors, sensors), in the order of `sensors`."""
    with _reading(path, "--data.graph"):
        from accel_trainer.tasks.traffic.readers.graphs import read_weights

        weights = read_weights(path, sensors, named).astype(np.float32)
    log.info("%s: %d directed edges.", path, np.count_nonzero(weights) - np.count_nonzero(weights.diagonal()))
    return weights


def _with_clock(found: Untimed, path: Path, reading: Reading) -> Series:
    """The clock comes from the flags, then from the trained run, and is otherwise assumed."""
    config = reading.config
    if reading.interval:
        config = dataclasses.replace(config, interval=config.interval or show_interval(reading.interval))
    series = without_timestamps(found.values, found.sensors, config)
    series.covariates = dict(found.covariates)
    if reading.interval:
        return series

    assumed = []
    if config.start is None:
        assumed.append(f"--data.start {ASSUMED_START} (a Monday at midnight)")
    if config.interval is None:
        assumed.append(f"--data.interval {ASSUMED_INTERVAL}")
    if assumed:
        log.warning("%s has no timestamps, so this is assumed: %s.", path, " and ".join(assumed))
    return series


@contextmanager
def _reading(path: Path, flag: str) -> Iterator[None]:
    if path.is_dir():
        raise UsageError(f"{flag} {path} is a folder; name the file in it.")
    if not path.is_file():
        raise UsageError(f"{flag} {path} does not exist.")
    if not path.stat().st_size:
        raise UsageError(f"{flag} {path} is empty.")
    try:
        yield
    except ModuleNotFoundError:
        raise missing_extra(f"Reading {path}", "traffic") from None
