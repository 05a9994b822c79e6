"""Scoring a split: errors pooled and by horizon, under names like `mae/3`, and the same for intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from accel_trainer import Evaluator
from accel_trainer.tasks.traffic.config import TrafficConfig
from accel_trainer.tasks.traffic.models.forward import Forecast, ForwardPass
from accel_trainer.tasks.traffic.scoring import intervals
from accel_trainer.tasks.traffic.scoring.metrics import by_horizon, error_sums, from_sums, summed, summed_loss
from accel_trainer.tasks.traffic.series import DAY_MS, Booleans

Sums = dict[str, Tensor]

#: How much wider a newcomer's intervals are than the others', if validation has no readings of any newcomer.
UNSEEN_WIDENING = 1.4
#: The pretrained forecaster's weights in an average, among which validation chooses.
PARTNER_WEIGHTS = tuple(tenths / 10 for tenths in range(11))


class CalibrationData(NamedTuple):
    span: tuple[int, int]  # The validation split's first and last time.
    sensors: Booleans  # Those that were trained on. Any other would widen all intervals.
    horizon_ms: int


class ForecastEvaluator(Evaluator):
    def __init__(
        self,
        forward_pass: ForwardPass,
        config: TrafficConfig,
        is_validation: bool,
        calibrates_on: CalibrationData | None,
    ) -> None:
        """Validation scores the quantiles before calibration. With `calibrates_on`, it calibrates them too.

        It then also chooses the weights of an average, and gives the errors of the best.
        """
        self.forward_pass = forward_pass
        self.config = config
        self.is_validation = is_validation
        self.calibrates_on = calibrates_on
        self._sums: list[Sums] = []  # For each weight that is tried, or else just one.
        self._model: nn.Module | None = None  # If validation is to set its buffers.

    def update(self, model: nn.Module, batch: dict[str, Tensor]) -> None:
        forecast = self.forward_pass(model, batch, calibrated=not self.is_validation)
        candidates = [forecast]
        if self.calibrates_on is not None:
            self._model = model
            if forecast.averaged is not None:
                own, partners = forecast.averaged
                candidates = [forecast.moved_to(torch.lerp(own, partners, weight)) for weight in PARTNER_WEIGHTS]
        self._sums = self._sums or [{} for _ in candidates]
        for sums, candidate in zip(self._sums, candidates, strict=True):
            self._add(sums, candidate, batch)

    def _add(self, sums: Sums, forecast: Forecast, batch: dict[str, Tensor]) -> None:
        truth = batch["truth"]
        scored = batch["scored"]
        point = forecast.point
        found = {
            "errors": error_sums(point, truth, scored, self.config.metrics),
            "loss": summed_loss(point, truth, scored, self.forward_pass.output_std, self.config.loss).double(),
            "forecast": summed(point, scored),
            "truth": summed(truth, scored),
            "count": scored.sum(),
        }
        if forecast.mean is not None:
            found["mean"] = summed(forecast.mean, scored)
        if forecast.quantiles is not None:
            pinball = intervals.pinball(forecast.quantiles, truth, self.forward_pass.levels)
            coverage = intervals.coverage_terms(forecast.quantiles, truth, scored)
            found["intervals"] = by_horizon([pinball * scored, *coverage])
            if self.calibrates_on is not None:
                powers = intervals.needed_powers(point, forecast.quantiles, truth)
                self._count_needed(sums, powers, batch, self.calibrates_on)
        sums |= {name: sums.get(name, 0) + value for name, value in found.items()}

    def _count_needed(self, sums: Sums, powers: Tensor, batch: dict[str, Tensor], data: CalibrationData) -> None:
        _, horizon, sensors, _, levels = powers.shape
        device = powers.device
        features = self.forward_pass.model_inputs.features
        time = batch["time"][:, -horizon:, :, None]
        weights = batch["scored"] * intervals.recency(time, data.span)
        of_the_trained = weights * torch.as_tensor(data.sensors, device=device)[:, None]
        sensor = torch.arange(sensors, device=device)[:, None]

        def count(name: str, groups: int, bins: int, weights: Tensor, group: Tensor) -> None:
            if name not in sums:  # These are large, and so are added to in place.
                sums[name] = torch.zeros(groups, levels, bins, dtype=torch.int64, device=device)
            intervals.count_needed(sums[name], powers, weights, group)

        count("by_step", horizon, intervals.BINS, of_the_trained, torch.arange(horizon, device=device)[:, None, None])
        if features.calibrates_each_sensor:
            parts = intervals.PARTS_OF_A_DAY
            group = sensor * parts + intervals.part_of_the_day(time)
            count("by_time", sensors * parts, intervals.BINS_BY_SENSOR, of_the_trained, group)
        if features.newcomers:  # Each by itself, over all steps ahead.
            is_new = self.forward_pass.model_inputs.is_new[:, None]
            count(
                "of_newcomers",
                len(features.newcomers),
                intervals.BINS,
                weights * is_new,
                (is_new.cumsum(0) - 1).clamp(min=0),
            )

    def state(self) -> list[Sums]:
        return [{name: value.cpu() for name, value in sums.items()} for sums in self._sums]

    def compute(self, states: Sequence[list[Sums]]) -> dict[str, float]:
        by_candidate = list(zip(*filter(None, states), strict=True))
        losses = [sum(own["loss"].item() for own in parts) for parts in by_candidate]
        best = losses.index(min(losses))
        chooses_a_weight = len(by_candidate) > 1
        parts = by_candidate[best]
        sums = {name: torch.stack([own[name] for own in parts]).sum(0) for name in parts[0]}

        metrics = {"loss": (sums["loss"] / sums["count"]).item(), **self._of_steps(sums, slice(None))}
        metrics["bias"] = (sums["forecast"] / sums["truth"] - 1).item()
        if "mean" in sums:
            metrics["bias_of_mean"] = (sums["mean"] / sums["truth"] - 1).item()
        if self._model is not None:  # This is process 0, whose buffers are saved, and sent to the others.
            if chooses_a_weight:
                self._model.get_buffer("partner_weight").fill_(PARTNER_WEIGHTS[best])
                metrics["pretrained_weight"] = PARTNER_WEIGHTS[best]
            if "by_step" in sums:
                self._calibrate(self._model, sums)
        for ahead in range(self.config.data.horizon):
            for name, value in self._of_steps(sums, slice(ahead, ahead + 1)).items():
                metrics[f"{name}/{ahead + 1}"] = value
        return metrics

    def _calibrate(self, model: nn.Module, sums: Sums) -> None:
        assert self.calibrates_on is not None
        levels = intervals.levels_to_reach(
            self.forward_pass.levels, self.calibrates_on.span, self.calibrates_on.horizon_ms
        )
        factors = intervals.factors_from(sums["by_step"], levels)
        model.get_buffer("calibration").copy_(factors)
        if "by_time" in sums:
            first, last = self.calibrates_on.span
            days = max(1, last - first) / DAY_MS
            model.get_buffer("calibration_by_time").copy_(intervals.factors_by_time(sums["by_time"], levels, days))
        if new := self.forward_pass.model_inputs.features.newcomers:
            counts = sums["of_newcomers"]
            of_them_all = intervals.factors_from(counts.sum(0, keepdim=True), levels, UNSEEN_WIDENING * factors.mean(0))
            by_sensor = model.get_buffer("calibration_by_sensor")
            by_sensor[new] = intervals.factors_from(counts, levels, of_them_all).to(by_sensor.device)

    def _of_steps(self, sums: Sums, steps: slice) -> dict[str, float]:
        metrics = from_sums(sums["errors"][:, steps].sum(1).numpy())
        if "intervals" in sums:
            pinball, covered, width, count = sums["intervals"][:, steps].sum(1)
            metrics["pinball"] = (pinball / count).item()
            if len(self.forward_pass.levels) > 1:
                metrics["coverage"] = (covered / count).item()
                metrics["interval_width"] = (width / count).item()
        return metrics
