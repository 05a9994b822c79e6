"""The wording of a run's progress and ending in the log."""

import logging
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accel_trainer.config.durations import format_seconds
from accel_trainer.counters import Measurement
from accel_trainer.io.display import WIDTH, figure_text, text_table
from accel_trainer.io.jsonl import headline

log = logging.getLogger(__name__)

#: The one text that is given as bytes, to keep it off the screen, and is still shown in the report.
DATA_REPORT = "data_report.txt"
SPEEDS = {
    "updates_per_second": "updates/s",
    "mean_train_step_ms": "ms a training step",
    "mean_inference_step_ms": "ms an inference step",
}
RESOURCES = {"cpu_percent": ("CPU", "%"), "memory_mib": ("memory", " MiB"), "gpu_memory_mib": ("GPU", " MiB")}


def metrics_line(label: str, metrics: Mapping[str, float | None], remark: str) -> str:
    """What does not fit goes on in further lines, each with the label, so that grep finds whole facts."""
    items = [f"{name} {figure_text(value)}" for name, value in headline(metrics).items()]
    lines = [label]
    for item in filter(None, [*items, remark]):
        if len(f"{lines[-1]}  {item}") > WIDTH:
            lines.append(label)
        lines[-1] += f"  {item}"
    return "\n".join(lines)


def title_of(exhibit: Path) -> str:
    return exhibit.stem.replace("_", " ").capitalize()


def status_line(
    shown: Mapping[str, float], lr: float, speed: str, memory: Mapping[str, float], seconds_left: float
) -> str:
    mib = memory.get("gpu_memory_mib", memory["memory_mib"])
    left = format_seconds(seconds_left)
    figures = "  ".join(f"{name} {value:.4f}" for name, value in shown.items())
    return f"{figures}  lr {lr:.2e}  {speed}  {mib:,.0f} MiB  {left} left"


def log_skip(step: int, measurement: Measurement, reason: str) -> None:
    details = f"loss {measurement.loss:.4g}, gradient norm {measurement.grad_norm:.4g}"
    if measurement.loss_scale is not None:
        details += f", loss scale {measurement.loss_scale:g}"
    log.warning("Update %d skipped: %s (%s).", step, reason, details)


def log_ending(summary: Mapping[str, Any], folder: Path | None) -> None:
    status = summary["status"].replace("_", " ").capitalize()
    ending = f"{status} at update {summary['step']} ({summary['stop_reason']})."
    if summary.get("best_step") not in (None, summary["step"]):
        ending += f" The results are of the best weights, from update {summary['best_step']}."
    log.info("%s", ending)
    if summary["metrics"]:
        table = _results_table(summary["metrics"], summary.get("initial_metrics") or {})
        log.info("%s", textwrap.indent(table, "  "))

    usage = summary["usage"]
    times = [f"{format_seconds(usage['total_seconds'])} in all"]
    times += [f"{usage[key]:.1f} {words}" for key, words in SPEEDS.items() if usage[key] is not None]
    log.info("  time     %s", ", ".join(times))
    for key, (label, unit) in RESOURCES.items():
        if f"mean_{key}" in usage:
            log.info("  %-8s mean %.0f%s, peak %.0f%s", label, usage[f"mean_{key}"], unit, usage[f"peak_{key}"], unit)

    if folder is not None:
        advice = "; the same command resumes it" if summary["status"] == "preempted" else ""
        log.info("  folder   %s%s", folder, advice)
    if isinstance(summary.get("verdict"), str):
        log.info("%s", textwrap.fill(summary["verdict"], WIDTH))


def _results_table(best: Mapping[str, float], initial: Mapping[str, float]) -> str:
    """A row for each metric, and a column for each split."""
    columns: dict[str, dict[str, float]] = {}
    for suffix, metrics in ((" before", initial), ("", best)):
        for key, value in headline(metrics).items():
            split, _, name = key.partition("/")
            columns.setdefault(split + suffix, {})[name] = value
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [[name, *(figure_text(column.get(name)) for column in columns.values())] for name in names]
    return text_table(["results", *columns], rows)
