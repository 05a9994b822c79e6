"""Changing settings and checking them, with messages that name the flag or the file."""

import dataclasses
import difflib
import functools
import json
import math
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from accel_trainer.config.schema import Config
from accel_trainer.config.secrets import lacking_their_secrets, secrets_among
from accel_trainer.config.tree import Tree, assign, flag, flatten
from accel_trainer.errors import UsageError

ConfigT = TypeVar("ConfigT", bound=Config)
#: The file or function that changes came from. None means flags.
Source = Path | str | None


def check(config: Config) -> None:
    """Raise UsageError unless every setting has its type and lies in its range."""
    updated(config, {})
    config.check()


def given_secrets(config: Config) -> dict[str, str]:
    """The secrets among the settings, by dotted name.

    A run's config.json has none, so they are asked for where that was the source.
    """
    settings = flatten(dataclasses.asdict(config))
    if lacking := lacking_their_secrets(settings):
        raise UsageError(f"A run does not store secrets. Give {' and '.join(map(flag, lacking))} again.")
    return secrets_among(settings)


def updated(config: ConfigT, changes: Mapping[str, Any], source: Source = None) -> ConfigT:
    """A copy of `config` with `changes`, which may be nested or have dotted names."""
    kind: type = type(config)
    tree = dataclasses.asdict(config)
    _merge(kind, tree, changes, source)
    settings = flatten(tree)
    for key, value in settings.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise UsageError(f"{_place(key, source)} is {value}; expected a finite number.")
    try:
        return _adapter(kind).validate_json(json.dumps(tree, default=str), strict=True)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        location = "".join(f"{step}." for step in first["loc"])  # It may go on into a tuple or a union.
        key = next((key for key in settings if location.startswith(f"{key}.")), "settings")
        reason = first["msg"].replace("Input should", "it should")
        raise UsageError(f"{_place(key, source)} is {settings.get(key)!r}; {reason}.") from None


@functools.cache
def _adapter(kind: type) -> "pydantic.TypeAdapter[Any]":
    return pydantic.TypeAdapter(kind)


def _merge(kind: type, tree: Tree, changes: Mapping[str, Any], source: Source) -> None:
    known = list(flatten(tree))
    sections = {name for name, hint in typing.get_type_hints(kind).items() if dataclasses.is_dataclass(hint)}
    for written, value in flatten(changes).items():
        key = written.replace("-", "_")
        if key in known:
            assign(tree, key, value)
        elif key not in sections:
            raise UsageError(f"{source}: unknown setting '{written}'.{suggestion(key, known)}")
        elif value != {}:
            example = next(name for name in known if name.startswith(f"{key}."))
            raise UsageError(f"{source}: '{written}' is a section, not a setting. Write {example} = ...")


def suggestion(word: str, choices: list[str]) -> str:
    """` Did you mean ...?`, for a misspelling or a right name in the wrong section."""
    in_other_sections = [choice for choice in choices if _last_part(choice) == _last_part(word)]
    close = (
        in_other_sections[:3]
        or difflib.get_close_matches(word, choices, n=1, cutoff=0.8)
        or difflib.get_close_matches(word, choices, n=2, cutoff=0.5)
    )
    return f" Did you mean {' or '.join(close)}?" if close else ""


def _last_part(name: str) -> str:
    return name.rpartition(".")[2].lstrip("-")


def _place(key: str, source: Source) -> str:
    return f"{source}: {key}" if source else flag(key)
