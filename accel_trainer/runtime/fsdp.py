"""FSDP2, applied in the same way on every kind of device, and using a model that may be sharded."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from accel_trainer.errors import UsageError
from accel_trainer.runtime import compat


def shard(model: nn.Module, device: torch.device, world_size: int) -> None:
    """Each block is unsharded only while it computes, and the rest of the model from forward to backward."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    _require_shardable(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.contiguous()

    mesh = init_device_mesh(device.type, (world_size,))
    uses_in_model = _parameter_uses(model)
    for block in _blocks(model):
        uses = _parameter_uses(block)
        tied_to_the_outside = any(count != uses_in_model[parameter] for parameter, count in uses.items())
        if uses and not tied_to_the_outside:  # A weight cannot be in two groups.
            fully_shard(block, mesh=mesh, reshard_after_forward=True)
    fully_shard(model, mesh=mesh, reshard_after_forward=False)
    compat.allow_unused_parameters(model)


def _require_shardable(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.ndim == 0:
            raise UsageError(f"--parallel fsdp cannot split the scalar {name}. Give it the shape (1,), or use ddp.")
    dtypes = sorted({str(parameter.dtype) for parameter in model.parameters() if parameter.requires_grad})
    if len(dtypes) > 1:
        raise UsageError(f"--parallel fsdp needs trained parameters of one type, not {' and '.join(dtypes)}.")


def _parameter_uses(module: nn.Module) -> Counter[int]:
    """By id, so that the unsharded parameters are not kept alive."""
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost ModuleLists, which is how models hold their layers."""
    for child in module.children():
        can_be_called = type(child).forward is not nn.Module.forward
        if isinstance(module, nn.ModuleList) and can_be_called:
            yield child
        else:
            yield from _blocks(child)


@contextmanager
def unsharded(model: nn.Module) -> Iterator[None]:
    """Gather the weights, so that each process can call the model as often as it likes. All must enter together."""
    groups: list[Any] = [module for module in model.modules() if hasattr(module, "unshard")]
    for group in groups:
        group.set_reshard_after_forward(False, recurse=False)
        group.unshard()
    yield  # After an error there is nothing to put back: all processes end.
    for group in groups:
        group.set_reshard_after_forward(group is not model, recurse=False)
        group.reshard()


@contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, with unsharded weights. All processes must enter together.

    Afterwards each module has its own mode back, so that a frozen BatchNorm stays frozen.
    """
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad(), unsharded(model):
            yield
    finally:
        for module, training in modes:
            module.training = training
