"""DCRNN's pickled graph, from which only lists, dicts and arrays of numbers are taken."""

import codecs
import pickle
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from accel_trainer.tasks.traffic.readers.arrays import opening
from accel_trainer.tasks.traffic.readers.cells import as_text

Matrix = NDArray[np.float64]

_NUMPY_CONSTRUCTORS = ("_reconstruct", "_frombuffer", "ndarray", "dtype")
_PLAIN_NUMBERS = re.compile(r"[fiub][1248]")  # NumPy's codes, such as f4.


class LabelledMatrix(NamedTuple):
    matrix: Matrix
    ids: list[str] | None  # Of its rows and columns alike, if the file has any.


class _Array:
    """Stands in for ndarray and dtype while unpickling, so that NumPy gets only checked numbers."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def to_numpy(self) -> Matrix:
        if self.state is None:  # Protocol 5.
            content, dtype, shape, order = self.arguments
        else:
            _version, shape, dtype, is_fortran, content = self.state
            order = "F" if is_fortran else "C"
        type_code = dtype.arguments[0]
        if not _PLAIN_NUMBERS.fullmatch(type_code):
            raise pickle.UnpicklingError("its matrix does not hold plain numbers")
        if isinstance(content, str):
            content = content.encode("latin-1")
        stored_byte_order = dtype.state[1]
        byte_order = ">" if stored_byte_order == ">" else "<"
        array = np.frombuffer(content, byte_order + type_code)
        return array.reshape(shape, order=order).astype(np.float64)


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        package, _, _ = module.partition(".")
        if package == "numpy" and name in _NUMPY_CONSTRUCTORS:
            return _Array
        if (module, name) == ("_codecs", "encode"):  # How protocols before 3 store bytes.
            return lambda text, _encoding: codecs.latin_1_encode(text)[0]
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only lists, dicts and arrays are allowed")


def read_pickled_graph(path: Path) -> LabelledMatrix:
    """[ids, id map, matrix], or the matrix alone."""
    with opening(path, "DCRNN's [ids, id map, matrix]"), path.open("rb") as file:
        content = _RestrictedUnpickler(file, encoding="latin-1").load()
        if not isinstance(content, list | tuple):
            return LabelledMatrix(content.to_numpy(), None)
        ids, _, stored = content
        matrix = stored.to_numpy()
        if ids:
            ids = [as_text(sensor) for sensor in ids]
        return LabelledMatrix(matrix, ids)
