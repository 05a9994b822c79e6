"""FSDP2, applied in the same way on every kind of device."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from accel_trainer.errors import UsageError


def shard(model: nn.Module, device: torch.device, world_size: int) -> None:
    """Each block is whole only while it computes. The rest of the model is whole from forward to backward."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    for name, parameter in model.named_parameters():
        if parameter.ndim == 0:
            raise UsageError(f"--parallel fsdp cannot split the scalar {name}. Give it the shape (1,), or use ddp.")
        parameter.data = parameter.data.contiguous()
    if len(kinds := {str(p.dtype) for p in model.parameters() if p.requires_grad}) > 1:
        raise UsageError(f"--parallel fsdp needs trained parameters of one type, not {' and '.join(sorted(kinds))}.")

    mesh = init_device_mesh(device.type, (world_size,))
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    for block in _blocks(model):
        own = Counter(id(p) for _, p in block.named_parameters(remove_duplicate=False))
        if own and all(uses[key] == count for key, count in own.items()):  # A tied weight cannot be in two groups.
            fully_shard(block, mesh=mesh, reshard_after_forward=True)
    root: Any = fully_shard(model, mesh=mesh, reshard_after_forward=False)
    if hasattr(root, "set_reduce_scatter_unused_params"):  # Older versions need all processes to use the same ones.
        root.set_reduce_scatter_unused_params(True)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost ModuleLists, which is how models hold their layers."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and type(child).forward is not nn.Module.forward:
            yield child
        else:
            yield from _blocks(child)


@contextmanager
def whole(model: nn.Module) -> Iterator[None]:
    """Gather the weights, so that each process can call the model as often as it likes. All must enter together."""
    groups: list[Any] = [module for module in model.modules() if hasattr(module, "unshard")]
    for group in groups:
        group.set_reshard_after_forward(False, recurse=False)
        group.unshard()
    yield  # After an error there is nothing to put back: all processes end.
    for group in groups:
        group.set_reshard_after_forward(group is not model, recurse=False)
        group.reshard()
