"""Making a transformers model: whole, or with deferred weights if it is large, sharded or to be rounded."""

import copy
import logging
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import nn

from accel_trainer import (
    RunMode,
    UsageError,
    blocks_of,
    deferred_weights,
    from_transformers,
    is_deferred,
    sampled_digest,
)
from accel_trainer.hf.deferred import reading_later
from accel_trainer.hf.loading import require_all_weights
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.models.causality import fixed_randomness
from accel_trainer.tasks.lm.models.pretrained.frozen import Held
from accel_trainer.tasks.lm.models.pretrained.model_config import copy_table_settings
from accel_trainer.tasks.lm.models.pretrained.peft_adapter import PeftAdapter
from accel_trainer.tasks.lm.models.pretrained.probes import Behaviour, probe
from accel_trainer.tasks.lm.models.size import require_room

log = logging.getLogger(__name__)


MINIATURE_VOCABULARY = 256
MINIATURE_MLP_WIDTH = 64
MLP_SETTINGS = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size", "ffn_dim", "n_inner")
TOKEN_SETTINGS = ("pad_token_id", "bos_token_id", "eos_token_id")

_HAS_ANOTHER_HEAD = re.compile("For(Sequence|Token)Classification|ForQuestionAnswering|ForMultipleChoice|RewardModel")


class Builder:
    def __init__(
        self,
        config: LanguageModelConfig,
        mode: RunMode,
        model_config: Any,
        is_overwritten: bool,
        adapter: PeftAdapter | None,
    ) -> None:
        """`is_overwritten` says that stored weights will take the place of all that are drawn.

        Any `adapter` is merged into the pretrained weights.
        """
        self._config = config
        self._name = config.model.name
        self._mode = mode
        self._model_config = model_config
        self._revision = config.model.revision
        self._adapter = adapter
        self._is_drawn = not is_overwritten and not mode.machine.is_planned
        self.digest_as_packed: str | None = None  # Of a quantised model. Unpacking may round otherwise elsewhere.

    def build(self, pretrained: bool, held: Held, needs_room: bool) -> Any:
        """The model, in evaluation mode, and in fp32, since updates to 16-bit weights would be rounded away."""
        reads_weights = pretrained and not self._mode.machine.is_planned
        self._check_for_weights(reads_weights)
        parameters = self._count_parameters()
        if needs_room:
            require_room(self._config, self._mode, parameters, held)

        def make() -> Any:
            return self._from_pretrained() if reads_weights else self._from_config(self._model_config)

        must_be_whole = reads_weights and (self._is_quantised or self._adapter is not None)
        if must_be_whole or (not self._mode.machine.defers(parameters) and held == "fp32"):
            return make()
        generator_state = torch.get_rng_state()
        try:
            with reading_later() if reads_weights else deferred_weights(self._is_drawn):
                model = make()
            reason = "its weights are not in safetensors files"
        except UsageError as error:
            if self._mode.machine.is_planned:
                raise
            torch.set_rng_state(generator_state)
            model = make()  # If the fault is the model's, it shows again here.
            reason = str(error)
        if not is_deferred(model):
            log.warning("Each process builds all of %s in fp32, and only then cuts it down: %s.", self._name, reason)
        return model

    def adding_to(self, model: Any) -> AbstractContextManager[None]:
        """Within this, new weights are deferred if the model's are."""
        return deferred_weights(self._is_drawn) if is_deferred(model) else nullcontext()

    def behaviour_of(self, model: Any) -> Behaviour:
        """Each call of a deferred model would read all its weights, so a miniature is tried first."""
        if is_deferred(model):
            with fixed_randomness(), suppress(Exception):  # Not every config can be cut down.
                return probe(self._from_config(_miniature_config(model)))
        return probe(model)

    def _check_for_weights(self, reads_weights: bool) -> None:
        settings = self._config.model
        if reads_weights and settings.is_a_config_alone:
            raise UsageError(f"--model.lora-rank adapts a pretrained model, and {self._name} holds no weights.")
        if settings.pretrained and not settings.has_weights and self._mode.stored is None:
            log.warning("%s holds no weights, so the model starts from its config.", self._name)

    def _count_parameters(self) -> int:
        """The number of parameters, or 0 if it cannot be told without building the model."""
        with fixed_randomness(), torch.device("meta"), suppress(UsageError):
            return sum(weight.numel() for weight in self._from_config(self._model_config).parameters())
        return 0

    def _from_pretrained(self) -> Any:
        config = copy.deepcopy(self._model_config)  # Loading and growing the model change its own.
        # With `use_kernels`, the model would fetch layers from the hub as soon as it is on a GPU.
        options = self._options | {"config": config, "revision": self._revision, "use_kernels": False}
        with from_transformers("--model.name", self._name, trust_code=self._config.trust_code) as transformers:
            if self._adapter is not None:
                asked = {"revision": self._revision, "trust_remote_code": self._config.trust_code}
                copy_table_settings(
                    transformers.AutoConfig.from_pretrained(self._name, **asked), config, with_size=True
                )
            loader = transformers.AutoModelForCausalLM
            model, loading = loader.from_pretrained(self._name, output_loading_info=True, **options)
            if self._is_quantised:  # --model.dtype then says how its frozen weights are held.
                self.digest_as_packed = sampled_digest(model.parameters())
                model.dequantize(torch.float32).float()
        if self._mode.stored is None:
            self._require_all_weights(loading)
        if self._adapter is not None:
            with fixed_randomness():
                model = self._adapter.merged_into(model)
        return model.eval()

    def _require_all_weights(self, loading: Mapping[str, Any]) -> None:
        unused = sorted(loading["unexpected_keys"])
        kinds = [name for name in self._model_config.architectures or () if _HAS_ANOTHER_HEAD.search(name)]
        if kinds:
            raise UsageError(
                f"--model.name {self._name} is a {kinds[0]}, whose head ({', '.join(unused[:3])}) would be lost. "
                "Name a causal language model, or train this one with `fit`."
            )
        require_all_weights(self._name, loading)

    @property
    def _is_quantised(self) -> bool:
        return getattr(self._model_config, "quantization_config", None) is not None

    def _from_config(self, config: Any) -> Any:
        with from_transformers("--model.name", self._name, trust_code=self._config.trust_code) as transformers:
            config = copy.deepcopy(config)
            vars(config).pop("quantization_config", None)
            return transformers.AutoModelForCausalLM.from_config(config, **self._options).eval()

    @property
    def _options(self) -> dict[str, Any]:
        return {"dtype": torch.float32, "trust_remote_code": self._config.trust_code}


def _miniature_config(model: Any) -> Any:
    """The config of a small model that behaves as this one does, for the probes.

    It has the first layers, up to one of each kind. Attention keeps its sizes, which depend on each other.
    """
    config = copy.deepcopy(model.config)
    text = config.get_text_config()
    layers = text.num_hidden_layers
    kept = _layers_with_each_kind(model, text)
    for name, value in list(vars(text).items()):
        if isinstance(value, list) and len(value) == layers:
            setattr(text, name, value[:kept])
        elif name in MLP_SETTINGS and isinstance(value, int):
            setattr(text, name, min(value, MINIATURE_MLP_WIDTH))
        elif name in TOKEN_SETTINGS and value is not None:
            setattr(text, name, 0)
    text.num_hidden_layers = kept
    text.vocab_size = min(text.vocab_size, MINIATURE_VOCABULARY)
    return config


def _layers_with_each_kind(model: Any, text_config: Any) -> int:
    layers = text_config.num_hidden_layers
    blocks = list(blocks_of(model.get_decoder()))
    if len(blocks) != layers:
        return layers
    layer_types = getattr(text_config, "layer_types", None) or [None] * layers
    kinds = [(layer_type, _classes_in(block)) for layer_type, block in zip(layer_types, blocks, strict=True)]
    return 1 + max(kinds.index(kind) for kind in kinds)


def _classes_in(block: nn.Module) -> frozenset[type]:
    return frozenset(type(module) for module in block.modules())
