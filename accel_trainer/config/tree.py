"""Settings as nested dictionaries: checking, merging, comparing and naming them."""

import dataclasses
import difflib
import functools
import hashlib
import json
import math
import os
import re
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from accel_trainer.config.schema import Config
from accel_trainer.errors import UsageError

ConfigT = TypeVar("ConfigT", bound=Config)
Tree = dict[str, Any]

#: Settings that say where and how a run executes, and not what it computes.
OPERATIONAL = (
    *("out", "micro_batch_size", "compile", "parallel", "device", "threads", "workers", "deterministic"),
    *("time_limit", "timeout", "trust_code", "debug", "profile", "activation_checkpointing"),
    *("sample", "checkpoint", "log", "wandb"),
)


def to_tree(config: Config) -> Tree:
    """The settings as JSON values, with absolute paths."""
    flat = flatten(json.loads(json.dumps(dataclasses.asdict(config), default=str)))
    return nest({key: _absolute(value) if key in config.paths else value for key, value in flat.items()})


def _absolute(path: str | None) -> str | None:
    """What is neither a file nor a pattern stays as it is, since it may be a name on a hub."""
    local = path and (os.path.lexists(Path(path).expanduser()) or re.search(r"[*?[]", path))
    return str(Path(path).expanduser().absolute()) if path and local else path


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Tree:
    flat: Tree = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) and value else {prefix + key: value}
    return flat


def nest(flat: Mapping[str, Any]) -> Tree:
    tree: Tree = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        functools.reduce(lambda node, section: node.setdefault(section, {}), sections, tree)[name] = value
    return tree


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """`was -> is` for each changed value. A key that only one side has, as between versions, is no change."""
    old, new = (flatten(json.loads(json.dumps(tree, default=str))) for tree in (before, now))
    return {key: f"{old[key]} -> {value}" for key, value in new.items() if key in old and old[key] != value}


def defining(tree: Mapping[str, Any]) -> Tree:
    return {key: value for key, value in tree.items() if key not in OPERATIONAL}


def run_folder(task_name: str, config: Config) -> Path:
    if config.out:
        return Path(config.out).expanduser()
    # Only what differs from the defaults counts, so that a flag added by a later version does not rename old runs.
    defaults = flatten(to_tree(type(config)()))
    chosen = {key: value for key, value in flatten(defining(to_tree(config))).items() if defaults.get(key) != value}
    return Path("runs") / f"{task_name}-{hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:8]}"


def check(config: Config) -> None:
    """Raise UsageError unless every setting has its type and lies in its range."""
    updated(config, {})
    config.check()


def updated(config: ConfigT, changes: Mapping[str, Any], source: Path | str | None = None) -> ConfigT:
    """A copy of `config` with `changes`, which came from the file or function `source`."""
    tree = dataclasses.asdict(config)
    _merge(type(config), tree, changes, source)
    for key, value in flatten(tree).items():
        if isinstance(value, float) and not math.isfinite(value):
            raise UsageError(f"{_place(key, source)} is {value}; expected a finite number.")
    try:
        kind: type = type(config)
        return _adapter(kind).validate_json(json.dumps(tree, default=str), strict=True)
    except pydantic.ValidationError as error:
        first, known = error.errors()[0], flatten(tree)
        key = next((key for key in known if f"{'.'.join(map(str, first['loc']))}.".startswith(f"{key}.")), "settings")
        reason = first["msg"].replace("Input should", "it should")
        raise UsageError(f"{_place(key, source)} is {known.get(key)!r}; {reason}.") from None


@functools.cache
def _adapter(kind: type) -> "pydantic.TypeAdapter[Any]":
    return pydantic.TypeAdapter(kind)


def _merge(kind: type, tree: Tree, changes: Mapping[str, Any], source: Path | str | None) -> None:
    known = flatten(tree)
    sections = {name for name, hint in typing.get_type_hints(kind).items() if dataclasses.is_dataclass(hint)}
    for written, value in flatten(changes).items():
        key = written.replace("-", "_")
        if key in known:
            section, _, name = key.rpartition(".")
            functools.reduce(dict.__getitem__, section.split(".") if section else [], tree)[name] = value
        elif key in sections and value != {}:
            example = next(name for name in known if name.startswith(f"{key}."))
            raise UsageError(f"{source}: '{written}' is a section, not a setting. Write {example} = ...")
        elif key not in sections:
            raise UsageError(f"{source}: unknown setting '{written}'.{suggestion(key, list(known))}")


def suggestion(word: str, choices: list[str]) -> str:
    """` Did you mean ...?`, for a misspelling or a right name in the wrong section."""
    leaf = word.rpartition(".")[2].lstrip("-")
    moved = [choice for choice in choices if choice.rpartition(".")[2].lstrip("-") == leaf]
    close = moved[:3] or difflib.get_close_matches(word, choices, n=1, cutoff=0.8)
    close = close or difflib.get_close_matches(word, choices, n=2, cutoff=0.5)
    return f" Did you mean {' or '.join(close)}?" if close else ""


def _place(key: str, source: Path | str | None) -> str:
    return f"{source}: {key}" if source else flag(key)
