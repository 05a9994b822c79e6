"""Checkpoints and files in an fsspec store. It may have no rename, so a folder is complete when it has its manifest."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from accel_trainer.checkpoint.storage.folder import MANIFEST, damage_in
from accel_trainer.errors import UsageError
from accel_trainer.io.files import sync

BLOCK_BYTES = 2**23


class OpenFolder(NamedTuple):
    manifest: bytes
    files: dict[str, IO[bytes]]


@contextmanager
def opened(folder: Path) -> Iterator[OpenFolder | None]:
    """Its files stay readable while training removes or replaces it. None if it is not there."""
    with ExitStack() as stack:
        try:
            manifest = (folder / MANIFEST).read_bytes()
            files = {name: stack.enter_context((folder / name).open("rb")) for name in _listed_in(manifest)}
            found = OpenFolder(manifest, dict(files))
        except FileNotFoundError:
            found = None
        yield found


class Store:
    """Names are paths within the run, such as best or checkpoints/step-00000100. Its calls may raise anything."""

    def __init__(self, url: str) -> None:
        import fsspec

        try:
            self._files, root = fsspec.core.url_to_fs(url)
        except (ImportError, ValueError) as error:  # fsspec names the package that a protocol needs.
            raise UsageError(f"--checkpoint.mirror {url} cannot be used: {error}") from None
        self._root = root.rstrip("/")

    @property
    def local_path(self) -> Path | None:
        return Path(self._root) if "local" in self._files.protocol else None

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def names(self) -> set[str]:
        """Of all its files, as they are now."""
        self._files.invalidate_cache()
        try:
            # Not `exists` or `find`, which take a store that cannot be reached for an empty one.
            top = self._files.ls(self._root, detail=True)
        except FileNotFoundError as error:
            if "bucket does not exist" in str(error):
                raise PermissionError("its bucket does not exist") from None
            return set()
        paths = [entry["name"] for entry in top if entry["type"] != "directory"]
        for entry in top:
            if entry["type"] == "directory" and entry["name"].rstrip("/") != self._root:
                paths += self._files.find(entry["name"])
        start = len(self._root.lstrip("/")) + 1
        names = {path.lstrip("/")[start:] for path in paths}
        return {name for name in names if not {"", ".", ".."} & set(name.split("/"))}  # They become paths here.

    # Files

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self._files.cat_file(self._path(name)))
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        """An object store shows a file only when it is whole. Elsewhere it is written aside."""
        path = self._path(name)
        if self._files.async_impl:  # Those of all the object stores are.
            self._files.pipe_file(path, content)
            return
        self._make_parent(path)
        self._files.pipe_file(f"{path}.partial", content)
        self._files.mv(f"{path}.partial", path)

    def _make_parent(self, path: str) -> None:
        if not self._files.async_impl:  # There it would make a bucket.
            self._files.makedirs(path.rpartition("/")[0], exist_ok=True)

    def fetch(self, name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with self._files.open(self._path(name), "rb") as source, target.open("wb") as file:
            shutil.copyfileobj(source, file, BLOCK_BYTES)
        sync(target)

    # Folders

    def upload(self, folder: OpenFolder | None, name: str) -> None:
        """Unless it is there already. An older one of that name stays whole until this one is."""
        self._finish_replacing(name)
        stored = self.read(f"{name}/{MANIFEST}")
        if folder is None or stored == folder.manifest:
            return
        target = name if stored is None else staged(name)
        self.remove(target)
        entries = json.loads(folder.manifest)["files"]
        for file, source in folder.files.items():
            if self._send(source, f"{target}/{file}") != entries[file]["sha256"]:
                raise OSError(f"{name}/{file} does not match its checksum")
        self.write(f"{target}/{MANIFEST}", folder.manifest)
        self._finish_replacing(name)

    def _send(self, source: IO[bytes], name: str) -> str:
        """Returns the checksum of what was sent."""
        digest = hashlib.sha256()
        self._make_parent(self._path(name))
        with self._files.open(self._path(name), "wb") as target:
            while block := source.read(BLOCK_BYTES):
                digest.update(block)
                target.write(block)
        return digest.hexdigest()

    def _finish_replacing(self, name: str) -> None:
        manifest = self.read(f"{staged(name)}/{MANIFEST}")
        if manifest is None:
            return
        self.remove(name)
        for file in _listed_in(manifest):
            self._make_parent(self._path(f"{name}/{file}"))
            self._files.cp_file(self._path(f"{staged(name)}/{file}"), self._path(f"{name}/{file}"))
        self.write(f"{name}/{MANIFEST}", manifest)
        self.remove(staged(name))

    def remove(self, name: str) -> None:
        self.mark_incomplete(name)
        self._files.invalidate_cache()
        for path in self._files.find(self._path(name)):
            self._files.rm_file(path)
        if not self._files.async_impl:
            with suppress(OSError):
                self._files.rmdir(self._path(name))

    def mark_incomplete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._files.rm_file(self._path(f"{name}/{MANIFEST}"))

    def download(self, name: str, folder: Path) -> str | None:
        """Into `folder`, which must not exist. Returns what is wrong with it, if anything, and then leaves nothing."""
        damage = self._download(staged(name), folder)
        return None if damage is None else self._download(name, folder)

    def _download(self, name: str, folder: Path) -> str | None:
        manifest = self.read(f"{name}/{MANIFEST}")
        if manifest is None:
            return f"{MANIFEST} is missing"
        try:
            folder.mkdir(parents=True)
            for file in _listed_in(manifest):
                with suppress(FileNotFoundError):  # The check below names it.
                    self.fetch(f"{name}/{file}", folder / file)
            (folder / MANIFEST).write_bytes(manifest)
            sync(folder / MANIFEST)
            damage = damage_in(folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        if damage is not None:
            shutil.rmtree(folder)
        return damage


def staged(name: str) -> str:
    """Where a folder's successor is put together."""
    return f"{name}.next"


def steps_in(names: set[str], complete: bool = True) -> list[int]:
    """Those of the checkpoints among a store's `names`, oldest first."""
    file = re.escape(MANIFEST) if complete else ".+"
    matches = (re.fullmatch(rf"checkpoints/step-(\d+)(\.next)?/{file}", name) for name in names)
    return sorted({int(match[1]) for match in matches if match})


def _listed_in(manifest: bytes) -> list[str]:
    """Only plain names, since they become paths on this machine. None, if the manifest is damaged."""
    try:
        files: Any = json.loads(manifest)["files"]
        return [name for name in files if PurePosixPath(name).name == name and name not in ("", "..")]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []
