"""Parquet and pandas' HDF5 files, whose columns have names and types already."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.config import FileConfig
from accel_trainer.tasks.traffic.readers.arrays import check_size, choose_key, is_numeric, opening
from accel_trainer.tasks.traffic.readers.cells import as_text

# How pandas' attributes look when they are pickles, which are never loaded.
_PICKLED_NONE = "N."
_PICKLED_ZERO_OFFSET = "(I0\nI0\nI0\n"


def read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow.parquet

    with opening(path, "Parquet"):
        metadata = pyarrow.parquet.read_metadata(path)
        check_size(path, metadata.num_rows * metadata.num_columns)
        frame = pd.read_parquet(path)
    # An index of integers without a name is only pandas' row numbers.
    only_row_numbers = frame.index.dtype.kind in "iu" and not any(frame.index.names)
    return frame.reset_index(drop=only_row_numbers)


def read_hdf(path: Path, config: FileConfig) -> pd.DataFrame:
    """Through h5py, because pandas' own reader unpickles the file's attributes.

    In pandas' fixed format, axis0 holds the columns' names and axis1 the index.
    """
    import h5py

    with opening(path, "HDF5"), h5py.File(path) as file:
        group = _hdf_group(file, path, config.key)
        check_size(path, group["axis0"].size * group["axis1"].size)
        frame = _hdf_columns(group, path)
        index = group["axis1"][:]
        kind = as_text(group["axis1"].attrs.get("kind"))
        if kind.startswith("datetime64"):
            dtype = np.dtype(kind if "[" in kind else "datetime64[ns]")
            times = pd.DatetimeIndex(index.astype(dtype))
            zone = as_text(group["axis1"].attrs.get("tz"))
            frame.insert(0, "timestamp", _in_stored_zone(times, zone, path, config))
        elif kind == "string":
            frame.insert(0, "timestamp", [as_text(value) for value in index])
    return frame


def _hdf_group(file: Any, path: Path, key: str | None) -> Any:
    """The group that holds the DataFrame."""
    names: list[str] = []

    def note_if_from_pandas(name: str, node: Any) -> None:
        if "pandas_type" in node.attrs:
            names.append(name)

    file.visititems(note_if_from_pandas)
    if names:
        asked = None if key is None else key.strip("/")
        group = file[choose_key(path, names, asked)]
        if "axis0" in group and "axis1" in group:
            return group
    raise UsageError(f"{path} is not a plain DataFrame in pandas' fixed format. Save it as Parquet or CSV.")


def _hdf_columns(group: Any, path: Path) -> pd.DataFrame:
    """pandas stores the columns in one block for each type."""
    columns: dict[str, Any] = {}
    for block in range(int(group.attrs.get("nblocks", 1))):
        values = group[f"block{block}_values"]
        stored_elsewhere = values.is_virtual or values.external
        if not is_numeric(values.dtype) or stored_elsewhere or "value_type" in values.attrs:
            raise UsageError(f"{path} has columns that are not plain numbers. Save it as Parquet or CSV.")
        columns.update(zip(_names(group[f"block{block}_items"]), values[:].T, strict=True))
    return pd.DataFrame({name: columns[name] for name in _names(group["axis0"])})


def _names(dataset: Any) -> list[str]:
    return [as_text(name) for name in dataset[:].tolist()]


def _in_stored_zone(times: pd.DatetimeIndex, zone: str, path: Path, config: FileConfig) -> pd.DatetimeIndex:
    """If there is a zone, the times are stored in UTC, and the zone is a name or a pickle."""
    if zone in ("", _PICKLED_NONE):
        return times
    in_utc = times.tz_localize("UTC")
    is_pickle = "\n" in zone
    if not is_pickle:
        return in_utc.tz_convert(zone)
    is_utc = "utc" in zone.lower() or _PICKLED_ZERO_OFFSET in zone
    if not is_utc and not config.timezone:
        raise UsageError(f"{path} names its time zone in a pickle. Give the zone with --data.timezone.")
    return in_utc
