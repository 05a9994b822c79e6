"""What a model is given besides its window, and so what a forecast needs of a file. It is settled once, and stored."""

import logging
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.config import SeriesConfig, TrafficConfig
from accel_trainer.tasks.traffic.data.covariates import Column
from accel_trainer.tasks.traffic.data.holidays import holiday_names
from accel_trainer.tasks.traffic.models import is_pretrained
from accel_trainer.tasks.traffic.models.forecaster import Forecaster
from accel_trainer.tasks.traffic.models.pretrained import pretrained_commit
from accel_trainer.tasks.traffic.series import DAY_MS, HOUR_MS, Series, in_pieces, show_interval

log = logging.getLogger(__name__)

USUAL_DAYS_BEFORE = (1, 7, 14)
#: A day before is used by default if training is this many times as long, so that most windows have it.
TRAINING_PER_LAG = 4
#: With less training the usual week is not known well, and weekdays would be told apart by the day before.
LEAST_DAYS_FOR_A_USUAL_WEEK = 14
WEEKS_OF_HISTORY = 8
HISTORY_STEPS = (512, 2688)
RECENT_DAYS = 28
FAR_AHEAD_MS = 6 * HOUR_MS
#: With so much training, the time of year is learnt and not memorised.
DAYS_FOR_SEASONS = 2 * 365
#: The head costs about as much as stid. It has less to do after a model of departures, and most with few sensors.
HEAD_WIDTH = 32
HEAD_WIDTH_FOR_DEPARTURES = 16
HEAD_WIDTH_FOR_FEW = 64
FEW_SENSORS = 32


@dataclass
class Features:
    """What a model is given besides its window, and what becomes of its output. The defaults are as published."""

    published: bool = True
    #: Whether the model's forecast is refined by a head: see models/head.py.
    has_head: bool = False
    head_width: int = HEAD_WIDTH
    #: Whether the model forecasts the departure from the usual week, and is given the window's as further channels.
    departures: bool = False
    days_before: list[int] = field(default_factory=list)
    past: list[Column] = field(default_factory=list)
    future: list[Column] = field(default_factory=list)
    region: str | None = None
    holidays: list[str] = field(default_factory=list)  # The region's that training has seen.
    time_of_year: bool = False
    #: For each channel of the series, whether training had no negative reading.
    never_negative: list[bool] = field(default_factory=list)
    #: The places of the sensors that training hardly saw: see scaling.py.
    newcomers: list[int] = field(default_factory=list)
    #: So many of the latest days set the level and the shape of what is usual: see recent.py.
    recent_days: int = 0
    #: How like a Sunday each holiday and its neighbours are: see holidays.py. Empty if the model is only told of them.
    holiday_shares: list[list[float]] = field(default_factory=list)
    tells_holidays_apart: bool = True  # Whether training saw them often enough for the model to be told which is near.
    has_mean: bool = False  # Whether the mean is forecast, besides the median.
    calibrates_each_sensor: bool = False
    #: The steps that a pretrained forecaster is given, and its commit on the hub.
    history: int = 0
    commit: str | None = None

    @property
    def all_days_before(self) -> list[int]:
        """The days that a batch's `earlier` has."""
        return sorted({*self.days_before, *range(1, self.recent_days + 1)}) if self.recent_days else self.days_before

    @classmethod
    def of(
        cls, config: TrafficConfig, series: Series, training_steps: int, forecaster: Forecaster, earlier: Self | None
    ) -> Self:
        """Settle the features. `earlier` is of the weights that training goes on from, and fills in for flags."""
        data = config.data
        published = data.protocol == "published" or (earlier is not None and earlier.published)
        if published and data.protocol == "auto":
            log.warning("These weights were not trained for gaps, and keep that protocol. A run from scratch would be.")
        by_default = forecaster.refined_by_default and not published
        asked = any(
            (data.days_before, data.covariates, data.holidays, config.model.quantiles, config.model.average_with)
        )
        training_days = training_steps * series.interval / DAY_MS
        if data.holidays and not series.dated:
            raise UsageError(f"--data.holidays needs dates, and {data.path} has none. Give --data.start.")

        days_before = data.days_before
        if days_before is None and earlier is not None:
            days_before = tuple(earlier.days_before)
        elif days_before is None:
            days_before = _usual_days_before(data, series, training_days) if by_default else ()
        _check_days_before(days_before, data, series)

        known = {column.name: column for column in (earlier.past + earlier.future if earlier else [])}
        columns = {
            name: known.get(name) or Column.fit(name, covariate, training_steps)
            for name, covariate in series.covariates.items()
        }
        features = cls(
            published=published,
            has_head=(by_default or asked) and not is_pretrained(config.model.name),
            days_before=list(days_before),
            past=[columns[name] for name in data.past_columns],
            future=[columns[name] for name in data.future_columns],
            region=data.holidays,
        )
        if earlier is not None:
            features.departures = earlier.departures
            features.head_width = earlier.head_width
            features.holidays = earlier.holidays
            features.time_of_year = earlier.time_of_year
            for kept in ("recent_days", "holiday_shares", "tells_holidays_apart", "has_mean", "calibrates_each_sensor"):
                setattr(features, kept, getattr(earlier, kept))
            if features.departures and training_days < LEAST_DAYS_FOR_A_USUAL_WEEK:
                log.warning(
                    "The earlier model builds on the usual week, which %.0f day(s) of training show poorly. "
                    "Give it at least %d, such as the earlier files too.",
                    training_days,
                    LEAST_DAYS_FOR_A_USUAL_WEEK,
                )
        else:
            knows_the_usual = _has_a_usual_week(data, training_days)
            features.departures = by_default and forecaster.learns_departures and knows_the_usual
            features.head_width = _head_width(len(series.sensors), features.departures)
            features.holidays = holiday_names(data.holidays, series.clock[:training_steps]) if data.holidays else []
            features.time_of_year = training_days >= DAYS_FOR_SEASONS
            features.calibrates_each_sensor = not published
            features.has_mean = bool(config.model.pretrained) or (features.has_head and not published)
            if features.departures and data.days_before is None and _looks_far_ahead(data, series):
                features.recent_days = RECENT_DAYS
        if name := config.model.pretrained:
            usual = np.clip(WEEKS_OF_HISTORY * 7 * DAY_MS // series.interval, *HISTORY_STEPS)
            features.history = config.model.history or int(usual)
            features.commit = earlier.commit if earlier and earlier.history else pretrained_commit(name)
        if not published:
            negative = [(piece < 0).any(axis=(0, 1)) for piece in in_pieces(series.values[:training_steps])]
            features.never_negative = (~np.any(negative, axis=0)).tolist()
            if earlier is None and not all(features.never_negative[channel] for channel in data.output_channels):
                features.recent_days = 0  # Such readings have no level to be a multiple of.
        return features

    @property
    def needs_profile(self) -> bool:
        return self.has_head or not self.published

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        columns: dict[str, Any] = {kind: [Column(**column) for column in stored[kind]] for kind in ("past", "future")}
        return cls(**stored | columns)


def _head_width(sensors: int, departures: bool) -> int:
    if sensors <= FEW_SENSORS:
        return HEAD_WIDTH_FOR_FEW
    return HEAD_WIDTH_FOR_DEPARTURES if departures else HEAD_WIDTH


def _looks_far_ahead(data: SeriesConfig, series: Series) -> bool:
    """Nearer ahead, the window itself shows the level better than the latest weeks do."""
    is_on_the_grid = DAY_MS % series.interval == 0
    return is_on_the_grid and FAR_AHEAD_MS <= data.horizon * series.interval <= RECENT_DAYS * DAY_MS / 2


def _has_a_usual_week(data: SeriesConfig, training_days: float) -> bool:
    return data.outputs_in_inputs is not None and training_days >= LEAST_DAYS_FOR_A_USUAL_WEEK


def _usual_days_before(data: SeriesConfig, series: Series, training_days: float) -> tuple[int, ...]:
    """The default days before, each multiplied until it lies before the forecast's origin for every step ahead."""
    if not _has_a_usual_week(data, training_days):
        return ()
    horizon_days = data.horizon * series.interval / DAY_MS
    far_enough = {days * int(np.ceil(horizon_days / days)) for days in USUAL_DAYS_BEFORE}
    on_the_grid = [days for days in sorted(far_enough) if days * DAY_MS % series.interval == 0]
    return tuple(days for days in on_the_grid if days * TRAINING_PER_LAG <= training_days)


def _check_days_before(days_before: tuple[int, ...], data: SeriesConfig, series: Series) -> None:
    if days_before and data.outputs_in_inputs is None:
        raise UsageError("--data.days-before needs each of --data.output-channels to be an input channel too.")
    for days in days_before:
        steps, rest = divmod(days * DAY_MS, series.interval)
        if rest or not data.horizon <= steps < len(series.values):
            raise UsageError(
                f"--data.days-before {days}: that must be a whole number of steps of {show_interval(series.interval)}, "
                f"at least the horizon of {data.horizon}, and within the series' {len(series.values):,}."
            )


# What a forecast needs of a file


def steps_of_history(data: SeriesConfig, features: Features, interval: int) -> int:
    """How many steps of history the model can use."""
    return max(features.history, data.input_length + max(features.all_days_before, default=0) * DAY_MS // interval)


def describe_needs(data: SeriesConfig, features: Features, interval: int) -> str:
    text = f"the last {data.input_length} steps, one every {show_interval(interval)}"
    steps = steps_of_history(data, features, interval)
    if features.history:
        text += f", and for the best forecast {steps:,} steps"
    elif features.all_days_before:
        furthest = max(features.all_days_before)
        days = "day" if furthest == 1 else f"{furthest} days"
        text += f", and for the best forecast the {days} before those: {steps:,} steps in all"
    text += "."
    if features.past:
        text += f" Beside the readings: {', '.join(column.name for column in features.past)}."
    if features.future:
        names = ", ".join(column.name for column in features.future)
        text += f" Also {names}, which must go on for {data.horizon} steps after the last reading, in rows without any."
    return text
