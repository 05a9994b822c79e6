"""Forming the process group, also when torchrun has restarted its workers."""

import atexit
import contextlib
import ipaddress
import os
import secrets
import socket
import time
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from accel_trainer.errors import RunError
from accel_trainer.runtime.launch import launcher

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
    if world_size > launcher.local_world_size():
        _make_gloo_reachable(own, is_last=rank == world_size - 1)
    gpu = None
    if "nccl" in backend:
        gpu = torch.device("cuda", launcher.local_rank())
        torch.cuda.set_device(gpu)
        timeout += NCCL_MARGIN_SECONDS
    limit = timedelta(seconds=timeout)
    dist.init_process_group(backend, store=own, rank=rank, world_size=world_size, timeout=limit, device_id=gpu)
    atexit.register(_leave)


def stand_alone(backend: str) -> None:
    """A group of this process alone, which FSDP needs even then."""
    torch.cuda.set_device(torch.cuda.current_device())  # Or the mesh warns that none was chosen.
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    atexit.register(_leave)


def _make_gloo_reachable(store: dist.Store, is_last: bool) -> None:
    """gloo listens on the address of this machine's name. Many systems give loopback for that, which no other reaches.

    The first machine's own idea of MASTER_ADDR may be loopback too, so the last says by which address it came.
    """
    if is_last:
        store.set("first_machine", _address_of(os.environ["MASTER_ADDR"]) or "")
    first_machine = store.get("first_machine").decode()
    if "GLOO_SOCKET_IFNAME" in os.environ or not first_machine or _address_of(socket.gethostname()):
        return
    family = socket.AF_INET6 if ":" in first_machine else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((first_machine, int(os.environ["MASTER_PORT"])))  # That picks a route, and sends nothing.
        own_address = probe.getsockname()[0]
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == own_address for each in addresses):
            os.environ["GLOO_SOCKET_IFNAME"] = interface


def _address_of(host: str) -> str | None:
    """A host's address, or None if it has none that another machine could reach."""
    with contextlib.suppress(OSError):
        address = str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
        return None if ipaddress.ip_address(address).is_loopback else address
    return None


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
