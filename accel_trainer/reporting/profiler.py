"""`--profile`: a torch.profiler trace of a few updates."""

import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from accel_trainer.io.files import writing

log = logging.getLogger(__name__)

WARM_UP_UPDATES = 2
PROFILED_UPDATES = 3
SHOWN_OPERATIONS = 12


class Profiler:
    def __init__(self, device: torch.device, updates_left: int, trace: Path | None) -> None:
        self.cuda = device.type == "cuda"
        self.trace = trace
        activities = [ProfilerActivity.CPU]
        if self.cuda:
            activities.append(ProfilerActivity.CUDA)
        self._profile = profile(activities=activities)
        self._first = max(0, min(WARM_UP_UPDATES, updates_left - PROFILED_UPDATES))
        self._seen = 0
        self._running = False
        self._start_if_due()

    def _start_if_due(self) -> None:
        if self._seen == self._first:
            with warnings.catch_warnings(action="ignore"):
                self._profile.start()
            self._running = True

    def after_update(self, last: bool) -> None:
        self._seen += 1
        if self._running and (last or self._seen == self._first + PROFILED_UPDATES):
            self._report()
        self._start_if_due()

    def close(self) -> None:
        if self._running:
            self._profile.stop()
            self._running = False

    def _report(self) -> None:
        self.close()
        updates = self._seen - self._first
        operations = sorted(self._profile.key_averages(), key=self._microseconds, reverse=True)
        total = sum(self._microseconds(operation) for operation in operations) or 1
        lines = [f"Top costs of an update on the {'GPU' if self.cuda else 'CPU'}, over {updates}:"]
        for operation in operations[:SHOWN_OPERATIONS]:
            cost = self._microseconds(operation)
            lines.append(
                f"  {cost / updates / 1000:9.2f} ms  {100 * cost / total:4.1f}%  "
                f"{operation.count // updates:5d} calls  {operation.key[:70]}"
            )
        log.info("%s", "\n".join(lines))
        if self.trace is not None:
            with writing(self.trace):
                self._profile.export_chrome_trace(str(self.trace))
            log.info("The trace is %s; ui.perfetto.dev opens it.", self.trace)

    def _microseconds(self, operation: Any) -> float:
        return operation.self_device_time_total if self.cuda else operation.self_cpu_time_total
