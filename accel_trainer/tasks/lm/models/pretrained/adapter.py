"""The adapter of a transformers model: loading it, and keeping and exporting it."""

import json
import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from accel_trainer import UsageError, sampled_digest
from accel_trainer.hf.attention import ReadyMasks
from accel_trainer.tasks.lm.data.packing import TextBatch
from accel_trainer.tasks.lm.generation.decoding import Decoding, TransformersDecoding, can_pick_logits
from accel_trainer.tasks.lm.generation.shared_prompts import SharedPromptDecoding
from accel_trainer.tasks.lm.migrate import has_packing_state
from accel_trainer.tasks.lm.models import causality
from accel_trainer.tasks.lm.models.adapter import (
    LONG_CONTEXT,
    ModelAdapter,
    ModelLosses,
    once_built,
    packing_arguments,
)
from accel_trainer.tasks.lm.models.attention import SharedPromptAttention, quickest_attention
from accel_trainer.tasks.lm.models.fused_head.loss import Score
from accel_trainer.tasks.lm.models.pretrained import vocabulary
from accel_trainer.tasks.lm.models.pretrained.builder import Builder
from accel_trainer.tasks.lm.models.pretrained.frozen import Held, hold_frozen, unpack_frozen
from accel_trainer.tasks.lm.models.pretrained.fused_forward import accept_targets
from accel_trainer.tasks.lm.models.pretrained.lora import Lora, in_the_form_of, lora_scale
from accel_trainer.tasks.lm.models.pretrained.model_config import ModelRecord, TransformersConfig, copy_table_settings
from accel_trainer.tasks.lm.models.pretrained.origin import WeightsOrigin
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

    behaviour: Behaviour
    flops: Flops
    lora: Lora | None
    record: ModelRecord


class TransformersAdapter(ModelAdapter):
    """The module that it builds is transformers' own, so that stored weights load into the plain model."""

    text_context = LONG_CONTEXT
    _built: _Built | None = None
    _will_be_trained = True  # Not if it only opens an earlier stage's weights.

    @property
    def name(self) -> str:
        return self.config.model.name

    def tokenizer_name(self) -> str | None:
        peft = self._origin.peft
        if peft is not None:
            return self.name if peft.has_tokenizer else self._origin.adapters_base
        return "bpe" if lacks_a_tokenizer(self.config, self.inputs.mode) else self.name

    @property
    def first_adapter(self) -> str | None:
        return self._origin.adapter_digest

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
        origin = self._origin
        pretrained = config.model.has_weights and not origin.has_all_weights_stored
        self._vocabulary.match(pretrained)
        held = held or self._held

        # Only a new stage's further characters and adapters would keep values that were drawn.
        draws_some = not mode.resuming and (self.inputs.tokenizer.kind != "subword" or bool(config.model.lora_rank))
        is_overwritten = origin.has_all_weights_stored and not draws_some
        merged = origin.peft if origin.merges_adapter else None
        builder = Builder(origin.base_config, mode, model_config.outer, is_overwritten, merged)
        model = builder.build(pretrained, held, self._will_be_trained)
        behaviour = builder.behaviour_of(model)
        self._check_behaviour(behaviour)

        base_digest = None
        if config.model.lora_rank and not origin.stores_base and not mode.machine.is_planned:
            base_digest = self._checked_digest(builder.digest_as_packed or sampled_digest(model.parameters()))
        with builder.adding_to(model):
            first_new_token = self._vocabulary.add_new_tokens(model)
            lora = self._add_lora(model, first_new_token) if config.model.lora_rank else None
        if not config.model.lora_rank:  # The stored weights are then all there is, and the config must fit them.
            model_config.text.vocab_size = model.config.get_text_config().vocab_size
        if merged is not None:
            copy_table_settings(model.config, model_config.outer, with_size=False)
        accept_targets(model, behaviour.softcap, model_config.has_router, lora, self._ready_masks(behaviour))

        record = ModelRecord(
            config=model_config.to_dict(),
            generation=self._stored.generation or json.loads(model.generation_config.to_json_string()),
            base=base_digest,
            name=self.name,
            revision=config.model.revision,
            commit=origin.commit,
            pretrained=self._was_pretrained,
            dtype=model_config.dtype if self.stored is None and config.model.has_weights else self._stored.dtype,
            token_limit=vocabulary.token_count(model) if self._was_pretrained else None,
            first_new_token=first_new_token,
            learnt_tokens=[] if lora is None else lora.token_rows.tokens,
            held=held,
            stores_base=origin.stores_base,
            adapter_digest=origin.adapter_digest,
            adapters_base=origin.adapters_base,
            adapters_base_commit=origin.base_commit if origin.adapters_base else None,
            merges_adapter=origin.merges_adapter,
        )
        head = model.get_output_embeddings()
        flops = Flops.of(model, head, model_config.attention_width, model_config.active_experts)
        hold_frozen(model, held, mode.machine.precision)
        self._say_what_it_begins_from()
        self._built = _Built(behaviour, flops, lora, record)
        return model

    def losses(self, model: nn.Module, batch: TextBatch) -> ModelLosses:
        output = model(batch["input_ids"], targets=batch["targets"], **packing_arguments(batch))
        return ModelLosses(output["loss"], output.get("router_loss"))

    def scores(self, model: nn.Module, batch: TextBatch, score: Score) -> Tensor:
        attend = SharedPromptAttention(batch["shared_prompts"]) if "shared_prompts" in batch else None
        options = {"score": score, "attend": attend, **packing_arguments(batch)}
        return model(batch["input_ids"], targets=batch["targets"], **options)["scores"]

    def may_share_prompts(self, length: int) -> bool:
        """Whether the model takes our attention. A mixture of experts would take its mask for padding."""
        settings = self._model_config
        takes_our_attention = once_built(self._built).behaviour.takes_packed_attention and not settings.has_router
        return self.config.data.pack and takes_our_attention and length <= settings.plain_attention_length

    def cache_bytes_per_token(self) -> int:
        """Keys are in fp32, and values in 16 bits."""
        return (4 + 2) * self._model_config.key_width

    @property
    def is_the_start_without_adapters(self) -> bool:
        """Whether switching the adapters off gives the model that the run began as."""
        lora = once_built(self._built).lora
        if lora is None or self.config.init_from or (self.first_adapter and not self._origin.merges_adapter):
            return False
        return not self.config.model.trained_modules and not lora.token_rows.tokens

    def lossless_form(self) -> Held:
        """The smallest form in which this machine can hold the pretrained weights, all frozen, as they are."""
        machine = self.inputs.mode.machine
        is_as_published = self.stored is None and self._origin.peft is None
        uses_bf16 = machine.has_fast_bf16 or machine.may_train_in_bf16
        return "bf16" if is_as_published and uses_bf16 and self._model_config.dtype == "bfloat16" else "fp32"

    def decoding(self, model: nn.Module, context: int, length: int) -> Decoding:
        plain_context = min(context, self._model_config.plain_attention_length)
        takes_our_attention = once_built(self._built).behaviour.takes_packed_attention and can_pick_logits(model)
        if takes_our_attention and length <= plain_context:
            return SharedPromptDecoding(model, plain_context)
        return TransformersDecoding(model, context)

    def extend_weights(self, model: nn.Module, weights: dict[str, Tensor], earlier_size: int) -> None:
        if self._origin.merges_earlier:
            plain = self._earlier_as_a_plain_model(weights, earlier_size)
            weights.clear()
            weights |= in_the_form_of(model, plain)
            return
        if self.inputs.tokenizer.kind != "subword":
            super().extend_weights(model, weights, earlier_size)
            return
        self._vocabulary.extend_weights(model, weights)
        if lora := once_built(self._built).lora:
            lora.token_rows.extend_stored_weights(weights, self._stored.learnt_tokens)
            if self._origin.is_a_new_stage:
                weights |= lora.begin_as(weights, lora_scale(self._origin.earlier))

    def _earlier_as_a_plain_model(self, weights: dict[str, Tensor], earlier_size: int) -> Any:
        earlier = TransformersAdapter(replace(self.config, model=self._origin.earlier), self.stored, self.inputs)
        earlier._will_be_trained = False
        model = earlier.build()
        earlier.extend_weights(model, weights, earlier_size)
        model.load_state_dict(weights)
        unpack_frozen(model)
        lora = once_built(earlier._built).lora
        return model if lora is None else lora.merged()

    def may_pack(self) -> bool:
        return self.config.data.pack and once_built(self._built).behaviour.keeps_examples_apart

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
        if arguments.adapter and (self._stored.stores_base or self._stored.merges_adapter):
            raise UsageError(
                "--adapter: these adapters were trained on an earlier stage's weights or a merged adapter, and would "
                "be wrong on the published model. Leave --adapter out, to write the whole model."
            )
        is_the_trained_model = True
        if arguments.adapter and self._held != "fp32":
            model, is_the_trained_model = self._on_the_unrounded_base(model)
        built = once_built(self._built)
        record = built.record
        tokenizer = self.inputs.tokenizer
        token_count = vocabulary.token_count(model)
        base_name = self._origin.base_config.model.name if record.pretrained else None
        origin = Origin(record, base_name, tokenizer.stop, self.config.trust_code)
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
    def _origin(self) -> WeightsOrigin:
        return WeightsOrigin(self.config, self.stored, self.inputs.mode)

    @property
    def _stored(self) -> ModelRecord:
        return self._origin.record

    @cached_property
    def _model_config(self) -> TransformersConfig:
        model_config = TransformersConfig(self._origin.base_config, self._stored.config)
        if self.stored is None and (peft := self._origin.peft):
            model_config.text.vocab_size = peft.rows_on_a_base_with(model_config.vocab_size)
        return model_config

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._origin.base_config, self.inputs, self._model_config, self._stored)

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
        if self.stored is not None and not self._origin.merges_earlier:
            return self._stored.held
        # DoRA divides by the weights' norms, and 16 bits may not hold what has been merged into them.
        if model.dora or self._origin.merges_earlier or self._origin.merges_adapter:
            return "fp32"
        machine = self.inputs.mode.machine
        loses_nothing = self._model_config.dtype == "bfloat16" and not self.inputs.tokenizer.new_ids
        would_help = machine.shards > 1 or (machine.may_train_in_bf16 and self.inputs.mode.training)
        return "bf16" if machine.has_fast_bf16 or (would_help and loses_nothing) else "fp32"

    def _say_what_it_begins_from(self) -> None:
        origin = self._origin
        if not self.inputs.mode.is_a_new_run or not self._will_be_trained:
            return
        if origin.merges_earlier and origin.stores_base:
            log.info("The earlier stage's weights become the frozen ones, so each checkpoint holds them too.")
        if (origin.merges_earlier or (origin.merges_adapter and self.stored is None)) and self._held != "fp32":
            log.warning("--model.dtype %s may round away much of what was learnt before this run.", self._held)
        if self.stored is None and origin.peft is not None:
            how = "is merged into" if origin.merges_adapter else "goes on training, under this run's flags, on"
            log.info("The adapter %s %s. Its own settings are %s.", how, origin.adapters_base, origin.peft.as_flags())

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
        if settings.plain_attention_length < self.inputs.context:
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
        origin = self._origin
        learnt_tokens = self._vocabulary.learnt_tokens(model, first_new_token, has_values=not origin.stores_base)
        lora = Lora(model, self.config.model, learnt_tokens, origin.stores_base)
        if message := lora.unmatched_targets_message():
            if self.stored is None or origin.merges_earlier:
                raise UsageError(message)
            log.warning("%s", message)  # Stored weights open as they were trained.
        if origin.peft is not None and not origin.merges_adapter and not self.inputs.mode.machine.is_planned:
            lora.take_over(origin.peft.name, origin.peft.lora_weights(), origin.peft.scale)
        return lora
