"""The table of results, the predictions on disk, and their plots."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from accel_trainer import new_figure, to_png, writing
from accel_trainer.tasks.traffic.metrics import NAMES
from accel_trainer.tasks.traffic.series import Floats, Integers
from accel_trainer.tasks.traffic.windows import Windows

Baselines = dict[str, dict[str, float]]

PLOTTED_STEPS = 600


def table(metrics: dict[str, Any], baselines: dict[str, Baselines], horizon: int) -> str:
    """`baselines` is by split."""

    def line(label: str, cells: list[Any]) -> str:
        texts = (cell if isinstance(cell, str) else f"{math.nan if cell is None else cell:.4f}" for cell in cells)
        return f"  {label:<20}" + "".join(f"{text:>12}" for text in texts)

    columns = [(split, name) for split in baselines for name in NAMES]
    lines = [line("", [f"{split} {name.upper()}" + "%" * (name == "mape") for split, name in columns])]
    for label, suffix in [*((f"horizon {h}", f"/{h}") for h in range(1, horizon + 1)), ("pooled", "")]:
        lines.append(line(label, [metrics.get(f"{split}/{name}{suffix}") for split, name in columns]))
    for baseline in next(iter(baselines.values())):
        lines.append(line(baseline, [baselines[split][baseline][name] for split, name in columns]))
    return "\n".join(lines)


def write_predictions(folder: Path, test: Windows, parts: list[tuple[Integers, Floats]]) -> None:
    """test_pred.npy and test_true.npy, (windows, horizon, sensors), with a last axis only for several channels."""
    config = test.config
    ahead = test.starts.start + config.input_length + np.arange(config.horizon)
    shape = (len(test), *parts[0][1].shape[1 : 3 if len(config.output_channels) == 1 else 4])
    parts = sorted(parts, key=lambda part: part[0][0])

    def truth(windows: Integers) -> Floats:
        values = test.series.values[windows[:, None] + ahead].take(list(config.output_channels), 3)
        return np.nan_to_num(values) if config.zero_is_missing else values

    for name, pieces in (("test_pred", (part[1] for part in parts)), ("test_true", (truth(part[0]) for part in parts))):
        aside = folder / f".{name}.partial"
        with writing(folder / f"{name}.npy"):
            folder.mkdir(exist_ok=True)
            with aside.open("wb") as file:  # Piece by piece, so that neither array is ever held twice.
                np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
                file.writelines(piece.astype("<f4").tobytes() for piece in pieces)
            aside.replace(folder / f"{name}.npy")


def plot_forecast(folder: Path, test: Windows) -> bytes:
    """The quietest, the median and the busiest sensor, at the first and last horizon."""
    series, config = test.series, test.config
    forecast = np.load(folder / "test_pred.npy", mmap_mode="r")[:PLOTTED_STEPS]
    forecast = forecast if forecast.ndim == 3 else forecast[..., 0]
    first = test.starts.start + config.input_length
    steps = slice(first, first + len(forecast) + config.horizon - 1)
    times, truth = series.clock[steps].astype("datetime64[ms]"), series.values[steps, :, config.output_channels[0]]
    ranked = np.argsort(np.nansum(truth, 0))
    ranked = ranked if np.isnan(truth).all() else ranked[np.isfinite(truth[:, ranked]).any(0)]
    chosen = list(dict.fromkeys(ranked[[-1, len(ranked) // 2, 0]]))
    figure = new_figure(10, 2.4 * len(chosen))
    for axes, sensor in zip(figure.subplots(len(chosen), sharex=True, squeeze=False)[:, 0], chosen, strict=True):
        axes.plot(times, truth[:, sensor], color="0.6", linewidth=1, label="truth")
        for h in sorted({1, config.horizon}):
            axes.plot(times[h - 1 :][: len(forecast)], forecast[:, h - 1, sensor], linewidth=1, label=f"horizon {h}")
        axes.set_title(f"sensor {series.sensors[sensor]}", loc="left", parse_math=False)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=3)
    figure.autofmt_xdate()
    return to_png(figure)


def plot_errors(metrics: dict[str, Any], baselines: Baselines, horizon: int) -> bytes:
    figure, steps = new_figure(10, 3.2), range(1, horizon + 1)
    for axes, name in zip(figure.subplots(1, len(NAMES)), NAMES, strict=True):
        axes.plot(steps, [metrics[f"test/{name}/{h}"] for h in steps], marker="o", label="model")
        for index, (baseline, scores) in enumerate(baselines.items(), 1):
            axes.axhline(scores[name], color=f"C{index}", linestyle=":", label=f"{baseline}, pooled")
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.set(xlabel="horizon", title=f"test {name.upper()}" + " (%)" * (name == "mape"), ylim=(0, None))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return to_png(figure)
