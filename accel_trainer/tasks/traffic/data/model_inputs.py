"""From a batch in raw units to what a model and its head are given. It has no weights, and is exported with them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from accel_trainer.tasks.traffic.config import SeriesConfig
from accel_trainer.tasks.traffic.data.covariates import Column
from accel_trainer.tasks.traffic.data.features import Features
from accel_trainer.tasks.traffic.data.holidays import CALENDAR_DAYS, holiday_features, sunday_share_of_each_day
from accel_trainer.tasks.traffic.data.network import Network
from accel_trainer.tasks.traffic.data.recent import Recent, RecentDays
from accel_trainer.tasks.traffic.data.scaling import POOLED_MS, fold_of, newcomer_gains
from accel_trainer.tasks.traffic.data.windows import fill_gaps, fill_weights
from accel_trainer.tasks.traffic.models.forecaster import Shape
from accel_trainer.tasks.traffic.models.head import MAGNIFICATION, Context, ContextSizes
from accel_trainer.tasks.traffic.series import DAY_MS, DAYS_PER_WEEK, SATURDAY, SUNDAY, slot_of_week

DAY_HARMONICS = 3
YEAR_HARMONICS = 2
DAYS_PER_YEAR = 365.2425

#: Of each reference over the window: how far the readings lie above it, lately and in all, and how far from it.
FEATURES_PER_MATCH = 4
#: A mismatch counts on a logarithmic scale down to this. Feeds that patch gaps with an earlier week match exactly.
LEAST_MISMATCH = 0.005


# The calendar


class Calendar(nn.Module):
    """Two tables of features: by the time of the week, and by the day from 1970."""

    by_slot: Tensor
    by_day: Tensor

    def __init__(self, features: Features, slots: int, weekdays: list[int]) -> None:
        super().__init__()
        slot = torch.arange(DAYS_PER_WEEK * slots)
        weekday = torch.eye(DAYS_PER_WEEK)[torch.tensor(weekdays)[slot // slots]]
        self.register_buffer("by_slot", torch.cat([_waves(slot / slots, DAY_HARMONICS), weekday], 1))

        by_day = [torch.empty(CALENDAR_DAYS, 0)]
        if features.time_of_year:
            by_day.append(_waves(torch.arange(CALENDAR_DAYS) / DAYS_PER_YEAR, YEAR_HARMONICS))
        if features.region and features.tells_holidays_apart:
            by_day += holiday_features(features.region, features.holidays, features.days_before)
        self.register_buffer("by_day", torch.cat(by_day, 1))

    @property
    def width(self) -> int:
        return self.by_slot.shape[1] + self.by_day.shape[1]

    def forward(self, time: Tensor, slot: Tensor) -> list[Tensor]:
        """The features of steps, given their places in the week and their times: a few tensors of (..., features)."""
        features = [nn.functional.embedding(slot, self.by_slot)]
        if self.by_day.shape[1]:
            features.append(nn.functional.embedding((time // DAY_MS).clamp(0, CALENDAR_DAYS - 1), self.by_day))
        return features


def _waves(turns: Tensor, harmonics: int) -> Tensor:
    angles = 2 * math.pi * turns[:, None] * torch.arange(1, harmonics + 1)
    return torch.cat([angles.sin(), angles.cos()], 1)


# From a batch to the inputs


class Prepared(NamedTuple):
    inputs: Tensor  # Scaled and filled: (batch, steps, sensors, channels).
    observed: Tensor
    time_of_day: Tensor  # (batch, steps, sensors)
    weekday: Tensor
    context: Context | None
    gains: Tensor | None  # (batch, 1, sensors, output channels): what the readings were divided by.


class _Clock(NamedTuple):
    """Where a batch's steps lie in the profiles. Each field is (batch, all steps, 1 or sensors)."""

    time: Tensor
    slot: Tensor  # Of the week.
    profile: Tensor | int  # In training, the one that was made without the step's own day.


class ModelInputs(nn.Module):
    mean: Tensor  # Of all the series' channels.
    std: Tensor
    input_channels: Tensor
    output_channels: Tensor
    weekdays: Tensor
    profiles: Tensor  # Scaled, and flattened from (profiles, slots of the week, sensors, input channels).
    nearness: Tensor
    smoothing: Tensor
    is_new: Tensor
    sunday_shares: Tensor  # For each day from 1970, how like a Sunday a holiday makes it.

    def __init__(self, network: Network, data: SeriesConfig, shape: Shape) -> None:
        super().__init__()
        self.features = network.features
        self.shape = shape
        self.zero_is_missing = network.zeros_are_gaps
        self.register_buffer("mean", torch.tensor(network.scaler.mean))
        self.register_buffer("std", torch.tensor(network.scaler.std))
        self.register_buffer("input_channels", torch.tensor(data.input_channels))
        self.register_buffer("output_channels", torch.tensor(data.output_channels))
        self.register_buffer("weekdays", torch.tensor(network.weekdays))
        if network.profiles is not None:
            profiles = torch.from_numpy(network.profiles)[..., self.input_channels]
            self.register_buffer("profiles", self.scaled(profiles, self.input_channels).flatten())
            self.register_buffer("nearness", fill_weights(shape.input_length))
        is_new = torch.zeros(shape.sensors, dtype=torch.bool)
        is_new[self.features.newcomers] = True
        self.register_buffer("is_new", is_new)
        if self.features.region and self.features.holiday_shares:
            shares = sunday_share_of_each_day(
                self.features.region, self.features.holidays, self.features.holiday_shares
            )
            self.register_buffer("sunday_shares", shares)
        if self.features.recent_days:
            self.recent = RecentDays(self.features.all_days_before)
        if self.features.has_head:
            self.calendar = Calendar(self.features, shape.slots_per_day, network.weekdays)
            self.register_buffer("smoothing", _smoothing(shape, reach=2 * POOLED_MS // network.interval))

    def scaled(self, values: Tensor, channels: Tensor) -> Tensor:
        return (values - self.mean[channels]) / self.std[channels]

    def context_sizes(self) -> ContextSizes:
        features = self.features
        references = matches = 0
        if self.shape.outputs_in_inputs is not None:
            matches = 1 + len(features.days_before)
            references = 2 * matches + 2 + bool(features.region) * (1 + bool(features.holiday_shares))
            references += RecentDays.REFERENCES * bool(features.recent_days)
        columns_in_window = sum(column.width for column in features.past + features.future)
        return ContextSizes(
            features.head_width,
            references,
            of_window=2 + FEATURES_PER_MATCH * matches + 2 * len(features.days_before) + 2 * columns_in_window,
            of_step=self.calendar.width + sum(column.width for column in features.future),
            has_mean=features.has_mean,
        )

    def at_the_usual_level(self, batch: dict[str, Tensor]) -> tuple[dict[str, Tensor], Tensor]:
        """The batch with each newcomer's readings divided by its gain; and those gains, for the output channels."""
        length = self.shape.input_length
        usual = self._raw(self._usual(self._clock(batch["time"], 0)), self.input_channels)
        gains = newcomer_gains(batch["readings"], usual[:, :length], self.is_new)
        batch = batch | {"readings": batch["readings"] / gains}
        gains = self._of_outputs(gains)
        if "earlier" in batch:
            batch["earlier"] = batch["earlier"] / gains[:, None]
        return batch, gains

    def forward(self, batch: dict[str, Tensor], training: bool) -> Prepared:
        length = self.shape.input_length
        time = batch["time"]
        clock = self._clock(time, fold_of(time) if training else 0)
        recent = None
        if self.features.recent_days:
            recent = self._recent(batch, clock)
            batch = self._divided(batch, recent.gains)
        readings = self.scaled(batch["readings"], self.input_channels)
        observed = ~readings.isnan()
        usual = self._usual(clock) if self.features.needs_profile else readings
        if not self.features.published:
            inputs = fill_gaps(readings, observed, usual[:, :length], self.nearness)
        elif self.zero_is_missing:  # As in the files that mark gaps with zero.
            inputs = torch.where(observed, readings, self.scaled(torch.zeros_like(readings), self.input_channels))
        else:
            inputs = torch.where(observed, readings, 0.0)

        time_of_day = ((time[:, :length] % DAY_MS).double() / DAY_MS).float().expand(readings.shape[:3])
        weekdays = self.weekdays[clock.slot[:, :length] // self.shape.slots_per_day].expand(readings.shape[:3])
        context = self._context(batch, inputs, observed, usual, clock) if self.features.has_head else None
        if context is not None and recent is not None:
            courses = self.scaled(recent.courses[:, :, length:], self.output_channels)
            context = context._replace(references=torch.cat([courses[:, :1], context.references, courses[:, 1:]], 1))
        if self.features.departures:
            inputs = torch.cat([inputs, MAGNIFICATION * (inputs - usual[:, :length])], 3)
        return Prepared(inputs, observed, time_of_day, weekdays, context, None if recent is None else recent.gains)

    def _raw(self, scaled: Tensor, channels: Tensor) -> Tensor:
        return scaled * self.std[channels] + self.mean[channels]

    def _clock(self, time: Tensor, profile: Tensor | int) -> _Clock:
        return _Clock(time, slot_of_week(time, self.shape.slots_per_day), profile)

    def _recent(self, batch: dict[str, Tensor], clock: _Clock) -> Recent:
        """The days before are compared with the very profile that the steps ahead have."""
        profile = clock.profile[:, None] if isinstance(clock.profile, Tensor) else 0
        then = self._clock(clock.time[:, None] - DAY_MS * self.recent.days[:, None, None], profile)
        usual, usual_then = (
            self._raw(self._of_outputs(self._usual(each)), self.output_channels) for each in (clock, then)
        )
        is_free, was_free = (self._is_a_day_off(each)[..., None] for each in (clock, then))
        return self.recent(batch["earlier"], usual_then, usual, was_free == is_free[:, None])

    def _is_a_day_off(self, clock: _Clock) -> Tensor:
        is_weekend = clock.slot >= SATURDAY * self.shape.slots_per_day
        return is_weekend | (self._sunday_share(clock) > 0.5) if self.features.holiday_shares else is_weekend

    def _divided(self, batch: dict[str, Tensor], gains: Tensor) -> dict[str, Tensor]:
        """The batch with the output channels divided by `gains`, and with only the days before that are references."""
        places = self.shape.outputs_in_inputs or ()
        one = torch.ones_like(gains[..., :1])
        of_inputs = [
            gains[..., places.index(c)][..., None] if c in places else one for c in range(self.shape.input_channels)
        ]
        days = [self.features.all_days_before.index(days) for days in self.features.days_before]
        return batch | {
            "readings": batch["readings"] / torch.cat(of_inputs, 3),
            "earlier": batch["earlier"][:, days] / gains[:, None],
        }

    def _sunday_share(self, clock: _Clock) -> Tensor:
        return self.sunday_shares[(clock.time // DAY_MS).clamp(0, CALENDAR_DAYS - 1)]

    def _usual(self, clock: _Clock) -> Tensor:
        """The usual readings at those times, scaled: (batch, all steps, sensors, input channels)."""
        usual = self._profile(clock)
        if not self.features.holiday_shares:
            return usual
        return usual + self._sunday_share(clock)[..., None] * (self._profile(self._on_sunday(clock)) - usual)

    def _on_sunday(self, clock: _Clock) -> _Clock:
        slots = self.shape.slots_per_day
        return clock._replace(slot=SUNDAY * slots + clock.slot % slots)

    def _profile(self, clock: _Clock) -> Tensor:
        """As `_usual`, by the weekday alone."""
        row = clock.profile * (DAYS_PER_WEEK * self.shape.slots_per_day) + clock.slot
        sensors = torch.arange(self.shape.sensors, device=row.device)
        channels = torch.arange(self.shape.input_channels, device=row.device)
        places = (row * self.shape.sensors + sensors)[..., None] * len(channels) + channels
        return self.profiles.index_select(0, places.flatten()).view(places.shape)

    def _context(
        self, batch: dict[str, Tensor], inputs: Tensor, observed: Tensor, usual: Tensor, clock: _Clock
    ) -> Context:
        length = self.shape.input_length
        coverage = observed.float().mean(3, keepdim=True).expand(-1, -1, -1, self.shape.output_channels)
        of_window = [coverage.mean(1, keepdim=True), coverage[:, -1:]]
        references = inputs.new_zeros(len(inputs), 0, self.shape.horizon, *coverage.shape[2:])
        if self.shape.outputs_in_inputs is not None:
            references, matches = self._references(batch, inputs, observed, usual, clock)
            of_window += matches

        of_step = self.calendar(batch["time"][:, length:], clock.slot[:, length:])
        in_window = _covariate_features(self.features.past, batch.get("past"))
        for column in _covariate_features(self.features.future, batch.get("future")):
            in_window.append(column[:, :length])
            of_step = [each.expand(*column.shape[:1], -1, column.shape[2], -1) for each in of_step]
            of_step.append(column[:, length:])
        for column in in_window:
            summary = torch.cat([column.mean(1), column[:, -1]], 2).mT
            of_window.append(summary[..., None].expand(-1, -1, -1, self.shape.output_channels))
        return Context(references, torch.cat(of_window, 1), torch.cat(of_step, 3))

    def _references(
        self, batch: dict[str, Tensor], inputs: Tensor, observed: Tensor, usual: Tensor, clock: _Clock
    ) -> tuple[Tensor, list[Tensor]]:
        """Guesses at the steps ahead, and features of how well they did within the window."""
        length = self.shape.input_length
        inputs, observed, usual = (self._of_outputs(each) for each in (inputs, observed, usual))
        courses = [usual]  # Each over the window and the horizon.
        of_days_before = []  # How much of each is known, and how unusual it was.
        for index, days in enumerate(self.features.days_before):
            earlier = self.scaled(batch["earlier"][:, index], self.output_channels)
            if days % DAYS_PER_WEEK or self.features.holiday_shares:  # Of another day, only how unusual it was counts.
                then = self._clock(clock.time - days * DAY_MS, clock.profile)
                earlier = earlier + usual - self._of_outputs(self._usual(then))
            missing = earlier.isnan()
            courses.append(torch.where(missing, usual, earlier))
            of_days_before.append(1 - missing.float().mean(1, keepdim=True))
            of_days_before.append(MAGNIFICATION * (courses[-1] - usual).abs().mean(1, keepdim=True))
        stacked = torch.stack(courses, 1)  # (batch, courses, steps, sensors, channels)

        deviations = (inputs[:, None] - stacked[:, :, :length]) * observed[:, None]
        count = observed.sum(1, keepdim=True).clamp(min=1)
        offset = deviations.sum(2) / count
        mismatch = deviations.abs().sum(2) / count
        latest = inputs[:, None, -1] - stacked[:, :, length - 1]
        matches = [MAGNIFICATION * each for each in (offset, latest, mismatch)]
        matches += [(mismatch + LEAST_MISMATCH).log() / 2 + 1, *of_days_before]

        smoothed = (self.smoothing @ stacked.flatten(3)).unflatten(3, stacked.shape[3:])
        references = [stacked[:, :, length:], smoothed + offset[:, :, None]]
        references.append(smoothed[:, :1] + latest[:, :1, None])
        references.append(inputs[:, None, -1:].expand(-1, -1, self.shape.horizon, -1, -1))
        if self.features.region:
            references.append(self._of_outputs(self._profile(self._on_sunday(clock)))[:, None, length:])
        if self.features.holiday_shares:
            references.append(self._of_outputs(self._profile(clock))[:, None, length:])
        return torch.cat(references, 1), matches

    def _of_outputs(self, by_input_channel: Tensor) -> Tensor:
        places = self.shape.outputs_in_inputs
        assert places is not None
        return torch.cat([by_input_channel[..., place : place + 1] for place in places], -1)


def _smoothing(shape: Shape, reach: int) -> Tensor:
    """For each step ahead, the weights of a triangular mean of those within `reach`: (horizon, all steps)."""
    steps = torch.arange(shape.input_length + shape.horizon)
    weights = (reach + 1 - (steps - steps[shape.input_length :, None]).abs()).clamp(min=0).float()
    return weights / weights.sum(1, keepdim=True)


def _covariate_features(columns: list[Column], values: Tensor | None) -> list[Tensor]:
    return [] if values is None else [column.features(values[..., index]) for index, column in enumerate(columns)]
