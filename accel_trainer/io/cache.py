"""What is slow to derive from data is built once, for all processes and runs."""

import contextlib
import fcntl
import hashlib
import json
import logging
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

from accel_trainer.errors import RunError, UsageError
from accel_trainer.io.files import read_json, sync, user_path
from accel_trainer.io.retry import may_pass
from accel_trainer.io.text import reading

log = logging.getLogger(__name__)

ALWAYS_VERIFIED_BYTES = 2**28  # A larger file is read through only if the file system says that it has been touched.
DEFAULT_LIMIT_GIB = 100

_ENTRY = re.compile(r"[\w-]+-[0-9a-f]{24}")
#: This process's shared locks on the entries that it has used, which keep them from being evicted while it lives.
_in_use: dict[Path, IO[str]] = {}


def cache_folder() -> Path:
    common = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return user_path(os.environ.get("ACCEL_TRAINER_CACHE") or common / "accel_trainer")


# Keys


def stamp(path: Path) -> tuple[object, ...]:
    """What changes when a file does. The change time also moves when a copy keeps the modification time."""
    try:
        status = path.stat()
    except OSError:
        return (str(path),)
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def content_key(files: Iterable[Path]) -> str:
    """A digest of the files' paths and content. They are read only if one has been touched since the last time."""
    stamps = {file: stamp(file) for file in files}
    paths = _digest([each[0] for each in stamps.values()])
    touched = _digest(list(stamps.values()))
    memo = cache_folder() / ".content" / paths
    with contextlib.suppress(UsageError, KeyError):
        return str(read_json(memo)[touched])

    key = _digest([paths, *map(_sha256_if_readable, stamps)])
    with contextlib.suppress(OSError):  # It only saves time, and one that is cut short is not valid JSON.
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_text(json.dumps({touched: key}))
    return key


def _sha256_if_readable(file: Path) -> str | None:
    """Whoever reads the file for its content says what is wrong with it."""
    with reading(file):
        try:
            return _sha256(file) if file.is_file() else None
        except OSError as error:
            if may_pass(error):
                raise
            return None


def _digest(key: object) -> str:
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:24]


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


# Entries


def built_once(kind: str, key: object, build: Callable[[Path], None]) -> Path:
    """The folder that `build` filled, now or earlier. The repr of `key` must hold all that its content depends on.

    Other processes wait on a file lock and not in a collective, so no timeout applies. If the builder is killed,
    the next in line begins again. So it does if a file has changed since it was built.
    """
    limit = _limit_bytes()
    folder = cache_folder() / f"{kind}-{_digest(key)}"
    _hold(folder)
    if _is_intact(folder):
        with contextlib.suppress(OSError):  # The cache may be read-only.
            checksums_of(folder).touch()
        return folder
    try:
        _build_unless_another_has(folder, build)
    except OSError as error:
        if not _is_intact(folder):
            raise RunError(
                f"Cannot write the data cache in {folder.parent}: {error.strerror or error}. "
                "Free space there, or set ACCEL_TRAINER_CACHE to another folder."
            ) from error
    _evict_down_to(limit)
    return folder


def _build_unless_another_has(folder: Path, build: Callable[[Path], None]) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _beside(folder, "lock").open("a") as lock:
        with contextlib.suppress(OSError):  # Without locks each process builds its own, and one of them is kept.
            fcntl.lockf(lock, fcntl.LOCK_EX)
            for abandoned in folder.parent.glob(f".{folder.name}.*.partial"):
                shutil.rmtree(abandoned)
        if _is_intact(folder):
            return
        if folder.exists():
            log.warning("%s is damaged or cannot be verified, and is built again.", folder)
            _remove(folder)
        aside = _aside(folder)
        try:
            aside.mkdir()
            build(aside)
            checksums_of(folder).write_bytes(_checksums_in(aside))
            sync(checksums_of(folder))
            aside.rename(folder)
        finally:
            shutil.rmtree(aside, ignore_errors=True)


def checksums_of(folder: Path) -> Path:
    """The file of an entry's checksums, beside the entry. Its modification time is when that was last used."""
    return _beside(folder, "checksums")


def _checksums_in(folder: Path) -> bytes:
    """The files are synced too."""
    checksums = {}
    for file in filter(Path.is_file, folder.rglob("*")):
        sync(file)
        checksums[str(file.relative_to(folder))] = {"sha256": _sha256(file), "stamp": stamp(file)[1:]}
    return json.dumps(checksums).encode()


def _is_intact(folder: Path) -> bool:
    try:
        checksums = read_json(checksums_of(folder))
        return folder.is_dir() and all(_matches(folder / name, entry) for name, entry in checksums.items())
    except (RunError, OSError, LookupError, TypeError):  # The list itself may be what is damaged.
        return False


def _matches(file: Path, entry: dict[str, Any]) -> bool:
    is_untouched = list(stamp(file)[1:]) == entry["stamp"]
    if is_untouched and file.stat().st_size > ALWAYS_VERIFIED_BYTES:
        return True
    return bool(_sha256(file) == entry["sha256"])


def _beside(folder: Path, suffix: str) -> Path:
    return folder.with_name(f".{folder.name}.{suffix}")


def _aside(folder: Path) -> Path:
    return _beside(folder, f"{secrets.token_hex(4)}.partial")


def _remove(folder: Path) -> None:
    """Renamed first, so that no process finds half of it."""
    aside = _aside(folder)
    folder.rename(aside)
    shutil.rmtree(aside, ignore_errors=True)


# Eviction


def _limit_bytes() -> float:
    written = os.environ.get("ACCEL_TRAINER_CACHE_GIB") or DEFAULT_LIMIT_GIB
    try:
        return float(written) * 2**30
    except ValueError:
        raise UsageError(f"ACCEL_TRAINER_CACHE_GIB is {written}; expected a number, such as 50.") from None


def _hold(folder: Path) -> None:
    if folder in _in_use:
        return
    with contextlib.suppress(OSError):  # Where it cannot be locked, it cannot be evicted either.
        folder.parent.mkdir(parents=True, exist_ok=True)
        _in_use[folder] = _beside(folder, "in-use").open("a+")
        fcntl.lockf(_in_use[folder], fcntl.LOCK_SH)


def _evict_down_to(limit: float) -> None:
    """Evict the entries that have gone unused for longest. One that a live process has used stays."""
    with contextlib.suppress(OSError):  # Another process is evicting too.
        entries = sorted(filter(_is_an_entry, cache_folder().iterdir()), key=_last_used)
        sizes = {entry: sum(file.stat().st_size for file in entry.rglob("*")) for entry in entries}
        excess = sum(sizes.values()) - limit
        for entry in entries:
            if excess > 0 and entry not in _in_use and _evict(entry):
                excess -= sizes[entry]


def _is_an_entry(path: Path) -> bool:
    """The cache may have been put in a folder that holds other things."""
    return bool(_ENTRY.fullmatch(path.name)) and path.is_dir() and _beside(path, "lock").exists()


def _last_used(entry: Path) -> float:
    checksums = checksums_of(entry)
    return (checksums if checksums.exists() else entry).stat().st_mtime


def _evict(entry: Path) -> bool:
    with _beside(entry, "in-use").open("a") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
        _remove(entry)
    log.info("The data cache is over its limit, so %s is removed.", entry)
    return True
