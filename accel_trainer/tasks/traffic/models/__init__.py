"""Forecasters. Each maps scaled (batch, steps, sensors, channels) to scaled (batch, horizon, sensors, channels)."""

from dataclasses import asdict

import torch
from torch import nn

from accel_trainer import UsageError, build_user_model
from accel_trainer.tasks.traffic.config import TrafficConfig
from accel_trainer.tasks.traffic.models.agcrn import Agcrn
from accel_trainer.tasks.traffic.models.dcrnn import Dcrnn
from accel_trainer.tasks.traffic.models.mixer import Mixer
from accel_trainer.tasks.traffic.models.shape import Shape
from accel_trainer.tasks.traffic.models.stgncde import StgNcde
from accel_trainer.tasks.traffic.models.stid import Stid
from accel_trainer.tasks.traffic.series import Floats


def build_forecaster(settings: TrafficConfig, shape: Shape, graph: Floats | None) -> nn.Module:
    config, inputs, outputs = settings.model, settings.data.input_channels, settings.data.output_channels
    weights = None if graph is None else torch.tensor(graph)
    if config.name == "dcrnn":
        if weights is None:
            raise UsageError("--model.name dcrnn needs a road graph. Give one with --data.graph.")
        return Dcrnn(config, shape, weights)
    if config.name == "mixer":
        return Mixer(config, shape, [inputs.index(c) for c in outputs] if set(outputs) <= set(inputs) else None)
    if model := {"stid": Stid, "agcrn": Agcrn, "stgncde": StgNcde}.get(config.name):
        return model(config, shape)
    return build_user_model(config.name, **asdict(shape), graph=weights)
