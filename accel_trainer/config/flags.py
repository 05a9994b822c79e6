"""The command line. Defaults < the run named by --init-from < the --config file < flags."""

import contextlib
import dataclasses
import io
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path

import tyro

from accel_trainer.config.tree import ConfigT, Tree, check, flag, flatten, suggestion, updated
from accel_trainer.errors import UsageError
from accel_trainer.io.files import read_json
from accel_trainer.io.text import read_text

MAX_CONFIG_BYTES = 2**20
MAX_CONFIG_DEPTH = 8

#: The keys of a run's config.json that describe that run and are not settings for another.
RECORDED = ("task", "resolved", "environment", "out", "time_limit", "trust_code", "profile")


def parse(kind: type[ConfigT], argv: Sequence[str], prog: str | None = None, stored: Path | None = None) -> ConfigT:
    """The settings that `argv` asks for. `stored` is a config.json to start from in place of the defaults."""
    argv = list(argv)
    preset = take_option(argv, "--config")
    files = [path for path in (stored, None if preset is None else find_preset(preset)) if path is not None]

    def resolve(config: ConfigT) -> ConfigT:
        for path in files:
            config = updated(config, read_settings(path), path)
        return _apply_flags(dataclasses.replace(config, trust_code=False), argv, prog)

    defaults = kind()
    config = resolve(defaults)
    if config.init_from and stored is None:
        config = resolve(defaults := _inherit(defaults, config))
    if suited := config.suited_defaults():
        config = resolve(updated(defaults, suited))
    check(config)

    name = getattr(getattr(config, "model", None), "name", "")
    own_default = getattr(getattr(kind(), "model", None), "name", "")
    if ":" in name and name not in (own_default, take_option(argv, "--model.name")) and not config.trust_code:
        raise UsageError(
            f"The stored settings name the model {name!r}, and building it runs that code. "
            "If you trust it, add --trust-code or give the same --model.name yourself."
        )
    return config


def find_preset(name: str) -> Path:
    """A file, or the name of a preset that comes with the package."""
    package, path = Path(__file__).parent.parent, Path(name).expanduser()
    folder = package / "presets" if (package / "presets").exists() else package.parent / "recipes/configs"
    presets = {file.stem: file for file in sorted(folder.glob("*.toml"))}
    # The checkout's path for a preset also works where there is no checkout.
    if path.is_file() or path.parent not in (Path(), Path("recipes/configs")) or path.suffix not in ("", ".toml"):
        return path
    if path.stem not in presets:
        raise UsageError(f"--config {name} does not exist. Give a file, or a preset: {', '.join(presets)}.")
    return presets[path.stem]


def take_option(argv: list[str], name: str) -> str | None:
    """Remove `name VALUE` or `name=VALUE` from `argv`, and return the last value."""
    value = None
    while found := [i for i, word in enumerate(argv) if word.partition("=")[0] == name]:
        word = argv.pop(found[0])
        if "=" not in word and found[0] == len(argv):
            raise UsageError(f"{name} needs a value.")
        value = word.partition("=")[2] if "=" in word else argv.pop(found[0])
    return value


def read_settings(path: Path) -> Tree:
    """A TOML preset, or a run's config.json."""
    if path.suffix.lower() == ".json":
        tree = read_json(path, MAX_CONFIG_BYTES)
        tree = {key: value for key, value in tree.items() if key not in RECORDED} if "resolved" in tree else tree
    else:
        try:
            tree = tomllib.loads(read_text(path, limit=MAX_CONFIG_BYTES))
        except ValueError as error:
            raise UsageError(f"{path} is not valid TOML: {error}.") from None
        except RecursionError:
            raise UsageError(f"{path} is nested too deeply.") from None
    level: list[object] = [tree]
    for _ in range(MAX_CONFIG_DEPTH + 1):
        containers = (
            node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list)
        )
        level = [item for container in containers for item in container]
    if level:
        raise UsageError(f"{path} is nested more than {MAX_CONFIG_DEPTH} levels deep.")
    return tree


def _inherit(defaults: ConfigT, asked: ConfigT) -> ConfigT:
    # The stage's own record comes first: the run that it began from may have been moved or deleted since.
    begun = bool(asked.out) and any(Path(str(asked.out)).expanduser().glob("checkpoints/step-*"))
    folders = [Path(folder).expanduser() for folder in (asked.out if begun else None, asked.init_from) if folder]
    for path in (folder / "config.json" for folder in folders):
        if path.is_file():
            settings = flatten(read_settings(path))
            wanted = {k: v for k, v in settings.items() if k in asked.inherited or k.split(".")[0] in asked.inherited}
            return updated(defaults, wanted, path)
    return defaults


def _apply_flags(config: ConfigT, argv: list[str], prog: str | None) -> ConfigT:
    settings = {flag(key): value for key, value in flatten(dataclasses.asdict(config)).items()}
    switches = {name: re.sub(r"^(--(?:.*\.)?)", r"\1no-", name) for name, v in settings.items() if isinstance(v, bool)}
    words: list[str] = []
    for word in argv:
        name, equals, value = word.partition("=")
        if not name.startswith("--"):
            name, equals, value = "", "", word
        elif (name := name.replace("_", "-")) not in (*settings, *switches.values(), "--help"):
            hint = suggestion(name, [*settings, "--config"]) or " --help lists the flags."
            raise UsageError(f"Unknown flag {name}.{hint}")
        words += [name] * bool(name) + [value] * (not name or bool(equals))
        # tyro knows --debug and --no-debug; people also write --debug=false and --debug true.
        if len(words) > 1 and words[-2] in switches and words[-1].lower() in ("true", "false"):
            words[-2:] = [words[-2] if words[-1].lower() == "true" else switches[words[-2]]]

    description = "--config takes a preset's name, a TOML file or a run's config.json. Flags override it."
    with contextlib.redirect_stderr(io.StringIO()) as complaint:
        try:
            return tyro.cli(type(config), args=words, default=config, prog=prog, description=description)
        except SystemExit as error:
            if not error.code:
                raise
    raise UsageError(re.sub(r"\x1b\[[\d;]*m", "", "\n" + complaint.getvalue().strip()))
