"""`--profile`: a torch.profiler trace of a few updates."""

import logging
import warnings
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from accel_trainer.io.files import writing

log = logging.getLogger(__name__)

WARM_UP, UPDATES, SHOWN = 2, 3, 12


class Profiler:
    def __init__(self, device: torch.device, updates_left: int, trace: Path | None) -> None:
        self.cuda, self.trace = device.type == "cuda", trace
        self._first = max(0, min(WARM_UP, updates_left - UPDATES))
        self._seen, self._profile = 0, profile(activities=[ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * self.cuda)
        self._running = False
        self._start_if_due()

    def _start_if_due(self) -> None:
        if self._seen == self._first:
            with warnings.catch_warnings(action="ignore"):
                self._profile.start()
            self._running = True

    def after_update(self, last: bool) -> None:
        self._seen += 1
        if self._running and (last or self._seen == self._first + UPDATES):
            self._report()
        self._start_if_due()

    def close(self) -> None:
        if self._running:
            self._profile.stop()
            self._running = False

    def _report(self) -> None:
        self.close()
        key, updates = "self_device_time_total" if self.cuda else "self_cpu_time_total", self._seen - self._first
        costs = sorted(((getattr(event, key), event) for event in self._profile.key_averages()), key=lambda c: -c[0])
        total = sum(cost for cost, _ in costs) or 1
        lines = (
            f"\n  {cost / updates / 1000:9.2f} ms  {100 * cost / total:4.1f}%  "
            f"{event.count // updates:5d} calls  {event.key[:70]}"
            for cost, event in costs[:SHOWN]
        )
        log.info("Top costs of an update on the %s, over %d:%s", "GPU" if self.cuda else "CPU", updates, "".join(lines))
        if self.trace is not None:
            with writing(self.trace):
                self._profile.export_chrome_trace(str(self.trace))
            log.info("The trace is %s; ui.perfetto.dev opens it.", self.trace)
