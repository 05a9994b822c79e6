"""Readings in arrays, which have no timestamps: NumPy's and MATLAB's files. Nothing is unpickled."""

import logging
import math
import multiprocessing
import zipfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from accel_trainer import UsageError, read_error
from accel_trainer.tasks.traffic.readers.reading import Reading
from accel_trainer.tasks.traffic.series import MAX_READINGS, Untimed, in_pieces, listed

log = logging.getLogger(__name__)

MAX_UNPACKED_BYTES = 2**33
MAX_REASON_LENGTH = 200

AXES = ("day", "time", "sensor", "channel")
#: Undoing z-scores leaves rounding errors of up to this many deviations where a reading was zero.
Z_SCORE_ROUNDING = 1e-5
#: The mean of z-scores is within this of 0, and their deviation of 1, though the scaler saw only a part of them.
Z_SCORE_TOLERANCE = 0.6
SAMPLED_STEPS = 500


# Opening binary files


def is_numeric(dtype: Any) -> bool:
    """Whether a dtype of NumPy, pandas or h5py is one of booleans, integers or floats."""
    return dtype.kind in "biuf"


@contextmanager
def opening(path: Path, kind: str) -> Iterator[None]:
    """Check a binary file's size, and turn any library's own error for a damaged one into a message."""
    try:
        if _unpacked_bytes(path) > MAX_UNPACKED_BYTES:
            raise UsageError(f"{path} unpacks to more than 8 GiB, the limit for data held in memory.")
        yield
    except (UsageError, ModuleNotFoundError):
        raise
    except Exception as error:
        first_sentence, _, _ = str(error).partition(". ")
        raise read_error(error, f"Cannot read {path} as {kind}: {first_sentence[:MAX_REASON_LENGTH]}.") from None


def _unpacked_bytes(path: Path) -> int:
    if not zipfile.is_zipfile(path):
        return path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def choose_key(path: Path, keys: Sequence[str], asked: str | None, usual: str = "") -> str:
    """Which array, group or sheet to read: the one asked for, or else the usual one or the only one."""
    if asked is None:
        if usual in keys:
            return usual
        if len(keys) == 1:
            return keys[0]
    elif asked in keys:
        return asked
    raise UsageError(f"{path} holds {', '.join(keys) or 'nothing'}. Name the one with the readings, with --data.key.")


def read_array(path: Path, key: str | None) -> NDArray[Any]:
    with opening(path, "a NumPy file of numbers"):
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        if not isinstance(array, np.ndarray):
            with array as archive:
                if {"x", "y"} <= set(archive.files):
                    raise UsageError(f"{path} holds ready-made windows. Give the series that they were cut from.")
                name = choose_key(path, archive.files, key, usual="data")
                check_size(path, _stated_size(archive, name))
                array = archive[name]
    check_size(path, array.size)
    if not is_numeric(array.dtype):
        raise UsageError(f"{path} holds {array.dtype}, not numbers.")
    if isinstance(array, np.memmap):
        del array  # Its pages would count as a second copy.
        with opening(path, "a NumPy file of numbers"):
            return np.load(path, allow_pickle=False)
    return array


def _stated_size(archive: Any, name: str) -> int:
    """The size from the array's header, before any of it is unpacked."""
    with archive.zip.open(f"{name}.npy") as file:
        is_version_1 = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        shape, _, _ = read_header(file)
    return math.prod(shape)


def check_size(path: Path, cells: int) -> None:
    if cells > MAX_READINGS:
        raise UsageError(f"{path} has {cells:,} cells, and the limit is {MAX_READINGS:,}. Use a part of it.")


# Arrays of readings


def read_arrays(files: list[Path], reading: Reading) -> Untimed:
    """Read arrays of readings, which follow each other in time if there are several."""
    if reading.covariates:
        raise UsageError(f"{files[0]} has no named columns to take as covariates. Use --data.input-channels.")
    arrays = [_read_readings(file, reading) for file in files]
    for file, array in zip(files, arrays, strict=True):
        if array.shape[1:] != arrays[0].shape[1:]:
            raise UsageError(f"{file} has shape {array.shape} and {files[0]} {arrays[0].shape}, so they do not join.")
    if len(files) == 1:
        return Untimed(arrays[0], sensors=None)
    log.info("The arrays follow each other by name, from %s to %s.", files[0].name, files[-1].name)
    check_size(files[0].parent, sum(array.size for array in arrays))
    return Untimed(np.concatenate(arrays), sensors=None)


def _read_readings(path: Path, reading: Reading) -> NDArray[Any]:
    config = reading.config
    if path.suffix.lower() == ".mat":
        array = _read_matlab(path, config.key)
        if not config.axes and not reading.sensors and len(array) < max(array.shape):
            raise UsageError(
                f"{path} has shape {array.shape}, so time may not be its first axis. Name its axes with --data.axes, "
                "as in: sensor time, or sensor day time."
            )
        return _in_our_order(array, path, config.axes)

    array = _in_our_order(read_array(path, config.key), path, config.axes)
    if zipfile.is_zipfile(path):
        return _in_raw_units(array, path)
    return array


def _in_our_order(array: NDArray[Any], path: Path, axes: tuple[str, ...]) -> NDArray[Any]:
    """Rearrange an array that has those `axes` as (steps, sensors, channels)."""
    names = list(axes or AXES[1:][: array.ndim])
    if len(set(names)) != array.ndim or len(names) != array.ndim or "time" not in names or not array.size:
        raise UsageError(
            f"{path} has shape {array.shape}; expected (steps, sensors), (steps, sensors, channels), or a different "
            "word of --data.axes for each axis, with time among them."
        )
    absent = [name for name in AXES if name not in names]
    array = array.reshape(array.shape + (1,) * len(absent))
    array = array.transpose([(names + absent).index(name) for name in AXES])
    return array.reshape(-1, *array.shape[2:])


def _read_matlab(path: Path, key: str | None) -> NDArray[Any]:
    import h5py
    import scipy.io

    with opening(path, "a MATLAB file"):
        if h5py.is_hdf5(path):  # Saved with -v7.3, which reverses the axes.
            with h5py.File(path) as file:
                shapes = {name: each.shape for name, each in file.items() if _is_plain_dataset(each)}
                array = file[_choose_variable(path, shapes, key)][()].T
        else:
            # In a process of its own, because scipy's reader can crash on a damaged file.
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as reader:
                variables = reader.submit(scipy.io.whosmat, path).result()
                shapes = {name: shape for name, shape, kind in variables if kind not in ("char", "cell")}
                name = _choose_variable(path, shapes, key)
                array = reader.submit(scipy.io.loadmat, path, variable_names=[name]).result()[name]
    if not isinstance(array, np.ndarray) or not is_numeric(array.dtype):
        raise UsageError(f"{path} holds a struct, a table or a sparse matrix. Save the readings as a plain array.")
    return array


def _is_plain_dataset(node: Any) -> bool:
    return hasattr(node, "shape") and not node.is_virtual and not node.external


def _choose_variable(path: Path, shapes: dict[str, tuple[int, ...]], key: str | None) -> str:
    name = choose_key(path, list(shapes), key, usual="data")
    check_size(path, int(np.prod(shapes[name], dtype=float)))
    if others := [other for other in shapes if other != name]:
        log.warning("%s: only %s is read, and not %s.", path, name, listed(others))
    return name


def _in_raw_units(array: NDArray[Any], path: Path) -> NDArray[Any]:
    """LargeST's archives hold z-scores in their first channel, beside the `mean` and `std` that made them."""
    with opening(path, "a NumPy file of numbers"), np.load(path, allow_pickle=False) as archive:
        names = archive.files
    if not {"mean", "std"} <= set(names) or not _look_like_z_scores(array[..., 0]):
        if len(names) > 1:
            log.warning("%s holds %s. Only one is read, which --data.key can name.", path, listed(names))
        return array

    mean = read_array(path, "mean").ravel()
    std = read_array(path, "std").ravel()
    if not len(mean) == len(std) == 1:
        raise UsageError(
            f"{path} seems to hold z-scores, with a mean and std for each of something. Save the readings."
        )
    log.warning("%s holds z-scores, which are turned back into readings with its mean and std.", path)
    array = array.astype(np.float32, copy=False)
    for piece in in_pieces(array[..., 0]):
        readings = piece * std.astype(np.float64) + mean
        piece[:] = np.where(np.abs(readings) < Z_SCORE_ROUNDING * std, 0, readings)
    return array


def _look_like_z_scores(values: NDArray[Any]) -> bool:
    sample = values[:: max(1, len(values) // SAMPLED_STEPS)]
    sample = sample[np.isfinite(sample)]
    if not (sample < 0).any():
        return False
    return bool(abs(sample.mean()) < Z_SCORE_TOLERANCE and abs(sample.std() - 1) < Z_SCORE_TOLERANCE)
