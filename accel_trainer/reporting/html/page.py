"""What report.html shows, for the template beside this file. The page needs no network and has no script."""

import base64
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from accel_trainer.config.durations import format_seconds
from accel_trainer.config.tree import flatten, without
from accel_trainer.errors import UsageError
from accel_trainer.io.files import replace_file
from accel_trainer.io.jsonl import headline
from accel_trainer.io.marked import split_at_brackets
from accel_trainer.io.ownership import is_a_run, refuse_overwriting
from accel_trainer.io.text import printable
from accel_trainer.reporting.html.charts import COLOURS, MARK_COLOURS, Chart, Line, Size, as_png, as_svgs
from accel_trainer.reporting.html.history import History
from accel_trainer.reporting.messages import title_of

MAX_EXHIBIT_BYTES = 2**23
#: Near the start of every page that any version has written.
PAGE_SIGN = b"""content="default-src 'none'; style-src 'unsafe-inline'; img-src data:\""""
WIDE = Size(1060, 280)
SMALL = Size(345, 180)
LOSS_PNG = Size(900, 450)
TITLES = {
    "lr": "learning rate",
    "grad_norm": "gradient norm",
    "memory_mib": "memory, MiB",
    "gpu_memory_mib": "GPU memory, MiB",
}
TIMES = {
    "update_seconds": "computing updates",
    "data_seconds": "waiting for data",
    "process_wait_seconds": "waiting for other processes",
    "evaluation_seconds": "evaluating",
    "saving_seconds": "saving",
}

#: By the name that each has on the page.
Runs = Mapping[str, History]


class Table(NamedTuple):
    columns: list[str]
    rows: dict[str, list[Any]]  # By their labels.


class TimeShare(NamedTuple):
    label: str
    seconds: float
    colour: str


class Exhibit(NamedTuple):
    title: str
    text: str | None = None
    png: bytes | None = None


def write_report(folder: Path) -> None:
    runs = _named([History.read(folder)])
    charts = _charts(runs)
    replace_file(folder / "report.html", _page(runs, charts))
    replace_file(folder / "loss.png", as_png(charts[0], LOSS_PNG))


def rebuild_report(folder: Path) -> None:
    """For a folder that the user has named."""
    if (folder / "summary.json").exists() and not is_a_run(folder):
        raise UsageError(f"{folder} is not a run folder: its summary.json is another program's.")
    with _reading_runs([folder]):
        write_report(folder)


def write_comparison(folders: Sequence[Path], path: Path) -> None:
    refuse_overwriting(path, "--to", is_a_page)
    with _reading_runs(folders):
        runs = _named([History.read(folder) for folder in folders])
        page = _page(runs, _charts(runs))
    replace_file(path, page)


def is_a_page(start: bytes) -> bool:
    return PAGE_SIGN in start[:1024]


@contextmanager
def _reading_runs(folders: Sequence[Path]) -> Iterator[None]:
    """Any value in their files may have been edited into something else."""
    try:
        yield
    except (TypeError, ValueError, AttributeError, LookupError, ArithmeticError, jinja2.TemplateError) as error:
        names = " or ".join(map(str, folders))
        raise UsageError(f"summary.json or config.json in {names} has a value of the wrong kind ({error}).") from None


def _named(runs: Sequence[History]) -> Runs:
    """By their folders' names or, if two are alike, their paths."""
    by_name = {run.folder.resolve().name: run for run in runs}
    return by_name if len(by_name) == len(runs) else {str(run.folder): run for run in runs}


def _page(runs: Runs, charts: list[Chart]) -> bytes:
    first = next(iter(runs.values()))
    alone = len(runs) == 1
    metrics = {name: run.summary.get("metrics") or {} for name, run in runs.items()}
    main_metrics = _keys(headline(each) for each in metrics.values())
    other_metrics = [key for key in _keys(metrics.values()) if key not in main_metrics]
    svgs = as_svgs(charts[:1], WIDE) + as_svgs(charts[1:], SMALL)

    page = _template().render(
        runs=runs,
        alone=alone,
        results=_table(main_metrics, metrics, _before_training(runs), _baselines(runs)),
        breakdown=_table(other_metrics, metrics, _before_training(runs)),
        settings=_settings(runs),
        charts=list(zip(charts, svgs, strict=True)),
        mark_colours=MARK_COLOURS,
        times={name: _time_shares(run.summary.get("usage") or {}) for name, run in runs.items()},
        exhibits=_exhibits(first) if alone else [],
        commands=[_command(run.config) for run in runs.values()],
    )
    return page.encode(errors="backslashreplace")


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=_as_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["seconds"] = format_seconds
    environment.filters["pieces"] = split_at_brackets
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return environment.get_template("report.html.jinja")


def _as_shown(value: Any) -> str:
    """Every value that the template prints goes through this, and is then escaped."""
    if hasattr(value, "__html__"):  # What one of its macros gave.
        return value
    if value is None or isinstance(value, jinja2.Undefined):
        return "-"
    return f"{value:.5g}" if isinstance(value, float) else printable(str(value))


def _keys(mappings: Iterable[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))


def _table(keys: list[str], *groups: Mapping[str, Mapping[str, Any]]) -> Table:
    """A row for each key, and a column for each member of each group."""
    names = [name for group in groups for name in group]
    columns = [column for group in groups for column in group.values()]
    return Table(names, {key: [column.get(key) for column in columns] for key in keys})


def _before_training(runs: Runs) -> dict[str, Mapping[str, Any]]:
    """The metrics of --eval.at-start, by the title of their column."""
    columns = {}
    for name, run in runs.items():
        if initial := run.summary.get("initial_metrics"):
            columns["before training" if len(runs) == 1 else f"{name} before training"] = initial
    return columns


def _baselines(runs: Runs) -> dict[str, Mapping[str, Any]]:
    """Once if all runs have the same, and otherwise each run's under its name."""
    first, *others = (run.baselines for run in runs.values())
    if all(other == first for other in others):
        return dict(first)
    return {f"{name}: {title}": scores for name, run in runs.items() for title, scores in run.baselines.items()}


def _settings(runs: Runs) -> Table:
    """All of one run's; of several, those that differ."""
    settings = {name: flatten(without(run.config, ["environment"])) for name, run in runs.items()}
    table = _table(_keys(settings.values()), settings)
    if len(runs) == 1:
        return table
    differing = {key: values for key, values in table.rows.items() if len(set(map(repr, values))) > 1}
    return Table(table.columns, differing)


def _charts(runs: Runs) -> list[Chart]:
    """The loss comes first, then whatever else was validated. Training and validation share a chart."""
    curves = _keys(run.curves for run in runs.values())
    validated_first = sorted(curves, key=lambda name: not name.startswith("val/"))
    subjects = dict.fromkeys(["loss", *(name.partition("/")[2] for name in validated_first)])

    marks = next(iter(runs.values())).marks if len(runs) == 1 else []
    ends = [points[-1].step for run in runs.values() for points in run.curves.values()]
    last_step = round(max([0, *ends, *(mark.step for mark in marks)]))
    charts = []
    for subject in subjects:
        if "_wait_" not in subject:
            title = TITLES.get(subject, subject.replace("_", " "))
            charts.append(Chart(title, _lines(runs, subject), marks, last_step, may_be_logarithmic=subject != "lr"))
    return charts


def _lines(runs: Runs, subject: str) -> list[Line]:
    """For one run, a colour for each split; for several, a colour for each run."""
    lines = []
    for number, (name, run) in enumerate(runs.items()):
        for kind in ("train", "val", "system"):
            points = run.curves.get(f"{kind}/{subject}")
            if not points:
                continue
            is_validation = kind == "val"
            if len(runs) == 1:
                lines.append(Line(kind, COLOURS[1 if is_validation else 0], points, is_validation))
            else:
                lines.append(Line(name, COLOURS[number % len(COLOURS)], points, is_validation))
    return lines


def _time_shares(usage: Mapping[str, Any]) -> list[TimeShare]:
    total = usage.get("total_seconds")
    if not total:
        return []
    times = {label: float(usage.get(key) or 0) for key, label in TIMES.items()}
    times["starting, reporting and the rest"] = max(0.0, total - sum(times.values()))
    shares = [TimeShare(label, times[label], colour) for label, colour in zip(times, COLOURS, strict=False)]
    return [share for share in shares if share.seconds]


def _exhibits(run: History) -> list[Exhibit]:
    """A text that the task concluded with takes the place of an exhibit of the same name."""
    texts = run.texts
    exhibits = [Exhibit(title, text) for title, text in texts.values()]
    for name in run.summary.get("exhibits") or ():
        path = (run.folder / name).resolve()
        is_the_runs_own = run.folder.resolve() in path.parents
        if not is_the_runs_own or not path.is_file() or path.stat().st_size > MAX_EXHIBIT_BYTES:
            continue
        if path.suffix == ".png":
            exhibits.append(Exhibit(title_of(path), png=path.read_bytes()))
        elif path.stem not in texts:
            exhibits.append(Exhibit(title_of(path), path.read_text("utf-8", "replace")))
    return exhibits


def _command(config: Mapping[str, Any]) -> str:
    environment = config.get("environment") or {}
    program, *words = map(str, environment.get("command") or [""])
    installed = Path(program).name in ("accel-trainer", "__main__.py")
    start = ["accel-trainer"] if installed else ["accelerate", "launch", program]
    folder = str(environment.get("folder", "."))
    return f"cd {shlex.quote(folder)}\n{shlex.join([*start, *words])}"
