"""Masked errors and losses as sums, so that no batch size or process count changes them."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from accel_trainer.tasks.traffic.config import LossConfig, MetricsConfig
from accel_trainer.tasks.traffic.scoring import intervals

SUMS = ("absolute", "squared", "counted", "relative", "counted_relative", "size")
METRICS = ("mae", "rmse", "mape", "wape")
PERCENTAGES = ("mape", "wape")


# Errors


def error_terms(forecast: Tensor, truth: Tensor, scored: Tensor, config: MetricsConfig) -> list[Tensor]:
    """Each reading's share of SUMS. All are (batch, horizon, sensors, channels) in raw units, with a finite `truth`."""
    error = (forecast - truth).abs()
    size = truth.abs()
    counted = scored if config.threshold is None else scored & (truth > config.threshold)
    counted_relative = scored & (size > config.mape_threshold)
    absolute = torch.where(counted, error, 0.0)
    relative = torch.where(counted_relative, error / size, 0.0)
    return [absolute, absolute.square(), counted, relative, counted_relative, torch.where(counted, size, 0.0)]


def by_horizon(terms: Sequence[Tensor]) -> Tensor:
    """Sum the terms to (terms, horizon). fp32 is enough within a window, but across them depends on the batch size."""
    by_window = torch.stack([term.flatten(2).sum(2, dtype=terms[0].dtype) for term in terms])
    return by_window.sum(1, dtype=torch.float64)


def error_sums(forecast: Tensor, truth: Tensor, scored: Tensor, config: MetricsConfig) -> Tensor:
    """Sum a batch's errors to (SUMS, horizon)."""
    return by_horizon(error_terms(forecast, truth, scored, config))


def summed(values: Tensor, scored: Tensor) -> Tensor:
    """The sum of forecasts or truths where there is a truth, for the bias."""
    return by_horizon([torch.where(scored, values, 0.0)]).sum()


def from_sums(sums: Sequence[float] | NDArray[np.float64]) -> dict[str, float]:
    """SUMS to METRICS, which are NaN where nothing was counted."""
    absolute, squared, counted, relative, counted_relative, size = np.asarray(sums, np.float64)
    with np.errstate(all="ignore"):
        return {
            "mae": float(absolute / counted),
            "rmse": float(np.sqrt(squared / counted)),
            "mape": float(100 * relative / counted_relative),
            "wape": float(100 * absolute / size),
        }


# Losses


def summed_loss(forecast: Tensor, truth: Tensor, scored: Tensor, std: Tensor, config: LossConfig) -> Tensor:
    """Sum the loss over the scored readings. `forecast` and `truth` are raw, and `std` is each channel's deviation."""
    error = torch.where(scored, forecast - truth, 0.0)
    if config.units == "scaled":
        error = error / std
    if config.name == "huber":
        return F.huber_loss(error, torch.zeros_like(error), reduction="sum", delta=config.delta)
    if config.name == "mae":
        return error.abs().sum()
    return error.square().sum()


def summed_pinball(
    quantiles: Tensor, truth: Tensor, scored: Tensor, std: Tensor, levels: Sequence[float], config: LossConfig
) -> Tensor:
    losses = torch.where(scored, intervals.pinball(quantiles, truth, levels), 0.0)
    return (losses / std if config.units == "scaled" else losses).sum()


def summed_weight_norms(model: nn.Module) -> Tensor | float:
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1 and parameter.requires_grad]
    return sum(matrix.norm() for matrix in matrices)
