"""Where a transformers model's weights come from: a pretrained model, a peft adapter on one, or an earlier stage."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from accel_trainer import RunMode, UsageError, read_json, sampled_digest
from accel_trainer.hf.deferred import resolve_commit
from accel_trainer.tasks.lm.config import DecoderConfig, LanguageModelConfig
from accel_trainer.tasks.lm.models.pretrained.model_config import ModelRecord
from accel_trainer.tasks.lm.models.pretrained.peft_adapter import PeftAdapter


class WeightsOrigin:
    def __init__(self, config: LanguageModelConfig, stored: Path | None, mode: RunMode) -> None:
        """`stored` is the folder of the run's own weights, or of an earlier stage's."""
        self._config = config
        self._model = config.model
        self._stored = stored
        self.is_a_new_stage = stored is not None and mode.is_a_new_run

    @cached_property
    def record(self) -> ModelRecord:
        """What was stored. It is empty for a run that starts from no folder."""
        if self._stored is None:
            return ModelRecord()
        record = ModelRecord.read(self._stored)
        had_lora = bool(record.base) or record.stores_base
        if had_lora != bool(self._model.lora_rank) and not self.is_a_new_stage:
            raise UsageError(
                f"{self._stored} and this command differ in --model.lora-rank. To go on from those weights in "
                "another way, give them as --init-from, with a new --out."
            )
        return record

    # --model.name

    @cached_property
    def commit(self) -> str | None:
        """The hub commit. A run keeps to the one that it began with, unless it is given another model or revision."""
        name = self._model.name
        revision = self._model.revision
        if self._stored is not None and self.record.name in (None, name) and self.record.revision == revision:
            return self.record.commit
        if self._stored is None and revision is not None and Path(name).exists():
            raise UsageError(f"--model.revision is for a model on the hub, and {name} is a folder. Leave it out.")
        return resolve_commit("--model.name", name, revision)

    @property
    def _revision(self) -> str | None:
        return None if Path(self._model.name).exists() else self.commit or self._model.revision

    @cached_property
    def peft(self) -> PeftAdapter | None:
        """The adapter that --model.name names, if it does and if what is stored cannot do without it."""
        is_in_the_frozen_weights = self.record.merges_adapter and not self.has_all_weights_stored
        if self._stored is not None and not is_in_the_frozen_weights:
            return None
        adapter = PeftAdapter.at(self._model.name, self._revision)
        if adapter is None and self._model.base is not None:
            raise UsageError(f"--model.base is for an adapter, and {self._model.name} is a whole model. Leave it out.")
        return adapter

    @cached_property
    def adapter_digest(self) -> str | None:
        if self._stored is not None or self.peft is None:
            return self.record.adapter_digest
        return sampled_digest(weight for _, weight in sorted(self.peft.weights.items()))

    @cached_property
    def merges_adapter(self) -> bool:
        """Whether that adapter becomes part of the model's weights, and not the start of the run's own adapters."""
        if self._stored is not None:
            return self.record.merges_adapter
        return self.peft is not None and not self.peft.fits_into(self._model)

    @cached_property
    def adapters_base(self) -> str | None:
        if self.record.adapters_base is not None:
            return self._model.base or self.record.adapters_base
        return None if self.peft is None else self.peft.base_name(self._config)

    # The whole model: that of --model.name, or the base of the adapter there

    @cached_property
    def base_commit(self) -> str | None:
        if self.adapters_base is None:
            return self.commit
        if self.adapters_base == self.record.adapters_base:
            return self.record.adapters_base_commit
        revision = None if self.peft is None or self._model.base else self.peft.settings.get("revision")
        return resolve_commit("--model.base", self.adapters_base, revision)

    @cached_property
    def base_config(self) -> LanguageModelConfig:
        """The settings, with the whole model's name and the revision at which it is read."""
        if self.adapters_base is None:
            return replace(self._config, model=replace(self._model, revision=self._revision))
        return replace(self._config, model=replace(self._model, name=self.adapters_base, revision=self.base_commit))

    # An earlier stage

    @cached_property
    def earlier(self) -> DecoderConfig:
        """The --model flags of the stored weights."""
        assert self._stored is not None
        flags = DecoderConfig.of(read_json(self._stored / "config.json")["model"])
        return replace(flags, name=self._model.name, base=self._model.base)

    @cached_property
    def merges_earlier(self) -> bool:
        """Whether a new stage's weights have another form, so that the earlier ones are made a plain model first."""
        if not self.is_a_new_stage:
            return False
        is_held_otherwise = self.record.stores_base and self._model.dtype not in ("auto", self.record.held)
        return is_held_otherwise or not self._model.can_go_on_from(self.earlier)

    @property
    def stores_base(self) -> bool:
        """Whether LoRA's frozen weights are found nowhere else for certain, and so are stored with the run."""
        return bool(self._model.lora_rank) and (self.merges_earlier or self.record.stores_base)

    @property
    def has_all_weights_stored(self) -> bool:
        return self._stored is not None and (not self._model.lora_rank or self.stores_base)
