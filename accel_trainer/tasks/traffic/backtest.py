"""What `accel-trainer backtest` makes of its runs."""

import statistics
from typing import Any

from accel_trainer import text_table
from accel_trainer.tasks.traffic.metrics import METRICS
from accel_trainer.tasks.traffic.results import title_of


def results(summaries: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """From each fold's summary, by its folder. A fold that diverged has no scores, and then there is no mean."""
    folds = []
    for folder, summary in summaries.items():
        pooled = {name: value for name, value in summary["metrics"].items() if name.count("/") == 1}
        folds.append(
            {
                "folder": folder,
                "status": summary["status"],
                "test_span": summary.get("test_span"),
                "metrics": {name: value for name, value in pooled.items() if name.startswith("test/")},
                "baselines": summary.get("baselines", {}),
            }
        )
    by_name = {name: [fold["metrics"].get(name) for fold in folds] for name in folds[0]["metrics"]}
    means = {name: statistics.fmean(values) for name, values in by_name.items() if None not in values}
    return {"backtest": "traffic", "folds": folds, "mean": means}


def table(found: dict[str, Any]) -> str:
    folds = found["folds"]
    titles = {f"test/{name}": title_of(name) for name in METRICS}
    if any("test/coverage" in fold["metrics"] for fold in folds):
        titles["test/coverage"] = "coverage"

    def cells(metrics: dict[str, float | None]) -> list[str]:
        return ["-" if metrics.get(key) is None else f"{metrics[key]:.4g}" for key in titles]

    rows = []
    for number, fold in enumerate(folds, 1):
        errors = {name: scores["mae"] for name, scores in fold["baselines"].items() if scores["mae"] is not None}
        best = min(errors, key=lambda name: errors[name], default=None)
        start = fold["test_span"][0] if fold["test_span"] else fold["status"]
        rows.append([number, start, *cells(fold["metrics"]), "-" if best is None else f"{errors[best]:.4g} ({best})"])
    rows.append(["mean", "", *cells(found["mean"]), ""])
    return text_table(["fold", "tested from", *titles.values(), "best baseline's MAE"], rows)
