"""A form in which a model is exported."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from torch import nn


class ExportForm(ABC):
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
        """From what `save` wrote, once that has been loaded again."""

    @abstractmethod
    def convert(self, model: nn.Module) -> Any:
        """The run's model as the object that is saved, which shares its tensors."""

    def saved_weights(self, converted: nn.Module) -> list[nn.Parameter]:
        return list(converted.parameters())

    @abstractmethod
    def save(self, converted: Any, folder: Path) -> None:
        """All but the tokenizer and the card."""
