"""Scoring a split: errors pooled and by horizon, under names like `mae/3`, and the same for intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from accel_trainer import Evaluator
from accel_trainer.tasks.traffic.config import TrafficConfig
from accel_trainer.tasks.traffic.models.forward import ForwardPass
from accel_trainer.tasks.traffic.scoring import intervals
from accel_trainer.tasks.traffic.scoring.metrics import by_horizon, error_sums, from_sums, summed_loss
from accel_trainer.tasks.traffic.series import Booleans

Sums = dict[str, Tensor]

#: How much wider a newcomer's intervals are than the others', if validation has no readings of any newcomer.
UNSEEN_WIDENING = 1.4


class CalibrationData(NamedTuple):
    span: tuple[int, int]  # The validation split's first and last time.
    sensors: Booleans  # Those that were trained on. Any other would widen all intervals.


class ForecastEvaluator(Evaluator):
    def __init__(
        self,
        forward_pass: ForwardPass,
        config: TrafficConfig,
        is_validation: bool,
        calibrates_on: CalibrationData | None,
    ) -> None:
        """Validation scores the quantiles before calibration. With `calibrates_on`, it calibrates them too."""
        self.forward_pass = forward_pass
        self.config = config
        self.is_validation = is_validation
        self.calibrates_on = calibrates_on
        self.sums: Sums = {}
        self._model: nn.Module | None = None  # If it is to be calibrated.

    def update(self, model: nn.Module, batch: dict[str, Tensor]) -> None:
        truth = batch["truth"]
        scored = batch["scored"]
        point, quantiles = self.forward_pass(model, batch, calibrated=not self.is_validation)
        loss = summed_loss(point, truth, scored, self.forward_pass.output_std, self.config.loss)
        sums = {
            "errors": error_sums(point, truth, scored, self.config.metrics),
            "loss": torch.stack([loss.double(), scored.sum()]),
        }
        if quantiles is not None:
            pinball = intervals.pinball(quantiles, truth, self.forward_pass.levels)
            sums["intervals"] = by_horizon([pinball * scored, *intervals.coverage_terms(quantiles, truth, scored)])
        if quantiles is not None and self.calibrates_on is not None:
            recency = intervals.recency(batch["time"][:, -truth.shape[1] :, :, None], self.calibrates_on.span)
            counts = torch.as_tensor(self.calibrates_on.sensors, device=truth.device)
            weights = scored * recency * counts[:, None]
            sums["factors"] = intervals.needed_factors(point, quantiles, truth, weights)
            if new := self.forward_pass.model_inputs.features.newcomers:  # Each by itself, over all steps ahead.
                of_each = (each[:, :, new].transpose(1, 2) for each in (point, quantiles, truth, scored * recency))
                sums["factors_of_newcomers"] = intervals.needed_factors(*of_each)
            self._model = model
        self.sums = {name: self.sums.get(name, 0) + value for name, value in sums.items()}

    def state(self) -> Sums:
        return {name: value.cpu() for name, value in self.sums.items()}

    def compute(self, states: Sequence[Sums]) -> dict[str, float]:
        sums = {name: torch.stack([state[name] for state in states if state]).sum(0) for name in states[0]}
        if self._model is not None:  # This is process 0, whose buffers are saved, and sent to the others.
            self._calibrate(self._model, sums)

        loss, count = sums["loss"]
        metrics = {"loss": (loss / count).item(), **self._of_steps(sums, slice(None))}
        for ahead in range(self.config.data.horizon):
            for name, value in self._of_steps(sums, slice(ahead, ahead + 1)).items():
                metrics[f"{name}/{ahead + 1}"] = value
        return metrics

    def _calibrate(self, model: nn.Module, sums: Sums) -> None:
        levels = self.forward_pass.levels
        factors = intervals.factors_from(sums["factors"], levels)
        model.get_buffer("calibration").copy_(factors)
        if new := self.forward_pass.model_inputs.features.newcomers:
            counts = sums["factors_of_newcomers"]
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
