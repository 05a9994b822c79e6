"""Which folders one save writes, and which files each holds."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accel_trainer.checkpoint.storage.folder import Files, SameAs
from accel_trainer.checkpoint.storage.run_folder import RunFolder
from accel_trainer.checkpoint.storage.shards import Tensors
from accel_trainer.checkpoint.train_state import TrainState
from accel_trainer.io.files import to_json
from accel_trainer.io.splits import Split


@dataclass(frozen=True)
class Save:
    """What is to be saved of the present update."""

    checkpoint: bool = False
    last: bool = False
    improved: Collection[Split] = ()  # The splits on which these weights are the best so far.
    metrics: Mapping[str, float] = field(default_factory=dict)  # Theirs, if they were scored.

    @property
    def has_weights_folders(self) -> bool:
        return self.last or bool(self.improved)


def folders_for(
    save: Save, state: TrainState, run_folder: RunFolder, config_json: bytes, evaluated: Tensors, exported: Tensors
) -> dict[Path, Files]:
    """The folders of one save, in order. best/ is first, so that no checkpoint names weights that are not on disk.

    `evaluated` is the state dict with any moving averages in it, and `exported` the same as best/ and last/ hold
    it. Where two files are given the same dict, the writer copies it once.
    """
    step = state.counters.step
    assets = state.task.assets()
    validation = {name: value for name, value in save.metrics.items() if name.startswith("val/")}

    def descriptions(**facts: Any) -> dict[str, bytes]:
        weights_json = to_json({"step": step, "metrics": validation, **facts})
        return {**assets, "config.json": config_json, "weights.json": weights_json}

    folders: dict[Path, Files] = {}
    if "val" in save.improved:
        folders[run_folder.best] = {"model.safetensors": exported, **descriptions(chosen_on="val")}
    if "test" in save.improved:
        described = descriptions(chosen_on="test", metrics=save.metrics)
        folders[run_folder.best_test] = {"model.safetensors": exported, **described}
    if save.checkpoint:
        folders[run_folder.checkpoint(step)] = {**state.files(evaluated), **descriptions()}
    if save.last:
        folders[run_folder.last] = {"model.safetensors": exported, **descriptions()}
    return folders


def without_copies(folders: dict[Path, Files]) -> dict[Path, Files]:
    """Tensors that several folders hold are written once."""
    first_places: dict[int, Path] = {}  # By the id of a dict of tensors.
    linked: dict[Path, Files] = {}
    for folder, files in folders.items():
        contents = dict(files)
        for name, content in files.items():
            if id(content) in first_places:
                contents[name] = SameAs(first_places[id(content)])
            elif isinstance(content, dict):
                first_places[id(content)] = folder / name
        linked[folder] = contents
    return linked
