"""The settings that every task shares. Each field is a flag, and its docstring is the flag's help."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from annotated_types import Ge, Gt, Le, Lt

from accel_trainer.config.durations import Span, is_time, parse_seconds, parse_span
from accel_trainer.errors import UsageError

Count = Annotated[int, Ge(1)]
Natural = Annotated[int, Ge(0)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Share = Annotated[float, Ge(0), Le(1)]
BelowOne = Annotated[float, Ge(0), Lt(1)]

#: Peak learning rates by optimizer: for new weights, and for all the weights of a pretrained model.
FROM_SCRATCH_LR = {"adamw": 1e-3, "adamw8bit": 1e-3, "adam": 1e-3, "muon": 0.02, "sgd": 0.05}
FINE_TUNING_LR = {"adamw": 5e-5, "adamw8bit": 5e-5, "adam": 5e-5, "muon": 2e-4, "sgd": 1e-3}

_CREDENTIALS = re.compile(r"://([^/:@]*:.*@|.*\?)")


@dataclass
class OptimConfig:
    """The optimizer."""

    name: Literal["adamw", "adam", "sgd", "muon", "adamw8bit"] = "adamw"
    """Muon takes the hidden matrices, and leaves the rest to AdamW. adamw8bit keeps a quarter of AdamW's state."""
    lr: NonNegative | None = None
    """Peak learning rate. The default suits the optimizer and the task."""
    adam_lr: NonNegative | None = 0.003
    """Under Muon, the peak learning rate of the parameters left to AdamW. None: 0.3 times --optim.lr."""
    weight_decay: NonNegative | None = None
    """Decoupled for adamw and muon (default: the task's), L2 for adam and sgd (default: 0). Spares norms and biases."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    """Adam's decay rates."""
    eps: Positive = 1e-8
    """Adam's epsilon."""
    momentum: BelowOne = 0.9
    """Momentum of SGD and Muon."""
    nesterov: bool = True
    """Nesterov momentum for SGD and Muon."""
    ns_steps: Count = 5
    """Muon's Newton-Schulz iterations."""
    clip: NonNegative = 1.0
    """Largest gradient norm; 0 turns clipping off."""


@dataclass
class ScheduleConfig:
    """The learning rate over time."""

    name: Literal["constant", "cosine", "linear", "hold-decay", "multistep"] = "hold-decay"
    """What follows the warm-up. hold-decay is WSD: stable, then a linear decay."""
    warmup: Span = "2%"
    """Length of the linear warm-up: updates, epochs (1ep) or a share of the run (2%)."""
    decay: Span = "70%"
    """For hold-decay, the length of the final linear decay."""
    floor: Share = 0.0
    """The lowest learning rate after the warm-up, as a share of the peak."""
    milestones: tuple[Span, ...] = ()
    """For multistep, the points after which the learning rate is multiplied by gamma."""
    gamma: Positive = 0.1
    """For multistep, the factor at each milestone."""


@dataclass
class EmaConfig:
    """An exponential moving average of weights and buffers, which is then what is evaluated and exported."""

    decay: BelowOne = 0.0
    """Such as 0.999; 0 turns the average off."""
    warmup: bool = True
    """Cap the decay at (1 + n) / (10 + n) after n updates, so that the initial weights are soon forgotten."""


#: Words in a metric's name that tell which way it improves. The second kind overrules the first.
_HIGHER_IS_BETTER = {
    *("accuracy", "acc", "top", "f", "auc", "auroc", "precision", "recall", "iou", "miou", "dice", "ap", "map"),
    *("bleu", "rouge", "rougel", "match", "psnr", "ssim"),
}
_LOWER_IS_BETTER = {"loss", "error", "err", "minus", "neg", "negative"}


@dataclass
class EvalConfig:
    """Validation, the choice of the best weights, and early stopping."""

    every: Span = "25%"
    """Updates, epochs (1ep) or a share of the run. The last update is always evaluated; 0 means only that one."""
    max_examples: Count | None = None
    """Validate on this many evenly spaced examples. The final test always uses its whole split."""
    batch_size: Count | None = None
    """Examples per process and forward pass. Default: the task's choice, or the micro-batch size."""
    metric: str = "loss"
    """The validation metric that picks the best weights."""
    mode: Literal["min", "max"] = "min"
    """Whether a lower or a higher metric is better. For a name such as accuracy, the default is max."""
    patience: Count | None = None
    """Stop after this many evaluations in a row without improvement."""
    track_test: bool = False
    """Also score the test split each time, and keep its best weights in best_test/. They are never the result."""
    at_start: bool = False
    """Also validate before the first update, to show what training changed. On for a pretrained language model."""

    @property
    def metric_seems_a_score(self) -> bool:
        words = set(re.findall("[a-z]+", self.metric.lower()))
        return bool(words & _HIGHER_IS_BETTER) and not words & _LOWER_IS_BETTER


@dataclass
class CheckpointConfig:
    """When checkpoints are written and how many stay."""

    every: Span = 0
    """Updates, epochs (1ep), a share of the run (10%) or time (5m); 0 leaves it to the interval."""
    interval: str = "10m"
    """The longest time without a checkpoint."""
    keep: Count | Literal["all"] = 2
    """How many of the newest stay. The last good one always does."""
    mirror: str | None = None
    """An fsspec URL, such as s3://bucket/run, that holds a copy of the run. An empty machine resumes from it."""
    mirror_wait: str = "1m"
    """How long a transfer to or from the mirror may make no progress. A run that ends waits while it does."""

    @property
    def seconds(self) -> float:
        return parse_seconds(str(self.every) if is_time(self.every) else self.interval)


@dataclass
class GuardConfig:
    """What counts as divergence, and what is done about it. Non-finite updates are always skipped."""

    spike: Positive | None = None
    """Also skip an update whose loss or gradient norm is this many standard deviations above its recent mean."""
    loss_limit: float | None = None
    """Roll back at once when the loss is above this."""
    max_bad_updates: Count = 10
    """Roll back after this many skipped updates in a row."""
    max_rollbacks: Natural = 3
    """End as diverged when one more rollback than this would be needed."""
    blow_ups: bool = True
    """Also roll back when the loss is finite, but stays far above its lowest value or ends well above its first."""


@dataclass
class LogConfig:
    """Training metrics."""

    every: Span = 10
    """Updates, epochs (1ep) or a share of the run between rows of training metrics."""
    tensorboard: bool = False
    """Also write TensorBoard events, under the run folder."""
    peak_tflops: Positive | None = None
    """One process's peak TFLOP/s, for train/share_of_peak (MFU). Default: known for common GPUs in 16 bits."""


@dataclass
class WandbConfig:
    """Weights & Biases. What is left unset here comes from the WANDB_* variables."""

    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """auto: as WANDB_MODE or `wandb offline` says, else online when logged in and offline otherwise."""
    project: str | None = None
    """Default: WANDB_PROJECT or that of `wandb init`, or else accel-trainer."""
    entity: str | None = None
    """The team or user."""
    name: str | None = None
    """Default: WANDB_NAME, or the name of the run folder."""
    tags: tuple[str, ...] = ()
    """Tags for the run."""
    examples: bool = False
    """Also send rows, prompts, samples and pictures, and the settings and metrics that name your files and classes."""


class MemorySavers(NamedTuple):
    with_the_same_result: list[str]
    with_another_result: list[str]


@dataclass
class Config:
    """A task's own settings subclass this, usually adding `data` and `model` sections."""

    #: Settings whose defaults come from the run named by --init-from, because its weights depend on them.
    inherited: ClassVar[tuple[str, ...]] = ("model",)
    #: Further ones that come from it, unless the stage sets any of those in their key.
    inherited_unless: ClassVar[Mapping[tuple[str, ...], tuple[str, ...]]] = {}
    #: Switches whose None leaves the choice to the task. A resumed run then keeps what it chose.
    left_to_the_task: ClassVar[tuple[str, ...]] = ()
    #: Settings that name files. A run stores them as absolute paths, so that it can be opened from anywhere.
    paths: ClassVar[tuple[str, ...]] = ("init_from",)
    #: Those that must exist if they are given, each with the advice for when it does not.
    required_paths: ClassVar[Mapping[str, str]] = {}
    #: Settings that may name code as `module:factory`, which then needs the word of the command line.
    factories: ClassVar[tuple[str, ...]] = ("model.name",)
    #: Lists of functions that only training and scoring call. Without that word, a stored run opens without them.
    scoring_code: ClassVar[tuple[str, ...]] = ()
    #: Settings and sections that say where and how a run executes, and not what it computes.
    operational: ClassVar[tuple[str, ...]] = (
        *("out", "micro_batch_size", "compile", "parallel", "device", "threads", "workers", "deterministic"),
        *("time_limit", "timeout", "trust_code", "debug", "profile", "checkpoint", "log", "wandb"),
        *("tf32", "eval.at_start", "activation_checkpointing", "cpu_offload", "accept_changes"),
    )
    #: The settings that --help leads with, each with a few words on it.
    common_flags: ClassVar[Mapping[str, str]] = {
        "out": "the run folder; the same command again resumes the run",
        "duration": "updates (500) or epochs (3ep)",
        "batch_size": "examples in an update, over all processes",
        "micro_batch_size": "examples in one forward pass; lower it if memory runs out",
        "optim.lr": "the peak learning rate",
        "init_from": "an earlier run whose weights to start from",
        "time_limit": "save and stop after this long, such as 3h50m",
        "debug": "take three updates and write nothing",
    }

    out: str | None = None
    """The run folder; the same command again resumes it. Default: under runs/, named after the settings."""
    seed: Natural = 0
    """Decides the initial weights, the order of examples, augmentation and dropout."""
    duration: Span = 1000
    """Updates (500) or epochs (3ep)."""
    batch_size: Count = 24
    """Examples per update, over all processes."""
    micro_batch_size: Count | Literal["auto"] | None = None
    """The most examples per process and forward pass; auto finds what fits a GPU. Default: a process's whole share."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """auto: on a GPU bf16, or else fp16. On a CPU fp32, with updates in bf16 where that is quicker."""
    compile: Literal["auto", "on", "off"] = "auto"
    """torch.compile. auto: on a GPU, for runs of at least 5,000 updates, or 200 of a large model."""
    parallel: Literal["ddp", "fsdp", "hsdp"] = "ddp"
    """ddp: each process holds the whole model. fsdp: it is split among them all. hsdp: among those of each machine."""
    timeout: str = "10m"
    """End the job when another process has not answered for this long."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto: CUDA if there is one."""
    threads: Count | None = None
    """CPU threads per process. Default: the machine's cores, shared among its processes."""
    workers: Natural = 0
    """Loader processes per training process. They never change the result."""
    deterministic: bool = False
    """Use deterministic GPU kernels, so that a resumed run is bit-identical there too."""
    time_limit: str | None = None
    """Save and end as preempted after this long, such as 3h50m."""
    init_from: str | None = None
    """Start a new stage from the weights of a run, or of its best/ or last/ folder."""
    stage: str | None = None
    """This stage's name in the results. Default: train, or finetune with --init-from."""
    trust_code: bool = False
    """Allow a `module:factory` model that is named in a file and not on the command line, and code from a hub."""
    debug: bool = False
    """Take a few updates and one short evaluation, and write nothing."""
    profile: bool = False
    """Write a torch.profiler trace of a few updates to profile.json, and print the top costs."""

    optim: OptimConfig = field(default_factory=OptimConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    ema: EmaConfig = field(default_factory=EmaConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    guard: GuardConfig = field(default_factory=GuardConfig)
    log: LogConfig = field(default_factory=LogConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)

    # Later settings come last, since programs may give those above by position.
    tf32: bool = True
    """On a GPU, let fp32 matrix products round their inputs to 10 bits, which is several times as fast."""
    activation_checkpointing: bool = field(default=False, kw_only=True)
    """Keep only each block's input, and compute the rest again in the backward pass."""
    cpu_offload: bool = field(default=False, kw_only=True)
    """Keep weights, gradients and optimizer state in the host's memory, sharded as by FSDP. It is much slower."""
    accept_changes: bool = field(default=False, kw_only=True)
    """Resume although the data, code or optimizer differs. The best weights are then sought afresh."""

    def not_inherited(self, earlier: Mapping[str, Any]) -> Collection[str]:
        """Which of the `earlier` stage's settings, by dotted name, do not suit these after all."""
        return ()

    def suited_defaults(self) -> dict[str, object]:
        """Defaults that follow from other settings, by dotted name. Files and flags still override them."""
        return {}

    def implied_settings(self) -> dict[str, object]:
        """What a run would use for settings that are None, as far as --help can know that without the data."""
        return {}

    @classmethod
    def for_pretrained(cls, name: str) -> list[str] | None:
        """The flags by which `evaluate` and `predict` take a model that is no run, or None if it is not this task's."""
        return None

    def may_skip_training(self) -> bool:
        """Whether --duration 0 is taken, for a run that validates and tests the weights that it begins with."""
        return False

    def memory_savers(self) -> MemorySavers:
        """The task's own flags that `accel-trainer plan` may name when a job does not fit."""
        return MemorySavers([], [])

    def check(self) -> None:
        """Raise UsageError for what the field types cannot express. Subclasses add their own rules."""
        _check_spelling("--duration", self.duration, parse_span)
        _check_spelling("--schedule.warmup", self.schedule.warmup, parse_span)
        _check_spelling("--schedule.decay", self.schedule.decay, parse_span)
        _check_spelling("--eval.every", self.eval.every, parse_span)
        _check_spelling("--log.every", self.log.every, parse_span)
        if not is_time(self.checkpoint.every):
            _check_spelling("--checkpoint.every", self.checkpoint.every, parse_span)
        for milestone in self.schedule.milestones:
            _check_spelling("--schedule.milestones", milestone, parse_span)
        if self.time_limit is not None:
            _check_spelling("--time-limit", self.time_limit, parse_seconds)
        _check_spelling("--checkpoint.interval", self.checkpoint.interval, parse_seconds)
        _check_spelling("--checkpoint.mirror-wait", self.checkpoint.mirror_wait, parse_seconds)
        _check_spelling("--timeout", self.timeout, parse_seconds)

        if _CREDENTIALS.search(self.checkpoint.mirror or ""):
            raise UsageError(
                "--checkpoint.mirror has a password or a query in it, which would be stored with the run. Give "
                "credentials to the store's client in its own way, as with AWS_ACCESS_KEY_ID or fsspec's config."
            )
        if parse_seconds(self.timeout) < 2:
            raise UsageError(f"--timeout {self.timeout}: expected 2s or more.")
        amount, unit = parse_span(self.duration)
        if (amount == 0 and not self.may_skip_training()) or unit == "%":
            raise UsageError(f"--duration {self.duration}: expected at least one update, such as 500 or 3ep.")
        if (self.schedule.name == "multistep") != bool(self.schedule.milestones):
            raise UsageError("--schedule.name multistep and --schedule.milestones go together; give both or neither.")


def _check_spelling(flag: str, value: Span, parse: Callable[[str], object]) -> None:
    try:
        parse(str(value))
    except ValueError as error:
        raise UsageError(f"{flag} {value}: {error}.") from None
