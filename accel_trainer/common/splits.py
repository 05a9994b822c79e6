"""Splits by content, and what a run was trained on.

A task gives each example two keys: one for its exact content, and one for its family, which its copies and near copies
share. A family's side depends on its key alone, so neither the order of the data nor further examples move it.
Stored runs depend on every constant here.
"""

import hashlib
import io
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from accel_trainer.data.order import example_seeds
from accel_trainer.io.files import read_json, user_path
from accel_trainer.task import RunMode

log = logging.getLogger(__name__)

Keys = NDArray[np.uint64]
Mask = NDArray[np.bool_]

TRAINED_ON_FILE = "trained_on.npz"
BEFORE_FILE = "trained_on_before.npz"
FEW_MEMBERS = 4
MOST_ANCHORS = 2**20
DENSEST_ANCHORS = 1 / 16
VALUES_AT_ONCE = 2**21
_MULTIPLIER = 0x9E3779B97F4A7C15  # Odd, so that it has an inverse.


def key_of(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def as_keys(keys: Iterable[int]) -> Keys:
    return np.fromiter(keys, np.uint64)


def families(own: Keys, family: Keys, largest: float = np.inf) -> Keys:
    """`family`, but an example stands alone if what it shares says nothing, as one prompt for all rows does.

    That is so if its family has more than `largest` different members, or more than a few and half of all.
    """
    _, firsts = np.unique(own, return_index=True)
    keys, sizes = np.unique(family[firsts], return_counts=True)
    return np.where(np.isin(family, keys[sizes > min(largest, max(FEW_MEMBERS, len(firsts) / 2))]), own, family)


def lots(family: Keys, seed: int = 0) -> NDArray[np.float64]:
    """Each family's lot, from 0 to 1. A family is held out if its lot is below the share that is."""
    return example_seeds(seed, "split", family.view(np.int64)) / 2.0**64


def held_out(family: Keys, share: float, seed: int = 0) -> Mask:
    """About that share of the families; of a few, at least one and never all."""
    drawn = lots(family, seed)
    return ((drawn < share) | (drawn == drawn.min())) & (drawn < drawn.max())


# Long sequences, such as running text, have no examples. They are known by passages.


def passage_keys(values: NDArray[Any], length: int) -> Keys:
    """A hash of each run of `length` whole numbers, by its start."""
    if len(values) < length:
        return np.zeros(0, np.uint64)
    powers = np.full(len(values), _MULTIPLIER, np.uint64).cumprod()
    inverses = np.full(len(values) - length + 1, pow(_MULTIPLIER, -1, 2**64), np.uint64).cumprod()
    sums = np.concatenate([np.zeros(1, np.uint64), (example_seeds(0, "value", values) * powers).cumsum()])
    return example_seeds(0, "passage", ((sums[length:] - sums[:-length]) * inverses).view(np.int64))


class Anchors(NamedTuple):
    """The passages whose keys are lowest. Their content chooses them, so a copy has the same wherever it begins."""

    starts: NDArray[np.int64]
    keys: Keys
    share: float

    @classmethod
    def of(cls, values: NDArray[Any], length: int, share: float | None = None) -> Self:
        share = min(DENSEST_ANCHORS, MOST_ANCHORS / max(1, len(values))) if share is None else share
        starts, keys = [np.zeros(0, np.int64)], [np.zeros(0, np.uint64)]
        for first in range(0, len(values), VALUES_AT_ONCE):
            found = passage_keys(values[first : first + VALUES_AT_ONCE + length - 1], length)
            chosen = np.flatnonzero(found < share * 2.0**64)
            starts.append(first + chosen)
            keys.append(found[chosen])
        return cls(np.concatenate(starts), np.concatenate(keys), share)

    def spans_without(self, others: Keys, length: int, size: int) -> NDArray[np.int64]:
        """(spans, 2): the starts and stops of what is left. A shared passage may reach up to its neighbours."""
        bounds = np.concatenate([[-length], self.starts, [size]])
        shared = np.flatnonzero(np.isin(self.keys, others))
        cut_from = np.concatenate([np.minimum(bounds[shared] + length, self.starts[shared]), [size]])
        cut_to = np.concatenate([[0], np.maximum(bounds[shared + 2], self.starts[shared] + length)])
        spans = np.stack([cut_to, cut_from], 1)
        return spans[spans[:, 0] < spans[:, 1]]


def must_keep_earlier_split(mode: RunMode, path: str | None, mix: Sequence[str] = ()) -> bool:
    """Whether this stage has the data of an earlier one that left no record, so that another split would leak."""
    if not mode.is_a_new_run or mode.stored is None or (mode.stored / TRAINED_ON_FILE).exists():
        return False
    earlier = read_json(mode.stored / "config.json")["data"]
    return _places(path, mix) == _places(earlier["path"], earlier.get("mix", ()))


def _places(path: str | None, mix: Sequence[str]) -> set[Path]:
    return {user_path(each).resolve() for each in [path, *(share.rpartition("=")[0] for share in mix)] if each}


@dataclass(frozen=True)
class TrainedOn:
    """The keys of all that a run and its earlier stages were trained on. It is stored with the weights."""

    examples: Keys = field(default_factory=lambda: np.zeros(0, np.uint64))
    passages: Keys = field(default_factory=lambda: np.zeros(0, np.uint64))
    share_of_passages: float = 1.0  # That `passages` has all of.

    @classmethod
    def of_weights(cls, folder: Path | None) -> Self:
        """What the weights in `folder` were trained on."""
        if folder is not None and not (folder / TRAINED_ON_FILE).exists():
            log.warning("%s has no record of what it was trained on, so that cannot be left out of the scores.", folder)
        return cls._read(folder, TRAINED_ON_FILE)

    @classmethod
    def _read(cls, folder: Path | None, name: str) -> Self:
        if folder is None or not (folder / name).exists():
            return cls()
        with np.load(folder / name, allow_pickle=False) as stored:
            return cls(stored["examples"], stored["passages"], float(stored["share_of_passages"]))

    @classmethod
    def before(cls, mode: RunMode) -> Self:
        """What the weights that a run began with had been trained on."""
        return cls.of_weights(mode.stored) if mode.is_a_new_run else cls._read(mode.stored, BEFORE_FILE)

    def files_after(self, before: Self) -> dict[str, bytes]:
        """The files of a run that began with `before`, and now has this record."""
        has_a_past = len(before.examples) or len(before.passages)
        return {TRAINED_ON_FILE: self.as_bytes()} | ({BEFORE_FILE: before.as_bytes()} if has_a_past else {})

    def as_bytes(self) -> bytes:
        content = io.BytesIO()
        np.savez(content, **vars(self))
        return content.getvalue()

    def with_examples(self, *keys: Keys) -> Self:
        return type(self)(np.unique(np.concatenate([self.examples, *keys])), self.passages, self.share_of_passages)

    def with_passages(self, anchors: Anchors) -> Self:
        share = min(self.share_of_passages, anchors.share)
        passages = np.union1d(self.passages, anchors.keys)
        return type(self)(self.examples, passages[passages < share * 2.0**64], share)

    def has(self, own: Keys, family: Keys) -> Mask:
        return np.isin(own, self.examples) | np.isin(family, self.examples)

    def unseen_spans(self, values: NDArray[Any], length: int) -> NDArray[np.int64]:
        return Anchors.of(values, length, self.share_of_passages).spans_without(self.passages, length, len(values))
