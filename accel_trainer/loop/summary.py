"""The content of summary.json. The loop keeps it, and the reporter is handed copies."""

import logging
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from accel_trainer.checkpoint.resume import stage_name
from accel_trainer.checkpoint.train_state import TrainState
from accel_trainer.config.validation import suggestion
from accel_trainer.io.files import finite
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.runtime.sharding.dtensor import local
from accel_trainer.runtime.sharding.placement import count_parameters
from accel_trainer.task import Highlights
from accel_trainer.updates import Plan

log = logging.getLogger(__name__)


class Summary:
    """Every process keeps one. They agree, but for `usage`, `local_parameters` and `exhibits`."""

    def __init__(self, state: TrainState, plan: Plan, runtime: Runtime, resumed_from: int | None) -> None:
        self._state = state
        self._plan = plan
        parameters = list(state.model.parameters())
        self._fields: dict[str, Any] = {
            "status": "running",
            "stop_reason": None,
            "step": state.counters.step,
            "task": state.task.name,
            "stage": stage_name(runtime.config),
            "init_from": runtime.config.init_from,
            "resumed_from": resumed_from,
            "world_size": runtime.world_size,
            "parameters": count_parameters(state.model),
            "local_parameters": sum(local(parameter).numel() for parameter in parameters),
            "metrics": {},
            "highlights": asdict(state.task.highlights or Highlights()),
        }

    @property
    def running(self) -> bool:
        return bool(self._fields["status"] == "running")

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics of the best weights."""
        return self._fields["metrics"]

    def set_metrics(self, metrics: Mapping[str, float]) -> None:
        self._fields["metrics"] = dict(metrics)

    def add(self, fields: Mapping[str, Any]) -> None:
        self._fields.update(fields)

    def add_conclusion(self, results: Mapping[str, Any]) -> None:
        """What the task's `conclude` gave."""
        self.add(results)
        highlights = self._state.task.highlights or Highlights()
        shown = {*highlights.baselines.values(), *highlights.texts}
        for key in sorted(shown - results.keys()):
            if hint := suggestion(key, list(results.keys() - shown)):
                log.warning("The task's highlights name %s, which `conclude` did not give.%s", key, hint)

    def add_exhibits(self, names: list[str]) -> None:
        """The latest come first, as they should in the report."""
        if names:
            self._fields["exhibits"] = list(dict.fromkeys([*names, *self._fields.get("exhibits", [])]))

    def end(self, status: str, reason: str) -> None:
        self.add({"status": status, "stop_reason": reason})

    def content(self, usage: Mapping[str, Any] | None = None) -> dict[str, Any]:
        counters = self._state.counters
        examples = counters.step * self._plan.batch_size
        content = self._fields | {
            "step": counters.step,
            "total_steps": self._plan.total_steps,
            "examples_seen": examples,
            "epochs": None if self._plan.endless else examples / self._plan.examples,
            "train_seconds": counters.train_seconds,
            "skipped_updates": counters.health.skipped,
            "rollbacks": counters.health.rollbacks,
        }
        if counters.health.blew_up_at is not None:
            content["blew_up_at"] = counters.health.blew_up_at
        if self._state.initial_metrics:
            content["initial_metrics"] = self._state.initial_metrics
        if unit := self._state.task.unit:
            content[f"{unit}_seen"] = round(counters.units_seen)
        if usage is not None:
            content["usage"] = usage
        return finite(content)
