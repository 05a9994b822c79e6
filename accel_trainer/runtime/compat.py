"""Every use of something private in torch or Accelerate. Each says when it can go, and has a test in test_compat.py."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch import Tensor, nn
from torch.utils import _python_dispatch, _pytree
from torch.utils.data._utils.pin_memory import pin_memory as _pin_memory

BROADCAST_BUCKET_BYTES = 2**26

TensorKind = TypeVar("TensorKind", bound=Tensor)

# One kernel for a whole list of tensors. These can go when torch names them without the underscore.
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_


class EagerOptimizer(torch.optim.Optimizer):
    """torch's optimizers import the compiler, which takes two seconds, only to tell it to leave them alone.

    This and the two below can go when torch does that without the import.
    """

    add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)


class Adam(EagerOptimizer, torch.optim.Adam):
    step = torch.no_grad()(inspect.unwrap(torch.optim.Adam.step))


class AdamW(EagerOptimizer, torch.optim.AdamW):
    step = torch.no_grad()(inspect.unwrap(torch.optim.AdamW.step))


def reset_accelerate() -> None:
    """Accelerate keeps its settings in globals, which would outlive an earlier run in this process.

    It can go when a second Accelerator may have other settings than the first.
    """
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def enable_fp16_on_cpu(accelerator: Accelerator) -> None:
    """Accelerate reports fp16 on a CPU, but neither casts nor scales. It can go when it does both."""
    accelerator.native_amp = True
    accelerator.scaler = torch.amp.GradScaler("cpu")


def use_expandable_segments() -> None:
    """Unlike the variable, this works after CUDA has started. It can go when torch has a public setter."""
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def cpu_has_amx() -> bool:
    """Whether the CPU has matrix units that this process may use. It can go when torch.cpu can ask for both."""
    return torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()


def cpu_has_avx512_bf16() -> bool:
    """It can go when every supported torch has `torch.cpu.get_capabilities`."""
    return torch.cpu._is_avx512_bf16_supported()


def onednn_has_bf16() -> bool:
    """On Arm this is whether the CPU has bf16. On x86 oneDNN also emulates it. It can go with the function above."""
    return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def default_store() -> dist.Store:
    """The process group's key-value store. It can go when every supported torch gives it from the group."""
    return dist.distributed_c10d._get_default_store()


def set_timeout(group: Any, timeout: timedelta) -> None:
    """It can go when a mesh takes a timeout for its groups."""
    dist.distributed_c10d._set_pg_timeout(timeout, group)


def broadcast_coalesced(tensors: list[Tensor], source: int) -> None:
    """Many tensors in few messages, as DDP sends buffers. It can go when torch.distributed has such a broadcast."""
    dist._broadcast_coalesced(cast(Any, dist.group.WORLD), tensors, BROADCAST_BUCKET_BYTES, source)


def local_shard(tensor: Any) -> Tensor:
    """A DTensor's own rows, outside autograd. It can go when `to_local` is as cheap, and records nothing."""
    return tensor._local_tensor.detach()


def allow_unused_parameters(sharded_model: nn.Module) -> None:
    """Without this, FSDP needs all processes to use the same parameters. The `hasattr` can go with torch 2.11."""
    if hasattr(sharded_model, "set_reduce_scatter_unused_params"):
        cast(Any, sharded_model).set_reduce_scatter_unused_params(True)


@contextmanager
def integers_as_parameters() -> Iterator[None]:
    """torch 2.11's FSDP makes each shard a trainable parameter at first, which fails for packed 4-bit weights.

    This can go when the oldest torch that we support passes `requires_grad` on, as 2.14 does.
    """
    plain_new = nn.Parameter.__new__

    def new(kind: Any, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        is_packed = data is not None and data.dtype == torch.uint8
        return plain_new(kind, data, requires_grad and not is_packed)

    nn.Parameter.__new__ = staticmethod(new)  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        nn.Parameter.__new__ = staticmethod(plain_new)  # type: ignore[method-assign,assignment]


def pin_memory(batch: Any) -> Any:
    """Pin each tensor of a nested batch, as a DataLoader does. It can go when torch exports the function."""
    return _pin_memory(batch)


def end_workers(loader_iterator: Any) -> None:
    """End a DataLoader's workers now. It can go when the iterator has a `close` that does not wait on a stuck one."""
    loader_iterator._shutdown_workers()
    for worker in loader_iterator._workers:
        worker.kill()  # One that is stuck in an example ignores the SIGTERM that it was just sent.


# What deferred and fake tensors are made with. Each can go when torch gives it a public name.

DispatchMode = _python_dispatch.TorchDispatchMode
no_torch_function: Any = torch._C._disabled_torch_function_impl
to_copy = torch.ops.aten._to_copy
read_scalar = torch.ops.aten._local_scalar_dense.default


def without_values(kind: type[TensorKind], like: Tensor) -> TensorKind:
    """A tensor of that subclass, on the CPU, whose operations all go to its `__torch_dispatch__`."""
    wrap: Any = Tensor._make_wrapper_subclass
    return wrap(kind, like.shape, strides=like.stride(), dtype=like.dtype, device="cpu")


def set_data(tensor: Tensor, other: Tensor) -> None:
    """`tensor.data = other`, past a subclass's own property."""
    cast(Any, torch._C.TensorBase).data.__set__(tensor, other)


def is_in_place(operation: Any) -> bool:
    return bool(operation._schema.is_mutable)


def map_nested(kind: type, convert: Callable[[Any], Any], nested: Any) -> Any:
    """A copy with `convert` applied to each value of that kind, in tuples, lists and dicts at any depth."""
    return _pytree.tree_map_only(kind, convert, nested)


def fake_tensor_mode() -> Any:
    """Within it, new tensors have a shape, a type and a device, and no memory."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


@contextmanager
def fake_group(world_size: int) -> Iterator[None]:
    """Within it, this is process 0 of a group whose collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def compile_blocks_whole() -> None:
    """Under DDP the compiler would cut each graph at the gradients' buckets, and it would give up on a checkpointed
    block that sets anything, as transformers' do. It can go when both are options of `torch.compile`.
    """
    import torch._dynamo

    torch._dynamo.config.optimize_ddp = False
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True


def versions_of(values: Iterable[object]) -> list[int]:
    """How often each of the tensors among them has been changed in place. This can go when torch makes that public."""
    return [value._version for value in values if isinstance(value, Tensor)]
