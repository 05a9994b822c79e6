"""Writing in the background, from one copy of the state."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from accel_trainer.checkpoint.storage.folder import Files, write_folder
from accel_trainer.checkpoint.storage.shards import Tensors
from accel_trainer.runtime.hardware import give_back_freed_memory


class Snapshot(Tensors):
    """Tensors that are already a copy, contiguous and on the CPU."""


class BackgroundWriter:
    """Runs jobs in order on one thread. A job's error is raised by the next call from the training thread."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint-writer")
        self._jobs: list[Future[None]] = []
        self._failed = False
        self.closed = threading.Event()
        # The copy's memory is kept between saves: touching fresh pages takes longer than the copying does.
        self._spare: dict[tuple[torch.Size, torch.dtype], list[Tensor]] = {}
        self._in_use: list[Tensor] = []

    def write(self, folders: Mapping[Path, Files], write_one: Callable[[Path, Files], None] = write_folder) -> None:
        """Copy the tensors now, and write the folders later. A dict of tensors that folders share is copied once."""
        self.wait()
        self._recycle_copies()
        give_back_freed_memory()  # So that the copy takes the place of the last update's activations.

        copies: dict[int, Tensors] = {}  # By the id of the original.
        for files in folders.values():
            for content in files.values():
                if isinstance(content, dict) and not isinstance(content, Snapshot) and id(content) not in copies:
                    copies[id(content)] = {name: self._copy(tensor) for name, tensor in content.items()}
        self._drop_unused_shapes()

        for folder, files in folders.items():
            copied = {name: copies.get(id(content), content) for name, content in files.items()}
            self.then(write_one, folder, copied)

    def _recycle_copies(self) -> None:
        while self._in_use:
            tensor = self._in_use.pop()
            self._spare.setdefault((tensor.shape, tensor.dtype), []).append(tensor)

    def _drop_unused_shapes(self) -> None:
        """Tensors that change shape from save to save must not pile up."""
        used = {(tensor.shape, tensor.dtype) for tensor in self._in_use}
        self._spare = {kind: tensors for kind, tensors in self._spare.items() if kind in used}

    def _copy(self, tensor: Tensor) -> Tensor:
        """Contiguous and unshared, as safetensors needs; so tied and channels-last weights are fine.

        It is not pinned: torch rounds pinned memory up to powers of two, and never gives it back.
        """
        spare = self._spare.get((tensor.shape, tensor.dtype))
        copy = spare.pop() if spare else torch.empty(tensor.shape, dtype=tensor.dtype)
        self._in_use.append(copy)
        return copy.copy_(tensor.detach())

    def release(self) -> None:
        """Give up the copy's memory, once nothing is being written."""
        self.wait()
        self._spare = {}
        self._in_use = []

    def then(self, job: Callable[..., None], *arguments: object) -> None:
        """Run `job` after those before it, unless one of them has failed."""

        def run() -> None:
            if self._failed:
                return
            try:
                job(*arguments)
            except BaseException:
                self._failed = True
                raise

        self._jobs.append(self._thread.submit(run))

    def check(self) -> None:
        """Raise the error of any job that has ended, without waiting for the others."""
        while self._jobs and self._jobs[0].done():
            self._jobs.pop(0).result()

    def wait(self) -> None:
        while self._jobs:
            self._jobs.pop(0).result()

    def close(self) -> None:
        """Let what was begun finish, without raising. Parts that other processes have yet to write are given up."""
        self.closed.set()
        self._thread.shutdown()
