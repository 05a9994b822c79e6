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
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DynamoBackend, TorchDynamoPlugin
from torch import Tensor, nn

from accel_trainer.config.durations import parse_seconds
from accel_trainer.config.schema import Config
from accel_trainer.errors import UsageError, out_of_memory
from accel_trainer.runtime import fsdp as sharding
from accel_trainer.runtime import launcher
from accel_trainer.runtime.malloc import keep_freed_memory
from accel_trainer.runtime.rendezvous import join

log = logging.getLogger(__name__)
T = TypeVar("T")

COMPILE_FROM_STEPS = 5000


class Runtime:
    def __init__(self, config: Config) -> None:
        self.config = config
        cuda = _uses_cuda(config)
        self.precision = _precision(config, cuda)
        self.threads = config.threads or launcher.threads()
        _configure_kernels(config, cuda)

        # Accelerate keeps its settings in globals, which would otherwise outlive an earlier run in this process.
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        wants_fsdp = launcher.wants_fsdp() or config.parallel == "fsdp"
        self.timeout = parse_seconds(config.timeout)
        # Besides allowing unused parameters, this keeps DDP from regrouping gradients after its first update.
        # Regrouping changes the order of sums, so a resumed run on three processes would not be bit-identical.
        self._ddp = DistributedDataParallelKwargs(find_unused_parameters=True)
        if launcher.world_size() > 1 and "MASTER_ADDR" in os.environ and not dist.is_initialized():
            join("nccl" if cuda else "gloo", self.timeout)
        warnings.filterwarnings("ignore", "OMP_NUM_THREADS/MKL_NUM_THREADS unset|`broadcast_buffers` is deprecated")
        self.accelerator = Accelerator(
            cpu=not cuda,
            mixed_precision="no" if self.precision == "fp32" else self.precision,
            kwargs_handlers=[self._ddp],
        )
        torch.set_num_threads(self.threads)  # Only now, because Accelerate may have set its own number.
        self.device: torch.device = self.accelerator.device if cuda else torch.device("cpu")
        self.rank: int = self.accelerator.process_index
        self.world_size: int = self.accelerator.num_processes
        self.is_main = self.rank == 0
        self.sharded = wants_fsdp and self.world_size > 1
        self.waited = 0.0  # Seconds in `sum` and `any`.
        self._check_processes()
        # For waits that may rightly take hours, as while one process prepares data. A process that has died is
        # noticed by its heartbeat.
        self._patient: Any = dist.new_group(timeout=timedelta(days=7)) if self.world_size > 1 else None

        if self.precision == "fp16" and not cuda:  # Accelerate reports fp16 on a CPU, but neither casts nor scales.
            self.accelerator.native_amp = True
            self.accelerator.scaler = torch.amp.GradScaler("cpu")
        self.scaler: torch.amp.GradScaler = self.accelerator.scaler or torch.amp.GradScaler("cpu", enabled=False)
        self.has_fast_bf16 = self.precision == "bf16" and (cuda or _cpu_has_matrix_units())
        self.compiled = False

    def _check_processes(self) -> None:
        if self.world_size != launcher.world_size():
            raise UsageError(
                f"WORLD_SIZE is {launcher.world_size()}, but {self.world_size} process(es) joined. "
                "Start the run with torchrun, `accelerate launch` or launch/cpu.sh."
            )
        if self.world_size == 1 and (asked := launcher.option("num_processes")) not in (None, "1"):
            log.warning("The launcher started 1 process, not %s. For CPU processes use launch/cpu.sh %s.", asked, asked)

    def prepare(self, model: nn.Module, total_steps: int = 0) -> nn.Module:
        """Move `model` to the device and make it autocast; return it wrapped or sharded, and compiled, as asked."""
        state, choice = self.accelerator.state, self.config.compile
        pays = self.device.type == "cuda" and total_steps >= COMPILE_FROM_STEPS
        if choice == "off":
            state.dynamo_plugin = TorchDynamoPlugin(backend="no")
        elif state.dynamo_plugin.backend == DynamoBackend.NO and (choice == "on" or pays):
            state.dynamo_plugin = TorchDynamoPlugin(backend="inductor")
        self.compiled = state.dynamo_plugin.backend != DynamoBackend.NO
        self.wait_for_all()
        self._ddp.broadcast_buffers = bool(model.state_dict().keys() & dict(model.named_buffers()))
        with out_of_memory("placing the model", "Use more GPUs with --parallel fsdp"):
            if self.sharded:
                sharding.shard(model, self.device, self.world_size)
            else:
                model.to(self.device)
            # Accelerate's "evaluation mode" only means that it does not wrap for DDP.
            return self.accelerator.prepare_model(model, device_placement=False, evaluation_mode=self.sharded)

    def reducing_gradients(self, model: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        """FSDP always reduces, since it could otherwise only keep whole gradients."""
        return nullcontext() if enabled or self.sharded else self.accelerator.no_sync(model)

    def sum(self, values: Tensor) -> Tensor:
        """Add `values` over all processes, in place."""
        if self.world_size > 1:
            began = time.perf_counter()
            dist.all_reduce(values)
            self.waited += time.perf_counter() - began
        return values

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any process has it set."""
        if self.world_size == 1:
            return list(flags)
        return self.sum(torch.tensor(flags, dtype=torch.int32, device=self.device)).bool().tolist()

    def wait_for_all(self) -> None:
        self.gather(None)

    def gather(self, value: T) -> list[T]:
        """Every process's `value`, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self._patient)
        return values

    def on_main(self, function: Callable[[], T]) -> T:
        """Call `function` on process 0 and give its result to all, so that all take the same decision."""
        result: list[Any] = [function() if self.is_main else None]
        if self.world_size > 1:
            dist.broadcast_object_list(result, 0, self._patient)
        return result[0]

    def copy_from_main(self, tensors: list[Tensor]) -> None:
        if self.world_size > 1 and tensors:
            dist._broadcast_coalesced(dist.group.WORLD, tensors, 2**26, 0)  # type: ignore[arg-type]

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


def _uses_cuda(config: Config) -> bool:
    if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        raise UsageError("The launcher asks for DeepSpeed, which is not supported. Use --parallel fsdp.")
    if config.device == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device cuda: torch finds no CUDA device. Use --device cpu or auto.")
    cuda = config.device == "cuda" or (
        config.device == "auto" and torch.cuda.is_available() and not launcher.wants_cpu()
    )
    if cuda and launcher.local_world_size() > torch.cuda.device_count():
        raise UsageError(
            f"{launcher.local_world_size()} processes were started on a machine with {torch.cuda.device_count()} "
            "GPU(s). Start one for each GPU, or use --device cpu."
        )
    if cuda:
        os.environ.pop("ACCELERATE_USE_CPU", None)
    return cuda


def _precision(config: Config, cuda: bool) -> str:
    asked = launcher.precision() if config.precision == "auto" else config.precision
    if asked not in (None, "fp32", "bf16", "fp16"):
        raise UsageError(f"The launcher asks for {asked}, which is not supported. Use bf16, fp16 or no.")
    if asked:
        return asked
    if cuda:
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if _cpu_has_matrix_units() else "fp32"


def _cpu_has_matrix_units() -> bool:
    """Without them, bf16 on a CPU is slower than fp32, by up to 30 times."""
    return torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()


def _configure_kernels(config: Config, cuda: bool) -> None:
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if config.deterministic != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(config.deterministic)
    if cuda:
        torch.backends.cuda.matmul.allow_tf32 = True
        torch.backends.cudnn.allow_tf32 = True
        torch.backends.cudnn.benchmark = not config.deterministic
    else:
        keep_freed_memory()
