"""What a path or name stands for: files in order, or a `datasets` set, by split."""

import glob
import inspect
import logging
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from accel_trainer import (
    BinaryFileError,
    Split,
    UsageError,
    content_key,
    counted,
    named_split,
    read_text,
    reading,
    user_path,
    walk,
)
from accel_trainer.tasks.lm.config import WHAT_DATA_MAY_BE, TextConfig
from accel_trainer.tasks.lm.readers.csv_rows import csv_rows
from accel_trainer.tasks.lm.readers.fields import can_be_read
from accel_trainer.tasks.lm.readers.hub_sets import open_set
from accel_trainer.tasks.lm.readers.json_rows import json_rows
from accel_trainer.tasks.lm.readers.rows import (
    COMPRESSED_SUFFIXES,
    FORMATS,
    Advance,
    Row,
    Selection,
    Source,
    dataset_rows,
    flag_for,
    format_of,
    read_blocks,
    text_pieces,
)

log = logging.getLogger(__name__)

SAVED_SET_MARKERS = ("dataset_dict.json", "state.json")
SAMPLED_CHARACTERS = 8192  # Of a file, to tell whether it is binary.

_ABOUT_THE_DATA = re.compile(r"readme|licen[sc]e|notice|dataset_info", re.IGNORECASE)
_DATA_SUFFIXES = {".txt", ".raw", ".tokens", *FORMATS}
_NAMED_PLAINLY = re.compile(
    r"^(val|valid|validation|test|testing)(?![a-z])|(?<![a-z])(val|valid|validation|dev|test)[\d_-]*(\.|$)"
)
_NOT_IN_TEXT = re.compile(r"[\x01-\x07\x0e-\x1a]")
_HUB_NAME = re.compile(r"[\w-]+/[\w-][\w.-]*")

NO_SELECTION = Selection()


def open_sources(
    written: str | None, flag: str, config: TextConfig, selection: Selection = NO_SELECTION
) -> dict[Split, Source]:
    """`written` is the value of `flag`. Data that has no splits of its own is all `train`."""
    if written is None:
        return {"train": _python_manual()}
    if not written:  # As from a shell variable that is not set. Path would take it for the working folder.
        raise UsageError(f"{flag} is empty. {WHAT_DATA_MAY_BE}")
    path = user_path(written)
    if _is_saved_set(path):
        return open_set(written, flag, config, selection, local=True)

    if path.is_dir():
        files = _usable_files(list(walk(path)), written, config)
    elif path.exists():
        files = [path]
    elif matches := glob.glob(str(path), recursive=True):  # noqa: PTH207 (Path.glob takes no absolute pattern)
        files = _usable_files(_files_in(sorted(map(Path, matches))), written, config)
    elif _can_be_hub_name(written, path):
        return open_set(written, flag, config, selection, local=False)
    else:
        raise UsageError(f"{flag} {written} does not exist. {WHAT_DATA_MAY_BE}")
    if not files:
        raise UsageError(f"{flag} {written} is empty: it holds no text.")
    if selection.needs_all_named:
        by_split = _chosen_splits(files, path, selection) or _by_split(files, path)
        is_whole = path.is_dir() and "train" in by_split and all(_outermost_split(f.relative_to(path)) for f in files)
        by_split = by_split if is_whole or selection.splits else {"train": files}
    else:
        root = path if path.exists() else Path(os.path.commonpath([file.parent for file in files]))
        by_split = _chosen_splits(files, root, selection) or _by_split(files, root)
        if training := [file for file in by_split.get("train", ()) if file.resolve() not in selection.held_out_files]:
            by_split["train"] = training
    return {split: _from_files(written, own, config) for split, own in by_split.items()}


def _is_saved_set(path: Path) -> bool:
    return any((path / name).exists() for name in SAVED_SET_MARKERS) and any(path.rglob("*.arrow"))


def _can_be_hub_name(written: str, path: Path) -> bool:
    """Whether it may be a name on the hub, as opposed to a mistyped path."""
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
    """The files in the order of their paths, each once, without binary and empty files and without a table's README."""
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
    """Whether the file looks binary. Stored runs depend on which of a folder's files this leaves out."""
    try:
        start = next(read_blocks(file, encoding or "latin-1"))[:SAMPLED_CHARACTERS]  # Any byte is Latin-1.
    except BinaryFileError:
        return True
    return len(_NOT_IN_TEXT.findall(start)) > max(2, len(start) // 50)


def _by_split(files: list[Path], root: Path) -> dict[Split, list[Path]]:
    """A file that is named for validation or testing is never trained on."""
    if not root.is_dir():
        return {"train": files}
    splits = {file: _outermost_split(file.relative_to(root)) for file in files}
    if "train" not in splits.values():  # Then test_parser.py, or "A test of faith.txt", is just a name.
        splits = {file: split if _is_plainly_named(file.relative_to(root)) else None for file, split in splits.items()}
    by_split: dict[Split, list[Path]] = {}
    for file, split in splits.items():
        if split is not None or not any(splits.values()) or not _ABOUT_THE_DATA.match(file.name):
            by_split.setdefault(split or "train", []).append(file)
    if held_out := [file.name for file, split in splits.items() if split not in (None, "train")]:
        log.info(
            "%s: %s held out by name, such as %s.", root, counted(len(held_out), "file is", "files are"), held_out[0]
        )
    return by_split


def _is_plainly_named(path: Path) -> bool:
    """Whether it is a file of data, with a part of its path like `test`, `val_clean` or `squad-dev`."""
    is_data = not path.suffix or bool({suffix.lower() for suffix in path.suffixes} & _DATA_SUFFIXES)
    return is_data and any(_NAMED_PLAINLY.search(part.lower()) for part in path.parts if " " not in part)


def _chosen_splits(files: list[Path], root: Path, selection: Selection) -> dict[Split, list[Path]]:
    """The files that are named for the splits that flags choose, as train_sft-00000.parquet is for train_sft."""
    by_split: dict[Split, list[Path]] = {}
    for split, name in selection.splits.items():
        in_a_path = re.compile(rf"(^|/){re.escape(name)}[-./]")
        if named := [file for file in files if root.is_dir() and in_a_path.search(file.relative_to(root).as_posix())]:
            by_split[split] = named
        elif selection.required:
            raise UsageError(f"{flag_for(split)} {name}: {root} is not a folder with files of that name.")
    if not by_split:
        return {}

    others = [file for file in files if not any(file in named for named in by_split.values())]
    if "train" not in by_split and (training := _by_split(others, root).get("train")):
        by_split = {"train": training, **by_split}
        others = [file for file in others if file not in training]
    if others:
        log.warning("%s: %d file(s) of other splits are not used; the first is %s.", root, len(others), others[0].name)
    return by_split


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
    versions = {file: _version(file) for file in files}

    def read(file: Path, advance: Advance) -> Iterator[Row]:
        _require_unchanged(file, versions[file])
        yield from _file_rows(file, config, advance, is_last=file == files[-1])
        _require_unchanged(file, versions[file])

    content = list(versions.items()) if config.stream else content_key(files)  # A stream is too large to read first.
    return Source(
        name,
        shards=[partial(read, file) for file in files],
        is_text=_format(files[0], config) == "text",
        key=(content, config.format, config.encoding),
        size=sum(sizes),
        outline=sizes,
        files=tuple(file.resolve() for file in files),
    )


def _version(file: Path) -> tuple[int, int]:
    with reading(file):
        status = file.stat()
    return status.st_size, status.st_mtime_ns


def _require_unchanged(file: Path, version: tuple[int, int]) -> None:
    if _version(file) != version:
        raise UsageError(f"{file} has changed since the run began. Put it back as it was, or begin another run.")


def _file_rows(file: Path, config: TextConfig, advance: Advance, *, is_last: bool) -> Iterator[Row]:
    file_format = _format(file, config)
    if file_format == "parquet":
        return _parquet_rows(file, advance)
    blocks = read_blocks(file, config.encoding, advance)
    is_row = partial(can_be_read, config)
    if file_format == "json":
        return json_rows(blocks, file, is_row)
    if file_format == "csv":
        return csv_rows(blocks, file, is_row)
    return text_pieces(blocks, str(file), end_line=not is_last)


def _parquet_rows(file: Path, advance: Advance) -> Iterator[Row]:
    import datasets

    load = partial(datasets.load_dataset, "parquet", data_files=glob.escape(str(file)), split="train", streaming=True)
    yield from dataset_rows(load, str(file))
    advance(file.stat().st_size)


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
