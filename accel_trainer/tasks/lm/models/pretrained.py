"""The adapter of a transformers model: loading it, and keeping and exporting it."""

import copy
import json
import logging
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from accel_trainer import FINE_TUNING_LR, UsageError, sampled_digest
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.data.packing import TextBatch
from accel_trainer.tasks.lm.export.arguments import parse_export_arguments
from accel_trainer.tasks.lm.export.exporter import Exporter
from accel_trainer.tasks.lm.export.form import ExportForm
from accel_trainer.tasks.lm.export.transformers_forms import AdapterAlone, Origin, WholeModel
from accel_trainer.tasks.lm.hub import loading, resolve_commit
from accel_trainer.tasks.lm.models import causality, new_tokens, probes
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
from accel_trainer.tasks.lm.models.pretrained_vocabulary import Vocabulary
from accel_trainer.tasks.lm.models.record import Record

log = logging.getLogger(__name__)

LORA_LR_SCALE = 6
CAUSAL_REMEDY = 'Name a causal model. An encoder such as BERT becomes one with "is_decoder": true in its config.json.'


@dataclass(frozen=True)
class _Findings:
    """What only the built model can tell."""

    keeps_examples_apart: bool
    flops: Flops
    lora: Lora | None
    record: Record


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

    def token_limit(self) -> int | None:
        if self.stored is not None:
            return self._stored.token_limit
        return self._model_config.vocab_size if self.config.model.has_weights else None

    def default_lr(self) -> float | None:
        if not self.config.model.has_weights:
            return None
        lr = FINE_TUNING_LR[self.config.optim.name]
        return lr * LORA_LR_SCALE if self.config.model.lora_rank else lr

    def build(self) -> nn.Module:
        config = self.config
        model_config = self._model_config
        model = self._load().eval()  # The probes must see no dropout.
        base_digest = self._checked_digest(model) if config.model.lora_rank else None
        first_new_token = self._vocabulary.add_new_tokens(model)
        if not config.model.lora_rank:  # The stored weights are then all there is, and the config must fit them.
            model_config.text.vocab_size = model.config.get_text_config().vocab_size

        with causality.without_zero_weights(model):
            verdict = probes.causality(model)
            causality.require_causal(verdict, self.name, CAUSAL_REMEDY, self.inputs.mode)
            keeps_examples_apart = probes.keeps_examples_apart(model)
        softcap = probes.find_softcap(model)
        if softcap is None:
            log.warning("%s has an output layer that the fused loss cannot serve, so all logits are held.", self.name)
        if config.data.pack and not keeps_examples_apart and self.inputs.data_kind != "text":
            log.info("%s cannot keep the examples in a row apart, so they are padded.", self.name)

        lora = self._add_lora(model, first_new_token) if config.model.lora_rank else None
        if config.activation_checkpointing:
            self._enable_activation_checkpointing(model)
        accept_targets(model, softcap, model_config.has_router, lora)

        record = Record(
            config=model_config.to_dict(),
            generation=self._stored.generation or json.loads(model.generation_config.to_json_string()),
            base=base_digest,
            name=self.name,
            revision=config.model.revision,
            commit=self._commit,
            pretrained=self._was_pretrained,
            dtype=model_config.dtype if self.stored is None and config.model.has_weights else self._stored.dtype,
            token_limit=new_tokens.token_count(model) if self._was_pretrained else None,
            first_new_token=first_new_token,
            learnt_tokens=[] if lora is None else lora.token_rows.tokens,
        )
        head = model.get_output_embeddings()
        flops = Flops.of(model, head, model_config.attention_width, model_config.active_experts)
        self._findings = _Findings(keeps_examples_apart, flops, lora, record)
        return model

    def losses(self, model: nn.Module, batch: TextBatch) -> ModelLosses:
        output = model(batch["input_ids"], targets=batch["targets"], **packing_arguments(batch))
        return ModelLosses(output["loss"], output.get("router_loss"))

    def target_log_probs(self, model: nn.Module, batch: TextBatch) -> Tensor:
        output = model(batch["input_ids"], targets=batch["targets"], per_target=True, **packing_arguments(batch))
        return output["log_probs"]

    def decoding(self, model: nn.Module, prompt: list[int]) -> Decoding:
        return TransformersDecoding(model, prompt, self.inputs.context)

    def extend_weights(self, model: nn.Module, weights: dict[str, Tensor], earlier_size: int) -> None:
        if self.inputs.tokenizer.kind != "subword":
            super().extend_weights(model, weights, earlier_size)
            return
        self._vocabulary.extend_weights(model, weights)
        if lora := once_built(self._findings).lora:
            lora.token_rows.extend_stored_weights(weights, self._stored.learnt_tokens)

    def may_pack(self) -> bool:
        return self.config.data.pack and once_built(self._findings).keeps_examples_apart

    def router_weight(self) -> float:
        return self._model_config.router_weight

    def flops(self, batch: TextBatch) -> float:
        return once_built(self._findings).flops.for_batch(batch)

    def end_tokens(self) -> Collection[int]:
        return once_built(self._findings).record.end_tokens

    def assets(self) -> dict[str, bytes]:
        return once_built(self._findings).record.files()

    def export(self, model: nn.Module, folder: Path, argv: list[str]) -> None:
        arguments = parse_export_arguments(argv)
        assert self.stored is not None
        findings = once_built(self._findings)
        record = findings.record
        tokenizer = self.inputs.tokenizer
        token_count = new_tokens.token_count(model)
        origin = Origin(record, self.name if record.pretrained else None, tokenizer.stop, self.config.trust_code)
        form: ExportForm
        if not arguments.adapter:
            form = WholeModel(origin, findings.lora)
        elif findings.lora is not None:
            form = AdapterAlone(origin, findings.lora, grown=token_count > self._model_config.vocab_size)
        else:
            raise UsageError("--adapter is for a run with LoRA, and this one trained all its weights.")
        dtype = arguments.chosen_dtype(record.dtype)
        markers = {*tokenizer.stop, *record.learnt_tokens}
        Exporter(form, dtype, self.inputs, self.stored, token_count, markers).export(model, folder)

    @cached_property
    def _stored(self) -> Record:
        """What `assets` stored. It is empty for a run that starts from no folder."""
        if self.stored is None:
            return Record()
        record = Record.read(self.stored)
        if bool(record.base) != bool(self.config.model.lora_rank):
            raise UsageError(
                f"{self.stored} and this command differ in --model.lora-rank. To go on from those weights, write them "
                "with `accel-trainer export RUN --to DIR`, and give DIR as --model.name."
            )
        return record

    @cached_property
    def _commit(self) -> str | None:
        """A run keeps to the one that it began with, unless the command names another model or revision."""
        revision = self.config.model.revision
        stored = self._stored
        if self.stored is not None and stored.name in (None, self.name) and stored.revision == revision:
            return stored.commit
        if self.stored is None and revision is not None and Path(self.name).exists():
            raise UsageError(f"--model.revision is for a model on the hub, and {self.name} is a folder. Leave it out.")
        return resolve_commit("--model.name", self.name, revision)

    @property
    def _revision(self) -> str | None:
        return None if Path(self.name).exists() else self._commit or self.config.model.revision

    @cached_property
    def _model_config(self) -> TransformersConfig:
        return TransformersConfig(self.config, self._stored.config, self._revision)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.config, self.inputs, self._model_config, self._stored, self._revision)

    @property
    def _was_pretrained(self) -> bool:
        """A stored run's model may be gone by now."""
        stored = self._stored.pretrained
        return self.config.model.has_weights if stored is None else stored

    def _load(self) -> Any:
        config = self.config
        # Stored weights take the place of the pretrained ones, unless they are adapters alone.
        all_weights_are_stored = self.stored is not None and not config.model.lora_rank
        pretrained = config.model.has_weights and not all_weights_are_stored
        self._vocabulary.match(pretrained)

        model_config = copy.deepcopy(self._model_config.outer)  # Loading and growing the model change its own.
        # Always fp32: updates to 16-bit weights would be rounded away.
        options = {"dtype": torch.float32, "trust_remote_code": config.trust_code}
        with loading("--model.name", self.name) as transformers:
            loader = transformers.AutoModelForCausalLM
            if pretrained:
                return loader.from_pretrained(self.name, config=model_config, revision=self._revision, **options)
            if config.model.pretrained and self.stored is None:
                log.warning("%s holds no weights, so the model starts from its config.", self.name)
            return loader.from_config(model_config, **options)

    def _checked_digest(self, model: nn.Module) -> str:
        found = sampled_digest(model.parameters())
        if self._stored.base not in (None, found):
            raise UsageError(
                f"{self.name} no longer has the weights that these adapters were trained on. Restore them."
            )
        return found

    def _add_lora(self, model: Any, first_new_token: int | None) -> Lora:
        lora = Lora(model, self.config.model, self._vocabulary.learnt_tokens(model, first_new_token))
        if message := lora.unmatched_targets_message():
            if self.stored is None:
                raise UsageError(message)
            log.warning("%s", message)  # An earlier version let it pass, and the stored weights must still open.
        return lora

    def _enable_activation_checkpointing(self, model: Any) -> None:
        try:
            if hasattr(model, "activation_checkpointing_enable"):  # transformers has renamed it.
                model.activation_checkpointing_enable()
            else:
                model.gradient_checkpointing_enable()
        except ValueError:
            raise UsageError(f"{self.name} cannot use --activation-checkpointing. Leave it out.") from None
