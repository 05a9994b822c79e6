"""`accel-trainer sweep`: a run for each combination of settings, and their ranking."""

import dataclasses
import hashlib
import itertools
import logging
import math
import time
import typing
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from accel_trainer.api.recipes import Recipe
from accel_trainer.config.durations import parse_seconds
from accel_trainer.config.flags import parse
from accel_trainer.config.naming import run_path
from accel_trainer.config.paths import require_paths
from accel_trainer.config.schema import Config
from accel_trainer.config.tree import deciding_settings, differences, flag, flatten
from accel_trainer.config.validation import updated
from accel_trainer.errors import DivergedError, UsageError
from accel_trainer.io.display import text_table
from accel_trainer.io.files import read_json, replace_file, to_json
from accel_trainer.io.ownership import is_a_run, refuse_overwriting
from accel_trainer.io.statuses import ENDED
from accel_trainer.reporting.console import start_logging
from accel_trainer.reporting.html.history import COMPARISON
from accel_trainer.runtime.launch import launcher

log = logging.getLogger(__name__)

MAX_TRIALS = 1000
MAX_NAME_LENGTH = 100
RESULT = "sweep.json"


class Trial(NamedTuple):
    values: dict[str, str]  # By the setting's dotted name, as they were written.
    config: Config

    @property
    def title(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.values.items())

    @property
    def folder(self) -> Path:
        return Path(str(self.config.out))


class Ended(NamedTuple):
    folder: Path
    trials: list[Trial]
    summaries: list[dict[str, Any]]


class Outline(NamedTuple):
    """What sets apart the commands that run several trials."""

    name: str
    prog: str
    result: str  # The file that it writes.
    key: str  # One that this file always has.
    numbered: str = ""  # If given, the trials' folders are named so, with a number.


def sweep(recipe: Recipe, flags: list[str], tried: list[str], prog: str) -> dict[str, Any]:
    """Returns the content of sweep.json, or nothing if it was stopped.

    Each of `tried` is NAME=VALUE,VALUE... `prog` is the command, as --help shows it.
    """
    outline = Outline("sweep", f"{prog} --try NAME=VALUE,VALUE...", RESULT, "ranked_by")
    ended = run_trials(recipe, flags, tried, outline)
    return {} if ended is None else _conclude(*ended)


def run_trials(recipe: Recipe, flags: list[str], tried: list[str], outline: Outline) -> Ended | None:
    """Train each trial in turn. Returns None if it was stopped."""
    began = time.monotonic()
    grid = _grid(tried) if not {"-h", "--help"} & set(flags) else {}
    combinations = [dict(zip(grid, each, strict=True)) for each in itertools.product(*grid.values())]
    trials = [_trial(recipe, flags, values, outline.prog) for values in combinations]
    from accel_trainer.loop.trainer import train_trial
    from accel_trainer.reporting.html.page import is_a_page
    from accel_trainer.runtime.stopping import tell_the_launcher

    common = trials[0].config
    folder = run_path(f"{outline.name}-{recipe.task.name}", _without_tried(common, grid))
    if common.debug or is_a_run(folder):
        raise UsageError(f"A {outline.name} needs an --out that is not a run's own folder, and cannot go with --debug.")
    refuse_overwriting(folder / outline.result, "--out", lambda start: f'"{outline.key}"'.encode() in start)
    refuse_overwriting(folder / COMPARISON, "--out", is_a_page)
    trials = [
        _placed_in(folder, trial, outline.numbered and f"{outline.numbered}-{n}") for n, trial in enumerate(trials, 1)
    ]

    summaries = [_summary_if_ended(trial) for trial in trials]
    for number, trial in enumerate(trials):
        start_logging(is_main=launcher.rank() == 0)
        log.info("Trial %d of %d: %s", number + 1, len(trials), trial.title)
        summaries[number], stop_reason = train_trial(recipe.task(_with_time_left(trial.config, began)))
        if stop_reason is not None and any(summary.get("status") not in ENDED for summary in summaries):
            log.info(
                "The %s is stopped in trial %d of %d. The same command goes on.", outline.name, number + 1, len(trials)
            )
            tell_the_launcher(stop_reason)
            return None
    tell_the_launcher(None)
    return Ended(folder, trials, summaries)


def _grid(tried: list[str]) -> dict[str, list[str]]:
    if not tried:
        raise UsageError("A sweep needs something to try, as in --try optim.lr=1e-4,3e-4.")
    grid: dict[str, list[str]] = {}
    for written in tried:
        spelled, _, listed = written.partition("=")
        name = spelled.lstrip("-").replace("-", "_")
        values = [value.strip() for value in listed.split(",")]
        if not all(values) or len(set(values)) < len(values):
            raise UsageError(f"--try {written}: expected a name and different values, as in optim.lr=1e-4,3e-4.")
        if name in grid or name in ("out", "checkpoint.mirror"):
            raise UsageError(f"--try {written}: {name} is tried twice, or is the same for the whole sweep.")
        grid[name] = values
    if math.prod(map(len, grid.values())) > MAX_TRIALS:
        raise UsageError(f"That makes more than {MAX_TRIALS:,} trials, which is the limit. Try fewer values.")
    return grid


def _trial(recipe: Recipe, flags: list[str], values: dict[str, str], prog: str) -> Trial:
    """A setting that takes several words has them separated by spaces."""
    defaults = flatten(dataclasses.asdict(recipe.config()))
    words = []
    for name, value in values.items():
        takes_several = isinstance(defaults.get(name), tuple) or _may_be_a_tuple(recipe.config, name)
        words += [flag(name), *value.split()] if takes_several else [f"{flag(name)}={value}"]
    config = parse(recipe.config, [*flags, *words], prog)
    require_paths(config)
    return Trial(values, config)


def _may_be_a_tuple(kind: Any, name: str) -> bool:
    """Whether the setting's type allows a tuple, which a default of None does not show."""
    for part in name.split("."):
        kind = typing.get_type_hints(kind).get(part) if dataclasses.is_dataclass(kind) else None
    return any(typing.get_origin(option) is tuple for option in typing.get_args(kind))


def _without_tried(config: Config, grid: dict[str, list[str]]) -> Config:
    """The config without the tried values.

    That is for the default folder's name, which then stays the same when more values are tried.
    """
    defaults = flatten(dataclasses.asdict(type(config)()))
    return updated(config, {name: defaults[name] for name in grid if name in defaults})


def _placed_in(folder: Path, trial: Trial, short_name: str) -> Trial:
    """The trial with its folder: `short_name` if that is given and free, unless it has one named after its values."""
    name = ",".join(f"{key}={quote(value, safe='+')}" for key, value in sorted(trial.values.items()))
    if len(name) > MAX_NAME_LENGTH:
        name = f"{name[:MAX_NAME_LENGTH]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    checkpoint = trial.config.checkpoint
    if checkpoint.mirror:
        checkpoint = dataclasses.replace(checkpoint, mirror=f"{checkpoint.mirror.rstrip('/')}/{name}")
    if short_name and not (folder / name).exists() and _is_free_for(trial, folder / short_name):
        name = short_name
    return trial._replace(config=dataclasses.replace(trial.config, out=str(folder / name), checkpoint=checkpoint))


def _is_free_for(trial: Trial, run: Path) -> bool:
    """Whether `run` is unused, or has this trial's values."""
    if not (run / "config.json").exists():
        return True
    return not trial.values.keys() & differences(read_json(run / "config.json"), deciding_settings(trial.config)).keys()


def _summary_if_ended(trial: Trial) -> dict[str, Any]:
    """A trial's summary, which is empty for a trial that has more to do.

    One that ended under other settings would not compare with the rest.
    """
    if not (trial.folder / "summary.json").exists():
        return {}
    summary = read_json(trial.folder / "summary.json")
    if summary.get("status") not in ENDED:
        return {}
    now = deciding_settings(trial.config)
    changed = differences(read_json(trial.folder / "config.json"), now)
    if changed and not trial.config.accept_changes:
        listed = "; ".join(f"{flag(key)} {change}" for key, change in changed.items())
        raise UsageError(f"{trial.folder} was trained with other settings: {listed}. Choose another --out.")
    return summary


def _with_time_left(config: Config, began: float) -> Config:
    """--time-limit is for the whole sweep."""
    if config.time_limit is None:
        return config
    left = parse_seconds(config.time_limit) - (time.monotonic() - began)
    return dataclasses.replace(config, time_limit=f"{max(1, round(left))}s")


def _conclude(folder: Path, trials: list[Trial], summaries: list[dict[str, Any]]) -> dict[str, Any]:
    from accel_trainer.reporting.html.page import write_comparison

    settings = trials[0].config.eval
    metric = f"val/{settings.metric.removeprefix('val/')}"
    rows = [_row(trial, summary, metric) for trial, summary in zip(trials, summaries, strict=True)]
    sign = 1 if settings.mode == "min" else -1
    rows.sort(key=lambda row: (row["status"] == "diverged", math.inf if row["score"] is None else sign * row["score"]))
    ranking = {"ranked_by": metric, "trials": rows}

    start_logging(is_main=launcher.rank() == 0)
    if launcher.rank() == 0:
        replace_file(folder / RESULT, to_json(ranking))
        write_comparison([Path(row["folder"]) for row in rows], folder / COMPARISON)
    header = ["rank", *trials[0].values, metric, "status"]
    log.info("\n%s\n", text_table(header, [_cells(rank, row) for rank, row in enumerate(rows, 1)]))
    if rows[0]["status"] == "diverged":
        raise DivergedError(f"Every trial diverged. Try a lower --optim.lr. {folder / COMPARISON} has their curves.")
    if rows[0]["score"] is None:
        log.warning("No trial has a %s, so the order means nothing. Give the sweep validation data.", metric)
    else:
        extreme = "lowest" if settings.mode == "min" else "highest"
        log.info("The best is %s, with the %s %s.", rows[0]["folder"], extreme, metric)
    log.info("%s compares them.", folder / COMPARISON)
    return ranking


def _row(trial: Trial, summary: dict[str, Any], metric: str) -> dict[str, Any]:
    status = summary["status"]
    if status != "diverged" and "blew_up_at" in summary:  # Under --guard.no-blow-ups.
        status = "blew up"
    score = summary["metrics"].get(metric)
    return {"folder": str(trial.folder), "settings": trial.values, "status": status, "score": score}


def _cells(rank: int, row: dict[str, Any]) -> list[object]:
    score = "-" if row["score"] is None else f"{row['score']:.4f}"
    return [rank, *row["settings"].values(), score, row["status"].replace("_", " ")]
