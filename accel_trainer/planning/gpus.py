"""The GPUs that a plan is made for."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

from accel_trainer.errors import UsageError
from accel_trainer.machine import GIB
from accel_trainer.reporting.resources import PEAK_TFLOPS

RESERVED_SHARE = 0.04  # For CUDA's context, NCCL's buffers and fragmentation.
LEAST_RESERVED_GIB = 1.0
GPUS_IN_A_MACHINE = 8


class _Model(NamedTuple):
    gib: float
    name: str  # As in PEAK_TFLOPS.
    has_bf16: bool = True


KNOWN = {
    "b200": _Model(178, "B200"),
    "h200": _Model(139.8, "H200"),
    "h100": _Model(79.2, "H100"),
    "a100": _Model(79.2, "A100"),
    "a100-40": _Model(39.4, "A100"),
    "l40s": _Model(44.4, "L40S"),
    "l4": _Model(22, "L4"),
    "a10": _Model(22, "A10"),
    "v100": _Model(15.8, "V100-SXM2", has_bf16=False),
    "t4": _Model(14.6, "T4", has_bf16=False),
    "rtx4090": _Model(23.5, "RTX 4090"),
    "rtx3090": _Model(23.5, "RTX 3090"),
}


@dataclass(frozen=True)
class Gpus:
    count: int
    name: str
    gib: float  # Of each.
    peak_tflops: float | None = None
    has_bf16: bool = True

    @classmethod
    def from_flags(cls, count: int, gpu: str) -> Self:
        if count < 1:
            raise UsageError(f"--gpus {count}: expected 1 or more.")
        if known := KNOWN.get(gpu.lower().replace(" ", "")):
            return cls(count, known.name, known.gib, PEAK_TFLOPS[known.name], known.has_bf16)
        try:
            gib = float(gpu)
        except ValueError:
            gib = math.nan
        if not 0 < gib < math.inf:
            raise UsageError(f"--gpu {gpu}: expected its memory in GiB, or one of {', '.join(KNOWN)}.")
        return cls(count, "GPU", gib)

    @property
    def usable_bytes(self) -> float:
        return max(0, self.gib - max(LEAST_RESERVED_GIB, RESERVED_SHARE * self.gib)) * GIB

    @property
    def in_a_machine(self) -> int:
        return min(self.count, GPUS_IN_A_MACHINE)
