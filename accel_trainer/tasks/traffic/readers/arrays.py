"""NumPy's files, never unpickled; and opening any binary file that may hold several things."""

import math
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from accel_trainer import UsageError, read_error
from accel_trainer.tasks.traffic.series import MAX_READINGS

MAX_UNPACKED_BYTES = 2**33
MAX_REASON_LENGTH = 200


def is_numeric(dtype: Any) -> bool:
    """Booleans, integers and floats, as NumPy, pandas or h5py describes them."""
    return dtype.kind in "biuf"


@contextmanager
def opening(path: Path, kind: str) -> Iterator[None]:
    """Around a library's reading of a binary file. Each has its own errors for a damaged one."""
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
    """From the array's header, before any of it is unpacked."""
    with archive.zip.open(f"{name}.npy") as file:
        is_version_1 = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        shape, _, _ = read_header(file)
    return math.prod(shape)


def check_size(path: Path, cells: int) -> None:
    if cells > MAX_READINGS:
        raise UsageError(f"{path} has {cells:,} cells, and the limit is {MAX_READINGS:,}. Use a part of it.")
