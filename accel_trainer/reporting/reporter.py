"""Hands what the loop reports to the log, metrics.jsonl, the trackers, summary.json and the report.

It is given values. It changes no counter, seeds no generator and runs no model.
"""

import copy
import logging
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from accel_trainer.config.durations import format_seconds
from accel_trainer.counters import Measurement, Scores
from accel_trainer.io.files import replace_file, to_json
from accel_trainer.io.jsonl import MetricsFile, Row
from accel_trainer.io.ownership import claim
from accel_trainer.io.statuses import CONCLUDED
from accel_trainer.reporting import messages
from accel_trainer.reporting.console import ProgressDisplay, Transcript
from accel_trainer.reporting.html.page import write_report
from accel_trainer.reporting.profiler import Profiler
from accel_trainer.reporting.resources import Resources, peak_tflops
from accel_trainer.reporting.times import Times
from accel_trainer.reporting.trackers import Trackers
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.task import Exhibits
from accel_trainer.updates import Plan

log = logging.getLogger(__name__)

REPORT_SECONDS = 60.0
MAX_EPOCH_LINES = 100


class Reporter:
    """Every process has one; only process 0's writes anything."""

    def __init__(
        self,
        plan: Plan,
        runtime: Runtime,
        folder: Path,
        record: dict[str, Any],
        unit: str | None,
        unit_label: str | None,
        progress_metrics: Sequence[str],
    ) -> None:
        """`record` is the content of config.json, and the last three are the task's."""
        self.plan = plan
        self.runtime = runtime
        self.folder = folder
        self.record = record
        self.unit = unit
        self.unit_label = unit_label or unit
        self.progress_metrics = progress_metrics
        self.opened = False
        self._writes = runtime.is_main and not runtime.config.debug
        self._peak_tflops = runtime.config.log.peak_tflops or peak_tflops(record["resolved"])
        self._times = Times()
        self._times_at_last_row = Times()
        self._reported_at = -math.inf
        self._resources = Resources(runtime.device)
        self._progress = ProgressDisplay(plan.total_steps)
        self._metrics: MetricsFile | None = None
        self._trackers: Trackers | None = None
        self._profiler: Profiler | None = None
        self._transcript: Transcript | None = None

    def open(self, summary: dict[str, Any], run_id: str, transcript: Transcript) -> None:
        config = self.runtime.config
        step = summary["step"]
        self._resources.start()
        self.opened = True
        self._transcript = transcript
        if self._writes:
            replace_file(self.folder / "config.json", to_json(self.record))
            transcript.write_to(self.folder / "train.log")
            self._metrics = MetricsFile(self.folder / "metrics.jsonl")
            # A start that took no update may have validated another model.
            self._metrics.rewind(step if summary["resumed_from"] is not None else -1)
            self._write_summary(summary)
            self._trackers = Trackers(config, self.folder, run_id, self.record, summary)
        if self.runtime.is_main:
            self._progress.start(step)
        if self.runtime.is_main and config.profile:
            trace = self.folder / "profile.json" if self._writes else None
            self._profiler = Profiler(self.runtime.device, self.plan.total_steps - step, trace)

    # Training

    def update(self, step: int, measurement: Measurement, seconds: float, skipped_for: str | None) -> None:
        self._times.add_update(measurement, seconds, self.runtime.waiting.seconds)
        self._progress.advance_to(step)
        if self._profiler is not None:
            self._profiler.after_update(last=step == self.plan.total_steps)
        if skipped_for is not None:
            self._skip(step, measurement, str(skipped_for))

    def _skip(self, step: int, measurement: Measurement, reason: str) -> None:
        # Strings, because JSON has no NaN and the event must say which it was.
        details: Row = {"loss": f"{measurement.loss:.6g}", "grad_norm": f"{measurement.grad_norm:.6g}"}
        if measurement.loss_scale is not None:
            details["loss_scale"] = measurement.loss_scale
        self.event(step, "skip", reason=reason, **details)
        messages.log_skip(step, measurement, reason)

    def training(self, step: int, means: Mapping[str, float], latest: Measurement, lr: float) -> None:
        """A row for the updates since the one before, whose losses `means` covers."""
        recent = self._times - self._times_at_last_row
        self._times_at_last_row = copy.copy(self._times)
        values = {**means, "lr": lr, "grad_norm": latest.grad_norm, **self._speeds(recent)}
        if latest.loss_scale is not None:
            values["loss_scale"] = latest.loss_scale
        memory = self._resources.memory()
        self._write({"step": step, **_prefixed("train", values), **_prefixed("system", memory)})

        seconds_left = (self.plan.total_steps - step) * recent.training / recent.updates
        rate = values[f"{self.unit or 'examples'}_per_second"]
        decimals = 0 if rate >= 10 else 2
        speed = f"{rate:,.{decimals}f} {self.unit_label or 'examples'}/s"
        shown = {name: values[name] for name in self.progress_metrics}
        self._progress.show(step, messages.status_line(shown, values["lr"], speed, memory, seconds_left))

    def _speeds(self, recent: Times) -> dict[str, float]:
        speeds = {"examples_per_second": recent.updates * self.plan.batch_size / recent.training}
        if self.unit:
            speeds[f"{self.unit}_per_second"] = recent.units / recent.training
        speeds["data_wait_seconds"] = recent.data
        speeds["process_wait_seconds"] = recent.processes
        if recent.flops:
            speeds["tflops"] = recent.flops / recent.training / 1e12
        if recent.flops and self._peak_tflops:
            speeds["share_of_peak"] = speeds["tflops"] / self._peak_tflops  # MFU.
        return speeds

    def epoch(self, step: int, means: Mapping[str, float], seconds: float) -> None:
        number = self.plan.epoch.passed(step)
        self._write({"step": step, **_prefixed("epoch", {"number": number, **means, "seconds": seconds})})
        epochs_per_line = math.ceil(self.plan.epoch.passed(self.plan.total_steps) / MAX_EPOCH_LINES)
        if number % epochs_per_line == 0:
            log.info("%s", messages.metrics_line(f"epoch {number}  mean", means, f"in {format_seconds(seconds)}"))

    def scores(self, step: int, scores: Scores, is_best: bool = False) -> None:
        self._scores(step, scores, f"update {step}", remark="(best)" if is_best else "")

    def test_scores(self, step: int, scores: Scores) -> None:
        """They are recorded at the last update, but may be of earlier weights."""
        self._scores(step, scores, "result", remark="")

    def _scores(self, step: int, scores: Scores, label: str, remark: str) -> None:
        self._times.add_evaluation(scores)
        self._write({"step": step, **scores.metrics})
        log.info("%s", messages.metrics_line(label, scores.metrics, remark))

    def exhibit(self, step: int, exhibits: Exhibits) -> list[str]:
        """Returns the names of those that were written for the report to show: texts and PNGs."""
        shown = []
        for name, content in exhibits.items():
            path = self.folder / name
            if isinstance(content, str):
                log.info("%s:\n%s\n", messages.title_of(path), content)
            if self._trackers is None:
                continue
            if not claim(self.folder, name):
                log.warning("%s is not written, since that name was in use before the run began.", path)
            elif isinstance(content, str):
                replace_file(path, content.encode(errors="replace"))
                self._trackers.show(step, path, content)
                shown.append(name)
            else:
                replace_file(path, content)
                if path.suffix == ".png":
                    self._trackers.show(step, path, text=None)
                if path.suffix == ".png" or name == messages.DATA_REPORT:
                    shown.append(name)
        return shown

    def rollback(self, from_step: int, to_step: int, reason: str, examples: int) -> None:
        if self._metrics is not None:
            self._metrics.rewind(to_step, keep_events=True)
        self.event(to_step, "rollback", from_step=from_step, reason=reason, examples_passed_over=examples)
        log.warning(
            f"Rolled back from update {from_step} to {to_step} ({reason}). "
            f"The {examples} examples in between are passed over."
        )

    def event(self, step: int, name: str, **details: Any) -> None:
        self._write({"step": step, "event": name, **details})

    def _write(self, row: Row) -> None:
        if self._metrics is not None:
            self._metrics.write(row)
        if self._trackers is not None:
            self._trackers.write(row)

    # Time and resources

    def timing_a_save(self) -> AbstractContextManager[None]:
        return self._times.while_saving()

    def usage_so_far(self) -> dict[str, Any]:
        return self._times.usage()

    def stop_measuring(self) -> dict[str, Any]:
        """Returns the whole of summary.json's `usage`."""
        self._progress.close()
        if self._profiler is not None:
            self._profiler.close()
        return self._times.usage() | self._resources.close()

    # The summary

    def refresh(self, summary: dict[str, Any]) -> None:
        """Keep the summary and, now and then, the report up to date, for a run that is killed outright."""
        self._write_summary(summary)
        about_to_close = summary["step"] >= self.plan.total_steps  # Which writes the report anyway.
        if self._writes and not about_to_close and time.perf_counter() - self._reported_at >= REPORT_SECONDS:
            self._reported_at = time.perf_counter()
            write_report(self.folder)

    def close(self, summary: dict[str, Any]) -> None:
        status = summary["status"]
        try:
            if status not in CONCLUDED:
                self.event(summary["step"], status, reason=summary["stop_reason"])
        finally:
            self._write_summary(summary)
        if status not in ("failed", "diverged"):
            messages.log_ending(summary, self.folder if self._writes else None)
        if self._transcript is not None:
            self._transcript.repeat_warnings()
        if self._metrics is not None:
            self._metrics.close()
            self._metrics = None
            write_report(self.folder)
        if self._trackers is not None:
            self._trackers.close(summary)

    def _write_summary(self, summary: dict[str, Any]) -> None:
        if self._writes:
            replace_file(self.folder / "summary.json", to_json(summary))


def _prefixed(prefix: str, values: Mapping[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in values.items()}
