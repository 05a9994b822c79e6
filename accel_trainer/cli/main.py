"""The command line. Heavy libraries load only after the flags have been read."""

import importlib
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accel_trainer.errors import RunError, UsageError
from accel_trainer.io.text import printable
from accel_trainer.runtime import launcher

#: For each recipe, its settings in accel_trainer.tasks.NAME.config and its task in accel_trainer.tasks.NAME.task.
RECIPES = {
    "lm": ("LanguageModelConfig", "LanguageModelTask"),
    "traffic": ("TrafficConfig", "TrafficTask"),
    "detection": ("DetectionConfig", "DetectionTask"),
}
RUN_COMMANDS = ("evaluate", "predict", "export", "report", "verify")

HELP = """\
usage: accel-trainer COMMAND ...

  lm [FLAGS]                 train a causal language model; the same command again resumes it
  detection [FLAGS]          train an object detector, likewise
  traffic [FLAGS]            train a traffic forecaster, likewise
  evaluate RUN [FLAGS]       score a run's best weights; with --data.path, on other data
  predict RUN INPUT [FLAGS]  continue a prompt, find objects in images, or forecast from recent readings
  export RUN --to DIR        write a detector as ONNX, or a language model as transformers loads it
  report RUN...              rebuild a run's report.html, or compare several runs in one page (--to FILE)
  verify RUN                 check every checkpoint against its checksums

RUN is a run folder, or its best/, last/ or one of its checkpoints.
`accel-trainer lm --help` and `accel-trainer predict RUN --help` list the flags."""


def main(argv: Sequence[str] | None = None) -> None:
    with _as_a_command():
        _dispatch(list(sys.argv[1:] if argv is None else argv))


def run(task: type[Any], config: type[Any] | None = None, argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Train your own task as a recipe does: read the flags into `config`, and show errors as messages."""
    from accel_trainer.config.flags import parse
    from accel_trainer.config.schema import Config
    from accel_trainer.loop.trainer import train

    with _as_a_command():
        return train(task(parse(config or Config, sys.argv[1:] if argv is None else argv)))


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
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(130)


def _dispatch(argv: list[str]) -> None:
    command, *rest = argv or ["--help"]
    if command in RECIPES:
        _train(command, rest)
    elif command in ("-h", "--help") or rest[:1] in (["-h"], ["--help"]):
        print(HELP)
    elif command not in RUN_COMMANDS:
        from accel_trainer.config.tree import suggestion

        hint = suggestion(command, [*RECIPES, *RUN_COMMANDS])
        raise UsageError(f"Unknown command '{command}'.{hint or ' `accel-trainer --help` lists them.'}")
    elif not rest or (command == "verify" and len(rest) > 1):
        raise UsageError(f"`accel-trainer {command}` takes one run folder first. See `accel-trainer --help`.")
    elif command == "report":
        _report(rest)
    else:
        _use_run(command, Path(rest[0]).expanduser(), rest[1:])


def load_recipe(recipe: str, part: str) -> Any:
    module = importlib.import_module(f"accel_trainer.tasks.{recipe}.{part}")
    return getattr(module, RECIPES[recipe][part == "task"])


def _train(recipe: str, argv: list[str]) -> None:
    from accel_trainer.config.flags import parse

    config = parse(load_recipe(recipe, "config"), argv, f"accel-trainer {recipe}")
    from accel_trainer.loop.trainer import train

    train(load_recipe(recipe, "task")(config))


def _report(argv: list[str]) -> None:
    from accel_trainer.config.flags import take_option
    from accel_trainer.reporting.html.page import write_comparison, write_report

    to, runs = take_option(argv, "--to"), [Path(word).expanduser() for word in argv]
    if not runs or (to is not None and not to.endswith((".html", ".htm"))):
        raise UsageError("`accel-trainer report` takes run folders, and perhaps --to FILE.html.")
    if to is None and len(runs) == 1:
        write_report(runs[0])
        print(runs[0] / "report.html")
    else:
        write_comparison(runs, path := Path(to or "comparison.html").expanduser())
        print(path)


def _use_run(command: str, run: Path, argv: list[str]) -> None:
    from accel_trainer.checkpoint.weights import StoredWeights
    from accel_trainer.cli import commands
    from accel_trainer.config.flags import parse, take_option

    if command == "verify":
        commands.verify_run(run)
        return
    weights = StoredWeights.open(run)
    if (recipe := weights.task_name) not in RECIPES:
        raise UsageError(
            f"{run} was trained by the task '{recipe}', which is not built in. Load it from your own code."
        )
    other_data = take_option(argv, "--data.path")
    flags = argv
    if command != "evaluate":  # The rest of the line is the task's own.
        flags = ["--trust-code"] * ("--trust-code" in argv)
        argv = [word for word in argv if word != "--trust-code"]
        for name in ("--model.name", "--device", "--precision", "--threads"):
            flags += [] if (value := take_option(argv, name)) is None else [name, value]
    # How the run was trained says nothing about this machine, or about how much of a split to score.
    reset = ["--device=auto", "--precision=auto", "--threads=None", "--workers=0", "--eval.max-examples=None"]
    config = parse(
        load_recipe(recipe, "config"), reset + flags, f"accel-trainer {command} RUN", weights.folder / "config.json"
    )
    task = load_recipe(recipe, "task")(config)
    if command == "evaluate":
        commands.evaluate(task, weights, other_data)
    elif command == "predict":
        commands.predict(task, weights, argv)
    elif (folder := take_option(argv, "--to")) is None:
        raise UsageError("`accel-trainer export RUN` needs --to DIR, the folder to write.")
    else:
        commands.export(task, weights, Path(folder).expanduser(), argv)
