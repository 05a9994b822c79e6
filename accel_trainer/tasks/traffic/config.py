"""The traffic forecaster's settings."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Ge, Le

from accel_trainer import (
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
)
from accel_trainer.tasks.traffic.models import FORECASTERS, is_users_own


@dataclass
class FileConfig:
    """How to read a file of readings, where the file does not say."""

    start: str | None = None
    """Without timestamps: the time of the first reading, such as 2016-07-01 or 2016-07-01T06:00."""
    interval: str | None = None
    """Time between readings, such as 5m or 1h. Default: from the timestamps, or 5m without any."""
    time_column: str | None = None
    """Default: the column that holds timestamps."""
    sensor_column: str | None = None
    """In a table with one row for each time and sensor, the column of sensor ids."""
    value_column: str | None = None
    """In such a table, the column of readings; several, separated by commas, become channels."""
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


@dataclass
class SeriesConfig(FileConfig):
    """The readings, and how they are cut into examples."""

    path: str | None = None
    """CSV, Excel, Parquet, .h5, .npz or .npy. Default: a synthetic road network."""
    graph: str | None = None
    """The road graph, for dcrnn: an edge list, a dense matrix, .npy, sparse .npz or DCRNN's .pkl."""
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
    zero_is_missing: bool = True
    """Turn this off if zero is a real count. NaN and empty cells are always missing."""
    sampling: Literal["auto", "windows", "pairs"] = "auto"
    """pairs gives each sensor of a training example its own time, for models that treat sensors apart, like stid."""
    gain_jitter: Annotated[float, Ge(0), Le(0.3)] = 0.0
    """In training, multiply each sensor's window and its truth by a random factor with this deviation around 1."""


@dataclass
class ForecasterConfig:
    """The model. A size that is left out takes the model's published value."""

    name: str = "stid"
    """stid, mixer, agcrn, stgncde, dcrnn, or your own model as module:factory."""
    width: Count | None = None
    """Size of the hidden state; for stid, of each of its four embeddings."""
    layers: Count | None = None
    """Blocks, recurrent layers or, for stgncde, hidden layers of the temporal field."""
    node_dim: Count | None = None
    """Size of the node embedding that the learned graph comes from (mixer, agcrn, stgncde)."""
    order: Count = 2
    """Supports of the learned graph (agcrn, stgncde), or steps of diffusion (dcrnn)."""
    dropout: BelowOne = 0.0
    """For stid and mixer."""
    clock_inputs: bool = True
    """For stid: the time of day and the weekday are input channels too, and not only embeddings."""
    sampling_decay: NonNegative = 2000.0
    """For dcrnn, k in k / (k + exp(step / k)), the chance that the decoder is fed the truth; 0 for never."""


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
        "data.zero_is_missing",
    )
    paths = (*Config.paths, "data.path", "data.graph")
    required_paths = {"data.path": "Give a file of readings."}  # noqa: RUF012 (a class variable in Config)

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

    def check(self) -> None:
        """What depends on a model's traits is checked by the task, since a model's file imports torch."""
        super().check()
        name = self.model.name
        if name not in FORECASTERS and not is_users_own(name):
            raise UsageError(f"--model.name {name}: expected {', '.join(FORECASTERS)}, or your own as module:factory.")
        if self.loss.weight_penalty and self.parallel != "ddp":
            raise UsageError(
                "--loss.weight-penalty needs whole weights, so it cannot go with --parallel fsdp. Use ddp."
            )
        if not self.data.input_channels or not self.data.output_channels:
            raise UsageError("--data.input-channels and --data.output-channels each need at least one channel.")
        metric, _, _horizon = self.eval.metric.removeprefix("val/").partition("/")
        if metric not in ("loss", "mae", "rmse", "mape"):
            raise UsageError(f"--eval.metric {self.eval.metric}: expected mae, rmse, mape or loss.")
        if self.data.interval is not None:
            interval_ms(self.data.interval)


def interval_ms(text: str) -> int:
    """Takes pandas' spellings too, such as 5min and 1H."""
    duration = text.lower().replace(" ", "").replace("min", "m").replace("sec", "s")
    try:
        milliseconds = round(1000 * parse_seconds(duration))
    except ValueError as error:
        raise UsageError(f"--data.interval {text}: {error}.") from None
    if milliseconds < 1:
        raise UsageError(f"--data.interval {text}: expected at least a millisecond.")
    return milliseconds
