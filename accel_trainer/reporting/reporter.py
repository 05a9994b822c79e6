"""Turns what happens in the loop into log lines, rows of metrics and summary.json."""

import copy
import logging
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from accel_trainer.config.durations import format_seconds
from accel_trainer.counters import Counters, Sums
from accel_trainer.data.order import derive_seed, seed_globals
from accel_trainer.io.files import finite, replace_file, to_json
from accel_trainer.io.jsonl import MetricsFile, Row, headline
from accel_trainer.loop.evaluation import inference
from accel_trainer.loop.step import Measurement
from accel_trainer.plan import Plan
from accel_trainer.reporting.console import ProgressBar, Transcript
from accel_trainer.reporting.html.page import write_report
from accel_trainer.reporting.profiler import Profiler
from accel_trainer.reporting.record import introduce
from accel_trainer.reporting.resources import Resources, peak_tflops
from accel_trainer.reporting.times import Times
from accel_trainer.reporting.trackers import Trackers
from accel_trainer.runtime.dtensor import local
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.task import Moment, Task

log = logging.getLogger(__name__)

# A job log gets a line of progress this often at most; metrics.jsonl has every row.
LINE_SECONDS = 5.0
REPORT_SECONDS = 60.0
MAX_EPOCH_LINES = 100


class Reporter:
    """Every process has one and keeps the same summary; only process 0's writes anything."""

    def __init__(self, task: Task[Any], plan: Plan, runtime: Runtime, folder: Path, record: dict[str, Any]) -> None:
        self.task, self.plan, self.runtime, self.folder, self.record = task, plan, runtime, folder, record
        self._writes = runtime.is_main and not task.config.debug
        self._metrics: MetricsFile | None = None
        self._trackers: Trackers | None = None
        self._bar: ProgressBar | None = None
        self._profiler: Profiler | None = None
        self._printed_at, self._reported_at = -math.inf, -math.inf
        self.times = Times()
        self._at_last_row = copy.copy(self.times)
        self.summary: dict[str, Any] = {}

    def open(self, model: nn.Module, counters: Counters, run_id: str, transcript: Transcript, **facts: Any) -> None:
        parameters = sum(parameter.numel() for parameter in model.parameters())
        self.summary = {
            "status": "running",
            "stop_reason": None,
            "step": counters.step,
            "task": self.task.name,
            **facts,
        }
        self.summary |= {
            "world_size": self.runtime.world_size,
            "parameters": parameters,
            "local_parameters": sum(local(parameter).numel() for parameter in model.parameters()),
        }
        self.summary["metrics"] = {}
        self._resources = Resources(self.runtime.device)
        introduce(self.record, model)
        if self._writes:
            replace_file(self.folder / "config.json", to_json(self.record))
            transcript.write_to(self.folder / "train.log")
            self._metrics = MetricsFile(self.folder / "metrics.jsonl")
            self._metrics.rewind(counters.step)
            self.write_summary(counters)
            self._trackers = Trackers(self.task.config, self.folder, run_id, self.record, counters.step)
        if self.runtime.is_main:
            self._bar = ProgressBar(counters.step, self.plan.total_steps)
        if self.runtime.is_main and self.task.config.profile:
            trace = self.folder / "profile.json" if self._writes else None
            self._profiler = Profiler(self.runtime.device, self.plan.total_steps - counters.step, trace)

    def update(self, counters: Counters, update: Measurement, lr: float, seconds: float, fault: str | None) -> None:
        step = counters.step
        self.times.add_update(update, seconds, self.runtime.waited)
        if self._profiler is not None:
            self._profiler.after_update(last=step == self.plan.total_steps)
        if fault is not None:
            scale = {} if update.loss_scale is None else {"loss_scale": update.loss_scale}
            # Strings, because JSON has no NaN and the event must say which it was.
            self.event(
                step, "skip", reason=fault, loss=f"{update.loss:.6g}", grad_norm=f"{update.grad_norm:.6g}", **scale
            )
            detail = "".join(f", loss scale {value:g}" for value in scale.values())
            log.warning(
                "Update %d skipped: %s (loss %.4g, gradient norm %.4g%s).",
                step,
                fault,
                update.loss,
                update.grad_norm,
                detail,
            )
        if self.plan.log.due(step) or step == self.plan.total_steps:
            self._training_row(counters, update, lr)
        if self.plan.epoch.due(step):
            self._epoch_row(counters)
        if self._bar is not None:
            self._bar.show(step)

    def _training_row(self, counters: Counters, update: Measurement, lr: float) -> None:
        step, unit, recent = counters.step, self.task.unit, self.times - self._at_last_row
        values = self.task.training_metrics(counters.since_log.means()) | {"lr": lr, "grad_norm": update.grad_norm}
        values["examples_per_second"] = recent.updates * self.plan.batch_size / recent.training
        values |= {f"{unit}_per_second": recent.units / recent.training} if unit else {}
        values |= {} if update.loss_scale is None else {"loss_scale": update.loss_scale}
        values |= {"data_wait_seconds": recent.data, "process_wait_seconds": recent.processes}
        if recent.flops:
            values["tflops"] = recent.flops / recent.training / 1e12
            peak = self.task.config.log.peak_tflops or peak_tflops(self.record["resolved"])
            values |= {"share_of_peak": values["tflops"] / peak} if peak else {}
        memory = {name: value for name, value in self._resources.now.items() if name.endswith("_mib")}
        self.write({"step": step, **_prefixed("train", values), **_prefixed("system", memory)})

        unit = unit or "examples"
        left = (self.plan.total_steps - step) * recent.training / recent.updates
        status = (
            f"loss {values['loss']:.4f}  lr {lr:.2e}  {values[f'{unit}_per_second']:,.0f} {unit}/s  "
            f"{memory.get('gpu_memory_mib', memory['memory_mib']):,.0f} MiB  {format_seconds(left)} left"
        )
        if self._bar is not None and self._bar.visible:
            self._bar.show(step, status)
        elif time.perf_counter() - self._printed_at >= LINE_SECONDS or step == self.plan.total_steps:
            self._printed_at = time.perf_counter()
            log.info("update %d/%d  %s", step, self.plan.total_steps, status)
        counters.since_log, self._at_last_row = Sums(), copy.copy(self.times)

    def _epoch_row(self, counters: Counters) -> None:
        epoch, seconds = self.plan.epoch.passed(counters.step), counters.train_seconds - counters.epoch_began
        means = self.task.training_metrics(counters.this_epoch.means())
        self.write({"step": counters.step, **_prefixed("epoch", {"number": epoch, **means, "seconds": seconds})})
        if epoch % math.ceil(self.plan.epoch.passed(self.plan.total_steps) / MAX_EPOCH_LINES) == 0:
            log.info("epoch %d  mean %s  in %s", epoch, _listed(means), format_seconds(seconds))
        counters.this_epoch, counters.epoch_began = Sums(), counters.train_seconds

    def scores(self, step: int, metrics: dict[str, float], batches: int, seconds: float, best: bool = False) -> None:
        self.times.batches += batches
        self.times.evaluation += seconds
        self.write({"step": step, **metrics})
        log.info("update %d  %s%s", step, _listed(metrics), "  (best)" * best)
        if best:
            self.summary["metrics"] = metrics

    def exhibit(self, model: nn.Module, moment: Moment, step: int) -> None:
        """Ask the task what it has to show. All processes call this together."""

        def show() -> None:
            seed_globals(derive_seed(self.task.config.seed, "exhibits"), self.runtime.device)
            for name, content in self.task.exhibits(model, moment).items():
                path, text = self.folder / name, content if isinstance(content, str) else None
                if text is not None:
                    log.info("%s:\n%s\n", path.stem.replace("_", " ").capitalize(), text)
                if self._trackers is not None:
                    replace_file(path, content.encode(errors="replace") if isinstance(content, str) else content)
                    if text is not None or path.suffix == ".png":
                        self._trackers.show(step, path, text)
                        self.summary["exhibits"] = list(dict.fromkeys([*self.summary.get("exhibits", ()), name]))

        with inference(model):
            self.runtime.on_main(show)

    def rollback(self, from_step: int, to_step: int, reason: str, examples_passed: int) -> None:
        if self._metrics is not None:
            self._metrics.rewind(to_step, keep_events=True)
        self.event(to_step, "rollback", from_step=from_step, reason=reason, examples_passed_over=examples_passed)
        log.warning(
            "Rolled back from update %d to %d (%s). The %d examples in between are passed over.",
            *(from_step, to_step, reason, examples_passed),
        )

    def event(self, step: int, name: str, **details: Any) -> None:
        self.write({"step": step, "event": name, **details})

    def write(self, row: Row) -> None:
        for sink in (self._metrics, self._trackers):
            if sink is not None:
                sink.write(row)

    def write_summary(self, counters: Counters) -> None:
        examples = counters.step * self.plan.batch_size
        self.summary |= {
            "step": counters.step,
            "total_steps": self.plan.total_steps,
            "examples_seen": examples,
            **({f"{self.task.unit}_seen": round(counters.units_seen)} if self.task.unit else {}),
            "epochs": None if self.plan.endless else examples / self.plan.examples,
            "train_seconds": counters.train_seconds,
            "skipped_updates": counters.health.skipped,
            "rollbacks": counters.health.rollbacks,
        }
        if self._writes:
            replace_file(self.folder / "summary.json", to_json(self.summary))

    def refresh(self, counters: Counters) -> None:
        """Keep the summary and, now and then, the report up to date, for a run that is killed outright."""
        self.summary["usage"] = self.times.usage()
        self.write_summary(counters)
        if self._writes and time.perf_counter() - self._reported_at >= REPORT_SECONDS:
            self._reported_at = time.perf_counter()
            write_report(self.folder)

    def close(self, counters: Counters, status: str, reason: str) -> dict[str, Any]:
        if self._bar is not None:
            self._bar.close()
        if self._profiler is not None:
            self._profiler.close()
        usage = self.times.usage() | self._resources.close()
        self.summary |= {"status": status, "stop_reason": reason, "usage": usage}
        try:
            if status not in ("finished", "early_stopped"):
                self.event(counters.step, status, reason=reason)
        finally:
            self.write_summary(counters)
        if status not in ("failed", "diverged"):
            self._conclude(counters, usage)
        if self._metrics is not None:
            self._metrics.close()
            self._metrics = None
            write_report(self.folder)
        if self._trackers is not None:
            self._trackers.close(finite(self.summary))
        return finite(self.summary)

    def _conclude(self, counters: Counters, usage: dict[str, Any]) -> None:
        status, reason, metrics = (self.summary[key] for key in ("status", "stop_reason", "metrics"))
        log.info("%s at update %d (%s).", status.replace("_", " ").capitalize(), counters.step, reason)
        if metrics:
            log.info("  results  %s", _listed(metrics))
        speeds = {
            "updates_per_second": "{:.1f} updates/s",
            "mean_train_step_ms": "{:.1f} ms a training step",
            "mean_inference_step_ms": "{:.1f} ms an inference step",
        }
        parts = [text.format(usage[key]) for key, text in speeds.items() if usage[key] is not None]
        log.info("  time     %s", ", ".join([f"{format_seconds(usage['total_seconds'])} in all", *parts]))
        for label, key, unit in (
            ("CPU", "cpu_percent", "%"),
            ("memory", "memory_mib", " MiB"),
            ("GPU", "gpu_memory_mib", " MiB"),
        ):
            if f"mean_{key}" in usage:
                log.info(
                    "  %-8s mean %.0f%s, peak %.0f%s", label, usage[f"mean_{key}"], unit, usage[f"peak_{key}"], unit
                )
        if self._writes:
            log.info("  folder   %s%s", self.folder, "; the same command resumes it" * (status == "preempted"))


def _prefixed(prefix: str, values: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in values.items()}


def _listed(values: Mapping[str, float | None]) -> str:
    shown = {name: math.nan if value is None else value for name, value in headline(values).items()}
    return "  ".join(f"{name} {value:.4f}" for name, value in shown.items())
