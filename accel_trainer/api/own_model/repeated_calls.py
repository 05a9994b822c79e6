"""Calling `fit` again: finding the earlier run that is this call's, and putting back what it did to the objects."""

import copy
import itertools
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import pydantic
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from accel_trainer.api.adapters import frozen_names, has_adapters, spread_of
from accel_trainer.api.own_model.model_task import ModelTask, Parts
from accel_trainer.checkpoint.behaviour import Behaviour
from accel_trainer.checkpoint.storage.run_folder import RunFolder
from accel_trainer.config.naming import default_folder, is_stopped, runs_with_settings
from accel_trainer.data.sketch import Sketch, sketch_of_values
from accel_trainer.io.files import finite, read_json, replace_file, to_json, writing
from accel_trainer.loop.same_run import sketches
from accel_trainer.optim.optimizer import settings_of
from accel_trainer.runtime.launch import launcher
from accel_trainer.runtime.sharding.deferred import is_deferred
from accel_trainer.runtime.sharding.dtensor import is_sharded
from accel_trainer.task import Stream

# Putting back what `fit` did to the objects that it was given.


class Rates:
    """The settings of the user's optimizer, and the state of its scheduler."""

    def __init__(self, parts: Parts) -> None:
        self.optimizer: Any = parts.own_optimizer
        self._groups = [(group, dict(group)) for group in getattr(self.optimizer, "param_groups", ())]
        self._scheduler = parts.schedule if isinstance(parts.schedule, LRScheduler) else None
        self._scheduler_state = {} if self._scheduler is None else copy.deepcopy(self._scheduler.state_dict())

    def still_hold(self, parts: Parts) -> bool:
        return parts.own_optimizer is self.optimizer and all(group["lr"] == was["lr"] for group, was in self._groups)

    def restore(self) -> None:
        for group, settings in self._groups:
            group.clear()
            group.update(settings)
        if self._scheduler is not None:
            self._scheduler.load_state_dict(copy.deepcopy(self._scheduler_state))


class AsGiven:
    """A run is loaded before it is known to be the call's own. If it is not, the user's objects are put back."""

    def __init__(self, parts: Parts, with_weights: bool) -> None:
        self.rates = Rates(parts)
        self._model = parts.model
        self._optimizer_state = dict(getattr(parts.own_optimizer, "state", {}))  # Loading makes new entries.
        self._weights = {}
        if with_weights and not is_deferred(parts.model):
            never_stored = frozen_names(parts.model) if has_adapters(parts.model) else set()
            state = [(name, value) for name, value in parts.model.state_dict().items() if name not in never_stored]
            self._weights = {name: value.to("cpu", copy=True) for name, value in state if _has_values(value)}

    def restore(self) -> None:
        if not any(map(is_sharded, self._model.parameters())):
            self._model.load_state_dict(self._weights, strict=False)
        self.rates.restore()
        if (state := getattr(self.rates.optimizer, "state", None)) is not None:
            state.clear()
            state.update(self._optimizer_state)


class Left(NamedTuple):
    """Where a call has left a model, so that a notebook can give the same objects again."""

    folder: Path
    first_weights: str | None
    rates_before: Rates
    rates_after: Rates


def _has_values(value: object) -> bool:
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and not is_sharded(value)


# Where a call to `fit` without `out` trains: in an earlier run that proves to be its own, or in a new folder.

FILE = ".call.json"


@dataclass(frozen=True)
class Call:
    """What can be compared without loading a run. All the rest is compared when it is resumed."""

    first_weights: Sketch
    behaviour: Behaviour
    is_known_in_full: bool  # Not with an on_evaluation, or data of unknown length.

    @classmethod
    def of(cls, task: ModelTask) -> Self:
        parts = task.parts
        own = parts.own_optimizer
        optimizer = settings_of(own) if isinstance(own, torch.optim.Optimizer) else {}
        weights = [weight for weight in parts.model.parameters() if not nn.parameter.is_lazy(weight)]
        is_endless = any(isinstance(data, Stream) and len(data) == Stream.ENDLESS for data in task.datasets.values())
        behaviour = Behaviour(data=sketches(task), optimizer=optimizer)
        return cls(
            sketch_of_values([spread_of(weight) for weight in weights]),
            behaviour,
            parts.on_evaluation is None and not is_endless,
        )

    def may_have_begun(self, run: Path) -> bool:
        if read_json(run / "config.json")["out"] != str(run) or RunFolder(run).is_locked():
            return False
        if not (run / FILE).exists():  # Too little is known of it to return its result.
            return is_stopped(run)
        theirs = pydantic.TypeAdapter(Call).validate_python(read_json(run / FILE))
        if theirs.behaviour.other_data(self.behaviour) or theirs.behaviour.other_optimizer(self.behaviour):
            return False
        if is_stopped(run):  # Under a launcher, a script that seeds nothing must still resume.
            return launcher.world_size() > 1 or theirs.first_weights.matches(self.first_weights)
        return theirs.is_known_in_full and self.is_known_in_full and theirs.first_weights.matches(self.first_weights)


def earlier_runs(task: ModelTask, call: Call, left_in: Path | None) -> list[Path]:
    """The runs that may be this call's, with any finished one first. The model's latest call was `left_in` one."""
    runs = list(runs_with_settings(task.name, task.config))
    if left_in in runs and left_in is not None and is_stopped(left_in):
        return [left_in]
    return sorted(filter(call.may_have_begun, runs), key=is_stopped)


def new_folder(task: ModelTask, call: Call) -> Path:
    """It is made at once, so that a job beside this one takes another."""
    first = default_folder(task.name, task.config)
    for number in itertools.count(1):
        folder = first.with_name(f"{first.name}-{number}")
        with writing(folder):
            try:
                folder.mkdir(parents=True)
            except FileExistsError:
                continue
        break
    replace_file(folder / FILE, to_json(finite(pydantic.TypeAdapter(Call).dump_python(call))))
    return folder


def remove_if_unused(folder: Path) -> None:
    """Remove a folder in which no run began, as after a refusal."""
    if all(entry.name in (FILE, ".lock") for entry in folder.iterdir()):
        shutil.rmtree(folder)
