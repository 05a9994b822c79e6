"""report.html: the results and the loss curves, in one file that needs no network."""

import html
import math
from pathlib import Path
from typing import Any

from accel_trainer.files import replace_file
from accel_trainer.reporting.jsonl import headline, rows_backwards

MAX_POINTS = 600
WIDTH, HEIGHT, MARGIN = 720, 300, 48
COLOURS = {"train/loss": "#4c78a8", "val/loss": "#e4572e"}
STYLE = (
    "body{font:15px system-ui,sans-serif;max-width:760px;margin:2em auto;padding:0 1em}"
    "td{padding:2px 24px 2px 0;vertical-align:top;white-space:pre-wrap}svg{width:100%;font-size:12px}"
)


def write_page(folder: Path, summary: dict[str, Any]) -> None:
    title = html.escape(folder.resolve().name)
    facts = {key: value for key, value in summary.items() if not isinstance(value, dict) and value is not None}
    results = headline(summary["metrics"])
    page = (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{STYLE}</style>'
        f"<h1>{title}</h1>{_table(results)}{_chart(folder / 'metrics.jsonl')}{_table(facts)}</html>\n"
    )
    replace_file(folder / "report.html", page.encode(errors="backslashreplace"))


def _table(values: dict[str, Any]) -> str:
    texts = {key: f"{value:.6g}" if isinstance(value, float) else str(value) for key, value in values.items()}
    return f"<table>{''.join(f'<tr><td>{html.escape(k)}<td>{html.escape(v)}' for k, v in texts.items())}</table>"


def _chart(metrics: Path) -> str:
    curves: dict[str, list[tuple[int, float]]] = {name: [] for name in COLOURS}
    for _, row in rows_backwards(metrics):
        for name, points in curves.items():
            if isinstance(row.get(name), int | float) and math.isfinite(row[name]):
                points.append((row["step"], row[name]))
    curves = {name: points[:: len(points) // MAX_POINTS + 1] for name, points in curves.items() if points}
    if not curves:
        return ""
    steps, values = zip(*(point for points in curves.values() for point in points), strict=True)
    last, low, high = max(steps) or 1, min(values), max(values)
    right, bottom = WIDTH - 10, HEIGHT - 24
    across, up = (right - MARGIN) / last, (bottom - 10) / (high - low or 1)
    parts = [
        f'<path d="M{MARGIN} 10V{bottom}H{right}" fill="none" stroke="#888"/>',
        f'<text x="0" y="18">{high:.4g}</text><text x="0" y="{bottom}">{low:.4g}</text>',
        f'<text x="{right}" y="{HEIGHT - 6}" text-anchor="end">update {last}</text>',
    ]
    for index, (name, points) in enumerate(curves.items()):
        places = " ".join(f"{MARGIN + across * step:.1f},{bottom - up * (value - low):.1f}" for step, value in points)
        parts.append(f'<polyline points="{places}" fill="none" stroke="{COLOURS[name]}" stroke-width="2"/>')
        parts.append(f'<text x="{right}" y="{20 + 16 * index}" text-anchor="end" fill="{COLOURS[name]}">{name}</text>')
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="Loss by update">{"".join(parts)}</svg>'
