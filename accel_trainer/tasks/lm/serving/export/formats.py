"""What is exported: a whole transformers model, or its LoRA adapter alone."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from torch import nn

from accel_trainer import computed, read_json, replace_parameters
from accel_trainer.hf.deferred import resolve_commit, save_pretrained
from accel_trainer.tasks.lm.models.pretrained.frozen import unpack_frozen
from accel_trainer.tasks.lm.models.pretrained.lora import ADAPTER, Lora
from accel_trainer.tasks.lm.models.pretrained.model_config import ModelRecord


class ExportFormat(ABC):
    """A form in which a model is exported."""

    #: For messages, and for telling one export from another.
    name: ClassVar[str]
    #: What the hub is to load it with.
    library: ClassVar[str] = "transformers"

    #: The class whose from_pretrained loads the export, with its module.
    loader = "transformers.AutoModelForCausalLM"
    #: Whether loading runs code that came with the model.
    trust_code = False
    #: Not so for an adapter that was trained on a rounded base.
    is_the_trained_model = True
    #: The hub name or folder of the pretrained model that the run began from, and its commit.
    base_name: str | None = None
    base_commit: str | None = None

    @property
    def has_a_local_base(self) -> bool:
        return self.base_name is not None and Path(self.base_name).is_absolute()  # As a run stores local paths.

    def remove_local_paths(self, folder: Path) -> None:  # noqa: B027
        """Remove local paths from what `save` wrote, once that has been loaded again."""

    @abstractmethod
    def convert(self, model: nn.Module) -> Any:
        """The run's model as the object that is saved, which shares its tensors."""

    def saved_weights(self, converted: nn.Module) -> list[nn.Parameter]:
        return list(converted.parameters())

    @abstractmethod
    def save(self, converted: Any, folder: Path) -> None:
        """Write all but the tokenizer and the card."""


class Origin(NamedTuple):
    """What a run's model came from."""

    record: ModelRecord
    base_name: str | None  # None if it was trained from scratch.
    end_tokens: Collection[int]  # The tokenizer's, with the markers that end a turn.
    trust_code: bool


class _TransformersFormat(ExportFormat):
    def __init__(self, origin: Origin) -> None:
        self.base_name = origin.base_name
        self.base_commit = origin.record.base_commit
        self.trust_code = origin.trust_code
        self._generation = _ending_at(origin.end_tokens, origin.record)

    def _save_generation_config(self, folder: Path) -> None:
        """Write the settings for generating as they came: transformers loads some that it will not save."""
        (folder / "generation_config.json").write_text(json.dumps(self._generation, indent=2) + "\n")


class WholeModel(_TransformersFormat):
    name = "model"

    def __init__(self, origin: Origin, lora: Lora | None) -> None:
        super().__init__(origin)
        self._lora = lora

    def convert(self, model: nn.Module) -> Any:
        unpack_frozen(model)
        return model if self._lora is None else self._lora.merged()

    def save(self, converted: Any, folder: Path) -> None:
        converted.generation_config = type(converted.generation_config)()
        save_pretrained(converted, folder)
        self._save_generation_config(folder)


class AdapterAlone(_TransformersFormat):
    name = "adapter"
    library = "peft"

    def __init__(self, origin: Origin, lora: Lora, grown: bool) -> None:
        """`grown` says that the model has more rows than its base."""
        super().__init__(origin)
        self._lora = lora
        assert self.base_name is not None
        is_not_the_latest = self.base_commit not in (None, resolve_commit("--model.name", self.base_name, None))
        # transformers alone would take the latest base model, as it is, and leave out DoRA's magnitudes.
        if grown or is_not_the_latest or lora.config.dora:
            self.loader = "peft.AutoPeftModelForCausalLM"

    def convert(self, model: nn.Module) -> Any:
        converted = self._lora.as_peft_adapter()
        converted.peft_config[ADAPTER].revision = self.base_commit
        return converted

    def saved_weights(self, converted: nn.Module) -> list[nn.Parameter]:
        return [weight for weight in converted.parameters() if weight.requires_grad]

    def save(self, converted: Any, folder: Path) -> None:
        replace_parameters(converted, lambda weight: computed(weight) if weight.requires_grad else weight)
        converted.save_pretrained(folder, save_embedding_layers=False)  # What trained in them is in the adapter.
        self._save_generation_config(folder)

    def remove_local_paths(self, folder: Path) -> None:
        """The folder's last name will not do in its place, since a loader would look that up on the hub."""
        if self.has_a_local_base:
            config = read_json(folder / "adapter_config.json") | {"base_model_name_or_path": None}
            (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")


def _ending_at(end_tokens: Collection[int], record: ModelRecord) -> dict[str, Any]:
    """The settings for generating, with `end_tokens` beside their own."""
    further = sorted(set(end_tokens) - set(record.end_tokens))
    if not further:
        return record.generation
    # With that mark, transformers may make the settings again from the model's config.
    settings = {key: value for key, value in record.generation.items() if key != "_from_model_config"}
    return settings | {"eos_token_id": record.end_tokens + further}
