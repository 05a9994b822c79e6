"""A transformers model: loading it, giving it the fused loss, and keeping and exporting it."""

import functools
import json
import logging
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_trainer import UsageError, read_json
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.data.packing import IGNORED
from accel_trainer.tasks.lm.hub import loading
from accel_trainer.tasks.lm.models import probes
from accel_trainer.tasks.lm.models.head import LogitSoftcap, mean_cross_entropy
from accel_trainer.tasks.lm.models.lora import Adapters
from accel_trainer.tasks.lm.tokenizers.subwords import as_subwords
from accel_trainer.tasks.lm.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)

FILE_NAME = "transformers.json"


class TransformersModel:
    """The module that it builds is transformers' own, so that stored weights load into the plain model."""

    def __init__(self, config: LanguageModelConfig, folder: Path | None) -> None:
        """`folder` holds stored weights, which then take the place of the pretrained ones."""
        self.config, self.name = config, config.model.name
        self.stored = read_json(folder / FILE_NAME) if folder else {}
        if folder and bool(self.stored["base"]) != bool(config.model.lora_rank):
            raise UsageError(
                f"{folder} and this command differ in --model.lora-rank. To go on from those weights, write them with "
                "`accel-trainer export RUN --to DIR`, and give DIR as --model.name."
            )
        self.adapters: Adapters | None = None
        self.packs = False
        with loading("--model.name", self.name) as transformers:
            kind = self.stored.get("config", {}).get("model_type")
            if kind in transformers.CONFIG_MAPPING and "auto_map" not in self.stored["config"]:
                self.settings = transformers.CONFIG_MAPPING[kind].from_dict(self.stored["config"])
            else:
                self.settings = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=config.trust_code)
        if not config.trust_code:  # A config may name a kernel on the hub, which would be fetched and run.
            self.settings._attn_implementation = self.settings._experts_implementation = None
        self.text = self.settings.get_text_config()
        for key, value in self.text.to_dict().items():
            if config.model.dropout is not None and key.endswith(("dropout", "pdrop")) and isinstance(value, float):
                setattr(self.text, key, config.model.dropout)

    @property
    def max_positions(self) -> int | None:
        limit = getattr(self.text, "max_position_embeddings", None)
        return limit if isinstance(limit, int) and limit > 0 else None

    def build(self, tokenizer: Tokenizer) -> nn.Module:
        config = self.config
        model = self._load(tokenizer).eval()
        self.generation = self.stored.get("generation") or json.loads(model.generation_config.to_json_string())
        if config.model.lora_rank:
            self.adapters = Adapters(model, config.model, self.stored.get("base"))
        squash, self.packs = probes.squash_of(model), probes.keeps_examples_apart(model)
        if squash is None:
            log.warning("%s has an output layer that the fused loss cannot serve, so all logits are held.", self.name)
        if config.activation_checkpointing:
            try:  # transformers has renamed it.
                getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
            except ValueError:
                raise UsageError(f"{self.name} cannot use --activation-checkpointing. Leave it out.") from None
        _accept_targets(model, squash, routed=hasattr(self.text, "output_router_logits"))
        return model

    def _load(self, tokenizer: Tokenizer) -> Any:
        config = self.config
        fresh = not config.model.has_weights or (self.stored and not config.model.lora_rank)
        # A stored config already fits its tokenizer, unless a new stage has added characters.
        foreign = not self.stored and config.data.tokenizer not in ("auto", self.name)
        if fresh and (foreign or tokenizer.size > self.text.vocab_size):
            start, stop = (next(iter(ids), None) for ids in (tokenizer.start, tokenizer.stop))
            self.text.update(
                {"vocab_size": tokenizer.size, "bos_token_id": start, "eos_token_id": stop, "pad_token_id": None}
            )
        if tokenizer.size > self.text.vocab_size or (not fresh and tokenizer.kind != "subword"):
            raise UsageError(
                f"{self.name} was trained with {self.text.vocab_size:,} tokens, and this tokenizer has "
                f"{tokenizer.size:,} {tokenizer.kind}s. Use the model's own, or add --model.no-pretrained."
            )
        # Always fp32: updates to 16-bit weights would be rounded away.
        options = {"dtype": torch.float32, "trust_remote_code": config.trust_code}
        with loading("--model.name", self.name) as transformers:
            if not fresh:
                return transformers.AutoModelForCausalLM.from_pretrained(self.name, config=self.settings, **options)
            if config.model.pretrained and not self.stored:
                log.warning("%s holds no weights, so the model starts from its config.", self.name)
            return transformers.AutoModelForCausalLM.from_config(self.settings, **options)

    @property
    def router_weight(self) -> float:
        return getattr(self.text, "router_aux_loss_coef", None) or getattr(self.text, "aux_loss_coef", None) or 0.0

    @property
    def ends(self) -> list[int]:
        """The tokens at which the model's makers end generation."""
        ends = self.generation.get("eos_token_id")
        return ends if isinstance(ends, list) else [ends] * (ends is not None)

    def files(self) -> dict[str, bytes]:
        base = self.adapters.base if self.adapters else None
        record = {"config": json.loads(self.settings.to_json_string(use_diff=False)), "generation": self.generation}
        return {FILE_NAME: json.dumps(record | {"base": base}, indent=2).encode()}

    def export(self, model: Any, tokenizer: Tokenizer, folder: Path, adapter: bool) -> None:
        if adapter and self.adapters is None:
            raise UsageError("--adapter is for a run with LoRA, and this one trained all its weights.")
        # transformers would load the adapter in preference to the weights beside it, or the other way round.
        if other := next(folder.glob("model*.safetensors" if adapter else "adapter_config.json"), None):
            raise UsageError(f"--to {folder} already holds {other.name}. Name another folder.")
        model.generation_config = type(model.generation_config).from_dict(self.generation)
        if self.adapters is not None:
            model = self.adapters.wrapper if adapter else self.adapters.merged()
        model.save_pretrained(folder)
        as_subwords(tokenizer).inner.save_pretrained(folder)
        log.info("Wrote %s, for AutoModelForCausalLM.from_pretrained.", folder)


def _accept_targets(model: Any, squash: LogitSoftcap | None, routed: bool) -> None:
    """Let the model also be called with a batch's `targets`, for its mean `loss` and any `router_loss`.

    The loss is part of the forward pass, because that is what DDP watches and where FSDP has the weights whole.
    """
    plain, head = model.forward, model.get_output_embeddings()
    caught: list[Tensor | None] = []

    def catch(module: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
        """Take the output layer's input, and leave it nothing to do."""
        if not caught:
            return None
        caught[0] = inputs[0]
        return inputs[0][:, :0].detach()

    @functools.wraps(plain)
    def forward(*inputs: Any, targets: Tensor | None = None, scored: Tensor | None = None, **options: Any) -> Any:
        if targets is None:
            return plain(*inputs, **options)
        options |= {"output_router_logits": model.training} if routed else {}
        caught[:] = [None] * (squash is not None)
        try:
            # With a cache, transformers would not look for packed examples, and they would attend to each other.
            output = plain(*inputs, use_cache=False, **options)
            if squash is not None and (hidden := caught[0]) is not None:
                loss = mean_cross_entropy(hidden, head, targets, scored, squash)
            else:
                total = F.cross_entropy(output.logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
                loss = total / (targets != IGNORED).sum().clamp(min=1)
        finally:
            caught.clear()
        balance = output.get("aux_loss") if model.training else None
        return {"loss": loss, "router_loss": balance} if isinstance(balance, Tensor) else {"loss": loss}

    model.forward = forward
    if squash is not None:
        head.register_forward_pre_hook(catch)
