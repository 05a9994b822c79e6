"""One update: accumulate the gradient of the whole batch, then apply it or throw it away."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from accel_trainer.counters import MIN_LOSS_SCALE, Measurement, Sums
from accel_trainer.data.loader import MicroBatch
from accel_trainer.errors import RunError, UsageError
from accel_trainer.optim.buffers import Buffers
from accel_trainer.optim.optimizer import Optimizer
from accel_trainer.runtime import compat
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.runtime.seeding import seed_globals
from accel_trainer.runtime.sharding.dtensor import local
from accel_trainer.runtime.sharding.fsdp import inference
from accel_trainer.task import Batch, Loss, Progress, Task


class Step:
    """Call `forward_backward`, then `apply`, `discard` or `abandon`."""

    def __init__(
        self,
        task: Task[Any],
        model: nn.Module,
        wrapped: nn.Module,
        optimizer: Optimizer,
        runtime: Runtime,
        on_error: Callable[[Exception], None] | None = None,
    ) -> None:
        """`wrapped` is `model` as `Runtime.prepare` returned it.

        Any `on_error` takes a RunError of `make_batches`. The update's loss is then NaN, and it must be abandoned.
        """
        self.on_error = on_error
        self.task = task
        self.model = model
        self.wrapped = wrapped
        self.optimizer = optimizer
        self.runtime = runtime
        self.scaler = runtime.scaler
        self._parameters = list(model.parameters())
        self._buffers = Buffers(model)
        self._buffers_before = [buffer.clone() for buffer in self._buffers.tensors()]
        self._one = torch.ones((), device=runtime.weights_device)
        self.scaler.scale(self._one)  # The scale lives where it is first used, and must be with the gradients.
        model.zero_grad()

    def forward_backward(
        self, micro_batches: Iterator[MicroBatch], accumulation: int, meanwhile: Callable[[], None] = lambda: None
    ) -> Measurement:
        """Leave the gradient of (sum of totals / sum of counts), over all micro-batches and processes, in `.grad`.

        The sum of counts is not known until the last forward pass. So each backward pass divides by an estimate of
        it from the counts so far, which also keeps fp16 in range, and the gradient so far moves to each new estimate.

        `meanwhile` is called when the device has been given all its work, before the wait for it.
        """
        runtime = self.runtime
        data_seconds = 0.0
        self._remember_buffers()
        if self.task.makes_batches:
            asked_at = time.perf_counter()
            drawn = list(itertools.islice(micro_batches, accumulation))
            data_seconds = time.perf_counter() - asked_at
            made = self._made_by_the_task(drawn)
            if made is None:
                return Measurement(Sums(total=math.nan), grad_norm=math.nan, loss_scale=None)
            micro_batches, accumulation = iter(made), len(made)
        sums: Any = None  # On the device: count, total, and then the parts.
        earlier_estimate = None
        flops = 0.0
        for number in range(1, accumulation + 1):
            asked_at = time.perf_counter()
            micro_batch = next(micro_batches)
            data_seconds += time.perf_counter() - asked_at

            seed_globals(micro_batch.forward_seed, runtime.device)
            with runtime.reducing_gradients(self.wrapped, enabled=number == accumulation):
                with runtime.updating():
                    loss = self.task.loss(self.wrapped, micro_batch.batch, micro_batch.draw.progress)
                own_sums = self._as_vector(loss)
                if micro_batch.is_fake:  # That tells all processes, at no cost to the updates that go well.
                    own_sums[1] = math.nan
                new_sums = runtime.all_reduce(own_sums)
                sums = new_sums if sums is None else sums + new_sums
                flops += loss.flops

                count_so_far = torch.where(sums[0] > 0, sums[0], 1.0)
                estimate = (count_so_far * (accumulation / number)).float()
                if earlier_estimate is not None:
                    compat.foreach_mul_(self._gradients(), (earlier_estimate / estimate).to(runtime.weights_device))
                earlier_estimate = estimate
                # DDP and FSDP average over processes, and a sum is wanted.
                self.scaler.scale(loss.total * (runtime.world_size / estimate)).backward()

        self._unscale_gradients()
        norm_and_scale = torch.stack([self._gradient_norm(), self.scaler.scale(self._one)])
        results = torch.cat([sums, norm_and_scale.to(sums.device)])
        asked_at = time.perf_counter()
        meanwhile()
        if results.is_cuda and torch.cuda.current_stream().query():  # The GPU has been left idle.
            data_seconds += time.perf_counter() - asked_at
        # The update's one wait for the device, which the guard needs.
        count, total, *parts, grad_norm, loss_scale = results.tolist()
        return Measurement(
            sums=Sums(total, count, dict(zip(sorted(loss.parts), parts, strict=True))),
            grad_norm=grad_norm,
            loss_scale=loss_scale if self.scaler.is_enabled() else None,
            data_seconds=data_seconds,
            flops=flops,
        )

    def _made_by_the_task(self, drawn: list[MicroBatch]) -> list[MicroBatch] | None:
        """None if that failed on any process."""
        first = drawn[0]
        seed_globals(first.forward_seed, self.runtime.device)
        with inference(self.model), self.runtime.updating():
            batches = self._try_making([each.batch for each in drawn], first.draw.progress)
        counts = self.runtime.gather(None if batches is None else len(batches))
        if None in counts:
            return None
        if not batches or len(set(counts)) > 1:
            raise UsageError(f"`make_batches` must give each process equally many batches, and gave them {counts}.")
        is_fake = any(each.is_fake for each in drawn)
        return [
            MicroBatch(replace(first.draw, seeds=first.draw.seeds + 1 + number), batch, is_fake)
            for number, batch in enumerate(send_to_device(batches, self.runtime.device, non_blocking=True))
        ]

    def _try_making(self, drawn: list[Batch], progress: Progress) -> list[Batch] | None:
        try:
            return self.task.make_batches(self.model, drawn, progress)
        except RunError as error:
            if self.on_error is None:
                raise
            self.on_error(error)
            return None

    def apply(self, measurement: Measurement, lr_factor: float | None) -> None:
        clip = self.task.config.optim.clip
        if 0 < clip < measurement.grad_norm:
            compat.foreach_mul_(self._gradients(), clip / measurement.grad_norm)
        self.optimizer.step(lr_factor)
        self._finish(measurement)

    def discard(self, measurement: Measurement) -> None:
        if self._buffers_before:  # A NaN in the forward pass has already reached BatchNorm's statistics.
            compat.foreach_copy_(self._buffers.tensors(), self._buffers_before)
        self._finish(measurement)

    def abandon(self, measurement: Measurement) -> None:
        """Leave all as it was before `forward_backward`, the loss scale included."""
        scaler_before = self.scaler.state_dict()
        self.discard(measurement)
        self.scaler.load_state_dict(scaler_before)

    def _finish(self, measurement: Measurement) -> None:
        if measurement.loss_scale is not None:
            at_floor = measurement.loss_scale <= MIN_LOSS_SCALE and not math.isfinite(measurement.grad_norm)
            self.scaler.update(MIN_LOSS_SCALE if at_floor else None)
        for parameter in self._parameters:
            parameter.grad = None

    def _remember_buffers(self) -> None:
        if not self._buffers_before:
            return
        if self.runtime.sharded:  # As DDP does by itself.
            self.runtime.copy_from_main(self._buffers.tensors())
        compat.foreach_copy_(self._buffers_before, self._buffers.tensors())

    def _gradients(self) -> list[Tensor]:
        return [local(parameter.grad) for parameter in self.optimizer.parameters if parameter.grad is not None]

    def _unscale_gradients(self) -> None:
        for part in self.optimizer.parts:
            parameters = (parameter for group in part.param_groups for parameter in group["params"])
            if any(parameter.grad is not None for parameter in parameters):
                self.scaler.unscale_(part)

    def _gradient_norm(self) -> Tensor:
        norm = torch.nn.utils.get_total_norm(self._gradients(), foreach=True)
        if self.runtime.sharded:  # That was of this process's rows alone.
            replicas = self.runtime.world_size // self.runtime.shards
            norm = (self.runtime.all_reduce(norm.double().square()) / replicas).sqrt()
        return norm.float()

    def _as_vector(self, loss: Loss) -> Tensor:
        """(count, total, parts by name), in float64 on the device."""
        if not isinstance(loss, Loss) or not isinstance(loss.total, Tensor) or loss.total.numel() != 1:
            raise UsageError("The task's loss must be Loss(total, count), where total is a tensor with one value.")
        if not loss.total.requires_grad:
            raise UsageError(
                "The loss has no gradient. Compute it from the model's output, without detach, item or no_grad; "
                "for a batch with nothing to learn from, return output.sum() * 0."
            )
        parts = [loss.parts[name] for name in sorted(loss.parts)]
        return torch.stack([self._as_scalar(value) for value in (loss.count, loss.total, *parts)])

    def _as_scalar(self, value: Tensor | float) -> Tensor:
        if isinstance(value, Tensor):
            return value.detach().reshape(()).to(self.runtime.device, torch.float64)
        return torch.full((), value, dtype=torch.float64, device=self.runtime.device)
