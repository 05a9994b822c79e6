"""Calling a forecaster on a batch: it is given the inputs that it names, and its output is put in raw units."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.windows import Scaler

#: What a model's forward may name, besides its first argument.
EXTRAS = ("observed", "time_of_day", "weekday", "targets", "step")
_EXTRAS_ATTRIBUTE = "_forecaster_extras"


def note_extras(model: nn.Module) -> None:
    """Record on a new model which EXTRAS it names. Autocast, DDP and compilation will hide its signature."""
    parameters = inspect.signature(model.forward).parameters
    setattr(model, _EXTRAS_ATTRIBUTE, [name for name in EXTRAS if name in parameters])


def _extras_of(model: nn.Module) -> list[str]:
    for module in model.modules():  # From the outermost wrapper inwards.
        if hasattr(module, _EXTRAS_ATTRIBUTE):
            return getattr(module, _EXTRAS_ATTRIBUTE)
    raise TypeError("A forecaster must come from the task's build_model, or be passed to note_extras.")


class OutputScale:
    """The mean and the deviation of the channels that are forecast, each (channels,)."""

    def __init__(self, scaler: Scaler, channels: tuple[int, ...]) -> None:
        self.mean = torch.tensor(scaler.mean)[list(channels)]
        self.std = torch.tensor(scaler.std)[list(channels)]

    def move_to(self, device: torch.device) -> None:
        """In place, so that only the first batch pays for the copy."""
        self.mean = self.mean.to(device)
        self.std = self.std.to(device)


def raw_forecast(model: nn.Module, batch: dict[str, Tensor], scale: OutputScale, step: int | None = None) -> Tensor:
    """(batch, horizon, sensors, channels) in raw units. Only with a training `step` does the model see targets."""
    truth = batch["truth"]
    scale.move_to(truth.device)
    extras = _extras_of(model)
    offered: dict[str, Any] = {**batch, "step": step, "targets": None}
    if step is not None and "targets" in extras:
        offered["targets"] = torch.where(batch["scored"], (truth - scale.mean) / scale.std, torch.nan)

    output = model(batch["inputs"], **{name: offered[name] for name in extras})
    _check_output(output, truth.shape)
    return output.reshape(truth.shape) * scale.std + scale.mean


def _check_output(output: object, expected: torch.Size) -> None:
    """With one channel, the last axis is optional."""
    if isinstance(output, Tensor) and expected in (output.shape, (*output.shape, 1)):
        return
    found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
    raise UsageError(f"The model returned {found}, not (batch, horizon, sensors, channels): {tuple(expected)}.")
