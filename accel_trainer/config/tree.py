"""Settings as nested dictionaries, and by dotted name."""

import dataclasses
import json
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from accel_trainer.config.schema import Config
from accel_trainer.config.secrets import masked
from accel_trainer.io.files import user_path

Tree = dict[str, Any]


def to_tree(config: Config) -> Tree:
    """The settings as JSON values, with absolute paths and no secrets."""
    settings = flatten(_as_json(dataclasses.asdict(config)))
    for key in config.paths:
        if written := settings.get(key):
            settings[key] = list(map(_absolute, written)) if isinstance(written, list) else _absolute(written)
    return nest(settings)


def deciding_settings(config: Config) -> Tree:
    """The settings that decide a run's result, as far as this command gives them."""
    tree = to_tree(config)
    left_open = [key for key in config.left_to_the_task if flatten(tree)[key] is None]
    return without(tree, (*config.operational, *left_open))


def _as_json(tree: Mapping[str, Any]) -> Tree:
    return masked(json.loads(json.dumps(tree, default=str)))


def _absolute(written: str) -> str:
    """What is neither a file nor a pattern stays as it is, since it may be a name on a hub."""
    path = user_path(written)
    is_local = os.path.lexists(path) or ("://" not in written and re.search(r"[*?[]", written))
    return str(path.absolute()) if is_local else written


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Tree:
    flat: Tree = {}
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def nest(flat: Mapping[str, Any]) -> Tree:
    tree: Tree = {}
    for key, value in flat.items():
        assign(tree, key, value)
    return tree


def assign(tree: Tree, dotted_name: str, value: Any) -> None:
    *sections, name = dotted_name.split(".")
    for section in sections:
        tree = tree.setdefault(section, {})
    tree[name] = value


def without(tree: Mapping[str, Any], names: Collection[str]) -> Tree:
    """`names` are settings or whole sections, by dotted name."""
    kept = {key: value for key, value in tree.items() if key not in names}
    for section, dot, inner in (name.partition(".") for name in names):
        if dot and isinstance(kept.get(section), Mapping):
            kept[section] = without(kept[section], [inner])
    return kept


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """`was -> is` for each changed value. A key that only one side has, as between versions, is no change."""
    old = flatten(_as_json(before))
    new = flatten(_as_json(now))
    return {key: f"{old[key]} -> {value}" for key, value in new.items() if key in old and old[key] != value}
