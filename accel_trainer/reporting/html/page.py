"""What report.html shows, for the template beside this file. The page needs no network and has no script."""

import base64
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from accel_trainer.config.durations import format_seconds
from accel_trainer.errors import UsageError
from accel_trainer.io.display import figure_text, split_at_brackets
from accel_trainer.io.files import replace_file
from accel_trainer.io.ownership import is_a_run, refuse_overwriting
from accel_trainer.io.text import printable
from accel_trainer.reporting.html import tables
from accel_trainer.reporting.html.charts import COLOURS, MARK_COLOURS, Chart, Line, Size, as_png, as_svgs, colour_of
from accel_trainer.reporting.html.history import History, Runs
from accel_trainer.reporting.messages import DATA_REPORT, title_of
from accel_trainer.reporting.warnings import Warnings

MAX_EXHIBIT_BYTES = 2**23
DATA_REPORT_LINES = 60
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
MACHINE_TITLE_ENDINGS = ("per second", "MiB", "tflops", "share of peak")
TIMES = {
    "update_seconds": "computing updates",
    "data_seconds": "waiting for data",
    "process_wait_seconds": "waiting for other processes",
    "evaluation_seconds": "evaluating",
    "saving_seconds": "saving",
}


class Drawn(NamedTuple):
    chart: Chart
    svg: bytes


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
    """Write the report again, for a folder that the user has named."""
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
    """Name the runs by their folders' names or, if two are alike, their paths."""
    by_name = {run.folder.resolve().name: run for run in runs}
    return by_name if len(by_name) == len(runs) else {str(run.folder): run for run in runs}


def _page(runs: Runs, charts: list[Chart]) -> bytes:
    first = next(iter(runs.values()))
    alone = len(runs) == 1
    drawn = [Drawn(chart, svg) for chart, svg in zip(charts, as_svgs(charts, SMALL), strict=True)]
    (wide_loss,) = as_svgs(charts[:1], WIDE)

    page = _template().render(
        runs=runs,
        alone=alone,
        colours={name: colour_of(number) for number, name in enumerate(runs)},
        results=tables.results(runs),
        best_step=first.summary.get("best_step") if alone else None,
        breakdown=first.breakdown,
        breakdowns=tables.breakdowns(runs),
        settings=tables.settings(runs),
        exhibits=_exhibits(first) if alone else [],
        warnings={name: Warnings.from_log(run.folder / "train.log").lines() for name, run in runs.items()},
        wide_loss=wide_loss,
        curves=[each for each in drawn if not _is_of_the_machine(each.chart)],
        machine_curves=[each for each in drawn if _is_of_the_machine(each.chart)],
        mark_colours=MARK_COLOURS,
        times={name: _time_shares(run.summary.get("usage") or {}) for name, run in runs.items()},
        commands=dict.fromkeys(_command(run.config) for run in runs.values()),  # A sweep's runs share theirs.
    )
    return page.encode(errors="backslashreplace")


def _is_of_the_machine(chart: Chart) -> bool:
    return chart.title.endswith(MACHINE_TITLE_ENDINGS)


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
    environment.filters["figure"] = lambda value: figure_text(value) if isinstance(value, float) else value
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


def _charts(runs: Runs) -> list[Chart]:
    """Any reward or else the loss comes first, then all that was validated. Training and validation share a chart."""
    curves = tables.keys_of(run.curves for run in runs.values())
    validated_first = sorted(curves, key=lambda name: not name.startswith("val/"))
    subjects = dict.fromkeys(
        ["reward" if "train/reward" in curves else "loss", *(name.partition("/")[2] for name in validated_first)]
    )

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
    """For one run, a colour for each split. For several, a colour for each run, and training is dashed."""
    lines = []
    for number, (name, run) in enumerate(runs.items()):
        is_validated = f"val/{subject}" in run.curves
        for kind in ("train", "val", "system"):
            points = run.curves.get(f"{kind}/{subject}")
            if not points:
                continue
            is_validation = kind == "val"
            if len(runs) == 1:
                lines.append(Line(kind, COLOURS[1 if is_validation else 0], points, is_validation))
            else:
                lines.append(
                    Line(name, colour_of(number), points, is_validation, dashed=kind == "train" and is_validated)
                )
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
    """A text that the task concluded with takes the place of an exhibit of the same name. The data report is last."""
    texts = run.texts
    exhibits = [Exhibit(title, text) for title, text in texts.values()]
    for name in sorted(run.summary.get("exhibits") or (), key=lambda name: name == DATA_REPORT):
        path = (run.folder / name).resolve()
        is_the_runs_own = run.folder.resolve() in path.parents
        if not is_the_runs_own or not path.is_file() or path.stat().st_size > MAX_EXHIBIT_BYTES:
            continue
        if path.suffix == ".png":
            exhibits.append(Exhibit(title_of(path), png=path.read_bytes()))
        elif name == DATA_REPORT:
            exhibits.append(Exhibit(title_of(path), _start_of_data_report(path)))
        elif path.stem not in texts:
            exhibits.append(Exhibit(title_of(path), path.read_text("utf-8", "replace")))
    return exhibits


def _start_of_data_report(path: Path) -> str:
    lines = path.read_text("utf-8", "replace").splitlines()
    shown = lines[:DATA_REPORT_LINES]
    if left_out := len(lines) - len(shown):
        shown.append(f"... and {left_out:,} more lines in {DATA_REPORT}")
    return "\n".join(shown)


def _command(config: Mapping[str, Any]) -> str:
    environment = config.get("environment") or {}
    program, *words = map(str, environment.get("command") or [""])
    installed = Path(program).name in ("accel-trainer", "__main__.py")
    start = ["accel-trainer"] if installed else ["accelerate", "launch", program]
    folder = str(environment.get("folder", "."))
    return f"cd {shlex.quote(folder)}\n{shlex.join([*start, *words])}"
