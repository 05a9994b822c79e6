"""The adapter of a transformers model: loading it, and keeping and exporting it."""

import json
import logging
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tyro.conf import FlagCreatePairsOff

from accel_trainer import UsageError, parse_arguments, read_json
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.data.packing import TextBatch
from accel_trainer.tasks.lm.hub import loading
from accel_trainer.tasks.lm.models import probes
from accel_trainer.tasks.lm.models.adapter import (
    LONG_CONTEXT,
    ModelAdapter,
    ModelInputs,
    ModelLosses,
    once_built,
    packing_arguments,
)
from accel_trainer.tasks.lm.models.decoding import Decoding, TransformersDecoding
from accel_trainer.tasks.lm.models.flops import Flops
from accel_trainer.tasks.lm.models.fused_forward import accept_targets
from accel_trainer.tasks.lm.models.lora import Lora
from accel_trainer.tasks.lm.models.pretrained_config import TransformersConfig
from accel_trainer.tasks.lm.tokenizers.subwords import as_subwords

log = logging.getLogger(__name__)

RECORD_FILE = "transformers.json"
FINE_TUNING_LR = {"adamw": 5e-5, "adam": 5e-5, "muon": 2e-4, "sgd": 1e-3}
LORA_LR_SCALE = 6


@dataclass
class ExportArguments:
    """Write the model for AutoModelForCausalLM.from_pretrained."""

    adapter: FlagCreatePairsOff[bool] = False
    """Write LoRA as an adapter, and do not merge it."""


@dataclass(frozen=True)
class _Findings:
    """What only the built model can tell."""

    keeps_examples_apart: bool
    flops: Flops
    generation: dict[str, Any]  # Its makers' settings for generating.
    lora: Lora | None


class TransformersAdapter(ModelAdapter):
    """The module that it builds is transformers' own, so that stored weights load into the plain model."""

    text_context = LONG_CONTEXT

    def __init__(self, config: LanguageModelConfig, stored: Path | None, inputs: ModelInputs) -> None:
        super().__init__(config, stored, inputs)
        self.name = config.model.name
        self._findings: _Findings | None = None

    def tokenizer_name(self) -> str | None:
        return self.name

    def max_positions(self) -> int | None:
        return self._model_config.max_positions

    def default_lr(self) -> float | None:
        if not self.config.model.has_weights:
            return None
        lr = FINE_TUNING_LR[self.config.optim.name]
        return lr * LORA_LR_SCALE if self.config.model.lora_rank else lr

    def build(self) -> nn.Module:
        config = self.config
        model_config = self._model_config
        model = self._load().eval()  # The probes must see no dropout.
        generation = self._record.get("generation") or json.loads(model.generation_config.to_json_string())
        lora = Lora(model, config.model, self._record.get("base")) if config.model.lora_rank else None

        softcap = probes.find_softcap(model)
        keeps_examples_apart = probes.keeps_examples_apart(model)
        if softcap is None:
            log.warning("%s has an output layer that the fused loss cannot serve, so all logits are held.", self.name)
        if config.activation_checkpointing:
            self._enable_activation_checkpointing(model)
        accept_targets(model, softcap, model_config.has_router)
        if config.data.pack and not keeps_examples_apart and self.inputs.data_kind != "text":
            log.info("%s cannot keep the examples in a row apart, so they are padded.", self.name)

        head = model.get_output_embeddings()
        flops = Flops.of(model, head, model_config.attention_width, model_config.active_experts)
        self._findings = _Findings(keeps_examples_apart, flops, generation, lora)
        return model

    def losses(self, model: nn.Module, batch: TextBatch) -> ModelLosses:
        output = model(batch["input_ids"], targets=batch["targets"], **packing_arguments(batch))
        return ModelLosses(output["loss"], output.get("router_loss"))

    def target_log_probs(self, model: nn.Module, batch: TextBatch) -> Tensor:
        output = model(batch["input_ids"], targets=batch["targets"], per_target=True, **packing_arguments(batch))
        return output["log_probs"]

    def decoding(self, model: nn.Module, prompt: list[int]) -> Decoding:
        return TransformersDecoding(model, prompt, self.inputs.context)

    def may_pack(self) -> bool:
        return self.config.data.pack and once_built(self._findings).keeps_examples_apart

    def router_weight(self) -> float:
        return self._model_config.router_weight

    def flops(self, batch: TextBatch) -> float:
        return once_built(self._findings).flops.for_batch(batch)

    def end_tokens(self) -> Collection[int]:
        """The tokens at which the model's makers end generation."""
        ends = once_built(self._findings).generation.get("eos_token_id")
        if ends is None:
            return []
        return ends if isinstance(ends, list) else [ends]

    def assets(self) -> dict[str, bytes]:
        findings = once_built(self._findings)
        record = {
            "config": self._model_config.to_dict(),
            "generation": findings.generation,
            "base": None if findings.lora is None else findings.lora.base_digest,
        }
        return {RECORD_FILE: json.dumps(record, indent=2).encode()}

    def export(self, model: Any, folder: Path, argv: list[str]) -> None:
        as_adapter = parse_arguments(ExportArguments, argv, "accel-trainer export RUN --to DIR").adapter
        findings = once_built(self._findings)
        if as_adapter and findings.lora is None:
            raise UsageError("--adapter is for a run with LoRA, and this one trained all its weights.")
        # transformers would load the adapter in preference to the weights beside it, or the other way round.
        other_form = "model*.safetensors" if as_adapter else "adapter_config.json"
        if clash := next(folder.glob(other_form), None):
            raise UsageError(f"--to {folder} already holds {clash.name}. Name another folder.")

        model.generation_config = type(model.generation_config).from_dict(findings.generation)
        if findings.lora is not None:
            model = findings.lora.peft_model if as_adapter else findings.lora.merged()
        model.save_pretrained(folder)
        as_subwords(self.inputs.tokenizer).inner.save_pretrained(folder)
        log.info("Wrote %s, for AutoModelForCausalLM.from_pretrained.", folder)

    @cached_property
    def _record(self) -> dict[str, Any]:
        """What `assets` stored, or nothing for a run that starts from no folder."""
        if self.stored is None:
            return {}
        record = read_json(self.stored / RECORD_FILE)
        had_lora = bool(record["base"])
        if had_lora != bool(self.config.model.lora_rank):
            raise UsageError(
                f"{self.stored} and this command differ in --model.lora-rank. To go on from those weights, write them "
                "with `accel-trainer export RUN --to DIR`, and give DIR as --model.name."
            )
        return record

    @cached_property
    def _model_config(self) -> TransformersConfig:
        return TransformersConfig(self.config, self._record.get("config", {}))

    def _load(self) -> Any:
        config = self.config
        # Stored weights take the place of the pretrained ones, unless they are adapters alone.
        all_weights_are_stored = self.stored is not None and not config.model.lora_rank
        pretrained = config.model.has_weights and not all_weights_are_stored
        self._match_vocabulary(pretrained)

        model_config = self._model_config.outer
        # Always fp32: updates to 16-bit weights would be rounded away.
        options = {"dtype": torch.float32, "trust_remote_code": config.trust_code}
        with loading("--model.name", self.name) as transformers:
            if pretrained:
                return transformers.AutoModelForCausalLM.from_pretrained(self.name, config=model_config, **options)
            if config.model.pretrained and self.stored is None:
                log.warning("%s holds no weights, so the model starts from its config.", self.name)
            return transformers.AutoModelForCausalLM.from_config(model_config, **options)

    def _match_vocabulary(self, pretrained: bool) -> None:
        """Fresh weights are made to suit the tokenizer. Pretrained ones need a tokenizer that suits them."""
        model_config = self._model_config
        tokenizer = self.inputs.tokenizer
        too_large = tokenizer.size > model_config.vocab_size
        if pretrained:
            if too_large or tokenizer.kind != "subword":
                raise UsageError(
                    f"{self.name} was trained with {model_config.vocab_size:,} tokens, and this tokenizer has "
                    f"{tokenizer.size:,} {tokenizer.kind}s. Use the model's own, or add --model.no-pretrained."
                )
            return
        # A stored config already fits its tokenizer, unless a new stage has added characters.
        foreign = self.stored is None and self.config.data.tokenizer not in ("auto", self.name)
        if foreign or too_large:
            model_config.adopt_vocabulary(tokenizer)

    def _enable_activation_checkpointing(self, model: Any) -> None:
        try:
            if hasattr(model, "activation_checkpointing_enable"):  # transformers has renamed it.
                model.activation_checkpointing_enable()
            else:
                model.gradient_checkpointing_enable()
        except ValueError:
            raise UsageError(f"{self.name} cannot use --activation-checkpointing. Leave it out.") from None
