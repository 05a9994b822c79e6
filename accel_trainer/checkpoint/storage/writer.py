"""Writing in the background, from one copy of the state."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from accel_trainer.checkpoint.storage.folder import Files, write_folder
from accel_trainer.checkpoint.storage.shards import Tensors
from accel_trainer.runtime.malloc import give_back_freed_memory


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

    def write(self, folders: Mapping[Path, Files], store: Callable[[Path, Files], None] = write_folder) -> None:
        """Copy the tensors now, and write the folders later. A dict of tensors that folders share is copied once."""
        self.wait()
        while self._in_use:
            tensor = self._in_use.pop()
            self._spare.setdefault((tensor.shape, tensor.dtype), []).append(tensor)
        give_back_freed_memory()  # So that the copy takes the place of the last update's activations.
        shared = {id(c): c for files in folders.values() for c in files.values() if not isinstance(c, bytes | Snapshot)}
        copies = {key: self._copy(tensors) for key, tensors in shared.items()}
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        # Tensors that change shape from save to save must not pile up.
        shapes = {(tensor.shape, tensor.dtype) for tensor in self._in_use}
        self._spare = {kind: tensors for kind, tensors in self._spare.items() if kind in shapes}
        for folder, files in folders.items():
            self.then(store, folder, {name: copies.get(id(content), content) for name, content in files.items()})

    def _copy(self, tensors: Tensors) -> Tensors:
        """Contiguous and unshared, as safetensors needs; so tied and channels-last weights are fine."""
        copies = {}
        for name, tensor in tensors.items():
            spare = self._spare.get((tensor.shape, tensor.dtype))
            copy = spare.pop() if spare else torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
            copies[name] = copy.copy_(tensor.detach(), non_blocking=True)
            self._in_use.append(copy)
        return copies

    def release(self) -> None:
        """Give up the copy's memory, once nothing is being written."""
        self.wait()
        self._spare, self._in_use = {}, []

    def then(self, job: Callable[..., None], *arguments: object) -> None:
        """Run `job` after those before it, unless one of them has failed."""

        def run() -> None:
            if not self._failed:
                self._failed = True
                job(*arguments)
                self._failed = False

        self._jobs.append(self._thread.submit(run))

    def check(self) -> None:
        while self._jobs and self._jobs[0].done():
            self._jobs.pop(0).result()

    def wait(self) -> None:
        while self._jobs:
            self._jobs.pop(0).result()

    def close(self) -> None:
        """Let what was begun finish, without raising. Parts that other processes have yet to write are given up."""
        self.closed.set()
        self._thread.shutdown()
