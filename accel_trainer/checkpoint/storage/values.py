"""Nested Python values as JSON plus tensors, with their types kept and no pickle."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel_trainer.errors import UsageError


def pack(value: Any, tensors: dict[str, Tensor]) -> Any:
    """`value` as JSON, with its tensors and arrays moved to `tensors`. What JSON lacks becomes `{"$type": ...}`."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Tensor):
        return {"$tensor": _set_apart(value, tensors)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"$array": _set_apart(torch.from_numpy(value.copy()), tensors)}
    if isinstance(value, dict):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: pack(item, tensors) for key, item in value.items()}
        return {"$dict": [[pack(key, tensors), pack(item, tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [pack(item, tensors) for item in value]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise UsageError(
        f"A checkpoint cannot hold a {type(value).__name__}. Use tensors, numeric arrays, numbers, strings, "
        "None, lists, tuples and dicts."
    )


def _set_apart(tensor: Tensor, tensors: dict[str, Tensor]) -> str:
    name = str(len(tensors))
    tensors[name] = tensor
    return name


def unpack(packed: Any, tensors: dict[str, Tensor]) -> Any:
    match packed:
        case {"$tensor": name}:
            return tensors[name].clone()
        case {"$array": name}:
            return tensors[name].numpy().copy()
        case {"$dict": pairs}:
            return {unpack(key, tensors): unpack(item, tensors) for key, item in pairs}
        case {"$tuple": items}:
            return tuple(unpack(items, tensors))
        case {"$float": text}:
            return float(text)
        case dict():
            return {key: unpack(item, tensors) for key, item in packed.items()}
        case list():
            return [unpack(item, tensors) for item in packed]
    return packed
