"""A digest of all that a call to `fit` was given, down to the values that its functions refer to."""

import functools
import hashlib
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

MAX_DEPTH = 12
PLAIN = (str, bytes, int, float, complex, range, type(None), torch.dtype, np.generic)
#: What torch keeps in every module, of which only the tensors and the children say what it computes.
_OF_ANY_MODULE = set(vars(nn.Module())) - {"_parameters", "_buffers", "_modules"}


def call_digest(given: object, with_tensors: bool) -> str:
    digest = _Digest(with_tensors)
    digest.add(given, depth=0)
    return digest.hash.hexdigest()[:8]


class _Digest:
    def __init__(self, with_tensors: bool) -> None:
        self.hash = hashlib.sha256()
        self._with_tensors = with_tensors
        self._seen: dict[int, object] = {}  # They are kept, so that no id is used again.

    def add(self, value: Any, depth: int) -> None:
        self.hash.update(type(value).__name__.encode())
        if isinstance(value, PLAIN) or hasattr(value, "__fspath__"):
            self.hash.update(ascii(value).encode())
        elif isinstance(value, Tensor | np.ndarray):
            self._add_array(value, depth)
        elif id(value) not in self._seen and depth < MAX_DEPTH:
            self._seen[id(value)] = value
            for part in _parts_of(value):
                self.add(part, depth + 1)

    def _add_array(self, array: Any, depth: int) -> None:
        if isinstance(array, Tensor) and (nn.parameter.is_lazy(array) or array.is_meta):
            return
        self.hash.update(repr((tuple(array.shape), array.dtype, getattr(array, "requires_grad", None))).encode())
        if not self._with_tensors:
            return
        if isinstance(array, Tensor):
            array = array.detach().cpu().to_dense().contiguous().flatten().view(torch.uint8).numpy()
        if isinstance(array, np.memmap):  # It may be larger than memory.
            self.add((array.filename, array.offset), depth)
        elif array.dtype.hasobject:
            self.add(array.tolist(), depth)
        else:
            self.hash.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _parts_of(value: Any) -> list[Any]:
    """What decides how `value` behaves."""
    if isinstance(value, Mapping):
        return [part for item in value.items() for part in item]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(ascii(item) for item in value if isinstance(item, PLAIN))
    if isinstance(value, types.FunctionType):
        return _parts_of_function(value)
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, type | types.ModuleType | types.BuiltinFunctionType):
        return [value.__name__]
    if isinstance(value, nn.Module):
        return [_own_state(module) for module in value.modules()]  # Side by side, so that none lies too deep.
    if isinstance(value, DataLoader):
        return [value.dataset, value.sampler, value.collate_fn]
    if hasattr(value, "_fingerprint"):  # A `datasets.Dataset`. It has no public name.
        return [value._fingerprint]  # noqa: SLF001
    if hasattr(value, "to_numpy"):
        return [value.to_numpy()]
    if hasattr(value, "tobytes"):  # Such as a PIL image.
        return [value.tobytes()]
    return [getattr(value, "__dict__", None), *_own_methods(value, "__call__", "__getitem__")]


def _own_state(module: nn.Module) -> list[Any]:
    attributes = {name: value for name, value in vars(module).items() if name not in {*_OF_ANY_MODULE, "_modules"}}
    return [type(module).__name__, attributes, *_own_methods(module, "forward")]


def _own_methods(value: object, *names: str) -> list[Any]:
    return [getattr(type(value), name, None) for name in names]


def _parts_of_function(function: types.FunctionType) -> list[Any]:
    """An installed library's is known by its name. Its code and globals would differ from one version to the next."""
    if "-packages" in function.__code__.co_filename or function.__module__.startswith(("torch.", "accel_trainer.")):
        return [function.__module__, function.__qualname__]
    cells = []
    for cell in function.__closure__ or ():
        try:
            cells.append(cell.cell_contents)
        except ValueError:  # Its variable has no value yet.
            cells.append(None)
    named = {name: function.__globals__.get(name) for name in sorted(_names_in(function.__code__))}
    return [function.__code__, function.__defaults__, function.__kwdefaults__, cells, named]


def _names_in(code: types.CodeType) -> set[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return set(code.co_names).union(*map(_names_in, inner))
