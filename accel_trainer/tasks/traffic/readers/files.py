"""From --data.path to the files that it stands for."""

import glob
import logging
import re
from pathlib import Path

from accel_trainer import UsageError, walk
from accel_trainer.tasks.traffic.series import listed

log = logging.getLogger(__name__)

ARRAY_SUFFIXES = (".npz", ".npy", ".mat")
#: In a folder, .txt counts only if there are none of these, since it is also what notes are saved as.
SUFFIXES = (*ARRAY_SUFFIXES, ".csv", ".tsv", ".xlsx", ".xlsm", ".xls", ".parquet", ".pq", ".h5", ".hdf5", ".hdf")
MAX_FILES = 100_000
MAX_DIGITS = 30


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


def natural_order(text: str) -> tuple[str, str]:
    """A sort key that compares numbers by value: a2 comes before a10."""
    padded = re.sub(r"\d+", lambda digits: digits[0].zfill(MAX_DIGITS), text)
    return padded, text
