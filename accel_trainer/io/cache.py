"""What is slow to derive from data is built once, for all processes and runs."""

import contextlib
import fcntl
import hashlib
import os
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path

from accel_trainer.errors import RunError
from accel_trainer.io.files import sync


def cache_folder() -> Path:
    common = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("ACCEL_TRAINER_CACHE") or common / "accel_trainer").expanduser()


def stamp(path: Path) -> tuple[object, ...]:
    """What changes when a file does. The change time also moves when a copy keeps the modification time."""
    try:
        status = path.stat()
    except OSError:
        return (str(path),)
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def built_once(kind: str, key: object, build: Callable[[Path], None]) -> Path:
    """The folder that `build` filled, now or earlier. The repr of `key` must hold all that its content depends on.

    Other processes wait on a file lock and not in a collective, so no timeout applies. If the builder is killed,
    the next in line begins again.
    """
    digest = hashlib.sha256(ascii(key).encode()).hexdigest()
    folder = cache_folder() / f"{kind}-{digest[:24]}"
    if folder.is_dir():
        return folder
    aside = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}.partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_name(f".{folder.name}.lock").open("a") as lock:
            with contextlib.suppress(OSError):  # Without locks each process builds its own, and one of them is kept.
                fcntl.lockf(lock, fcntl.LOCK_EX)
                for abandoned in folder.parent.glob(f".{folder.name}.*.partial"):
                    shutil.rmtree(abandoned)
            if not folder.is_dir():
                aside.mkdir()
                build(aside)
                for file in aside.iterdir():
                    sync(file)
                aside.rename(folder)
    except OSError as error:
        if not folder.is_dir():
            raise RunError(
                f"Cannot write the data cache in {folder.parent}: {error.strerror or error}. "
                "Free space there, or set ACCEL_TRAINER_CACHE to another folder."
            ) from error
    finally:
        shutil.rmtree(aside, ignore_errors=True)
    return folder
