"""What is minimised."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_trainer.tasks.traffic import intervals
from accel_trainer.tasks.traffic.config import LossConfig


def summed_loss(forecast: Tensor, truth: Tensor, scored: Tensor, std: Tensor, config: LossConfig) -> Tensor:
    """Over the scored readings. `forecast` and `truth` are in raw units, and `std` is each channel's deviation."""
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
