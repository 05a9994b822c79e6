"""The command line. Heavy libraries load only after the flags have been read."""

import atexit
import functools
import gc
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from accel_trainer.api.recipes import RECIPES, Recipe
from accel_trainer.config.secrets import masked_text
from accel_trainer.errors import INTERRUPTED_STATUS, RunError, UsageError
from accel_trainer.io.display import width_of, wrapped
from accel_trainer.io.text import printable
from accel_trainer.runtime.launch import launcher

RUN_COMMANDS = ("evaluate", "predict", "generate", "export", "report", "verify")
RECIPE_COMMANDS = ("inspect", "plan", "sweep")
SUBCOMMANDS = (*RECIPE_COMMANDS, *RUN_COMMANDS)
COMMANDS = (*RECIPES, *SUBCOMMANDS, "backtest")
HELP_FLAGS = ("-h", "--help")
#: After so many words the task is known, and --help lists its flags.
WORDS_BEFORE_OWN_HELP = dict.fromkeys(("evaluate", "predict", "generate", "export", *RECIPE_COMMANDS), 2) | {
    "backtest": 1
}

HELP = """\
usage: accel-trainer COMMAND ...

Train. The same command again resumes the run.
  lm [FLAGS]                 a causal language model
  detection [FLAGS]          an object detector
  traffic [FLAGS]            a traffic forecaster
  sweep RECIPE [FLAGS]       one run for each combination of --try optim.lr=1e-4,3e-4 ..., ranked
  backtest [FLAGS]           the forecaster at --folds N rolling origins, scored after each

Before training
  inspect RECIPE [FLAGS]     show what a run would read: --examples N, --to DIR (pictures), --json
  plan RECIPE [FLAGS]        tell whether a run would fit: --gpus N, --gpu h100 (or GiB), --json

After training
  evaluate RUN [FLAGS]       score a run's best weights; with --data.path, on other data
  predict RUN INPUT [FLAGS]  continue a prompt or chat, find objects in images or video, or forecast
  generate RUN [FLAGS]       answer each prompt of --data.path FILE, into --to OUT.jsonl
  export RUN --to DIR        write a language model for transformers, or another model as ONNX
  report RUN...              rebuild a run's report.html, or compare several runs (--to FILE)
  verify RUN                 check every checkpoint against its checksums

RUN is a run folder or, except for `report`, its best/, last/ or one of its checkpoints.
`inspect` takes a run too. `evaluate`, `predict` and `generate` also take a pretrained model or a peft adapter.
For the flags: `accel-trainer lm --help`, `predict RUN --help`, `generate RUN --help` and `export RUN --help`.
`accel-trainer --version` prints the version."""
OWN_TASK_HELP = f"""\
With flags alone this script trains. Its first word may also be one of accel-trainer's commands:
  {", ".join(SUBCOMMANDS)}
"""


def main(argv: Sequence[str] | None = None) -> None:
    with _as_a_command():
        _dispatch(list(sys.argv[1:] if argv is None else argv))


def run(task: type[Any], config: type[Any] | None = None, argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Train your own task as a recipe does: read the flags into `config`, and show errors as messages.

    The first word may also be one of accel-trainer's commands, as in `python my_task.py evaluate RUN`.
    """
    from accel_trainer.config.schema import Config

    recipe = Recipe(config or Config, lambda: task)
    words = list(sys.argv[1:] if argv is None else argv)
    with _as_a_command():
        if words and words[0] in SUBCOMMANDS:
            from accel_trainer.cli import subcommands

            return subcommands.dispatch(words, recipe)
        if any(word in HELP_FLAGS for word in words):
            print(OWN_TASK_HELP)
        settings = _settings(recipe, words)
        from accel_trainer.loop.trainer import train

        return train(recipe.task(settings))


@contextmanager
def _as_a_command() -> Iterator[None]:
    if "WORLD_SIZE" in os.environ:  # DDP would warn that it found no unused parameters, which no user can act on.
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    try:
        yield
    except RunError as error:
        launcher.leave_status(error.exit_status)
        if launcher.local_rank():
            time.sleep(5)  # If process 0 has the same complaint, the launcher ends this one before it repeats it.
        print(wrapped(printable(masked_text(f"error: {error}")), width_of(sys.stderr)), file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED_STATUS)


def _dispatch(argv: list[str]) -> None:
    command, *rest = argv or ["--help"]
    if command in RECIPES:
        _train_recipe(command, rest)
    elif command == "--version":
        from importlib.metadata import version

        print(f"accel-trainer {version('accel-trainer')}")
    elif _asks_for_general_help(command, rest):
        print(HELP)
    elif command not in COMMANDS:
        from accel_trainer.config.validation import suggestion

        hint = suggestion(command, list(COMMANDS))
        raise UsageError(f"Unknown command '{command}'.{hint or ' `accel-trainer --help` lists them.'}")
    elif not rest and command in SUBCOMMANDS:
        first = "a recipe" if command in RECIPE_COMMANDS else "one run folder"
        raise UsageError(f"`accel-trainer {command}` takes {first} first. See `accel-trainer --help`.")
    else:
        from accel_trainer.cli import subcommands

        subcommands.dispatch(argv)


def _asks_for_general_help(command: str, rest: list[str]) -> bool:
    words = [command, *rest]
    return any(word in HELP_FLAGS for word in words[: WORDS_BEFORE_OWN_HELP.get(command)])


def _settings(recipe: Recipe, argv: list[str], prog: str | None = None) -> Any:
    from accel_trainer.config.flags import parse
    from accel_trainer.config.paths import require_paths
    from accel_trainer.reporting.console import forgiving_console

    with forgiving_console():  # For `--help | head`.
        config = parse(recipe.config, argv, prog)
    require_paths(config)
    return config


def _train_recipe(name: str, argv: list[str]) -> None:
    recipe = Recipe.built_in(name)
    config = _settings(recipe, argv, f"accel-trainer {name}")
    train = _import_the_loop()
    runs_users_code = ":" in config.model.name
    if not runs_users_code:  # A file that it had left open would never be flushed.
        atexit.register(gc.freeze)
    train(recipe.task(config))


@functools.cache
def _import_the_loop() -> Callable[[Any], dict[str, Any]]:
    """Libraries live as long as the process. Searching them for garbage would take seconds, at the start and end."""
    gc.disable()
    try:
        from accel_trainer.loop.trainer import train
    finally:
        gc.freeze()
        gc.enable()
    return train
