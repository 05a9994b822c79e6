"""Checkpoints and files in an fsspec store. It may have no rename, so a folder is complete when it has its manifest."""

import hashlib
import json
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, TypeVar

from accel_trainer.checkpoint.storage.folder import MANIFEST, damage_in
from accel_trainer.errors import UsageError
from accel_trainer.io.files import sync

T = TypeVar("T")

BLOCK_BYTES = 2**23
MOST_BLOCKS = 9000  # Of one file. S3 takes 10,000 parts.
#: A transfer may be this slow, as long as the store still answers other questions.
SLOWEST_BYTES_PER_SECOND = 2**14
_UPLOADED = re.compile(r"(checkpoints/step-\d+|best|best_test|last)(\.next)?/[^/]+")


class OpenFolder(NamedTuple):
    manifest: bytes
    files: dict[str, IO[bytes]]


@contextmanager
def opened(folder: Path) -> Iterator[OpenFolder | None]:
    """Open a folder, whose files then stay readable while training removes or replaces it. None if it is not there."""
    with ExitStack() as stack:
        try:
            manifest = (folder / MANIFEST).read_bytes()
            files = {name: stack.enter_context((folder / name).open("rb")) for name in _listed_in(manifest)}
            found = OpenFolder(manifest, dict(files))
        except FileNotFoundError:
            found = None
        yield found


def in_the_background(function: Callable[[], T]) -> Future[T]:
    """Call it in a daemon thread, since a store may never answer."""
    future: Future[T] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except Exception as error:  # Each store's client has errors of its own.
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


class Store:
    """Names are paths within the run, such as best or checkpoints/step-00000100. Its calls may raise anything."""

    def __init__(self, url: str, patience: float = 60.0) -> None:
        """A call raises TimeoutError when the store has been silent for `patience` seconds."""
        import fsspec

        try:
            self._files, root = fsspec.core.url_to_fs(url)
        except (ImportError, ValueError) as error:  # fsspec names the package that a protocol needs.
            raise UsageError(f"--checkpoint.mirror {url} cannot be used: {error}") from None
        self._root = root.rstrip("/")
        self._patience = patience
        self.answered_at = time.monotonic()

    @property
    def local_path(self) -> Path | None:
        return Path(self._root) if "local" in self._files.protocol else None

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _ask(self, function: Callable[..., T], *arguments: Any, moving: int = 0, **options: Any) -> T:
        """Call the client. While it is `moving` so many bytes, a small listing tells a slow link from a dead one."""
        answer = in_the_background(partial(function, *arguments, **options))
        asked_at = time.monotonic()
        deadline = asked_at + self._patience + moving / SLOWEST_BYTES_PER_SECOND
        listing = None
        while not wait([answer], timeout=min(self._patience / 4, 1.0)).done:
            heard_at = max(asked_at, self.answered_at)
            if time.monotonic() > min(deadline, heard_at + self._patience):
                raise TimeoutError(f"no answer in {self._patience:g} s")
            if moving and (listing is None or listing.done()):
                listing = in_the_background(self._top_entries)
        result = answer.result()
        self.answered_at = time.monotonic()
        return result

    def _top_entries(self) -> list[dict[str, Any]]:
        """The store's top entries. `exists` and `find` would take a store that is away for an empty one."""
        self._files.invalidate_cache()
        entries = self._files.ls(self._root, detail=True)
        self.answered_at = time.monotonic()
        return entries

    def names(self) -> set[str]:
        """The names of all its files, as they are now."""
        try:
            top = self._ask(self._top_entries)
        except FileNotFoundError as error:
            if "bucket does not exist" in str(error):
                raise PermissionError("its bucket does not exist") from None
            return set()
        paths = [entry["name"] for entry in top if entry["type"] != "directory"]
        for entry in top:
            if entry["type"] == "directory" and entry["name"].rstrip("/") != self._root:
                paths += self._ask(self._files.find, entry["name"])
        start = len(self._root.lstrip("/")) + 1
        names = {path.lstrip("/")[start:] for path in paths}
        return {name for name in names if not {"", ".", ".."} & set(name.split("/"))}  # They become paths here.

    # Files

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self._ask(self._files.cat_file, self._path(name)))
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        """An object store shows a file only when it is whole. Elsewhere it is written aside."""
        path = self._path(name)
        if self._files.async_impl:  # Those of all the object stores are.
            self._ask(self._files.pipe_file, path, content, moving=len(content))
            return
        self._make_parent(path)
        self._ask(self._files.pipe_file, f"{path}.partial", content, moving=len(content))
        self._ask(self._files.mv, f"{path}.partial", path)

    def create(self, name: str, content: bytes) -> None:
        """Create a file.

        Of two jobs that do so at once, one gets a FileExistsError. Some stores cannot tell, or refuse this.
        """
        self._make_parent(self._path(name))
        self._ask(self._files.pipe_file, self._path(name), content, mode="create")

    def _make_parent(self, path: str) -> None:
        if not self._files.async_impl:  # There it would make a bucket.
            self._ask(self._files.makedirs, path.rpartition("/")[0], exist_ok=True)

    def fetch(self, name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        source = self._ask(self._files.open, self._path(name), "rb", block_size=BLOCK_BYTES)
        with target.open("wb") as file:
            while block := self._ask(source.read, BLOCK_BYTES, moving=BLOCK_BYTES):
                file.write(block)
        source.close()
        sync(target)

    def abort_unfinished_uploads(self) -> None:
        """S3 keeps the parts of one that was cut short, unseen and charged for."""
        if "s3" not in self._files.protocol:
            return
        bucket, _, prefix = self._path("").partition("/")
        with suppress(OSError):  # Neither the credentials nor the store need allow it.
            listed = self._ask(self._files.call_s3, "list_multipart_uploads", Bucket=bucket, Prefix=prefix)
            for upload in listed.get("Uploads", []):
                if _UPLOADED.fullmatch(upload["Key"].removeprefix(prefix)):
                    self._ask(self._files.abort_mpu, bucket, upload["Key"], upload["UploadId"])

    # Folders

    def upload(self, folder: OpenFolder | None, name: str) -> None:
        """Upload a folder, unless it is there already. An older one of that name stays whole until this one is."""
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
        block_bytes = max(BLOCK_BYTES, os.fstat(source.fileno()).st_size // MOST_BLOCKS)
        target = self._ask(self._files.open, self._path(name), "wb", block_size=block_bytes)
        try:
            while block := source.read(block_bytes):
                digest.update(block)
                self._ask(target.write, block, moving=block_bytes)
            self._ask(target.close, moving=block_bytes)
        except Exception:
            if self._files.async_impl:
                target.closed = True  # Or the part that was sent is stored as the whole, when it is collected.
            raise
        return digest.hexdigest()

    def _finish_replacing(self, name: str) -> None:
        manifest = self.read(f"{staged(name)}/{MANIFEST}")
        if manifest is None:
            return
        self.remove(name)
        for file in _listed_in(manifest):
            self._make_parent(self._path(f"{name}/{file}"))
            source = self._path(f"{staged(name)}/{file}")
            size = self._ask(self._files.size, source)
            self._ask(self._files.cp_file, source, self._path(f"{name}/{file}"), moving=size)
        self.write(f"{name}/{MANIFEST}", manifest)
        self.remove(staged(name))

    def remove(self, name: str) -> None:
        self.mark_incomplete(name)
        self._files.invalidate_cache()
        for path in self._ask(self._files.find, self._path(name)):
            self._ask(self._files.rm_file, path)
        if not self._files.async_impl:
            with suppress(OSError):
                self._ask(self._files.rmdir, self._path(name))

    def mark_incomplete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._ask(self._files.rm_file, self._path(f"{name}/{MANIFEST}"))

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
    """The updates of the checkpoints among a store's `names`, oldest first."""
    file = re.escape(MANIFEST) if complete else ".+"
    matches = (re.fullmatch(rf"checkpoints/step-(\d+)(\.next)?/{file}", name) for name in names)
    return sorted({int(match[1]) for match in matches if match})


def _listed_in(manifest: bytes) -> list[str]:
    """The files that a manifest lists, or none if it is damaged. Only plain names, as they become local paths.

    None, if the manifest is damaged.
    """
    try:
        files: Any = json.loads(manifest)["files"]
        return [name for name in files if PurePosixPath(name).name == name and name not in ("", "..")]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []
