"""Finding and reading files, and writing them so that a crash leaves either the old content or the new."""

import errno
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accel_trainer.errors import RunError, UsageError
from accel_trainer.io.retry import read_error
from accel_trainer.io.text import read_text

MAX_JSON_BYTES = 64 * 2**20
MAX_DEPTH = 32
MAX_FOLDERS = 200_000
CLUTTER = ("desktop.ini", "thumbs.db")
#: Lists what a run has written, in a folder that also holds other files. io/ownership.py keeps it.
OWN_NAMES_FILE = ".run-files"


def user_path(written: str | Path) -> Path:
    """The path with `~` expanded. As in a shell, the name of a user who does not exist stays as it is."""
    return Path(os.path.expanduser(written))  # noqa: PTH111 (Path.expanduser would raise)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full or unwritable disk into a message."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. Earlier checkpoints are untouched. "
            "Free space or fix the permissions, then run the same command again."
        ) from error


def sync(path: Path) -> None:
    """Push a file's content, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL or not path.is_dir():  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path beside `path`, with its suffix. What is written there replaces it, unless there is an error."""
    aside = path.with_name(f".{path.stem}.partial{path.suffix}")
    with writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield aside
            sync(aside)
            aside.replace(path)
        finally:
            aside.unlink(missing_ok=True)


def replace_file(path: Path, content: bytes) -> None:
    with replacing(path) as aside:
        aside.write_bytes(content)


def own_names(folder: Path) -> list[str] | None:
    """The files of the run that shares this folder with other files, if one does."""
    listing = folder / OWN_NAMES_FILE
    return read_text(listing).splitlines() if listing.exists() else None


def walk(root: Path) -> Iterator[Path]:
    """The files below `root`, through links, without hidden ones, what archivers add, and what runs have written."""

    def refuse(error: OSError) -> None:
        raise read_error(error, f"Cannot read {error.filename}: {error.strerror}.")

    real_paths: dict[Path, set[Path]] = {}  # Where each folder and its parents really are, to end a loop of links.
    for folder_name, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        folder = Path(folder_name)
        real_path = folder.resolve()
        parents = real_paths.get(folder.parent, set())
        of_a_run = own_names(folder) if OWN_NAMES_FILE in names else []
        is_all_a_runs = not of_a_run and ".lock" in names and "checkpoints" in subfolders
        if real_path in parents or is_all_a_runs:
            subfolders.clear()
            continue
        real_paths[folder] = parents | {real_path}
        if len(parents) > MAX_DEPTH or len(real_paths) > MAX_FOLDERS:
            raise UsageError(f"{root} has over {MAX_FOLDERS:,} folders, or over {MAX_DEPTH} levels. Name a part of it.")

        left_out = {"__MACOSX", *(of_a_run or ())}
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and name not in left_out)
        for name in sorted(names):
            if name.startswith(".") or name in left_out or name.lower() in CLUTTER:
                continue
            file = folder / name
            if file.is_file() or not file.exists():  # A broken link is reported by whoever opens it.
                yield file


def finite(value: Any) -> Any:
    """`value` with null for each NaN and infinity, which JSON cannot hold."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any) -> bytes:
    return (json.dumps(finite(value), indent=2) + "\n").encode()


def read_json(path: Path, limit: int = MAX_JSON_BYTES) -> dict[str, Any]:
    """The JSON object in a file."""
    try:
        value = json.loads(read_text(path, limit=limit))
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply.") from None
    if not isinstance(value, dict):
        raise UsageError(f"{path} should hold a JSON object.")
    return value
