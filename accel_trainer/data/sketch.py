"""A digest of a sample of a data set, by which it is known again although another machine rounds otherwise."""

import hashlib
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from accel_trainer.data.loader import fetch
from accel_trainer.data.order import example_seeds
from accel_trainer.io.splits import Split
from accel_trainer.task import Dataset, Draw, Progress, Stream, Task

MOST_EXAMPLES = 512
FEWEST_EXAMPLES = 16
MOST_VALUES = 2**21  # No further example is read once the sample has so many numbers.
MOST_VALUES_OF_A_TENSOR = 2**20  # Of a larger one, evenly spaced ones count.
MOST_FIELDS = 32  # Any further fields of an example are summed with the last.
MAX_DEPTH = 8
ROUNDING = 1e-5  # As a share of a field's norm.
GOLDEN_RATIO = (5**0.5 - 1) / 2
#: Examples are drawn as at the start of any run, so that a longer --duration changes none.
AT_THE_START = Progress(step=0, epoch=0, total_steps=1)


@dataclass(frozen=True)
class Sketch:
    exact: str  # A hash of the texts, whole numbers and shapes.
    floats: list[tuple[float, float]]  # For each field of an example: a fixed random projection, and the norm.

    def matches(self, other: "Sketch") -> bool:
        if self.exact != other.exact or len(self.floats) != len(other.floats):
            return False
        return all(
            max(abs(projection - other_projection), abs(norm - other_norm)) <= ROUNDING * norm
            for (projection, norm), (other_projection, other_norm) in zip(self.floats, other.floats, strict=True)
        )


def draw_of(dataset: Dataset, split: Split, places: np.ndarray) -> Draw:
    """A draw of the sample's examples at these places. Any first few of them are spread over the whole data set."""
    size = len(dataset)
    indices = places if isinstance(dataset, Stream) or size <= MOST_EXAMPLES else places * GOLDEN_RATIO % 1 * size
    indices = indices.astype(np.int64) % size
    return Draw(indices, np.zeros_like(indices), example_seeds(0, split, places), AT_THE_START, positions=indices)


def can_be_sampled(dataset: Dataset) -> bool:
    return not isinstance(dataset, Stream) or dataset.can_rewind


def sketch_of(task: Task[Any], dataset: Dataset, split: Split) -> Sketch | None:
    """A data set's sketch, or None if the same seeds do not give the same examples, which then say nothing."""
    if not can_be_sampled(dataset):
        return None

    def example(place: int) -> Any:
        try:
            return fetch(task, dataset, draw_of(dataset, split, np.array([place])))
        except Exception:  # The run meets it in its turn, when it can save first.
            return None

    whole = _tensors_in(dataset)
    count = min(len(dataset), MOST_EXAMPLES if whole is None else FEWEST_EXAMPLES)
    first, again = (_sketched(example, min(count, 4)) for _ in range(2))
    return _sketched(example, count, whole) if first.matches(again) else None


def sketch_of_values(values: Any) -> Sketch:
    """A sketch of tensors, arrays and plain data, nested at will."""
    sums = _Sums()
    sums.add(values)
    return sums.sketch()


def _sketched(example: Callable[[int], Any], count: int, whole: Any = None) -> Sketch:
    sums = _Sums()
    for place in range(count):
        if place >= FEWEST_EXAMPLES and sums.values >= MOST_VALUES:
            break
        sums.add(example(place))
    sums.add(whole)
    return sums.sketch()


def _tensors_in(dataset: Any) -> Any:
    """All of a data set that is just tensors, which is as quickly read as a sample."""
    dataset = getattr(dataset, "examples", dataset)  # Those that `fit` was given.
    if isinstance(dataset, Subset):
        inner = _tensors_in(dataset.dataset)
        return None if inner is None else [inner, np.asarray(dataset.indices)]
    return dataset.tensors if isinstance(dataset, TensorDataset) else None


class _Sums:
    def __init__(self) -> None:
        self.values = 0
        self._hash = hashlib.sha256()
        self._floats = np.zeros((MOST_FIELDS, 2))  # Each field's projection and sum of squares.
        self._random = np.random.RandomState(0)  # Its numbers are the same in every version of NumPy.
        self._field = 0

    def add(self, example: Any) -> None:
        self._field = 0
        self._add(example, depth=0)

    def sketch(self) -> Sketch:
        floats = [(float(projection), float(squares**0.5)) for projection, squares in self._floats if squares]
        return Sketch(self._hash.hexdigest()[:12], floats)

    def _add(self, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            dense = value.detach().to_dense().cpu()
            self._add_array((dense.float() if dense.dtype == torch.bfloat16 else dense).numpy())
        elif isinstance(value, str | bytes | int | None):
            self._hash.update(ascii(value).encode())
        elif isinstance(value, float) or hasattr(value, "__array_interface__"):  # Arrays and images.
            self._add_array(np.asarray(value))
        elif depth < MAX_DEPTH:
            for part in _parts_of(value):
                self._add(part, depth + 1)

    def _add_array(self, array: np.ndarray) -> None:
        self._hash.update(repr(array.shape).encode())
        strides = itertools.count(array.size // MOST_VALUES_OF_A_TENSOR + 1)
        stride = next(each for each in strides if math.gcd(each, array.size) == 1)  # Or it would miss whole columns.
        values = array.reshape(-1)[::stride]
        self.values += values.size
        if values.dtype.kind != "f":
            self._hash.update(ascii(values.tolist()).encode() if values.dtype.hasobject else values.tobytes())
            return
        values = values.astype(np.float64)
        values[~np.isfinite(values)] = 0.5
        weights = self._random.random_sample(len(values)) - 0.5
        self._floats[min(self._field, MOST_FIELDS - 1)] += (values @ weights, values @ values)
        self._field += 1


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    named = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return [named[key] for key in sorted(named, key=str)]
