"""`--micro-batch-size auto`: finding the largest micro-batch that fits a GPU."""

import copy
import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from accel_trainer.counters import Measurement
from accel_trainer.data.loader import load
from accel_trainer.data.order import example_seeds
from accel_trainer.loop.step import Step
from accel_trainer.machine import GIB
from accel_trainer.runtime.sharding.dtensor import local
from accel_trainer.task import Dataset, Draw
from accel_trainer.updates import Plan

log = logging.getLogger(__name__)

USABLE = 0.85  # The rest is for fragmentation, and for batches that need more than the ones that were tried.
STATES = 3  # Copies of the trained weights that come later: two for the optimizer, and one for an average.


class GpuMemory:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def capacity(self) -> float | None:
        if self.device.type != "cuda":
            return None
        free, _ = torch.cuda.mem_get_info(self.device)
        return free + torch.cuda.memory_reserved(self.device)

    def peak(self, work: Callable[[], object]) -> float:
        torch.cuda.reset_peak_memory_stats(self.device)
        work()
        return torch.cuda.max_memory_allocated(self.device)


class _Trial(NamedTuple):
    size: int
    peak: float  # Bytes.


def fitting_micro_batch(step: Step, data: Dataset, plan: Plan) -> int:
    """Sizes are tried from the smallest up, each only if those before say that it will fit on every process.

    Running out of memory on one process would leave the others waiting in a collective.
    """
    runtime = step.runtime
    memory = GpuMemory(runtime.device)
    capacity = memory.capacity()
    if capacity is None:
        return plan.micro_batch_size
    weight_bytes = 0 if runtime.offloads else sum(local(parameter).nbytes for parameter in step.optimizer.parameters)
    room = USABLE * capacity - STATES * weight_bytes
    sizes = _possible_sizes(step, plan.share)

    def trial(size: int) -> _Trial:
        """A trial of two passes, because the second also holds the gradients of the first."""
        return _Trial(size, memory.peak(lambda: dry_run(step, data, plan, size, accumulation=2)))

    with torch.compiler.set_stance("force_eager"):
        # With no examples there would still be the gradients.
        previous = _Trial(0, memory.peak(lambda: None) + weight_bytes)
        largest = trial(sizes[0])
        while largest.size < sizes[-1]:
            candidates = _next_sizes(sizes, largest.size)
            too_large = runtime.any(*(_expected_peak(previous, largest, size) > room for size in candidates))
            fitting = [size for size, refused in zip(candidates, too_large, strict=True) if not refused]
            if not fitting:
                break
            tried = trial(fitting[-1])
            (over,) = runtime.any(tried.peak > room)
            if over:
                break
            previous, largest = largest, tried

    log.info("Micro-batches of %d fit, in %.1f of %.1f GiB.", largest.size, largest.peak / GIB, capacity / GIB)
    return largest.size


def _possible_sizes(step: Step, share: int) -> list[int]:
    has_batch_norm = any("BatchNorm" in type(module).__name__ for module in step.wrapped.modules())
    least = 2 if has_batch_norm and share > 1 else 1  # BatchNorm may refuse a single example.
    return [size for size in range(least, share + 1) if share % size == 0]


def _next_sizes(sizes: list[int], current: int) -> list[int]:
    """The sizes to try: up to twice the current one, or else the next."""
    larger = [size for size in sizes if size > current]
    return [size for size in larger if size <= 2 * current] or larger[:1]


def _expected_peak(previous: _Trial, latest: _Trial, size: int) -> float:
    per_example = max(0, latest.peak - previous.peak) / (latest.size - previous.size)
    return latest.peak + per_example * (size - latest.size)


def dry_run(step: Step, data: Dataset, plan: Plan, size: int, accumulation: int) -> Measurement:
    """An update on the first `size` examples, from which nothing is learnt."""
    task_state = copy.deepcopy(step.task.state_dict())
    places = np.arange(size)
    seeds = example_seeds(0, "train", places)
    draw = Draw(places % len(data), np.zeros_like(places), seeds, plan.progress(0), positions=places)
    micro_batches = load(step.task, data, [draw] * accumulation, step.runtime)
    try:
        measurement = step.forward_backward(micro_batches, accumulation)
    finally:
        step.task.load_state_dict(task_state)
    step.abandon(measurement)
    return measurement


def remedy_for(plan: Plan) -> str:
    """What to change when an update runs out of memory."""
    if plan.micro_batch_size == 1:
        return "Use --activation-checkpointing, --cpu-offload, or --parallel fsdp on more GPUs"
    return f"Give a smaller --micro-batch-size than {plan.micro_batch_size}, or auto"
