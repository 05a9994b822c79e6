"""The optimizer that the settings ask for, with its state keyed by parameter name."""

import copy
from collections.abc import Mapping
from dataclasses import asdict, replace
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from accel_trainer.config.schema import OptimConfig
from accel_trainer.config.tree import flag
from accel_trainer.config.validation import updated
from accel_trainer.errors import UsageError, require_extra
from accel_trainer.optim.muon import Muon
from accel_trainer.runtime import compat
from accel_trainer.runtime.sharding.dtensor import is_sharded, local
from accel_trainer.task import ParameterGroup, Task

TorchGroup = dict[str, Any]

ADAM_SHARE_OF_MUON_LR = 0.3
#: The key in a group for what the user's code has multiplied its rate by.
OWN_FACTOR = "own_lr_factor"
#: Keys of a group that say nothing of the steps that it takes.
NOT_SETTINGS = ("params", "param_names", "peak_lr", OWN_FACTOR, "fused", "foreach", "capturable", "differentiable")


class Optimizer:
    """One torch optimizer or, under Muon, two. A group's `peak_lr` is what the schedule takes a share of."""

    def __init__(self, model: nn.Module, parts: list[torch.optim.Optimizer], lr: float | None = None) -> None:
        self.parts = parts
        self._lr = lr
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        self._groups = [group for part in parts for group in part.param_groups]
        self.parameters: list[Tensor] = [parameter for group in self._groups for parameter in group["params"]]
        if not all(parameter in self._names for parameter in self.parameters):
            raise UsageError(
                "The optimizer has parameters that are not the model's. Build it from model.parameters(); "
                "for FSDP or CPU offload, pass a function that does."
            )
        for group in self._groups:
            group["peak_lr"] = group["lr"]
        self._initial_groups = [dict(group) for group in self._groups]

    @classmethod
    def configured(
        cls,
        model: nn.Module,
        groups: list[ParameterGroup],
        config: OptimConfig,
        lr: float,
        bf16: bool = False,
        processes: int = 1,
    ) -> Self:
        if config.name == "muon":
            adam_lr = ADAM_SHARE_OF_MUON_LR * lr if config.adam_lr is None else config.adam_lr
            for_muon = _torch_groups([group for group in groups if group.hidden], config, lr)
            others = _torch_groups([group for group in groups if not group.hidden], config, adam_lr)
        else:
            for_muon = []
            others = _torch_groups(groups, config, lr)

        parts: list[torch.optim.Optimizer] = []
        if for_muon:
            parts.append(Muon(for_muon, config.momentum, config.nesterov, config.ns_steps, bf16, processes))
        if others:
            parts.append(_sgd_or_adam(others, config))
        if not parts:
            raise UsageError("The model has no parameters to train. Check requires_grad and parameter_groups.")
        return cls(model, parts, lr)

    @classmethod
    def for_task(cls, task: Task[Any], model: nn.Module, bf16: bool, processes: int = 1) -> Self:
        """The task's own, or else the configured one with the task's defaults for what the settings leave open."""
        own = task.build_optimizer(model)
        if own is not None and not isinstance(own, torch.optim.Optimizer):
            raise UsageError(
                f"The optimizer is a {type(own).__name__}, and one torch optimizer is needed. Give it a parameter "
                "group for each part, or use a Stepper for each optimizer."
            )
        if isinstance(own, torch.optim.LBFGS):
            raise UsageError("LBFGS evaluates the loss by itself, which the loop does not allow. Use another.")
        if own is not None:
            _refuse_unheeded_settings(task, model, own)
            _move_state_to_the_weights(own)
            return cls(model, [own])
        config = task.config.optim
        if config.weight_decay is None and config.name in ("adamw", "adamw8bit", "muon"):
            config = replace(config, weight_decay=task.weight_decay)
        lr = task.default_lr() if config.lr is None else config.lr
        return cls.configured(model, task.parameter_groups(model), config, lr, bf16, processes)

    @property
    def lr(self) -> float:
        """The peak that is reported."""
        return float(self._groups[0]["peak_lr"]) if self._lr is None else self._lr

    def lr_at(self, lr_factor: float) -> float:
        """The rate that is reported, at this share of the peak."""
        return self.lr * lr_factor * float(self._groups[0].get(OWN_FACTOR, 1.0))

    def step(self, lr_factor: float | None) -> None:
        """Take a step. A factor of None leaves the learning rates as they are."""
        if lr_factor is not None:
            for group in self._groups:
                group["lr"] = group["peak_lr"] * lr_factor * group.get(OWN_FACTOR, 1.0)
        for part in self.parts:
            part.step()

    def rates(self) -> list[float]:
        return [float(group["lr"]) for group in self._groups]

    def keep_to(self, rates: list[float], before: list[float]) -> None:
        """The user's code has changed the rates from `before`. The schedule goes on from there, in proportion."""
        for group, rate, earlier in zip(self._groups, rates, before, strict=True):
            if rate != earlier and earlier:
                group["lr"] = rate
                group[OWN_FACTOR] = group.get(OWN_FACTOR, 1.0) * rate / earlier

    def own_settings(self) -> dict[str, Any]:
        """The settings of an optimizer that is the user's own, as it was given. The flags describe any other."""
        return settings_of(self.parts[0]) if self._lr is None else {"kind": "that of the flags"}

    def state_dict(self) -> dict[str, Tensor]:
        """Tensors named like `blocks.0.up.weight/exp_avg`."""
        return {name: value for name, value in self._named_state().items() if isinstance(value, Tensor)}

    def values(self) -> dict[str, Any]:
        """What else a user's optimizer keeps. Settings that have not changed are left out: they come from the call."""
        plain = {name: value for name, value in self._named_state().items() if not isinstance(value, Tensor | None)}
        changed = [
            {key: value for key, value in group.items() if value is not initial.get(key) and key != "peak_lr"}
            for group, initial in zip(self._groups, self._initial_groups, strict=True)
        ]
        return {"state": plain, "groups": changed}

    def _named_state(self) -> dict[str, Any]:
        named = {}
        for part in self.parts:
            for parameter, state in part.state.items():
                for key, value in state.items():
                    named[f"{self._names[parameter]}/{key}"] = value
        return named

    def load_state_dict(self, tensors: Mapping[str, Tensor], values: dict[str, Any] | None = None) -> None:
        """Take back what `state_dict` and `values` gave."""
        values = values or {"state": {}, "groups": []}
        owners = {}
        for part in self.parts:
            part.state.clear()
            for group in part.param_groups:
                for parameter in group["params"]:
                    owners[self._names[parameter]] = part, group, parameter

        for full_name, value in chain(tensors.items(), values["state"].items()):
            name, _, key = full_name.rpartition("/")
            if name in owners:  # After --accept-changes it may no longer train.
                part, group, parameter = owners[name]
                part.state[parameter][key] = _placed(key, value, parameter, group)
        for group, changed in zip(self._groups, values["groups"], strict=False):
            group.pop(OWN_FACTOR, None)
            group.update(changed)


def hand_back(optimizer: torch.optim.Optimizer) -> None:
    """After a run, a user's optimizer has its peak rates again, and none of our keys."""
    for group in optimizer.param_groups:
        group["lr"] = group.pop("peak_lr", group["lr"]) * group.pop(OWN_FACTOR, 1.0)


def settings_of(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """The first group's go by their plain names."""
    settings: dict[str, Any] = {"kind": type(optimizer).__name__, "groups": len(optimizer.param_groups)}
    for number, group in enumerate(optimizer.param_groups, 1):
        own = {key: value for key, value in group.items() if key not in NOT_SETTINGS}
        own["parameters"] = sum(parameter.numel() for parameter in group["params"])
        for key, value in own.items():
            if isinstance(value, int | float | str | tuple | list | None):
                settings[key if number == 1 else f"{key} in group {number}"] = value
    return settings


def _refuse_unheeded_settings(task: Task[Any], model: nn.Module, own: torch.optim.Optimizer) -> None:
    """An --optim flag that the task's own optimizer does not have, and that it is the same without, has no effect."""
    config = task.config
    if config.optim == type(config)().optim:
        return
    usual = replace(config, optim=type(config)().optim)
    suited = updated(usual, config.suited_defaults()).optim
    settings = settings_of(own)
    for name, value in asdict(config.optim).items():
        is_there = any(group.get(name) == value for group in own.param_groups) or value == settings["kind"].lower()
        if name == "clip" or value == getattr(suited, name) or is_there:
            continue
        without_it = copy.copy(task)
        without_it.config = replace(config, optim=replace(config.optim, **{name: getattr(suited, name)}))
        try:
            other = without_it.build_optimizer(model)
        except (TypeError, ValueError):  # It needs the setting.
            continue
        if other is not None and settings_of(other) == settings:
            raise UsageError(
                f"{flag(f'optim.{name}')} {value} would have no effect, since the optimizer is your own. Set it in "
                "that optimizer, or leave the optimizer out."
            )


def _torch_groups(groups: list[ParameterGroup], config: OptimConfig, lr: float) -> list[TorchGroup]:
    """The groups for torch, without frozen parameters, and without the groups that this leaves empty."""
    torch_groups = []
    for group in groups:
        trained = [parameter for parameter in group.parameters if parameter.requires_grad]
        weight_decay = config.weight_decay if group.decay else None
        if trained:
            torch_groups.append({"params": trained, "lr": group.lr_scale * lr, "weight_decay": weight_decay or 0.0})
    return torch_groups


def _sgd_or_adam(groups: list[TorchGroup], config: OptimConfig) -> torch.optim.Optimizer:
    if config.name == "sgd":
        nesterov = config.nesterov and config.momentum > 0
        fused = not is_sharded(groups[0]["params"][0])  # torch has no fused SGD for sharded tensors.
        return torch.optim.SGD(groups, momentum=config.momentum, nesterov=nesterov, fused=fused)
    if config.name == "adamw8bit":
        if is_sharded(groups[0]["params"][0]):
            raise UsageError(
                "--optim.name adamw8bit cannot go with FSDP or CPU offload: its blocks of state would change with the "
                "number of processes. Use --optim.name adamw, whose state is sharded, or DDP."
            )
        require_extra("--optim.name adamw8bit", "nf4", "bitsandbytes")
        from accel_trainer.optim.adamw8bit import AdamW8bit

        return AdamW8bit(groups, betas=config.betas, eps=config.eps)
    adam = compat.Adam if config.name == "adam" else compat.AdamW
    return adam(groups, betas=config.betas, eps=config.eps, fused=True)


def _move_state_to_the_weights(optimizer: torch.optim.Optimizer) -> None:
    """A user's optimizer may have made its state while the model was still on the CPU."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():
                if isinstance(value, Tensor) and value.device != parameter.device:
                    state[key] = _placed(key, value, parameter, group)


def _placed(key: str, stored: Any, parameter: Tensor, group: TorchGroup) -> Any:
    """A stored piece of a parameter's state, on the device and in the layout that its optimizer expects."""
    if not isinstance(stored, Tensor):
        return stored
    if key == "step":
        on_device = group.get("fused") or group.get("capturable")
        return stored.to(parameter.device if on_device else "cpu", copy=True)
    if stored.shape != local(parameter).shape:
        return stored.to(parameter.device, copy=True)
    # Fused kernels need the state laid out as its parameter is, which may be channels-last.
    state = torch.empty_like(parameter, dtype=stored.dtype)
    local(state).copy_(stored)
    return state
