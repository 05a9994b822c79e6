"""The arguments of all commands but training. Each class is a subcommand, and gets the words that it did not know."""

import json
import logging
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import Positional, UseAppendAction, arg

from accel_trainer.api.recipes import RECIPES, Recipe
from accel_trainer.config.arguments import parse_known
from accel_trainer.config.flags import HELP_FLAGS, parse
from accel_trainer.config.paths import require_paths
from accel_trainer.errors import UsageError
from accel_trainer.io.display import figure_text, text_table
from accel_trainer.io.files import finite, user_path
from accel_trainer.io.jsonl import headline
from accel_trainer.io.text import printable
from accel_trainer.reporting.console import start_logging
from accel_trainer.runtime.launch import launcher

if TYPE_CHECKING:
    from accel_trainer.api.load import LoadedRun

log = logging.getLogger(__name__)

MOST_ROWS = 60  # With more metrics, a terminal gets none of those by class or by horizon.
TRAINING_FLAGS = (
    *("--optim.", "--schedule.", "--ema.", "--guard.", "--checkpoint.", "--log.", "--wandb."),
    *("--out", "--duration", "--time-limit", "--eval.every", "--eval.patience"),
)

Result = dict[str, Any] | None


def dispatch(argv: list[str], own: Recipe | None = None) -> dict[str, Any]:
    """`own` is the user's task, if it is their script that was given the command."""
    kinds = Evaluate | Predict | Generate | Export | Report | Verify | Inspect | Plan | Sweep | Backtest
    command, rest = parse_known(kinds, argv, "accel-trainer")
    return command.execute(rest, own) or {}


@dataclass
class _OnWeights:
    run: Positional[Path]
    other_data: Annotated[str | None, arg(name="data.path")] = None

    def load(self, flags: list[str], own: Recipe | None) -> "LoadedRun":
        from accel_trainer.api.load import load

        start_logging(is_main=launcher.rank() == 0, to_stderr=True)  # Standard output is for the result.
        if own is None:
            return load(self.run, flags=flags)
        return load(self.run, own.task, config=own.config, flags=flags)


@dataclass
class Evaluate(_OnWeights):
    def execute(self, flags: list[str], own: Recipe | None) -> Result:
        run = self.load(flags, own)
        if unused := [word.partition("=")[0] for word in flags if word.startswith(TRAINING_FLAGS)]:
            log.warning("These flags are for training, and are not used: %s.", ", ".join(unused))
        metrics = run.evaluate(self.other_data)
        is_main = launcher.rank() == 0
        if is_main and sys.stdout.isatty():
            shown = metrics if len(metrics) <= MOST_ROWS else headline(metrics)
            rows = [(name, figure_text(value)) for name, value in shown.items()]
            print(printable(text_table(["metric", "value"], rows)))
        elif is_main:
            print(json.dumps(finite(metrics), indent=2))
        return metrics


@dataclass
class _WithTaskArguments(_OnWeights):
    """These few of the recipe's flags apply. The rest of the line is the task's own."""

    trust_code: bool = False
    model_name: Annotated[str | None, arg(name="model.name")] = None
    model_base: Annotated[str | None, arg(name="model.base")] = None
    device: str | None = None
    precision: str | None = None
    threads: str | None = None

    def recipe_flags(self) -> list[str]:
        if self.other_data is not None and not isinstance(self, Generate):
            print("warning: --data.path is for `evaluate` and `generate`, and is not used.", file=sys.stderr)
        given = {
            "--trust-code": self.trust_code,
            "--model.name": self.model_name,
            "--model.base": self.model_base,
            "--device": self.device,
            "--precision": self.precision,
            "--threads": self.threads,
        }
        return [f"{name}={value}" for name, value in given.items() if value is not None]


@dataclass
class Predict(_WithTaskArguments):
    def execute(self, task_arguments: list[str], own: Recipe | None) -> None:
        self.load(self.recipe_flags(), own).run_predict_command(task_arguments)


@dataclass
class Generate(_WithTaskArguments):
    to: Path | None = None
    parallel: str = "ddp"
    chat_template: Annotated[str | None, arg(name="data.chat_template")] = None

    def execute(self, task_arguments: list[str], own: Recipe | None) -> None:
        if any(word in HELP_FLAGS for word in task_arguments):
            self.load(self.recipe_flags(), own).task.generation("", task_arguments)
        if self.other_data is None or self.to is None:
            raise UsageError("`accel-trainer generate MODEL` needs --data.path FILE and --to OUT.jsonl.")
        flags = [*self.recipe_flags(), f"--parallel={self.parallel}"]
        if self.chat_template is not None:
            flags.append(f"--data.chat-template={self.chat_template}")
        self.load(flags, own).generate(self.other_data, self.to, task_arguments)


@dataclass
class Export(_WithTaskArguments):
    to: Path | None = None

    def execute(self, task_arguments: list[str], own: Recipe | None) -> None:
        run = self.load(self.recipe_flags(), own)
        if any(word in HELP_FLAGS for word in task_arguments):
            print(f"usage: accel-trainer export RUN --to DIR\n\n{run.task.export_help()}")
        elif self.to is None:
            raise UsageError("`accel-trainer export RUN` needs --to DIR, the folder to write.")
        else:
            run.export(self.to, task_arguments)


@dataclass
class Report:
    runs: Positional[list[str]]
    to: Path | None = None

    def execute(self, more_runs: list[str], own: Recipe | None) -> None:
        from accel_trainer.reporting.html.history import COMPARISON
        from accel_trainer.reporting.html.page import rebuild_report, write_comparison

        runs = [user_path(run) for run in (*self.runs, *more_runs)]
        if not runs or (self.to is not None and self.to.suffix not in (".html", ".htm")):
            raise UsageError("`accel-trainer report` takes run folders, and perhaps --to FILE.html.")
        if self.to is None and len(runs) == 1:
            rebuild_report(runs[0])
            print(runs[0] / "report.html")
        else:
            page = user_path(self.to or COMPARISON)
            write_comparison(runs, page)
            print(page)


@dataclass
class Verify:
    run: Positional[Path]

    def execute(self, others: list[str], own: Recipe | None) -> None:
        from accel_trainer.cli.verify import verify_run

        if others:
            raise UsageError("`accel-trainer verify` takes one run folder first. See `accel-trainer --help`.")
        verify_run(user_path(self.run))


@dataclass
class Inspect:
    examples: int = 3
    json: bool = False
    to: Path | None = None

    def execute(self, words: list[str], own: Recipe | None) -> None:
        """The first word is a recipe or a run. A user's script needs neither."""
        if self.examples < 0:
            raise UsageError(f"--examples {self.examples}: expected zero or more.")
        first, *flags = words or [""]
        names_a_recipe = own is None and first in RECIPES
        if first and not first.startswith("-") and not names_a_recipe:
            self._inspect_run(user_path(first), flags, own)
            return
        recipe, flags = _recipe_and_flags("inspect", words, own)
        config = parse(recipe.config, flags, _usage("inspect", own))
        require_paths(config)
        from accel_trainer.cli.inspection import inspect_task

        inspect_task(recipe.task(config), None, self.examples, self.json, self.to)

    def _inspect_run(self, path: Path, flags: list[str], own: Recipe | None) -> None:
        if not path.exists():
            raise UsageError(f"`accel-trainer inspect` takes a run folder or a recipe first: {', '.join(RECIPES)}.")
        from accel_trainer.cli.inspection import inspect_task

        run = _OnWeights(path).load(flags, own)
        inspect_task(type(run.task)(run.config), run.weights, self.examples, self.json, self.to)


@dataclass
class Plan:
    gpus: int = 1
    gpu: str = "h100"
    json: bool = False

    def execute(self, words: list[str], own: Recipe | None) -> Result:
        recipe, flags = _recipe_and_flags("plan", words, own)

        def task_with(further_flags: list[str]) -> Any:
            config = parse(recipe.config, [*flags, *" ".join(further_flags).split()], _usage("plan", own))
            require_paths(config)
            return recipe.task(config)

        task_with([])  # So that a mistake is reported before torch loads.
        from accel_trainer.planning.estimate import Estimate
        from accel_trainer.planning.gpus import Gpus

        start_logging(is_main=True, to_stderr=True)
        estimate = Estimate.of(task_with, Gpus.from_flags(self.gpus, self.gpu))
        print(json.dumps(estimate.facts()) if self.json else estimate.text())
        return estimate.facts()


@dataclass
class Sweep:
    tried: Annotated[UseAppendAction[list[str]], arg(name="try")]

    def execute(self, words: list[str], own: Recipe | None) -> Result:
        from accel_trainer.api.sweep import sweep

        recipe, flags = _recipe_and_flags("sweep", words, own)
        return sweep(recipe, flags, self.tried, _usage("sweep", own))


@dataclass
class Backtest:
    folds: int = 4

    def execute(self, flags: list[str], own: Recipe | None) -> Result:
        from accel_trainer.cli.backtest import backtest

        return backtest(flags[1:] if flags[:1] == ["traffic"] else flags, self.folds)


def _usage(command: str, own: Recipe | None) -> str:
    return f"accel-trainer {command} RECIPE" if own is None else f"{Path(sys.argv[0]).name} {command}"


def _recipe_and_flags(command: str, words: list[str], own: Recipe | None) -> tuple[Recipe, list[str]]:
    if own is not None:
        return own, words
    if not words or words[0] not in RECIPES:
        raise UsageError(f"`accel-trainer {command}` takes a recipe first, and then its flags: {', '.join(RECIPES)}.")
    return Recipe.built_in(words[0]), words[1:]
