"""Opening the weights that a run has stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from accel_trainer.checkpoint.storage.folder import MANIFEST, DamagedError, current, verify
from accel_trainer.checkpoint.storage.shards import Tensors, read_tensors, stored_as
from accel_trainer.errors import UsageError
from accel_trainer.io.files import read_json


@dataclass(frozen=True)
class StoredWeights:
    """A best/ or last/ folder, or a checkpoint, whose checksums have been verified."""

    folder: Path

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """`path` is such a folder, a file in one, or a run: then its best weights, or its last if it has no best."""
        path = Path(path).expanduser()
        if not path.exists():
            raise UsageError(f"{path} does not exist. Give a run folder, or its best/ or last/.")
        if path.is_file() or (path / MANIFEST).exists():
            choices = [path.parent if path.is_file() else path]
        else:
            choices = [current(path / "best"), current(path / "last")]
        folder = next((folder for folder in choices if folder.is_dir()), None)
        if folder is None or not (folder / "config.json").exists():
            raise UsageError(f"{path} holds no trained weights. Give a run folder, or its best/ or last/.")
        try:
            verify(folder)
        except DamagedError as problem:
            raise UsageError(
                f"{folder} is damaged: {problem}. `accel-trainer verify RUN` lists the folders to name in its place."
            ) from None
        return cls(folder)

    @property
    def task_name(self) -> str:
        return str(read_json(self.folder / "config.json").get("task"))

    @property
    def record(self) -> dict[str, Any]:
        """`step`, and the validation `metrics` of these weights if they were scored."""
        return read_json(self.folder / "weights.json")

    def tensors(self, rows: Mapping[str, slice] | None = None) -> Tensors:
        """The weights that were evaluated: in a checkpoint with a moving average, the average."""
        averaged = self.folder / "ema.safetensors"
        return read_tensors(averaged if stored_as(averaged) else self.folder / "model.safetensors", rows)
