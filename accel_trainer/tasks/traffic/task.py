"""The traffic-forecasting task."""

import dataclasses
import hashlib
import logging
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from accel_trainer import (
    Evaluator,
    Exhibits,
    Highlights,
    Inspection,
    Loss,
    Moment,
    ParameterGroup,
    Progress,
    Split,
    Task,
    UsageError,
)
from accel_trainer.common.splits import TrainedOn
from accel_trainer.tasks.traffic.config import SeriesConfig, TrafficConfig
from accel_trainer.tasks.traffic.data.loading import load_series, reading_for, without_inherited_columns
from accel_trainer.tasks.traffic.data.network import Network, for_other_sensors
from accel_trainer.tasks.traffic.data.report import inspection
from accel_trainer.tasks.traffic.data.splits import (
    check_splits,
    seen_steps,
    split_windows,
    truth_steps,
    unseen_windows,
    with_trained_steps,
)
from accel_trainer.tasks.traffic.data.training_defaults import TrainingDefaults
from accel_trainer.tasks.traffic.data.windows import Windows
from accel_trainer.tasks.traffic.models.forecaster import Shape, find_forecaster
from accel_trainer.tasks.traffic.models.forward import ForwardPass, note_extras
from accel_trainer.tasks.traffic.models.head import WithHead
from accel_trainer.tasks.traffic.readers.reading import NoSuchColumnError
from accel_trainer.tasks.traffic.scoring import pictures, results
from accel_trainer.tasks.traffic.scoring.baselines import Baselines, BaselineScores
from accel_trainer.tasks.traffic.scoring.evaluator import CalibrationData, ForecastEvaluator
from accel_trainer.tasks.traffic.scoring.metrics import (
    SUMS,
    error_sums,
    from_sums,
    summed_loss,
    summed_pinball,
    summed_weight_norms,
)
from accel_trainer.tasks.traffic.scoring.predictions import write_predictions
from accel_trainer.tasks.traffic.series import Booleans, Floats, Series, show_time, slots_per_day, steps_with_readings
from accel_trainer.tasks.traffic.serving.export import export
from accel_trainer.tasks.traffic.serving.predict import Predictor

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
    "past_columns",
    "future_columns",
    "holidays",
    "fold",
)


class TrafficTask(Task[TrafficConfig]):
    name = "traffic"
    scores_other_data = True
    digests_its_data = True
    written_names = ("predictions",)
    highlights = Highlights(
        baselines={"val": "val_baselines", "test": "baselines"},
        texts={"quantiles_table": "Calibrated quantiles", "worst_sensors_table": "Worst sensors"},
        breakdown="step ahead",
    )

    def __init__(self, config: TrafficConfig) -> None:
        super().__init__(config)
        self.forecaster = find_forecaster(config.model.name)
        self.forecaster.check(config.model.name, config.data)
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
        """The readings, with its covariates' categories numbered as its file has them."""
        path = self.data.path
        is_other_data = self.run_mode.other_data is not None
        reading = reading_for(self.data, self._stored_network, is_other_data, self.run_mode.is_a_new_run)
        try:
            series = load_series(path, self.data, reading)
        except NoSuchColumnError as error:
            if self.config.init_from is None or self.run_mode.stored is None:
                raise
            log.warning("%s The file is read without the earlier stage's flags for columns.", error)
            own_flags = without_inherited_columns(self.data, self.run_mode.stored)
            series = load_series(path, self.data, dataclasses.replace(reading, config=own_flags))
        if is_other_data and not series.stamped:  # The run's own --data.start may not be this file's.
            first = show_time(series.clock[0])
            log.warning("%s has no timestamps. If its first row is not at %s, give --data.start.", path, first)
        if not self.run_mode.training:
            return self.network.in_our_order(self.network.with_our_ids(series, str(path)))
        return series

    @cached_property
    def _series_for_the_model(self) -> Series:
        return self.network.with_our_categories(self.series)

    @cached_property
    def splits(self) -> dict[Split, range]:
        """The first step of each window in each split."""
        steps = len(self.series.values)
        if self.run_mode.other_data is None:
            splits = split_windows(steps, self.data)
            splits = self._without_what_was_seen(splits, self._earlier_spans, TrainedOn.before(self.run_mode))
            log.info("Windows: %s.", ", ".join(f"{len(starts):,} {split}" for split, starts in splits.items()))
        else:
            unsplit = dataclasses.replace(self.data, split=(1, 0, 0), fold=None)
            splits = {"test": split_windows(steps, unsplit)["train"]}
            record = TrainedOn.of_weights(self.run_mode.stored)
            splits = self._without_what_was_seen(splits, self.network.trained_spans, record)
            if not splits:
                raise UsageError(f"The weights were trained on all of {self.data.path}. Give later readings to score.")
        check_splits(self.series, splits, self.data, refuses=self.run_mode.is_a_new_run)
        return splits

    def _without_what_was_seen(
        self, splits: dict[Split, range], spans: list[list[int]], record: TrainedOn
    ) -> dict[Split, range]:
        is_seen = seen_steps(self.series, spans, record)
        kept: dict[Split, range] = {}
        for split, starts in splits.items():
            unseen = starts if split == "train" else unseen_windows(starts, is_seen, self.data)
            if unseen != starts:
                count = f"{len(starts) - len(unseen):,} of {len(starts):,}"
                log.warning("%s: %s windows are not scored, as the weights were trained on their times.", split, count)
            if unseen:
                kept[split] = unseen
        return kept

    @property
    def _earlier_spans(self) -> list[list[int]]:
        """The times that the weights which this run began with were trained on."""
        spans = [] if self._stored_network is None else self._stored_network.trained_spans
        return spans if self.run_mode.is_a_new_run or not self.series.stamped else spans[:-1]

    @cached_property
    def _records(self) -> dict[str, bytes]:
        """The files that say what the weights were trained on."""
        before = TrainedOn.before(self.run_mode)
        trained_steps = truth_steps(self.splits["train"], self.data).stop
        return with_trained_steps(before, self.series, trained_steps).files_after(before)

    @cached_property
    def network(self) -> Network:
        stored = self._stored_network
        if stored is not None and not self.run_mode.training:
            return stored
        self.forecaster.warn_of_unused_flags(self.config.model)
        if self.config.model.quantiles and "val" not in self.splits and not self.config.init_from:
            log.warning("There is no validation split, so the quantiles are not calibrated.")
        resuming = self.run_mode.resuming
        network = Network.of(self.series, self.config, self._training_steps, self.forecaster, stored, resuming)
        reading = reading_for(self.data, stored, is_other_data=False, is_a_new_stage=not resuming)
        network.zeros_are_gaps = reading.zeros_are_gaps
        network.passes_on_zeros = not resuming or stored is None or stored.passes_on_zeros
        own_span = [int(self.series.clock[0]), self._span_of("train")[1]]
        network.trained_spans = self._earlier_spans + ([own_span] if self.series.stamped else [])
        return network

    @cached_property
    def _stored_network(self) -> Network | None:
        folder = self.run_mode.stored
        return None if folder is None else Network.load(folder)

    @cached_property
    def forward_pass(self) -> ForwardPass:
        return ForwardPass(self.network, self.config, self._shape())

    @property
    def _training_steps(self) -> int:
        """The steps that training windows take as input. Statistics come from these alone."""
        return self.splits["train"].stop + self.data.input_length - 1

    @cached_property
    def _is_trained(self) -> Booleans:
        """Whether each sensor was trained on."""
        is_trained = steps_with_readings(self.series.values[: self._training_steps], self.data.output_channels) > 0
        is_trained[self.network.features.newcomers] = False
        return is_trained

    # What every task has

    def build_model(self) -> nn.Module:
        return self._build(self._shape(), self.network.graph)

    def _build(self, shape: Shape, graph: Floats | None) -> nn.Module:
        features = self.network.features
        if features.departures:
            shape = dataclasses.replace(shape, input_channels=2 * shape.input_channels)
        model = self.forecaster.build(self.config.model, shape, graph)
        note_extras(model)
        if not features.has_head:
            return model
        sizes = self.forward_pass.model_inputs.context_sizes()
        return WithHead(
            model, shape, sizes, len(self.config.model.quantiles), features.departures, bool(features.newcomers)
        )

    def _shape(self) -> Shape:
        return Shape(
            sensors=len(self.network.sensors),
            input_length=self.data.input_length,
            horizon=self.data.horizon,
            input_channels=len(self.data.input_channels),
            output_channels=len(self.data.output_channels),
            slots_per_day=slots_per_day(self.network.interval),
            outputs_in_inputs=self.data.outputs_in_inputs,
        )

    def dataset(self, split: Split) -> Windows | None:
        if split not in self.splits:
            return None
        variation = self._training_defaults.variation() if split == "train" else None
        return Windows(self._series_for_the_model, self.splits[split], self.data, self.network.features, variation)

    @property
    def _training_defaults(self) -> TrainingDefaults:
        return TrainingDefaults(self.config, self.forecaster, self.network, len(self.splits["train"]))

    def loss(self, model: nn.Module, batch: dict[str, Tensor], progress: Progress) -> Loss:
        truth = batch["truth"]
        scored = batch["scored"]
        point, quantiles = self.forward_pass(model, batch, progress.step)
        std = self.forward_pass.output_std
        total = summed_loss(point, truth, scored, std, self.config.loss)
        count = scored.sum()
        parts = dict(zip(SUMS, error_sums(point.detach(), truth, scored, self.config.metrics).sum(1), strict=True))
        if quantiles is not None:
            parts["pinball"] = summed_pinball(quantiles, truth, scored, std, self.forward_pass.levels, self.config.loss)
            total = total + parts["pinball"]
        if self.config.loss.weight_penalty:
            # Times the count, which the loop divides by.
            parts["penalty"] = count * self.config.loss.weight_penalty * summed_weight_norms(model)
            total = total + parts["penalty"]
        return Loss(total, count, parts)

    # Batches and metrics

    def training_metrics(self, means: dict[str, float]) -> dict[str, float]:
        others = {name: value for name, value in means.items() if name not in SUMS}
        return others | from_sums([means.get(name, 0.0) for name in SUMS])

    def evaluator(self, split: Split, progress: Progress) -> Evaluator:
        is_validation = split == "val"
        calibrates_on = None
        if is_validation and self.run_mode.training:
            calibrates_on = CalibrationData(self._span_of(split), self._is_trained)
        return ForecastEvaluator(self.forward_pass, self.config, is_validation, calibrates_on)

    def _span_of(self, split: Split) -> tuple[int, int]:
        """The first and last time that a split forecasts."""
        truths = truth_steps(self.splits[split], self.data)
        return int(self.series.clock[truths[0]]), int(self.series.clock[truths[-1]])

    def eval_batch_size(self, micro_batch_size: int) -> int:
        if self.forecaster.is_light:
            return max(1, EVAL_PAIRS // len(self.network.sensors))
        return micro_batch_size

    # Optimisation

    def default_lr(self) -> float:
        return self._training_defaults.lr()

    @property
    def weight_decay(self) -> float:  # type: ignore[override]
        return self._training_defaults.weight_decay()

    def parameter_groups(self, model: nn.Module) -> list[ParameterGroup]:
        """Give Muon the linear layers, and not node tables or pools of weights."""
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
        data["protocol"] = "published" if self.network.features.published else "auto"
        data["zero_is_missing"] = self.network.zeros_are_gaps
        data["days_before"] = self.network.features.days_before
        data["readings"] = self.series.digest()
        data["graph"] = None if graph is None else hashlib.sha256(graph.tobytes()).hexdigest()[:12]
        return {
            "data": data,
            "model": dataclasses.asdict(self.config.model),
            "metrics": dataclasses.asdict(self.config.metrics),
        }

    def assets(self) -> dict[str, bytes]:
        return self.network.files | self._records

    def load_weights(self, model: nn.Module, weights: dict[str, Tensor]) -> None:
        stored = self._stored_network
        if stored is not None and stored.sensors != self.network.sensors:
            graph = self.network.graph
            shape = dataclasses.replace(self._shape(), sensors=len(self.network.sensors) + 1)
            with_one_more = self._build(shape, None if graph is None else np.pad(graph, (0, 1)))
            weights = for_other_sensors(weights, stored.sensors, self.network.sensors, model, with_one_more)
        if self.run_mode.training:  # A stage has newcomers of its own, or none.
            weights = {name: value for name, value in weights.items() if name != "calibration_by_sensor"}
            weights |= {name: value for name, value in model.state_dict().items() if name == "calibration_by_sensor"}
        super().load_weights(model, weights)

    # Showing results

    def inspect_data(self, examples: int) -> Inspection:
        return inspection(self.series, self.splits, self.data, self.network.features, examples)

    def exhibits(self, model: nn.Module, moment: Moment) -> Exhibits:
        if moment != "start":
            return self._plots
        sections = self.inspect_data(examples=0).sections
        report = "\n\n".join(f"{title}:\n{text}" for title, text in sections.items())
        return {"data_report.txt": report.encode(errors="replace")}

    def conclude(self, model: nn.Module, metrics: dict[str, float], folder: Path | None) -> dict[str, Any]:
        baselines = self._score_baselines(metrics)
        if baselines:
            log.info("Errors in raw units:\n%s", results.error_table(metrics, baselines, self.data.horizon))
        results.warn_if_small_truths_rule_mape(metrics)
        conclusion: dict[str, Any] = {"baselines": baselines.get("test", {}), "val_baselines": baselines.get("val", {})}
        if "test/pinball" in metrics:
            conclusion["quantiles_table"] = results.interval_table(metrics, self.data.horizon)
            log.info("Calibrated quantiles:\n%s", conclusion["quantiles_table"])
        test = self.dataset("test")
        if folder is None or test is None:
            return conclusion

        batch_size = self.config.eval.batch_size or self.eval_batch_size(1)
        scores = write_predictions(
            folder / "predictions", test, self.forward_pass, model, batch_size, self.config.metrics
        )
        self._plots = {
            "pictures/forecast.png": pictures.plot_forecasts(test, self.forward_pass, model, scores),
            "pictures/error_by_horizon.png": pictures.plot_errors(
                metrics, baselines["test"], self.data.horizon, self.forward_pass.levels
            ),
        }
        conclusion["test_span"] = [show_time(time) for time in self._span_of("test")]
        conclusion["worst_sensors"] = results.worst_sensors(scores)
        conclusion["worst_sensors_table"] = results.sensor_table(conclusion["worst_sensors"])
        if len(scores) > 1:
            log.info("The sensors with the largest test MAE:\n%s", conclusion["worst_sensors_table"])
        return conclusion

    def _score_baselines(self, metrics: dict[str, float]) -> dict[str, BaselineScores]:
        """Score the baselines on each split that the model was scored on."""
        baselines = Baselines(self.series, self.data, self._training_steps)
        return {
            split: baselines.score(starts, self.config.metrics)
            for split, starts in self.splits.items()
            if f"{split}/mae" in metrics
        }

    # Commands on a stored run

    def infer(self, model: nn.Module, input: Any, **options: Any) -> Any:
        """Forecast from a DataFrame of the latest readings, or a file's path. The options are the --data flags."""
        flags = [f"--data.{name}={value}" for name, value in options.items()]
        return Predictor(model, self.forward_pass, self.network, self.data).frame(input, flags)

    def predict(self, model: nn.Module, argv: list[str]) -> None:
        Predictor(model, self.forward_pass, self.network, self.data).command(argv)

    def export(self, model: nn.Module, folder: Path, argv: list[str]) -> None:
        """Writes model.onnx, which takes raw readings and gives raw forecasts, and model.json, which describes it."""
        if argv:
            raise UsageError(f"A forecaster's export takes --to alone, and not {argv[0]}.")
        export(model, self.forward_pass, self.network, self.data, folder)
