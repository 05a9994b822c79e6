"""The traffic-forecasting task."""

import dataclasses
import hashlib
import logging
import math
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
    with_stride,
    with_trained_steps,
)
from accel_trainer.tasks.traffic.data.training_defaults import TrainingDefaults
from accel_trainer.tasks.traffic.data.windows import Windows
from accel_trainer.tasks.traffic.models import is_pretrained
from accel_trainer.tasks.traffic.models.forecaster import Shape, find_forecaster
from accel_trainer.tasks.traffic.models.forward import ForwardPass, note_extras
from accel_trainer.tasks.traffic.models.head import WithHead
from accel_trainer.tasks.traffic.models.pretrained import Pretrained
from accel_trainer.tasks.traffic.readers.reading import NoSuchColumnError
from accel_trainer.tasks.traffic.scoring import pictures, results
from accel_trainer.tasks.traffic.scoring.baselines import Baselines
from accel_trainer.tasks.traffic.scoring.days import score_days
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
from accel_trainer.tasks.traffic.series import DAY_MS, Booleans, Floats, Series, show_time, steps_with_readings
from accel_trainer.tasks.traffic.serving.export import export
from accel_trainer.tasks.traffic.serving.predict import Answer, Predictor, answer_without_a_run, as_a_file

log = logging.getLogger(__name__)

#: Evaluation batches hold about this many (window, sensor) pairs, where the model is light enough.
EVAL_PAIRS = 4096
PRETRAINED_PAIRS = 32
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
    "stride",
)


class TrafficTask(Task[TrafficConfig]):
    name = "traffic"
    scores_other_data = True
    digests_its_data = True
    written_names = ("predictions",)
    highlights = Highlights(
        baselines={"val": "val_baselines", "test": "baselines"},
        texts={
            "verdict": "Against the baselines",
            "days_table": "Whole days",
            "quantiles_table": "Calibrated quantiles",
            "worst_sensors_table": "Worst sensors",
        },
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

    @property
    def _is_outside_any_run(self) -> bool:
        """Whether this is a pretrained forecaster as it is published, under `evaluate` or `predict`."""
        return not self.run_mode.training and self.run_mode.stored is None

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
        if not self.run_mode.training and not self._is_outside_any_run:
            return self.network.in_our_order(self.network.with_our_ids(series, str(path)))
        return series

    @cached_property
    def _series_for_the_model(self) -> Series:
        return self.network.with_our_categories(self.series)

    @cached_property
    def splits(self) -> dict[Split, range]:
        """The first step of each window in each split."""
        steps = len(self.series.values)
        if self.run_mode.other_data is None or self._is_outside_any_run:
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
        return with_stride(splits, self.series, self.data.stride, is_slow=self.config.model.pretrained is not None)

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
        if "train" not in self.splits:
            return self.splits["test"].start + self.data.input_length
        return self.splits["train"].stop + self.data.input_length - 1

    @cached_property
    def _is_trained(self) -> Booleans:
        """Whether each sensor was trained on."""
        is_trained = steps_with_readings(self.series.values[: self._training_steps], self.data.output_channels) > 0
        is_trained[self.network.features.newcomers] = False
        return is_trained

    # What every task has

    def build_model(self) -> nn.Module:
        if self._is_outside_any_run:
            return Pretrained(self.config.model.name, commit=None)
        if self.config.model.average_with is not None and not self.network.features.history:
            raise UsageError(
                "--model.average-with needs a validation to choose its weights. Give it to a new stage, as in "
                "`accel-trainer traffic --init-from RUN --duration 0 --model.average-with ...`."
            )
        return self._build(self._shape(), self.network.graph)

    def _build(self, shape: Shape, graph: Floats | None) -> nn.Module:
        features = self.network.features
        is_ours = not is_pretrained(self.config.model.name)
        model = self._build_ours(shape, graph) if is_ours else Pretrained(self.config.model.name, features.commit)
        self.forward_pass.add_what_validation_sets(model, shape.sensors)
        return model

    def _build_ours(self, shape: Shape, graph: Floats | None) -> nn.Module:
        features = self.network.features
        if features.departures:
            shape = dataclasses.replace(shape, input_channels=2 * shape.input_channels)
        model = self.forecaster.build(self.config.model, shape, graph)
        note_extras(model)
        if not features.has_head:
            return model
        sizes = self.forward_pass.model_inputs.context_sizes()
        return WithHead(model, shape, sizes, len(self.config.model.quantiles), features.departures)

    def _shape(self) -> Shape:
        return Shape.of(self.data, len(self.network.sensors), self.network.interval)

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
        point, quantiles, *_, further_loss = self.forward_pass(model, batch, progress.step)
        std = self.forward_pass.output_std
        total = summed_loss(point, truth, scored, std, self.config.loss)
        count = scored.sum()
        parts = dict(zip(SUMS, error_sums(point.detach(), truth, scored, self.config.metrics).sum(1), strict=True))
        if quantiles is not None:
            parts["pinball"] = summed_pinball(quantiles, truth, scored, std, self.forward_pass.levels, self.config.loss)
            total = total + parts["pinball"]
        if further_loss is not None:  # For its gradient alone, so that the loss that is logged stays the forecast's.
            total = total + (further_loss - further_loss.detach())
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
            calibrates_on = CalibrationData(
                self._span_of(split), self._is_trained, self.data.horizon * self.series.interval
            )
        return ForecastEvaluator(self.forward_pass, self.config, is_validation, calibrates_on)

    def _span_of(self, split: Split) -> tuple[int, int]:
        """The first and last time that a split forecasts."""
        truths = truth_steps(self.splits[split], self.data)
        return int(self.series.clock[truths[0]]), int(self.series.clock[truths[-1]])

    def eval_batch_size(self, micro_batch_size: int) -> int:
        if self.config.model.pretrained is not None:
            return max(1, PRETRAINED_PAIRS // len(self.network.sensors))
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
        if self.run_mode.training:  # A stage has newcomers of its own or none, and may add or drop an average.
            fresh = {"calibration_by_sensor"} | ({"partner_weight"} - (weights.keys() & model.state_dict().keys()))
            weights = {name: value for name, value in weights.items() if name not in fresh}
            weights |= {name: value for name, value in model.state_dict().items() if name in fresh}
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
        simple = self._baselines()
        scored = {split: starts for split, starts in self.splits.items() if f"{split}/mae" in metrics}
        baselines: dict[str, Any] = {
            split: simple.score(starts, self.config.metrics) for split, starts in scored.items()
        }
        if baselines:
            log.info("Errors in raw units:\n%s", results.error_table(metrics, baselines, self.data.horizon))
        results.warn_if_small_truths_rule_mape(metrics)
        conclusion: dict[str, Any] = {"baselines": baselines.get("test", {}), "val_baselines": baselines.get("val", {})}
        if baselines:
            conclusion["verdict"] = results.verdict(metrics, baselines)
        if "test/pinball" in metrics and not self._is_outside_any_run:
            conclusion["quantiles_table"] = results.interval_table(metrics, self.data.horizon)
            log.info("Calibrated quantiles:\n%s", conclusion["quantiles_table"])
        test = self.dataset("test")
        batch_size = self.config.eval.batch_size or self.eval_batch_size(1)
        if (
            test is not None
            and "test" in scored
            and (days := score_days(test, self.forward_pass, model, simple, batch_size))
        ):
            conclusion |= {"days": days, "days_table": results.day_table(days)}
            each_day = math.ceil(DAY_MS / (self.data.horizon * self.series.interval))
            how = "forecast from midnight" if each_day == 1 else f"each put together from {each_day} forecasts in turn"
            log.info("Errors of whole test days, %s, as shares of the truth:\n%s", how, conclusion["days_table"])
        if folder is None or test is None:
            return conclusion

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

    def _baselines(self) -> Baselines:
        if "train" in self.splits:
            return Baselines(self.series, self.data, self._training_steps)
        profiles = self.network.profiles
        return Baselines(self.series, self.data, None, None if profiles is None else profiles[0])

    # Commands on a stored run

    def show_scores(self, model: nn.Module, metrics: dict[str, float]) -> None:
        log.info("%s", self.conclude(model, metrics, folder=None)["verdict"])

    def infer(self, model: nn.Module, input: Any, mean: bool = False, **options: Any) -> Any:
        """Forecast from a DataFrame of the latest readings, or a file's path. The options are the --data flags."""
        flags = [f"--data.{name}={value}" for name, value in options.items()] + ["--mean"] * mean
        with as_a_file(input) as path:
            return self._answer(model, [*flags, "--", path]).table

    def predict(self, model: nn.Module, argv: list[str]) -> None:
        self._answer(model, argv).write()

    def _answer(self, model: nn.Module, argv: list[str]) -> Answer:
        if self._is_outside_any_run:
            return answer_without_a_run(model, self.config, argv)
        return Predictor(model, self.forward_pass, self.network, self.data).answer(argv)

    def export(self, model: nn.Module, folder: Path, argv: list[str]) -> None:
        """Writes model.onnx, which takes raw readings and gives raw forecasts, and model.json, which describes it."""
        if argv:
            raise UsageError(f"A forecaster's export takes --to alone, and not {argv[0]}.")
        export(model, self.forward_pass, self.network, self.data, folder)
