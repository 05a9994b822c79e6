"""The endless order of examples, and the seed of each, as functions of the run's seed and a position.

Nothing here comes from a library's generator, whose stream may change with its version. Stored runs depend on
every constant in this file.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from accel_trainer.runtime.seeding import derive_seed

_FEISTEL_ROUNDS = 12
_LOOK_AHEAD = 8192  # Positions that are permuted at a time.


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
        self.size = size
        self.seed = seed
        self._half_bits = max(2, ((size - 1).bit_length() + 1) // 2)
        self._start = 0
        self._block: NDArray[np.int64] = np.empty(0, np.int64)

    def indices(self, start: int, stop: int) -> NDArray[np.int64]:
        if start < self._start or stop > self._start + len(self._block):
            self._start = start
            self._block = self._permute(np.arange(start, max(stop, start + _LOOK_AHEAD)))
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
        left: NDArray[Any] = values >> self._half_bits
        right: NDArray[Any] = values & mask
        for round_ in range(_FEISTEL_ROUNDS):
            scrambled = _mix(keys + (right << 8) + np.uint64(round_))
            left, right = right, (left + scrambled) & mask
        return (left << self._half_bits) | right
