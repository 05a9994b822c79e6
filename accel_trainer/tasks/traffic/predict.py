"""`accel-trainer predict RUN recent.csv`: from the latest readings to a table of the next ones."""

import argparse
import csv
import dataclasses
import io
import re
import typing
from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import numpy as np

from accel_trainer.tasks.traffic.config import FileConfig, SeriesConfig
from accel_trainer.tasks.traffic.series import Floats, Series, show_time


def parse_request(argv: list[str], trained: SeriesConfig) -> tuple[str, str | None, list[SeriesConfig]]:
    """The file to read, the file to write, and the ways to try reading: as the training file was, then afresh."""
    parser = argparse.ArgumentParser("accel-trainer predict RUN", description="Forecast the steps after a file's last.")
    parser.add_argument("recent", help="the latest readings, in any format that training takes")
    parser.add_argument("--to", "--out", help="write the CSV here, and not to standard output")
    for setting in dataclasses.fields(FileConfig):
        choices = typing.get_args(setting.type) if typing.get_origin(setting.type) is typing.Literal else None
        flag = f"--data.{setting.name.replace('_', '-')}"
        parser.add_argument(flag, dest=setting.name, choices=choices, help="as in training")
    given = {name: value for name, value in vars(parser.parse_args(argv)).items() if value is not None}
    recent, to = given.pop("recent"), given.pop("to", None)
    afresh = dataclasses.asdict(FileConfig(timezone=trained.timezone))
    as_trained: dict[str, typing.Any] = {"start": None, "interval": None}
    return recent, to, [dataclasses.replace(trained, **base | given) for base in (as_trained, afresh)]


def forecast_csv(series: Series, forecast: Floats, channels: tuple[int, ...], zone_name: str | None) -> str:
    """`forecast` is (horizon, sensors, channels). One row for each step or, with several channels, step and channel."""
    several = len(channels) > 1
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["timestamp", *["channel"] * several, *map(_inert, series.sensors)])
    for step, readings in enumerate(forecast, 1):
        time = show_time(series.clock[-1] + step * series.interval)
        if series.end_instant is not None:
            offset = timedelta(milliseconds=int(series.clock[-1] - series.end_instant))
            zone = ZoneInfo(zone_name) if zone_name else timezone(offset)
            time = datetime.fromtimestamp((series.end_instant + step * series.interval) / 1000, zone).isoformat(" ")
        for channel, values in zip(channels, readings.T, strict=True):
            writer.writerow([time, *[channel] * several, *(np.format_float_positional(v, trim="-") for v in values)])
    return text.getvalue()


def _inert(sensor: str) -> str:
    """A spreadsheet would run an id that begins like a formula."""
    return f"'{sensor}" if re.match(r"[=+\-@\t\r]", sensor) and not re.fullmatch(r"-[\d.]+", sensor) else sensor
