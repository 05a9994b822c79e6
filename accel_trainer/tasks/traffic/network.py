"""What is known of the sensors apart from their readings, and is stored with the weights."""

import dataclasses
import json
import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from accel_trainer import UsageError, read_json, user_path
from accel_trainer.tasks.traffic.config import SeriesConfig
from accel_trainer.tasks.traffic.readers import read_graph
from accel_trainer.tasks.traffic.series import (
    DAY_MS,
    DAYS_PER_WEEK,
    MONDAY,
    SATURDAY,
    Floats,
    Series,
    show_interval,
    weekday,
)
from accel_trainer.tasks.traffic.synthetic import ring_road_graph
from accel_trainer.tasks.traffic.windows import Scaler

log = logging.getLogger(__name__)

NETWORK_FILE = "network.json"
SCALER_FILE = "scaler.json"
MAX_NETWORK_BYTES = 2**30
MAX_LISTED_SENSORS = 8


@dataclass
class Network:
    sensors: list[str]
    named: bool
    interval: int
    scaler: Scaler
    graph: Floats | None
    weekdays: list[int]  # The day that the model is told, for each day from Monday.

    @classmethod
    def of(cls, series: Series, config: SeriesConfig, training_steps: int, earlier: "Network | None") -> Self:
        """`earlier` belongs to the weights that training goes on from, which fixes the scaler and the sensors."""
        known = series.values[:training_steps]
        channel_is_empty = np.isnan(known[..., list(config.output_channels)]).all(axis=(0, 1))
        if channel_is_empty.any():
            raise UsageError(f"{config.path} has no readings in its training span. Are zeros real counts? See --help.")

        if earlier is None:
            scaler = Scaler.fit(known)
            weekdays = _learnable_weekdays(series, training_steps)
        else:
            _require_same_sensors(series, earlier, config.path)
            scaler = earlier.scaler
            weekdays = earlier.weekdays
        graph = _road_graph(series, config, earlier)
        return cls(series.sensors, series.named, series.interval, scaler, graph, weekdays)

    @cached_property
    def files(self) -> dict[str, bytes]:
        """What `load` reads, by name."""
        edges = None
        if self.graph is not None:
            sources, targets = self.graph.nonzero()
            edges = [sources.tolist(), targets.tolist(), self.graph[sources, targets].tolist()]
        network = {
            "sensors": self.sensors,
            "named": self.named,
            "interval_ms": self.interval,
            "edges": edges,
            "weekdays": self.weekdays,
        }
        return {
            NETWORK_FILE: json.dumps(network).encode(),
            SCALER_FILE: json.dumps(dataclasses.asdict(self.scaler)).encode(),
        }

    @classmethod
    def load(cls, folder: Path) -> Self:
        stored = read_json(folder / NETWORK_FILE, limit=MAX_NETWORK_BYTES)
        sensors = stored["sensors"]
        graph = None
        if stored["edges"] is not None:
            sources, targets, weights = stored["edges"]
            graph = np.zeros((len(sensors), len(sensors)), np.float32)
            graph[sources, targets] = weights
        scaler = Scaler(**read_json(folder / SCALER_FILE))
        return cls(sensors, stored["named"], stored["interval_ms"], scaler, graph, stored["weekdays"])

    def adapt(self, series: Series, path: str) -> Series:
        """Other readings, with this network's sensors in this network's order."""
        if series.interval != self.interval:
            raise UsageError(
                f"{path} has a reading every {show_interval(series.interval)}, but the run was trained on one every "
                f"{show_interval(self.interval)}. Resample it."
            )
        series = self._without_apostrophes(series)
        # A run without ids numbers its sensors, and a file may use those numbers as ids.
        has_our_ids = set(self.sensors) <= set(series.sensors)
        if series.named and (self.named or has_our_ids):
            return self._match_by_id(series, path)
        return self._match_by_position(series, path)

    def _without_apostrophes(self, series: Series) -> Series:
        """`predict` puts one before an id that a spreadsheet would take for a formula."""
        escaped = {f"'{sensor}" for sensor in self.sensors} - set(self.sensors)
        sensors = [sensor[1:] if sensor in escaped else sensor for sensor in series.sensors]
        return dataclasses.replace(series, sensors=sensors)

    def _match_by_position(self, series: Series, path: str) -> Series:
        if len(series.sensors) != len(self.sensors):
            raise UsageError(f"{path} has {len(series.sensors)} sensors, the run {len(self.sensors)}, and no ids.")
        if series.named or self.named:
            log.warning("There are no ids to match sensors by, so they are taken in the training data's order.")
        return series if series.named else dataclasses.replace(series, sensors=self.sensors)

    def _match_by_id(self, series: Series, path: str) -> Series:
        places = {sensor: index for index, sensor in enumerate(series.sensors)}
        absent = [sensor for sensor in self.sensors if sensor not in places]
        if absent:
            listed = ", ".join(absent[:MAX_LISTED_SENSORS])
            if len(absent) > MAX_LISTED_SENSORS:
                listed += ", ..."
            raise UsageError(
                f"{path} lacks {len(absent)} of the run's sensors: {listed}. "
                "Give a sensor without readings an empty column or row."
            )
        extra = len(places) - len(self.sensors)
        if extra:
            log.warning("%d sensor(s) in %s are not the run's, and are left out.", extra, path)
        values = series.values.take([places[sensor] for sensor in self.sensors], 1)
        return dataclasses.replace(series, values=values, sensors=self.sensors)


def _require_same_sensors(series: Series, earlier: Network, path: str | None) -> None:
    if earlier.sensors != series.sensors or len(earlier.scaler.mean) != series.values.shape[2]:
        raise UsageError(
            f"{path} has other sensors or channels than the stored weights, or has them in another order "
            f"({len(series.sensors)} sensors from {series.sensors[0]}; stored {len(earlier.sensors)} from "
            f"{earlier.sensors[0]}). Choose another --out, without --init-from."
        )


def _road_graph(series: Series, config: SeriesConfig, earlier: Network | None) -> Floats | None:
    if config.graph is not None:
        return read_graph(user_path(config.graph), series.sensors, series.named)
    if config.path is None:
        return ring_road_graph()
    return None if earlier is None else earlier.graph


def _learnable_weekdays(series: Series, training_steps: int) -> list[int]:
    """A weekday that training saw once is memorised, and one that it never saw is noise. Such days are merged."""
    if series.repeats_every_weekday(training_steps):
        return list(range(DAYS_PER_WEEK))
    weekend = weekday(series.clock[:training_steps]) >= SATURDAY
    has_a_day_of_each = min(weekend.sum(), (~weekend).sum()) * series.interval >= DAY_MS
    if has_a_day_of_each and series.dated:
        return [MONDAY if day < SATURDAY else SATURDAY for day in range(DAYS_PER_WEEK)]
    return [MONDAY] * DAYS_PER_WEEK
