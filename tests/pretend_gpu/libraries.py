"""gloo in NCCL's place, and eager code in Inductor's."""

import functools

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

COLLECTIVES = (
    *("allreduce", "broadcast", "allgather", "alltoall_base", "_allgather_base", "_reduce_scatter_base"),
    *("all_gather_single", "reduce_scatter_single", "all_to_all_single"),  # torch 2.14's names for the last three.
)


def replace_nccl():
    """As under NCCL, a group takes tensors on the host only if it was made with gloo too."""
    made_with_gloo = set()
    init_process_group = dist.init_process_group
    new_group = dist.new_group

    @functools.wraps(init_process_group)
    def init_over_gloo(backend=None, *arguments, device_id=None, **options):
        init_process_group("gloo" if "nccl" in str(backend) else backend, *arguments, **options)
        if backend != "nccl":
            made_with_gloo.add(dist.group.WORLD)

    @functools.wraps(new_group)
    def new_group_noted(*arguments, **options):
        group = new_group(*arguments, **options)
        if options.get("backend") == "gloo":
            made_with_gloo.add(group)
        return group

    def checked(collective):
        def call(group, *arguments, **options):
            is_on_the_host = any(isinstance(each, torch.Tensor) and each.is_cpu for each in tree_leaves(arguments))
            if is_on_the_host and not made_with_gloo & {group, dist.group.WORLD}:
                raise RuntimeError("No backend type associated with device type cpu")
            return collective(group, *arguments, **options)

        return call

    dist.init_process_group = init_over_gloo
    dist.new_group = new_group_noted
    for name in COLLECTIVES:
        if hasattr(dist.ProcessGroup, name):
            setattr(dist.ProcessGroup, name, checked(getattr(dist.ProcessGroup, name)))


def replace_inductor():
    """Dynamo still traces, guards and breaks graphs. Each graph then runs as it is."""
    compile_for_real = torch.compile

    @functools.wraps(compile_for_real)
    def compile_eagerly(model=None, **options):
        if options.get("backend", "inductor") == "inductor":
            options |= {"backend": "eager", "mode": None, "options": None}
        return compile_for_real(model, **options)

    torch.compile = compile_eagerly
