"""The part of a task that checkpoints call."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from accel_trainer.errors import UsageError
from accel_trainer.task.training import ConfigT, Training, change_mode


class Storing(Training[ConfigT]):
    """What is called to save a run, and to resume it or begin from its weights."""

    #: Whether `identity` has a digest of all the data. If not, a resume compares a sample of each split.
    digests_its_data: ClassVar[bool] = False

    def identity(self) -> dict[str, Any]:
        """JSON values that must not change when a run resumes. Override it to put a digest of the data for its path."""
        settings = asdict(self.config)
        return {section: settings[section] for section in ("data", "model") if section in settings}

    def state_dict(self) -> dict[str, Any]:
        """Values to keep in checkpoints: tensors, arrays and plain data, nested at will. Process 0's are kept."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave, on a resume or a rollback."""

    def assets(self) -> dict[str, bytes]:
        """Files that prediction needs beside the weights, such as a tokenizer, by name."""
        return {}

    def load_assets(self, folder: Path, training: bool) -> None:
        """Read them back, before the model is built: to train on (a resume or a new stage), or to score and predict.

        This one notes both in `run_mode`, from which a task can read its files when it needs them. An override that
        wants `run_mode` calls it first.
        """
        change_mode(self, training=training, stored=folder)

    def load_weights(self, model: nn.Module, weights: dict[str, Tensor]) -> None:
        """Load the weights of another run. Override it to adapt them, say to a larger vocabulary."""
        own = {name: tuple(value.shape) for name, value in model.state_dict().items()}
        stored = {name: tuple(value.shape) for name, value in weights.items()}
        misfits = [
            f"  {name}: stored {stored.get(name, 'absent')}, model {own.get(name, 'absent')}"
            for name in own | stored
            if own.get(name) != stored.get(name)
        ]
        if misfits:
            listed = "\n".join(misfits[:8])
            raise UsageError(f"The stored weights do not fit this model; check the --model flags.\n{listed}")
        model.load_state_dict(weights)
