"""Settings in files: presets, TOML, and a run's config.json."""

import re
import tomllib
from pathlib import Path

from accel_trainer.config.tree import Tree, without
from accel_trainer.errors import UsageError
from accel_trainer.io.files import read_json, user_path
from accel_trainer.io.text import read_text

MAX_CONFIG_BYTES = 2**20
MAX_CONFIG_DEPTH = 8
MAX_PARTS_OF_A_KEY = 200

#: The keys of a run's config.json that describe that run and are not settings for another.
RECORDED: tuple[str, ...] = (
    "task",
    "resolved",
    "environment",
    "out",
    "time_limit",
    "trust_code",
    "profile",
    "checkpoint.mirror",
)
RECORDED += ("accept_changes", "wandb.examples")  # Each is the user's word for that run alone.
PRESETS_IN_CHECKOUT = Path("recipes/configs")

_STRING_OR_COMMENT = re.compile(r""""(?:[^"\\\n]|\\.)*"?|'[^'\n]*'?|#.*""")


def find_preset(name: str) -> Path:
    """A file, or the name of a preset that comes with the package."""
    path = user_path(name)
    # The checkout's path for a preset also works where there is no checkout.
    may_be_a_preset = path.parent in (Path(), PRESETS_IN_CHECKOUT) and path.suffix in ("", ".toml")
    if path.is_file() or not may_be_a_preset:
        return path
    presets = {file.stem: file for file in sorted(_presets_folder().glob("*.toml"))}
    if path.stem not in presets:
        raise UsageError(f"--config {name} does not exist. Give a file, or a preset: {', '.join(presets)}.")
    return presets[path.stem]


def is_a_preset(file: Path) -> bool:
    return file.resolve().parent == _presets_folder().resolve()


def _presets_folder() -> Path:
    package = Path(__file__).parent.parent
    in_wheel = package / "presets"
    return in_wheel if in_wheel.exists() else package.parent / PRESETS_IN_CHECKOUT


def read_settings(path: Path) -> Tree:
    """A TOML preset, or a run's config.json."""
    if path.suffix.lower() == ".json":
        tree = read_json(path, MAX_CONFIG_BYTES)
        if "resolved" in tree:
            tree = without(tree, RECORDED)
    else:
        tree = _read_toml(path)
    if _is_deeper_than(MAX_CONFIG_DEPTH, tree):
        raise UsageError(f"{path} is nested more than {MAX_CONFIG_DEPTH} levels deep.")
    return tree


def _read_toml(path: Path) -> Tree:
    text = read_text(path, limit=MAX_CONFIG_BYTES)
    # tomllib's time and memory grow with the square of the parts in a dotted key.
    keys_and_values = re.split(r"[,=\n]", _STRING_OR_COMMENT.sub("", text))
    if any(piece.count(".") > MAX_PARTS_OF_A_KEY for piece in keys_and_values):
        raise UsageError(f"{path} is nested too deeply.")
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply.") from None


def _is_deeper_than(levels: int, value: object) -> bool:
    if levels < 0:
        return True
    if isinstance(value, dict):
        value = list(value.values())
    return isinstance(value, list) and any(_is_deeper_than(levels - 1, item) for item in value)
