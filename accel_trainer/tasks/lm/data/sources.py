"""What a path or name stands for: files in order, or a `datasets` set, by split."""

import glob
import inspect
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from accel_trainer import BinaryFileError, Split, UsageError, named_split, read_text, stamp, walk
from accel_trainer.tasks.lm.config import TextConfig
from accel_trainer.tasks.lm.data.csv_rows import csv_rows
from accel_trainer.tasks.lm.data.files import COMPRESSED_SUFFIXES, FORMATS, Advance, format_of, no_progress, read_blocks
from accel_trainer.tasks.lm.data.json_rows import json_rows
from accel_trainer.tasks.lm.data.rows import Row, dataset_rows, text_pieces

log = logging.getLogger(__name__)

SAVED_SET_MARKERS = ("dataset_dict.json", "state.json")

_ABOUT_THE_DATA = re.compile(r"readme|licen[sc]e|notice|dataset_info", re.IGNORECASE)
SAMPLED_CHARACTERS = 8192
_NOT_IN_TEXT = re.compile(r"[\x01-\x07\x0e-\x1a]")
_HUB_NAME = re.compile(r"[\w-]+/[\w-][\w.-]*")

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

    def rows(self, advance: Advance = no_progress) -> Iterator[Row]:
        for shard in self.shards:
            yield from shard(advance)


def open_sources(written: str | None, flag: str, config: TextConfig) -> dict[Split, Source]:
    """`written` is the value of `flag`. Data that has no splits of its own is all `train`."""
    if written is None:
        return {"train": _python_manual()}
    if not written:  # As from a shell variable that is not set. Path would take it for the working folder.
        raise UsageError(f"{flag} is empty. Give a file, a folder, a quoted glob, or owner/name.")
    path = Path(written).expanduser()
    if _is_saved_set(path):
        return _from_datasets(written, flag, config, local=True)

    if path.is_dir():
        files = _usable_files(list(walk(path)), written, config)
    elif path.exists():
        files = [path]
    elif matches := glob.glob(str(path), recursive=True):  # noqa: PTH207 (Path.glob takes no absolute pattern)
        files = _usable_files(_files_in(sorted(map(Path, matches))), written, config)
    elif _can_be_hub_name(written, path):
        return _from_datasets(written, flag, config, local=False)
    else:
        raise UsageError(f"{flag} {written} does not exist. Give a file, a folder, a quoted glob, or owner/name.")
    if not files:
        raise UsageError(f"{flag} {written} is empty: it holds no text.")
    return {split: _from_files(written, own, config) for split, own in _by_split(files, path).items()}


def _is_saved_set(path: Path) -> bool:
    return any((path / name).exists() for name in SAVED_SET_MARKERS) and any(path.rglob("*.arrow"))


def _can_be_hub_name(written: str, path: Path) -> bool:
    """As opposed to a mistyped path."""
    names_a_file = path.suffix.lower() in (".txt", ".md", *FORMATS, *COMPRESSED_SUFFIXES)
    return _HUB_NAME.fullmatch(written) is not None and not path.parent.exists() and not names_a_file


# Files


def _files_in(paths: list[Path]) -> list[Path]:
    files: list[Path] = []
    for path in paths:
        files += walk(path) if path.is_dir() else [path]
    return files


def _format(file: Path, config: TextConfig) -> str:
    return format_of(file) if config.format == "auto" else config.format


def _usable_files(files: list[Path], written: str, config: TextConfig) -> list[Path]:
    """In the order of their paths, each once, without binary and empty files and without a table's README."""
    by_target: dict[Path, Path] = {}
    for file in files:
        by_target.setdefault(file.resolve(), file)
    usable = [file for file in sorted(by_target.values()) if _is_usable(file, config)]

    content = [file for file in usable if not _ABOUT_THE_DATA.match(file.name)]
    tables = [file for file in content if _format(file, config) != "text"]
    texts = [file for file in content if _format(file, config) == "text"]
    if tables and texts:
        raise UsageError(
            f"{written} holds both rows ({tables[0].name}) and plain text ({texts[0].name}). Choose with a glob such "
            f"as '*{tables[0].suffix}', or read it all as text with --data.format text."
        )
    return tables or usable


def _is_usable(file: Path, config: TextConfig) -> bool:
    if _format(file, config) == "text" and _is_binary(file, config.encoding):
        log.warning("%s is left out: it is a binary file, or UTF-16 without a byte order mark.", file)
        return False
    return not file.is_file() or file.stat().st_size > 0


def _is_binary(file: Path, encoding: str | None) -> bool:
    """Stored runs depend on which of a folder's files this leaves out."""
    try:
        start = next(read_blocks(file, encoding or "latin-1"))[:SAMPLED_CHARACTERS]  # Any byte is Latin-1.
    except BinaryFileError:
        return True
    return len(_NOT_IN_TEXT.findall(start)) > max(2, len(start) // 50)


def _by_split(files: list[Path], root: Path) -> dict[Split, list[Path]]:
    """A folder has splits of its own if every file is named for one, and some for training."""
    all_training: dict[Split, list[Path]] = {"train": files}
    if not root.is_dir():
        return all_training
    by_split: dict[Split, list[Path]] = {}
    for file in files:
        split = _outermost_split(file.relative_to(root))
        if split is None:
            return all_training
        by_split.setdefault(split, []).append(file)
    return by_split if "train" in by_split else all_training


def _outermost_split(path: Path) -> Split | None:
    for part in path.parts:
        if split := named_split(part):
            return split
    return None


def _from_files(name: str, files: list[Path], config: TextConfig) -> Source:
    for file in files:
        if file.exists() and not file.is_file():
            raise UsageError(f"{file} is not a regular file, and a run must be able to read it again. Save it first.")
    sizes = [file.stat().st_size if file.exists() else 0 for file in files]
    stamps = [stamp(file) for file in files]
    return Source(
        name,
        shards=[partial(_file_rows, file, config, is_last=file == files[-1]) for file in files],
        is_text=_format(files[0], config) == "text",
        key=(stamps, config.format, config.encoding),
        size=sum(sizes),
        outline=sizes,
    )


def _file_rows(file: Path, config: TextConfig, advance: Advance, *, is_last: bool) -> Iterator[Row]:
    file_format = _format(file, config)
    if file_format == "parquet":
        return _parquet_rows(file, advance)
    blocks = read_blocks(file, config.encoding, advance)
    if file_format == "json":
        return json_rows(blocks, file)
    if file_format == "csv":
        return csv_rows(blocks, file)
    return text_pieces(blocks, str(file), end_line=not is_last)


def _parquet_rows(file: Path, advance: Advance) -> Iterator[Row]:
    import datasets

    load = partial(datasets.load_dataset, "parquet", data_files=glob.escape(str(file)), split="train", streaming=True)
    yield from dataset_rows(load, str(file))
    advance(file.stat().st_size)


# Sets that `datasets` has saved, and the hub's


def _from_datasets(name: str, flag: str, config: TextConfig, local: bool) -> dict[Split, Source]:
    tables = _load_tables(name, flag, config, local)
    sources: dict[Split, Source] = {}
    for part, table in tables.items():
        split = named_split(part)
        if split is not None and split not in sources:
            count = getattr(table, "num_shards", 1)
            outline = (len(table), count) if local else (name, config.subset, count)
            sources[split] = _from_table(table, f"{name} [{part}]", count, outline)
    if "train" not in sources:
        raise UsageError(f"{flag} {name} has no training split, but only {', '.join(tables)}.")
    return sources


def _load_tables(name: str, flag: str, config: TextConfig, local: bool) -> dict[str, Any]:
    """By the names of their splits. A set's only split is for training, whatever its name."""
    try:
        import datasets

        if local:
            loaded = datasets.load_from_disk(str(Path(name).expanduser()))
        else:
            loaded = datasets.load_dataset(name, config.subset, streaming=config.stream)
    except Exception as error:  # Each loader and the hub's client have errors of their own.
        problem = "cannot be loaded" if local else "does not exist here, and cannot be loaded"
        raise UsageError(f"{flag} {name} {problem} by `datasets`: {str(error).strip()[:300]}") from None
    if not isinstance(loaded, dict):
        return {"train": loaded}
    if len(loaded) > 1:
        return loaded
    return {"train": next(iter(loaded.values()))}


def _from_table(table: Any, label: str, shard_count: int, outline: object) -> Source:
    def read(index: int, advance: Advance) -> Iterator[Row]:
        def load() -> Iterable[Any]:
            return table.shard(shard_count, index) if shard_count > 1 else table

        return dataset_rows(load, f"{label}, shard {index}" if shard_count > 1 else label)

    stamps = [stamp(Path(file["filename"])) for file in getattr(table, "cache_files", ())]
    fingerprint = getattr(table, "_fingerprint", "")  # `datasets` has no public name for it.
    shards: list[Shard] = [partial(read, index) for index in range(shard_count)]
    return Source(label, shards, is_text=False, key=(outline, fingerprint, stamps), outline=outline)


# The text that needs no download


def _python_manual() -> Source:
    text = python_documentation()

    def read(advance: Advance) -> Iterator[Row]:
        return text_pieces([text], name="", end_line=False)

    return Source("Python's manual", [read], is_text=True, key=text, outline="")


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
