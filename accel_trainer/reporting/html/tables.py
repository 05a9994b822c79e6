"""The report's tables: results, their breakdown by class or horizon, and settings."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from accel_trainer.config.tree import flatten, without
from accel_trainer.io.jsonl import headline
from accel_trainer.reporting.html.history import Runs

Values = Mapping[str, Any]


class Column(NamedTuple):
    title: str
    values: Values  # By the row's label.


class Table(NamedTuple):
    columns: list[str]
    rows: dict[str, list[Any]]  # By their labels.
    title: str = ""


class _MetricOfPart(NamedTuple):
    """A metric of one class or horizon, as in test/ap/cat."""

    split: str
    metric: str
    part: str


def results(runs: Runs) -> Table:
    scores = _scores(runs)
    labels = keys_of(headline(column.values) for column in scores)
    return _table([*scores, *_baselines(runs)], labels)


def breakdowns(runs: Runs) -> list[Table]:
    """A row for each class, say. One run has a table for each split, and several have one for each metric."""
    alone = len(runs) == 1
    tables: dict[str, dict[str, dict[str, Any]]] = {}  # By title, column and row.
    for number, column in enumerate(_scores(runs)):
        for key, value in column.values.items():
            if key.count("/") < 2:
                continue
            name = _MetricOfPart(*key.split("/", 2))
            if alone:
                title = name.split
                heading = name.metric if number == 0 else f"{name.metric} {column.title}"
            else:
                title = f"{name.split}/{name.metric}"
                heading = column.title
            tables.setdefault(title, {}).setdefault(heading, {})[name.part] = value
    return [
        _table([Column(*each) for each in columns.items()], keys_of(columns.values()), title)
        for title, columns in tables.items()
    ]


def settings(runs: Runs) -> Table:
    """All of one run's; of several, those that differ."""
    columns = [Column(name, flatten(without(run.config, ["environment"]))) for name, run in runs.items()]
    table = _table(columns, keys_of(column.values for column in columns))
    if len(runs) == 1:
        return table
    differing = {key: values for key, values in table.rows.items() if len(set(map(repr, values))) > 1}
    differing.pop("out", None)  # It names the columns.
    return Table(table.columns, differing)


def keys_of(mappings: Iterable[Values]) -> list[str]:
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))


def _table(columns: list[Column], labels: list[str], title: str = "") -> Table:
    rows = {label: [column.values.get(label) for column in columns] for label in labels}
    return Table([column.title for column in columns], rows, title)


def _scores(runs: Runs) -> list[Column]:
    """The scores of the best weights, and then those of --eval.at-start."""
    columns = [Column(name, run.summary.get("metrics") or {}) for name, run in runs.items()]
    for name, run in runs.items():
        if initial := run.summary.get("initial_metrics"):
            columns.append(Column("before training" if len(runs) == 1 else f"{name} before training", initial))
    return columns


def _baselines(runs: Runs) -> list[Column]:
    """Once if all runs have the same, and otherwise each run's under its name."""
    first, *others = (run.baselines for run in runs.values())
    if all(other == first for other in others):
        return [Column(title, scores) for title, scores in first.items()]
    return [Column(f"{name}: {title}", scores) for name, run in runs.items() for title, scores in run.baselines.items()]
