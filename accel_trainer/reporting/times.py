"""Where this process's time has gone since it started."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

from accel_trainer.counters import Measurement, Scores


@dataclass
class Times:
    began: float = field(default_factory=time.perf_counter)
    updates: int = 0
    units: float = 0.0
    flops: float = 0.0
    batches: int = 0  # Of evaluation.
    # Seconds. `training` includes the wait for data, and most of that for the other processes.
    training: float = 0.0
    data: float = 0.0
    processes: float = 0.0
    evaluation: float = 0.0
    saving: float = 0.0

    def __sub__(self, earlier: Self) -> Self:
        differences = {name: value - getattr(earlier, name) for name, value in vars(self).items()}
        return type(self)(**differences)

    def add_update(self, measurement: Measurement, seconds: float, waited_in_all: float) -> None:
        self.updates += 1
        self.units += measurement.sums.count
        self.flops += measurement.flops
        self.training += seconds
        self.data += measurement.data_seconds
        self.processes = waited_in_all

    def add_evaluation(self, scores: Scores) -> None:
        self.batches += scores.batches
        self.evaluation += scores.seconds

    @contextmanager
    def while_saving(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.saving += time.perf_counter() - began

    def usage(self) -> dict[str, float | None]:
        return {
            "total_seconds": time.perf_counter() - self.began,
            "update_seconds": max(0.0, self.training - self.data - self.processes),
            "data_seconds": self.data,
            "process_wait_seconds": self.processes,
            "evaluation_seconds": self.evaluation,
            "saving_seconds": self.saving,
            "updates_per_second": self.updates / self.training if self.updates else None,
            "mean_train_step_ms": 1000 * self.training / self.updates if self.updates else None,
            "mean_inference_step_ms": 1000 * self.evaluation / self.batches if self.batches else None,
        }
