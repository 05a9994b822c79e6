"""A digest of samples of a call to `fit`. Default run folders are named after it, so it must not change."""

import hashlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from accel_trainer.io.splits import SPLITS, Split
from accel_trainer.runtime import launcher
from accel_trainer.runtime.seeding import own_randomness

SAMPLED_VALUES = 4096  # Of each tensor.


def fingerprint(model: nn.Module, functions: list[Any], datasets: Mapping[Split, Any]) -> str:
    """`functions` are the loss, count, optimizer, schedule and collate."""
    digest = hashlib.sha256(repr([model, *map(_described, functions)]).encode())

    # Several processes may each have drawn their own weights and data, and must still agree.
    with_values = launcher.world_size() == 1
    if with_values:
        digest.update(_content(model.state_dict()))
    with own_randomness(0):
        for split in SPLITS:
            data = datasets[split]
            size = len(data) if hasattr(data, "__len__") else 0
            digest.update(_content(size))
            if with_values and size:
                digest.update(_content([data[0], data[size // 2], data[size - 1]]))
    return digest.hexdigest()[:8]


def _described(thing: Any) -> object:
    """Something with a repr that holds no memory address."""
    if hasattr(thing, "__code__"):
        code = thing.__code__
        constants = [value for value in code.co_consts if not hasattr(value, "co_code")]
        return code.co_code, code.co_names, constants
    if isinstance(thing, LRScheduler):
        settings = {
            key: value
            for key, value in vars(thing).items()
            if isinstance(value, int | float | list) and "0x" not in repr(value)
        }
        return type(thing), settings
    return type(thing) if " at 0x" in repr(thing) else repr(thing)


def _content(value: Any) -> bytes:
    if isinstance(value, Tensor):
        stride = value.numel() // SAMPLED_VALUES + 1
        return value.detach().flatten()[::stride].double().cpu().numpy().tobytes()
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return b"".join(_content(item) for item in value)
    if hasattr(value, "tobytes"):
        return value.tobytes()
    return str(_described(value)).encode()
