"""The traffic-forecasting task."""

import dataclasses
import hashlib
import logging
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from accel_trainer import Evaluator, Exhibits, Highlights, Loss, Moment, ParameterGroup, Progress, Split, Task
from accel_trainer.tasks.traffic import predict, results
from accel_trainer.tasks.traffic.baselines import Baselines, BaselineScores
from accel_trainer.tasks.traffic.calling import OutputScale, note_extras, raw_forecast
from accel_trainer.tasks.traffic.config import SeriesConfig, TrafficConfig
from accel_trainer.tasks.traffic.loading import load_series
from accel_trainer.tasks.traffic.losses import summed_loss, summed_weight_norms
from accel_trainer.tasks.traffic.metrics import (
    SUMS,
    BatchForecast,
    ForecastAndLoss,
    ForecastEvaluator,
    error_sums,
    from_sums,
)
from accel_trainer.tasks.traffic.models.forecaster import find_forecaster
from accel_trainer.tasks.traffic.models.shape import Shape
from accel_trainer.tasks.traffic.network import Network
from accel_trainer.tasks.traffic.series import Series, show_time, slots_per_day
from accel_trainer.tasks.traffic.windows import Windows, split_windows

log = logging.getLogger(__name__)

#: Evaluation batches hold about this many (window, sensor) pairs, where the model is light enough.
EVAL_PAIRS = 4096
#: The --data settings that a resumed run must keep. A digest of the readings stands for those that say how to read.
DEFINING_SETTINGS = (
    "input_length",
    "horizon",
    "input_channels",
    "output_channels",
    "split",
    "split_by",
    "sampling",
    "zero_is_missing",
)


class TrafficTask(Task[TrafficConfig]):
    name = "traffic"
    weight_decay = 0.06
    scores_other_data = True
    written_names = ("predictions",)
    highlights = Highlights(baselines={"val": "val_baselines", "test": "baselines"})

    def __init__(self, config: TrafficConfig) -> None:
        super().__init__(config)
        self.forecaster = find_forecaster(config.model.name)
        self.forecaster.check(config.model.name, config.data)
        self._test_forecasts: list[BatchForecast] = []  # From the test split's evaluator, for `conclude`.
        self._plots: Exhibits = {}  # From `conclude`, for `exhibits`.

    # The data, read when first needed

    @property
    def data(self) -> SeriesConfig:
        """The --data settings, with the path of the other data if that is what is scored."""
        if self.run_mode.other_data is None:
            return self.config.data
        return dataclasses.replace(self.config.data, path=self.run_mode.other_data)

    @cached_property
    def series(self) -> Series:
        path = self.data.path
        if self.run_mode.other_data is None:
            series = load_series(path, self.data)
        else:
            series = load_series(path, self.data, self._stored_network)
            if not series.stamped:  # The run's own --data.start may not be this file's.
                first = show_time(series.clock[0])
                log.warning("%s has no timestamps. If its first row is not at %s, give --data.start.", path, first)
        if self.run_mode.training:
            return series
        return self.network.adapt(series, str(path))

    @cached_property
    def splits(self) -> dict[Split, range]:
        """The first step of each window in each split."""
        steps = len(self.series.values)
        if self.run_mode.other_data is not None:
            unsplit = dataclasses.replace(self.data, split=(1, 0, 0))
            return {"test": split_windows(steps, unsplit)["train"]}
        splits = split_windows(steps, self.data)
        log.info("Windows: %s.", ", ".join(f"{len(starts):,} {split}" for split, starts in splits.items()))
        return splits

    @cached_property
    def network(self) -> Network:
        stored = self._stored_network
        if stored is not None and not self.run_mode.training:
            return stored
        return Network.of(self.series, self.data, self._training_steps, stored)

    @cached_property
    def _stored_network(self) -> Network | None:
        folder = self.run_mode.stored
        return None if folder is None else Network.load(folder)

    @cached_property
    def _output_scale(self) -> OutputScale:
        return OutputScale(self.network.scaler, self.data.output_channels)

    @property
    def _training_steps(self) -> int:
        """The steps that training windows take as input. Statistics come from these alone."""
        return self.splits["train"].stop + self.data.input_length - 1

    # What every task has

    def build_model(self) -> nn.Module:
        model = self.forecaster.build(self.config.model, self._shape(), self.network.graph)
        note_extras(model)
        return model

    def _shape(self) -> Shape:
        inputs = self.data.input_channels
        outputs = self.data.output_channels
        outputs_in_inputs = None
        if set(outputs) <= set(inputs):
            outputs_in_inputs = tuple(inputs.index(channel) for channel in outputs)
        return Shape(
            sensors=len(self.network.sensors),
            input_length=self.data.input_length,
            horizon=self.data.horizon,
            input_channels=len(inputs),
            output_channels=len(outputs),
            slots_per_day=slots_per_day(self.network.interval),
            outputs_in_inputs=outputs_in_inputs,
        )

    def dataset(self, split: Split) -> Windows | None:
        if split not in self.splits:
            return None
        for_training = split == "train"
        return Windows(
            self.series,
            self.splits[split],
            self.data,
            self.network.scaler,
            self.network.weekdays,
            pair_seed=self.config.seed if for_training and self._samples_pairs() else None,
            jitter=self.data.gain_jitter if for_training else 0.0,
        )

    def _samples_pairs(self) -> bool:
        if self.data.sampling == "auto":
            return self.forecaster.treats_sensors_apart is True
        return self.data.sampling == "pairs"

    def loss(self, model: nn.Module, batch: dict[str, Tensor], progress: Progress) -> Loss:
        forecast, total = self._forward(model, batch, progress.step)
        count = batch["scored"].sum()
        sums = error_sums(forecast.detach(), batch["truth"], batch["scored"], self.config.metrics).sum(1)
        parts = dict(zip(SUMS, sums, strict=True))
        if self.config.loss.weight_penalty:
            # Times the count, which the loop divides by.
            parts["penalty"] = count * self.config.loss.weight_penalty * summed_weight_norms(model)
            total = total + parts["penalty"]
        return Loss(total, count, parts)

    def _forward(self, model: nn.Module, batch: dict[str, Tensor], step: int | None = None) -> ForecastAndLoss:
        forecast = raw_forecast(model, batch, self._output_scale, step)
        loss = summed_loss(forecast, batch["truth"], batch["scored"], self._output_scale.std, self.config.loss)
        return ForecastAndLoss(forecast, loss)

    # Batches and metrics

    def training_metrics(self, means: dict[str, float]) -> dict[str, float]:
        others = {name: value for name, value in means.items() if name not in SUMS}
        return others | from_sums([means.get(name, 0.0) for name in SUMS])

    def evaluator(self, split: Split, progress: Progress) -> Evaluator:
        keep = self._keep_test_forecasts if split == "test" and self.run_mode.training else None
        return ForecastEvaluator(self._forward, self.config.metrics, self.data.horizon, keep)

    def _keep_test_forecasts(self, forecasts: list[BatchForecast]) -> None:
        self._test_forecasts = forecasts

    def eval_batch_size(self, micro_batch_size: int) -> int:
        if self.forecaster.is_light:
            return max(1, EVAL_PAIRS // len(self.network.sensors))
        return micro_batch_size

    # Optimisation

    def default_lr(self) -> float:
        return {"muon": 0.015, "sgd": 0.001}.get(self.config.optim.name, 0.003)

    def parameter_groups(self, model: nn.Module) -> list[ParameterGroup]:
        """Muon is for linear layers, and not for node tables or pools of weights."""
        linear_weights = {module.weight for module in model.modules() if isinstance(module, nn.Linear)}
        matrices, other, vectors = super().parameter_groups(model)
        hidden = ParameterGroup([], hidden=True)
        for matrix in matrices.parameters:
            if matrix in linear_weights and min(matrix.shape) > self.data.input_length:
                hidden.parameters.append(matrix)
            else:
                other.parameters.append(matrix)
        return [hidden, other, vectors]

    # Saving and resuming

    def identity(self) -> dict[str, Any]:
        graph = self.network.graph
        data = {name: getattr(self.data, name) for name in DEFINING_SETTINGS}
        data["readings"] = self.series.digest()
        data["graph"] = None if graph is None else hashlib.sha256(graph.tobytes()).hexdigest()[:12]
        return {
            "data": data,
            "model": dataclasses.asdict(self.config.model),
            "metrics": dataclasses.asdict(self.config.metrics),
        }

    def assets(self) -> dict[str, bytes]:
        return self.network.files

    # Showing results

    def exhibits(self, model: nn.Module, moment: Moment) -> Exhibits:
        return self._plots

    def conclude(self, model: nn.Module, metrics: dict[str, float], folder: Path | None) -> dict[str, Any]:
        baselines = self._score_baselines(metrics)
        if baselines:
            log.info("Errors in raw units:\n%s", results.table(metrics, baselines, self.data.horizon))
        test = self.dataset("test")
        if folder is not None and test is not None:
            results.write_predictions(folder / "predictions", test, self._test_forecasts)
            self._test_forecasts.clear()
            self._plots = {
                "pictures/forecast.png": results.plot_forecast(folder / "predictions", test),
                "pictures/error_by_horizon.png": results.plot_errors(metrics, baselines["test"], self.data.horizon),
            }
        return {"baselines": baselines.get("test", {}), "val_baselines": baselines.get("val", {})}

    def _score_baselines(self, metrics: dict[str, float]) -> dict[str, BaselineScores]:
        """On each split that the model was scored on."""
        baselines = Baselines(self.series, self.data, self._training_steps)
        return {
            split: baselines.score(starts, self.config.metrics)
            for split, starts in self.splits.items()
            if f"{split}/mae" in metrics
        }

    # Commands on a stored run

    def infer(self, model: nn.Module, input: Any, **options: Any) -> Any:
        """`input` is a DataFrame of the latest readings, or a file's path. The options are the --data flags."""
        flags = [f"--data.{name}={value}" for name, value in options.items()]
        return predict.forecast_frame(model, input, flags, self.data, self.network)

    def predict(self, model: nn.Module, argv: list[str]) -> None:
        predict.predict(model, argv, self.data, self.network)
