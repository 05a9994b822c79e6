"""Making a transformers model: whole, or with deferred weights if it is large, sharded or to be rounded."""

import copy
import logging
import re
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch

from accel_trainer import RunMode, UsageError, deferred_weights, from_transformers, is_deferred, sampled_digest
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.hub import reading_later
from accel_trainer.tasks.lm.models.causality import fixed_randomness
from accel_trainer.tasks.lm.models.frozen import Held
from accel_trainer.tasks.lm.models.miniature import miniature_config
from accel_trainer.tasks.lm.models.probes import Behaviour, probe
from accel_trainer.tasks.lm.models.room import require_room

log = logging.getLogger(__name__)

_HAS_ANOTHER_HEAD = re.compile("For(Sequence|Token)Classification|ForQuestionAnswering|ForMultipleChoice|RewardModel")


class Builder:
    def __init__(
        self, config: LanguageModelConfig, mode: RunMode, model_config: Any, revision: str | None, is_overwritten: bool
    ) -> None:
        """`is_overwritten` says that stored weights will take the place of all that are drawn."""
        self._config = config
        self._name = config.model.name
        self._mode = mode
        self._model_config = model_config
        self._revision = revision
        self._is_drawn = not is_overwritten and not mode.machine.is_planned
        self.digest_as_packed: str | None = None  # Of a quantised model. Unpacking may round otherwise elsewhere.

    def build(self, pretrained: bool, held: Held) -> Any:
        """In evaluation mode, and in fp32, since updates to 16-bit weights would be rounded away."""
        reads_weights = pretrained and not self._mode.machine.is_planned
        self._check_for_weights(reads_weights)
        parameters = self._count_parameters()
        require_room(self._config, self._mode, parameters, held)

        def make() -> Any:
            return self._from_pretrained() if reads_weights else self._from_config(self._model_config)

        if (not self._mode.machine.defers(parameters) and held == "fp32") or (reads_weights and self._is_quantised):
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
                return probe(self._from_config(miniature_config(model)))
        return probe(model)

    def _check_for_weights(self, reads_weights: bool) -> None:
        settings = self._config.model
        if reads_weights and settings.is_a_config_alone:
            raise UsageError(f"--model.lora-rank adapts a pretrained model, and {self._name} holds no weights.")
        if settings.pretrained and not settings.has_weights and self._mode.stored is None:
            log.warning("%s holds no weights, so the model starts from its config.", self._name)

    def _count_parameters(self) -> int:
        """0 if it cannot be told without building the model."""
        with fixed_randomness(), torch.device("meta"), suppress(UsageError):
            return sum(weight.numel() for weight in self._from_config(self._model_config).parameters())
        return 0

    def _from_pretrained(self) -> Any:
        config = copy.deepcopy(self._model_config)  # Loading and growing the model change its own.
        # With `use_kernels`, the model would fetch layers from the hub as soon as it is on a GPU.
        options = self._options | {"config": config, "revision": self._revision, "use_kernels": False}
        with from_transformers("--model.name", self._name, trust_code=self._config.trust_code) as transformers:
            loader = transformers.AutoModelForCausalLM
            model, loading = loader.from_pretrained(self._name, output_loading_info=True, **options)
            if self._is_quantised:  # --model.dtype then says how its frozen weights are held.
                self.digest_as_packed = sampled_digest(model.parameters())
                model.dequantize(torch.float32).float()
        if self._mode.stored is None:
            self._require_all_weights(sorted(loading["missing_keys"]), sorted(loading["unexpected_keys"]))
        return model.eval()

    def _require_all_weights(self, missing: list[str], unused: list[str]) -> None:
        kinds = [name for name in self._model_config.architectures or () if _HAS_ANOTHER_HEAD.search(name)]
        if kinds:
            raise UsageError(
                f"--model.name {self._name} is a {kinds[0]}, whose head ({', '.join(unused[:3])}) would be lost. "
                "Name a causal language model, or train this one with `fit`."
            )
        if missing:
            instead = f" It has others, such as {', '.join(unused[:3])}." if unused else ""
            raise UsageError(
                f"--model.name {self._name} lacks {len(missing)} of the model's tensors, which would be random: "
                f"{', '.join(missing[:3])}.{instead} To train from scratch, add --model.no-pretrained."
            )
        if unused:
            log.info("%s has %d tensors that the model does not use, such as %s.", self._name, len(unused), unused[0])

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
