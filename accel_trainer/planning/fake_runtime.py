"""The runtime of process 0 in a job that does not exist: its GPU is this CPU, and its collectives do nothing."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from accel_trainer.config.schema import Config
from accel_trainer.errors import UsageError
from accel_trainer.machine import Machine
from accel_trainer.planning.gpus import Gpus
from accel_trainer.runtime import compat
from accel_trainer.runtime.launch.settings import LauncherSettings, given_settings
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.runtime.sharding import fsdp, placement

T = TypeVar("T")


class FakeRuntime(Runtime):
    def __init__(self, config: Config, gpus: Gpus) -> None:
        config = LauncherSettings(given_settings(), config).config
        on_the_gpu = "bf16" if gpus.has_bf16 else "fp16"
        precision: Any = on_the_gpu if config.precision == "auto" else config.precision
        super().__init__(replace(config, device="cpu", precision=precision, compile="off"))
        if self.world_size > 1:
            raise UsageError("A plan is made by one process. Give the job's number of them as --gpus.")
        if config.parallel == "hsdp" and gpus.count % gpus.in_a_machine:
            raise UsageError(
                f"--parallel hsdp is planned for machines of {gpus.in_a_machine}. Give a multiple of that."
            )
        self._bf16_is_native = True
        self.world_size = gpus.count
        self.offloads = config.cpu_offload
        under_ddp = gpus.count if self.offloads else 1
        self.shards = {"ddp": under_ddp, "fsdp": gpus.count, "hsdp": gpus.in_a_machine}[config.parallel]
        self.sharded = self.shards > 1 or self.offloads
        #: Within which the model's weights, and all that is computed, are made.
        self.tensors: AbstractContextManager[Any] = nullcontext()
        self.is_fake = False

    def use_fake_tensors(self) -> None:
        self.tensors = compat.fake_tensor_mode()
        self.is_fake = True

    def machine(self) -> Machine:
        return replace(super().machine(), memory_bytes=math.inf, wants_fixed_shapes=True, is_planned=True)

    def _place(self, model: nn.Module) -> None:
        if not self.is_fake:
            super()._place(model)
            return
        gathers_in_bf16 = self._gathers_in_bf16(model)
        mesh = self._mesh() if self.sharded else None
        placement.compute_other_tensors(model)
        with self.tensors:
            placement.replace_parameters(model, lambda weight: torch.empty(weight.shape, dtype=weight.dtype))
            if self.sharded:
                fsdp.shard(model, self.device, mesh, gathers_in_bf16, self.sharding)

    def reducing_gradients(self, model: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def all_reduce(self, values: Tensor, group: Any = None) -> Tensor:
        return values

    def gather(self, value: T) -> list[T]:
        return [value]

    def on_main(self, function: Callable[[], T]) -> T:
        return function()

    def copy_from_main(self, tensors: list[Tensor]) -> None:
        pass

    def _least_of_all(self, number: int) -> int:
        return number
