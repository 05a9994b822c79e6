"""What would make a job fit."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from accel_trainer.config.schema import Config
from accel_trainer.planning.gpus import Gpus
from accel_trainer.planning.rehearsal import Needs, rehearse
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


def find_remedy(task_with: TaskWith, config: Config, gpus: Gpus, needs: Needs) -> Remedy:
    """Among the flags that leave the result as it is. They are tried together, since each trial takes a while."""
    flags = _lossless_flags(config, gpus, needs)
    if flags:
        log.info("That does not fit. Rehearsing again with %s.", " ".join(flags))
        logging.disable(logging.WARNING)  # It has all been said once.
        try:
            needs = rehearse(task_with(flags), gpus)
        finally:
            logging.disable(logging.NOTSET)
        if needs.peak_bytes <= gpus.usable_bytes:
            return Remedy(flags, needs.peak_bytes, was_rehearsed=True)

    count = 2 * gpus.count
    while count <= MOST_GPUS and _can_be_sharded(config):
        peak = max(each.state * needs.shards / count + each.activations for each in (needs.training, needs.evaluation))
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


def _lossless_flags(config: Config, gpus: Gpus, needs: Needs) -> list[str]:
    flags = list(config.memory_savers().with_the_same_result)
    if needs.could_recompute:
        flags.append("--activation-checkpointing")
    if needs.shards < gpus.count and _can_be_sharded(config):
        flags.append("--parallel fsdp")
    micro_batch_size = needs.plan.micro_batch_size
    if micro_batch_size > 1:
        flags.append(f"--micro-batch-size {_fitting_size(needs, gpus)}")
    if needs.evaluation.total > gpus.usable_bytes and needs.eval_batch_size > 1:
        flags.append("--eval.batch-size 1")
    return flags


def _fitting_size(needs: Needs, gpus: Gpus) -> int:
    """The largest smaller one whose share of the activations would fit, or 1."""
    now = needs.plan.micro_batch_size
    room = gpus.usable_bytes - needs.training.state - needs.training.weights  # Gradients now outlast a pass.
    sizes = [size for size in range(1, now) if needs.plan.share % size == 0]
    return max([size for size in sizes if needs.training.activations * size / now <= room], default=1)
