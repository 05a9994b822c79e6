"""The start of a recipe's --help: the flags that most runs need, with the values that would apply."""

import dataclasses
import sys
import textwrap
from pathlib import Path

from accel_trainer.config.schema import Config
from accel_trainer.config.tree import flag, flatten
from accel_trainer.io.display import WIDTH
from accel_trainer.io.text import printable

FLAG_COLUMNS = 26
CONFIG_MEANING = "a preset's name, a TOML file or a run's config.json; flags override it"


def common_help(config: Config, prog: str | None) -> str:
    settings = flatten(dataclasses.asdict(config))
    lines = [
        f"usage: {prog or Path(sys.argv[0]).name} [FLAGS]",
        "",
        "The flags that most runs need. In brackets are the values that apply, given your other flags.",
        "",
    ]
    for key, meaning in config.common_flags.items():
        value = settings[key]
        is_unset = value is None or value is False or value == ()
        lines.append(_entry(flag(key), meaning if is_unset else f"{meaning} [{_as_typed(value)}]"))
    lines.append(_entry("--config", CONFIG_MEANING))
    return printable("\n".join([*lines, "", "All flags follow.", ""]))


def _entry(name: str, meaning: str) -> str:
    return textwrap.fill(
        meaning,
        WIDTH,
        initial_indent=f"  {name} ".ljust(FLAG_COLUMNS),
        subsequent_indent=" " * FLAG_COLUMNS,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _as_typed(value: object) -> str:
    if isinstance(value, tuple):
        return " ".join(map(_as_typed, value))
    return f"{value:g}" if isinstance(value, float) else str(value)
