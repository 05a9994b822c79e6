"""The language model's settings."""

from dataclasses import dataclass, field
from typing import Literal

from accel_trainer import BelowOne, Config, Count, Natural, OptimConfig, Positive, ScheduleConfig, Span, UsageError


@dataclass
class TextConfig:
    """The text."""

    path: str | None = None
    """A text file, or a folder of them. Default: the language reference that comes with Python."""
    val_path: str | None = None
    """Validation text. Default: the end of --data.path."""
    test_path: str | None = None
    """Text that is scored once, with the best weights."""
    val_fraction: BelowOne = 0.1
    """Without --data.val-path, the share at the end that is validation; 0 means none."""
    context: Count = 64
    """Tokens per example."""
    tokenizer: Literal["char", "byte"] = "char"
    """One token for each character in the text, or for each of the 256 UTF-8 bytes."""
    encoding: str | None = None
    """The encoding of files that have no byte order mark. Default: UTF-8."""


@dataclass
class DecoderConfig:
    """The model."""

    name: str = "decoder"
    """The built-in decoder, or your own model as module:factory."""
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
    dropout: BelowOne = 0.0
    """On the embedding and on each block's outputs."""
    labels: Literal["auto", "shifted", "unshifted"] = "auto"
    """What your own model expects: the next tokens, or a copy of the input that it shifts itself. auto finds out."""


@dataclass
class LanguageModelConfig(Config):
    inherited = ("model", "data.tokenizer", "data.context")
    paths = (*Config.paths, "data.path", "data.val_path", "data.test_path")

    duration: Span = 900
    """Updates (500) or epochs (3ep)."""
    batch_size: Count = 12
    """Examples per update, over all processes."""
    optim: OptimConfig = field(
        default_factory=lambda: OptimConfig("muon", adam_lr=0.006, betas=(0.8, 0.95), momentum=0.85)
    )
    schedule: ScheduleConfig = field(default_factory=lambda: ScheduleConfig(warmup="1%", decay="80%"))
    data: TextConfig = field(default_factory=TextConfig)
    model: DecoderConfig = field(default_factory=DecoderConfig)

    def check(self) -> None:
        super().check()
        model = self.model
        if model.name != "decoder" and ":" not in model.name:
            raise UsageError(f"--model.name {model.name}: expected decoder, or your own model as module:factory.")
        if model.name == "decoder" and model.width % (2 * model.heads):
            raise UsageError(f"--model.width {model.width} must be a multiple of twice --model.heads {model.heads}.")
        if self.eval.metric.removeprefix("val/") not in ("loss", "perplexity", "bits_per_byte"):
            raise UsageError(f"--eval.metric {self.eval.metric}: expected loss, perplexity or bits_per_byte.")
