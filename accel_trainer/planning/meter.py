"""Counting the memory of live tensors, and the arithmetic done on them, whether they are real or fake."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, UntypedStorage
from torch.utils.flop_counter import flop_registry

from accel_trainer.runtime import compat
from accel_trainer.runtime.sharding.dtensor import local


@dataclass
class _Block:
    size: int
    made_at: int  # In operations since the start.


class Meter(compat.DispatchMode):
    def __init__(self, is_fake: bool) -> None:
        super().__init__()
        self.peak_bytes = 0
        self.flops = 0
        self._is_fake = is_fake
        self._blocks: dict[int, _Block] = {}  # By the id of their storage.
        self._live_bytes = 0
        self._operations = 0
        self._peak_at = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        """FSDP frees and refills a gathered weight by resizing its storage, which is no operation on a tensor."""
        resize = UntypedStorage.resize_

        def noted_resize(storage: UntypedStorage, size: int) -> Any:
            resized = resize(storage, size)
            self._note(storage)
            return resized

        with patch.object(UntypedStorage, "resize_", noted_resize), self:
            yield

    def watch(self, tensors: Iterable[Tensor]) -> None:
        """Count those that were made before."""
        for tensor in tensors:
            self._note(local(tensor).untyped_storage())

    def start_again(self) -> None:
        self.flops = 0
        self.peak_bytes = self._live_bytes
        self._peak_at = self._operations

    def bytes_at_peak(self, tensors: Iterable[Tensor]) -> int:
        """How much of the peak these were."""
        storages = {id(local(tensor).untyped_storage()) for tensor in tensors}
        blocks = [self._blocks[key] for key in storages if key in self._blocks]
        return sum(block.size for block in blocks if block.made_at <= self._peak_at)

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if self._is_fake and operation is compat.read_scalar:
            return _any_value(arguments[0])
        result = operation(*arguments, **options)
        self._operations += 1
        for output in result if isinstance(result, list | tuple) else [result]:
            if isinstance(output, Tensor) and output.layout == torch.strided and output.device.type != "meta":
                self._note(local(output).untyped_storage())
        if formula := flop_registry.get(getattr(operation, "overloadpacket", None)):
            self.flops += formula(*arguments, **options, out_val=result)
        return result

    def _note(self, storage: UntypedStorage) -> None:
        key = id(storage)
        if key not in self._blocks:
            self._blocks[key] = _Block(0, self._operations)
            weakref.finalize(storage, self._forget, key)
        block = self._blocks[key]
        self._live_bytes += storage.nbytes() - block.size
        block.size = storage.nbytes()
        if self._live_bytes > self.peak_bytes:
            self.peak_bytes = self._live_bytes
            self._peak_at = self._operations

    def _forget(self, key: int) -> None:
        self._live_bytes -= self._blocks.pop(key).size


def _any_value(scalar: Tensor) -> bool | float | int:
    """A value for code that reads a fake tensor. Checks for a special case, which saves memory, are told no."""
    if scalar.dtype == torch.bool:
        return False
    return 1.0 if scalar.is_floating_point() else 1
