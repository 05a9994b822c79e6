"""A recipe's command line. Defaults < a preset < the run named by --init-from < a --config file of its own < flags."""

import ast
import dataclasses
import functools
import itertools
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import tyro

from accel_trainer.config.arguments import complaints_as_errors, help_style, parse_known
from accel_trainer.config.files import find_preset, is_a_preset, read_settings
from accel_trainer.config.help import common_help
from accel_trainer.config.other_names import refuse_other_flags
from accel_trainer.config.schema import Config
from accel_trainer.config.tree import flag, flatten, to_tree
from accel_trainer.config.validation import ConfigT, check, suggestion, updated
from accel_trainer.errors import UsageError
from accel_trainer.io.files import read_json, user_path
from accel_trainer.io.text import printable

HELP_FLAGS = ("-h", "--help")


@dataclasses.dataclass
class _ConfigFlag:
    config: str = ""


def parse(kind: type[ConfigT], argv: Sequence[str], prog: str | None = None, stored: Path | None = None) -> ConfigT:
    """The settings that `argv` asks for. `stored` is a config.json to start from in place of the defaults."""
    wants_help = any(word in HELP_FLAGS for word in argv)
    argv = [word for word in argv if word not in HELP_FLAGS]
    files = [] if stored is None else [stored]
    if any(word.partition("=")[0] == "--config" for word in argv):
        if argv[-1] == "--config":
            raise UsageError("--config needs a value: a preset's name, a TOML file or a run's config.json.")
        preset, argv = parse_known(_ConfigFlag, argv, prog)
        files.append(find_preset(preset.config))

    refuse_other_flags(argv, flatten(dataclasses.asdict(kind())))

    def resolve(defaults: ConfigT, inherited: Mapping[str, Any]) -> ConfigT:
        config = updated(defaults, inherited)
        for path in files:
            config = updated(config, read_settings(path), path)
            if inherited and record:
                config = updated(config, _kept_despite(path, inherited, record))
        untrusting = dataclasses.replace(config, trust_code=False)  # Only the command line can give that.
        return _apply_flags(untrusting, argv, prog)

    # Defaults can depend on the settings, which are then resolved again on top of the new defaults.
    config = resolve(kind(), {})
    record = _record_to_inherit_from(config) if config.init_from and stored is None else None
    inherited = {} if record is None else _inherited(config, record)
    if inherited:
        unsuited = resolve(kind(), inherited).not_inherited(inherited)
        inherited = {key: value for key, value in inherited.items() if key not in unsuited}
        config = resolve(kind(), inherited)
    of_any_task = {"eval.mode": "max"} if config.eval.metric_seems_a_score else {}
    if suited := of_any_task | config.suited_defaults():
        config = resolve(updated(kind(), suited), inherited)
    if wants_help:
        _show_help(config, prog, for_training=stored is None)
    check(config)
    _require_consent_to_code(config, argv)
    _warn_of_replaced_values(config, argv)
    return _with_trusted_functions(config, argv, is_a_stored_run=stored is not None)


def _show_help(config: Config, prog: str | None, for_training: bool) -> NoReturn:
    """The settings that the rest of the command line gives are shown as the defaults."""
    settings = flatten(dataclasses.asdict(config))
    implied = {key: value for key, value in config.implied_settings().items() if settings[key] is None}
    config = updated(config, implied)
    if for_training:
        print(common_help(config, prog), flush=True)
    _apply_flags(config, ["--help"], prog)
    sys.exit()


def _warn_of_replaced_values(config: Config, argv: Sequence[str]) -> None:
    """A later flag overrides an earlier. For files and lists, people expect the two to add up."""
    words = _as_tyro_spells_them(argv, config)
    for key, value in flatten(dataclasses.asdict(config)).items():
        given = list(dict.fromkeys(after for word, after in itertools.pairwise(words) if word == flag(key)))
        if len(given) > 1 and (key in config.paths or isinstance(value, tuple)):
            remedy = "List them after one flag" if _takes_several(config, key) else "Name a folder or a pattern"
            message = f"warning: {flag(key)} is given more than once ({', '.join(given)}), and only the last is used."
            print(printable(f"{message} {remedy}, to use them all."), file=sys.stderr)


def _takes_several(config: Config, key: str) -> bool:
    *sections, name = key.split(".")
    section = functools.reduce(getattr, sections, config)
    annotation = next(field.type for field in dataclasses.fields(section) if field.name == name)
    return isinstance(getattr(section, name), tuple) or "tuple[" in str(annotation)


def _require_consent_to_code(config: Config, argv: Sequence[str]) -> None:
    """A factory is trusted if it is the task's own default, or the user has typed it."""
    if config.trust_code:
        return
    settings = flatten(dataclasses.asdict(config))
    defaults = flatten(dataclasses.asdict(type(config)()))
    typed = list(itertools.pairwise(_as_tyro_spells_them(argv, config)))
    for key in config.factories:
        name = settings.get(key)
        if ":" in str(name) and name != defaults.get(key) and (flag(key), name) not in typed:
            raise UsageError(
                f"The stored settings name the model {name!r}, and building it runs that code. "
                f"If you trust it, add --trust-code or give the same {flag(key)} yourself."
            )


def _with_trusted_functions(config: ConfigT, argv: Sequence[str], is_a_stored_run: bool) -> ConfigT:
    """A stored run predicts and exports without its `scoring_code`, so there it is left out and not refused."""
    typed = _as_tyro_spells_them(argv, config)
    for key in config.scoring_code:
        functions = [name for name in getattr(config, key) if ":" in name]
        if not functions or config.trust_code or flag(key) in typed:
            continue
        if not is_a_stored_run:
            raise UsageError(
                f"A file of settings names the function {functions[0]!r}, which would be run. "
                f"If you trust it, add --trust-code or give {flag(key)} yourself."
            )
        config = updated(config, {key: ()})
    return config


def _inherited(asked: Config, record: Path) -> dict[str, Any]:
    given, defaults = (flatten(to_tree(each)) for each in (asked, type(asked)()))
    settings = flatten(read_settings(record))
    names = [*asked.inherited]
    for deciding, together in asked.inherited_unless.items():
        if all(
            given[key] == defaults[key] or _keeps(given[key], settings.get(key), key in asked.paths) for key in deciding
        ):
            names += [*deciding, *together]
    inherited = {key: value for key, value in settings.items() if key in names or key.partition(".")[0] in names}
    updated(type(asked)(), inherited, record)  # So that a fault in them is named with its file.
    return inherited


def _keeps(given: Any, earlier: Any, is_a_path: bool) -> bool:
    """Whether a setting is the earlier stage's, or a list of paths that has its paths and more."""
    earlier_paths = earlier if isinstance(earlier, list) else [earlier]
    return given == earlier or (is_a_path and isinstance(given, list) and all(each in given for each in earlier_paths))


def _kept_despite(file: Path, inherited: Mapping[str, Any], record: Path) -> Mapping[str, Any]:
    """A preset undoes nothing that is inherited. A file that the earlier stage had too does not undo its flags."""
    if is_a_preset(file):
        return inherited
    command = read_json(record).get("environment", {}).get("command", [])
    words = {part for word in command for part in word.split("=", 1)}
    if file.name not in {Path(word).name for word in words}:
        return {}
    flags = {word.replace("_", "-").replace("no-", "") for word in words}
    return {key: value for key, value in inherited.items() if flag(key) in flags}


def _record_to_inherit_from(asked: Config) -> Path | None:
    """The stage's own record comes first: the run that it began from may have been moved or deleted since."""
    if asked.out:
        own = user_path(asked.out)
        if any(own.glob("checkpoints/step-*")) and (own / "config.json").is_file():
            return own / "config.json"
    earlier = user_path(str(asked.init_from)) / "config.json"
    return earlier if earlier.is_file() else None


def _apply_flags(config: ConfigT, argv: Sequence[str], prog: str | None) -> ConfigT:
    words = _as_tyro_spells_them(argv, config)
    # Reading the flags' comments from the source takes longer than all the rest, and only --help shows them.
    options = () if "--help" in words else (tyro.conf.HelptextFromCommentsOff,)
    with complaints_as_errors():
        return tyro.cli(
            type(config), args=words, default=config, prog=prog, description="", config=(*options, *help_style(words))
        )


def _as_tyro_spells_them(argv: Sequence[str], config: Config) -> list[str]:
    """tyro knows --debug and --no-debug; people also write --debug=false and --debug true."""
    settings = {flag(key): value for key, value in flatten(dataclasses.asdict(config)).items()}
    open_switches = {flag(key) for key in config.left_to_the_task}  # tyro wants a value for these.
    switches = {name for name, value in settings.items() if isinstance(value, bool)} | open_switches
    negations = {name: _negated(name) for name in switches}

    words: list[str] = []
    for word in argv:
        if word.startswith("--"):
            written, equals, value = word.partition("=")
            name = written.replace("_", "-")
            if name not in (*settings, *negations.values(), "--help"):
                hint = suggestion(name, [*settings, "--config"]) or " --help lists the flags."
                raise UsageError(f"Unknown flag {name}.{hint}")
            words.append(name)
            if not equals:
                continue
        else:
            value = word

        is_for_a_list = word.startswith("--") and isinstance(settings.get(words[-1]), tuple)
        if is_for_a_list and (items := _listed_items(value)) is not None:
            words += items
        elif words and words[-1] in negations and value.lower() in ("true", "false"):
            switch = words.pop()
            words.append(switch if value.lower() == "true" else negations[switch])
        else:
            words.append(value)

    with_values = {name: [name, "True"] for name in open_switches}
    with_values |= {negations[name]: [name, "False"] for name in open_switches}
    return [part for word in words for part in with_values.get(word, [word])]


def _listed_items(value: str) -> list[str] | None:
    """`wandb agent` writes a list as Python does: --optim.betas=[0.9, 0.95]. As a word of its own it could be text."""
    if not (value.startswith("[") and value.endswith("]")):
        return None
    try:
        items = ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return [str(item) for item in items] if isinstance(items, list) else None


def _negated(switch: str) -> str:
    """--data.pack gives --data.no-pack."""
    section, dot, name = switch.removeprefix("--").rpartition(".")
    return f"--{section}{dot}no-{name}"
