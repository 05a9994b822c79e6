"""Putting a model into training mode, without thawing what its owner has frozen."""

from torch import nn


def training_mode(model: nn.Module) -> nn.Module:
    """A part that is in evaluation mode stays so if that was plainly meant: from_pretrained leaves all of one so."""
    kept = [module for module in model.modules() if _is_a_frozen_norm(module)]
    for parent in model.modules():
        if parent.training:
            kept += [child for child in parent.children() if not child.training and _was_set_apart(child)]
    modes = [(module, module.training) for part in kept for module in part.modules()]
    model.train()
    for module, training in modes:
        module.training = training
    return model


def _is_a_frozen_norm(module: nn.Module) -> bool:
    has_statistics = getattr(module, "track_running_stats", False) is True
    return has_statistics and not module.training and _is_frozen(module)


def _was_set_apart(module: nn.Module) -> bool:
    """A single layer, or a part with nothing to train."""
    return _is_frozen(module) or not list(module.children())


def _is_frozen(module: nn.Module) -> bool:
    parameters = list(module.parameters())
    return bool(parameters) and not any(parameter.requires_grad for parameter in parameters)
