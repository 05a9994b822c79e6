"""`accel-trainer predict RUN recent.csv`: from the latest readings to a table of the next ones."""

import csv
import dataclasses
import io
import logging
import re
import sys
import tempfile
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone, tzinfo
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import tyro
from torch import Tensor, nn

from accel_trainer import Draw, Progress, UsageError, parse_arguments, printable, refuse_overwriting, replace_file
from accel_trainer.tasks.traffic.calling import OutputScale, raw_forecast
from accel_trainer.tasks.traffic.config import FileConfig, SeriesConfig
from accel_trainer.tasks.traffic.loading import load_series
from accel_trainer.tasks.traffic.network import Network
from accel_trainer.tasks.traffic.series import SECOND_MS, Floats, Series, show_time
from accel_trainer.tasks.traffic.windows import Windows

log = logging.getLogger(__name__)

_LIKE_A_FORMULA = re.compile(r"[=+\-@\t\r]")
_NEGATIVE_NUMBER = re.compile(r"-[\d.]+")


class Request(NamedTuple):
    recent: str
    to: str | None
    data: SeriesConfig  # The run's, with the settings for reading `recent`.


class Forecast(NamedTuple):
    request: Request
    series: Series  # What it follows on from.
    values: Floats  # (horizon, sensors, channels)


def predict(model: nn.Module, argv: list[str], trained: SeriesConfig, network: Network) -> None:
    request, series, values = _forecast(model, argv, trained, network)
    _write(_forecast_csv(series, values, trained.output_channels, request.data.timezone), request)


def forecast_frame(
    model: nn.Module, recent: Any, flags: list[str], trained: SeriesConfig, network: Network
) -> pd.DataFrame:
    """A column for each sensor, and a row for each time or, with several channels, time and channel."""
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(recent, pd.DataFrame):  # Through a file, so that it is read exactly as one would be.
            recent.rename(columns=str).to_parquet(Path(folder, "DataFrame.parquet"))
            recent = Path(folder, "DataFrame.parquet")
        request, series, values = _forecast(model, [*flags, "--", str(recent)], trained, network)

    zone = request.data.timezone
    times = [pd.Timestamp(_time_after(series, ahead, zone)) for ahead in range(1, len(values) + 1)]
    index = pd.DatetimeIndex([time.tz_convert(zone) if zone and time.tz else time for time in times], name="timestamp")
    rows = values.transpose(0, 2, 1).reshape(-1, len(series.sensors))
    if len(trained.output_channels) > 1:
        index = pd.MultiIndex.from_product([index, trained.output_channels], names=["timestamp", "channel"])
    return pd.DataFrame(rows, index, list(series.sensors))


def _forecast(model: nn.Module, argv: list[str], trained: SeriesConfig, network: Network) -> Forecast:
    # The file is read as the training file was, but for its clock. If that fails, it may have another layout.
    request = _parse_request(argv, dataclasses.replace(trained, start=None, interval=None))
    try:
        series = load_series(request.recent, request.data, network)
    except UsageError:
        afresh = dataclasses.asdict(FileConfig(timezone=trained.timezone))
        request = _parse_request(argv, dataclasses.replace(trained, **afresh))
        series = load_series(request.recent, request.data, network)
    if not series.dated:
        raise UsageError(f"{request.recent} has no timestamps. Give the time of its first row with --data.start.")
    series = network.adapt(series, request.recent)

    device = next(model.parameters()).device
    batch = {name: value.to(device) for name, value in _last_window(series, request, network).items()}
    (forecast,) = raw_forecast(model, batch, OutputScale(network.scaler, trained.output_channels))
    return Forecast(request, series, forecast.cpu().numpy())


def _parse_request(argv: list[str], defaults: SeriesConfig) -> Request:
    """A --data flag that is not given has its value in `defaults`."""
    reading = FileConfig(**{each.name: getattr(defaults, each.name) for each in dataclasses.fields(FileConfig)})

    @dataclass
    class Arguments:
        """Forecast the steps after a file's last."""

        recent: tyro.conf.Positional[Annotated[str, tyro.conf.arg(metavar="FILE")]]
        """The latest readings, in any format that training takes."""
        to: Annotated[str | None, tyro.conf.arg(aliases=["--out"])] = None
        """Write the CSV here, and not to standard output."""
        data: FileConfig = field(default_factory=lambda: reading)

    given = parse_arguments(Arguments, argv, "accel-trainer predict RUN")
    return Request(given.recent, given.to, dataclasses.replace(defaults, **dataclasses.asdict(given.data)))


def _last_window(series: Series, request: Request, network: Network) -> dict[str, Tensor]:
    """A batch of one, whose inputs end where the series does."""
    length = request.data.input_length
    if len(series.values) < length:
        raise UsageError(f"{request.recent} has {len(series.values)} steps, and the model needs the last {length}.")
    start = len(series.values) - length
    windows = Windows(series, range(start, start + 1), request.data, network.scaler, network.weekdays)
    zero = np.zeros(1, np.int64)
    batch = windows.batch(Draw(indices=zero, epochs=zero, seeds=zero.astype(np.uint64), progress=Progress(0, 0, 0)))

    has_readings = batch["observed"].any(dim=(0, 1, 3))
    silent = int((~has_readings).sum())
    if silent:
        log.warning("%d sensor(s) have no reading in the last %d steps.", silent, length)
    return batch


def _forecast_csv(series: Series, forecast: Floats, channels: tuple[int, ...], zone_name: str | None) -> str:
    """`forecast` is (horizon, sensors, channels). One row for each step or, with several channels, step and channel."""
    several_channels = len(channels) > 1
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    titles = ["timestamp", "channel"] if several_channels else ["timestamp"]
    writer.writerow(titles + [_escape_formula(sensor) for sensor in series.sensors])
    for ahead, readings in enumerate(forecast, 1):
        time = _time_after(series, ahead, zone_name)
        for channel, values in zip(channels, readings.T, strict=True):
            labels = [time, str(channel)] if several_channels else [time]
            writer.writerow(labels + [np.format_float_positional(value, trim="-") for value in values])
    return text.getvalue()


def _time_after(series: Series, steps: int, zone_name: str | None) -> str:
    """The time so many steps after the last, with its UTC offset if that is known."""
    later = steps * series.interval
    if series.end_instant is None:
        return show_time(series.clock[-1] + later)
    zone: tzinfo
    if zone_name:
        zone = ZoneInfo(zone_name)
    else:
        zone = timezone(timedelta(milliseconds=int(series.clock[-1] - series.end_instant)))
    return datetime.fromtimestamp((series.end_instant + later) / SECOND_MS, zone).isoformat(" ")


def _escape_formula(sensor: str) -> str:
    """A spreadsheet would run an id that begins like a formula."""
    if _LIKE_A_FORMULA.match(sensor) and not _NEGATIVE_NUMBER.fullmatch(sensor):
        return f"'{sensor}"
    return sensor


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
