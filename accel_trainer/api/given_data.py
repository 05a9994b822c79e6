"""What `fit` takes as a split: a data set, a DataLoader or a `datasets.Dataset`. All that it specifies is honoured."""

import inspect
import logging
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

from accel_trainer.api.model_call import TARGET_KEYS
from accel_trainer.data.loader import fetch_examples
from accel_trainer.errors import UsageError
from accel_trainer.io.splits import Split
from accel_trainer.runtime.seeding import own_randomness
from accel_trainer.task import Batch, BatchDataset, Draw

log = logging.getLogger(__name__)

Collate = Callable[[list[Any]], Batch]

TRIED_EXAMPLES = 16


@dataclass(frozen=True)
class GivenSplit:
    examples: Any
    collate: Collate
    batch_size: int | None = None  # A DataLoader's.
    has_a_sampler: bool = False  # One that chose some of the examples.

    @classmethod
    def of(cls, split: Split, data: Any, collate: Collate | None, otherwise: Collate) -> Self:
        """`collate` was asked for. `otherwise` is for data that has none of its own."""
        examples = data.dataset if isinstance(data, DataLoader) else data
        if isinstance(examples, IterableDataset):
            raise UsageError(f"The {split} data is an IterableDataset, which cannot be resumed. Give one with indices.")
        if not isinstance(data, DataLoader):
            return cls(examples, collate or otherwise)

        if data.worker_init_fn is not None:
            log.warning("The %s loader's worker_init_fn is not used. Each example is seeded by its place.", split)
        if data.drop_last and split != "train":
            log.warning("The %s loader's drop_last is not used: every example is scored.", split)
        chosen = _chosen_indices(split, data)
        if chosen is not None:
            examples = Subset(examples, chosen)
        return cls(examples, collate or data.collate_fn, data.batch_size, has_a_sampler=chosen is not None)

    def for_model(self, split: Split, model: nn.Module) -> Self:
        """A `datasets.Dataset` loses the columns that the model does not take."""
        table = self.examples.dataset if isinstance(self.examples, Subset) else self.examples
        datasets = sys.modules.get("datasets")
        if datasets is None or not isinstance(table, datasets.Dataset) or not len(self.examples):
            return self
        with own_randomness(0):
            tried = [self.examples[index] for index in range(min(TRIED_EXAMPLES, len(self.examples)))]
            collate = _ForModel(self.collate, _arguments_of(model))
            unused = collate.settle(tried)
        if unused:
            log.warning("The model does not take these columns of the %s data: %s.", split, ", ".join(unused))
        return replace(self, collate=collate)

    def as_dataset(self) -> Any:
        is_ours = isinstance(self.examples, BatchDataset) or not hasattr(self.examples, "__len__")
        return self.examples if is_ours else _Collated(self.examples, self.collate)


class _Collated(BatchDataset):
    """As the loop would fetch it, but with a collate function of its own."""

    def __init__(self, examples: Any, collate: Collate) -> None:
        self.examples = examples
        self.collate = collate

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, draw: Draw) -> Batch:
        return self.collate(fetch_examples(self.examples, draw))


def _chosen_indices(split: Split, loader: DataLoader[Any]) -> list[int] | None:
    """Those that its sampler gives, or None if that is each example once. Their order is the run's."""
    sampler = loader.sampler
    if loader.batch_size is None:
        raise UsageError(
            f"The {split} loader has a batch_sampler, or no batch_size, and a run must make its own batches to resume "
            "them. Give it a batch_size, or give a BatchDataset."
        )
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
