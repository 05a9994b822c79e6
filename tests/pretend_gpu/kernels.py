"""The CPU's kernel in the place of each of CUDA's. It works on the very memory of the "device's" tensors."""

import collections
import contextlib
import sys
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

from pretend_gpu import rules
from pretend_gpu.cuda_only import KERNELS

#: These launch nothing, so torch's own serve.
BOOKKEEPING = {
    *("empty", "empty_strided", "_efficientzerotensor", "resize_", "set_", "is_set_to", "record_stream"),
    *("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("is_pinned", "_pin_memory", "_fused_sdp_choice"),
}
#: These have no entry of their own for CUDA, and choose its code further down.
FOR_ANY_DEVICE = {"aten::copy_", "aten::convolution", "aten::convolution_backward"}

#: How often each kernel has run in this process.
launches = collections.Counter()
_libraries = []  # A library's kernels go when it does.


def replace(namespace):
    library = torch.library.Library(namespace, "IMPL")
    _libraries.append(library)
    for full_name in torch._C._dispatch_get_all_op_names():
        own_namespace, _, overloaded = full_name.partition("::")
        name, _, overload = overloaded.partition(".")
        if own_namespace != namespace or name in BOOKKEEPING:
            continue
        if full_name in FOR_ANY_DEVICE or torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA"):
            operation = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
            with warnings.catch_warnings(action="ignore"):  # Of overriding a kernel.
                library.m.impl(overloaded, "CUDA", _Kernel(operation, name, KERNELS.get(overloaded)), False)


class _Kernel:
    def __init__(self, operation, name, replacement):
        self.operation = operation
        self.name = name
        self.replacement = replacement

    def __call__(self, *arguments, **options):
        if "torch._dynamo" not in sys.modules:
            return self.launch(arguments, options)
        tracer = torch._C._dynamo.eval_frame.set_eval_frame(None)  # Or dynamo would trace the kernel's own code.
        try:
            return self.launch(arguments, options)
        finally:
            torch._C._dynamo.eval_frame.set_eval_frame(tracer)

    def launch(self, arguments, options):
        leaves = tree_leaves((arguments, options))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        device = next((tensor.device for tensor in tensors if tensor.is_cuda), None) or options["device"]
        rules.check(self.operation, self.name, arguments, tensors)
        if rules.waits(self.name, arguments, options):
            torch.cuda.current_stream().synchronize()  # Of which set_sync_debug_mode warns.
        launches[self.name] += 1

        randomness = contextlib.nullcontext()
        if torch.Tag.nondeterministic_seeded in self.operation.tags:
            randomness = _drawing_from(
                next((leaf for leaf in leaves if isinstance(leaf, torch.Generator)), None), device
            )
        transfer = _Transfer(device)
        with torch._C._DisableTorchDispatch(), torch.autocast("cpu", enabled=False), randomness:
            arguments, options = tree_map(transfer.to_host, (arguments, options))
            return tree_map(transfer.to_device, self.on_the_cpu(arguments, options))

    def on_the_cpu(self, arguments, options):
        if self.replacement is not None:
            return self.replacement(*arguments, **options)
        try:
            return self.operation(*arguments, **options)
        except RuntimeError as error:
            if "Expected a value of type 'Tensor'" not in str(error):
                raise
        # The dispatcher has unwrapped a number that stood for a tensor, and another overload takes that.
        return self.operation.overloadpacket(*arguments, **options)


class _Transfer:
    """Of one call's arguments to the host, and of its results back."""

    def __init__(self, device):
        self.device = device
        self.given = []  # Pairs of what the CPU's kernel got, and what the caller gave.

    def to_host(self, value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if isinstance(value, torch.Generator):
            return None
        if not isinstance(value, torch.Tensor):
            return value
        self.given.append((_seen_from_the_host(value) if value.is_cuda else value.detach(), value))
        return self.given[-1][0]

    def to_device(self, result):
        if not isinstance(result, torch.Tensor):
            return result
        target = next((original for given, original in self.given if given is result), None)
        if target is None:
            laid_out = result.contiguous() if 0 in result.stride() else result
            target = torch.empty_strided(result.shape, laid_out.stride(), dtype=result.dtype, device=self.device)
        elif target.shape == result.shape:
            return target
        else:  # An `out` of another size.
            target.resize_(result.shape)
        _seen_from_the_host(target).copy_(result)
        return target


def _seen_from_the_host(tensor):
    if not tensor.numel():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    storage = tensor.untyped_storage()
    if not storage.nbytes():  # As FSDP leaves a weight that is not gathered.
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


@contextlib.contextmanager
def _drawing_from(generator, device):
    """What the CPU draws within depends on the device's generator alone, so that one must be seeded and restored."""
    if generator is None:
        generator = torch.cuda.default_generators[torch.cuda._utils._get_device_index(device, optional=True)]
    if generator.device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    host_state = torch.get_rng_state()
    torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)))
    try:
        yield
    finally:
        torch.set_rng_state(host_state)
