"""`--micro-batch-size auto`: finding the largest micro-batch that fits a GPU."""

import copy
import logging
from collections.abc import Callable

import numpy as np
import torch

from accel_trainer.data.loader import load
from accel_trainer.data.order import example_seeds
from accel_trainer.loop.step import Step
from accel_trainer.plan import Plan
from accel_trainer.runtime.dtensor import local
from accel_trainer.task import Dataset, Draw

log = logging.getLogger(__name__)

USABLE = 0.85  # The rest is for fragmentation, and for batches that need more than the ones that were tried.
STATES = 3  # Copies of the trained weights that come later: two for the optimizer, and one for an average.


class GpuMemory:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def capacity(self) -> float | None:
        if self.device.type != "cuda":
            return None
        return torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)

    def peak(self, work: Callable[[], None]) -> float:
        torch.cuda.reset_peak_memory_stats(self.device)
        work()
        return torch.cuda.max_memory_allocated(self.device)


def fitting_micro_batch(step: Step, data: Dataset, plan: Plan) -> int:
    """Sizes are tried from the smallest up, each only if those before say that it will fit on every process.

    Running out of memory on one process would leave the others waiting in a collective.
    """
    runtime, task, share = step.runtime, step.task, plan.share
    memory = GpuMemory(runtime.device)
    if (capacity := memory.capacity()) is None:
        return plan.micro_batch_size
    weights = sum(local(parameter).nbytes for parameter in step.optimizer.parameters)
    room = USABLE * capacity - STATES * weights
    task_state, scaler_state = copy.deepcopy(task.state_dict()), runtime.scaler.state_dict()

    def attempt(size: int) -> None:
        places = np.arange(size)
        draw = Draw(places % len(data), places * 0, example_seeds(0, "train", places), plan.progress(0))
        # Two passes, because the second also holds the gradients of the first.
        step.discard(step.measure(load(task, data, [draw, draw], runtime), 2))
        task.load_state_dict(copy.deepcopy(task_state))

    # BatchNorm may refuse a single example.
    least = 2 if share > 1 and any("BatchNorm" in type(module).__name__ for module in step.wrapped.modules()) else 1
    sizes = [size for size in range(least, share + 1) if share % size == 0]
    with torch.compiler.set_stance("force_eager"):
        tried = [(0, memory.peak(lambda: None)), (sizes[0], memory.peak(lambda: attempt(sizes[0])))]
        while larger := [size for size in sizes if size > tried[-1][0]]:
            (before, low), (size, high) = tried[-2:]
            near = [n for n in larger if n <= 2 * size] or larger[:1]
            # The first rise includes the gradients, which do not grow with the batch.
            slope = max(0, high - low - weights * (before == 0)) / (size - before)
            too_large = runtime.any(*(high + slope * (n - size) > room for n in near))
            if not (fitting := [n for n, large in zip(near, too_large, strict=True) if not large]):
                break
            peak = memory.peak(lambda: attempt(fitting[-1]))
            if runtime.any(peak > room)[0]:
                break
            tried.append((fitting[-1], peak))
    runtime.scaler.load_state_dict(scaler_state)
    log.info("Micro-batches of %d fit, in %.1f of %.1f GiB.", tried[-1][0], tried[-1][1] / 2**30, capacity / 2**30)
    return tried[-1][0]


def remedy_for(plan: Plan) -> str:
    """What to change when an update runs out of memory."""
    if plan.micro_batch_size == 1:
        return "Use --parallel fsdp on more GPUs"
    return f"Give a smaller --micro-batch-size than {plan.micro_batch_size}, or auto"
