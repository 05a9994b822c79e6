"""Everything that changes during a run, and its form in a checkpoint."""

import secrets
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pydantic
import torch
from torch import Tensor, nn

from accel_trainer.checkpoint import behaviour, migrate
from accel_trainer.checkpoint.storage.folder import Files
from accel_trainer.checkpoint.storage.shards import StoredTensors, Tensors, read_tensors, stored_as
from accel_trainer.checkpoint.storage.values import pack, unpack
from accel_trainer.counters import Counters
from accel_trainer.errors import UsageError
from accel_trainer.io.files import read_json, to_json
from accel_trainer.machine import are_large
from accel_trainer.optim.ema import Ema
from accel_trainer.optim.optimizer import Optimizer
from accel_trainer.runtime.sharding.dtensor import is_sharded, local, own_rows
from accel_trainer.task import Task


class TrainState:
    """There are no generator states: every random draw is seeded from the seed and the data position."""

    def __init__(
        self,
        task: Task[Any],
        model: nn.Module,
        optimizer: Optimizer,
        scaler: torch.amp.GradScaler,
        identity: dict[str, Any],
    ) -> None:
        if others := [name for name, value in model.state_dict().items() if not isinstance(value, Tensor)]:
            raise UsageError(f"The model's {others[0]} is not a tensor. Keep such values in the task's state_dict.")
        self.task = task
        self.model = model
        self.optimizer = optimizer
        self.scaler = scaler
        self.identity = identity
        self.ema = Ema(model, task.config.ema)
        self.counters = Counters()
        self.initial_metrics: dict[str, float] = {}  # Those of --eval.at-start.
        self.behaviour: behaviour.Behaviour | None = None  # As of the latest checkpoint. A Stepper has none.
        self.run_id = secrets.token_hex(6)
        self.rows = sharded_rows(model)

    def files(self, evaluated: Tensors) -> Files:
        """The files of a checkpoint, still sharing memory with the live state. `evaluated` is `ema.weights()`."""
        extras: Tensors = {}
        document = {
            "run_id": self.run_id,
            "identity": self.identity,
            "counters": asdict(self.counters),
            "scaler": self.scaler.state_dict(),
            "optimizer": self.optimizer.values(),
            "ema_updates": self.ema.updates,
            "initial_metrics": self.initial_metrics,
            "task": self.task.state_dict(),
        }
        files: dict[str, Tensors | bytes] = {
            "state.json": to_json(pack(document, extras)),
            "model.safetensors": self.model.state_dict() if self.ema.averages else evaluated,
            "optimizer.safetensors": self.optimizer.state_dict(),
        }
        if self.ema.averages:
            files["ema.safetensors"] = evaluated
        if self.behaviour is not None:
            files[behaviour.FILE] = self.behaviour.as_json()
        if extras:
            files["extras.safetensors"] = extras
        return files

    def load(self, folder: Path) -> None:
        self.load_model(folder)
        self.load_progress(folder)

    def load_model(self, folder: Path) -> None:
        """All that a loss depends on: the weights, and the task's values."""
        self.load_weights(StoredTensors(folder / "model.safetensors", self.rows))
        self.task.load_state_dict(read_state(folder)["task"])

    def load_progress(self, folder: Path, with_optimizer: bool = True) -> None:
        """All the rest."""
        document = read_state(folder)
        if with_optimizer:
            optimizer_tensors = StoredTensors(folder / "optimizer.safetensors", self.rows)
            self.optimizer.load_state_dict(optimizer_tensors, document["optimizer"])
        averages = folder / "ema.safetensors"
        self.ema.load(StoredTensors(averages, self.rows) if stored_as(averages) else {}, document["ema_updates"])
        if document["scaler"] and self.scaler.is_enabled():
            self.scaler.load_state_dict(document["scaler"])
        self.counters = pydantic.TypeAdapter(Counters).validate_python(document["counters"])
        self.run_id = document["run_id"]
        # The first checkpoint is saved before they are known, and a rollback to it must not lose them.
        self.initial_metrics = document["initial_metrics"] or self.initial_metrics

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        copy_weights(self.model, weights)


def sharded_rows(model: nn.Module) -> dict[str, slice]:
    """Under FSDP, this process's rows of each parameter."""
    return {name: own_rows(value) for name, value in model.state_dict().items() if is_sharded(value)}


def copy_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Under FSDP they hold this process's rows. A large model's are asked for one at a time."""
    if not sharded_rows(model) and not are_large(model.state_dict().values()):
        model.load_state_dict(dict(weights))
        return
    for name, value in model.state_dict().items():
        local(value).copy_(local(weights[name]))


def read_state(folder: Path) -> dict[str, Any]:
    extras = folder / "extras.safetensors"
    return migrate.state(unpack(read_json(folder / "state.json"), read_tensors(extras) if extras.exists() else {}))
