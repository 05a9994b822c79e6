"""Sets that `datasets` has saved, and the hub's: their splits and revisions."""

import logging
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from accel_trainer import SPLITS, Split, UsageError, content_key, named_split, read_error, retried, user_path
from accel_trainer.tasks.lm.config import TextConfig
from accel_trainer.tasks.lm.readers.rows import Advance, Row, Selection, Shard, Source, dataset_rows, flag_for

log = logging.getLogger(__name__)

HUB_SECONDS = 10
_COMMIT = re.compile(r"[0-9a-f]{40}")


def open_set(name: str, flag: str, config: TextConfig, selection: Selection, local: bool) -> dict[Split, Source]:
    commit = None if local else _commit_of(name, selection.revision)
    tables = retried(partial(_load_tables, name, flag, config, commit or selection.revision, local))
    chosen = _choose_splits(list(tables), f"{flag} {name}", selection)
    if unused := [part for part in tables if part not in chosen.values()]:
        log.warning("%s: these splits are not used: %s.", name, ", ".join(unused))

    sources: dict[Split, Source] = {}
    for split, part in chosen.items():
        table = tables[part]
        count = getattr(table, "num_shards", 1)
        outline = (len(table), count) if local else (name, config.subset, count)
        content = content_key(Path(file["filename"]) for file in getattr(table, "cache_files", ()))
        fingerprint = getattr(table, "_fingerprint", "")  # `datasets` has no public name for it.
        key = (outline, fingerprint, content), part, commit
        label = f"{name} [{part}]"
        shards: list[Shard] = [partial(_shard_rows, table, label, count, index) for index in range(count)]
        sources[split] = Source(label, shards, is_text=False, key=key, outline=outline, commit=commit)
    return sources


def _commit_of(name: str, revision: str | None) -> str | None:
    """A set's commit, or None if the hub does not say.

    `datasets` may still have the set in its cache, and otherwise gives the reason.
    """
    if revision is not None and _COMMIT.fullmatch(revision):
        return revision
    from huggingface_hub import HfApi

    try:
        return HfApi().dataset_info(name, revision=revision, timeout=HUB_SECONDS).sha
    except Exception:  # The client's errors share no class.
        return None


def _load_tables(name: str, flag: str, config: TextConfig, revision: str | None, local: bool) -> dict[str, Any]:
    """The tables, by the names of their splits."""
    try:
        import datasets

        if local:
            loaded = datasets.load_from_disk(str(user_path(name)))
        else:
            pinned = {} if revision is None else {"revision": revision}
            loaded = datasets.load_dataset(name, config.subset, streaming=config.stream, **pinned)
    except Exception as error:  # Each loader and the hub's client have errors of their own.
        problem = "cannot be loaded" if local else "does not exist here, and cannot be loaded"
        raise read_error(error, f"{flag} {name} {problem} by `datasets`: {str(error).strip()[:300]}") from None
    return loaded if isinstance(loaded, dict) else {"train": loaded}


def _choose_splits(parts: list[str], title: str, selection: Selection) -> dict[Split, str]:
    """The set's name for each of our splits. Its only split is for training, whatever its name."""
    chosen: dict[Split, str] = {}
    for split, part in selection.splits.items():
        if part in chosen.values():
            raise UsageError(f"{flag_for(split)} {part} is already in use as another split.")
        if part in parts:
            chosen[split] = part
        elif selection.required:
            raise UsageError(f"{flag_for(split)} {part}: {title} has only {', '.join(parts)}.")
    if len(parts) == 1 and not chosen:
        return {"train": parts[0]}

    for split in SPLITS:
        candidates = [part for part in parts if named_split(part) == split and part not in chosen.values()]
        if split in chosen or not candidates:
            continue
        if len(candidates) > 1:
            candidates = [part for part in candidates if _variant(part) in map(_variant, chosen.values())] or candidates
            if len(candidates) > 1:
                raise UsageError(f"{title} has the splits {' and '.join(candidates)}. Choose with {flag_for(split)}.")
        chosen[split] = candidates[0]
    if not chosen:
        raise UsageError(f"{title} has the splits {', '.join(parts)}. Choose with --data.split.")
    return {split: chosen[split] for split in SPLITS if split in chosen}


def _variant(part: str) -> list[str]:
    """What a name says besides its split, by which test_sft goes with train_sft."""
    return [word for word in re.findall(r"[a-z0-9]+", part.lower()) if named_split(word) is None]


def _shard_rows(table: Any, label: str, count: int, index: int, advance: Advance) -> Iterator[Row]:
    if count == 1:
        return dataset_rows(lambda: table, label)
    return dataset_rows(partial(table.shard, count, index), f"{label}, shard {index}")
