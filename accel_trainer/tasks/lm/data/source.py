"""Rows that can be read again and again, and what says which of a set's rows are meant."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from accel_trainer import Split, resumed
from accel_trainer.tasks.lm.data.files import Advance, no_progress
from accel_trainer.tasks.lm.data.rows import Row

#: Reads one file, or one part of a `datasets` set, from its beginning.
Shard = Callable[[Advance], Iterator[Row]]


@dataclass
class Source:
    name: str
    shards: list[Shard]
    is_text: bool  # Running text, and not rows.
    key: object  # Changes when the content does. Its repr is in cache keys.
    size: int | None = None  # In bytes.
    outline: object = None  # What stays the same when the data is moved. Its repr is in a stream's identity.
    commit: str | None = None  # Of a set on the hub, if the hub told it.
    files: tuple[Path, ...] = ()  # Resolved.

    def rows(self, advance: Advance = no_progress) -> Iterator[Row]:
        for shard in self.shards:
            yield from resumed(partial(shard, advance))

    def first_rows(self, most_files: int) -> Iterator[Row]:
        """Of each file. The shards of a `datasets` set have the same columns, so the first speaks for all."""
        is_a_set = self.size is None
        for shard in self.shards[: 1 if is_a_set else most_files]:
            if first := next(shard(no_progress), None):
                yield first


@dataclass(frozen=True)
class Selection:
    splits: Mapping[Split, str] = field(default_factory=dict)  # The set's own names for those that the flags choose.
    required: bool = True  # Whether data that lacks one of those is refused.
    revision: str | None = None
    held_out_files: frozenset[Path] = frozenset()  # Those that other flags name.
    #: As a stored run may have settled: a folder has splits only if every file is named for one.
    needs_all_named: bool = False


def flag_for(split: Split) -> str:
    return "--data.split" if split == "train" else f"--data.{split}-split"
