"""Forming the process group, also when torchrun has restarted its workers."""

import atexit
import secrets
import time
from datetime import timedelta

import torch.distributed as dist

from accel_trainer.errors import RunError

#: Machines start at different times, and import torch from slow disks.
LEAST_JOIN_SECONDS = 600.0


def join(backend: str, timeout: float) -> None:
    """The group lasts until the process ends, so that a second run in it can use the same one."""
    patience = max(timeout, LEAST_JOIN_SECONDS)
    store, rank, world_size = next(dist.rendezvous("env://", timeout=timedelta(seconds=patience)))
    # torchrun keeps its store over a restart, and the addresses in it are then those of dead workers.
    own = dist.PrefixStore(_fresh_name(store, rank, world_size, time.monotonic() + patience), store)
    dist.init_process_group(backend, store=own, rank=rank, world_size=world_size, timeout=timedelta(seconds=timeout))
    atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _fresh_name(store: dist.Store, rank: int, world_size: int, deadline: float) -> str:
    """Process 0's random name, which it gives to each other process under that one's own.

    The count of restarts would not do, since machines can disagree on it.
    """
    name = secrets.token_hex(8)
    if rank:
        store.set(f"asking/{rank}", name)
        name = store.get(f"answer/{name}").decode()
        store.add(f"{name}/joined", 1)
    while not rank and store.add(f"{name}/joined", 0) < world_size - 1:
        if time.monotonic() > deadline:
            raise RunError(f"Not all {world_size} processes have joined. Check that every node was started.")
        for other in range(1, world_size):
            store.set(f"answer/{store.get(f'asking/{other}').decode()}", name)
        time.sleep(0.01)
    return name
