"""Seeds that are functions of a run's seed, and the global generators. Stored runs depend on `derive_seed`."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*keys: int | str) -> int:
    digest = hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def seed_globals(seed: int, device: torch.device | None = None) -> None:
    """Seed Python, NumPy and torch, and the device's generator if one is given."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if _is_gpu(device):
        torch.cuda.manual_seed(seed)


@contextmanager
def own_randomness(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators, and afterwards give the caller theirs back."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng([device] if _is_gpu(device) else []):
            seed_globals(seed, device)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _is_gpu(device: torch.device | None) -> bool:
    return device is not None and device.type == "cuda"
