"""What is known of the sensors apart from their readings, and is stored with the weights."""

import dataclasses
import json
import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from accel_trainer import UsageError, read_json
from accel_trainer.tasks.traffic.config import SeriesConfig
from accel_trainer.tasks.traffic.readers import read_graph, read_series
from accel_trainer.tasks.traffic.series import DAY_MS, Floats, Series, show_interval, show_time, weekday
from accel_trainer.tasks.traffic.synthetic import road_network
from accel_trainer.tasks.traffic.windows import Scaler

log = logging.getLogger(__name__)

# Outages leave zeros in under a tenth of the well-known data sets, and in long runs.
COMMON_ZEROS = 0.1


def load_series(path: str | None, config: SeriesConfig, known: "Network | None" = None) -> Series:
    """Read and describe the readings. Afterwards NaN alone means missing."""
    if path is None:
        series = road_network()[0]
    else:
        series = read_series(
            Path(path).expanduser(), config, known.sensors if known else None, known.interval if known else None
        )
    values = series.values
    if (highest := max(*config.input_channels, *config.output_channels)) >= values.shape[2]:
        raise UsageError(
            f"{path or 'The data'} has {values.shape[2]} channel(s), counted from 0, so --data.input-channels and "
            f"--data.output-channels cannot name {highest}."
        )
    if config.zero_is_missing:
        zeros = values[..., list(config.output_channels)] == 0
        isolated = zeros[1:-1] & ~zeros[:-2] & ~zeros[2:]
        if zeros.mean() > COMMON_ZEROS or (isolated.size and isolated.mean() > COMMON_ZEROS / 10):
            log.warning(
                "%.1f%% of the readings are zero, which is many for gaps. If they are real counts, add "
                "--data.no-zero-is-missing.",
                100 * zeros.mean(),
            )
        values[values == 0] = np.nan
    log.info(
        "%s: %d sensors, %d channel(s), %s steps from %s to %s, every %s; %.2f%% missing.",
        *(path or "A synthetic road network", values.shape[1], values.shape[2], f"{len(values):,}"),
        *(show_time(series.clock[0]), show_time(series.clock[-1]), show_interval(series.interval)),
        100 * np.isnan(values[..., list(config.output_channels)]).mean(),
    )
    return series


def _learnable_weekdays(series: Series, training_steps: int) -> list[int]:
    """A weekday that training saw once is memorised, and one that it never saw is noise. Such days are merged."""
    if series.repeats_every_weekday(training_steps):
        return list(range(7))
    weekend = weekday(series.clock[:training_steps]) >= 5
    both = min(weekend.sum(), (~weekend).sum()) * series.interval >= DAY_MS
    return [0, 0, 0, 0, 0, 5, 5] if both and series.dated else [0] * 7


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
        if np.isnan(known[..., list(config.output_channels)]).all((0, 1)).any():
            raise UsageError(f"{config.path} has no readings in its training span. Are zeros real counts? See --help.")
        if earlier is not None and (earlier.sensors != series.sensors or len(earlier.scaler.mean) != known.shape[2]):
            raise UsageError(
                f"{config.path} has other sensors or channels than the stored weights, or has them in another order "
                f"({len(series.sensors)} sensors from {series.sensors[0]}; stored {len(earlier.sensors)} from "
                f"{earlier.sensors[0]}). Choose another --out, without --init-from."
            )
        if config.graph is not None:
            graph: Floats | None = read_graph(Path(config.graph).expanduser(), series.sensors, series.named)
        else:
            graph = road_network()[1] if config.path is None else (earlier.graph if earlier else None)
        scaler = earlier.scaler if earlier else Scaler.fit(known)
        weekdays = earlier.weekdays if earlier else _learnable_weekdays(series, training_steps)
        return cls(series.sensors, series.named, series.interval, scaler, graph, weekdays)

    @cached_property
    def files(self) -> dict[str, bytes]:
        edges = None
        if self.graph is not None:
            sources, targets = self.graph.nonzero()
            edges = [sources.tolist(), targets.tolist(), self.graph[sources, targets].tolist()]
        network = {"sensors": self.sensors, "named": self.named, "interval_ms": self.interval, "edges": edges}
        network["weekdays"] = self.weekdays
        documents: dict[str, Any] = {"network.json": network, "scaler.json": dataclasses.asdict(self.scaler)}
        return {name: json.dumps(document).encode() for name, document in documents.items()}

    @classmethod
    def load(cls, folder: Path) -> Self:
        stored, graph = read_json(folder / "network.json", limit=2**30), None
        if stored["edges"] is not None:
            sources, targets, weights = stored["edges"]
            graph = np.zeros((len(stored["sensors"]),) * 2, np.float32)
            graph[sources, targets] = weights
        scaler = Scaler(**read_json(folder / "scaler.json"))
        return cls(stored["sensors"], stored["named"], stored["interval_ms"], scaler, graph, stored["weekdays"])

    def adapt(self, series: Series, path: str) -> Series:
        """Other readings, with this network's sensors in this network's order."""
        if series.interval != self.interval:
            raise UsageError(
                f"{path} has a reading every {show_interval(series.interval)}, but the run was trained on one every "
                f"{show_interval(self.interval)}. Resample it."
            )
        if not series.named or not (self.named or set(self.sensors) <= set(series.sensors)):
            if len(series.sensors) != len(self.sensors):
                raise UsageError(f"{path} has {len(series.sensors)} sensors, the run {len(self.sensors)}, and no ids.")
            if series.named or self.named:
                log.warning("There are no ids to match sensors by, so they are taken in the training data's order.")
            return series if series.named else dataclasses.replace(series, sensors=self.sensors)
        places = {sensor: index for index, sensor in enumerate(series.sensors)}
        if absent := [sensor for sensor in self.sensors if sensor not in places]:
            listed = ", ".join(absent[:8]) + ", ..." * (len(absent) > 8)
            raise UsageError(
                f"{path} lacks {len(absent)} of the run's sensors: {listed}. "
                "Give a sensor without readings an empty column or row."
            )
        if extra := len(places) - len(self.sensors):
            log.warning("%d sensor(s) in %s are not the run's, and are left out.", extra, path)
        values = series.values.take([places[sensor] for sensor in self.sensors], 1)
        return dataclasses.replace(series, values=values, sensors=self.sensors)
