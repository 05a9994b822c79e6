"""The test split's forecasts on disk, and their errors by sensor."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from accel_trainer import replace_file
from accel_trainer.io.files import replacing
from accel_trainer.tasks.traffic.config import MetricsConfig
from accel_trainer.tasks.traffic.data.windows import Windows
from accel_trainer.tasks.traffic.models.forward import Forecast, ForwardPass
from accel_trainer.tasks.traffic.scoring.intervals import coverage_terms
from accel_trainer.tasks.traffic.scoring.metrics import error_terms, from_sums

#: {sensor: {metric: value}}, for those that have a reading to score.
SensorScores = dict[str, dict[str, float]]

_LIKE_A_FORMULA = re.compile(r"[=+\-@\t\r]")
_NEGATIVE_NUMBER = re.compile(r"-[\d.]+")


def forecast_on_the_cpu(forward_pass: ForwardPass, model: nn.Module, batch: dict[str, Tensor]) -> Forecast:
    device = next(model.parameters()).device
    point, quantiles, mean, *_ = forward_pass(model, {name: value.to(device) for name, value in batch.items()})
    return Forecast(point.cpu(), *(None if each is None else each.cpu() for each in (quantiles, mean)))  # type: ignore[arg-type]


def write_predictions(
    folder: Path, test: Windows, forward_pass: ForwardPass, model: nn.Module, batch_size: int, config: MetricsConfig
) -> SensorScores:
    """Write the test split's forecasts batch by batch, since all of them may be far larger than the series."""
    sums: Any = 0
    interval_sums: Any = 0
    has_interval = len(forward_pass.levels) > 1
    with ExitStack() as stack:
        files: dict[str, IO[bytes]] = {}
        write_rows = stack.enter_context(_table_file(folder / "test.parquet"))
        for first in range(0, len(test), batch_size):
            batch = test.at(np.arange(first, min(first + batch_size, len(test))))
            forecast = forecast_on_the_cpu(forward_pass, model, batch)
            for name, array in _arrays(forecast, batch, test).items():
                if name not in files:
                    shape = (len(test), *array.shape[1:])
                    files[name] = stack.enter_context(_array_file(folder / f"test_{name}.npy", shape))
                files[name].write(array.numpy().astype("<f4").tobytes())
            write_rows(_columns(forecast, batch, test, forward_pass.levels))
            terms = error_terms(forecast.point, batch["truth"], batch["scored"], config)
            sums = sums + _by_sensor(terms)
            if has_interval and forecast.quantiles is not None:
                interval_sums += _by_sensor(coverage_terms(forecast.quantiles, batch["truth"], batch["scored"]))

    scores = {sensor: from_sums(own) for sensor, own in zip(test.series.sensors, sums.T.numpy(), strict=True)}
    if has_interval:
        covered, width, count = interval_sums
        for place, own in enumerate(scores.values()):
            own["coverage"] = float(covered[place] / count[place])
            own["interval_width"] = float(width[place] / count[place])
    replace_file(folder / "errors_by_sensor.csv", _as_csv(scores).encode())
    return {sensor: own for sensor, own in scores.items() if not np.isnan(own["mae"])}


def _by_sensor(terms: list[Tensor]) -> Tensor:
    return torch.stack([term.sum((0, 1, 3), dtype=torch.float32) for term in terms]).double()


def _arrays(forecast: Forecast, batch: dict[str, Tensor], test: Windows) -> dict[str, Tensor]:
    """The arrays to write, with an axis of channels only if there are several."""
    zero_marks_a_gap = test.config.zero_is_missing is not False and not test.series.has_zeros
    truth = batch["truth"] if zero_marks_a_gap else torch.where(batch["scored"], batch["truth"], torch.nan)
    arrays = {"pred": forecast.point, "true": truth}
    if forecast.quantiles is not None:
        arrays["quantiles"] = forecast.quantiles
    return {name: array.squeeze(3) for name, array in arrays.items()}


def _columns(forecast: Forecast, batch: dict[str, Tensor], test: Windows, levels: Sequence[float]) -> dict[str, Any]:
    """A row for each window, step ahead, sensor and channel. Times are on the local clock."""
    _, horizon, sensors, channels = shape = forecast.point.shape
    time = batch["time"][:, -horizon:, :, None].numpy().astype("datetime64[ms]")
    columns: dict[str, Any] = {
        "origin": time[:, :1],
        "time": time,
        "ahead": np.arange(1, horizon + 1, dtype=np.int32)[:, None, None],
        "sensor": np.arange(sensors)[:, None],
        **({"channel": np.array(test.config.output_channels)} if channels > 1 else {}),
        "truth": torch.where(batch["scored"], batch["truth"], torch.nan),
        "forecast": forecast.point,
        **({} if forecast.mean is None else {"mean": forecast.mean}),
    }
    if forecast.quantiles is not None:
        columns |= {f"q{level:g}": values for level, values in zip(levels, forecast.quantiles.unbind(-1), strict=True)}
    flat: dict[str, Any] = {
        name: np.broadcast_to(np.asarray(values), shape).ravel() for name, values in columns.items()
    }
    return flat | {"sensor": pd.Categorical.from_codes(flat["sensor"], test.series.sensors)}


@contextmanager
def _table_file(path: Path) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gives what adds columns' rows to a Parquet file."""
    import pyarrow.parquet

    with replacing(path) as aside, ExitStack() as stack:
        writer = None

        def write(columns: dict[str, Any]) -> None:
            nonlocal writer
            table = pyarrow.table({name: pyarrow.array(values, from_pandas=True) for name, values in columns.items()})
            options = {"compression": "zstd", "use_dictionary": ["origin", "time", "ahead", "sensor", "truth"]}
            writer = writer or stack.enter_context(pyarrow.parquet.ParquetWriter(aside, table.schema, **options))
            writer.write_table(table)

        yield write


@contextmanager
def _array_file(path: Path, shape: tuple[int, ...]) -> Iterator[IO[bytes]]:
    with replacing(path) as aside, aside.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        yield file


def _as_csv(scores: SensorScores) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["sensor", *next(iter(scores.values()))])
    for sensor, own in scores.items():
        cells = ["" if np.isnan(value) else f"{value:.6g}" for value in own.values()]
        writer.writerow([escape_formula(sensor), *cells])
    return text.getvalue()


def escape_formula(sensor: str) -> str:
    """A spreadsheet would run an id that begins like a formula."""
    if _LIKE_A_FORMULA.match(sensor) and not _NEGATIVE_NUMBER.fullmatch(sensor):
        return f"'{sensor}"
    return sensor
