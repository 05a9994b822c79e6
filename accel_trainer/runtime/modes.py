"""Training and evaluation mode, without thawing what a model's owner has frozen."""

import functools
import types
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

#: Their from_pretrained leaves a model in evaluation mode, which then says nothing of what its user meant.
PRETRAINED_FROM = ("transformers", "diffusers", "sentence_transformers")

Modes = list[tuple[nn.Module, bool]]


def training_mode(model: nn.Module) -> nn.Module:
    """A part that was put in evaluation mode stays so, unless from_pretrained did that and it has weights to train."""
    kept = [module for module in model.modules() if _is_a_frozen_norm(module)]
    kept += [part for part in _parts_in_evaluation_mode(model) if not _was_left_by_a_loader(part)]
    modes = [mode for part in kept for mode in modes_of(part)]
    model.train()
    put_back(modes)
    return model


def keep_teachers_in_evaluation_mode(model: nn.Module, trained: Collection[Tensor] | None) -> None:
    """Call this before `training_mode`. A pretrained part is a teacher if none of it is `trained`, or under no_grad."""
    for part in filter(_was_left_by_a_loader, _parts_in_evaluation_mode(model)):
        never_learns = trained is not None and not any(weight in trained for weight in part.parameters())
        if "forward" not in vars(part):
            part.forward = types.MethodType(_as_a_teacher_may(type(part).forward, never_learns), part)


def _as_a_teacher_may(plain: Any, never_learns: bool) -> Any:
    @functools.wraps(plain)
    def forward(part: nn.Module, *inputs: Any, **options: Any) -> Any:
        teaches = part.training and (never_learns or not torch.is_grad_enabled())
        with evaluation_mode(part) if teaches else nullcontext():
            return plain(part, *inputs, **options)

    return forward


def modes_of(model: nn.Module) -> Modes:
    return [(module, module.training) for module in model.modules()]


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has its own mode back, so that a frozen BatchNorm stays frozen."""
    modes = modes_of(model)
    model.eval()
    try:
        yield
    finally:
        put_back(modes)


def put_back(modes: Modes) -> None:
    """Parents come before their children. It goes through `train`, in which a module may change more than its flag."""
    for module, training in modes:
        if module.training != training:
            module.train(training)
            module.training = training


def _is_a_frozen_norm(module: nn.Module) -> bool:
    has_statistics = getattr(module, "track_running_stats", False) is True
    return has_statistics and not module.training and _is_frozen(module)


def _parts_in_evaluation_mode(model: nn.Module) -> list[nn.Module]:
    """The modules in evaluation mode whose parent is in training mode."""
    return [part for parent in model.modules() if parent.training for part in parent.children() if not part.training]


def _was_left_by_a_loader(part: nn.Module) -> bool:
    kinds = (kind for module in part.modules() for kind in type(module).__mro__)
    is_pretrained = any(kind.__module__.startswith(PRETRAINED_FROM) for kind in kinds)
    return is_pretrained and bool(list(part.children())) and not _is_frozen(part)


def _is_frozen(module: nn.Module) -> bool:
    parameters = list(module.parameters())
    return bool(parameters) and not any(parameter.requires_grad for parameter in parameters)
