"""What W&B is given without --wandb.examples: numbers and fixed choices, and no text of the user's."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from accel_trainer.config.schema import Config
from accel_trainer.config.tree import flatten, nest, to_tree
from accel_trainer.task import Highlights

#: Texts that are the trainer's own, or were written for W&B.
SENT_SETTINGS = re.compile(r"task|eval\.metric|(resolved|wandb)\..*|environment\.(?!command|folder).*")
SENT_TEXTS = ("event", "status", "task")
_SPAN = re.compile(r"[\d.]+(ep|%)|([\d.]+[dhms])+")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def public_settings(record: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """What W&B may have of config.json. Paths, prompts, names of columns and the command line are left out."""
    defaults = flatten(to_tree(type(config)()))
    choices = set(_choices_of(config))

    def is_public(key: str, value: Any) -> bool:
        if isinstance(value, list):
            return all(is_public(key, each) for each in value)
        if not isinstance(value, str):
            return not isinstance(value, Mapping)
        if key == "model.name" and _HUB_NAME.fullmatch(value):
            return not Path(value).exists()
        return (key, value) in choices or bool(_SPAN.fullmatch(value))

    settings = flatten(record).items()
    is_usual = {key for key, value in settings if value == defaults.get(key) and key not in config.paths}
    return nest(
        {
            key: value
            for key, value in settings
            if key in is_usual or SENT_SETTINGS.fullmatch(key) or is_public(key, value)
        }
    )


def _choices_of(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that a setting's type allows by name, with that setting's dotted name."""
    try:
        types = get_type_hints(type(section))
    except NameError:  # A class within a function may name types that only that function knows.
        types = {}
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            yield from _choices_of(value, f"{prefix}{field.name}.")
        for kind in (types.get(field.name), *get_args(types.get(field.name))):
            if get_origin(kind) is Literal:
                yield from ((prefix + field.name, choice) for choice in get_args(kind))


def public_values(values: Mapping[str, Any], highlights: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers in a row or a summary, but for those that are named after a class or a corpus."""
    has_named_parts = highlights["breakdown"] != Highlights().breakdown

    def is_public(name: str, value: Any) -> bool:
        part = name.split("/", 2)[2:]
        if has_named_parts and part and not part[0].isdecimal():
            return False
        return isinstance(value, int | float | None) or name in (*SENT_TEXTS, "usage")

    return {name: value for name, value in values.items() if is_public(name, value)}
