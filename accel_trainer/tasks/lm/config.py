"""The language model's settings."""

import glob
import math
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from accel_trainer import (
    FINE_TUNING_LR,
    FROM_SCRATCH_LR,
    BelowOne,
    Config,
    Count,
    MemorySavers,
    Natural,
    NonNegative,
    OptimConfig,
    Positive,
    ScheduleConfig,
    Span,
    UsageError,
    user_path,
)

ModelKind = Literal["decoder", "own", "transformers"]

LOWER_IS_BETTER = ("loss", "perplexity", "bits_per_byte")
OF_GRPO = ("reward", "greedy_reward")
OF_VALIDATION_ALONE = ("choice_accuracy", "choice_accuracy_norm", "exact_match")
HIGHER_IS_BETTER = ("reward_accuracy", "reward_margin", *OF_GRPO, *OF_VALIDATION_ALONE)
DEFAULT_SEPARATOR = "\n"
BPE_BASE_TOKENS = 257  # The bytes and the end marker.

DECODER_ADAM_LR = 0.004
LORA_LR_SCALE = 6
DPO_LR_SCALE = 0.2
GRPO_LR_SCALE = 0.2
EXACT_MATCH = "exact_match"
ROLLOUT_TOKENS_IN_A_PASS = 4096
ROLLOUT_VAL_PROMPTS = 256
DPO_LOSSES = ("sigmoid", "ipo", "sigmoid_norm", "sft")

#: The settings and sections that only these objectives heed.
OF_SOME_OBJECTIVES = {
    "grpo": ("grpo",),
    "teacher": ("distill",),
    "distill": ("distill",),
    "rollout": ("grpo", "distill"),
}
OF_THE_FILES = "val_path test_path subset split val_split test_split revision format encoding stream"
OF_LORA = "lora_alpha lora_targets lora_dropout rslora dora trained_modules dtype"
WHAT_DATA_MAY_BE = "Give a file, a folder, a quoted glob, or owner/name."
_HUB_MODEL = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


@dataclass
class TextConfig:
    """The text."""

    path: str | None = None
    """A file, folder or quoted glob of text, JSON, CSV or Parquet, or a hub data set. Default: Python's own manual."""
    mix: tuple[str, ...] = ()
    """In place of --data.path: several corpora as PATH=WEIGHT. The weights are their shares of the examples."""
    val_path: str | None = None
    """Validation data. Default: that of --data.path, or else a share of it."""
    test_path: str | None = None
    """Data that is scored once, with the best weights."""
    val_fraction: BelowOne | None = None
    """The share that is validation; 0 for none. Default: 0.1, up to 500,000 tokens."""
    subset: str | None = None
    """The configuration of a hub data set."""
    split: str | None = None
    """Which of a set's splits is trained on. Default: the one that is named for training."""
    val_split: str | None = None
    """Which of its splits is validation."""
    test_split: str | None = None
    """Which of its splits is the test."""
    revision: str | None = None
    """The branch, tag or commit of a hub data set. A run keeps to the commit that it began with."""
    format: Literal["auto", "text", "json", "csv"] = "auto"
    """auto goes by each file's suffix."""
    encoding: str | None = None
    """The encoding of files that have no byte order mark. Default: UTF-8."""
    text_field: str | None = None
    """The field that holds a document. Default: text."""
    prompt_field: str | None = None
    """With --data.response-field: train on the responses to these prompts. For grpo and distill it may stand alone."""
    response_field: str | None = None
    """See --data.prompt-field. For grpo: the reference of the exact_match reward."""
    separator: str = DEFAULT_SEPARATOR
    """What stands between a prompt and its response without a chat template. Giving another keeps them out of it."""
    messages_field: str | None = None
    """The field that holds a chat, whose assistant's turns are trained on. Default: messages."""
    chat_template: str = "auto"
    """auto (the tokenizer's), a .jinja file, a model's hub name or folder, plain, or none to keep pairs out of it."""
    context: Count | None = None
    """Most tokens per example. Default: what they need, from 512 to the model's limit; on text 512 (decoder: 64)."""
    tokenizer: str = "auto"
    """char, byte, bpe (trained on the data), or a hub name or folder. auto: the model's own, or char."""
    vocab_size: Count = 8192
    """For bpe."""
    new_tokens: tuple[str, ...] = ()
    """Texts that become single tokens, whose embeddings are learnt, under LoRA too."""
    pack: bool = True
    """Put several examples in a row, where the model can keep them apart."""
    stream: bool = False
    """Tokenise while training, and keep nothing on disk."""
    shuffle_tokens: Count = 4_000_000
    """How many tokens of a stream are shuffled at a time."""
    split_by: Literal["content", "position"] = "content"
    """content keeps copies of a row on one side. position validates on the last rows, and looks for no copies."""

    def __post_init__(self) -> None:
        if self.tokenizer not in ("auto", "char", "byte", "bpe"):
            self.tokenizer = _anchored(self.tokenizer)
        if self.chat_template not in ("auto", "plain", "none"):
            self.chat_template = _anchored(self.chat_template)
        self.separator = self.separator.replace("\\n", "\n").replace("\\t", "\t")
        self.mix = tuple(_anchored_share(share) for share in self.mix)

    @property
    def weights(self) -> dict[str, float]:
        """The weights of --data.mix, by path."""
        weights: dict[str, float] = {}
        for share in self.mix:
            path, _, written = share.rpartition("=")
            weight = _as_weight(written)
            if not path or weight is None:
                raise UsageError(f"--data.mix {share}: expected PATH=WEIGHT with a weight above 0, as in a.jsonl=3.")
            if path in weights:
                raise UsageError(f"--data.mix names {path} twice. Give it once, with the sum of the weights.")
            weights[path] = weight
        return weights


@dataclass
class DecoderConfig:
    """The model. The sizes are the built-in decoder's."""

    name: str = "decoder"
    """decoder (built in), a transformers model or peft adapter by hub name or folder, or yours as module:factory."""
    revision: str | None = None
    """The branch, tag or commit of a model on the hub."""
    base: str | None = None
    """The model that an adapter in --model.name belongs to. Default: the one that the adapter names."""
    pretrained: bool = True
    """Start a transformers model from its weights, and not from its config alone."""
    lora_rank: Natural = 0
    """Train only LoRA adapters of this rank; 0 trains everything."""
    lora_alpha: Positive | None = None
    """Default: twice the rank."""
    lora_targets: tuple[str, ...] = ()
    """Names of the layers to adapt. Default: all linear layers but the head."""
    lora_dropout: BelowOne = 0.0
    """Dropout on the adapters' input."""
    rslora: bool = False
    """Scale the adapters by alpha over the root of the rank, which suits high ranks (rsLoRA)."""
    dora: bool = False
    """Also learn the length of each adapted weight's rows, apart from their direction (DoRA)."""
    trained_modules: tuple[str, ...] = ()
    """Under LoRA, the names of modules that are trained in full, such as embed_tokens or norm."""
    dtype: Literal["auto", "fp32", "bf16", "nf4"] = "auto"
    """Under LoRA, how the frozen weights are held. auto: bf16 where that is fast. A run keeps what it began with."""
    layers: Count = 3
    """Blocks of attention and MLP."""
    local_layers: Natural = 1
    """How many of the first blocks have no attention, and see only the last few tokens. Never the last block."""
    width: Count = 128
    """Size of the residual stream."""
    heads: Count = 4
    """Attention heads."""
    mlp_ratio: Positive = 2.0
    """The gated MLP's hidden size, as a multiple of the width."""
    bigrams: Natural = 2039
    """Rows of a hashed embedding of each token with the one before; 0 for none."""
    dropout: BelowOne | None = None
    """Default: 0 for the built-in decoder, and its config's for a transformers model."""
    labels: Literal["auto", "shifted", "unshifted"] = "auto"
    """What your own model expects: the next tokens, or a copy of the input that it shifts itself. auto finds out."""

    def __post_init__(self) -> None:
        if self.kind == "transformers":
            self.name = _anchored(self.name)
        if self.base is not None:
            self.base = _anchored(self.base)

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Self:
        known = {each.name: stored[each.name] for each in fields(cls) if each.name in stored}
        known = {name: tuple(value) if isinstance(value, list) else value for name, value in known.items()}
        return cls(**known)

    def can_go_on_from(self, earlier: Self) -> bool:
        """Whether what trains here can begin as what trained there, with nothing merged."""
        if not self.lora_rank or not earlier.lora_rank:
            return self.lora_rank == earlier.lora_rank
        trains_alike = all(
            set(getattr(self, n)) == set(getattr(earlier, n)) for n in ("lora_targets", "trained_modules")
        )
        return trains_alike and self.dora == earlier.dora and self.lora_rank >= earlier.lora_rank

    @property
    def kind(self) -> ModelKind:
        if self.name == "decoder":
            return "decoder"
        return "own" if ":" in self.name else "transformers"

    @property
    def has_weights(self) -> bool:
        """Whether training starts from pretrained weights. LoRA always does, though a plan for it needs none."""
        return self.kind == "transformers" and self.pretrained and bool(self.lora_rank or not self.is_a_config_alone)

    @property
    def is_a_config_alone(self) -> bool:
        folder = Path(self.name)
        return folder.exists() and not any(folder.glob("*.safetensors*")) and not any(folder.glob("*.bin*"))


def _as_weight(written: str) -> float | None:
    """The number, if it is one above zero."""
    try:
        weight = float(written)
    except ValueError:
        return None
    return weight if 0 < weight < math.inf else None


def _anchored(name: str) -> str:
    """A local folder by its absolute path, so that a stored run finds it from anywhere; a hub name as it is."""
    path = user_path(name)
    if name and os.path.lexists(path):
        return str(path.absolute())
    return name


def _anchored_share(share: str) -> str:
    """PATH=WEIGHT, whose path may be a glob."""
    if glob.escape(share) != share:
        return os.path.abspath(user_path(share))  # noqa: PTH100 (resolving would follow links)
    path, equals, weight = share.rpartition("=")
    return _anchored(path) + equals + weight


@dataclass
class DpoConfig:
    """Direct preference optimisation."""

    beta: Positive = 0.1
    """The higher it is, the nearer the model stays to the one that it began as."""
    loss: tuple[str, ...] = ("sigmoid",)
    """Any of sigmoid, ipo, sigmoid_norm (by length) and sft (the chosen reply's likelihood), each as NAME[=WEIGHT]."""

    @property
    def weights(self) -> dict[str, float]:
        """The weights of --dpo.loss, by name."""
        weights: dict[str, float] = {}
        for term in self.loss:
            name, equals, written = term.partition("=")
            weight = _as_weight(written) if equals else 1.0
            if name not in DPO_LOSSES or name in weights or weight is None:
                raise UsageError(
                    f"--dpo.loss {term}: expected {', '.join(DPO_LOSSES)}, each once, perhaps with a weight above 0, "
                    "as in --dpo.loss sigmoid sft=0.5."
                )
            weights[name] = weight
        if weights.keys() <= {"sft"}:
            raise UsageError("--dpo.loss needs sigmoid, ipo or sigmoid_norm. For sft alone, give --objective sft.")
        return weights


@dataclass
class RolloutConfig:
    """What the model writes for each prompt, under GRPO and when it is distilled on prompts."""

    samples: Count = 8
    """Replies to each prompt in training. For distillation the default is 1."""
    max_tokens: Count = 512
    """A reply is cut off after so many tokens."""
    temperature: Positive = 1.0
    """Of sampling. There is no top-k or top-p, whatever the model's own settings say."""
    val_samples: Count = 4
    """Replies to each prompt in validation. For distillation the default is 1."""


@dataclass
class GrpoConfig:
    """Group relative policy optimisation."""

    beta: NonNegative = 0.0
    """The weight of a KL term that keeps the model near the one that it began as."""
    reward_timeout: str = "5m"
    """How long a reward function may take over one prompt's replies."""


@dataclass
class DistillConfig:
    """Distillation from --teacher."""

    beta: NonNegative | None = None
    """0: KL(teacher || student), the default on given text. 1: the reverse, that on prompts. Between: their JSD."""
    temperature: Positive = 1.0
    """Both models' logits are divided by it in the loss."""
    dtype: Literal["auto", "fp32", "bf16", "nf4"] = "auto"
    """How the teacher's weights are held. auto: in bf16 if they come so and the machine computes in it."""


class RewardTerm(NamedTuple):
    """One of --reward."""

    place: str  # A file or a module. It is empty for the built-in reward.
    name: str
    weight: float

    @classmethod
    def of(cls, written: str) -> Self:
        place, _, rest = written.rpartition(":")
        name, equals, number = rest.partition("=")
        try:
            weight = float(number) if equals else 1.0
        except ValueError:
            weight = math.nan
        if not name.isidentifier() or not math.isfinite(weight) or not (place or name == EXACT_MATCH):
            raise UsageError(
                f"--reward {written}: expected FILE.py:NAME, MODULE:NAME or {EXACT_MATCH}, perhaps with a weight, "
                "as in rewards.py:is_short=0.2."
            )
        return cls(place, name, weight)


def _anchored_reward(written: str) -> str:
    place, colon, rest = written.rpartition(":")
    return (_anchored(place) if place.endswith(".py") else place) + colon + rest


@dataclass
class ScoreConfig:
    """Scores besides the loss, at each validation."""

    choices: str | None = None
    """A file of multiple-choice questions, for val/choice_accuracy."""
    answers: Natural = 0
    """Generate the answers to this many validation prompts, for val/exact_match."""
    pattern: str | None = None
    """A regular expression that picks the answer out of a reply, and out of the reference. Default: all of it."""
    max_tokens: Count = 256
    """The longest answer that is generated."""


@dataclass
class SampleConfig:
    """The text that is generated at each evaluation, and at the end."""

    prompts: tuple[str, ...] = ()
    """Default: the first validation prompt, or none."""
    tokens: Natural | None = None
    """0 for no samples. Default: 300 characters or bytes, or 48 other tokens."""
    temperature: NonNegative = 0.8
    """0 takes the likeliest token."""


@dataclass
class LanguageModelConfig(Config):
    inherited = ("model", "data.tokenizer", "data.context", "data.separator", "data.val_fraction", "data.split_by")
    inherited_unless = {  # noqa: RUF012 (a class variable in Config)
        ("data.path", "data.mix"): tuple(f"data.{name}" for name in OF_THE_FILES.split()),
        ("data.text_field", "data.prompt_field", "data.response_field", "data.messages_field"): (),
    }
    paths = (*Config.paths, "data.path", "data.val_path", "data.test_path", "score.choices")
    scoring_code = ("reward",)
    required_paths = dict.fromkeys(("data.path", "data.val_path", "data.test_path"), WHAT_DATA_MAY_BE)
    operational = (*Config.operational, "sample", "grpo.reward_timeout")
    common_flags = {  # noqa: RUF012 (a class variable in Config)
        "data.path": "text, chats or preferences: a file, a folder or a hub data set",
        "data.context": "the most tokens in an example; by default it suits the data",
        "model.name": "the built-in decoder, or a transformers model's hub name or folder",
        "model.lora_rank": "train LoRA adapters of this rank, and not all weights",
        **Config.common_flags,
        "optim.lr": "the peak learning rate; on preferences, the default is a fifth of the usual one",
    }

    duration: Span = 900
    """Updates (500) or epochs (3ep). For a pretrained model the default is 1ep, with AdamW and batches of 8."""
    batch_size: Count = 12
    """Examples per update, over all processes."""
    objective: Literal["auto", "sft", "dpo", "grpo", "distill"] = "auto"
    """auto: DPO if the rows have chosen and rejected answers, and otherwise next-token prediction (sft)."""
    optim: OptimConfig = field(
        default_factory=lambda: OptimConfig("muon", adam_lr=None, betas=(0.8, 0.95), momentum=0.85)
    )
    schedule: ScheduleConfig = field(default_factory=lambda: ScheduleConfig(warmup="1%", decay="80%"))
    data: TextConfig = field(default_factory=TextConfig)
    model: DecoderConfig = field(default_factory=DecoderConfig)
    dpo: DpoConfig = field(default_factory=DpoConfig)
    score: ScoreConfig = field(default_factory=ScoreConfig)
    sample: SampleConfig = field(default_factory=SampleConfig)
    reward: tuple[str, ...] = ()
    """For grpo: functions as FILE.py:NAME[=WEIGHT], or exact_match. Their weighted sum is the reward."""
    teacher: str | None = None
    """For distill: a run, or a transformers model or peft adapter by hub name or folder, with the same tokenizer."""
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    grpo: GrpoConfig = field(default_factory=GrpoConfig)
    distill: DistillConfig = field(default_factory=DistillConfig)

    def __post_init__(self) -> None:
        self.reward = tuple(map(_anchored_reward, self.reward))
        if self.teacher is not None:
            self.teacher = _anchored(self.teacher)

    @property
    def reward_terms(self) -> list[RewardTerm]:
        return [RewardTerm.of(written) for written in self.reward]

    @property
    def may_read_prompts(self) -> bool:
        return self.objective in ("grpo", "distill")

    @property
    def deciding_metric(self) -> str:
        return self.eval.metric.removeprefix("val/")

    @property
    def usual_lr(self) -> float:
        """The learning rate for this model and optimizer, under next-token prediction."""
        optimizer = self.optim.name
        if self.model.lora_rank:
            return LORA_LR_SCALE * FINE_TUNING_LR[optimizer]
        if self.model.has_weights or (self.init_from and self.may_read_prompts):
            return FINE_TUNING_LR[optimizer]
        if self.model.kind == "decoder" and optimizer in ("adam", "adamw", "adamw8bit"):
            return DECODER_ADAM_LR
        return FROM_SCRATCH_LR[optimizer]

    def not_inherited(self, earlier: Mapping[str, Any]) -> Collection[str]:
        """Without LoRA its flags mean nothing. And weights that were merged would lose much if rounded again."""
        if not self.model.lora_rank:
            return [f"model.{name}" for name in OF_LORA.split()]
        flags = {key.removeprefix("model."): value for key, value in earlier.items() if key.startswith("model.")}
        return () if self.model.can_go_on_from(DecoderConfig.of(flags)) else ["model.dtype"]

    def implied_settings(self) -> dict[str, object]:
        scale = {"dpo": DPO_LR_SCALE, "grpo": GRPO_LR_SCALE}.get(self.objective, 1)
        return {"optim.lr": float(f"{scale * self.usual_lr:g}")}

    def suited_defaults(self) -> dict[str, object]:
        suited: dict[str, object] = {}
        if self.deciding_metric in HIGHER_IS_BETTER:
            suited["eval.mode"] = "max"
        if self.model.has_weights or self.init_from:
            suited["eval.at_start"] = True
        if self.model.has_weights:
            suited |= {"optim.name": "adamw", "optim.betas": (0.9, 0.999), "schedule.warmup": "3%", "batch_size": 8}
            if not self.data.stream:  # It has no epochs.
                suited["duration"] = "1ep"
        if self.objective == "distill":
            suited |= {"rollout.samples": 1, "rollout.val_samples": 1}
        if self.objective == "grpo" or (self.objective == "distill" and self.init_from):
            suited |= {"optim.name": "adamw", "optim.betas": (0.9, 0.999)}
        if self.objective == "grpo":
            suited |= self._suited_to_grpo()
        return suited

    def _suited_to_grpo(self) -> dict[str, object]:
        tokens_of_a_group = max(1, self.rollout.samples * self.rollout.max_tokens)
        suited: dict[str, object] = {
            "eval.at_start": True,
            "eval.max_examples": ROLLOUT_VAL_PROMPTS,
            "eval.metric": "reward",
        }
        if self.batch_size * tokens_of_a_group > ROLLOUT_TOKENS_IN_A_PASS:
            fitting = max(1, ROLLOUT_TOKENS_IN_A_PASS // tokens_of_a_group)
            suited["micro_batch_size"] = math.gcd(self.batch_size, 2 ** int(math.log2(fitting)))
        if self.deciding_metric.startswith(("loss", *OF_GRPO)):
            suited["eval.mode"] = "max"
        return suited

    @classmethod
    def for_pretrained(cls, name: str) -> list[str] | None:
        path = user_path(name)
        in_a_local_folder = len(path.parts) > 1 and (path.parent.exists() or path.parts[0] == "runs")
        may_be_on_the_hub = _HUB_MODEL.fullmatch(name) and not path.exists() and not in_a_local_folder
        is_a_model = (path / "config.json").is_file() or (path / "adapter_config.json").is_file()
        return ["--model.name", name] if is_a_model or may_be_on_the_hub else None

    def memory_savers(self) -> MemorySavers:
        model = self.model
        with_another_result = []
        if model.kind == "transformers" and model.pretrained and not model.lora_rank:
            with_another_result.append("--model.lora-rank 16")
        if model.lora_rank and model.dtype != "nf4" and not model.dora:
            with_another_result.append("--model.dtype nf4")
        return MemorySavers([], with_another_result)

    def check(self) -> None:
        super().check()
        self._check_model()
        self._check_objective()
        self._check_scores()
        self._check_data()
        _ = self.dpo.weights

    def check_for_training(self) -> None:
        """A stored run may be scored under another objective than its own, so only training checks these."""
        usual = LanguageModelConfig()
        for setting, objectives in OF_SOME_OBJECTIVES.items():
            if self.objective not in objectives and getattr(self, setting) != getattr(usual, setting):
                flags = f"--{setting}" if setting == "teacher" else f"A --{setting} flag"
                raise UsageError(f"{flags} needs --objective {' or '.join(objectives)}.")
        if self.objective == "grpo" and self.rollout.samples < 2:
            raise UsageError("GRPO compares the replies to a prompt, so --rollout.samples must be 2 or more.")
        if self.deciding_metric not in self._metrics() and not self._goes_by_one_corpus():
            raise UsageError(f"--eval.metric {self.eval.metric}: expected one of {', '.join(self._metrics())}.")

    def _metrics(self) -> tuple[str, ...]:
        """The metrics that can pick the best weights under this objective."""
        if self.objective == "grpo":
            of_each = [f"{kind}_{term.name}" for kind in OF_GRPO for term in self.reward_terms]
            return (*OF_GRPO, *of_each, "choice_accuracy", "choice_accuracy_norm")
        if self.objective == "distill":
            return ("loss", "cross_entropy", *OF_VALIDATION_ALONE)
        return tuple(name for name in (*LOWER_IS_BETTER, *HIGHER_IS_BETTER) if name not in OF_GRPO)

    def _goes_by_one_corpus(self) -> bool:
        return bool(self.data.mix) and self.deciding_metric.startswith(
            "reward/" if self.objective == "grpo" else "loss/"
        )

    def _check_objective(self) -> None:
        if self.reward and self.objective != "grpo":
            raise UsageError("--reward needs --objective grpo.")
        if self.may_read_prompts and self.model.kind == "own":
            raise UsageError(
                f"--model.name {self.model.name} gives only a mean loss, and --objective {self.objective} needs each "
                "token's probability. Use a transformers model or the built-in decoder."
            )
        if self.objective == "distill" and self.teacher is None:
            raise UsageError("--objective distill needs a --teacher.")
        if (self.distill.beta or 0) > 1:
            raise UsageError(f"--distill.beta {self.distill.beta}: expected 0 to 1.")
        if self.objective == "grpo" and self.score.answers:
            raise UsageError("Under GRPO, --reward exact_match=0 takes the place of --score.answers.")
        names = [term.name for term in self.reward_terms]
        if len(set(names)) < len(names):
            raise UsageError("--reward has two functions of one name. Rename one, or give it once with a weight.")

    def _check_scores(self) -> None:
        metric = self.deciding_metric
        is_of_another_objective = self.may_read_prompts or metric.startswith(("cross_entropy", *OF_GRPO))
        if metric not in self._metrics() and not self._goes_by_one_corpus() and not is_of_another_objective:
            raise UsageError(f"--eval.metric {self.eval.metric}: expected one of {', '.join(self._metrics())}.")
        if metric.startswith("choice_accuracy") and self.score.choices is None:
            raise UsageError(f"--eval.metric {metric} needs --score.choices FILE.")
        if metric == "exact_match" and not self.score.answers:
            raise UsageError(f"--eval.metric {metric} needs --score.answers N.")
        if self.eval.track_test and metric in OF_VALIDATION_ALONE:
            raise UsageError(f"--eval.track-test cannot go by {metric}, which the test split is not scored for.")
        if self.score.pattern is not None:
            try:
                re.compile(self.score.pattern)
            except re.error as error:
                raise UsageError(f"--score.pattern is not a regular expression: {error}.") from None

    def _check_model(self) -> None:
        model = self.model
        if model.kind == "decoder" and model.width % (2 * model.heads):
            raise UsageError(f"--model.width {model.width} must be a multiple of twice --model.heads {model.heads}.")
        if model.lora_rank and not (model.has_weights or (self.init_from and model.kind == "transformers")):
            raise UsageError("--model.lora-rank adapts a pretrained transformers model. Name one with --model.name.")
        if model.dora and model.lora_rank and model.dtype == "nf4":
            raise UsageError("--model.dora needs the frozen weights in each pass, so they cannot be in nf4. Use bf16.")
        if (model.lora_dropout or model.trained_modules) and not model.lora_rank:
            raise UsageError("--model.lora-dropout and --model.trained-modules are for LoRA. Add --model.lora-rank.")
        if (model.rslora or model.dora) and not model.lora_rank:
            raise UsageError("--model.rslora and --model.dora are for LoRA. Add --model.lora-rank.")
        if model.dtype in ("bf16", "nf4") and not model.lora_rank:
            raise UsageError(
                f"--model.dtype {model.dtype} is for frozen weights, and without LoRA there are none. "
                "Add --model.lora-rank, or use --precision to compute in 16 bits."
            )

    def _check_data(self) -> None:
        data = self.data
        if data.weights and data.path is not None:
            raise UsageError("--data.mix takes the place of --data.path. Put that path in the mix, with a weight.")
        if data.mix and data.stream:
            raise UsageError("--data.mix draws from tokenised corpora, so it cannot go with --data.stream.")
        if (data.prompt_field is None) != (data.response_field is None) and not self.may_read_prompts:
            raise UsageError("--data.prompt-field and --data.response-field go together; give both or neither.")
        named = [name for name in (data.text_field, data.prompt_field, data.messages_field) if name is not None]
        if len(named) > 1:
            raise UsageError("Give just one of --data.text-field, --data.prompt-field and --data.messages-field.")
        if data.stream and data.tokenizer == "char":
            raise UsageError(
                "--data.tokenizer char needs a pass over all the data. With --data.stream, use byte or bpe."
            )
        if data.tokenizer == "bpe" and data.vocab_size <= BPE_BASE_TOKENS:
            raise UsageError(
                f"--data.vocab-size {data.vocab_size}: the bytes and the end marker alone take {BPE_BASE_TOKENS}."
            )
