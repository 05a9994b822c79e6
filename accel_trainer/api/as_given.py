"""Putting back what `fit` did to the objects that it was given."""

import copy
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from accel_trainer.api.adapters import frozen_names, has_adapters
from accel_trainer.api.model_task import Parts
from accel_trainer.runtime.deferred import is_deferred
from accel_trainer.runtime.dtensor import is_sharded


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
