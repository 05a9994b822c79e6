"""What is known of the sensors apart from their readings, and carrying weights over to other sensors."""

import dataclasses
import io
import json
import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from accel_trainer import UsageError, read_json, user_path
from accel_trainer.tasks.traffic.config import SeriesConfig, TrafficConfig
from accel_trainer.tasks.traffic.data.features import Features
from accel_trainer.tasks.traffic.data.holidays import fit_holidays, is_a_holiday
from accel_trainer.tasks.traffic.data.scaling import Scaler, fit_profiles, newcomers_in
from accel_trainer.tasks.traffic.data.synthetic import ring_road_graph
from accel_trainer.tasks.traffic.migrate import migrated_network
from accel_trainer.tasks.traffic.models.forecaster import Forecaster
from accel_trainer.tasks.traffic.readers.files import read_graph
from accel_trainer.tasks.traffic.series import (
    DAY_MS,
    DAYS_PER_WEEK,
    MONDAY,
    SATURDAY,
    Covariate,
    Floats,
    Series,
    listed,
    show_interval,
    take_sensors,
    weekday,
)

log = logging.getLogger(__name__)

NETWORK_FILE = "network.json"
SCALER_FILE = "scaler.json"
PROFILE_FILE = "profile.npy"
MAX_NETWORK_BYTES = 2**30
#: The fields of a Network that have the same name and value in its file.
STORED_AS_THEY_ARE = ("codes", "zeros_are_gaps", "passes_on_zeros", "with_real_zeros", "trained_spans")


@dataclass
class Network:
    """What is known of the sensors apart from their readings, and is stored with the weights."""

    sensors: list[str]
    named: bool
    interval: int
    scaler: Scaler
    graph: Floats | None
    weekdays: list[int]  # The day that the model is told, for each day from Monday.
    features: Features
    #: What `fit_profiles` gives, if the design needs it. Only the first is stored, as the others are for training.
    profiles: Floats | None = None
    codes: list[float] = dataclasses.field(default_factory=list)  # For gaps, as found in training.
    zeros_are_gaps: bool | None = None  # None if the readings tell.
    passes_on_zeros: bool = True  # Whether a later stage inherits that.
    with_real_zeros: list[str] = dataclasses.field(default_factory=list)  # Sensors.
    #: The first and last time that each stage with timestamps was trained to forecast. This one's is the last.
    trained_spans: list[list[int]] = dataclasses.field(default_factory=list)

    @classmethod
    def of(
        cls,
        series: Series,
        config: TrafficConfig,
        training_steps: int,
        forecaster: Forecaster,
        earlier: Self | None,
        resuming: bool,
    ) -> Self:
        """Fit a network to a series. `earlier` is of the weights that training goes on from, and fixes the scaler."""
        if earlier is None:
            scaler = Scaler.fit(series.values[:training_steps])
            weekdays = _learnable_weekdays(series, training_steps)
        else:
            _require_same_kind(series, earlier, config.data.path)
            scaler = earlier.scaler
            weekdays = earlier.weekdays
        features = Features.of(config, series, training_steps, forecaster, earlier.features if earlier else None)
        if earlier is not None and resuming:
            features.newcomers = earlier.features.newcomers
        elif features.has_head and not features.published and config.data.outputs_in_inputs is not None:
            features.newcomers = newcomers_in(series, training_steps, config.data.output_channels)
        blends_holidays = bool(features.holiday_shares) if earlier else features.departures and bool(features.region)
        on_holidays = is_a_holiday(features.region, series.clock) if features.region and blends_holidays else None
        profiles = fit_profiles(series, training_steps, scaler.mean, on_holidays) if features.needs_profile else None
        if earlier is None and blends_holidays and features.region and profiles is not None:
            fitted = fit_holidays(features.region, features.holidays, series, training_steps, profiles[0])
            features.holiday_shares, features.tells_holidays_apart = fitted
        if profiles is not None and features.newcomers:
            profiles[:, :, features.newcomers] = np.delete(profiles, features.newcomers, axis=2).mean(2, keepdims=True)
        return cls(
            series.sensors,
            series.named,
            series.interval,
            scaler,
            _road_graph(series, config.data, earlier),
            weekdays,
            features,
            profiles=profiles,
            codes=series.codes,
            with_real_zeros=series.with_real_zeros,
        )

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
            "design": dataclasses.asdict(self.features),
            **{name: getattr(self, name) for name in STORED_AS_THEY_ARE},
        }
        files = {
            NETWORK_FILE: json.dumps(network).encode(),
            SCALER_FILE: json.dumps(dataclasses.asdict(self.scaler)).encode(),
        }
        if self.profiles is not None:
            content = io.BytesIO()
            np.save(content, self.profiles[:1])
            files[PROFILE_FILE] = content.getvalue()
        return files

    @classmethod
    def load(cls, folder: Path) -> Self:
        stored = migrated_network(read_json(folder / NETWORK_FILE, limit=MAX_NETWORK_BYTES), folder)
        sensors = stored["sensors"]
        graph = None
        if stored["edges"] is not None:
            sources, targets, weights = stored["edges"]
            graph = np.zeros((len(sensors), len(sensors)), np.float32)
            graph[sources, targets] = weights
        scaler = Scaler(**read_json(folder / SCALER_FILE))
        features = Features.from_json(stored["design"])
        return cls(
            sensors,
            stored["named"],
            stored["interval_ms"],
            scaler,
            graph,
            stored["weekdays"],
            features,
            profiles=np.load(folder / PROFILE_FILE, allow_pickle=False) if features.needs_profile else None,
            **{name: stored[name] for name in STORED_AS_THEY_ARE},
        )

    def zero_means_a_gap(self) -> list[bool]:
        """Whether a zero is a gap for each sensor, in a window that is too short to tell."""
        if self.zeros_are_gaps is not None:
            return [self.zeros_are_gaps] * len(self.sensors)
        real = set(self.with_real_zeros)
        return [sensor not in real for sensor in self.sensors]

    def with_our_categories(self, series: Series) -> Series:
        """The series with each covariate's categories numbered as the design has them."""
        covariates = {
            column.name: Covariate(column.values_of(series.covariates[column.name]), column.categories)
            for column in self.features.past + self.features.future
        }
        return dataclasses.replace(series, covariates=covariates)

    def with_our_ids(self, series: Series, path: str) -> Series:
        """Other readings, with their sensors named as this network names them."""
        if series.interval != self.interval:
            raise UsageError(
                f"{path} has a reading every {show_interval(series.interval)}, but the run was trained on one every "
                f"{show_interval(self.interval)}. Resample it."
            )
        series = self._without_apostrophes(series)
        if self._matches_by_id(series):
            self._compare_ids(series, path)
            return series
        return self._match_by_position(series, path)

    def _without_apostrophes(self, series: Series) -> Series:
        """Remove the apostrophe that `predict` puts before an id which a spreadsheet would take for a formula."""
        escaped = {f"'{sensor}" for sensor in self.sensors} - set(self.sensors)
        sensors = [sensor[1:] if sensor in escaped else sensor for sensor in series.sensors]
        return dataclasses.replace(series, sensors=sensors)

    def _match_by_position(self, series: Series, path: str) -> Series:
        if len(series.sensors) != len(self.sensors):
            raise UsageError(f"{path} has {len(series.sensors)} sensors, the run {len(self.sensors)}, and no ids.")
        if series.named or self.named:
            log.warning("There are no ids to match sensors by, so they are taken in the training data's order.")
        return series if series.named else dataclasses.replace(series, sensors=self.sensors)

    def _compare_ids(self, series: Series, path: str) -> None:
        absent, unknown = changed_sensors(self.sensors, series.sensors)
        if len(absent) == len(self.sensors):
            raise UsageError(
                f"{path} has none of the run's sensors, which are {listed(absent)}. It has {listed(unknown)}."
            )
        if absent:
            log.warning("%s lacks %d of the run's sensors, which are left out: %s.", path, len(absent), listed(absent))
        if unknown:
            log.warning(
                "%d sensor(s) in %s are not the run's, and are left out: %s.", len(unknown), path, listed(unknown)
            )

    def in_our_order(self, series: Series) -> Series:
        """Give a series from `with_our_ids` a place for each of this network's sensors, unless matched by position."""
        return series.of_sensors(self.sensors) if self._matches_by_id(series) else series

    def _matches_by_id(self, series: Series) -> bool:
        """A run without ids numbers its sensors, and a file may use those numbers as ids."""
        return series.named and (self.named or set(self.sensors) <= set(series.sensors))


def changed_sensors(before: list[str], now: list[str]) -> tuple[list[str], list[str]]:
    """The sensors that are gone, and those that are new."""
    shared = set(before) & set(now)
    return [sensor for sensor in before if sensor not in shared], [sensor for sensor in now if sensor not in shared]


def _require_same_kind(series: Series, earlier: Network, path: str | None) -> None:
    remedy = "Choose another --out, without --init-from."
    if len(earlier.scaler.mean) != series.values.shape[2] or earlier.interval != series.interval:
        raise UsageError(f"{path} has other channels or another interval than the stored weights. {remedy}")
    have_ids = series.named and earlier.named
    if earlier.sensors != series.sensors and not (have_ids and set(earlier.sensors) & set(series.sensors)):
        raise UsageError(
            f"{path} has other sensors than the stored weights, and no ids in common ({len(series.sensors)} sensors "
            f"from {series.sensors[0]}; stored {len(earlier.sensors)} from {earlier.sensors[0]}). {remedy}"
        )


def _road_graph(series: Series, config: SeriesConfig, earlier: Network | None) -> Floats | None:
    if config.graph is not None:
        return read_graph(user_path(config.graph), series.sensors, series.named)
    if config.path is None:
        return ring_road_graph()
    if earlier is None or earlier.graph is None:
        return None
    if earlier.sensors == series.sensors:
        return earlier.graph
    columns = take_sensors(earlier.graph, earlier.sensors, series.sensors)
    graph = take_sensors(columns.T, earlier.sensors, series.sensors).T
    if np.isnan(graph).any():
        log.warning("The new sensors have no roads in the stored graph. Give one that has them with --data.graph.")
    return np.where(np.isnan(graph), np.eye(len(graph), dtype=np.float32), graph)


def _learnable_weekdays(series: Series, training_steps: int) -> list[int]:
    """A weekday that training saw once is memorised, and one that it never saw is noise. Such days are merged."""
    if series.repeats_every_weekday(training_steps):
        return list(range(DAYS_PER_WEEK))
    weekend = weekday(series.clock[:training_steps]) >= SATURDAY
    has_a_day_of_each = min(weekend.sum(), (~weekend).sum()) * series.interval >= DAY_MS
    if has_a_day_of_each and series.dated:
        return [MONDAY if day < SATURDAY else SATURDAY for day in range(DAYS_PER_WEEK)]
    return [MONDAY] * DAYS_PER_WEEK


# Weights for other sensors


def for_other_sensors(
    weights: dict[str, Tensor], before: list[str], now: list[str], model: nn.Module, with_one_more: nn.Module
) -> dict[str, Tensor]:
    """A shared sensor keeps its weights, and a new one starts from the mean of all.

    `model` is built for `now`. The axes that run over sensors are those that are longer in `with_one_more`.
    """
    gone, new = changed_sensors(before, now)
    log.warning(
        "%d sensor(s) keep their weights. New: %s. Gone: %s.",
        len(now) - len(new),
        listed(new) or "none",
        listed(gone) or "none",
    )
    place_of = {sensor: place for place, sensor in enumerate(before)}
    places = torch.tensor([place_of.get(sensor, len(before)) for sensor in now])
    larger = with_one_more.state_dict()
    carried = dict(weights)
    for name, own in model.state_dict().items():
        for axis, (size, larger_size) in enumerate(zip(own.shape, larger[name].shape, strict=True)):
            stored = carried.get(name)
            if larger_size == size + 1 and stored is not None and stored.shape[axis : axis + 1] == (len(before),):
                mean = stored.float().mean(axis, keepdim=True).to(stored.dtype)
                carried[name] = torch.cat([stored, mean], axis).index_select(axis, places)
    return carried
