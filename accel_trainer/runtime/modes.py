"""Training and evaluation mode, without thawing what a model's owner has frozen."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


def training_mode(model: nn.Module) -> nn.Module:
    """A part that is in evaluation mode stays so if that was plainly meant: from_pretrained leaves all of one so."""
    kept = [module for module in model.modules() if _is_a_frozen_norm(module)]
    for parent in model.modules():
        if parent.training:
            kept += [child for child in parent.children() if not child.training and _was_set_apart(child)]
    modes = [(module, module.training) for part in kept for module in part.modules()]
    model.train()
    _put_back(modes)
    return model


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has its own mode back, so that a frozen BatchNorm stays frozen."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        _put_back(modes)


def _put_back(modes: list[tuple[nn.Module, bool]]) -> None:
    """Parents come before their children. It goes through `train`, in which a module may change more than its flag."""
    for module, training in modes:
        if module.training != training:
            module.train(training)
            module.training = training


def _is_a_frozen_norm(module: nn.Module) -> bool:
    has_statistics = getattr(module, "track_running_stats", False) is True
    return has_statistics and not module.training and _is_frozen(module)


def _was_set_apart(module: nn.Module) -> bool:
    """A single layer, or a part with nothing to train."""
    return _is_frozen(module) or not list(module.children())


def _is_frozen(module: nn.Module) -> bool:
    parameters = list(module.parameters())
    return bool(parameters) and not any(parameter.requires_grad for parameter in parameters)
