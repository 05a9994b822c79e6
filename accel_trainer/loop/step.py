"""One update: accumulate the gradient of the whole batch, then apply it or throw it away."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from accel_trainer.counters import Sums
from accel_trainer.data.order import derive_seed, seed_globals
from accel_trainer.errors import UsageError
from accel_trainer.optim.buffers import Buffers
from accel_trainer.optim.optimizer import Optimizer
from accel_trainer.runtime.dtensor import local
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.task import Batch, Draw, Loss, Task

# Gradients that overflow even at this scale are not overflowing; without a floor the scale would reach zero.
MIN_LOSS_SCALE = 2.0**-8


@dataclass
class Measurement:
    """What the whole batch gave. It is the same on every process."""

    sums: Sums
    grad_norm: float
    loss_scale: float | None
    # These are this process's own.
    data_seconds: float = 0.0
    flops: float = 0.0

    @property
    def loss(self) -> float:
        return self.sums.total / (self.sums.count or 1.0)

    @property
    def overflowed(self) -> bool:
        """Whether only the scaled gradient is non-finite, which a lower scale will mend."""
        lowerable = self.loss_scale is not None and self.loss_scale > MIN_LOSS_SCALE
        return lowerable and math.isfinite(self.loss) and not math.isfinite(self.grad_norm)


class Step:
    """Call `measure`, then either `apply` or `discard`."""

    def __init__(
        self, task: Task[Any], model: nn.Module, wrapped: nn.Module, optimizer: Optimizer, runtime: Runtime
    ) -> None:
        self.task, self.wrapped, self.optimizer, self.runtime = task, wrapped, optimizer, runtime
        self.scaler = runtime.scaler
        self._parameters, self._buffers = list(model.parameters()), Buffers(model)
        model.zero_grad()
        self._buffers_before = [buffer.clone() for buffer in self._buffers.tensors()]
        self._one = torch.ones((), device=runtime.device)

    def measure(self, batches: Iterator[tuple[Draw, Batch]], micro_batches: int) -> Measurement:
        """Leave the gradient of (sum of totals / sum of counts), over all micro-batches and processes, in `.grad`.

        The sum of counts is not known until the last forward pass. So each backward pass divides by an estimate of
        it from the counts so far, which also keeps fp16 in range, and the gradient so far moves to each new estimate.
        """
        runtime = self.runtime
        if self._buffers_before:
            if runtime.sharded:  # As DDP does by itself.
                runtime.copy_from_main(self._buffers.tensors())
            torch._foreach_copy_(self._buffers_before, self._buffers.tensors())
        sums = divisor = self._one
        waited = flops = 0.0
        for index in range(micro_batches):
            asked = time.perf_counter()
            draw, batch = next(batches)
            waited += time.perf_counter() - asked
            seed_globals(derive_seed(int(draw.seeds[0]), "forward"), runtime.device)
            with runtime.reducing_gradients(self.wrapped, index == micro_batches - 1):
                loss = self.task.loss(self.wrapped, batch, draw.progress)
                values, flops = runtime.sum(self._values(loss)), flops + loss.flops
                sums = sums + values if index else values
                estimate = torch.where(sums[0] > 0, sums[0], 1.0).mul(micro_batches / (index + 1)).float()
                if index:
                    torch._foreach_mul_(self._gradients(), divisor / estimate)
                divisor = estimate
                # DDP and FSDP average over processes, and a sum is wanted.
                self.scaler.scale(loss.total * (runtime.world_size / divisor)).backward()

        for part in self.optimizer.parts:
            if any(p.grad is not None for group in part.param_groups for p in group["params"]):
                self.scaler.unscale_(part)
        norm = torch.nn.utils.get_total_norm(self._gradients(), foreach=True)
        norm = runtime.sum(norm.double().square()).sqrt() if runtime.sharded else norm
        # The update's one wait for the device, which the guard needs.
        extras = torch.stack([norm.float(), self.scaler.scale(self._one)])
        count, total, *parts, grad_norm, scale = torch.cat([sums, extras]).tolist()
        named = dict(zip(sorted(loss.parts), parts, strict=True))
        return Measurement(
            Sums(total, count, named), grad_norm, scale if self.scaler.is_enabled() else None, waited, flops
        )

    def apply(self, measurement: Measurement, lr_factor: float | None) -> None:
        clip = self.task.config.optim.clip
        if 0 < clip < measurement.grad_norm:
            torch._foreach_mul_(self._gradients(), clip / measurement.grad_norm)
        self.optimizer.step(lr_factor)
        self._finish(measurement)

    def discard(self, measurement: Measurement) -> None:
        if self._buffers_before:  # A NaN in the forward pass has already reached BatchNorm's statistics.
            torch._foreach_copy_(self._buffers.tensors(), self._buffers_before)
        self._finish(measurement)

    def _finish(self, measurement: Measurement) -> None:
        if measurement.loss_scale is not None:
            at_floor = measurement.loss_scale <= MIN_LOSS_SCALE and not math.isfinite(measurement.grad_norm)
            self.scaler.update(MIN_LOSS_SCALE if at_floor else None)
        for parameter in self._parameters:
            parameter.grad = None

    def _gradients(self) -> list[Tensor]:
        return [local(parameter.grad) for parameter in self.optimizer.parameters if parameter.grad is not None]

    def _values(self, loss: Loss) -> Tensor:
        """(count, total, parts by name), in float64 on the device."""
        if not isinstance(loss, Loss) or not isinstance(loss.total, Tensor) or loss.total.numel() != 1:
            raise UsageError("The task's loss must be Loss(total, count), where total is a tensor with one value.")
        if not loss.total.requires_grad:
            raise UsageError(
                "The loss has no gradient. Compute it from the model's output, without detach, item or no_grad; "
                "for a batch with nothing to learn from, return output.sum() * 0."
            )
        values = [loss.count, loss.total, *(loss.parts[name] for name in sorted(loss.parts))]
        device = self.runtime.device
        return torch.stack(
            [
                value.detach().reshape(()).to(device, torch.float64)
                if isinstance(value, Tensor)
                else torch.full((), value, dtype=torch.float64, device=device)
                for value in values
            ]
        )
