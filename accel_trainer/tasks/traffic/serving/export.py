"""`accel-trainer export RUN --to DIR`: the forecaster as ONNX, from raw readings to raw forecasts."""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from accel_trainer import RunError, UsageError, onnx_session, refuse_others_onnx, to_onnx, write_onnx
from accel_trainer.tasks.traffic.config import SeriesConfig
from accel_trainer.tasks.traffic.data.covariates import Column
from accel_trainer.tasks.traffic.data.network import Network
from accel_trainer.tasks.traffic.models.forward import ForwardPass
from accel_trainer.tasks.traffic.readers.reading import NO_CODES
from accel_trainer.tasks.traffic.series import DAY_MS, show_interval

log = logging.getLogger(__name__)

#: The most that onnxruntime may differ from torch, in deviations of the readings.
TOLERANCE = 1e-3
CHECKED_WINDOWS = 4
KIND = "traffic forecaster"


class Standalone(nn.Module):
    """A forecaster that takes one raw window, without an axis for the batch."""

    zero_means_a_gap: Tensor  # (sensors, 1)

    def __init__(
        self, model: nn.Module, forward_pass: ForwardPass, names: list[str], zero_means_a_gap: list[bool]
    ) -> None:
        super().__init__()
        self.model = model
        self.forward_pass = forward_pass
        self.names = names
        self.register_buffer("zero_means_a_gap", torch.tensor(zero_means_a_gap)[:, None])

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        batch = {name: value[None] for name, value in zip(self.names, inputs, strict=True)}
        batch["time"] = batch["time"][..., None]
        for name in sorted({"readings", "earlier"} & set(batch)):
            batch[name] = torch.where((batch[name] == 0) & self.zero_means_a_gap, torch.nan, batch[name])
        if "earlier" in batch:  # With a horizon of over a day, some of those times are still to come.
            days = torch.tensor(self.forward_pass.model_inputs.features.all_days_before)
            time = batch["time"][0]
            is_to_come = time - DAY_MS * days[:, None, None] >= time[-self.forward_pass.shape.horizon]
            batch["earlier"] = torch.where(is_to_come[..., None], torch.nan, batch["earlier"])
        return tuple(output[0] for output in self.forward_pass(self.model, batch)[:2] if output is not None)


def export(model: nn.Module, forward_pass: ForwardPass, network: Network, data: SeriesConfig, folder: Path) -> None:
    if network.features.history:
        raise UsageError("A pretrained forecaster is not exported. Use the run through `predict` or `load`.")
    refuse_others_onnx(folder, KIND)
    first, *others = (_made_up_window(network, data, seed) for seed in range(1 + CHECKED_WINDOWS))
    standalone = Standalone(model, forward_pass, list(first), network.zero_means_a_gap()).eval()
    outputs = ["forecast", "quantiles"] if forward_pass.levels else ["forecast"]
    content = to_onnx(standalone, first, outputs)

    session = onnx_session(content)
    used = {each.name for each in session.get_inputs()}
    differences = []
    for window in others:
        theirs = session.run(None, {name: value.numpy() for name, value in window.items() if name in used})
        for found, expected in zip(theirs, standalone(*window.values()), strict=True):
            differences.append(np.abs(found - expected.numpy()).max())
    difference = float(np.max(differences))
    agreement = f"forecasts differ from the run's by {difference:.1e}"
    agrees = difference <= TOLERANCE * float(forward_pass.output_std.max())  # NaN does not.
    if not agrees:
        raise RunError(f"In onnxruntime, {agreement}, which is too much. Nothing was written.")

    write_onnx(folder, content, json.dumps(_description(network, data, forward_pass, used), indent=2) + "\n")
    log.info("Wrote %s and model.json. In onnxruntime, %s.", folder / "model.onnx", agreement)


def _made_up_window(network: Network, data: SeriesConfig, seed: int) -> dict[str, Tensor]:
    """A random window with gaps, at some time in the 2020s, so that an export does not need the run's data."""
    random = np.random.default_rng(seed)
    features = network.features
    sensors = len(network.sensors)
    steps = data.input_length + data.horizon

    def drawn(shape: tuple[int, ...], mean: Any, std: Any) -> Tensor:
        values = mean + std * random.uniform(-1, 1, shape)
        return torch.tensor(np.where(random.random(shape) < 0.1, np.nan, values), dtype=torch.float32)

    def readings(shape: tuple[int, ...], channels: tuple[int, ...]) -> Tensor:
        scaler = network.scaler
        return drawn((*shape, sensors, len(channels)), np.take(scaler.mean, channels), np.take(scaler.std, channels))

    def covariate(column: Column, length: int) -> Tensor:
        values = drawn((length, sensors), column.mean, column.std)
        return values if column.categories is None else values.abs().round()

    start = int(random.integers(50 * 365, 60 * 365)) * DAY_MS + int(random.integers(100)) * network.interval
    window = {
        "readings": readings((data.input_length,), data.input_channels),
        "time": start + network.interval * torch.arange(steps),
    }
    if features.all_days_before:
        window["earlier"] = readings((len(features.all_days_before), steps), data.output_channels)
    for name, columns, length in (("past", features.past, data.input_length), ("future", features.future, steps)):
        if columns:
            window[name] = torch.stack([covariate(column, length) for column in columns], 2)
    return window


def _missing_values(network: Network, data: SeriesConfig) -> list[str]:
    """The codes that were given, and those that were found."""
    given = [code for code in data.missing_values if code != NO_CODES]
    found = [f"{code:.15g}" for code in network.codes]
    return list(dict.fromkeys(given + found))


def _description(network: Network, data: SeriesConfig, forward_pass: ForwardPass, used: set[str]) -> dict[str, Any]:
    features = network.features
    gaps = "NaN or 0 for a gap" if all(network.zero_means_a_gap()) else "NaN for a gap"
    gaps += " and in place of `missing_values`"
    covariates = "a category as its place in the list; NaN for a gap, for any other category and for `missing_values`"
    inputs = {
        "readings": f"float32 (input_length, sensors, input_channels), raw; {gaps}",
        "time": "int64 (input_length + horizon): the local wall clock of each step, in milliseconds from 1970. "
        "Steps are `interval` apart in real time, so that clock jumps when the clocks of `timezone` change",
        "earlier": f"float32 (days_before, input_length + horizon, sensors, output_channels): the readings so many "
        f"days before each of `time`; {gaps}",
        "past": f"float32 (input_length, sensors, past_columns); {covariates}",
        "future": f"float32 (input_length + horizon, sensors, future_columns); {covariates}",
    }
    outputs = {"forecast": "(horizon, sensors, output_channels), raw"}
    if forward_pass.levels:
        outputs["quantiles"] = "(horizon, sensors, output_channels, quantiles), raw and calibrated"
    return {
        "kind": KIND,
        "inputs": {name: text for name, text in inputs.items() if name in used},
        "outputs": outputs,
        "interval": show_interval(network.interval),
        "timezone": data.timezone,
        "missing_values": _missing_values(network, data),
        "input_length": data.input_length,
        "horizon": data.horizon,
        "input_channels": data.input_channels,
        "output_channels": data.output_channels,
        "days_before": features.all_days_before,
        "past_columns": {column.name: column.categories for column in features.past},
        "future_columns": {column.name: column.categories for column in features.future},
        "quantiles": forward_pass.levels,
        "sensors": network.sensors,
    }
