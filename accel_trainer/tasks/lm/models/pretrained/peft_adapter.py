"""A LoRA adapter in peft's format, given as the model: its base, and how it is put onto that."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from accel_trainer import UsageError, from_transformers, read_json, require_extra
from accel_trainer.tasks.lm.config import DecoderConfig, LanguageModelConfig
from accel_trainer.tasks.lm.models.pretrained.lora import ADAPTER, is_named, scale_of

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
#: Settings under which an adapter is more than two matrices and one scale for each layer.
UNUSUAL_SETTINGS = ("rank_pattern", "alpha_pattern", "target_parameters", "layer_replication", "use_qalora")
TABLES = ("embed_tokens", "wte", "embed_in", "lm_head", "embed_out")

_LORA_WEIGHT = re.compile(r"base_model\.model\.(?P<layer>.+)\.(?P<part>lora_A|lora_B|lora_magnitude_vector)(\.weight)?")


@dataclass(frozen=True)
class PeftAdapter:
    name: str
    revision: str | None
    settings: dict[str, Any]  # Its adapter_config.json.
    weights: dict[str, Tensor]
    has_tokenizer: bool

    @classmethod
    def at(cls, name: str, revision: str | None) -> Self | None:
        """The adapter in that folder or hub repository, or None if that holds none."""
        with from_transformers("--model.name", name) as transformers:
            found = transformers.utils.find_adapter_config_file(name, revision=revision)
            if found is None:
                return None
            settings = read_json(Path(found))
            if settings.get("peft_type") != "LORA" or settings.get("alora_invocation_tokens"):
                kind = "activated LoRA" if settings.get("peft_type") == "LORA" else settings.get("peft_type")
                raise UsageError(f"{name} is an adapter of the kind {kind}, and only LoRA and DoRA are taken.")
            if settings.get("task_type") not in (None, "CAUSAL_LM"):
                raise UsageError(f"{name} is an adapter for {settings['task_type']}, and not for a causal model.")
            require_extra(f"The adapter {name}", "lm", "peft")
            import peft

            weights = peft.load_peft_weights(name, device="cpu", revision=revision)
            has_tokenizer = any(_has_file(transformers, name, revision, file) for file in TOKENIZER_FILES)
        return cls(name, revision, settings, weights, has_tokenizer)

    def base_name(self, config: LanguageModelConfig) -> str:
        name = config.model.base or self.settings.get("base_model_name_or_path")
        if not name or (Path(name).is_absolute() and not Path(name).exists()):
            problem = f"whose base {name} is not here" if name else "that does not name its base"
            raise UsageError(f"{self.name} is an adapter {problem}. Give that model as --model.base.")
        return name

    def rows_on_a_base_with(self, rows: int) -> int:
        """How many rows the embedding and the head need, since the adapter may have been trained with new tokens."""
        whole = re.compile(rf".*\.({'|'.join(TABLES)})(\.base_layer|\.modules_to_save)?\.weight")
        if tables := [weight for name, weight in self.weights.items() if whole.fullmatch(name)]:
            return len(tables[0])
        tokens = self.settings.get("trainable_token_indices") or []
        by_layer = tokens.values() if isinstance(tokens, dict) else [tokens]
        return max([rows, *(token + 1 for own in by_layer for token in own)])

    def fits_into(self, asked: DecoderConfig) -> bool:
        """Whether the adapters that the flags ask for can begin as this one. If not, it is merged into the base."""
        settings = self.settings
        matches = [_LORA_WEIGHT.fullmatch(name) for name in self.weights]
        changes_the_base = settings.get("init_lora_weights") not in (None, True, False, "gaussian", "eva", "orthogonal")
        if None in matches or changes_the_base or any(settings.get(name) for name in UNUSUAL_SETTINGS):
            return False
        if asked.lora_rank < settings["r"] or asked.dora != bool(settings.get("use_dora")):
            return False
        return all(_gets_an_adapter(match["layer"], asked) for match in matches if match)

    def as_flags(self) -> str:
        """The flags with which it would go on training as it did."""
        settings = self.settings
        layers = {match["layer"].rpartition(".")[2] for match in map(_LORA_WEIGHT.fullmatch, self.weights) if match}
        flags = [f"--model.lora-rank {settings['r']}", f"--model.lora-alpha {settings['lora_alpha']}"]
        flags.append(f"--model.lora-targets {' '.join(sorted(layers))}")
        if settings.get("lora_dropout"):
            flags.append(f"--model.lora-dropout {settings['lora_dropout']}")
        flags += [f"--model.{name}" for name in ("rslora", "dora") if settings.get(f"use_{name}")]
        return " ".join(flags)

    @property
    def scale(self) -> float:
        return scale_of(self.settings["r"], self.settings["lora_alpha"], bool(self.settings.get("use_rslora")))

    def lora_weights(self) -> dict[str, Tensor]:
        """The weights of one that fits, by the names that they have in the model."""
        matches = {name: _LORA_WEIGHT.fullmatch(name) for name in self.weights}
        return {
            f"{match['layer']}.{match['part']}.{ADAPTER}.weight": self.weights[name].float()
            for name, match in matches.items()
            if match
        }

    def merged_into(self, base: Any) -> Any:
        """The plain model, with the adapter added by peft's own code."""
        import peft

        rows = len(base.get_input_embeddings().weight)
        if self.rows_on_a_base_with(rows) != rows:
            base.resize_token_embeddings(self.rows_on_a_base_with(rows), mean_resizing=False)
        with from_transformers("--model.name", self.name):
            settings = peft.LoraConfig.from_pretrained(self.name, revision=self.revision)
            adapted = peft.PeftModelForCausalLM(base, settings)
            loading: Any = peft.set_peft_model_state_dict(adapted, dict(self.weights))
            if misfits := [name for name in (*loading.unexpected_keys, *loading.missing_keys) if ".lora_" in name]:
                raise UsageError(f"{self.name} does not fit its base: they differ in {misfits[0]}. Check --model.base.")
            if any(".lora_" in name and is_named(name.partition(".lora_")[0], TABLES) for name in self.weights):
                _untie(base)
            merged = adapted.merge_and_unload()
        vars(merged).pop("peft_config", None)
        if merged.get_output_embeddings().weight is not merged.get_input_embeddings().weight:
            merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = False
        return merged.requires_grad_(True).eval()


def _has_file(transformers: Any, name: str, revision: str | None, file: str) -> bool:
    try:
        return transformers.utils.cached_file(name, file, revision=revision) is not None
    except OSError:
        return False


def _gets_an_adapter(layer: str, asked: DecoderConfig) -> bool:
    parents = [layer.rsplit(".", depth)[0] for depth in range(layer.count(".") + 1)]
    if any(is_named(name, asked.trained_modules) for name in parents):
        return False
    return is_named(layer, asked.lora_targets) if asked.lora_targets else not is_named(layer, TABLES)


def _untie(model: Any) -> None:
    """An adapter on the embedding or the head would otherwise be merged into both."""
    head = model.get_output_embeddings()
    head = getattr(head, "base_layer", head)
    head.weight = type(head.weight)(head.weight.detach().clone())
