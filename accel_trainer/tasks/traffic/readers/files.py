"""From --data.path to the files that it stands for, each handed to its reader."""

import dataclasses
import glob
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from accel_trainer import UsageError, missing_extra, walk
from accel_trainer.common.names import natural_order
from accel_trainer.tasks.traffic.readers.arrays import read_arrays
from accel_trainer.tasks.traffic.readers.missing import blank_codes
from accel_trainer.tasks.traffic.readers.reading import ASSUMED_INTERVAL, ASSUMED_START, Reading, without_timestamps
from accel_trainer.tasks.traffic.series import Floats, Series, Untimed, in_pieces, listed, show_interval

log = logging.getLogger(__name__)

ARRAY_SUFFIXES = (".npz", ".npy", ".mat")
#: In a folder, .txt counts only if there are none of these, since it is also what notes are saved as.
SUFFIXES = (*ARRAY_SUFFIXES, ".csv", ".tsv", ".xlsx", ".xlsm", ".xls", ".parquet", ".pq", ".h5", ".hdf5", ".hdf")
MAX_FILES = 100_000


# Finding the files


def find_files(path: Path) -> list[Path]:
    """A file, or those of a folder or a pattern in the order of their names."""
    if path.is_dir():
        files = _in_folder(path)
    elif path.exists():
        return [path]
    else:
        matches = map(Path, glob.iglob(str(path), recursive=True))  # noqa: PTH207 (it may be absolute)
        files = [match for match in matches if match.is_file()]
        if not files:
            raise UsageError(f"--data.path {path} does not exist.")
    if len(files) > MAX_FILES:
        raise UsageError(f"{path} has over {MAX_FILES:,} files, which is the limit. Join some of them.")

    if empty := [file.name for file in files if file.exists() and not file.stat().st_size]:
        log.warning("%s: %d empty file(s) are left out: %s.", path, len(empty), listed(empty))
    files = [file for file in files if not file.exists() or file.stat().st_size]
    if not files:
        raise UsageError(f"--data.path {path} holds no file of readings. They end in {', '.join(SUFFIXES)} or .txt.")
    if len({is_array(file) for file in files}) > 1:
        raise UsageError(f"{path} has both tables and arrays. Name one kind with a pattern, such as '*.csv'.")
    return sorted(files, key=lambda file: natural_order(str(file)))


def _in_folder(folder: Path) -> list[Path]:
    found = [file for file in walk(folder) if not file.name.startswith("~$")]  # Excel's lock on an open file.
    files = [file for file in found if file.suffix.lower() in SUFFIXES]
    files = files or [file for file in found if file.suffix.lower() == ".txt"]
    if others := sorted(file.name for file in set(found) - set(files)):
        log.warning("%s: these files are not read: %s.", folder, listed(others))
    return files


def is_array(file: Path) -> bool:
    return file.suffix.lower() in ARRAY_SUFFIXES


# Reading them


def read_series(path: Path, reading: Reading) -> Series:
    """Read the series in a file, a folder or a pattern."""
    files = find_files(path)
    found: Series | Untimed
    with _reading_file(files[0], "--data.path"):
        if is_array(files[0]):
            found = read_arrays(files, reading)
        else:
            from accel_trainer.tasks.traffic.readers.sites import read_sites

            found = read_sites(path, files, reading)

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
    with _reading_file(path, "--data.graph"):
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
def _reading_file(path: Path, flag: str) -> Iterator[None]:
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
