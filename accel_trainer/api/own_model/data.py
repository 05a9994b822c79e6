"""What `fit` takes as a split: a data set, an IterableDataset, a DataLoader or a `datasets.Dataset`."""

import bisect
import hashlib
import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

from accel_trainer.api.own_model.model_call import TARGET_KEYS
from accel_trainer.data.loader import fetch_examples
from accel_trainer.data.sketch import Sketch, sketch_of_values
from accel_trainer.errors import UsageError
from accel_trainer.io.splits import Split
from accel_trainer.runtime.seeding import derive_seed, own_randomness, seed_globals
from accel_trainer.task import Batch, BatchDataset, Draw, Stream

log = logging.getLogger(__name__)


# An IterableDataset under `fit`: the examples of one pass after another, each at its own position.

MOST_COUNTED = 10_000_000  # A pass with more examples is taken to have no end.
COMPARED_EXAMPLES = 4
_END = object()


class Iterated(Stream):
    """Every process reads all the examples, and keeps its own. To go back, it reads a pass again from its start."""

    can_rewind = True

    def __init__(self, examples: Any, collate: Callable[[list[Any]], Batch], split: Split, seed: int) -> None:
        self.iterable = examples
        self.collate = collate
        self.split = split
        #: The position at which each pass began, so that a resume need read only the latest.
        self.pass_starts = [0]
        self._seed = seed
        self._size = len(examples) if hasattr(examples, "__len__") and split == "train" else self.ENDLESS
        self._iterator: Iterator[Any] | None = None
        self._pass = 0
        self._position = 0

    def __len__(self) -> int:
        return self._size

    def count(self) -> None:
        """Read one pass, so that there are epochs. A held-out split's own length is not trusted: it may be a guess."""
        if self._size != self.ENDLESS:
            return
        with own_randomness(0):
            self._size = sum(1 for _ in islice(self._read(0), MOST_COUNTED + 1))
        if self._size > MOST_COUNTED:
            remedy = "Give every span in updates" if self.split == "train" else "Give a part of it"
            raise UsageError(f"The {self.split} data has no end within {MOST_COUNTED:,} examples. {remedy}.")

    def first_examples(self) -> Sketch:
        """It is refused unless a second pass begins with the same ones, since a resume could not be exact."""
        with own_randomness(0):
            first, again = (sketch_of_values(list(islice(self._read(0), COMPARED_EXAMPLES))) for _ in range(2))
        if not first.matches(again):
            raise UsageError(
                f"The {self.split} data gives other examples when it is read again, so a run could not resume. Let its "
                "__iter__ begin anew, and draw from the global generators or from the epoch that set_epoch gives."
            )
        return first

    def go_by(self, pass_starts: list[int]) -> None:
        """Take the positions at which passes began from a checkpoint."""
        self.pass_starts = list(pass_starts)
        self._iterator = None

    def batch(self, draw: Draw) -> Batch:
        positions = draw.indices if draw.positions is None else draw.positions
        return self.collate([self._example_at(position) for position in positions.tolist()])

    def _example_at(self, position: int) -> Any:
        number = bisect.bisect_right(self.pass_starts, position) - 1
        if self._iterator is None or position < self._position or number > self._pass:
            self._begin(number)
        while True:
            assert self._iterator is not None
            example = next(self._iterator, _END)
            if example is not _END:
                self._position += 1
                if self._position > position:
                    return example
            elif self._position == self.pass_starts[self._pass]:
                raise UsageError(f"Pass {self._pass + 1} over the {self.split} data gave no examples.")
            else:
                self.pass_starts[self._pass + 1 :] = [self._position]
                self._begin(self._pass + 1)

    def _begin(self, number: int) -> None:
        self._pass = number
        self._position = self.pass_starts[number]
        self._iterator = self._read(number)

    def _read(self, number: int) -> Iterator[Any]:
        """One pass. The global generators are seeded for each example, since the model draws from them in between."""
        if hasattr(self.iterable, "set_epoch"):
            self.iterable.set_epoch(number)
        seed = derive_seed(self._seed, self.split, number)
        seed_globals(seed)
        for place, example in enumerate(self.iterable):
            yield example
            seed_globals(derive_seed(seed, place))


# What `fit` takes as a split: a data set, a DataLoader or a `datasets.Dataset`. All that it specifies is honoured.

Collate = Callable[[list[Any]], Batch]

TRIED_EXAMPLES = 16


@dataclass(frozen=True)
class Sampling:
    """What a WeightedRandomSampler draws in each epoch."""

    weights: NDArray[np.float64]
    count: int
    with_replacement: bool

    def digest(self) -> str:
        shares = (self.weights / self.weights.sum()).astype(np.float32)
        return hashlib.sha256(shares.tobytes() + bytes([self.with_replacement])).hexdigest()[:12]

    def drawn(self, seed: int) -> NDArray[np.int64]:
        random = np.random.RandomState(seed % 2**32)  # Its numbers are the same in every version of NumPy.
        if self.with_replacement:
            return random.choice(len(self.weights), self.count, p=self.weights / self.weights.sum())
        with np.errstate(divide="ignore"):
            arrivals = random.standard_exponential(len(self.weights)) / self.weights
        return np.argsort(arrivals, kind="stable")[: self.count]


@dataclass(frozen=True)
class GivenSplit:
    examples: Any
    collate: Collate
    batch_size: int | None = None  # A DataLoader's.
    sampling: Sampling | None = None

    @classmethod
    def of(cls, split: Split, data: Any, collate: Collate | None, otherwise: Collate) -> Self:
        """`collate` was asked for. `otherwise` is for data that has none of its own."""
        examples = data.dataset if isinstance(data, DataLoader) else data
        if not isinstance(data, DataLoader):
            return cls(examples, collate or otherwise)

        if data.worker_init_fn is not None:
            log.warning("The %s loader's worker_init_fn is not used. Each example is seeded by its place.", split)
        if data.drop_last and split != "train":
            log.warning("The %s loader's drop_last is not used: every example is scored.", split)
        if data.batch_size is None:
            raise UsageError(
                f"The {split} loader has a batch_sampler, or no batch_size, and a run must make its own batches to "
                "resume them. Give it a batch_size, or give a BatchDataset."
            )
        given = cls(examples, collate or data.collate_fn, data.batch_size)
        if isinstance(examples, IterableDataset):
            return given
        if sampling := _sampling_of(split, data.sampler):
            return replace(given, sampling=sampling)
        chosen = _chosen_indices(split, data)
        return given if chosen is None else replace(given, examples=Subset(examples, chosen))

    def for_model(self, split: Split, model: nn.Module) -> Self:
        """A `datasets.Dataset` loses the columns that the model does not take."""
        table = self.examples.dataset if isinstance(self.examples, Subset) else self.examples
        datasets = sys.modules.get("datasets")
        if datasets is None or not isinstance(table, datasets.Dataset | datasets.IterableDataset):
            return self
        with own_randomness(0):
            tried = list(islice(self.examples, TRIED_EXAMPLES))
            if not tried:
                return self
            collate = _ForModel(self.collate, _arguments_of(model))
            unused = collate.settle(tried)
        if unused:
            log.warning("The model does not take these columns of the %s data: %s.", split, ", ".join(unused))
        return replace(self, collate=collate)

    def as_dataset(self, split: Split, seed: int) -> Any:
        if isinstance(self.examples, IterableDataset):
            return Iterated(self.examples, self.collate, split, seed)
        if self.sampling is not None:
            return _Sampled(self.examples, self.collate, self.sampling, seed)
        is_ours = isinstance(self.examples, BatchDataset) or not hasattr(self.examples, "__len__")
        return self.examples if is_ours else _Collated(self.examples, self.collate)


class _Collated(BatchDataset):
    """A data set that is fetched as the loop would fetch it, but with a collate function of its own."""

    def __init__(self, examples: Any, collate: Collate) -> None:
        self.examples = examples
        self.collate = collate

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, draw: Draw) -> Batch:
        return self.collate(fetch_examples(self.examples, draw))


class _Sampled(_Collated):
    """Each epoch has its own draw, which depends on the seed alone."""

    def __init__(self, examples: Any, collate: Collate, sampling: Sampling, seed: int) -> None:
        super().__init__(examples, collate)
        self.sampling = sampling
        self.seed = seed
        self._drawn: dict[int, NDArray[np.int64]] = {}  # By epoch, for the latest batch.

    def __len__(self) -> int:
        return self.sampling.count

    def batch(self, draw: Draw) -> Batch:
        epochs = draw.epochs.tolist()
        self._drawn = {epoch: self._drawn_in(epoch) for epoch in set(epochs)}
        indices = [self._drawn[epoch][place] for epoch, place in zip(epochs, draw.indices, strict=True)]
        return super().batch(replace(draw, indices=np.array(indices)))

    def _drawn_in(self, epoch: int) -> NDArray[np.int64]:
        if epoch in self._drawn:
            return self._drawn[epoch]
        return self.sampling.drawn(derive_seed(self.seed, "sampler", epoch))


def _sampling_of(split: Split, sampler: Any) -> Sampling | None:
    """A loader's sampling, or None unless it draws other examples in each epoch."""
    if type(sampler) is torch_data.WeightedRandomSampler:
        weights = sampler.weights.cpu().numpy()
    elif type(sampler) is torch_data.RandomSampler and (sampler.replacement or len(sampler) < len(sampler.data_source)):
        weights = np.ones(len(sampler.data_source))
    else:
        return None
    if split != "train":
        raise UsageError(f"The {split} loader draws at random, and a score is of each example once. Drop its sampler.")
    needed = 1 if sampler.replacement else len(sampler)
    if not np.isfinite(weights).all() or (weights < 0).any() or (weights > 0).sum() < needed:
        raise UsageError(f"The sampler's weights must be finite and not negative, with at least {needed} above zero.")
    return Sampling(weights, len(sampler), sampler.replacement)


def _chosen_indices(split: Split, loader: DataLoader[Any]) -> list[int] | None:
    """The indices that its sampler gives, or None if that is each example once. Their order is the run's."""
    sampler = loader.sampler
    if type(sampler) is torch_data.SubsetRandomSampler:
        return [int(index) for index in sampler.indices]
    if isinstance(sampler, list | tuple | range):
        return [int(index) for index in sampler]
    size = len(loader.dataset)  # type: ignore[arg-type]
    if type(sampler) is torch_data.DistributedSampler:
        return None
    if type(sampler) is torch_data.SequentialSampler or (type(sampler) is torch_data.RandomSampler and _once(sampler)):
        return None if len(sampler) == size else list(range(len(sampler)))
    raise UsageError(
        f"The {split} loader's sampler, a {type(sampler).__name__}, cannot be resumed. Give a Subset of the indices "
        "that it would draw, in which one may stand several times."
    )


def _once(sampler: torch_data.RandomSampler) -> bool:
    return not sampler.replacement and len(sampler) == len(sampler.data_source)


def _arguments_of(model: Any) -> set[str] | None:
    """The keywords that the model takes, or None if it takes any. transformers' take any, and ignore them."""
    plain = model.get_base_model() if hasattr(model, "peft_config") and hasattr(model, "get_base_model") else model
    parameters = inspect.signature(plain.forward).parameters.values()
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    if takes_any and not hasattr(plain, "save_pretrained"):
        return None
    return {parameter.name for parameter in parameters}


class _ForModel:
    """A collate function for rows. A user's own gets every column if it can take them, since it may need them."""

    def __init__(self, collate: Collate, arguments: set[str] | None) -> None:
        self.collate = _stack_rows if collate is default_collate else collate
        self.arguments = arguments
        self.filters_rows = collate is default_collate or getattr(collate, "__module__", "").startswith("transformers")

    def settle(self, rows: list[Any]) -> list[str]:
        """Try it on `rows`. Returns the columns that are left out."""
        if not self.filters_rows:
            try:
                batch = self.collate(rows)
            except (TypeError, ValueError, RuntimeError):
                self.filters_rows = True
            else:
                return self._unused(batch)
        return self._unused(rows[0])

    def __call__(self, rows: list[Any]) -> Batch:
        batch = self.collate([self._taken(row) for row in rows] if self.filters_rows else rows)
        if not isinstance(batch, Mapping):
            return batch
        batch = self._taken(batch)
        if "label" in batch and "labels" in (self.arguments or ()) and "label" not in (self.arguments or ()):
            batch.setdefault("labels", batch.pop("label"))
        return batch

    def _unused(self, values: Any) -> list[str]:
        return [name for name in values if name not in self._taken(values)] if isinstance(values, Mapping) else []

    def _taken(self, values: Mapping[str, Any]) -> dict[str, Any]:
        if self.arguments is None:
            return dict(values)
        wanted = {*self.arguments, *TARGET_KEYS, "label_ids"}  # transformers' collators rename the last.
        return {name: value for name, value in values.items() if name in wanted}


def _stack_rows(rows: list[Mapping[str, Any]]) -> Batch:
    """default_collate would turn a list of numbers into a list of tensors, one for each place in it."""
    batch = {}
    for name in rows[0]:
        values = [row[name] for row in rows]
        try:
            are_numbers = isinstance(values[0], list | float)
            batch[name] = torch.tensor(values) if are_numbers else default_collate(values)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(
                f"The column {name} does not stack into one tensor ({error}). "
                "Pass `collate`, such as transformers' DataCollatorWithPadding."
            ) from None
    return batch
