"""One folder: its files, and a manifest with the format's version and each file's checksum."""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from safetensors import SafetensorError

from accel_trainer.checkpoint.migrate import VERSIONS
from accel_trainer.checkpoint.storage.shards import Handover, Tensors, stored_as, writer_of
from accel_trainer.errors import UsageError
from accel_trainer.io.files import read_json, replace_file, sync, to_json, writing

VERSION = max(VERSIONS)
MANIFEST = "manifest.json"


class SameAs(NamedTuple):
    """Tensors that are in a folder which has just been written, whole or in parts. They are linked to."""

    path: Path


Files = Mapping[str, Tensors | bytes | SameAs]

# A folder on its way in or out, under the name that `_sibling` or a Handover gives it.
_LEFTOVER = re.compile(r"\.(?P<name>best|best_test|last|step-\d+)\.(?P<state>partial|replaced|removed|parts-\w+)")


def write_folder(folder: Path, files: Files, others: Handover | None = None) -> None:
    """Write aside, sync, then rename. A crash leaves the old folder or the new, once `recover` has run."""
    aside = incoming(folder)
    with writing(folder):
        try:
            shutil.rmtree(aside, ignore_errors=True)
            aside.mkdir(parents=True)
            entries = _write_files(aside, files)
            if others is not None:
                others.folder.mkdir(exist_ok=True)
                entries |= others.collect(aside)
                shutil.rmtree(others.folder)
            _write_file(aside / MANIFEST, to_json({"format_version": VERSION, "files": entries}))
            move_in(folder)
        finally:
            shutil.rmtree(aside, ignore_errors=True)


def incoming(folder: Path) -> Path:
    """Where it is put together."""
    return _sibling(folder, "partial")


def move_in(folder: Path) -> None:
    """Put `incoming(folder)`, whose files are synced, in the place of `folder`."""
    replaced = _sibling(folder, "replaced")
    sync(incoming(folder))
    if folder.exists():
        shutil.rmtree(replaced, ignore_errors=True)
        folder.rename(replaced)
    incoming(folder).rename(folder)
    sync(folder.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def write_part(handover: Handover, rank: int, files: Files) -> None:
    with writing(handover.folder):
        handover.folder.mkdir(parents=True, exist_ok=True)
        entries = _write_files(handover.folder, files)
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
        leftover = _LEFTOVER.fullmatch(path.name)
        if leftover is None:
            continue
        folder = parent / leftover["name"]
        if leftover["state"] == "replaced" and not folder.exists():
            with writing(folder):
                path.rename(folder)
        if leftover["state"] == "partial":
            unfinished.append(folder)
        shutil.rmtree(path, ignore_errors=True)
    return unfinished


def current(folder: Path) -> Path:
    """Where `folder`'s content is, even if a crash came between the two renames. It changes nothing."""
    replaced = _sibling(folder, "replaced")
    return replaced if not folder.exists() and replaced.exists() else folder


def holds_other_files(folder: Path) -> bool:
    """Whether it has any that its manifest does not list, and that writing it again would remove."""
    names = {path.name for path in folder.glob("*")}
    try:
        manifest = read_json(folder / MANIFEST)
        return "format_version" not in manifest or not names <= {MANIFEST, *manifest["files"]}
    except (UsageError, KeyError, TypeError):
        return bool(names)


def damage_in(folder: Path, rank: int = 0, world_size: int = 1) -> str | None:
    """What is wrong, or None if every file is as it was written. A format that is too new raises UsageError.

    Of several processes that do this together, each reads only its share of the parts.
    """
    for path in (folder, folder / MANIFEST):
        if path.exists() and not os.access(path, os.R_OK):
            raise UsageError(f"Cannot read {path}: permission denied.")
    try:
        manifest = read_json(folder / MANIFEST)
    except UsageError:
        return f"{MANIFEST} is missing or unreadable"

    version = manifest.get("format_version")
    if isinstance(version, int) and version > VERSION:
        raise UsageError(
            f"{folder} has format version {version}, but this accel_trainer reads up to version {VERSION}. "
            "Upgrade accel_trainer to open it."
        )
    files = manifest.get("files")
    if version not in VERSIONS or not isinstance(files, dict) or not any(name.startswith("model") for name in files):
        return f"{MANIFEST} is not a manifest"

    for name, entry in files.items():
        if writer_of(name) % world_size != rank:
            continue
        if damage := _damage_in_file(folder, name, entry):
            return damage
    return None


def _damage_in_file(folder: Path, name: str, entry: object) -> str | None:
    path = folder / name
    if path.name != name or not path.is_file():
        return f"{name} is missing"
    try:
        found = _manifest_entry(path)
    except PermissionError:
        raise UsageError(f"Cannot read {path}: permission denied.") from None
    except OSError as error:
        return f"{name} cannot be read: {error.strerror}"
    return None if found == entry else f"{name} does not match its size and checksum"


def _sibling(folder: Path, state: str) -> Path:
    return folder.with_name(f".{folder.name}.{state}")


def _write_files(folder: Path, files: Files) -> dict[str, Any]:
    """Returns their entries for the manifest."""
    entries: dict[str, Any] = {}
    for name, content in files.items():
        if isinstance(content, SameAs):
            entries |= _link(content.path, folder / name)
        else:
            entries[name] = _write_file(folder / name, content)
    return entries


def _link(source: Path, target: Path) -> dict[str, Any]:
    known = read_json(source.parent / MANIFEST)["files"]
    entries = {}
    for part in stored_as(source):
        link = target.with_name(target.stem + part.name.removeprefix(source.stem))
        try:
            link.hardlink_to(part)
        except OSError:  # Not every file system has links.
            shutil.copyfile(part, link)
            sync(link)
        entries[link.name] = known[part.name]
    return entries


def _write_file(path: Path, content: Tensors | bytes) -> dict[str, int | str]:
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        _write_tensors(path, content)
    sync(path)
    return _manifest_entry(path)


def _write_tensors(path: Path, tensors: Tensors) -> None:
    path.write_bytes(b"")
    mode = path.stat().st_mode  # What the umask allows; safetensors always writes 0600.
    try:
        safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error).rpartition("I/O error: ")[2]) from error
    with contextlib.suppress(OSError):  # Some file systems, such as gcsfuse and SMB, have no modes.
        path.chmod(mode)


def _manifest_entry(path: Path) -> dict[str, int | str]:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
        return {"bytes": file.tell(), "sha256": digest.hexdigest()}
