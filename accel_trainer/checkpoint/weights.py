"""Opening the weights that a run has stored."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import nn

from accel_trainer.checkpoint.storage.folder import MANIFEST, current, damage_in
from accel_trainer.checkpoint.storage.run_folder import RunFolder
from accel_trainer.checkpoint.storage.shards import StoredTensors, Tensors, stored_as
from accel_trainer.errors import UsageError
from accel_trainer.io.files import read_json, user_path
from accel_trainer.io.statuses import CONCLUDED
from accel_trainer.runtime.sharding.deferred import is_deferred

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredWeights:
    """A best/ or last/ folder, or a checkpoint, whose checksums have been verified."""

    folder: Path
    run_status: str | None = None  # If they were found by naming their run, and not their own folder.

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """`path` is such a folder, a file in one, or a run: then its best weights, or its last if it has no best."""
        path = user_path(path)
        if not path.exists():
            raise UsageError(f"{path} does not exist. Give a run folder, or its best/ or last/.")
        folder = _weights_folder(path)
        if not (folder / "config.json").exists():
            raise UsageError(f"{path} holds no trained weights. Give a run folder, or its best/ or last/.")
        if damage := damage_in(folder):
            raise UsageError(
                f"{folder} is damaged: {damage}. `accel-trainer verify RUN` lists the folders to name in its place."
            )
        return cls(folder, run_status=RunFolder(path).summary().get("status"))

    @classmethod
    def if_intact(cls, folder: Path) -> Self | None:
        return cls(folder) if folder.exists() and damage_in(folder) is None else None

    @property
    def task_name(self) -> str:
        return str(read_json(self.folder / "config.json").get("task"))

    @property
    def record(self) -> dict[str, Any]:
        """`step`, and the validation `metrics` of these weights if they were scored."""
        return read_json(self.folder / "weights.json")

    def metrics(self) -> dict[str, float]:
        """The validation metrics, and the test metrics too if these weights are the result of an ended run."""
        record = self.record
        summary = RunFolder(self.folder.parent).summary()
        has_ended = summary.get("status") in CONCLUDED
        is_the_result = has_ended and record["step"] == summary.get("best_step", summary.get("step"))
        return dict(summary.get("metrics") or {}) if is_the_result else dict(record["metrics"])

    def tensors(self) -> Tensors:
        return self.in_pieces().read_all()

    def tensors_for(self, model: nn.Module) -> Tensors:
        """Deferred, if the model's own are."""
        return self.in_pieces().deferred() if is_deferred(model) else self.tensors()

    def in_pieces(self, rows: Mapping[str, slice] | None = None) -> StoredTensors:
        """The weights that were evaluated: in a checkpoint with a moving average, the average."""
        averaged = self.folder / "ema.safetensors"
        return StoredTensors(averaged if stored_as(averaged) else self.folder / "model.safetensors", rows)


def is_from_a_run(path: Path) -> bool:
    """Whether `path` is a run folder, or a folder or file of stored weights, however damaged."""
    folder = path.parent if path.is_file() else path
    signs = (MANIFEST, "weights.json", "summary.json", "checkpoints", "best", "last")
    return any((folder / name).exists() for name in signs)


def _weights_folder(path: Path) -> Path:
    if path.is_file():
        return path.parent
    if (path / MANIFEST).exists():
        return path
    run_folder = RunFolder(path)
    best = current(run_folder.best)
    if run_folder.missing_result() == run_folder.best:
        log.warning("%s is missing, so the run's last weights are used in place of its best.", run_folder.best)
    return best if best.is_dir() else current(run_folder.last)
