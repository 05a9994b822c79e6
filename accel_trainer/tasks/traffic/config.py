"""The traffic forecaster's settings."""

import re
from dataclasses import dataclass, field, fields
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Le, Lt

from accel_trainer import (
    FINE_TUNING_LR,
    BelowOne,
    Config,
    Count,
    EvalConfig,
    LogConfig,
    Natural,
    NonNegative,
    OptimConfig,
    Positive,
    ScheduleConfig,
    Span,
    UsageError,
    parse_seconds,
    read_json,
    user_path,
)
from accel_trainer.tasks.traffic.models import FORECASTERS, is_pretrained, is_users_own

_CHRONOS = re.compile(r"(amazon|autogluon)/chronos[\w.-]*")
#: Settings that a later stage takes over only with the file.
OF_ONE_FILE = ("start", "encoding", "header", "axes", "same_site")


@dataclass
class FileConfig:
    """How to read a file of readings, where the file does not say."""

    start: str | None = None
    """Without timestamps: the time of the first reading, such as 2016-07-01 or 2016-07-01T06:00."""
    interval: str | None = None
    """Time between readings, such as 5m or 1h. Default: from the timestamps, or 5m without any."""
    time_column: str | None = None
    """The column of timestamps, or several that add up to them, as in Date,Hour. Default: found by their content."""
    sensor_column: str | None = None
    """With a row for each time and sensor, the column of sensor ids, or several, as in Site,Lane; or none."""
    value_column: str | None = None
    """The column of readings. Several, separated by commas, are channels or, without a column of ids, sensors."""
    header: Literal["auto", "yes", "no"] = "auto"
    """Whether the table's first row holds names."""
    date_order: Literal["auto", "day-first", "month-first"] = "auto"
    """How to read 01/02/2024."""
    decimal: Literal["auto", "point", "comma"] = "auto"
    """The decimal mark."""
    empty_rows: Literal["auto", "skip", "missing"] = "auto"
    """Without timestamps: whether a row of empty cells is a time step with no readings."""
    timezone: str | None = None
    """The sensors' zone, such as Europe/Berlin: for daylight saving, and to put UTC timestamps on the local clock."""
    encoding: str | None = None
    """The encoding of text files that have no byte order mark. Default: UTF-8."""
    key: str | None = None
    """Which array, group or sheet, in a file that has several."""
    axes: tuple[Literal["time", "sensor", "channel", "day"], ...] = ()
    """What an array's axes are, as in: sensor day time. Default: time, sensor, channel."""
    missing_values: tuple[str, ...] = ()
    """Codes for a gap, such as -1, or a covariate's, as in temp=0. Default: plain ones are found, unless it is none."""
    same_site: Literal["auto", "yes", "no"] = field(default="auto", kw_only=True)
    """Whether folders with the same columns, or two labels of one id, are one place. auto: ask if that is unclear."""


@dataclass
class SeriesConfig(FileConfig):
    """The readings, and how they are cut into examples."""

    path: str | None = None
    """CSV, Excel, Parquet, .h5, .npz, .npy or .mat, or a folder or pattern of them. Default: a synthetic network."""
    graph: str | None = None
    """The road graph, for dcrnn and gwnet: an edge list, a dense matrix, .npy, sparse .npz or DCRNN's .pkl."""
    input_length: Count = 12
    """Steps in."""
    horizon: Count = 12
    """Steps out."""
    input_channels: tuple[Natural, ...] = (0,)
    """The channels that the model sees."""
    output_channels: tuple[Natural, ...] = (0,)
    """The channels that it forecasts."""
    split: tuple[Positive, NonNegative, NonNegative] = (0.6, 0.2, 0.2)
    """Ratio of training, validation and test, in the order of time."""
    split_by: Literal["windows", "series"] = "windows"
    """Make windows and split those, or cut the series and make windows within each part."""
    zero_is_missing: bool | None = None
    """Whether every zero is a gap, or none. Default: those that neither recur nor fit the readings around them."""
    sampling: Literal["auto", "windows", "pairs"] = "auto"
    """pairs gives each sensor of a training example its own time, for models that treat sensors apart, like stid."""
    gain_jitter: Annotated[float, Ge(0), Le(0.3)] = 0.0
    """In training, multiply each sensor's window and its truth by a random factor with this deviation around 1."""
    past_columns: tuple[str, ...] = ()
    """Covariates that are known only up to the last reading, such as measured rain. Numbers or categories."""
    future_columns: tuple[str, ...] = ()
    """Covariates that are known for the steps ahead too, such as planned roadworks."""
    holidays: str | None = None
    """The country or region whose public holidays the model is told, such as DE or US-MN."""
    days_before: tuple[Count, ...] | None = None
    """The model also sees the same time so many days before. Default: 1, 7 and 14, as far as the series allows."""
    limits: tuple[float, ...] = ()
    """The least that a forecast can be, and perhaps the most. Default: 0, unless readings are negative."""
    simulated_gaps: BelowOne = 0.15
    """The share of training windows that lose their last readings, scattered ones, or all."""
    simulated_drift: Annotated[float, Ge(0), Le(0.3)] = 0.07
    """For stid's departures: a --data.gain-jitter of 0 becomes this times the readings' std / mean. 0 turns it off."""
    protocol: Literal["auto", "published"] = "auto"
    """published is as in papers: gaps are fed as zeros and not simulated, and nothing is added to the model."""
    fold: tuple[Count, Count] | None = None
    """K N: test on the Kth of N parts of the test split, and train up to there. `accel-trainer backtest` sets it."""
    stride: Count | None = None
    """Score every Nth window. Default: all or, with a pretrained forecaster, about 500 forecasts in each split."""

    @property
    def zeros_are_gaps(self) -> bool | None:
        """Whether all zeros are gaps, or None if the readings are to tell. In papers, they all are."""
        return True if self.zero_is_missing is None and self.protocol == "published" else self.zero_is_missing

    @property
    def covariates(self) -> tuple[str, ...]:
        return (*self.past_columns, *self.future_columns)

    @property
    def outputs_in_inputs(self) -> tuple[int, ...] | None:
        """Each output channel's place among the input channels. None unless all of them are inputs too."""
        if not set(self.output_channels) <= set(self.input_channels):
            return None
        return tuple(self.input_channels.index(channel) for channel in self.output_channels)


@dataclass
class ForecasterConfig:
    """The model. A size that is left out takes the model's published value."""

    name: str = "stid"
    """stid, mixer, agcrn, stgncde, dcrnn, staeformer, gwnet, amazon/chronos-2, or your own model as module:factory."""
    width: Count | None = None
    """Size of the hidden state; for stid, of each of its four embeddings; for staeformer, of three of them."""
    layers: Count | None = None
    """Blocks, recurrent layers or, for stgncde, hidden layers of the temporal field."""
    node_dim: Count | None = None
    """Size of the node embedding that the learned graph comes from (mixer, agcrn, stgncde, gwnet), or staeformer's."""
    order: Count = 2
    """Supports of the learned graph (agcrn, stgncde), or steps of diffusion (dcrnn, gwnet)."""
    dropout: BelowOne = 0.0
    """For stid, mixer, staeformer and gwnet."""
    clock_inputs: bool = True
    """For stid: the time of day and the weekday are input channels too, and not only embeddings."""
    sampling_decay: NonNegative = 2000.0
    """For dcrnn, k in k / (k + exp(step / k)), the chance that the decoder is fed the truth; 0 for never."""
    quantiles: tuple[Annotated[float, Gt(0), Lt(1)], ...] = ()
    """Forecast these too, as in 0.1 0.9 for an 80% interval. They are calibrated on the validation split."""
    average_with: str | None = None
    """A pretrained forecaster, such as amazon/chronos-2, to average with. Validation chooses the weights."""
    history: Count | None = None
    """Steps that a pretrained forecaster is given. Default: eight weeks, from 512 to 2,688 steps."""

    def __post_init__(self) -> None:
        for flag in ("name", "average_with"):
            name = getattr(self, flag)
            if name and is_pretrained(name) and user_path(name).exists():
                setattr(self, flag, str(user_path(name).absolute()))

    @property
    def pretrained(self) -> str | None:
        """The pretrained forecaster that is used, alone or in an average."""
        return self.name if is_pretrained(self.name) else self.average_with


@dataclass
class LossConfig:
    """What is minimised, over observed readings."""

    name: Literal["mae", "mse", "huber"] = "mae"
    """The error."""
    units: Literal["raw", "scaled"] = "raw"
    """Those of the readings, or standard deviations of the training data."""
    delta: Positive = 1.0
    """Where Huber's loss turns from square to linear, in the same units."""
    weight_penalty: NonNegative = 0.0
    """Times the sum of the weight matrices' norms, added to the training loss."""


@dataclass
class MetricsConfig:
    """Which observed readings are scored."""

    threshold: float | None = None
    """MAE and RMSE count only truths above this."""
    mape_threshold: NonNegative = 0.0
    """MAPE counts only truths whose size is above this."""


@dataclass
class TrafficConfig(Config):
    inherited = (
        "model",
        "data.input_length",
        "data.horizon",
        "data.input_channels",
        "data.output_channels",
        "data.past_columns",
        "data.future_columns",
        "data.holidays",
        "data.days_before",
        "data.limits",
        "data.protocol",
        *(f"data.{each.name}" for each in fields(FileConfig) if each.name not in OF_ONE_FILE),
        "data.split",
        "data.split_by",
        "loss",
        "metrics",
    )
    inherited_unless = {("data.path",): tuple(f"data.{name}" for name in OF_ONE_FILE)}  # noqa: RUF012
    left_to_the_task = ("data.zero_is_missing",)
    paths = (*Config.paths, "data.path", "data.graph")
    required_paths = {"data.path": "Give a file of readings, or a folder of them."}  # noqa: RUF012 (a class variable in Config)
    common_flags = {  # noqa: RUF012
        "data.path": "a file of readings, or a folder of them; without it, a synthetic network",
        "data.value_column": "the column of readings, if the file has other numbers too",
        "data.horizon": "how many steps to forecast",
        "data.holidays": "the country whose public holidays matter, such as US",
        "model.quantiles": "0.1 0.9 gives an 80% interval",
        **Config.common_flags,
    }

    duration: Span = 2000
    """Updates (500) or epochs (3ep)."""
    batch_size: Count = 12
    """Windows per update, over all processes."""
    optim: OptimConfig = field(default_factory=lambda: OptimConfig("muon", adam_lr=0.006, clip=5.0))
    schedule: ScheduleConfig = field(default_factory=lambda: ScheduleConfig(decay="80%"))
    eval: EvalConfig = field(default_factory=lambda: EvalConfig(metric="mae"))
    log: LogConfig = field(default_factory=lambda: LogConfig(every=20))
    data: SeriesConfig = field(default_factory=SeriesConfig)
    model: ForecasterConfig = field(default_factory=ForecasterConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    metrics: MetricsConfig = field(default_factory=MetricsConfig)

    def usual_lr(self, is_refined: bool) -> float:
        """The default learning rate. `is_refined` holds for stid and mixer, outside the published protocol."""
        if is_pretrained(self.model.name):
            return FINE_TUNING_LR[self.optim.name] / 5
        if self.optim.name == "muon":
            return 0.005 if is_refined else 0.015
        return 0.001 if self.optim.name == "sgd" else 0.003

    def may_skip_training(self) -> bool:
        return is_pretrained(self.model.name) or self.init_from is not None

    def suited_defaults(self) -> dict[str, object]:
        if not is_pretrained(self.model.name):
            return {}
        return {
            "duration": 0,
            "optim.name": "adamw",
            "schedule.warmup": "5%",
            "eval.at_start": True,
            "eval.every": "50%",
        }

    @classmethod
    def for_pretrained(cls, name: str) -> list[str] | None:
        config = user_path(name) / "config.json"
        is_chronos = "chronos_config" in read_json(config) if config.is_file() else bool(_CHRONOS.fullmatch(name))
        return ["--model.name", name] if is_chronos else None

    def implied_settings(self) -> dict[str, object]:
        if self.model.name not in FORECASTERS or self.init_from:
            return {}
        is_refined = self.data.protocol != "published"
        if self.model.name != ForecasterConfig.name:  # Only then, because a model's file imports torch.
            from accel_trainer.tasks.traffic.models.forecaster import find_forecaster

            is_refined = is_refined and find_forecaster(self.model.name).refined_by_default
        return {"optim.lr": self.usual_lr(is_refined)}

    def check(self) -> None:
        """Refuse flags that conflict. The task checks a model's traits, since a model's file imports torch."""
        super().check()
        name = self.model.name
        if name not in FORECASTERS and not is_users_own(name) and not is_pretrained(name):
            known = ", ".join(FORECASTERS)
            raise UsageError(f"--model.name {name}: expected {known}, amazon/chronos-2, or your own as module:factory.")
        self._check_pretrained()
        if self.loss.weight_penalty and (self.parallel != "ddp" or self.cpu_offload):
            raise UsageError(
                "--loss.weight-penalty needs whole weights, so it cannot go with --parallel fsdp or --cpu-offload."
            )
        if not self.data.input_channels or not self.data.output_channels:
            raise UsageError("--data.input-channels and --data.output-channels each need at least one channel.")
        metric, _, _horizon = self.eval.metric.removeprefix("val/").partition("/")
        if metric not in ("loss", "mae", "rmse", "mape", "wape") and not (metric == "pinball" and self.model.quantiles):
            raise UsageError(
                f"--eval.metric {self.eval.metric}: expected mae, rmse, mape, wape, loss or, with quantiles, pinball."
            )
        if list(self.model.quantiles) != sorted(set(self.model.quantiles)):
            raise UsageError("--model.quantiles must be different, and in rising order.")
        _check_data(self.data)

    def _check_pretrained(self) -> None:
        model = self.model
        if model.history is not None and model.pretrained is None:
            raise UsageError("--model.history is for a pretrained forecaster. Other models take --data.input-length.")
        if model.average_with is not None and (is_pretrained(model.name) or self.data.protocol == "published"):
            raise UsageError(
                "--model.average-with is for a model that is trained here, outside the published protocol."
            )
        has_others = self.data.covariates or self.data.days_before or self.data.graph
        if is_pretrained(model.name) and (has_others or self.data.input_channels != self.data.output_channels):
            raise UsageError(
                f"{model.name} is given each sensor's own readings, and any holidays. For covariates, further "
                f"channels, days before or a graph, train another model, with --model.average-with {model.name}."
            )


def _check_data(data: SeriesConfig) -> None:
    if data.interval is not None:
        interval_ms(data.interval)
    if len(set(data.covariates)) < len(data.covariates):
        raise UsageError("A column is named twice in --data.past-columns and --data.future-columns. Choose one.")
    if len(data.limits) > 2 or list(data.limits) != sorted(set(data.limits)):
        raise UsageError("--data.limits takes the least that a forecast can be, and perhaps a greater most.")
    if data.fold is not None and (data.fold[0] > data.fold[1] or not data.split[2]):
        raise UsageError("--data.fold K N needs K to be at most N, and --data.split to have a test split.")


def interval_ms(text: str) -> int:
    """The milliseconds in a --data.interval, which may have pandas' spelling, such as 5min or 1H."""
    duration = text.lower().replace(" ", "").replace("min", "m").replace("sec", "s")
    try:
        milliseconds = round(1000 * parse_seconds(duration))
    except ValueError as error:
        raise UsageError(f"--data.interval {text}: {error}.") from None
    if milliseconds < 1:
        raise UsageError(f"--data.interval {text}: expected at least a millisecond.")
    return milliseconds
