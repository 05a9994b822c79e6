"""The language model's settings."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from accel_trainer import (
    BelowOne,
    Config,
    Count,
    Natural,
    NonNegative,
    OptimConfig,
    Positive,
    ScheduleConfig,
    Span,
    UsageError,
)

ModelKind = Literal["decoder", "own", "transformers"]

METRICS = ("loss", "perplexity", "bits_per_byte")
BPE_BASE_TOKENS = 257  # The bytes and the end marker.


@dataclass
class TextConfig:
    """The text."""

    path: str | None = None
    """A file, folder or quoted glob of text, JSON, CSV or Parquet, or a hub data set. Default: Python's own manual."""
    val_path: str | None = None
    """Validation data. Default: that of --data.path, or else its end."""
    test_path: str | None = None
    """Data that is scored once, with the best weights."""
    val_fraction: BelowOne | None = None
    """The share at the end that is validation; 0 for none. Default: 0.1, up to 500,000 tokens."""
    subset: str | None = None
    """The configuration of a hub data set."""
    format: Literal["auto", "text", "json", "csv"] = "auto"
    """auto goes by each file's suffix."""
    encoding: str | None = None
    """The encoding of files that have no byte order mark. Default: UTF-8."""
    text_field: str | None = None
    """The field that holds a document. Default: text."""
    prompt_field: str | None = None
    """With --data.response-field: train on the responses to these prompts."""
    response_field: str | None = None
    """See --data.prompt-field."""
    separator: str = "\n"
    """What stands between a prompt and its response."""
    messages_field: str | None = None
    """The field that holds a chat, whose assistant's turns are trained on. Default: messages."""
    context: Count | None = None
    """Most tokens per example. Default: 64 for the built-in decoder on text; otherwise 512, or the model's limit."""
    tokenizer: str = "auto"
    """char, byte, bpe (trained on the data), or a hub name or folder. auto: the model's own, or char."""
    vocab_size: Count = 8192
    """For bpe."""
    pack: bool = True
    """Put several examples in a row, where the model can keep them apart."""
    stream: bool = False
    """Tokenise while training, and keep nothing on disk."""
    shuffle_tokens: Count = 4_000_000
    """How many tokens of a stream are shuffled at a time."""

    def __post_init__(self) -> None:
        if self.tokenizer not in ("auto", "char", "byte", "bpe"):
            self.tokenizer = _anchored(self.tokenizer)
        self.separator = self.separator.replace("\\n", "\n").replace("\\t", "\t")


@dataclass
class DecoderConfig:
    """The model. The sizes are the built-in decoder's."""

    name: str = "decoder"
    """The built-in decoder, a transformers model by hub name or folder, or your own as module:factory."""
    pretrained: bool = True
    """Start a transformers model from its weights, and not from its config alone."""
    lora_rank: Natural = 0
    """Train only LoRA adapters of this rank; 0 trains everything."""
    lora_alpha: Positive | None = None
    """Default: twice the rank."""
    lora_targets: tuple[str, ...] = ()
    """Names of the layers to adapt. Default: all linear layers but the head."""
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

    @property
    def kind(self) -> ModelKind:
        if self.name == "decoder":
            return "decoder"
        return "own" if ":" in self.name else "transformers"

    @property
    def has_weights(self) -> bool:
        """Whether training starts from pretrained weights. A folder may hold a config alone."""
        if self.kind != "transformers" or not self.pretrained:
            return False
        folder = Path(self.name)
        is_on_the_hub = not folder.exists()
        return is_on_the_hub or any(folder.glob("*.safetensors*")) or any(folder.glob("*.bin*"))


def _anchored(name: str) -> str:
    """A local folder by its absolute path, so that a stored run finds it from anywhere; a hub name as it is."""
    path = os.path.expanduser(name)  # noqa: PTH111 (Path raises for an unknown user)
    if name and os.path.lexists(path):
        return str(Path(path).absolute())
    return name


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
    inherited = ("model", "data.tokenizer", "data.context")
    paths = (*Config.paths, "data.path", "data.val_path", "data.test_path")
    operational = (*Config.operational, "activation_checkpointing", "sample")

    duration: Span = 900
    """Updates (500) or epochs (3ep). For a pretrained model the default is 1ep, with AdamW and batches of 8."""
    batch_size: Count = 12
    """Examples per update, over all processes."""
    activation_checkpointing: bool = False
    """Keep only each block's input, and compute the rest again in the backward pass."""
    optim: OptimConfig = field(
        default_factory=lambda: OptimConfig("muon", adam_lr=None, betas=(0.8, 0.95), momentum=0.85)
    )
    schedule: ScheduleConfig = field(default_factory=lambda: ScheduleConfig(warmup="1%", decay="80%"))
    data: TextConfig = field(default_factory=TextConfig)
    model: DecoderConfig = field(default_factory=DecoderConfig)
    sample: SampleConfig = field(default_factory=SampleConfig)

    def suited_defaults(self) -> dict[str, object]:
        if not self.model.has_weights:
            return {}
        gentle = {"optim.name": "adamw", "optim.betas": (0.9, 0.999), "schedule.warmup": "3%", "batch_size": 8}
        if self.data.stream:  # It has no epochs.
            return gentle
        return gentle | {"duration": "1ep"}

    def check(self) -> None:
        super().check()
        self._check_model()
        if self.eval.metric.removeprefix("val/") not in METRICS:
            raise UsageError(f"--eval.metric {self.eval.metric}: expected loss, perplexity or bits_per_byte.")
        self._check_data()

    def _check_model(self) -> None:
        model = self.model
        if model.kind == "decoder" and model.width % (2 * model.heads):
            raise UsageError(f"--model.width {model.width} must be a multiple of twice --model.heads {model.heads}.")
        if model.lora_rank and not model.has_weights:
            raise UsageError("--model.lora-rank adapts a pretrained transformers model. Name one with --model.name.")
        if model.kind == "own" and self.activation_checkpointing:
            raise UsageError("--activation-checkpointing cannot reach into your own model. Use torch's, inside it.")

    def _check_data(self) -> None:
        data = self.data
        if (data.prompt_field is None) != (data.response_field is None):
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
