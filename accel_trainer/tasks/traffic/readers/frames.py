"""Parquet and pandas' HDF5 files, whose columns have names and types already."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.config import FileConfig
from accel_trainer.tasks.traffic.readers.arrays import choose_key, opening
from accel_trainer.tasks.traffic.readers.cells import as_text
from accel_trainer.tasks.traffic.series import MAX_READINGS


def read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow.parquet

    with opening(path, "Parquet"):
        metadata = pyarrow.parquet.read_metadata(path)
        _limit(path, metadata.num_rows * metadata.num_columns)
        frame = pd.read_parquet(path)
    # An index without a name is only pandas' row numbers, unless it holds times.
    keep = isinstance(frame.index, pd.DatetimeIndex) or any(frame.index.names) or frame.index.dtype.kind not in "iu"
    return frame.reset_index(drop=not keep)


def read_hdf(path: Path, config: FileConfig) -> pd.DataFrame:
    """Through h5py, because pandas' own reader unpickles the file's attributes."""
    import h5py

    with opening(path, "HDF5"), h5py.File(path) as file:
        groups: list[str] = []
        file.visititems(lambda name, node: groups.append(name) if "pandas_type" in node.attrs else None)
        group: Any = file[choose_key(path, groups, config.key and config.key.strip("/"))] if groups else {}
        if "axis0" not in group or "axis1" not in group:
            raise UsageError(f"{path} is not a plain DataFrame in pandas' fixed format. Save it as Parquet or CSV.")
        _limit(path, group["axis0"].size * group["axis1"].size)
        columns: dict[str, Any] = {}
        for block in range(int(group.attrs.get("nblocks", 1))):
            values = group[f"block{block}_values"]
            if values.dtype.kind not in "biuf" or values.is_virtual or values.external or "value_type" in values.attrs:
                raise UsageError(f"{path} has columns that are not plain numbers. Save it as Parquet or CSV.")
            columns |= zip(map(as_text, group[f"block{block}_items"][:].tolist()), values[:].T, strict=True)
        frame = pd.DataFrame({name: columns[name] for name in map(as_text, group["axis0"][:].tolist())})
        index, kind = group["axis1"][:], as_text(group["axis1"].attrs.get("kind"))
        if kind.startswith("datetime64"):
            times = pd.DatetimeIndex(index.astype(np.dtype(kind if "[" in kind else "datetime64[ns]")))
            zone = as_text(group["axis1"].attrs.get("tz"))
            if zone and zone != "N.":  # The times are UTC, and the zone is a name or a pickle.
                times = times.tz_localize("UTC")
                times = times if "\n" in zone else times.tz_convert(zone)
                if "\n" in zone and "utc" not in zone.lower() and "(I0\nI0\nI0\n" not in zone and not config.timezone:
                    raise UsageError(f"{path} names its time zone in a pickle. Give the zone with --data.timezone.")
            frame.insert(0, "timestamp", times)
        elif kind == "string":
            frame.insert(0, "timestamp", list(map(as_text, index)))
    return frame


def _limit(path: Path, cells: int) -> None:
    if cells > MAX_READINGS:
        raise UsageError(f"{path} has {cells:,} cells, and the limit is {MAX_READINGS:,}. Use a part of it.")
