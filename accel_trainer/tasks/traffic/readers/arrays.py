"""NumPy's files, never unpickled."""

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from accel_trainer import UsageError

MAX_UNPACKED_BYTES = 2**33


@contextmanager
def opening(path: Path, kind: str) -> Iterator[None]:
    """Around a library's reading of a binary file. Each has its own errors for a damaged one."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                size = sum(member.file_size for member in archive.infolist())
        else:
            size = path.stat().st_size
        if size > MAX_UNPACKED_BYTES:
            raise UsageError(f"{path} unpacks to more than 8 GiB, the limit for data held in memory.")
        yield
    except (UsageError, ModuleNotFoundError):
        raise
    except Exception as error:
        raise UsageError(f"Cannot read {path} as {kind}: {str(error).partition('. ')[0][:200]}.") from None


def choose_key(path: Path, keys: Sequence[str], asked: str | None, usual: str = "") -> str:
    if asked in keys or (asked is None and (usual in keys or len(keys) == 1)):
        return asked or (usual if usual in keys else keys[0])
    raise UsageError(f"{path} holds {', '.join(keys) or 'nothing'}. Name the one with the readings, with --data.key.")


def read_array(path: Path, key: str | None) -> NDArray[Any]:
    with opening(path, "a NumPy file of numbers"):
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        if not isinstance(array, np.ndarray):
            with array as archive:
                if {"x", "y"} <= set(archive.files):
                    raise UsageError(f"{path} holds ready-made windows. Give the series that they were cut from.")
                array = archive[choose_key(path, archive.files, key, "data")]
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{path} holds {array.dtype}, not numbers.")
    return np.array(array)
