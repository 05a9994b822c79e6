"""The Accelerator, set up as the flags and the launcher ask, and the few collectives that the loop needs."""

import logging
import os
import platform
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn

from accel_trainer.config.durations import parse_seconds
from accel_trainer.config.schema import Config
from accel_trainer.errors import UsageError, out_of_memory
from accel_trainer.runtime import compat, fsdp, hardware, launcher, rendezvous

log = logging.getLogger(__name__)
T = TypeVar("T")

COMPILE_FROM_STEPS = 5000
#: For waits that may rightly take hours, as while one process prepares data. A dead one is noticed by its heartbeat.
PATIENT_TIMEOUT = timedelta(days=7)


class Runtime:
    def __init__(self, config: Config) -> None:
        if launcher.wants_deepspeed():
            raise UsageError("The launcher asks for DeepSpeed, which is not supported. Use --parallel fsdp.")
        self.config = config
        cuda = hardware.choose_device_type(config) == "cuda"
        self.precision = hardware.choose_precision(config, cuda)
        self.has_fast_bf16 = self.precision == "bf16" and (cuda or compat.cpu_has_amx())
        self.threads = config.threads or launcher.threads()
        self.timeout = parse_seconds(config.timeout)
        hardware.configure_kernels(config, cuda)
        wants_fsdp = launcher.wants_fsdp() or config.parallel == "fsdp"

        # Besides allowing unused parameters, this keeps DDP from regrouping gradients after its first update.
        # Regrouping changes the order of sums, so a resumed run on three processes would not be bit-identical.
        self._ddp = DistributedDataParallelKwargs(find_unused_parameters=True)
        self.accelerator = self._start_accelerator(cuda)
        torch.set_num_threads(self.threads)  # Only now, because Accelerate may have set its own number.

        self.device: torch.device = self.accelerator.device if cuda else torch.device("cpu")
        self.scaler: torch.amp.GradScaler = self.accelerator.scaler or torch.amp.GradScaler("cpu", enabled=False)
        self.rank: int = self.accelerator.process_index
        self.world_size: int = self.accelerator.num_processes
        self.is_main = self.rank == 0
        self.sharded = wants_fsdp and self.world_size > 1
        self.compiled = False
        self.all_reduce_seconds = 0.0
        self._check_processes()
        self._patient_group: Any = dist.new_group(timeout=PATIENT_TIMEOUT) if self.world_size > 1 else None

    def _start_accelerator(self, cuda: bool) -> Accelerator:
        compat.reset_accelerate()
        if cuda:
            os.environ.pop("ACCELERATE_USE_CPU", None)
        if launcher.world_size() > 1 and "MASTER_ADDR" in os.environ and not dist.is_initialized():
            rendezvous.join("nccl" if cuda else "gloo", self.timeout)
        warnings.filterwarnings("ignore", "OMP_NUM_THREADS/MKL_NUM_THREADS unset|`broadcast_buffers` is deprecated")
        accelerator = Accelerator(
            cpu=not cuda,
            mixed_precision="no" if self.precision == "fp32" else self.precision,
            kwargs_handlers=[self._ddp],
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
        if self.world_size > 1:
            return
        asked = launcher.option("num_processes")
        if asked not in (None, "1"):
            log.warning("The launcher started 1 process, not %s. For CPU processes use launch/cpu.sh %s.", asked, asked)

    def describe(self) -> dict[str, Any]:
        cuda = self.device.type == "cuda"
        return {
            "device": self.device.type,
            "hardware": torch.cuda.get_device_name(self.device) if cuda else f"{platform.machine()} CPU",
            "world_size": self.world_size,
            "sharded": self.sharded,
            "threads": self.threads,
            "precision": self.precision,
            "compiled": self.compiled,
        }

    # The model

    def prepare(self, model: nn.Module, total_steps: int = 0) -> nn.Module:
        """Move `model` to the device and make it autocast; return it wrapped or sharded, and compiled, as asked."""
        self._choose_compile_backend(total_steps)
        self.compiled = compat.compiles(self.accelerator)
        self.wait_for_all()
        stored = set(model.state_dict())
        self._ddp.broadcast_buffers = any(name in stored for name, _ in model.named_buffers())
        with out_of_memory("placing the model", "Use more GPUs with --parallel fsdp"):
            if self.sharded:
                fsdp.shard(model, self.device, self.world_size)
            else:
                model.to(self.device)
            # Accelerate's "evaluation mode" only means that it does not wrap for DDP.
            return self.accelerator.prepare_model(model, device_placement=False, evaluation_mode=self.sharded)

    def _choose_compile_backend(self, total_steps: int) -> None:
        """A backend that the launcher names stays, unless compiling is turned off."""
        pays = self.device.type == "cuda" and total_steps >= COMPILE_FROM_STEPS
        if self.config.compile == "off":
            compat.set_compile_backend(self.accelerator, "no")
        elif (self.config.compile == "on" or pays) and not compat.compiles(self.accelerator):
            compat.set_compile_backend(self.accelerator, "inductor")

    def reducing_gradients(self, model: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        """FSDP always reduces, since it could otherwise only keep unsharded gradients."""
        if enabled or self.sharded:
            return nullcontext()
        return self.accelerator.no_sync(model)

    # Collectives: all processes must call each together.

    def all_reduce(self, values: Tensor) -> Tensor:
        """Add `values` over all processes, in place."""
        if self.world_size > 1:
            began = time.perf_counter()
            dist.all_reduce(values)
            self.all_reduce_seconds += time.perf_counter() - began
        return values

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any process has it set."""
        if self.world_size == 1:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.int32, device=self.device)
        return self.all_reduce(votes).bool().tolist()

    def wait_for_all(self) -> None:
        self.gather(None)

    def gather(self, value: T) -> list[T]:
        """Every process's `value`, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self._patient_group)
        return values

    def on_main(self, function: Callable[[], T]) -> T:
        """Call `function` on process 0 and give its result to all, so that all take the same decision."""
        result: list[Any] = [function() if self.is_main else None]
        if self.world_size > 1:
            dist.broadcast_object_list(result, 0, self._patient_group)
        return result[0]

    def copy_from_main(self, tensors: list[Tensor]) -> None:
        if self.world_size > 1 and tensors:
            compat.broadcast_coalesced(tensors, source=0)
