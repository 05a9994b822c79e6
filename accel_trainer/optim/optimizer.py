"""The optimizer that the settings ask for, with its state keyed by parameter name."""

from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from accel_trainer.config.schema import OptimConfig
from accel_trainer.errors import UsageError
from accel_trainer.optim.muon import Muon
from accel_trainer.runtime.dtensor import is_sharded, local
from accel_trainer.task import ParameterGroup, Task


class Optimizer:
    """One torch optimizer or, under Muon, two. A group's `peak_lr` is what the schedule takes a share of."""

    def __init__(self, model: nn.Module, parts: list[torch.optim.Optimizer], lr: float | None = None) -> None:
        self.parts, self._lr = parts, lr
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        self._groups = [group for part in parts for group in part.param_groups]
        self.parameters: list[Tensor] = [parameter for group in self._groups for parameter in group["params"]]
        if not all(parameter in self._names for parameter in self.parameters):
            raise UsageError(
                "The optimizer has parameters that are not the model's. Build it from model.parameters(); "
                "for FSDP, pass a function that does."
            )
        for group in self._groups:
            group.setdefault("peak_lr", group["lr"])
        self._initial = [dict(group) for group in self._groups]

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
        muon, adam_lr = config.name == "muon", 0.3 * lr if config.adam_lr is None else config.adam_lr
        hidden: list[dict[str, Any]] = []
        others: list[dict[str, Any]] = []
        for group in groups:
            if parameters := [parameter for parameter in group.parameters if parameter.requires_grad]:
                peak = group.lr_scale * (adam_lr if muon and not group.hidden else lr)
                decay = (config.weight_decay or 0.0) if group.decay else 0.0
                settings = {"params": parameters, "lr": peak, "weight_decay": decay}
                (hidden if muon and group.hidden else others).append(settings)
        if not hidden and not others:
            raise UsageError("The model has no parameters to train. Check requires_grad and parameter_groups.")

        parts: list[torch.optim.Optimizer] = []
        if hidden:
            parts.append(Muon(hidden, config.momentum, config.nesterov, config.ns_steps, bf16, processes))
        if others and config.name == "sgd":
            nesterov = config.nesterov and config.momentum > 0
            fused = not is_sharded(others[0]["params"][0])  # torch has no fused SGD for sharded tensors.
            parts.append(torch.optim.SGD(others, momentum=config.momentum, nesterov=nesterov, fused=fused))
        elif others:
            adam = torch.optim.Adam if config.name == "adam" else torch.optim.AdamW
            parts.append(adam(others, betas=config.betas, eps=config.eps, fused=True))
        return cls(model, parts, lr)

    @classmethod
    def for_task(cls, task: Task[Any], model: nn.Module, bf16: bool, processes: int = 1) -> Self:
        """The task's own, or else the configured one with the task's defaults for what the settings leave open."""
        if (own := task.build_optimizer(model)) is not None:
            if isinstance(own, torch.optim.LBFGS):
                raise UsageError("LBFGS evaluates the loss by itself, which the loop does not allow. Use another.")
            return cls(model, [own])
        config = task.config.optim
        if config.weight_decay is None and config.name in ("adamw", "muon"):
            config = replace(config, weight_decay=task.weight_decay)
        lr = task.default_lr() if config.lr is None else config.lr
        return cls.configured(model, task.parameter_groups(model), config, lr, bf16, processes)

    @property
    def lr(self) -> float:
        """The peak that is reported."""
        return float(self._groups[0]["peak_lr"]) if self._lr is None else self._lr

    def step(self, lr_factor: float | None) -> None:
        """None leaves the learning rates as they are."""
        for group in self._groups if lr_factor is not None else ():
            group["lr"] = group["peak_lr"] * lr_factor
        for part in self.parts:
            part.step()

    def _state(self) -> dict[str, Any]:
        states = (item for part in self.parts for item in part.state.items())
        return {f"{self._names[p]}/{key}": value for p, state in states for key, value in state.items()}

    def state_dict(self) -> dict[str, Tensor]:
        """Tensors named like `blocks.0.up.weight/exp_avg`."""
        return {name: value for name, value in self._state().items() if isinstance(value, Tensor)}

    def values(self) -> dict[str, Any]:
        """What else a user's optimizer keeps. Settings that have not changed are left out: they come from the call."""
        changed = [
            {key: value for key, value in group.items() if value is not initial.get(key) and key != "peak_lr"}
            for group, initial in zip(self._groups, self._initial, strict=True)
        ]
        plain = {name: value for name, value in self._state().items() if not isinstance(value, Tensor | None)}
        return {"state": plain, "groups": changed}

    def load_state_dict(self, tensors: dict[str, Tensor], values: dict[str, Any] | None = None) -> None:
        groups = [(part, group) for part in self.parts for group in part.param_groups]
        owners = {self._names[p]: (part, group, p) for part, group in groups for p in group["params"]}
        for part in self.parts:
            part.state.clear()
        for full_name, value in (tensors | (values["state"] if values else {})).items():
            name, _, key = full_name.rpartition("/")
            part, group, parameter = owners[name]
            if key == "step" and isinstance(value, Tensor):
                on_device = group.get("fused") or group.get("capturable")
                value = value.to(parameter.device if on_device else "cpu", copy=True)
            elif isinstance(value, Tensor) and value.shape == local(parameter).shape:
                # Fused kernels need the state laid out as its parameter is, which may be channels-last.
                stored, value = value, torch.empty_like(parameter, dtype=value.dtype if value.numel() else None)
                local(value).copy_(stored)
            elif isinstance(value, Tensor):
                value = value.to(parameter.device, copy=True)
            part.state[parameter][key] = value
        for group, changed in zip(self._groups, values["groups"] if values else (), strict=False):
            group |= changed
