"""What would make a job fit."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from accel_trainer.config.schema import Config
from accel_trainer.planning.gpus import Gpus
from accel_trainer.planning.rehearsal import Footprint, rehearse
from accel_trainer.task import Task

log = logging.getLogger(__name__)

MOST_GPUS = 1024

#: The job's task, with these further flags.
TaskWith = Callable[[list[str]], Task[Any]]


@dataclass(frozen=True)
class Remedy:
    flags: list[str] = field(default_factory=list)  # Empty if nothing was found.
    peak_bytes: float = math.inf
    was_rehearsed: bool = False  # If not, the peak is by arithmetic from a rehearsal with fewer GPUs.


def find_remedy(task_with: TaskWith, config: Config, gpus: Gpus, footprint: Footprint) -> Remedy:
    """Among the flags that leave the result as it is. They are tried together, since each trial takes a while."""
    flags = _lossless_flags(config, gpus, footprint)
    if flags:
        log.info("That does not fit. Rehearsing again with %s.", " ".join(flags))
        logging.disable(logging.WARNING)  # It has all been said once.
        try:
            footprint = rehearse(task_with(flags), gpus)
        finally:
            logging.disable(logging.NOTSET)
        if footprint.peak_bytes <= gpus.usable_bytes:
            return Remedy(flags, footprint.peak_bytes, was_rehearsed=True)

    count = 2 * gpus.count
    while count <= MOST_GPUS and _can_be_sharded(config):
        peak = max(
            each.state * footprint.shards / count + each.activations
            for each in (footprint.training, footprint.evaluation)
        )
        if peak <= gpus.usable_bytes:
            sharding = [] if "--parallel fsdp" in flags or config.parallel == "fsdp" else ["--parallel fsdp"]
            batch = (
                [f"--batch-size {math.ceil(config.batch_size / count) * count}"] if config.batch_size % count else []
            )
            return Remedy([*flags, f"--gpus {count}", *sharding, *batch], peak)
        count *= 2
    return Remedy()


def _can_be_sharded(config: Config) -> bool:
    return config.optim.name != "adamw8bit"


def _lossless_flags(config: Config, gpus: Gpus, footprint: Footprint) -> list[str]:
    flags = list(config.memory_savers().with_the_same_result)
    if footprint.could_recompute:
        flags.append("--activation-checkpointing")
    if footprint.shards < gpus.count and _can_be_sharded(config):
        flags.append("--parallel fsdp")
    micro_batch_size = footprint.plan.micro_batch_size
    if micro_batch_size > 1:
        flags.append(f"--micro-batch-size {_fitting_size(footprint, gpus)}")
    if footprint.evaluation.total > gpus.usable_bytes and footprint.eval_batch_size > 1:
        flags.append("--eval.batch-size 1")
    return flags


def _fitting_size(footprint: Footprint, gpus: Gpus) -> int:
    """The largest smaller one whose share of the activations would fit, or 1."""
    now = footprint.plan.micro_batch_size
    room = gpus.usable_bytes - footprint.training.state - footprint.training.weights  # Gradients now outlast a pass.
    sizes = [size for size in range(1, now) if footprint.plan.share % size == 0]
    return max([size for size in sizes if footprint.training.activations * size / now <= room], default=1)
