"""Tensor files that several processes write a part of each, and reading just some rows of them."""

import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from accel_trainer.errors import RunError, UsageError
from accel_trainer.io.files import read_json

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
    """`rows` limits what is read of a parameter, and of its optimizer state. A tensor in several parts is joined."""
    rows = rows or {}
    holders: dict[str, list[Any]] = defaultdict(list)  # The open files that have each name.
    try:
        with ExitStack() as stack:
            for part in stored_as(path) or [path]:
                file = stack.enter_context(safe_open(part, "pt"))
                for name in file.keys():  # noqa: SIM118 (it is not a dict)
                    holders[name].append(file)
            tensors = {}
            for name, files in holders.items():
                parameter_name = name.partition("/")[0]
                tensors[name] = _read_rows(files, name, rows.get(parameter_name))
            return tensors
    except (SafetensorError, OSError) as error:
        raise UsageError(f"Cannot read {path} as safetensors: {error}.") from None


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
    return torch.cat(pieces) if pieces else torch.empty(0, *shapes[0][1:])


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
