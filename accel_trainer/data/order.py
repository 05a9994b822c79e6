"""The endless order of examples, and all randomness, as functions of the seed and a position.

Nothing here comes from a library's generator, whose stream may change with its version. Stored runs depend on
every constant in this file.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_ROUNDS = 12
_BLOCK = 8192


def derive_seed(*keys: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=8).digest(), "little")


def seed_globals(seed: int, device: torch.device | None = None) -> None:
    """Seed Python, NumPy and torch, and the device's generator if one is given."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextmanager
def own_randomness(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators, and afterwards give the caller theirs back."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device is not None and device.type == "cuda" else []):
            seed_globals(seed, device)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _mix(x: NDArray[Any]) -> NDArray[Any]:
    """SplitMix64's finaliser."""
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)


def example_seeds(seed: int, purpose: str, positions: NDArray[np.int64]) -> NDArray[np.uint64]:
    return _mix(positions.astype(np.uint64) + np.uint64(derive_seed(seed, purpose)))


class ExampleOrder:
    """One fresh permutation of `size` examples after another. A batch may span two of them.

    The permutation is a Feistel network, so that any position costs the same to look up, and no memory.
    """

    def __init__(self, size: int, seed: int) -> None:
        self.size, self.seed = size, seed
        self._half_bits = max(2, ((size - 1).bit_length() + 1) // 2)
        self._start = 0
        self._block: NDArray[np.int64] = np.empty(0, np.int64)

    def indices(self, start: int, stop: int) -> NDArray[np.int64]:
        if start < self._start or stop > self._start + len(self._block):
            self._start, self._block = start, self._permute(np.arange(start, max(stop, start + _BLOCK)))
        return self._block[start - self._start : stop - self._start]

    def _permute(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        epochs, offsets = np.divmod(positions, self.size)
        keys = example_seeds(self.seed, "order", epochs)
        values = offsets.astype(np.uint64)
        # The network permutes a power of four. Applying it again until the value is in range permutes `size`.
        pending = np.arange(len(values))
        while len(pending):
            values[pending] = self._feistel(values[pending], keys[pending])
            pending = pending[values[pending] >= self.size]
        return values.astype(np.int64)

    def _feistel(self, values: NDArray[Any], keys: NDArray[Any]) -> NDArray[Any]:
        mask = np.uint64(2**self._half_bits - 1)
        left: NDArray[Any]
        right: NDArray[Any]
        left, right = values >> self._half_bits, values & mask
        for round_ in range(_ROUNDS):
            left, right = right, (left + _mix(keys + (right << 8) + np.uint64(round_))) & mask
        return (left << self._half_bits) | right
