"""From a batch in raw units to what a model and its head are given. It has no weights, and is exported with them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from accel_trainer.tasks.traffic.config import SeriesConfig
from accel_trainer.tasks.traffic.data.covariates import (
    CALENDAR_DAYS,
    NO_HOLIDAY,
    UNSEEN_HOLIDAY,
    Column,
    holiday_of_each_day,
)
from accel_trainer.tasks.traffic.data.features import Features
from accel_trainer.tasks.traffic.data.network import Network
from accel_trainer.tasks.traffic.data.scaling import POOLED_MS, fold_of, newcomer_gains
from accel_trainer.tasks.traffic.data.windows import fill_gaps, fill_weights
from accel_trainer.tasks.traffic.models.forecaster import Shape
from accel_trainer.tasks.traffic.models.head import MAGNIFICATION, Context, ContextSizes
from accel_trainer.tasks.traffic.series import DAY_MS, DAYS_PER_WEEK, SUNDAY, slot_of_week

DAY_HARMONICS = 3
YEAR_HARMONICS = 2
DAYS_PER_YEAR = 365.2425
#: The model is told whether each of these days from a step's is a holiday, and of the nearest ones which it is.
NEAR_DAYS = (-3, -2, -1, 0, 1, 2, 3)
NAMED_DAYS = (-1, 0, 1)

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
        if features.region:
            by_day += _holiday_features(features.region, features.holidays, features.days_before)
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


def _holiday_features(region: str, names: list[str], days_before: list[int]) -> list[Tensor]:
    """A reading of an earlier day tells less if that day was a holiday, so the model is told that too."""
    holiday = torch.from_numpy(holiday_of_each_day(region, names))[:, None]
    offsets = sorted({*NEAR_DAYS, *(-days for days in days_before)})
    is_any = [(holiday != NO_HOLIDAY).roll(-offset, 0).float() for offset in offsets]
    by_name = (holiday == UNSEEN_HOLIDAY + 1 + torch.arange(len(names))).float()
    return is_any + [by_name.roll(-offset, 0) for offset in NAMED_DAYS]


# From a batch to the inputs


class Prepared(NamedTuple):
    inputs: Tensor  # Scaled and filled: (batch, steps, sensors, channels).
    observed: Tensor
    time_of_day: Tensor  # (batch, steps, sensors)
    weekday: Tensor
    context: Context | None


class _Clock(NamedTuple):
    """Where a batch's steps lie in the profiles. Each field is (batch, all steps, 1 or sensors)."""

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
            references = 2 * matches + 2 + bool(features.region)
        columns_in_window = sum(column.width for column in features.past + features.future)
        return ContextSizes(
            features.head_width,
            references,
            of_window=2 + FEATURES_PER_MATCH * matches + 2 * len(features.days_before) + 2 * columns_in_window,
            of_step=self.calendar.width + sum(column.width for column in features.future),
        )

    def at_the_usual_level(self, batch: dict[str, Tensor]) -> tuple[dict[str, Tensor], Tensor]:
        """The batch with each newcomer's readings divided by its gain; and those gains, for the output channels."""
        length = self.shape.input_length
        clock = _Clock(slot_of_week(batch["time"], self.shape.slots_per_day), 0)
        usual = self._usual(clock) * self.std[self.input_channels] + self.mean[self.input_channels]
        gains = newcomer_gains(batch["readings"], usual[:, :length], self.is_new)
        batch = batch | {"readings": batch["readings"] / gains}
        gains = self._of_outputs(gains)
        if "earlier" in batch:
            batch["earlier"] = batch["earlier"] / gains[:, None]
        return batch, gains

    def forward(self, batch: dict[str, Tensor], training: bool) -> Prepared:
        length = self.shape.input_length
        readings = self.scaled(batch["readings"], self.input_channels)
        observed = ~readings.isnan()
        time = batch["time"]
        clock = _Clock(slot_of_week(time, self.shape.slots_per_day), fold_of(time) if training else 0)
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
        if self.features.departures:
            inputs = torch.cat([inputs, MAGNIFICATION * (inputs - usual[:, :length])], 3)
        return Prepared(inputs, observed, time_of_day, weekdays, context)

    def _usual(self, clock: _Clock) -> Tensor:
        """The usual readings at those times, scaled: (batch, all steps, sensors, input channels)."""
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
        slots = self.shape.slots_per_day
        inputs, observed, usual = (self._of_outputs(each) for each in (inputs, observed, usual))
        courses = [usual]  # Each over the window and the horizon.
        of_days_before = []  # How much of each is known, and how unusual it was.
        for index, days in enumerate(self.features.days_before):
            earlier = self.scaled(batch["earlier"][:, index], self.output_channels)
            if days % DAYS_PER_WEEK:  # Of another weekday, only how unusual it was carries over.
                then = clock._replace(slot=(clock.slot + -days % DAYS_PER_WEEK * slots) % (DAYS_PER_WEEK * slots))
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
            on_sunday = self._usual(clock._replace(slot=SUNDAY * slots + clock.slot % slots))
            references.append(self._of_outputs(on_sunday)[:, None, length:])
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
