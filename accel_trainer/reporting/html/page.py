"""report.html, which needs no network and has no script, and loss.png."""

import base64
import html
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from accel_trainer.config.durations import format_seconds
from accel_trainer.config.tree import flatten
from accel_trainer.io.files import replace_file
from accel_trainer.io.jsonl import headline
from accel_trainer.io.text import printable
from accel_trainer.reporting.html.charts import COLOURS, MARK_COLOURS, Chart, Line, Mark
from accel_trainer.reporting.html.history import History

MAX_EXHIBIT_BYTES = 2**23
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
STYLE = """
body{font:15px/1.4 system-ui,sans-serif;color:#222;background:#fff;max-width:1080px;margin:2em auto;padding:0 1em}
h1{margin-bottom:.1em;overflow-wrap:anywhere}h2{font-size:1.15em;margin:1.6em 0 .5em}table{border-collapse:collapse}
td,th{padding:3px 22px 3px 0;text-align:left;vertical-align:top;border-bottom:1px solid #eee;overflow-wrap:anywhere}
td{font-variant-numeric:tabular-nums}pre{background:#f6f6f6;padding:.7em;white-space:pre-wrap;overflow-wrap:anywhere}
.charts{display:grid;grid-template-columns:repeat(auto-fill,minmax(320px,1fr));gap:12px 16px}figure{margin:0}
.charts figure:first-child{grid-column:1/-1}figcaption{font-weight:600}
figcaption span,.key{font-weight:400;margin-left:1em}
svg{width:100%;font-size:12px}svg text{fill:#555}polyline{fill:none}img{max-width:100%}.bar{display:flex;height:18px}"""
POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def write_report(folder: Path) -> None:
    run = History.read(folder)
    replace_file(folder / "report.html", _page([run]))
    replace_file(folder / "loss.png", _charts([run], [""])[0].png(900, 420))


def write_comparison(folders: Sequence[Path], path: Path) -> None:
    replace_file(path, _page([History.read(folder) for folder in folders]))


def _page(runs: Sequence[History]) -> bytes:
    names = [run.folder.resolve().name for run in runs]
    names = names if len(set(names)) == len(names) else [str(run.folder) for run in runs]
    alone, title = len(runs) == 1, _text(names[0] if len(runs) == 1 else f"{len(runs)} runs")
    settings = [flatten({k: v for k, v in run.config.items() if k != "environment"}) for run in runs]
    keys = [key for key in _keys(settings) if alone or len({repr(each.get(key)) for each in settings}) > 1]
    table = _table(["", *names], ([key, *(each.get(key, "") for each in settings)] for key in keys))
    parts = [
        f"<h1>{title}</h1>",
        *(
            f"<p>{'' if alone else _text(name) + ': '}{_status(run.summary)}</p>"
            for name, run in zip(names, runs, strict=True)
        ),
        _results(runs, names),
        "" if alone else f"<h2>Settings that differ</h2>{table}",
        _curves(_charts(runs, names)),
        *(
            _time(run.summary.get("usage") or {}, "" if alone else f": {name}")
            for name, run in zip(names, runs, strict=True)
        ),
        _exhibits(runs[0]) if alone else "",
        "<h2>To repeat it</h2>",
        *(f"<pre>{_text(_command(run.config))}</pre>" for run in runs),
        f"<details><summary>All settings</summary>{table}</details>" * alone,
    ]
    head = f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{POLICY}">'
    head += f'<meta name="viewport" content="width=device-width"><title>{title}</title><style>{STYLE}</style>'
    return f'<!doctype html><html lang="en">{head}{"".join(parts)}</html>\n'.encode(errors="backslashreplace")


def _text(value: Any) -> str:
    return html.escape(printable(f"{value:.5g}" if isinstance(value, float) else "-" if value is None else str(value)))


def _keys(mappings: Iterable[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))


def _table(heading: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    lines = ["<tr>" + "".join(f"<th>{_text(cell)}" for cell in heading)]
    lines += ["<tr>" + "".join(f"<td>{_text(cell)}" for cell in row) for row in rows]
    return f"<table>{''.join(lines)}</table>" * (len(lines) > 1)


def _status(summary: dict[str, Any]) -> str:
    facts = [
        f"{summary.get('step')} of {summary.get('total_steps')} updates",
        f"{summary.get('parameters', 0):,} parameters",
    ]
    facts += [
        f"{summary.get('world_size')} process(es)",
        f"{format_seconds(summary.get('train_seconds') or 0)} of training",
    ]
    facts += [f"{summary[key]} {key.replace('_', ' ')}" for key in ("skipped_updates", "rollbacks") if summary.get(key)]
    reason = f" ({summary['stop_reason']})" if summary.get("stop_reason") else ""
    return f"<strong>{_text(summary.get('status'))}</strong>{_text(reason)}: {_text(', '.join(facts))}"


def _results(runs: Sequence[History], names: Sequence[str]) -> str:
    metrics = [run.summary.get("metrics") or {} for run in runs]
    baselines: dict[str, dict[str, Any]] = {}
    for split, key in (("val", "val_baselines"), ("test", "baselines")):
        for name, scores in (runs[0].summary.get(key) or {}).items():
            baselines.setdefault(name, {}).update({f"{split}/{metric}": value for metric, value in scores.items()})
    columns, main = [*metrics, *baselines.values()], _keys(map(headline, metrics))
    rest = [key for key in _keys(metrics) if key not in main]
    table = _table(["", *names, *baselines], ([key, *(column.get(key) for column in columns)] for key in main))
    details = _table(["", *names], ([key, *(column.get(key) for column in metrics)] for key in rest))
    details = f"<details><summary>Breakdown</summary>{details}</details>" * bool(rest)
    return f"<h2>Results of the best weights</h2>{table}{details}" * bool(main)


def _charts(runs: Sequence[History], names: Sequence[str]) -> list[Chart]:
    """The loss comes first. Training and validation share a chart."""
    curves = sorted(_keys(run.curves for run in runs), key=lambda name: not name.startswith("val/"))
    subjects = [s for s in dict.fromkeys(["loss", *(name.partition("/")[2] for name in curves)]) if "_wait_" not in s]
    marks = [
        Mark(row["step"], row["event"], f"{row['event']} at update {row['step']} {row.get('reason', '')}")
        for row in (runs[0].marks if len(runs) == 1 else ())
    ]
    steps = [step for run in runs for points in run.curves.values() for step, _ in points[-1:]]
    last = round(max([0, *steps, *(mark.step for mark in marks)]))
    charts = []
    for subject in subjects:
        lines = [
            Line(
                kind if len(runs) == 1 else name,
                COLOURS[(kind == "val") if len(runs) == 1 else index % len(COLOURS)],
                points,
                kind == "val",
            )
            for index, (name, run) in enumerate(zip(names, runs, strict=True))
            for kind in ("train", "val", "system")
            if (points := run.curves.get(f"{kind}/{subject}"))
        ]
        charts.append(Chart(TITLES.get(subject, subject.replace("_", " ")), lines, marks, last))
    return charts


def _key(label: str, colour: str, sign: str = "&#9632;") -> str:
    return f'<span class="key"><b style="color:{colour}">{sign}</b> {_text(label)}</span>'


def _curves(charts: Sequence[Chart]) -> str:
    figures = []
    for index, chart in enumerate(charts):
        keys = dict.fromkeys(_key(line.label, line.colour) for line in chart.lines)
        by_split = {line.label for line in chart.lines} == {"train", "val"}
        legend = "".join(keys) * (index == 0 or by_split)
        if index == 0:
            legend += "".join(_key(kind, MARK_COLOURS[kind], "|") for kind in sorted({m.kind for m in chart.marks}))
            legend += "<span>dots are validation</span>" * (not by_split and any(line.dotted for line in chart.lines))
        svg = chart.svg(1060, 280) if index == 0 else chart.svg(345, 180)
        figures.append(f"<figure><figcaption>{_text(chart.title)}{legend}</figcaption>{svg}</figure>")
    return f'<h2>By update</h2><div class="charts">{"".join(figures)}</div>'


def _time(usage: dict[str, Any], whose: str) -> str:
    if not (total := usage.get("total_seconds")):
        return ""
    times = {label: float(usage.get(key) or 0) for key, label in TIMES.items()}
    times["starting, reporting and the rest"] = max(0.0, total - sum(times.values()))
    shown = [
        (label, seconds, colour) for (label, seconds), colour in zip(times.items(), COLOURS, strict=False) if seconds
    ]
    bar = "".join(f'<div style="flex:{seconds / total:.4f};background:{colour}"></div>' for _, seconds, colour in shown)
    keys = " ".join(_key(f"{label} {format_seconds(seconds)}", colour) for label, seconds, colour in shown)
    return f'<h2>Where the time of the latest start went{_text(whose)}</h2><div class="bar">{bar}</div><p>{keys}</p>'


def _exhibits(run: History) -> str:
    sample = run.summary.get("sample")
    parts = [f"<h2>Sample from the best weights</h2><pre>{_text(sample)}</pre>"] if sample else []
    for name in run.summary.get("exhibits") or ():
        path = (run.folder / name).resolve()
        if run.folder.resolve() in path.parents and path.is_file() and path.stat().st_size <= MAX_EXHIBIT_BYTES:
            title = _text(path.stem.replace("_", " ").capitalize())
            if path.suffix == ".png":
                content = base64.b64encode(path.read_bytes()).decode()
                parts.append(f'<h2>{title}</h2><img alt="{title}" src="data:image/png;base64,{content}">')
            elif not (sample and path.stem == "sample"):
                parts.append(f"<h2>{title}</h2><pre>{_text(path.read_text('utf-8', 'replace'))}</pre>")
    return "".join(parts)


def _command(config: dict[str, Any]) -> str:
    environment = config.get("environment") or {}
    program, *words = map(str, environment.get("command") or [""])
    installed = Path(program).name in ("accel-trainer", "__main__.py")
    command = shlex.join(["accel-trainer", *words] if installed else ["accelerate", "launch", program, *words])
    return f"cd {shlex.quote(str(environment.get('folder', '.')))}\n{command}"
