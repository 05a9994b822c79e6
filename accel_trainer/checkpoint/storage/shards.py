"""Tensor files that several processes write a part of each, and reading just some rows of them."""

import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from accel_trainer.errors import RunError, UsageError
from accel_trainer.io.files import read_json
from accel_trainer.runtime.sharding.deferred import Pick, Rows, deferred

Tensors = dict[str, Tensor]

POLL_SECONDS = 0.02


def part_name(name: str, rank: int, world_size: int) -> str:
    return f"{Path(name).stem}-{rank + 1:05d}-of-{world_size:05d}.safetensors"


def writer_of(name: str) -> int:
    """The process that wrote a file."""
    part = re.search(r"-(\d{5})-of-\d{5}\.safetensors$", name)
    return int(part[1]) - 1 if part else 0


def stored_as(path: Path) -> list[Path]:
    """The file, or its parts in order, or nothing."""
    if path.exists():
        return [path]
    return sorted(path.parent.glob(f"{path.stem}-?????-of-?????.safetensors"))


def read_tensors(path: Path, rows: Mapping[str, slice] | None = None) -> Tensors:
    return StoredTensors(path, rows).read_all()


class StoredTensors(Mapping[str, Tensor]):
    """Each is read when it is asked for. One that is in several parts is joined."""

    def __init__(self, path: Path, rows: Mapping[str, slice] | None = None) -> None:
        """`rows` limits what is read of a parameter, and of its optimizer state."""
        self._path = path
        self._rows = rows or {}
        self._holders: dict[str, list[Path]] = defaultdict(list)  # The parts that have each name.
        self._versions: dict[Path, tuple[int, int]] = {}  # Of each part, when it was first opened.
        for part in stored_as(path) or [path]:
            with self._opened([part]) as (file,):
                for name in file.keys():  # noqa: SIM118 (it is not a dict)
                    self._holders[name].append(part)
        self._holders = dict(self._holders)

    def __iter__(self) -> Iterator[str]:
        return iter(self._holders)

    def __len__(self) -> int:
        return len(self._holders)

    def __getitem__(self, name: str) -> Tensor:
        return self._read(name, self._rows_of(name))

    def _rows_of(self, name: str) -> slice | None:
        parameter_name = name.partition("/")[0]
        return self._rows.get(parameter_name)

    def read_all(self) -> Tensors:
        """Read all the tensors, with each part opened once."""
        parts = stored_as(self._path)
        with self._opened(parts) as files:
            file_of = dict(zip(parts, files, strict=True))
            return {
                name: _read_rows([file_of[part] for part in holders], name, self._rows_of(name))
                for name, holders in self._holders.items()
            }

    def deferred(self) -> Tensors:
        """Whole tensors, of which nothing is read yet."""
        return {name: self._deferred(name) for name in self}

    def _deferred(self, name: str) -> Tensor:
        def read(pick: Pick) -> Tensor:
            if isinstance(pick, Rows):
                return self._read(name, pick.rows).clone()
            return pick(self._read(name, None)).clone()

        with self._opened(self._holders[name]) as files:
            mapped = [file.get_tensor(name).to("meta") for file in files]
        return deferred(torch.cat(mapped) if mapped[0].ndim else mapped[0], read)

    def _read(self, name: str, rows: slice | None) -> Tensor:
        with self._opened(self._holders[name]) as files:
            return _read_rows(files, name, rows)

    @contextmanager
    def _opened(self, parts: list[Path]) -> Iterator[list[Any]]:
        try:
            with ExitStack() as stack:
                files = [stack.enter_context(safe_open(part, "pt")) for part in parts]
                for part in parts:
                    self._require_unchanged(part)
                yield files
        except (SafetensorError, OSError) as error:
            raise UsageError(f"Cannot read {self._path} as safetensors: {error}.") from None

    def _require_unchanged(self, part: Path) -> None:
        """A run that is still training may replace its best/ between the reading of two tensors."""
        status = part.stat()
        version = (status.st_ino, status.st_mtime_ns)
        if self._versions.setdefault(part, version) != version:
            raise UsageError(f"{part} was replaced while it was being read. Try again, or name a copy of its folder.")


def _read_rows(files: list[Any], name: str, rows: slice | None) -> Tensor:
    shapes = [file.get_slice(name).get_shape() for file in files]
    is_scalar = not shapes[0]
    if is_scalar or (rows is None and len(files) == 1):
        return files[0].get_tensor(name)

    heights = [shape[0] for shape in shapes]
    wanted = range(sum(heights))[rows or slice(None)]
    pieces = []
    offset = 0  # Of this file's first row in the joined tensor.
    for file, height in zip(files, heights, strict=True):
        start = max(wanted.start - offset, 0)
        stop = min(wanted.stop - offset, height)
        if start < stop:
            pieces.append(file.get_slice(name)[start:stop])
        offset += height
    return torch.cat(pieces) if pieces else files[0].get_tensor(name)[:0].clone()


@dataclass(frozen=True)
class Handover:
    """How the other processes' parts reach process 0 without a collective, so that all can write in the background.

    Each leaves its files in `folder`, and then a receipt with their checksums.
    """

    folder: Path
    world_size: int
    abandoned: threading.Event

    def receipt(self, rank: int) -> Path:
        return self.folder / f"receipt-{rank}.json"

    def collect(self, target: Path) -> dict[str, Any]:
        """Wait for every receipt, and move the parts to `target`. Returns their entries for the manifest."""
        entries: dict[str, Any] = {}
        for rank in range(1, self.world_size):
            receipt = self.receipt(rank)
            # By listing, because a network file system remembers for a while that a name did not exist.
            while receipt.name not in os.listdir(self.folder):  # noqa: PTH208
                if self.abandoned.is_set():
                    raise RunError(f"The job ended before all processes had written their parts of {target}.")
                time.sleep(POLL_SECONDS)
            entries |= read_json(receipt)
        for name in entries:
            (self.folder / name).rename(target / name)
        return entries
