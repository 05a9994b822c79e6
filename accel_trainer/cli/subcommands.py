"""The arguments of all commands but training. Each class is a subcommand, and gets the words that it did not know."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from tyro.conf import Positional, arg

from accel_trainer.cli.recipes import RECIPES, load_recipe
from accel_trainer.config.arguments import parse_known
from accel_trainer.config.flags import parse
from accel_trainer.errors import UsageError

if TYPE_CHECKING:
    from accel_trainer.checkpoint.weights import StoredWeights
    from accel_trainer.task import Task

# How the run was trained says nothing about this machine, or about how much of a split to score.
NOT_FROM_THE_RUN = ("--device=auto", "--precision=auto", "--threads=None", "--workers=0", "--eval.max-examples=None")


def dispatch(argv: list[str]) -> None:
    command, rest = parse_known(Evaluate | Predict | Export | Report | Verify | Inspect, argv, "accel-trainer")
    command.execute(rest)


class _Opened(NamedTuple):
    task: "Task[Any]"
    weights: "StoredWeights | None"  # None for a pretrained model.


@dataclass
class _OnWeights:
    run: Positional[Path]
    other_data: Annotated[str | None, arg(name="data.path")] = None

    def open_weights(self) -> "StoredWeights":
        from accel_trainer.checkpoint.weights import StoredWeights

        return StoredWeights.open(self.run)

    def open_run_or_pretrained(self, flags: list[str]) -> "_Opened":
        from accel_trainer.checkpoint.weights import is_from_a_run

        if not is_from_a_run(self.run.expanduser()):
            for recipe in RECIPES:
                kind = load_recipe(recipe, "config")
                if naming_flags := kind.for_pretrained(str(self.run)):
                    config = parse(kind, [*naming_flags, *flags], self._prog)
                    return _Opened(_task_for_inference(recipe, config), weights=None)
        weights = self.open_weights()
        return _Opened(self.open_task(weights, flags), weights)

    def open_task(self, weights: "StoredWeights", flags: list[str], **fixed: str) -> "Task[Any]":
        """The run's own task, with its stored settings under `flags`, and those under `fixed`."""
        recipe = weights.task_name
        if recipe not in RECIPES:
            raise UsageError(
                f"{self.run} was trained by the task '{recipe}', which is not built in. Load it from your own code."
            )
        stored = weights.folder / "config.json"
        config = parse(load_recipe(recipe, "config"), [*NOT_FROM_THE_RUN, *flags], self._prog, stored)
        return _task_for_inference(recipe, replace(config, **fixed))

    @property
    def _prog(self) -> str:
        return f"accel-trainer {type(self).__name__.lower()} RUN"


def _task_for_inference(recipe: str, config: Any) -> "Task[Any]":
    return load_recipe(recipe, "task")(replace(config, compile="off", parallel="ddp"))


@dataclass
class Evaluate(_OnWeights):
    def execute(self, flags: list[str]) -> None:
        from accel_trainer.cli import commands

        opened = self.open_run_or_pretrained(flags)
        commands.evaluate(opened.task, opened.weights, self.other_data)


@dataclass
class _WithTaskArguments(_OnWeights):
    """These few of the recipe's flags apply. The rest of the line is the task's own."""

    trust_code: bool = False
    model_name: Annotated[str | None, arg(name="model.name")] = None
    device: str | None = None
    precision: str | None = None
    threads: str | None = None

    def recipe_flags(self) -> list[str]:
        if self.other_data is not None:
            print("warning: --data.path is for `evaluate`, and is not used.", file=sys.stderr)
        given = {
            "--trust-code": self.trust_code,
            "--model.name": self.model_name,
            "--device": self.device,
            "--precision": self.precision,
            "--threads": self.threads,
        }
        return [f"{name}={value}" for name, value in given.items() if value is not None]


@dataclass
class Predict(_WithTaskArguments):
    def execute(self, task_arguments: list[str]) -> None:
        from accel_trainer.cli import commands

        opened = self.open_run_or_pretrained(self.recipe_flags())
        commands.predict(opened.task, opened.weights, task_arguments)


@dataclass
class Export(_WithTaskArguments):
    to: Path | None = None

    def execute(self, task_arguments: list[str]) -> None:
        from accel_trainer.cli import commands

        weights = self.open_weights()
        task = self.open_task(weights, self.recipe_flags(), device="cpu", precision="fp32")
        if self.to is None:
            raise UsageError("`accel-trainer export RUN` needs --to DIR, the folder to write.")
        commands.export(task, weights, self.to.expanduser(), task_arguments)


@dataclass
class Report:
    runs: Positional[list[str]]
    to: Path | None = None

    def execute(self, more_runs: list[str]) -> None:
        from accel_trainer.reporting.html.page import write_comparison, write_report

        runs = [Path(run).expanduser() for run in (*self.runs, *more_runs)]
        if not runs or (self.to is not None and self.to.suffix not in (".html", ".htm")):
            raise UsageError("`accel-trainer report` takes run folders, and perhaps --to FILE.html.")
        if self.to is None and len(runs) == 1:
            write_report(runs[0])
            print(runs[0] / "report.html")
        else:
            page = (self.to or Path("comparison.html")).expanduser()
            write_comparison(runs, page)
            print(page)


@dataclass
class Verify:
    run: Positional[Path]

    def execute(self, others: list[str]) -> None:
        from accel_trainer.cli import commands

        if others:
            raise UsageError("`accel-trainer verify` takes one run folder first. See `accel-trainer --help`.")
        commands.verify_run(self.run.expanduser())


@dataclass
class Inspect:
    recipe: Positional[str]
    examples: int = 3
    json: bool = False

    def execute(self, flags: list[str]) -> None:
        if self.recipe not in RECIPES:
            raise UsageError(f"`accel-trainer inspect` takes a recipe first, and then its flags: {', '.join(RECIPES)}.")
        if self.examples < 0:
            raise UsageError(f"--examples {self.examples}: expected zero or more.")
        config = parse(load_recipe(self.recipe, "config"), flags, f"accel-trainer inspect {self.recipe}")
        from accel_trainer.cli.inspection import inspect_task

        inspect_task(load_recipe(self.recipe, "task")(config), self.examples, self.json)
