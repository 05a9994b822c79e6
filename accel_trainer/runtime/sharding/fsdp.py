"""FSDP2, applied in the same way on every kind of device, and using a model that may be sharded."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn

from accel_trainer.errors import UsageError
from accel_trainer.runtime import compat
from accel_trainer.runtime.hardware import kernels_for_any_shape
from accel_trainer.runtime.modes import evaluation_mode
from accel_trainer.runtime.sharding import placement
from accel_trainer.runtime.sharding.deferred import is_deferred
from accel_trainer.runtime.sharding.dtensor import SHARD_AXIS

# Using a sharded model when the processes do not all call it equally often, as in evaluating and sampling.
#
# Gathering a block takes every process. So before each block a process says which one it wants, and all gather the
# earliest that anyone wants. A process that has nothing left to compute goes on answering until no other has.


class Gatherer:
    def __init__(self, blocks: list[Any], least_of_all: Callable[[int], int]) -> None:
        """`least_of_all` is a collective: the least of the numbers that the processes give it."""
        self._blocks = blocks
        self._least_of_all = least_of_all
        self._nothing = len(blocks)  # What a process wants when it is idle.
        self._latest = self._nothing
        self._is_on = False

    @contextmanager
    def on_demand(self) -> Iterator[None]:
        """All processes must enter together, and call `serve` before any other collective within."""
        with ExitStack() as hooks:
            for number, block in enumerate(self._blocks):
                hooks.enter_context(block.register_forward_pre_hook(partial(self._ask_for, number), prepend=True))
            self._is_on = True
            yield  # After an error there is no one to serve: all processes end.
            self.serve()
            self._is_on = False

    def serve(self) -> None:
        """Gather what the others want, until all are idle."""
        while self._is_on and self._gather_earliest(self._nothing) != self._nothing:
            pass

    def _ask_for(self, number: int, block: object, inputs: object) -> None:
        while self._gather_earliest(number) != number:
            pass

    def _gather_earliest(self, wanted: int) -> int:
        # A block shards itself again after its forward pass. But this process may not have called it, or failed in it.
        if self._latest != self._nothing:
            self._blocks[self._latest].reshard()
        self._latest = self._least_of_all(wanted)
        if self._latest != self._nothing:
            self._blocks[self._latest].unshard()
        return self._latest


# Sharding

_GATHERERS: WeakKeyDictionary[nn.Module, Gatherer] = WeakKeyDictionary()
_BESIDE: WeakKeyDictionary[nn.Module, Sequence[nn.Module]] = WeakKeyDictionary()
#: The groups that are sharded again after their forward pass.
_RESHARDING: WeakSet[nn.Module] = WeakSet()


@dataclass(frozen=True)
class Sharding:
    reshards: bool = True  # Whether a block is gathered again for its backward pass, or stays so until then.
    offloads: bool = False  # Whether the shards and their gradients are on the host.
    class_names: tuple[str, ...] = ()  # Of the modules that are gathered on their own. Default: the blocks.
    least_parameters: float = 0  # A smaller block is gathered with the rest of the model.

    def units_of(self, model: nn.Module) -> list[nn.Module]:
        """The modules that are gathered on their own."""
        if not self.class_names:
            return [block for block in blocks_of(model) if placement.count_parameters(block) >= self.least_parameters]
        if missing := set(self.class_names) - {type(module).__name__ for module in model.modules()}:
            blocks = ", ".join(sorted({type(block).__name__ for block in blocks_of(model)}))
            raise UsageError(
                f"The launcher's fsdp_transformer_layer_cls_to_wrap names {', '.join(sorted(missing))}, which this "
                f"model does not have. Leave it out, and its blocks are used{f' ({blocks})' if blocks else ''}."
            )
        units = list(self._outermost_named(model))
        if layers := {type(unit).__name__ for unit in set(units) - set(blocks_of(model)) if not list(unit.children())}:
            raise UsageError(
                f"The launcher's fsdp_transformer_layer_cls_to_wrap names {', '.join(sorted(layers))}. A single layer "
                "is not gathered on its own, since its weights may be used without calling it. Name only blocks."
            )
        return units

    def _outermost_named(self, module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if type(child).__name__ in self.class_names:
                yield child
            else:
                yield from self._outermost_named(child)


def make_mesh(device: torch.device, world_size: int, shards: int) -> Any:
    """Each `shards` processes in a row hold one copy of the model between them."""
    from torch.distributed.device_mesh import init_device_mesh

    if shards == world_size:
        return init_device_mesh(device.type, (shards,), mesh_dim_names=(SHARD_AXIS,))
    return init_device_mesh(device.type, (world_size // shards, shards), mesh_dim_names=("replica", SHARD_AXIS))


def shard(model: nn.Module, device: torch.device, mesh: Any, gathers_in_bf16: bool, sharding: Sharding) -> None:
    """Each block is unsharded only while it computes, and the rest of the model from forward to backward."""
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    _require_shardable(model)
    policy = MixedPrecisionPolicy()
    if gathers_in_bf16:  # Inputs keep their type: rotary tables, for one, need their 32 bits.
        policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)
    options: dict[str, Any] = {"mesh": mesh, "mp_policy": policy}
    weights_device = device
    if sharding.offloads and device.type != "cpu":
        options["offload_policy"] = CPUOffloadPolicy()
        weights_device = torch.device("cpu")

    without_values = placement.on_meta_meanwhile(model, weights_device, device) if is_deferred(model) else nullcontext()
    with without_values, compat.integers_as_parameters():
        for parameter in model.parameters():
            if not parameter.is_contiguous():
                parameter.data = parameter.data.contiguous()
        uses_in_model = _parameter_uses(model)
        for block, uses in [(block, _parameter_uses(block)) for block in sharding.units_of(model)]:
            tied_to_the_outside = any(count != uses_in_model[key] for key, count in uses.items())
            if uses and not tied_to_the_outside:  # A weight cannot be in two groups.
                fully_shard(block, reshard_after_forward=sharding.reshards, **options)
        fully_shard(model, reshard_after_forward=False, **options)
    if sharding.reshards:
        _RESHARDING.update(_groups(model)[1:])
    compat.allow_unused_parameters(model)


def use_together(model: nn.Module, others: Sequence[nn.Module]) -> None:
    """From now on `inference` of `model` also lets each process call `others` as often as it likes."""
    _BESIDE[model] = others


def _roots_and_blocks(model: nn.Module) -> tuple[list[Any], list[Any]]:
    """The groups of the model and of those beside it."""
    of_each = [_groups(each) for each in (model, *_BESIDE.get(model, ()))]
    return [root for groups in of_each for root in groups[:1]], [block for groups in of_each for block in groups[1:]]


def gather_on_demand(model: nn.Module, least_of_all: Callable[[int], int]) -> Gatherer:
    """From now on `inference` leaves the model's blocks sharded."""
    _GATHERERS[model] = Gatherer(_roots_and_blocks(model)[1], least_of_all)
    return _GATHERERS[model]


def _require_shardable(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.ndim == 0:
            raise UsageError(f"--parallel fsdp cannot split the scalar {name}. Give it the shape (1,), or use ddp.")
    dtypes = sorted({str(parameter.dtype) for parameter in model.parameters() if parameter.requires_grad})
    if len(dtypes) > 1:
        raise UsageError(f"--parallel fsdp needs trained parameters of one type, not {' and '.join(dtypes)}.")


def _parameter_uses(module: nn.Module) -> Counter[int]:
    """How often each parameter is used: by id, so that the unsharded parameters are not kept alive."""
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
    roots, blocks = _roots_and_blocks(model)
    held = roots + blocks if gatherer is None else roots
    for group in held:
        group.set_reshard_after_forward(False, recurse=False)
        group.unshard()
    with nullcontext() if gatherer is None else gatherer.on_demand():
        yield  # After an error there is nothing to put back: all processes end.
    for group in held:
        group.set_reshard_after_forward(group in _RESHARDING, recurse=False)
        group.reshard()


@contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, without gradients. All processes must enter together."""
    with evaluation_mode(model), torch.no_grad(), kernels_for_any_shape(), _callable_at_will(model):
        yield
