"""FSDP2, applied in the same way on every kind of device, and using a model that may be sharded."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from accel_trainer.errors import UsageError
from accel_trainer.runtime import compat, placement
from accel_trainer.runtime.deferred import is_deferred
from accel_trainer.runtime.dtensor import SHARD_AXIS
from accel_trainer.runtime.gatherer import Gatherer

_GATHERERS: WeakKeyDictionary[nn.Module, Gatherer] = WeakKeyDictionary()


def make_mesh(device: torch.device, world_size: int, shards: int) -> Any:
    """Each `shards` processes in a row hold one copy of the model between them."""
    from torch.distributed.device_mesh import init_device_mesh

    if shards == world_size:
        return init_device_mesh(device.type, (shards,), mesh_dim_names=(SHARD_AXIS,))
    return init_device_mesh(device.type, (world_size // shards, shards), mesh_dim_names=("replica", SHARD_AXIS))


def shard(model: nn.Module, device: torch.device, mesh: Any, gathers_in_bf16: bool) -> None:
    """Each block is unsharded only while it computes, and the rest of the model from forward to backward."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    _require_shardable(model)
    policy = MixedPrecisionPolicy()
    if gathers_in_bf16:  # Inputs keep their type: rotary tables, for one, need their 32 bits.
        policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)

    without_values = placement.on_meta_meanwhile(model, device) if is_deferred(model) else nullcontext()
    with without_values, compat.integers_as_parameters():
        for parameter in model.parameters():
            if not parameter.is_contiguous():
                parameter.data = parameter.data.contiguous()
        uses_in_model = _parameter_uses(model)
        for block, uses in [(block, _parameter_uses(block)) for block in blocks_of(model)]:
            tied_to_the_outside = any(count != uses_in_model[key] for key, count in uses.items())
            if uses and not tied_to_the_outside:  # A weight cannot be in two groups.
                fully_shard(block, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
        fully_shard(model, mesh=mesh, reshard_after_forward=False, mp_policy=policy)
    compat.allow_unused_parameters(model)


def gather_on_demand(model: nn.Module, least_of_all: Callable[[int], int]) -> Gatherer:
    """From now on `inference` leaves the model's blocks sharded."""
    _GATHERERS[model] = Gatherer(_groups(model)[1:], least_of_all)
    return _GATHERERS[model]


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


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost ModuleLists, which is how models hold their layers."""
    for child in module.children():
        can_be_called = type(child).forward is not nn.Module.forward
        if isinstance(module, nn.ModuleList) and can_be_called:
            yield child
        else:
            yield from blocks_of(child)


def _groups(model: nn.Module) -> list[Any]:
    """The modules whose weights are gathered together: the model itself, and then its blocks."""
    return [module for module in model.modules() if hasattr(module, "unshard")]


@contextmanager
def _callable_at_will(model: nn.Module) -> Iterator[None]:
    """Within this each process can call the model as often as it likes. All must enter together."""
    gatherer = _GATHERERS.get(model)
    held = _groups(model) if gatherer is None else _groups(model)[:1]
    for group in held:
        group.set_reshard_after_forward(False, recurse=False)
        group.unshard()
    with nullcontext() if gatherer is None else gatherer.on_demand():
        yield  # After an error there is nothing to put back: all processes end.
    for group in held:
        group.set_reshard_after_forward(group is not model, recurse=False)
        group.reshard()


@contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, without gradients. All processes must enter together.

    Afterwards each module has its own mode back, so that a frozen BatchNorm stays frozen.
    """
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad(), _callable_at_will(model):
            yield
    finally:
        for module, training in modes:
            module.training = training
