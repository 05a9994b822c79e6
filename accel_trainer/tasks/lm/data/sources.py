"""What a path or name stands for: files in order, or a `datasets` set, by split."""

import glob
import inspect
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from accel_trainer import BinaryFileError, Split, UsageError, named_split, read_text, stamp, walk
from accel_trainer.tasks.lm.config import TextConfig
from accel_trainer.tasks.lm.data import rows

log = logging.getLogger(__name__)

SAVED = ("dataset_dict.json", "state.json")
_ABOUT = re.compile(r"readme|licen[sc]e|notice|dataset_info", re.IGNORECASE)

Shard = Callable[[rows.Advance], Iterator[rows.Row]]


@dataclass
class Source:
    name: str
    shards: list[Shard]
    is_text: bool  # Running text, and not rows.
    key: object  # Changes when the content does.
    size: int | None = None  # In bytes.
    outline: object = None  # What stays the same when the data is moved.

    def rows(self, advance: rows.Advance = int) -> Iterator[rows.Row]:
        for shard in self.shards:
            yield from shard(advance)


def open_sources(written: str | None, flag: str, config: TextConfig) -> dict[Split, Source]:
    """Data that has no splits of its own is all `train`."""
    if written is None:
        text = python_documentation()
        return {"train": Source("Python's manual", [lambda _: rows.pieces([text], "", False)], True, text, None, "")}
    path = Path(written).expanduser()
    if any((path / name).exists() for name in SAVED) and any(path.rglob("*.arrow")):
        return _from_datasets(written, flag, config, local=True)
    if path.is_dir() and written:
        files = _chosen(list(walk(path)), written, config)
    elif path.exists() and written:
        files = [path]
    elif matches := sorted(map(Path, glob.glob(str(path), recursive=True))):  # noqa: PTH207
        files = _chosen(
            [file for match in matches for file in (walk(match) if match.is_dir() else [match])], written, config
        )
    elif re.fullmatch(r"[\w-]+/[\w-][\w.-]*", written) and not path.parent.exists() and not _names_a_file(path):
        return _from_datasets(written, flag, config, local=False)
    else:
        raise UsageError(f"{flag} {written} does not exist. Give a file, a folder, a quoted glob, or owner/name.")
    if not files:
        raise UsageError(f"{flag} {written} is empty: it holds no text.")

    by_split: dict[Split | None, list[Path]] = {}
    for file in files if path.is_dir() else ():
        by_split.setdefault(next(filter(None, map(named_split, file.relative_to(path).parts)), None), []).append(file)
    if "train" not in by_split or None in by_split:
        by_split = {"train": files}
    return {split: _from_files(written, own, config) for split, own in by_split.items() if split}


def _names_a_file(path: Path) -> bool:
    return path.suffix.lower() in (".txt", ".md", *rows.FORMATS, *rows.COMPRESSED)


def _format(file: Path, config: TextConfig) -> str:
    return rows.format_of(file) if config.format == "auto" else config.format


def _chosen(files: list[Path], written: str, config: TextConfig) -> list[Path]:
    """In the order of their paths, each once, without binary files and without a table's README."""
    chosen = []
    for file in sorted({file.resolve(): file for file in reversed(files)}.values()):
        try:
            if _format(file, config) == "text":
                next(rows.blocks(file, config.encoding))
            chosen += [file] * (not file.is_file() or file.stat().st_size > 0)
        except BinaryFileError:
            log.warning("%s is a binary file, and is left out.", file)
    tables = [file for file in chosen if _format(file, config) != "text" and not _ABOUT.match(file.name)]
    texts = [file for file in chosen if _format(file, config) == "text" and not _ABOUT.match(file.name)]
    if tables and texts:
        raise UsageError(
            f"{written} holds both rows ({tables[0].name}) and plain text ({texts[0].name}). Choose with a glob such "
            f"as '*{tables[0].suffix}', or read it all as text with --data.format text."
        )
    return tables or chosen


def _from_files(name: str, files: list[Path], config: TextConfig) -> Source:
    def read(file: Path, advance: rows.Advance) -> Iterator[rows.Row]:
        kind, texts = _format(file, config), rows.blocks(file, config.encoding, advance)
        if kind == "text":
            yield from rows.pieces(texts, file, end_line=file != files[-1])
        elif kind == "parquet":
            parquet = partial(_datasets().load_dataset, "parquet", data_files=glob.escape(str(file)), split="train")
            yield from rows.dataset_rows(partial(parquet, streaming=True), file)
            advance(file.stat().st_size)
        else:
            yield from (rows.json_rows if kind == "json" else rows.csv_rows)(texts, file)

    if pipes := [file for file in files if file.exists() and not file.is_file()]:
        raise UsageError(f"{pipes[0]} is not a regular file, and a run must be able to read it again. Save it first.")
    sizes = [file.stat().st_size if file.exists() else 0 for file in files]
    key = list(map(stamp, files)), config.format, config.encoding
    shards: list[Shard] = [partial(read, file) for file in files]
    return Source(name, shards, _format(files[0], config) == "text", key, sum(sizes), sizes)


def _datasets() -> Any:
    import datasets

    return datasets


def _from_datasets(name: str, flag: str, config: TextConfig, local: bool) -> dict[Split, Source]:
    try:
        if local:
            loaded = _datasets().load_from_disk(str(Path(name).expanduser()))
        else:
            loaded = _datasets().load_dataset(name, config.subset, streaming=config.stream)
    except Exception as error:  # Each loader and the hub's client have errors of their own.
        missing = "does not exist here, and " * (not local)
        raise UsageError(f"{flag} {name} {missing}cannot be loaded by `datasets`: {str(error).strip()[:300]}") from None
    parts = loaded if isinstance(loaded, dict) and len(loaded) > 1 else None
    parts = parts or {"train": next(iter(loaded.values())) if isinstance(loaded, dict) else loaded}

    def read(table: Any, label: str, index: int, count: int, advance: rows.Advance) -> Iterator[rows.Row]:
        part = partial(table.shard, count, index) if count > 1 else lambda: table
        return rows.dataset_rows(part, label + f", shard {index}" * (count > 1))

    sources: dict[Split, Source] = {}
    for part, table in parts.items():
        if (split := named_split(part)) and split not in sources:
            count, label = getattr(table, "num_shards", 1), f"{name} [{part}]"
            files = [stamp(Path(file["filename"])) for file in getattr(table, "cache_files", ())]
            shards: list[Shard] = [partial(read, table, label, index, count) for index in range(count)]
            outline = (len(table), count) if local else (name, config.subset, count)
            sources[split] = Source(
                label, shards, False, (outline, getattr(table, "_fingerprint", ""), files), None, outline
            )
    if "train" not in sources:
        raise UsageError(f"{flag} {name} has no training split, but only {', '.join(parts)}.")
    return sources


def python_documentation() -> str:
    """The language reference behind `help()` or, where that was stripped, some of the standard library's source."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        library = Path(inspect.__file__).parent
        return "\n".join(read_text(path) for path in sorted(library.glob("[a-i]*.py")))
    # Topics quote one another at length, and a repeated paragraph would leak from training into validation.
    paragraphs = (paragraph.strip("\n") for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))
