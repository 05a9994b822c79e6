"""Every use of something private in torch or Accelerate. Each says when it can go, and has a test in test_compat.py."""

import inspect
from typing import Any, cast

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DynamoBackend, TorchDynamoPlugin
from torch import Tensor, nn
from torch.utils.data._utils.pin_memory import pin_memory as _pin_memory

BROADCAST_BUCKET_BYTES = 2**26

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


def compiles(accelerator: Accelerator) -> bool:
    """Whether `prepare_model` will compile. It can go with `set_compile_backend`."""
    return bool(accelerator.state.dynamo_plugin.backend != DynamoBackend.NO)


def set_compile_backend(accelerator: Accelerator, backend: str) -> None:
    """Whether compiling pays is known only once the data is. It can go when `prepare_model` takes a backend."""
    accelerator.state.dynamo_plugin = TorchDynamoPlugin(backend=backend)


def cpu_has_amx() -> bool:
    """Whether the CPU has matrix units that this process may use. It can go when torch.cpu can ask for both."""
    return torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()


def default_store() -> dist.Store:
    """The process group's key-value store. It can go when every supported torch gives it from the group."""
    return dist.distributed_c10d._get_default_store()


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


def pin_memory(batch: Any) -> Any:
    """Pin each tensor of a nested batch, as a DataLoader does. It can go when torch exports the function."""
    return _pin_memory(batch)


def end_workers(loader_iterator: Any) -> None:
    """End a DataLoader's workers now. It can go when the iterator has a `close` that does not wait on a stuck one."""
    loader_iterator._shutdown_workers()
    for worker in loader_iterator._workers:
        worker.kill()  # One that is stuck in an example ignores the SIGTERM that it was just sent.
