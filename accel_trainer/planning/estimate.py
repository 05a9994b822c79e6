"""A job's plan, as facts for a program and as text for a person."""

import logging
from dataclasses import dataclass
from typing import Any, Self

from accel_trainer.config.schema import Config
from accel_trainer.io.display import counted, text_table
from accel_trainer.machine import GIB
from accel_trainer.planning.gpus import Gpus
from accel_trainer.planning.rehearsal import Footprint, rehearse
from accel_trainer.planning.remedies import Remedy, TaskWith, find_remedy

log = logging.getLogger(__name__)

LIBRARIES_BYTES = 1.5 * GIB  # Python, torch and CUDA, in each process.
MFU_RANGE = (0.5, 0.25)
LEFT_OUT = (
    "These figures are planned, and not measured. They count live tensors, without compiling. They leave out the "
    "data, loader workers and sampling; the time also leaves out evaluation, and is too low for a small model."
)


@dataclass(frozen=True)
class Estimate:
    config: Config
    gpus: Gpus
    footprint: Footprint
    remedy: Remedy | None  # None if the job fits.

    @classmethod
    def of(cls, task_with: TaskWith, gpus: Gpus) -> Self:
        task = task_with([])
        log.info("Rehearsing one update and one evaluation. For a large model that takes a minute or two.")
        footprint = rehearse(task, gpus)
        fits = footprint.peak_bytes <= gpus.usable_bytes
        return cls(task.config, gpus, footprint, None if fits else find_remedy(task_with, task.config, gpus, footprint))

    @property
    def host_bytes(self) -> float:
        """The memory that the first machine needs, with the copy of a checkpoint that it writes."""
        footprint = self.footprint
        processes = self.gpus.in_a_machine
        saving = footprint.checkpoint_bytes * min(1, processes / footprint.shards)
        return processes * (LIBRARIES_BYTES + footprint.training.offloaded) + max(
            processes * footprint.loading_bytes, saving
        )

    @property
    def hours(self) -> list[float] | None:
        """The job's hours, from the least to the most."""
        if self.gpus.peak_tflops is None or self.footprint.precision == "fp32":
            return None
        flops = self.footprint.flops * self.footprint.plan.total_steps
        at_the_peak = flops / (self.gpus.count * self.gpus.peak_tflops * 1e12) / 3600
        return [at_the_peak / mfu for mfu in MFU_RANGE]

    def facts(self) -> dict[str, Any]:
        footprint = self.footprint
        return {
            "fits": self.remedy is None,
            "training_gib": footprint.training.total / GIB,
            "evaluation_gib": footprint.evaluation.total / GIB,
            "host_gib": self.host_bytes / GIB,
            "usable_gib": self.gpus.usable_bytes / GIB,
            "checkpoint_gib": footprint.checkpoint_bytes / GIB,
            "parameters": footprint.parameters,
            "trained_parameters": footprint.trained_parameters,
            "hours": self.hours,
            "flags_to_fit": None if self.remedy is None else " ".join(self.remedy.flags) or None,
        }

    def text(self) -> str:
        return "\n\n".join([self._job(), self._memory_table(), self._other_needs(), self._verdict(), LEFT_OUT])

    def _job(self) -> str:
        footprint = self.footprint
        plan = footprint.plan
        return (
            f"{footprint.parameters:,} parameters, {footprint.trained_parameters:,} trained, "
            f"computing in {footprint.precision}.\n"
            f"{plan.total_steps:,} updates of {plan.batch_size} examples = {self.gpus.count} x {self.gpus.name} x "
            f"{counted(plan.accumulation, 'micro-batch', 'micro-batches')} x "
            f"{counted(plan.micro_batch_size, 'example')}"
            f"{', sharded' if footprint.shards > 1 else ''}"
            f"{', offloaded to the host' if footprint.training.offloaded else ''}."
        )

    def _memory_table(self) -> str:
        kinds = {
            "weights": "weights",
            "gradients": "gradients",
            "optimizer state": "optimizer",
            "activations and gathered weights": "activations",
            "peak": "total",
        }
        peaks = (self.footprint.training, self.footprint.evaluation)
        rows = [(title, *(f"{getattr(peak, kind) / GIB:,.2f}" for peak in peaks)) for title, kind in kinds.items()]
        return text_table(["GiB on each GPU, at the peak", "training", "evaluation"], rows)

    def _other_needs(self) -> str:
        lines = [
            f"Host memory: {self.host_bytes / GIB:,.1f} GiB on a machine with {self.gpus.in_a_machine} of the GPUs.",
            f"Each checkpoint: {self.footprint.checkpoint_bytes / GIB:,.2f} GiB.",
        ]
        if self.hours is None:
            lines.append("Time: not known. It needs a GPU by name, and 16-bit precision.")
        else:
            least, most = map(_duration, self.hours)
            lines.append(
                f"Time for those updates: {least} to {most}, at an MFU of {MFU_RANGE[0]:.0%} to {MFU_RANGE[1]:.0%}."
            )
        return "\n".join(lines)

    def _verdict(self) -> str:
        usable = self.gpus.usable_bytes / GIB
        sizes = (
            f"{self.footprint.peak_bytes / GIB:,.1f} GiB, and {usable:.1f} of each GPU's {self.gpus.gib:g} can be used"
        )
        remedy = self.remedy
        if remedy is None:
            return f"It fits: it needs {sizes}."
        lines = [f"It does not fit: it needs {sizes}."]
        if remedy.flags:
            about = "" if remedy.was_rehearsed else "about "
            lines.append(f"It would need {about}{remedy.peak_bytes / GIB:,.1f} GiB with: {' '.join(remedy.flags)}")
            if any(flag.startswith("--batch-size") for flag in remedy.flags):
                lines.append("That batch size gives each GPU an equal share, and changes the result.")
        else:
            lines.append("More GPUs would not help. It needs smaller examples, a smaller model, or larger GPUs.")
        if (
            self.footprint.training.state > self.footprint.training.activations
            and self.config.optim.name != "adamw8bit"
        ):
            lines.append("Or use --cpu-offload, which is much slower, to keep weights and optimizer state on the host.")
        if others := self.config.memory_savers().with_another_result:
            lines.append(f"Or use {' or '.join(others)}, which needs much less, but changes what is trained.")
        return "\n".join(lines)


def _duration(hours: float) -> str:
    if hours >= 48:
        return f"{hours / 24:,.1f} days"
    if hours >= 1:
        return f"{hours:.1f} h"
    return f"{hours * 60:.1f} min" if hours * 60 >= 1 else f"{hours * 3600:.2g} s"
