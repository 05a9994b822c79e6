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
from accel_trainer.io.text import read_text

MAX_JSON_BYTES = 64 * 2**20
MAX_DEPTH = 32
MAX_FOLDERS = 200_000
CLUTTER = ("desktop.ini", "thumbs.db")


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


def replace_file(path: Path, content: bytes) -> None:
    aside = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            aside.write_bytes(content)
            sync(aside)
            aside.replace(path)
        finally:
            aside.unlink(missing_ok=True)


def walk(root: Path) -> Iterator[Path]:
    """The files below `root`, through links, without hidden ones, what archivers add, and the folders of runs."""

    def refuse(error: OSError) -> None:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.")

    real_paths: dict[Path, set[Path]] = {}  # Where each folder and its parents really are, to end a loop of links.
    for folder_name, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        folder = Path(folder_name)
        real_path = folder.resolve()
        parents = real_paths.get(folder.parent, set())
        is_a_run = ".lock" in names and "checkpoints" in subfolders
        if real_path in parents or is_a_run:
            subfolders.clear()
            continue
        real_paths[folder] = parents | {real_path}
        if len(parents) > MAX_DEPTH or len(real_paths) > MAX_FOLDERS:
            raise UsageError(f"{root} has over {MAX_FOLDERS:,} folders, or over {MAX_DEPTH} levels. Name a part of it.")

        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and name != "__MACOSX")
        for name in sorted(names):
            if name.startswith(".") or name.lower() in CLUTTER:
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
