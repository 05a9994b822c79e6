"""The Accelerator, set up as the flags and the launcher ask, and the few collectives that the loop needs."""

import functools
import logging
import os
import platform
import sys
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from accelerate import Accelerator, AutocastKwargs, DistributedDataParallelKwargs
from accelerate.utils import convert_outputs_to_fp32
from torch import Tensor, nn

from accel_trainer.config.durations import parse_seconds
from accel_trainer.config.schema import Config
from accel_trainer.errors import UsageError, out_of_memory
from accel_trainer.hf.loading import without_hub_layers
from accel_trainer.machine import Machine, are_large
from accel_trainer.runtime import compat, hardware, processor
from accel_trainer.runtime.activation_checkpointing import checkpoint_activations
from accel_trainer.runtime.compiling import compile_block
from accel_trainer.runtime.hardware import Stopwatch
from accel_trainer.runtime.launch import launcher, rendezvous
from accel_trainer.runtime.launch.settings import LauncherSettings, given_settings
from accel_trainer.runtime.sharding import fsdp, placement
from accel_trainer.runtime.sharding.deferred import is_deferred
from accel_trainer.runtime.sharding.dtensor import is_sharded
from accel_trainer.runtime.sharding.fsdp import Gatherer
from accel_trainer.runtime.sharing import share_the_cores

log = logging.getLogger(__name__)
T = TypeVar("T")

COMPILE_FROM_STEPS = 5000
COMPILE_LARGE_FROM_STEPS = 200
#: For waits that may rightly take hours, as while one process prepares data. A dead one is noticed by its heartbeat.
PATIENT_TIMEOUT = timedelta(days=7)


class Runtime:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.launcher = LauncherSettings(given_settings(), config, sys.argv)
        settings = self.launcher.config
        cuda = hardware.choose_device_type(settings) == "cuda"
        hardware.configure_kernels(settings, cuda)
        self.precision = hardware.choose_precision(settings, cuda)
        self.training_precision = self.precision
        self._bf16_is_native = cuda or processor.has_bf16()
        self._is_in_an_update = False
        self.threads = settings.threads or launcher.threads()
        self.timeout = parse_seconds(config.timeout)
        self.parallel = settings.parallel
        self.sharding = self.launcher.sharding()
        self.offloads = settings.cpu_offload and cuda

        # Besides allowing unused parameters, this keeps DDP from regrouping gradients after its first update.
        # Regrouping changes the order of sums, so a resumed run on three processes would not be bit-identical.
        self._ddp = DistributedDataParallelKwargs(find_unused_parameters=True, gradient_as_bucket_view=True)
        self.accelerator = self._start_accelerator(cuda)
        torch.set_num_threads(self.threads)  # Only now, because Accelerate may have set its own number.
        if self.threads > 1 and not cuda:
            share_the_cores()

        self.device: torch.device = self.accelerator.device if cuda else torch.device("cpu")
        #: Where the weights, their gradients and the optimizer's state are kept.
        self.weights_device = torch.device("cpu") if self.offloads else self.device
        self.scaler: torch.amp.GradScaler = self.accelerator.scaler or torch.amp.GradScaler("cpu", enabled=False)
        self.rank: int = self.accelerator.process_index
        self.world_size: int = self.accelerator.num_processes
        self.is_main = self.rank == 0
        self.compiled = False
        self.waiting = Stopwatch()
        self._gatherer: Gatherer | None = None
        self._check_processes()
        # Decisions go by gloo on any device. They then wait for no GPU, and take none of its memory.
        self._patient_group = self._control_group(PATIENT_TIMEOUT)
        self._voting_group = self._control_group(timedelta(seconds=self.timeout)) if cuda else None
        is_left_to_us = settings.precision == "auto" and not cuda
        self._may_train_in_bf16 = is_left_to_us and all(self.gather(self._bf16_is_native))
        self.shards = self._count_shards()
        self.sharded = self.shards > 1 or self.offloads
        self.model_was_deferred = False

    @property
    def has_fast_bf16(self) -> bool:
        return self.training_precision == "bf16" and self._bf16_is_native

    def _count_shards(self) -> int:
        if self.launcher.shards is not None:
            return self.launcher.shards
        if self.parallel == "hsdp":
            if len(set(self.gather(launcher.local_world_size()))) > 1:
                raise UsageError("--parallel hsdp needs the same number of processes on each machine.")
            return launcher.local_world_size()
        return self.world_size if self.parallel == "fsdp" or self.offloads else 1

    def _control_group(self, timeout: timedelta) -> Any:
        return dist.new_group(backend="gloo", timeout=timeout) if self.world_size > 1 else None

    def machine(self) -> Machine:
        return Machine(
            precision=self.precision,
            has_fast_bf16=self.has_fast_bf16,
            may_train_in_bf16=self._may_train_in_bf16,
            shards=self.shards,
            memory_bytes=hardware.memory_bytes(self.weights_device),
            wants_fixed_shapes=self.device.type == "cuda" or self.launcher.config.compile == "on",
        )

    def _start_accelerator(self, cuda: bool) -> Accelerator:
        compat.reset_accelerate()
        if cuda:
            os.environ.pop("ACCELERATE_USE_CPU", None)
        backend = "cpu:gloo,cuda:nccl" if cuda else "gloo"  # The group outlasts this run, and the next may offload.
        if self.offloads and dist.is_initialized() and dist.get_backend() == "nccl":
            raise UsageError(
                f"CPU offload needs a process group with the backend {backend!r}, and yours has only nccl."
            )
        if launcher.world_size() > 1 and "MASTER_ADDR" in os.environ and not dist.is_initialized():
            rendezvous.join(backend, self.timeout)
        elif launcher.world_size() == 1 and self.offloads and not dist.is_initialized():
            rendezvous.stand_alone(backend)
        warnings.filterwarnings("ignore", "OMP_NUM_THREADS/MKL_NUM_THREADS unset|`broadcast_buffers` is deprecated")
        accelerator = Accelerator(
            cpu=not cuda,
            mixed_precision="no" if self.precision == "fp32" else self.precision,
            kwargs_handlers=[self._ddp],
            dynamo_backend="no",  # Whether compiling pays is known only once the data is, so `prepare` does it.
        )
        if self.precision == "fp16" and not cuda:
            compat.enable_fp16_on_cpu(accelerator)
        return accelerator

    def _check_processes(self) -> None:
        if self.world_size != launcher.world_size():
            raise UsageError(
                f"WORLD_SIZE is {launcher.world_size()}, but {self.world_size} process(es) joined. "
                "Start the run with torchrun, `accelerate launch` or launch/cpu.sh."
            )

    def describe(self) -> dict[str, Any]:
        cuda = self.device.type == "cuda"
        return {
            "device": self.device.type,
            "hardware": torch.cuda.get_device_name(self.device) if cuda else f"{platform.machine()} CPU",
            "world_size": self.world_size,
            "sharded": self.sharded,
            "shards": self.shards,
            "offloaded": self.offloads,
            "activation_checkpointing": self.launcher.config.activation_checkpointing,
            "threads": self.threads,
            "precision": self.training_precision,
            "scoring_precision": self.precision,
            "compiled": self.compiled,
            "launcher": self.launcher.honoured(),
        }

    # The model

    def choose_training_precision(self, model: nn.Module, keeps_to_fp32: bool = False) -> None:
        """Under `--precision auto` on a CPU, take updates in bf16 if that is quicker. Call it before `prepare`."""
        if self._may_train_in_bf16 and not keeps_to_fp32 and processor.gains_from_bf16(model):
            self.training_precision = "bf16"

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Within this, prepared models compute in the training precision."""
        self._is_in_an_update = True
        try:
            yield
        finally:
            self._is_in_an_update = False

    def _use_bf16_in_updates(self, model: nn.Module) -> None:
        """Accelerate's autocast would also round scores."""
        is_a_method = hasattr(model.forward, "__func__")  # It must stay one, or a copy would call the original.
        exact = getattr(model.forward, "__func__", model.forward)
        quick = convert_outputs_to_fp32(torch.autocast("cpu", torch.bfloat16, cache_enabled=False)(exact))

        @functools.wraps(exact)
        def forward(*inputs: Any, **keywords: Any) -> Any:
            return (quick if self._is_in_an_update else exact)(*inputs, **keywords)

        model.forward = types.MethodType(forward, model) if is_a_method else forward

    def prepare(
        self, model: nn.Module, total_steps: int = 0, by_block: bool = False, frozen: Sequence[nn.Module] = ()
    ) -> nn.Module:
        """Move `model` to the device and make it autocast; return it wrapped or sharded, and compiled, as asked.

        The `frozen` models are placed beside it.
        """
        if any(map(is_sharded, model.parameters())):
            raise UsageError(
                "This model is still sharded or offloaded from an earlier run. Build it anew, and give that run's "
                "folder as `init_from`."
            )
        own = set(model.parameters())
        if any(weight in own for other in frozen for weight in other.parameters()):
            raise UsageError("A frozen model shares weights with the one that is trained. Give it a copy of them.")
        is_large = any(are_large(each.parameters()) for each in (model, *frozen))
        self.model_was_deferred = is_deferred(model)
        processor.choose_fp32_products(model)
        self.compiled = self._compiles(total_steps, COMPILE_LARGE_FROM_STEPS if is_large else COMPILE_FROM_STEPS)
        compiling = self.launcher.compiling()
        recomputes = self.launcher.config.activation_checkpointing
        by_block = by_block or compiling.by_block or self.sharded or recomputes
        compiled_blocks = list(fsdp.blocks_of(model)) if self.compiled and by_block else []
        if compiled_blocks:
            compat.compile_blocks_whole()
        for block in compiled_blocks:
            compile_block(block, compiling.options)
        if recomputes:
            checkpoint_activations(model)
        if self.sharded or is_large:  # The cache would come to hold a 16-bit copy of the whole model.
            self.accelerator.autocast_handler = AutocastKwargs(cache_enabled=False)
        stored = set(model.state_dict())
        self._ddp.broadcast_buffers = any(name in stored for name, _ in model.named_buffers())

        if self.sharded and is_large:
            hardware.keep_no_large_blocks()
        self.wait_for_all()
        with out_of_memory("placing the model", "Use more GPUs with --parallel fsdp"):
            self._place(model)
            for other in frozen:
                self._place(without_hub_layers(other, self.config.trust_code).requires_grad_(False).eval())
                self.accelerator.prepare_model(other, device_placement=False, evaluation_mode=True)
            if self.training_precision != self.precision:
                for each in (model, *frozen):
                    self._use_bf16_in_updates(each)
            fsdp.use_together(model, frozen)
            self.wait_for_all()  # Reading weights may take one process much longer.
            if self.sharded and is_large:
                self._gatherer = fsdp.gather_on_demand(model, self._least_of_all)
            needs_ddp = self.world_size > 1 and not self.sharded
            # Accelerate's "evaluation mode" only means that it does not wrap for DDP.
            wrapped = self.accelerator.prepare_model(model, device_placement=False, evaluation_mode=not needs_ddp)
        if self.compiled and not compiled_blocks:
            return cast(nn.Module, torch.compile(wrapped, **compiling.options))
        return wrapped

    def _place(self, model: nn.Module) -> None:
        if self.sharded:
            if are_large(model.parameters()) and not is_deferred(model):
                log.info("Each process has built the whole model. Within `deferred_weights()` it would build its part.")
            fsdp.shard(model, self.device, self._mesh(), self._gathers_in_bf16(model), self.sharding)
        else:
            placement.compute_weights(model, self.device)
            model.to(self.device)

    def _mesh(self) -> Any:
        mesh = fsdp.make_mesh(self.device, self.world_size, self.shards)
        if mesh.ndim > 1 and dist.get_backend() != "fake":  # Its groups are new, with torch's default timeout.
            for group in mesh.get_all_groups():
                compat.set_timeout(group, timedelta(seconds=self.timeout + rendezvous.NCCL_MARGIN_SECONDS))
        return mesh

    def _gathers_in_bf16(self, model: nn.Module) -> bool:
        """Other models may have layers, such as BatchNorm, that need their weights in fp32."""
        return self.precision == "bf16" and is_deferred(model)

    def _compiles(self, total_steps: int, pays_from: int) -> bool:
        asked = self.launcher.config.compile
        return asked == "on" or (asked == "auto" and self.device.type == "cuda" and total_steps >= pays_from)

    def reducing_gradients(self, model: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        """FSDP always reduces, since it could otherwise only keep unsharded gradients."""
        if enabled or self.sharded:
            return nullcontext()
        return self.accelerator.no_sync(model)

    # Collectives: all processes must call each together.

    def all_reduce(self, values: Tensor, group: Any = None) -> Tensor:
        """Add `values` over all processes, in place."""
        if self.world_size > 1:
            self._serve_others()
            with self.waiting.running(on_the_gpu=values.is_cuda):
                dist.all_reduce(values, group=group)
        return values

    def _serve_others(self) -> None:
        """They may still be calling a sharded model, which they cannot do without this process."""
        if self._gatherer is not None:
            self._gatherer.serve()

    def _least_of_all(self, number: int) -> int:
        least = torch.tensor(number)
        dist.all_reduce(least, dist.ReduceOp.MIN, self._patient_group)
        return int(least)

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any process has it set."""
        if self.world_size == 1:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.int32)
        return self.all_reduce(votes, self._voting_group).bool().tolist()

    def wait_for_all(self) -> None:
        self.gather(None)

    def gather(self, value: T) -> list[T]:
        """Every process's `value`, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            self._serve_others()
            dist.all_gather_object(values, value, self._patient_group)
        return values

    def on_main(self, function: Callable[[], T]) -> T:
        """Call `function` on process 0 and give its result to all, so that all take the same decision."""
        result: list[Any] = [function() if self.is_main else None]
        if self.world_size > 1:
            self._serve_others()
            dist.broadcast_object_list(result, 0, self._patient_group)
        return result[0]

    def copy_from_main(self, tensors: list[Tensor]) -> None:
        if self.world_size > 1 and tensors:
            compat.broadcast_coalesced(tensors, source=0)
