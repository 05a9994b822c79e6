"""The adapter of a transformers model: loading it, and keeping and exporting it."""

import json
import logging
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from accel_trainer import UsageError, sampled_digest
from accel_trainer.hf.attention import ReadyMasks
from accel_trainer.hf.deferred import resolve_commit
from accel_trainer.tasks.lm.data.packing import TextBatch
from accel_trainer.tasks.lm.migrate import has_packing_state
from accel_trainer.tasks.lm.models import causality
from accel_trainer.tasks.lm.models.adapter import (
    LONG_CONTEXT,
    ModelAdapter,
    ModelLosses,
    once_built,
    packing_arguments,
)
from accel_trainer.tasks.lm.models.attention import quickest_attention
from accel_trainer.tasks.lm.models.kv_cache import Decoding, TransformersDecoding
from accel_trainer.tasks.lm.models.pretrained import vocabulary
from accel_trainer.tasks.lm.models.pretrained.builder import Builder
from accel_trainer.tasks.lm.models.pretrained.frozen import Held, hold_frozen
from accel_trainer.tasks.lm.models.pretrained.fused_forward import accept_targets
from accel_trainer.tasks.lm.models.pretrained.lora import Lora
from accel_trainer.tasks.lm.models.pretrained.model_config import ModelRecord, TransformersConfig
from accel_trainer.tasks.lm.models.pretrained.probes import Behaviour
from accel_trainer.tasks.lm.models.pretrained.vocabulary import Vocabulary, lacks_a_tokenizer
from accel_trainer.tasks.lm.models.size import Flops
from accel_trainer.tasks.lm.serving.export import check
from accel_trainer.tasks.lm.serving.export.arguments import parse_export_arguments
from accel_trainer.tasks.lm.serving.export.exporter import Exporter
from accel_trainer.tasks.lm.serving.export.formats import AdapterAlone, ExportFormat, Origin, WholeModel

log = logging.getLogger(__name__)

CAUSAL_REMEDY = 'Name a causal model. An encoder such as BERT becomes one with "is_decoder": true in its config.json.'


@dataclass(frozen=True)
class _Built:
    """What only the built model can tell."""

    keeps_examples_apart: bool
    flops: Flops
    lora: Lora | None
    record: ModelRecord


class TransformersAdapter(ModelAdapter):
    """The module that it builds is transformers' own, so that stored weights load into the plain model."""

    text_context = LONG_CONTEXT
    _built: _Built | None = None

    @property
    def name(self) -> str:
        return self.config.model.name

    def tokenizer_name(self) -> str | None:
        return "bpe" if lacks_a_tokenizer(self.config, self.inputs.mode) else self.name

    def max_positions(self) -> int | None:
        return self._model_config.max_positions

    def token_limit(self) -> int | None:
        if self.stored is not None:
            return self._stored.token_limit
        return self._model_config.vocab_size if self.config.model.has_weights else None

    def build(self, held: Held | None = None) -> nn.Module:
        """`held` overrules the run's own way of holding frozen weights."""
        config = self.config
        model_config = self._model_config
        mode = self.inputs.mode
        # Stored weights take the place of the pretrained ones, unless they are adapters alone.
        all_weights_are_stored = self.stored is not None and not config.model.lora_rank
        pretrained = config.model.has_weights and not all_weights_are_stored
        self._vocabulary.match(pretrained)
        held = held or self._held

        # Only a new stage's further characters would keep values that were drawn.
        is_overwritten = all_weights_are_stored and (mode.resuming or self.inputs.tokenizer.kind == "subword")
        builder = Builder(config, mode, model_config.outer, self._revision, is_overwritten)
        model = builder.build(pretrained, held)
        behaviour = builder.behaviour_of(model)
        self._check_behaviour(behaviour)

        base_digest = None
        if config.model.lora_rank and not mode.machine.is_planned:
            base_digest = self._checked_digest(builder.digest_as_packed or sampled_digest(model.parameters()))
        with builder.adding_to(model):
            first_new_token = self._vocabulary.add_new_tokens(model)
            lora = self._add_lora(model, first_new_token) if config.model.lora_rank else None
        if not config.model.lora_rank:  # The stored weights are then all there is, and the config must fit them.
            model_config.text.vocab_size = model.config.get_text_config().vocab_size
        accept_targets(model, behaviour.softcap, model_config.has_router, lora, self._ready_masks(behaviour))

        record = ModelRecord(
            config=model_config.to_dict(),
            generation=self._stored.generation or json.loads(model.generation_config.to_json_string()),
            base=base_digest,
            name=self.name,
            revision=config.model.revision,
            commit=self._commit,
            pretrained=self._was_pretrained,
            dtype=model_config.dtype if self.stored is None and config.model.has_weights else self._stored.dtype,
            token_limit=vocabulary.token_count(model) if self._was_pretrained else None,
            first_new_token=first_new_token,
            learnt_tokens=[] if lora is None else lora.token_rows.tokens,
            held=held,
        )
        head = model.get_output_embeddings()
        flops = Flops.of(model, head, model_config.attention_width, model_config.active_experts)
        hold_frozen(model, held, mode.machine.precision)
        self._built = _Built(behaviour.keeps_examples_apart, flops, lora, record)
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
        if lora := once_built(self._built).lora:
            lora.token_rows.extend_stored_weights(weights, self._stored.learnt_tokens)

    def may_pack(self) -> bool:
        return self.config.data.pack and once_built(self._built).keeps_examples_apart

    def compiles_by_block(self) -> bool:
        return True

    def settled_flags(self) -> dict[str, Any]:
        return {"dtype": self._held}

    def router_weight(self) -> float:
        return self._model_config.router_weight

    def flops(self, batch: TextBatch) -> float:
        return once_built(self._built).flops.for_batch(batch)

    def end_tokens(self) -> Collection[int]:
        return once_built(self._built).record.end_tokens

    def assets(self) -> dict[str, bytes]:
        return once_built(self._built).record.files()

    def export(self, model: nn.Module, folder: Path, argv: list[str]) -> None:
        arguments = parse_export_arguments(argv, has_lora=bool(self.config.model.lora_rank))
        assert self.stored is not None
        is_the_trained_model = True
        if arguments.adapter and self._held != "fp32":
            model, is_the_trained_model = self._on_the_unrounded_base(model)
        built = once_built(self._built)
        record = built.record
        tokenizer = self.inputs.tokenizer
        token_count = vocabulary.token_count(model)
        origin = Origin(record, self.name if record.pretrained else None, tokenizer.stop, self.config.trust_code)
        form: ExportFormat
        if arguments.adapter:
            form = AdapterAlone(origin, once_built(built.lora), grown=token_count > self._model_config.vocab_size)
        else:
            form = WholeModel(origin, built.lora)
        form.is_the_trained_model = is_the_trained_model
        markers = {*tokenizer.stop, *record.learnt_tokens}
        Exporter(form, arguments, record.dtype, self.inputs, self.stored, token_count, markers).export(model, folder)

    def _on_the_unrounded_base(self, model: nn.Module) -> tuple[nn.Module, bool]:
        """The model as whoever loads the adapter gets it, and whether that is the one that was trained."""
        unrounded = self.build(held="fp32")
        unrounded.load_state_dict(model.state_dict())
        tokens = check.trial_tokens(self.inputs.tokenizer, (), vocabulary.token_count(model), self.inputs.context)
        difference = check.Difference.between(check.logits_of(unrounded, tokens), check.logits_of(model, tokens))
        is_the_same = difference.share <= check.TOLERANCES["fp32"]
        if not is_the_same:
            log.warning(
                "The adapter was trained on a base model in %s. On the base as it is published, its logits differ by "
                "%.2g on average. Without --adapter, the export is the model that was trained.",
                self._held,
                difference.mean,
            )
        return unrounded, is_the_same

    @cached_property
    def _stored(self) -> ModelRecord:
        """What `assets` stored. It is empty for a run that starts from no folder."""
        if self.stored is None:
            return ModelRecord()
        record = ModelRecord.read(self.stored)
        if bool(record.base) != bool(self.config.model.lora_rank):
            raise UsageError(
                f"{self.stored} and this command differ in --model.lora-rank. To go on from those weights, write them "
                "with `accel-trainer export RUN --to DIR`, and give DIR as --model.name."
            )
        return record

    @cached_property
    def _commit(self) -> str | None:
        """The hub commit. A run keeps to the one that it began with, unless it is given another model or revision."""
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

    @cached_property
    def _held(self) -> Held:
        model = self.config.model
        if not model.lora_rank:
            return "fp32"
        if model.dtype != "auto":
            return model.dtype
        if self.stored is not None:
            return self._stored.held
        machine = self.inputs.mode.machine
        loses_nothing = self._model_config.dtype == "bfloat16" and not self.inputs.tokenizer.new_ids
        would_help = machine.shards > 1 or (machine.may_train_in_bf16 and self.inputs.mode.training)
        return "bf16" if machine.has_fast_bf16 or (would_help and loses_nothing) else "fp32"

    def _check_behaviour(self, behaviour: Behaviour) -> None:
        causality.require_causal(behaviour.causality, self.name, CAUSAL_REMEDY, self.inputs.mode)
        if behaviour.softcap is None:
            log.warning("%s has an output layer that the fused loss cannot serve, so all logits are held.", self.name)
        if self.config.data.pack and not behaviour.keeps_examples_apart and self.inputs.data_kind != "text":
            log.info("%s cannot keep the examples in a row apart, so they are padded.", self.name)

    def _ready_masks(self, behaviour: Behaviour) -> ReadyMasks | None:
        """The probe's rows are too short to show a sliding window. A router's loss takes the mask for padding."""
        settings = self._model_config
        if not behaviour.takes_ready_masks or settings.has_router:
            return None
        if not settings.attends_to_all_before(self.inputs.context):
            return None
        may_skip_blocks = behaviour.takes_packed_attention and not settings.has_attention_dropout
        return ReadyMasks(partial(quickest_attention, head_width=settings.head_width) if may_skip_blocks else None)

    def _checked_digest(self, found: str) -> str:
        if self.stored and self._stored.base != found and not has_packing_state(self.stored):
            raise UsageError(
                f"{self.name} no longer has the weights that these adapters were trained on. Restore them."
            )
        return found

    def _add_lora(self, model: Any, first_new_token: int | None) -> Lora:
        lora = Lora(model, self.config.model, self._vocabulary.learnt_tokens(model, first_new_token))
        if message := lora.unmatched_targets_message():
            if self.stored is None:
                raise UsageError(message)
            log.warning("%s", message)  # Stored weights open as they were trained.
        return lora
