"""`accel-trainer inspect traffic`: what was read."""

import numpy as np

from accel_trainer import Inspection, Split, text_table
from accel_trainer.tasks.traffic.config import SeriesConfig
from accel_trainer.tasks.traffic.data.features import Features, describe_needs
from accel_trainer.tasks.traffic.data.splits import truth_steps
from accel_trainer.tasks.traffic.series import Series, listed, show_interval, show_time

LISTED_SENSORS = 20
SHOWN_SENSORS = 4
SHOWN_STEPS = 3  # On each side of the moment of the forecast.


def inspection(
    series: Series, splits: dict[Split, range], data: SeriesConfig, features: Features, examples: int
) -> Inspection:
    observed = series.share_observed(data.output_channels, by_sensor=True)
    sections = {
        "Sensors, from the one with the most gaps": _sensors(series, data, observed),
        "Splits": _splits(series, splits, data),
    }
    if series.covariates:
        sections["Covariates"] = _covariates(series, features)
    sections["Forecasting"] = f"The model needs {describe_needs(data, features, series.interval)}"
    for number, start in enumerate(_spread_out(series, splits["train"], data, examples)):
        sections[f"Example {number + 1}, its last inputs and first truths"] = _window(series, data, start)
    facts = {
        "sensors": series.sensors,
        "steps": len(series.values),
        "missing_share": float(1 - observed.mean()),
        "interval": show_interval(series.interval),
        "start": show_time(series.clock[0]),
        "end": show_time(series.clock[-1]),
        "windows": {split: len(starts) for split, starts in splits.items()},
        "covariates": list(series.covariates),
        "days_before": features.days_before,
        "holidays": features.holidays,
    }
    return Inspection(sections, facts)


def _spread_out(series: Series, starts: range, data: SeriesConfig, count: int) -> list[int]:
    """The starts of `count` evenly spread windows that begin with a reading."""
    observed = series.share_observed(data.output_channels)[starts.start : starts.stop]
    candidates = np.array(starts)[observed > 0]
    count = min(count, len(candidates))
    return [int(candidates[number * len(candidates) // count]) for number in range(count)]


def _sensors(series: Series, data: SeriesConfig, observed: np.ndarray) -> str:
    rows = []
    for place in np.argsort(observed, kind="stable")[:LISTED_SENSORS]:
        readings = series.values[:, place, data.output_channels[0]]
        readings = readings[~np.isnan(readings)]
        figures = map(_shown, np.quantile(readings, [0, 0.5, 1]) if readings.size else [np.nan] * 3)
        rows.append([series.sensors[place], f"{1 - observed[place]:.1%}", *figures])
    more = len(series.sensors) - len(rows)
    table = text_table(["sensor", "missing", "least", "median", "most"], rows)
    return f"{table}\nand {more:,} more" if more else table


def _splits(series: Series, splits: dict[Split, range], data: SeriesConfig) -> str:
    rows = []
    for split, starts in splits.items():
        clock = series.clock[truth_steps(starts, data)]
        rows.append([split, f"{len(starts):,}", show_time(clock[0]), show_time(clock[-1])])
    return text_table(["split", "windows", "first truth", "last truth"], rows)


def _covariates(series: Series, features: Features) -> str:
    rows = []
    for known, columns in (("past", features.past), ("future", features.future)):
        for column in columns:
            values = series.covariates[column.name].values
            spread = f"{_shown(np.nanmin(values))} to {_shown(np.nanmax(values))}"
            kind = spread if column.categories is None else listed(column.categories)
            rows.append([column.name, known, f"{np.isnan(values).mean():.1%}", kind])
    return text_table(["column", "known in the", "missing", "values"], rows)


def _window(series: Series, data: SeriesConfig, start: int) -> str:
    """The first output channel of the first sensors, and the first one's covariates."""
    rows = []
    first_truth = start + data.input_length
    for step in range(max(start, first_truth - SHOWN_STEPS), first_truth + min(data.horizon, SHOWN_STEPS)):
        is_input = step < first_truth
        cells = [_shown(value) for value in series.values[step, :SHOWN_SENSORS, data.output_channels[0]]]
        for name, (values, categories) in series.covariates.items():
            value = values[step, 0] if is_input or name in data.future_columns else np.nan
            cells.append(_shown(value) if categories is None or np.isnan(value) else categories[int(value)])
        rows.append([show_time(series.clock[step]), "input" if is_input else "truth", *cells])
    return text_table(["time", "", *series.sensors[:SHOWN_SENSORS], *series.covariates], rows)


def _shown(value: float | np.floating) -> str:
    return "-" if np.isnan(value) else f"{value:g}"
