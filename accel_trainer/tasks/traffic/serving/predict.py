"""`accel-trainer predict RUN recent.csv`: from the latest readings to a table of the next ones."""

import csv
import dataclasses
import io
import logging
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta, timezone
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd
import tyro
from torch import Tensor, nn

from accel_trainer import Count, UsageError, parse_arguments, printable, refuse_overwriting, replace_file
from accel_trainer.tasks.traffic.config import FileConfig, SeriesConfig, TrafficConfig
from accel_trainer.tasks.traffic.data.features import describe_needs, steps_of_history
from accel_trainer.tasks.traffic.data.loading import load_series, reading_for
from accel_trainer.tasks.traffic.data.network import Network
from accel_trainer.tasks.traffic.data.windows import Windows
from accel_trainer.tasks.traffic.models.forecaster import Shape, find_forecaster
from accel_trainer.tasks.traffic.models.forward import ForwardPass
from accel_trainer.tasks.traffic.readers.timestamps import to_milliseconds
from accel_trainer.tasks.traffic.scoring.predictions import escape_formula, forecast_on_the_cpu
from accel_trainer.tasks.traffic.series import Floats, Series, listed

log = logging.getLogger(__name__)


# The last window


class LastWindow(NamedTuple):
    batch: dict[str, Tensor]  # Of one.
    times: pd.DatetimeIndex  # Of the steps ahead, with their zone if that is known.


def last_window(series: Series, wanted: list[int], path: str, data: SeriesConfig, network: Network) -> LastWindow:
    """The batch that ends with a file's last readings. `wanted` are the places of the sensors that the file has."""
    features = network.features
    origin = _origin(series, data) if features.future else len(series.values)
    if origin < data.input_length:
        raise UsageError(f"{path} has {origin} steps, and the model needs the last {data.input_length}.")
    if origin < (best := steps_of_history(data, features, network.interval)) and features.has_head:
        log.warning("%s has %d steps. The forecast is better with %d, which the model can use.", path, origin, best)

    times = _times(series, np.arange(origin, origin + data.horizon), data.timezone)
    start = origin - data.input_length
    windows = Windows(_until(series, origin, times), range(start, start + 1), data, features)
    batch = windows.at(np.zeros(1, np.int64))
    for index, column in enumerate(features.future):
        is_absent = batch["future"][0, data.input_length :, wanted, index].isnan().all(1)
        if origin + data.horizon > len(series.values) or (is_absent.all() and column.categories is None):
            raise UsageError(
                f"{path} must have {column.name} for the {data.horizon} steps after its last reading, from "
                f"{times[0]}. Add those rows, and leave their readings empty."
            )
        if is_absent.any():
            log.warning("%s is missing in %d of the %d steps ahead.", column.name, is_absent.sum(), data.horizon)
    _warn_of_gaps(batch["readings"][0].isnan().all(2), series, wanted, network)
    return LastWindow(batch, times)


def _origin(series: Series, data: SeriesConfig) -> int:
    """The step after the last reading. The rows from there on hold what is known ahead."""
    with_readings = np.flatnonzero(series.share_observed(data.input_channels))
    return int(with_readings[-1]) + 1 if with_readings.size else max(0, len(series.values) - data.horizon)


def _times(series: Series, steps: np.ndarray, zone: str | None) -> pd.DatetimeIndex:
    after_the_end = (steps - (len(series.values) - 1)) * series.interval
    if series.end_instant is None:
        return pd.DatetimeIndex(pd.to_datetime(series.clock[-1] + after_the_end, unit="ms"), name="timestamp")
    last_offset = timezone(timedelta(milliseconds=int(series.clock[-1] - series.end_instant)))
    instants = pd.to_datetime(series.end_instant + after_the_end, unit="ms", utc=True)
    return pd.DatetimeIndex(instants.tz_convert(zone or last_offset), name="timestamp")


def _until(series: Series, origin: int, times: pd.DatetimeIndex) -> Series:
    """The series, cut or lengthened to end with `times`."""

    def fitted(values: Floats) -> Floats:
        steps = origin + len(times)
        padding = np.full((max(0, steps - len(values)), *values.shape[1:]), np.nan, np.float32)
        return np.concatenate([values[:steps], padding])

    return dataclasses.replace(
        series,
        values=fitted(series.values),
        clock=np.concatenate([series.clock[:origin], to_milliseconds(times.tz_localize(None))]),
        covariates={name: each._replace(values=fitted(each.values)) for name, each in series.covariates.items()},
    )


def _warn_of_gaps(missing: Tensor, series: Series, wanted: list[int], network: Network) -> None:
    """Warn of silent and late sensors. `missing` is (steps, sensors)."""
    silent = [series.sensors[place] for place in wanted if missing[:, place].all()]
    if silent:
        log.warning("%d sensor(s) have no reading in the last %d steps: %s.", len(silent), len(missing), listed(silent))
    late = [series.sensors[place] for place in wanted if missing[-1, place]]
    if late and network.features.published:
        log.warning(
            "The last reading is missing for %s. This model was not trained for gaps, so those forecasts may be far "
            "off. One that is trained from scratch, without --data.protocol published, allows for them.",
            listed(late),
        )


# From a request to a table


class Request(NamedTuple):
    recent: str
    to: str | None
    data: SeriesConfig  # The run's, with the settings for reading `recent`.
    with_means: bool = False


class Answer(NamedTuple):
    request: Request
    table: pd.DataFrame

    def write(self) -> None:
        _write(_as_csv(self.table), self.request)


@contextmanager
def as_a_file(recent: Any) -> Iterator[str]:
    """A DataFrame goes through a file, so that it is read exactly as one would be. A path stays as it is."""
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(recent, pd.DataFrame):
            recent.rename(columns=str).to_parquet(Path(folder, "DataFrame.parquet"))
            recent = Path(folder, "DataFrame.parquet")
        yield str(recent)


@dataclass
class Predictor:
    model: nn.Module
    forward_pass: ForwardPass
    network: Network
    trained: SeriesConfig

    def answer(self, argv: list[str]) -> Answer:
        request, series = self._read(argv)
        return Answer(request, self.forecast(series, request))

    def _read(self, argv: list[str]) -> tuple[Request, Series]:
        """Read a file as the training file was, but for its clock. If that fails, it may have another layout."""
        needs = describe_needs(self.trained, self.network.features, self.network.interval)
        request = _parse_request(argv, dataclasses.replace(self.trained, start=None, interval=None), needs)
        log.info("This model needs %s", needs)
        try:
            series = self._load(request)
        except UsageError:
            afresh = FileConfig(timezone=self.trained.timezone, missing_values=self.trained.missing_values)
            request = _parse_request(argv, dataclasses.replace(self.trained, **dataclasses.asdict(afresh)), needs)
            series = self._load(request)
        if not series.dated:
            raise UsageError(f"{request.recent} has no timestamps. Give the time of its first row with --data.start.")
        return request, series

    def _load(self, request: Request) -> Series:
        return load_series(request.recent, request.data, reading_for(request.data, self.network, is_other_data=True))

    def forecast(self, series: Series, request: Request) -> pd.DataFrame:
        """A row for each time or, with several channels, time and channel; a column for each sensor, then quantile."""
        series = self.network.with_our_ids(series, request.recent)
        present = set(series.sensors)
        series = self.network.with_our_categories(self.network.in_our_order(series))
        places = [place for place, sensor in enumerate(series.sensors) if sensor in present]
        sensors = [series.sensors[place] for place in places]
        batch, times = last_window(series, places, request.recent, request.data, self.network)
        log.info("Forecasting from %s to %s.", times[0], times[-1])
        point, quantiles, mean, *_ = forecast_on_the_cpu(self.forward_pass, self.model, batch)

        channels = self.trained.output_channels
        index: pd.Index = times
        if len(channels) > 1:
            index = pd.MultiIndex.from_product([times, channels], names=["timestamp", "channel"])
        by_suffix = {"": point[0]}
        if quantiles is not None:
            for place, level in enumerate(self.forward_pass.levels):
                by_suffix[f"_q{level:g}"] = quantiles[0, ..., place]
        if request.with_means:
            if mean is None:
                raise UsageError(
                    "--mean: this model forecasts only the median. One that is trained now, by default, has both."
                )
            by_suffix["_mean"] = mean[0]
        tables = [
            pd.DataFrame(values[:, places].mT.flatten(0, 1).numpy(), index, sensors).add_suffix(suffix)
            for suffix, values in by_suffix.items()
        ]
        return pd.concat(tables, axis=1)


@dataclass
class _Arguments:
    recent: tyro.conf.Positional[Annotated[str, tyro.conf.arg(metavar="FILE")]]
    """The latest readings, in any format that training takes."""
    to: Annotated[str | None, tyro.conf.arg(aliases=["--out"])] = None
    """Write the CSV here, and not to standard output."""
    mean: bool = False
    """Also write each sensor's mean, which is the forecast to add up. The first columns are medians."""


def answer_without_a_run(model: nn.Module, config: TrafficConfig, argv: list[str]) -> Answer:
    """A pretrained forecaster's answer. All that a run would have stored follows from the flags and the file."""

    @dataclass
    class Data(FileConfig):
        horizon: Count = config.data.horizon
        """Steps out."""
        holidays: str | None = config.data.holidays
        """The country or region whose public holidays the model is told."""

    @dataclass
    class Model:
        quantiles: tuple[float, ...] = config.model.quantiles
        """Forecast these too, as in 0.1 0.9. They are the model's own, and are not calibrated."""
        history: Count | None = config.model.history
        """Steps that it is given. Default: eight weeks, from 512 to 2,688 steps."""

    @dataclass
    class Arguments(_Arguments):
        """Forecast the steps after a file's last."""

        data: Data = field(default_factory=lambda: Data(**_file_settings(config.data)))
        model: Model = field(default_factory=Model)

    given = parse_arguments(Arguments, argv, "accel-trainer predict MODEL")
    if given.data.horizon < 1:
        raise UsageError(f"--data.horizon {given.data.horizon}: expected at least one step.")
    data = dataclasses.replace(config.data, path=given.recent, input_length=1, **dataclasses.asdict(given.data))
    config = dataclasses.replace(
        config, data=data, model=dataclasses.replace(config.model, **dataclasses.asdict(given.model))
    )
    config.check()
    series = load_series(given.recent, data)
    network = Network.of(series, config, len(series.values), find_forecaster(config.model.name), None, resuming=False)
    forward_pass = ForwardPass(network, config, Shape.of(data, len(series.sensors), series.interval))
    request = Request(given.recent, given.to, data, given.mean)
    return Answer(request, Predictor(model, forward_pass, network, data).forecast(series, request))


def _file_settings(data: SeriesConfig) -> dict[str, Any]:
    return {each.name: getattr(data, each.name) for each in dataclasses.fields(FileConfig)}


def _parse_request(argv: list[str], defaults: SeriesConfig, needs: str) -> Request:
    """A --data flag that is not given has its value in `defaults`."""
    reading = FileConfig(**_file_settings(defaults))

    @dataclass
    class Arguments(_Arguments):
        data: FileConfig = field(default_factory=lambda: reading)

    Arguments.__doc__ = f"Forecast the steps after a file's last. This model needs {needs}"
    given = parse_arguments(Arguments, argv, "accel-trainer predict RUN")
    return Request(given.recent, given.to, dataclasses.replace(defaults, **dataclasses.asdict(given.data)), given.mean)


def _as_csv(forecast: pd.DataFrame) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*forecast.index.names, *map(escape_formula, forecast.columns)])
    for labels, values in zip(forecast.index.to_frame().to_numpy(object), forecast.to_numpy(), strict=True):
        writer.writerow([*labels, *(np.format_float_positional(value, trim="-") for value in values)])
    return text.getvalue()


def _write(text: str, request: Request) -> None:
    if request.to is None:
        sys.stdout.write(printable(text))
    elif Path(request.to).resolve() == Path(request.recent).resolve():
        raise UsageError(f"--to {request.to} would overwrite the readings. Name another file.")
    else:
        refuse_overwriting(Path(request.to), "--to", lambda earlier: _has_the_same_shape(earlier, text.encode()))
        replace_file(Path(request.to), text.encode())


def _has_the_same_shape(earlier: bytes, forecast: bytes) -> bool:
    """Readings may have a forecast's header, but seldom its length too."""
    has_the_header = earlier.partition(b"\n")[0] == forecast.partition(b"\n")[0]
    return has_the_header and earlier.count(b"\n") == forecast.count(b"\n")
