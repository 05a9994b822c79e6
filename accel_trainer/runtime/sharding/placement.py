"""Putting a model's weights where they belong. Deferred ones are computed one at a time, and never all held."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from accel_trainer.runtime.sharding.deferred import Deferred, Rows, computed
from accel_trainer.runtime.sharding.dtensor import local, own_rows


def replace_parameters(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Each that `convert` gives another tensor for. Tied ones stay tied."""
    replacements: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter not in replacements:
                value = convert(parameter)
                is_new = value is not parameter
                replacements[parameter] = nn.Parameter(value, parameter.requires_grad) if is_new else parameter
            setattr(module, name, replacements[parameter])


def compute_weights(model: nn.Module, device: torch.device) -> None:
    """Compute the weights of a model that is not sharded."""
    compute_other_tensors(model)
    replace_parameters(model, lambda weight: computed(weight).to(device) if isinstance(weight, Deferred) else weight)


def compute_other_tensors(model: nn.Module) -> None:
    """Buffers, and tensors that are plain attributes."""
    for module in model.modules():
        for name, value in [*module.named_buffers(recurse=False), *vars(module).items()]:
            if isinstance(value, Deferred):
                setattr(module, name, computed(value))


@contextmanager
def on_meta_meanwhile(model: nn.Module, weights_device: torch.device, device: torch.device) -> Iterator[None]:
    """Put the weights on `meta`, for sharding within. Afterwards each process has computed its own rows of each weight.

    Buffers go to `device`, where the model computes, even if the weights are kept on the host.
    """
    compute_other_tensors(model)
    weights = dict(model.named_parameters())
    replace_parameters(model, lambda weight: torch.empty(weight.shape, dtype=weight.dtype, device="meta"))
    yield

    buffers = dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device=weights_device)
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, buffer.to(device))
    for name, weight in weights.items():
        sharded = model.get_parameter(name)
        local(sharded).copy_(computed(weight, Rows(own_rows(sharded))))


def count_parameters(model: nn.Module) -> int:
    """A module that packs several into one element says, as `packed_parameters`, how many more it has."""
    elements = sum(parameter.numel() for parameter in model.parameters())
    return elements + sum(getattr(module, "packed_parameters", 0) for module in model.modules())
