"""The traffic-forecasting task."""

import dataclasses
import hashlib
import inspect
import logging
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_trainer import (
    Draw,
    Evaluator,
    Exhibits,
    Highlights,
    Loss,
    Moment,
    ParameterGroup,
    Progress,
    Split,
    Task,
    UsageError,
    replace_file,
)
from accel_trainer.tasks.traffic import predict, results
from accel_trainer.tasks.traffic.config import TrafficConfig
from accel_trainer.tasks.traffic.metrics import SUMS, Baselines, ForecastEvaluator, error_sums, from_sums
from accel_trainer.tasks.traffic.models import build_forecaster
from accel_trainer.tasks.traffic.models.shape import Shape
from accel_trainer.tasks.traffic.network import Network, load_series
from accel_trainer.tasks.traffic.series import Floats, Integers, Series, show_time, slots_per_day
from accel_trainer.tasks.traffic.windows import Windows, split_windows

log = logging.getLogger(__name__)

#: What a model's forward may name, besides its first argument.
EXTRAS = ("observed", "time_of_day", "weekday", "targets", "step")
#: Evaluation batches hold about this many (window, sensor) pairs, where the model is light enough.
EVAL_PAIRS = 4096


class TrafficTask(Task[TrafficConfig]):
    name = "traffic"
    weight_decay = 0.06
    highlights = Highlights(baselines={"val": "val_baselines", "test": "baselines"})

    def __init__(self, config: TrafficConfig) -> None:
        super().__init__(config)
        self._plots: Exhibits = {}
        self._stored: Network | None = None
        self._training = True
        self._scoring_everything = False
        self._test_forecasts: list[tuple[Integers, Floats]] = []

    @cached_property
    def series(self) -> Series:
        data = self.config.data
        series = load_series(data.path, data, self._stored if self._scoring_everything else None)
        if self._scoring_everything and not series.stamped:  # The run's own --data.start may not be this file's.
            first = show_time(series.clock[0])
            log.warning("%s has no timestamps. If its first row is not at %s, give --data.start.", data.path, first)
        return series if self._training else self.network.adapt(series, str(data.path))

    @cached_property
    def splits(self) -> dict[Split, range]:
        data = self.config.data
        if self._scoring_everything:
            return {"test": split_windows(len(self.series.values), dataclasses.replace(data, split=(1, 0, 0)))["train"]}
        splits = split_windows(len(self.series.values), data)
        log.info("Windows: %s.", ", ".join(f"{len(starts):,} {split}" for split, starts in splits.items()))
        return splits

    @property
    def _training_steps(self) -> int:
        """The steps that training windows take as input. Statistics come from these alone."""
        return self.splits["train"].stop + self.config.data.input_length - 1

    @cached_property
    def network(self) -> Network:
        if self._stored is not None and not self._training:
            return self._stored
        return Network.of(self.series, self.config.data, self._training_steps, self._stored)

    def dataset(self, split: Split) -> Windows | None:
        if split not in self.splits:
            return None
        data, scaler, weekdays = self.config.data, self.network.scaler, self.network.weekdays
        if split != "train":
            return Windows(self.series, self.splits[split], data, scaler, weekdays)
        pairs = data.sampling == "pairs" or (data.sampling == "auto" and self.config.model.name == "stid")
        return Windows(
            self.series,
            self.splits[split],
            data,
            scaler,
            weekdays,
            self.config.seed if pairs else None,
            data.gain_jitter,
        )

    def build_model(self) -> nn.Module:
        data, network = self.config.data, self.network
        channels = len(data.input_channels), len(data.output_channels)
        shape = Shape(len(network.sensors), data.input_length, data.horizon, *channels, slots_per_day(network.interval))
        model = build_forecaster(self.config, shape, network.graph)
        self._extras = [name for name in EXTRAS if name in inspect.signature(model.forward).parameters]
        self._scale = torch.tensor([network.scaler.mean, network.scaler.std])[:, list(data.output_channels)]
        return model

    def _forecast(self, model: nn.Module, batch: dict[str, Tensor], step: int | None = None) -> tuple[Tensor, Tensor]:
        """The forecast in raw units, and the summed loss. Only with a training `step` does the model see targets."""
        truth, scored, settings = batch["truth"], batch["scored"], self.config.loss
        self._scale = self._scale.to(truth.device)
        mean, std = self._scale
        extras: dict[str, Any] = {**batch, "step": step, "targets": None}
        if step is not None and "targets" in self._extras:
            extras["targets"] = torch.where(scored, (truth - mean) / std, torch.nan)
        output = model(batch["inputs"], **{name: extras[name] for name in self._extras})
        if not isinstance(output, Tensor) or truth.shape not in (output.shape, (*output.shape, 1)):
            found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise UsageError(
                f"The model returned {found}, not (batch, horizon, sensors, channels): {tuple(truth.shape)}."
            )

        forecast = output.reshape(truth.shape) * std + mean
        error = torch.where(scored, forecast - truth, 0.0)
        error = error / std if settings.units == "scaled" else error
        if settings.name == "huber":
            return forecast, F.huber_loss(error, torch.zeros_like(error), reduction="sum", delta=settings.delta)
        return forecast, (error.abs() if settings.name == "mae" else error.square()).sum()

    def loss(self, model: nn.Module, batch: dict[str, Tensor], progress: Progress) -> Loss:
        forecast, total = self._forecast(model, batch, progress.step)
        count = batch["scored"].sum()
        sums = error_sums(forecast.detach(), batch["truth"], batch["scored"], self.config.metrics).sum(1)
        parts = dict(zip(SUMS, sums, strict=True))
        if weight := self.config.loss.weight_penalty:
            parts["penalty"] = (
                count * weight * sum(p.norm() for p in model.parameters() if p.ndim > 1 and p.requires_grad)
            )
            total = total + parts["penalty"]
        return Loss(total, count, parts)

    def training_metrics(self, means: dict[str, float]) -> dict[str, float]:
        others = {name: value for name, value in means.items() if name not in SUMS}
        return others | from_sums([means.get(name, 0.0) for name in SUMS])

    def evaluator(self, split: Split, progress: Progress) -> Evaluator:
        keep = self._keep if split == "test" and self._training else None
        return ForecastEvaluator(self._forecast, self.config.metrics, self.config.data.horizon, keep)

    def _keep(self, forecasts: list[tuple[Integers, Floats]]) -> None:
        self._test_forecasts = forecasts

    def eval_batch_size(self, micro_batch_size: int) -> int:
        light = self.config.model.name in ("stid", "mixer")
        return max(1, EVAL_PAIRS // len(self.network.sensors)) if light else micro_batch_size

    def default_lr(self) -> float:
        return {"muon": 0.015, "sgd": 0.001}.get(self.config.optim.name, 0.003)

    def parameter_groups(self, model: nn.Module) -> list[ParameterGroup]:
        """Muon is for linear layers, and not for node tables or pools of weights."""
        linear = {module.weight for module in model.modules() if isinstance(module, nn.Linear)}
        hidden, other, vectors = super().parameter_groups(model)
        matrices = [p for p in hidden.parameters if p in linear and min(p.shape) > self.config.data.input_length]
        other.parameters += [p for p in hidden.parameters if all(p is not matrix for matrix in matrices)]
        return [ParameterGroup(matrices, hidden=True), other, vectors]

    def identity(self) -> dict[str, Any]:
        settings, graph = dataclasses.asdict(self.config.data), self.network.graph
        cutting = ("input_length", "horizon", "input_channels", "output_channels", "split", "split_by", "sampling")
        data = {name: settings[name] for name in (*cutting, "zero_is_missing")}
        data |= {
            "readings": self.series.digest(),
            "graph": None if graph is None else hashlib.sha256(graph.tobytes()).hexdigest()[:12],
        }
        return {
            "data": data,
            "model": dataclasses.asdict(self.config.model),
            "metrics": dataclasses.asdict(self.config.metrics),
        }

    def assets(self) -> dict[str, bytes]:
        return self.network.files

    def load_assets(self, folder: Path, training: bool) -> None:
        self._stored, self._training = Network.load(folder), training

    def score_on(self, path: str) -> None:
        self.config.data.path, self._scoring_everything = path, True

    def conclude(self, model: nn.Module, metrics: dict[str, float], folder: Path | None) -> dict[str, Any]:
        data = self.config.data
        baselines = Baselines(self.series, data, self._training_steps)
        scores: dict[str, results.Baselines] = {
            split: baselines.score(starts, self.config.metrics)
            for split, starts in self.splits.items()
            if f"{split}/mae" in metrics
        }
        del baselines
        if scores:
            log.info("Errors in raw units:\n%s", results.table(metrics, scores, data.horizon))
        if folder is not None and (test := self.dataset("test")) is not None:
            results.write_predictions(folder / "predictions", test, self._test_forecasts)
            self._test_forecasts.clear()
            self._plots = {
                "pictures/forecast.png": results.plot_forecast(folder / "predictions", test),
                "pictures/error_by_horizon.png": results.plot_errors(metrics, scores["test"], data.horizon),
            }
        return {"baselines": scores.get("test", {}), "val_baselines": scores.get("val", {})}

    def exhibits(self, model: nn.Module, moment: Moment) -> Exhibits:
        return self._plots

    def predict(self, model: nn.Module, argv: list[str]) -> None:
        data, network = self.config.data, self.network
        path, to, (reading, afresh) = predict.parse_request(argv, data)
        try:
            series = load_series(path, reading, network)
        except UsageError:
            series = load_series(path, afresh, network)
        if not series.dated:
            raise UsageError(f"{path} has no timestamps. Give the time of its first row with --data.start.")
        series = network.adapt(series, path)
        if len(series.values) < data.input_length:
            raise UsageError(
                f"{path} has {len(series.values)} steps, and the model needs the last {data.input_length}."
            )
        start, zero = len(series.values) - data.input_length, np.zeros(1, np.int64)
        windows = Windows(series, range(start, start + 1), data, network.scaler, network.weekdays)
        batch = windows.batch(Draw(zero, zero, zero.astype(np.uint64), Progress(0, 0, 0)))
        if silent := int((~batch["observed"][0].any(0).any(1)).sum()):
            log.warning("%d sensor(s) have no reading in the last %d steps.", silent, data.input_length)
        device = next(model.parameters()).device
        forecast, _ = self._forecast(model, {name: value.to(device) for name, value in batch.items()})
        text = predict.forecast_csv(series, forecast[0].cpu().numpy(), data.output_channels, reading.timezone)
        if to is None:
            sys.stdout.write(text)
        elif Path(to).resolve() == Path(path).resolve():
            raise UsageError(f"--to {to} would overwrite the readings. Name another file.")
        else:
            replace_file(Path(to), text.encode())
