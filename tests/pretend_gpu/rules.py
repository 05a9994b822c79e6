"""What CUDA's kernels refuse, and when they make the host wait. The CPU's in their place know nothing of either."""

import torch

#: The host needs their result, or its size.
READ_BY_THE_HOST = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "nms"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}
INDEXING = {"index", "_index_put_impl_"}
#: Besides pointwise operations, these take a single number on the host.
TAKE_HOST_SCALARS = ("where", "fill_", "masked_fill_", "index_fill_", "_index_put_impl_", "floor_divide", "isin")
TAKE_HOST_SCALARS += ("_foreach", "_scaled_dot")
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}


def waits(name, arguments, options):
    if name == "copy_":
        target, source, *rest = arguments
        is_non_blocking = rest[0] if rest else options.get("non_blocking")
        return target.is_cuda != source.is_cuda and not is_non_blocking
    if name in INDEXING:
        return _indexing_waits(*arguments[:3])
    if name == "repeat_interleave":
        return options.get("output_size") is None
    return name in READ_BY_THE_HOST


def _indexing_waits(tensor, indices, values=None):
    """Indices on the host are copied, and a mask's places are counted, unless it just marks where a number goes."""
    indices = [index for index in indices if index is not None]
    if any(index.is_cpu and index.ndim for index in indices):
        return True
    fills = values is not None and values.is_cpu and values.numel() == 1 and len(indices) == 1
    return not fills and any(index.dtype == torch.bool for index in indices)


def check(operation, name, arguments, tensors):
    if name in PRODUCTS and not arguments[0].is_floating_point():
        raise RuntimeError(f'"{name}_cuda" not implemented for {arguments[0].dtype}')
    if name == "copy_":
        return

    may_be_on_the_host = []
    if name in INDEXING and arguments[0].is_cuda:
        may_be_on_the_host += arguments[1]
    if torch.Tag.pointwise in operation.tags or name.startswith(TAKE_HOST_SCALARS):
        written = arguments[0] if name.endswith("_") else None
        may_be_on_the_host += [tensor for tensor in tensors if tensor.ndim == 0 and tensor is not written]
    excused = set(map(id, may_be_on_the_host))
    devices = {str(tensor.device) for tensor in tensors if tensor.is_cuda or id(tensor) not in excused}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {sorted(devices)}")
