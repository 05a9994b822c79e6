"""One folder: its files, and a manifest with the format's version and each file's checksum."""

import hashlib
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError

from accel_trainer.checkpoint.storage.shards import Handover, Tensors, writer_of
from accel_trainer.errors import RunError, UsageError
from accel_trainer.io.files import read_json, replace_file, sync, to_json, writing

VERSION = 1
MANIFEST = "manifest.json"

Files = Mapping[str, Tensors | bytes]


class DamagedError(RunError):
    """A folder's files are not the ones that were written."""


def write_folder(folder: Path, files: Files, others: Handover | None = None) -> None:
    """Write aside, sync, then rename. A crash leaves the old folder or the new, once `recover` has run."""
    aside, replaced = _sibling(folder, "partial"), _sibling(folder, "replaced")
    with writing(folder):
        try:
            shutil.rmtree(aside, ignore_errors=True)
            aside.mkdir(parents=True)
            entries = {name: _write_file(aside / name, content) for name, content in files.items()}
            if others is not None:
                others.folder.mkdir(exist_ok=True)
                entries |= others.collect(aside)
                shutil.rmtree(others.folder)
            _write_file(aside / MANIFEST, to_json({"format_version": VERSION, "files": entries}))
            sync(aside)
            if folder.exists():
                shutil.rmtree(replaced, ignore_errors=True)
                folder.rename(replaced)
            aside.rename(folder)
            sync(folder.parent)
        finally:
            shutil.rmtree(aside, ignore_errors=True)
        shutil.rmtree(replaced, ignore_errors=True)


def write_part(handover: Handover, rank: int, files: Files) -> None:
    with writing(handover.folder):
        handover.folder.mkdir(parents=True, exist_ok=True)
        entries = {name: _write_file(handover.folder / name, content) for name, content in files.items()}
    replace_file(handover.receipt(rank), to_json(entries))


def remove_folder(folder: Path) -> None:
    """Rename first, so that a crash cannot leave half a checkpoint under a checkpoint's name."""
    removed = _sibling(folder, "removed")
    with writing(folder):
        shutil.rmtree(removed, ignore_errors=True)
        folder.rename(removed)
    shutil.rmtree(removed, ignore_errors=True)


def recover(parent: Path) -> list[Path]:
    """Clear up after a crash in `write_folder` or `remove_folder`. Returns the folders that were left unfinished."""
    unfinished = []
    for path in sorted(parent.glob(".*")):
        if match := re.fullmatch(r"\.(best|best_test|last|step-\d+)\.(partial|replaced|removed|parts-\w+)", path.name):
            folder = parent / match[1]
            with writing(folder):
                if match[2] == "replaced" and not folder.exists():
                    path.rename(folder)
            unfinished += [folder] if match[2] == "partial" else []
            shutil.rmtree(path, ignore_errors=True)
    return unfinished


def current(folder: Path) -> Path:
    """For readers, which change nothing: where `folder`'s content is, if a crash came between the two renames."""
    replaced = _sibling(folder, "replaced")
    return replaced if not folder.exists() and replaced.exists() else folder


def verify(folder: Path, rank: int = 0, world_size: int = 1) -> None:
    """Raise DamagedError unless every file is as it was written, or UsageError if the format is too new.

    Of several processes that do this together, each reads only its share of the parts.
    """
    for path in (folder, folder / MANIFEST):
        if path.exists() and not os.access(path, os.R_OK):
            raise UsageError(f"Cannot read {path}: permission denied.")
    try:
        manifest = read_json(folder / MANIFEST)
    except UsageError:
        raise DamagedError(f"{MANIFEST} is missing or unreadable") from None
    version, files = manifest.get("format_version"), manifest.get("files")
    if isinstance(version, int) and version > VERSION:
        raise UsageError(
            f"{folder} has format version {version}, but this accel_trainer reads up to version {VERSION}. "
            "Upgrade accel_trainer to open it."
        )
    if version != VERSION or not isinstance(files, dict) or not any(name.startswith("model") for name in files):
        raise DamagedError(f"{MANIFEST} is not a manifest")
    for name, entry in files.items():
        path = folder / name
        if writer_of(name) % world_size != rank:
            continue
        if path.name != name or not path.is_file():
            raise DamagedError(f"{name} is missing")
        try:
            found = _describe(path)
        except PermissionError:
            raise UsageError(f"Cannot read {path}: permission denied.") from None
        except OSError as error:
            raise DamagedError(f"{name} cannot be read: {error.strerror}") from None
        if found != entry:
            raise DamagedError(f"{name} does not match its size and checksum")


def _sibling(folder: Path, state: str) -> Path:
    return folder.with_name(f".{folder.name}.{state}")


def _write_file(path: Path, content: Tensors | bytes) -> dict[str, int | str]:
    path.write_bytes(content if isinstance(content, bytes) else b"")
    if not isinstance(content, bytes):
        mode = path.stat().st_mode  # What the umask allows; safetensors always writes 0600.
        try:
            safetensors.torch.save_file(content, path, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error).rpartition("I/O error: ")[2]) from error
        path.chmod(mode)
    sync(path)
    return _describe(path)


def _describe(path: Path) -> dict[str, int | str]:
    digest, block = hashlib.sha256(), memoryview(bytearray(2**21))
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(block):
            digest.update(block[:size])
        return {"bytes": file.tell(), "sha256": digest.hexdigest()}
