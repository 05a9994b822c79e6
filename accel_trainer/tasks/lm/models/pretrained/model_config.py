"""A transformers model's config, and what a run decided about the model."""

import json
import sys
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from accel_trainer import from_transformers, read_json
from accel_trainer.hf.private import forget_kernels
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.models.pretrained.frozen import Held
from accel_trainer.tasks.lm.tokenizers.tokenizer import Tokenizer

RECORD_FILE = "transformers.json"


class TransformersConfig:
    """What a model's config tells before there are weights. Families name the same thing differently, or lack it."""

    def __init__(self, config: LanguageModelConfig, stored: dict[str, Any]) -> None:
        """`stored` is what `to_dict` gave in an earlier run, or empty."""
        name = config.model.name
        with from_transformers("--model.name", name, trust_code=config.trust_code) as transformers:
            model_type = stored.get("model_type")
            has_remote_code = "auto_map" in stored
            if model_type in transformers.CONFIG_MAPPING and not has_remote_code:
                self.outer = transformers.CONFIG_MAPPING[model_type].from_dict(stored)
            else:
                self.outer = transformers.AutoConfig.from_pretrained(
                    name, revision=config.model.revision, trust_remote_code=config.trust_code
                )
        if not config.trust_code:
            forget_kernels(self.outer)
        self.text = self.outer.get_text_config()  # The language model's part, where there are others.
        if config.model.dropout is not None:
            self._set_dropout(config.model.dropout)

    def _set_dropout(self, probability: float) -> None:
        for key, value in self.text.to_dict().items():
            if key.endswith(("dropout", "pdrop")) and isinstance(value, float):
                setattr(self.text, key, probability)

    def adopt_vocabulary(self, tokenizer: Tokenizer) -> None:
        self.text.update(
            {
                "vocab_size": tokenizer.size,
                "bos_token_id": next(iter(tokenizer.start), None),
                "eos_token_id": tokenizer.end[0] if tokenizer.stop else None,
                "pad_token_id": None,
            }
        )

    def to_dict(self) -> dict[str, Any]:
        return json.loads(self.outer.to_json_string(use_diff=False))

    @property
    def vocab_size(self) -> int:
        return self.text.vocab_size

    @property
    def dtype(self) -> str | None:
        """The type of the stored weights, as torch names it."""
        dtype = self.outer.dtype or self.text.dtype
        return None if dtype is None else str(dtype).removeprefix("torch.")

    @property
    def max_positions(self) -> int | None:
        limit = getattr(self.text, "max_position_embeddings", None)
        return limit if isinstance(limit, int) and limit > 0 else None

    @property
    def attention_width(self) -> int:
        """Summed over the layers."""
        if not hasattr(self.text, "num_attention_heads"):
            return 0
        return getattr(self.text, "num_hidden_layers", 0) * getattr(self.text, "hidden_size", 0)

    @property
    def key_width(self) -> int:
        """The numbers in a token's keys, summed over the layers."""
        if not self.attention_width:
            return 0
        groups = getattr(self.text, "num_key_value_heads", None) or self.text.num_attention_heads
        return self.text.num_hidden_layers * groups * self.head_width

    @property
    def head_width(self) -> int:
        return getattr(self.text, "head_dim", None) or self.text.hidden_size // self.text.num_attention_heads

    @property
    def plain_attention_length(self) -> int:
        """The longest row in which every layer has plain causal attention."""
        layer_types = set(getattr(self.text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
        if layer_types or not hasattr(self.text, "num_attention_heads"):
            return 0
        return getattr(self.text, "sliding_window", None) or sys.maxsize

    @property
    def has_attention_dropout(self) -> bool:
        settings = self.text.to_dict().items()
        return any(value for key, value in settings if key.startswith("att") and key.endswith(("dropout", "pdrop")))

    @property
    def has_router(self) -> bool:
        return hasattr(self.text, "output_router_logits")

    @property
    def router_weight(self) -> float:
        return getattr(self.text, "router_aux_loss_coef", None) or getattr(self.text, "aux_loss_coef", None) or 0.0

    @property
    def active_experts(self) -> float:
        """The share of the experts that a token goes through."""
        experts = getattr(self.text, "num_local_experts", None) or getattr(self.text, "num_experts", None)
        if not isinstance(experts, int):
            return 1.0
        return getattr(self.text, "num_experts_per_tok", 1) / experts


def copy_table_settings(source: Any, target: Any, with_size: bool) -> None:
    """Give one transformers config what another says of the embedding and the head, which an adapter may change."""
    for one, other in ((source, target), (source.get_text_config(), target.get_text_config())):
        if hasattr(one, "tie_word_embeddings"):
            other.tie_word_embeddings = one.tie_word_embeddings
    if with_size:
        target.get_text_config().vocab_size = source.get_text_config().vocab_size


@dataclass(frozen=True)
class ModelRecord:
    """What a run decided about its transformers model, so that later commands decide the same.

    A run that was stored before a field existed gets its default, which leaves that run's model as it was.
    """

    #: Under LoRA it is the base model's, without the rows for new tokens.
    config: dict[str, Any] = field(default_factory=dict)
    #: Its makers' settings for generating.
    generation: dict[str, Any] = field(default_factory=dict)
    #: Under LoRA, the digest of the frozen weights.
    base: str | None = None
    #: --model.name and --model.revision, and the hub commit that they stood for.
    name: str | None = None
    revision: str | None = None
    commit: str | None = None
    #: Whether the first stage began from that model's weights.
    pretrained: bool | None = None
    #: The type in which the pretrained weights came, as torch names it.
    dtype: str | None = None
    #: The rows of the embedding, in a pretrained model.
    token_limit: int | None = None
    #: The tokens from this one on are not the pretrained model's.
    first_new_token: int | None = None
    #: Under LoRA, the tokens whose rows train.
    learnt_tokens: list[int] = field(default_factory=list)
    #: Under LoRA, how the frozen weights are held.
    held: Held = "fp32"
    #: Under LoRA, whether the frozen weights are an earlier stage's, and so are stored with the run.
    stores_base: bool = False
    #: If --model.name is a peft adapter: its digest, its base with the hub commit, and whether it was merged into that.
    adapter_digest: str | None = None
    adapters_base: str | None = None
    adapters_base_commit: str | None = None
    merges_adapter: bool = False

    @classmethod
    def read(cls, folder: Path) -> Self:
        stored = read_json(folder / RECORD_FILE)
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})

    @property
    def base_commit(self) -> str | None:
        """The hub commit of the whole pretrained model."""
        return self.commit if self.adapters_base is None else self.adapters_base_commit

    @property
    def end_tokens(self) -> list[int]:
        """The tokens at which the model's makers end generation."""
        ends = self.generation.get("eos_token_id")
        if ends is None:
            return []
        return ends if isinstance(ends, list) else [ends]

    def files(self) -> dict[str, bytes]:
        return {RECORD_FILE: json.dumps(asdict(self), indent=2).encode()}
