"""The table of results, the predictions on disk, and their plots."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from accel_trainer import new_figure, text_table, to_png, writing
from accel_trainer.tasks.traffic.baselines import BaselineScores
from accel_trainer.tasks.traffic.metrics import METRICS, BatchForecast
from accel_trainer.tasks.traffic.series import Floats, Integers
from accel_trainer.tasks.traffic.windows import Windows

PLOTTED_STEPS = 600


def table(metrics: dict[str, Any], baselines: dict[str, BaselineScores], horizon: int) -> str:
    """A column for each split of `baselines` and each metric; a row for each horizon, for all, and each baseline."""
    columns = [(split, name) for split in baselines for name in METRICS]
    header = [""]
    for split, name in columns:
        unit = "%" if name == "mape" else ""
        header.append(f"{split} {name.upper()}{unit}")

    rows = []
    for ahead in range(1, horizon + 1):
        rows.append(_row(f"horizon {ahead}", [metrics.get(f"{split}/{name}/{ahead}") for split, name in columns]))
    rows.append(_row("pooled", [metrics.get(f"{split}/{name}") for split, name in columns]))
    first_split = next(iter(baselines))
    for baseline in baselines[first_split]:
        rows.append(_row(baseline, [baselines[split][baseline][name] for split, name in columns]))
    return text_table(header, rows)


def _row(label: str, values: Iterable[float | None]) -> list[str]:
    numbers = [math.nan if value is None else value for value in values]
    return [label, *(f"{number:.4f}" for number in numbers)]


def write_predictions(folder: Path, test: Windows, forecasts: list[BatchForecast]) -> None:
    """test_pred.npy and test_true.npy, (windows, horizon, sensors), with a last axis only for several channels."""
    _, horizon, sensors, channels = forecasts[0].values.shape
    shape = (len(test), horizon, sensors) if channels == 1 else (len(test), horizon, sensors, channels)
    in_order = sorted(forecasts, key=lambda batch: batch.windows[0])
    _write_array(folder / "test_pred.npy", shape, (batch.values for batch in in_order))
    _write_array(folder / "test_true.npy", shape, (_truth(test, batch.windows) for batch in in_order))


def _truth(test: Windows, windows: Integers) -> Floats:
    config = test.config
    steps = test.starts.start + windows[:, None] + config.input_length + np.arange(config.horizon)
    values = test.series.values[steps].take(list(config.output_channels), 3)
    return np.nan_to_num(values) if config.zero_is_missing else values


def _write_array(path: Path, shape: tuple[int, ...], pieces: Iterable[Floats]) -> None:
    """Piece by piece, so that the array is never held twice."""
    partial = path.with_name(f".{path.stem}.partial")
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        with partial.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
            file.writelines(piece.astype("<f4").tobytes() for piece in pieces)
        partial.replace(path)


def plot_forecast(folder: Path, test: Windows) -> bytes:
    """The first output channel of a few sensors, at the first and last horizon."""
    series = test.series
    config = test.config
    forecast = np.load(folder / "test_pred.npy", mmap_mode="r")[:PLOTTED_STEPS]
    if len(config.output_channels) > 1:
        forecast = forecast[..., 0]
    first = test.starts.start + config.input_length
    steps = slice(first, first + len(forecast) + config.horizon - 1)
    times = series.clock[steps].astype("datetime64[ms]")
    truth = series.values[steps, :, config.output_channels[0]]

    sensors = _sensors_to_plot(truth)
    figure = new_figure(10, 2.4 * len(sensors))
    panels = figure.subplots(len(sensors), sharex=True, squeeze=False)[:, 0]
    for axes, sensor in zip(panels, sensors, strict=True):
        axes.plot(times, truth[:, sensor], color="0.6", linewidth=1, label="truth")
        for ahead in sorted({1, config.horizon}):
            forecast_times = times[ahead - 1 : ahead - 1 + len(forecast)]
            axes.plot(forecast_times, forecast[:, ahead - 1, sensor], linewidth=1, label=f"horizon {ahead}")
        axes.set_title(f"sensor {series.sensors[sensor]}", loc="left", parse_math=False)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=3)
    figure.autofmt_xdate()
    return to_png(figure)


def _sensors_to_plot(truth: Floats) -> list[int]:
    """The busiest, the median and the quietest of those with readings, each once. `truth` is (steps, sensors)."""
    ranked = np.argsort(np.nansum(truth, 0))
    has_readings = np.isfinite(truth[:, ranked]).any(0)
    if has_readings.any():
        ranked = ranked[has_readings]
    return list(dict.fromkeys([ranked[-1], ranked[len(ranked) // 2], ranked[0]]))


def plot_errors(metrics: dict[str, Any], baselines: BaselineScores, horizon: int) -> bytes:
    figure = new_figure(10, 3.2)
    horizons = range(1, horizon + 1)
    for axes, name in zip(figure.subplots(1, len(METRICS)), METRICS, strict=True):
        axes.plot(horizons, [metrics[f"test/{name}/{ahead}"] for ahead in horizons], marker="o", label="model")
        for index, (baseline, scores) in enumerate(baselines.items(), 1):
            axes.axhline(scores[name], color=f"C{index}", linestyle=":", label=f"{baseline}, pooled")
        axes.xaxis.get_major_locator().set_params(integer=True)
        unit = " (%)" if name == "mape" else ""
        axes.set(xlabel="horizon", title=f"test {name.upper()}{unit}", ylim=(0, None))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return to_png(figure)
