"""Forming the process group, also when torchrun has restarted its workers."""

import atexit
import secrets
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from accel_trainer.errors import RunError
from accel_trainer.runtime import launcher

#: Machines start at different times, and import torch from slow disks.
LEAST_JOIN_SECONDS = 600.0
#: NCCL's own timeout ends a process from C++, with no word in the run folder. The heartbeat's comes this much sooner.
NCCL_MARGIN_SECONDS = 60.0


def join(backend: str, timeout: float) -> None:
    """The group lasts until the process ends, so that a second run in it can use the same one."""
    patience = max(timeout, LEAST_JOIN_SECONDS)
    store, rank, world_size = next(dist.rendezvous("env://", timeout=timedelta(seconds=patience)))
    # torchrun keeps its store over a restart, and the addresses in it are then those of dead workers.
    deadline = time.monotonic() + patience
    name = _offer_name(store, world_size, deadline) if rank == 0 else _ask_for_name(store, rank)
    own = dist.PrefixStore(name, store)
    gpu = None
    if backend == "nccl":
        gpu = torch.device("cuda", launcher.local_rank())
        torch.cuda.set_device(gpu)
        timeout += NCCL_MARGIN_SECONDS
    limit = timedelta(seconds=timeout)
    dist.init_process_group(backend, store=own, rank=rank, world_size=world_size, timeout=limit, device_id=gpu)
    atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _offer_name(store: dist.Store, world_size: int, deadline: float) -> str:
    """On process 0: choose a random name, and give it to each other process under that one's own random token.

    The count of restarts would not do as the name, since machines can disagree on it.
    """
    name = secrets.token_hex(8)
    while store.add(f"{name}/joined", 0) < world_size - 1:
        if time.monotonic() > deadline:
            raise RunError(f"Not all {world_size} processes have joined. Check that every node was started.")
        for rank in range(1, world_size):
            token = store.get(f"asking/{rank}").decode()  # It may still be a dead worker's, hence the loop.
            store.set(f"answer/{token}", name)
        time.sleep(0.01)
    return name


def _ask_for_name(store: dist.Store, rank: int) -> str:
    token = secrets.token_hex(8)
    store.set(f"asking/{rank}", token)
    name = store.get(f"answer/{token}").decode()
    store.add(f"{name}/joined", 1)
    return name
