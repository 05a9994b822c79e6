"""A run's pictures."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn

from accel_trainer import new_figure, to_png
from accel_trainer.tasks.traffic.data.windows import Windows
from accel_trainer.tasks.traffic.models.forward import Forecast, ForwardPass
from accel_trainer.tasks.traffic.scoring.baselines import BaselineScores
from accel_trainer.tasks.traffic.scoring.metrics import METRICS
from accel_trainer.tasks.traffic.scoring.predictions import SensorScores, forecast_on_the_cpu
from accel_trainer.tasks.traffic.scoring.results import title_of
from accel_trainer.tasks.traffic.series import Integers

ORIGINS = 3
HORIZONS_OF_HISTORY = 3
#: A baseline with more than so many times the error of the best one, and of the model, would flatten the plot.
WORST_DRAWN = 2.0


def plot_forecasts(test: Windows, forward_pass: ForwardPass, model: nn.Module, scores: SensorScores) -> bytes:
    """Single forecasts of the first output channel, each after its history."""
    from matplotlib import dates

    windows = _windows_to_plot(test)
    point, quantiles, *_ = forecast_on_the_cpu(forward_pass, model, test.at(windows))
    sensors = _sensors_to_plot(scores) or {test.series.sensors[0]: "no readings"}
    figure = new_figure(11, 0.5 + 2.4 * len(sensors))
    panels = figure.subplots(len(sensors), len(windows), sharey="row", squeeze=False)
    for row, (sensor, note) in zip(panels, sensors.items(), strict=True):
        row[0].set_title(f"{sensor}: {note}", loc="left", parse_math=False)
        for index, axes in enumerate(row):
            one = Forecast(point[index], None if quantiles is None else quantiles[index])
            _plot_one(axes, test, int(windows[index]), test.series.sensors.index(sensor), one, forward_pass.levels)
            locator = dates.AutoDateLocator(minticks=2, maxticks=6)
            formatter = dates.ConciseDateFormatter(locator, show_offset=False)
            axes.xaxis.set(major_locator=locator, major_formatter=formatter)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=4)
    return to_png(figure)


def _plot_one(axes: Any, test: Windows, window: int, sensor: int, forecast: Forecast, levels: Sequence[float]) -> None:
    config = test.config
    origin = test.starts[window] + config.input_length
    history = slice(max(0, origin - max(config.input_length, HORIZONS_OF_HISTORY * config.horizon)), origin)
    ahead = slice(origin, origin + config.horizon)
    times = test.series.clock.astype("datetime64[ms]")
    readings = test.series.values[:, sensor, config.output_channels[0]]

    axes.set_xlabel(f"from {times[origin].item():%a %Y-%m-%d %H:%M}" if test.series.dated else "")
    axes.plot(times[history], readings[history], color="0.2", linewidth=1, label="history")
    axes.plot(times[ahead], readings[ahead], ".", color="0.2", markersize=4, label="truth")
    axes.plot(times[ahead], forecast.point[:, sensor, 0], color="C0", marker=".", markersize=2, label="forecast")
    if forecast.quantiles is not None:
        quantiles = forecast.quantiles[:, sensor, 0]
        inner = quantiles[:, 0] if len(levels) > 1 else forecast.point[:, sensor, 0]
        label = f"quantiles {levels[0]:g} to {levels[-1]:g}" if len(levels) > 1 else f"to quantile {levels[0]:g}"
        axes.fill_between(times[ahead], inner, quantiles[:, -1], color="C0", alpha=0.2, linewidth=0, label=label)


def _windows_to_plot(test: Windows) -> Integers:
    """Some windows, spread evenly over those whose origin has a reading."""
    origins = np.array(test.starts) + test.config.input_length
    has_readings = test.series.share_observed(test.config.output_channels)[origins] > 0
    windows = np.flatnonzero(has_readings) if has_readings.any() else np.arange(len(test))
    return np.unique(windows[(2 * np.arange(ORIGINS) + 1) * len(windows) // (2 * ORIGINS)])


def _sensors_to_plot(scores: SensorScores) -> dict[str, str]:
    """Some sensors, with a note on each."""
    ranked = sorted(scores, key=lambda sensor: scores[sensor]["mae"])
    if len(ranked) < 3:
        return {sensor: f"test MAE {scores[sensor]['mae']:.4g}" for sensor in ranked}
    chosen = {ranked[0]: "least", ranked[len(ranked) // 2]: "median", ranked[-1]: "largest"}
    return {sensor: f"{rank} test MAE, {scores[sensor]['mae']:.4g}" for sensor, rank in chosen.items()}


def plot_errors(metrics: dict[str, Any], baselines: BaselineScores, horizon: int, levels: Sequence[float]) -> bytes:
    names = [*METRICS, *(name for name in ("pinball", "coverage") if f"test/{name}" in metrics)]
    rows = 1 if len(names) == len(METRICS) else 2
    figure = new_figure(11, 0.4 + 2.8 * rows)
    horizons = range(1, horizon + 1)
    limit = WORST_DRAWN * max(metrics["test/mae"], min(scores["mae"] for scores in baselines.values()))
    baselines = {name: scores for name, scores in baselines.items() if scores["mae"] <= limit}
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, len(METRICS) if rows == 1 else 3, place)
        axes.plot(horizons, [metrics[f"test/{name}/{ahead}"] for ahead in horizons], marker=".", label="model")
        if name in METRICS:
            for index, (baseline, scores) in enumerate(baselines.items(), 1):
                axes.axhline(scores[name], color=f"C{index}", linestyle=":", label=f"{baseline}, pooled")
        if name == "coverage":
            axes.axhline(levels[-1] - levels[0], color="0.5", linestyle="--")
        axes.xaxis.get_major_locator().set_params(integer=True)
        title = title_of(name) if name in METRICS else name
        axes.set(xlabel="horizon", title=f"test {title}", ylim=(0, 1 if name == "coverage" else None))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    return to_png(figure)
