"""Activation checkpointing for any model: a block keeps its input, and computes the rest again in the backward pass."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from accel_trainer.errors import UsageError
from accel_trainer.runtime import compat


def recomputable_parts(model: nn.Module) -> list[nn.Module]:
    """The members of ModuleLists and Sequentials or, if there are none, the model's own parts that have layers."""
    return list(_stacked_parts(model)) or [part for part in model.children() if _has_layers(part)]


def _stacked_parts(module: nn.Module) -> Iterator[nn.Module]:
    if _has_its_own_way(module):
        yield module
        return
    for child in module.children():
        is_in_a_list = isinstance(module, nn.ModuleList) and _can_be_called(child)
        is_in_a_sequence = isinstance(module, nn.Sequential) and _has_layers(child)
        if (is_in_a_list or is_in_a_sequence) and not _has_its_own_way(child):
            yield child
        else:
            yield from _stacked_parts(child)


def _has_its_own_way(module: nn.Module) -> bool:
    """transformers' models also know to turn their caches off, which a second pass would add to."""
    return bool(getattr(module, "supports_gradient_checkpointing", False))


def _can_be_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _has_layers(module: nn.Module) -> bool:
    return _can_be_called(module) and any(True for _ in module.children())


def checkpoint_activations(model: nn.Module) -> None:
    parts: list[Any] = recomputable_parts(model)
    if not parts:
        raise UsageError(
            f"Activation checkpointing computes blocks again, and {type(model).__name__} is made of single layers. "
            "Group them into blocks in a ModuleList or Sequential, or leave out --activation-checkpointing and the "
            "launcher's fsdp_activation_checkpointing."
        )
    for part in parts:
        if not _has_its_own_way(part):
            _checkpoint(part)
        elif hasattr(part, "activation_checkpointing_enable"):  # transformers has renamed it.
            part.activation_checkpointing_enable()
        else:
            part.gradient_checkpointing_enable()


def _checkpoint(block: nn.Module) -> None:
    """Checkpoint it in `forward`, so that the weights keep their names, and FSDP's hooks stay outside."""
    plain = block.forward
    may_change_its_inputs = True  # As a ReLU(inplace=True) at its start does. The first call shows it.

    def contexts() -> tuple[Any, Any]:
        return nullcontext(), with_spare_buffers(block)

    @functools.wraps(plain)
    def forward(*inputs: Any, **options: Any) -> Any:
        nonlocal may_change_its_inputs
        if not (block.training and torch.is_grad_enabled()):
            return plain(*inputs, **options)
        if not may_change_its_inputs:
            return checkpoint(functools.partial(plain, **options), *inputs, use_reentrant=False, context_fn=contexts)

        for_the_first_pass = [inputs]

        def each_pass(*kept: Any) -> Any:
            return plain(*(for_the_first_pass.pop() if for_the_first_pass else _copies(kept)), **options)

        versions = compat.versions_of(inputs)
        output = checkpoint(each_pass, *_copies(inputs), use_reentrant=False, context_fn=contexts)
        may_change_its_inputs = compat.versions_of(inputs) != versions
        return output

    block.forward = forward


def _copies(inputs: tuple[Any, ...]) -> list[Any]:
    return [value.clone() if isinstance(value, torch.Tensor) else value for value in inputs]


@contextmanager
def with_spare_buffers(block: nn.Module) -> Iterator[None]:
    """Use copies of the buffers, so that a pass leaves no trace, as in BatchNorm's statistics."""
    buffers = [(module, *named) for module in block.modules() for named in module.named_buffers(recurse=False)]
    for module, name, buffer in buffers:
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for module, name, buffer in buffers:
            setattr(module, name, buffer)
