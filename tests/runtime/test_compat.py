"""What we rely on in torch's and Accelerate's private parts. A new version that changes one fails here first."""

import multiprocessing
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from harness import FORKS, free_port, start_server
from torch import nn
from torch.utils.data import DataLoader

from accel_trainer.runtime import compat


@pytest.fixture
def _fresh_accelerate():
    compat.reset_accelerate()
    yield
    compat.reset_accelerate()


def test_the_foreach_operations_change_each_tensor_in_place():
    tensors = [torch.zeros(2), torch.zeros(1)]
    compat.foreach_copy_(tensors, [torch.tensor([1.0, 2.0]), torch.tensor([3.0])])
    compat.foreach_mul_(tensors, 2.0)
    compat.foreach_add_(tensors, [torch.ones(2), torch.ones(1)], alpha=-2)
    compat.foreach_lerp_(tensors, [torch.full((2,), 8.0), torch.full((1,), 8.0)], 0.25)
    assert [tensor.tolist() for tensor in tensors] == [[2.0, 3.5], [5.0]]


@pytest.mark.usefixtures("_fresh_accelerate")
def test_after_a_reset_a_second_accelerator_has_its_own_precision():
    Accelerator(cpu=True, mixed_precision="bf16")
    with pytest.raises(ValueError, match="already been initialized"):
        Accelerator(cpu=True, mixed_precision="no")
    compat.reset_accelerate()
    assert Accelerator(cpu=True, mixed_precision="no").mixed_precision == "no"


@pytest.mark.usefixtures("_fresh_accelerate")
def test_fp16_on_a_cpu_casts_and_scales_only_once_it_is_enabled():
    def computes_in():
        model, seen = nn.Sequential(nn.Linear(2, 2)), []
        model[0].register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
        accelerator.prepare_model(model)(torch.ones(2))
        return seen[0]

    accelerator = Accelerator(cpu=True, mixed_precision="fp16")
    assert computes_in() == torch.float32 and accelerator.scaler is None
    compat.enable_fp16_on_cpu(accelerator)
    assert computes_in() == torch.float16 and accelerator.scaler.scale(torch.ones(())) == 2**16


@pytest.mark.parametrize(("is_listed", "is_allowed"), [(True, True), (True, False), (False, True)])
def test_amx_needs_both_the_units_and_the_kernels_leave(monkeypatch, is_listed, is_allowed):
    assert torch.cpu._is_amx_tile_supported() == ("amx_tile" in Path("/proc/cpuinfo").read_text())
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: is_listed)
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: is_allowed)
    assert compat.cpu_has_amx() == (is_listed and is_allowed)


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.arange(4.0) for _ in range(2))

    def forward(self, used):
        return sum(self.weights[index].sum() for index in used)


def use_the_distributed_parts(rank, port):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    compat.default_store().set(f"from/{rank}", "hello")
    assert compat.default_store().get(f"from/{1 - rank}") == b"hello"

    tensors = [torch.full((2,), rank + 1.5), torch.full((), rank + 7)]
    compat.broadcast_coalesced(tensors, source=0)
    assert [tensor.tolist() for tensor in tensors] == [[1.5, 1.5], 7]

    model = fully_shard(Halves(), mesh=init_device_mesh("cpu", (2,)))
    rows = compat.local_shard(model.weights[0])
    assert rows.tolist() == [2 * rank, 2 * rank + 1] and not rows.requires_grad
    rows.zero_()
    assert model.weights[0].full_tensor().tolist() == [0, 0, 0, 0]

    compat.allow_unused_parameters(model)
    can_differ = hasattr(model, "set_reduce_scatter_unused_params")
    model([rank] if can_differ else [0, 1]).backward()
    assert compat.local_shard(model.weights[1].grad).tolist() == [0.5 if can_differ else 1.0] * 2

    impatient = dist.new_group(backend="gloo")
    compat.set_timeout(impatient, timedelta(seconds=0.2))
    if rank == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            dist.all_reduce(torch.ones(1), group=impatient)
    dist.barrier()
    os._exit(0)


def test_the_store_the_broadcast_shards_and_timeouts_work_between_two_processes():
    start_server()
    port = free_port()
    processes = [FORKS.Process(target=use_the_distributed_parts, args=(rank, port)) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0, 0]


def test_packed_weights_become_frozen_parameters_for_a_while():
    packed = torch.zeros(2, dtype=torch.uint8)
    with compat.integers_as_parameters():
        assert not nn.Parameter(packed).requires_grad and nn.Parameter(torch.zeros(2)).requires_grad
    with pytest.raises(RuntimeError, match="floating point"):
        nn.Parameter(packed)


def test_pinning_reaches_each_tensor_of_a_nested_batch(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *device: "pinned")
    assert compat.pin_memory({"a": [torch.ones(1), 3], "b": torch.ones(1)}) == {"a": ["pinned", 3], "b": "pinned"}


class StuckAfterOne:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(600 if index else 0)
        return index


def test_a_stuck_loader_worker_is_ended(monkeypatch):
    monkeypatch.setattr(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 0.1)
    batches = iter(DataLoader(StuckAfterOne(), num_workers=1, multiprocessing_context="fork"))
    next(batches)
    (worker,) = multiprocessing.active_children()
    time.sleep(0.3)  # Until it has begun the second example.
    compat.end_workers(batches)
    worker.join(30)
    assert worker.exitcode == -signal.SIGKILL


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_the_eager_optimizers_step_as_torchs_do(name):
    def trained(kind):
        weight = nn.Parameter(torch.arange(4.0))
        optimizer = kind([weight], lr=0.1, weight_decay=0.1, fused=True)
        for _ in range(3):
            weight.square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return weight

    assert torch.equal(trained(getattr(compat, name)), trained(getattr(torch.optim, name)))


class Hollow(torch.Tensor):
    __torch_function__ = compat.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        raise LookupError(operation)


def operation_behind(call):
    with pytest.raises(LookupError) as caught:
        call()
    return caught.value.args[0]


def test_a_tensor_without_values_has_a_shape_and_hands_over_each_operation():
    hollow = compat.without_values(Hollow, torch.empty(2**20, 2**20, dtype=torch.bfloat16, device="meta"))
    assert (hollow.shape, hollow.dtype, hollow.device.type) == ((2**20, 2**20), torch.bfloat16, "cpu")
    assert operation_behind(hollow.float).overloadpacket is compat.to_copy
    assert compat.is_in_place(operation_behind(hollow.zero_))
    assert not compat.is_in_place(operation_behind(hollow.neg))


def test_setting_data_passes_a_subclass_by():
    class Guarded(torch.Tensor):
        data = property(lambda tensor: None)

    tensor = torch.zeros(2).as_subclass(Guarded)
    compat.set_data(tensor, torch.ones(3))
    assert tensor.tolist() == [1, 1, 1]


def test_a_dispatch_mode_sees_the_reading_of_a_scalar():
    seen = []

    class Watching(compat.DispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.append(operation)
            return operation(*args, **kwargs or {})

    one = torch.ones(())
    with Watching():
        one.item()
    assert seen == [compat.read_scalar]


def test_mapping_reaches_values_of_one_kind_at_any_depth():
    assert compat.map_nested(int, str, {"a": [1, (2, 0.5)]}) == {"a": ["1", ("2", 0.5)]}


def test_fake_tensors_take_no_memory_and_a_fake_group_needs_no_other_process():
    with compat.fake_group(8), compat.fake_tensor_mode():
        petabytes = torch.ones(2**25, 2**25)
        dist.all_reduce(petabytes)
        assert (dist.get_rank(), dist.get_world_size(), (petabytes + 1).numel()) == (0, 8, 2**50)
    assert not dist.is_initialized()


def test_the_compilers_options_exist():
    import torch._dynamo

    options = {"optimize_ddp": True, "skip_fwd_side_effects_in_bwd_under_checkpoint": False}
    with torch._dynamo.config.patch(options):
        compat.compile_blocks_whole()
        assert [getattr(torch._dynamo.config, name) for name in options] == [False, True]
