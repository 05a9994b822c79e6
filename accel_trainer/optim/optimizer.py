"""The optimizer that the settings ask for, with its state keyed by parameter name."""

from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from accel_trainer.config import OptimConfig
from accel_trainer.errors import UsageError
from accel_trainer.optim.muon import Muon
from accel_trainer.shards import local
from accel_trainer.task import ParameterGroup, Task


class Optimizer:
    """One torch optimizer or, under Muon, two."""

    def __init__(
        self, model: nn.Module, groups: list[ParameterGroup], config: OptimConfig, lr: float, bf16: bool = False
    ) -> None:
        self.lr = lr
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        muon, adam_lr = config.name == "muon", 0.3 * lr if config.adam_lr is None else config.adam_lr
        hidden: list[dict[str, Any]] = []
        others: list[dict[str, Any]] = []
        for group in groups:
            if parameters := [parameter for parameter in group.parameters if parameter.requires_grad]:
                peak = group.lr_scale * (adam_lr if muon and not group.hidden else lr)
                decay = (config.weight_decay or 0.0) if group.decay else 0.0
                settings = {"params": parameters, "lr": peak, "peak_lr": peak, "weight_decay": decay}
                (hidden if muon and group.hidden else others).append(settings)
        if not hidden and not others:
            raise UsageError("The model has no parameters to train. Check requires_grad and parameter_groups.")

        self.parts: list[torch.optim.Optimizer] = []
        if hidden:
            self.parts.append(Muon(hidden, config.momentum, config.nesterov, config.ns_steps, bf16))
        if others and config.name == "sgd":
            nesterov = config.nesterov and config.momentum > 0
            self.parts.append(torch.optim.SGD(others, momentum=config.momentum, nesterov=nesterov, fused=True))
        elif others:
            adam = torch.optim.Adam if config.name == "adam" else torch.optim.AdamW
            self.parts.append(adam(others, betas=config.betas, eps=config.eps, fused=True))
        self.parameters: list[Tensor] = [p for part in self.parts for p in _parameters(part)]

    @classmethod
    def for_task(cls, task: Task[Any], model: nn.Module, bf16: bool) -> Self:
        """With the task's defaults for what the settings leave open."""
        config = task.config.optim
        if config.weight_decay is None and config.name in ("adamw", "muon"):
            config = replace(config, weight_decay=task.weight_decay)
        return cls(
            model, task.parameter_groups(model), config, task.default_lr() if config.lr is None else config.lr, bf16
        )

    def step(self, lr_factor: float) -> None:
        for part in self.parts:
            for group in part.param_groups:
                group["lr"] = group["peak_lr"] * lr_factor
            part.step()

    def state_dict(self) -> dict[str, Tensor]:
        """Tensors named like `blocks.0.up.weight/exp_avg`. Settings are left out: they come from the flags."""
        return {
            f"{self._names[parameter]}/{key}": value
            for part in self.parts
            for parameter, state in part.state.items()
            for key, value in state.items()
            if value is not None
        }

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        owners = {self._names[p]: (part, p) for part in self.parts for p in _parameters(part)}
        for part in self.parts:
            part.state.clear()
        for full_name, value in tensors.items():
            name, _, key = full_name.rpartition("/")
            part, parameter = owners[name]
            # Fused kernels need the state laid out as its parameter is, which may be channels-last.
            like = torch.empty_like(value, device=parameter.device) if key == "step" else torch.empty_like(parameter)
            local(like).copy_(value)
            part.state[parameter][key] = like


def _parameters(optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
