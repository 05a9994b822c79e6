"""When things happen. Every process runs this same code and takes the same decisions."""

import dataclasses
import logging
import math
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from accel_trainer.checkpoint import resume
from accel_trainer.checkpoint.checkpointer import Saver
from accel_trainer.checkpoint.storage.run_folder import Store
from accel_trainer.checkpoint.train_state import TrainState
from accel_trainer.checkpoint.weights import StoredWeights
from accel_trainer.config.schema import Config
from accel_trainer.config.tree import check, run_folder
from accel_trainer.data.loader import get_dataset, load, training_draws
from accel_trainer.data.order import derive_seed, seed_globals
from accel_trainer.errors import DivergedError, RunError, UsageError, out_of_memory
from accel_trainer.loop import guard
from accel_trainer.loop.auto_batch import fitting_micro_batch, remedy_for
from accel_trainer.loop.evaluation import Evaluation, inference
from accel_trainer.loop.selection import HeldOut, Selection
from accel_trainer.loop.step import Step
from accel_trainer.optim.optimizer import Optimizer
from accel_trainer.optim.schedule import Schedule
from accel_trainer.plan import Plan
from accel_trainer.reporting.console import Transcript, start_logging
from accel_trainer.reporting.record import make_record
from accel_trainer.reporting.reporter import Reporter
from accel_trainer.reporting.trackers import require_libraries
from accel_trainer.runtime import launcher
from accel_trainer.runtime.failures import Failure, FailureWatch
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.runtime.stopping import BY_THE_USER, RESTART_STATUS, StopRequests
from accel_trainer.task import Batch, Draw, Task

log = logging.getLogger(__name__)

DEBUG_UPDATES = 3
DEBUG_EXAMPLES = 32


def train(task: Task[Any]) -> dict[str, Any]:
    """Train, or resume, the run that `task.config` describes. Returns the content of summary.json."""
    transcript = start_logging(is_main=launcher.rank() == 0)
    check(task.config)
    require_libraries(task.config)
    store = Store(run_folder(task.name, task.config))
    if task.config.debug:
        task.config = _shortened(task.config)
    runtime = Runtime(task.config)
    try:
        with StopRequests(runtime, store.run, task.config.time_limit) as stop, FailureWatch(runtime) as watch:
            trainer = Trainer(task, runtime, store, stop)
            watch.record = trainer.record_failure
            summary = trainer.run(transcript)
            runtime.wait_for_all()
    finally:
        transcript.write_to(None)
        store.unlock()
    interrupted = summary["status"] == "preempted" and summary["stop_reason"] not in BY_THE_USER
    if launcher.leave_status(RESTART_STATUS * interrupted) and interrupted:
        sys.exit(RESTART_STATUS)  # After a 0, torchrun would wait for a node that may be gone.
    return summary


def _shortened(config: Config) -> Config:
    evaluation = dataclasses.replace(config.eval, every=0, max_examples=DEBUG_EXAMPLES)
    logs = dataclasses.replace(config.log, every=1)
    return dataclasses.replace(config, duration=DEBUG_UPDATES, eval=evaluation, log=logs)


class Trainer:
    def __init__(self, task: Task[Any], runtime: Runtime, store: Store, stop: StopRequests) -> None:
        """Build everything and make every check. Nothing is written yet."""
        self.task, self.config, self.runtime, self.store, self.stop = task, task.config, runtime, store, stop
        config: Config = task.config

        if not config.debug:
            resume.require_shared(store.run, runtime)
        self.checkpoint = None if config.debug else resume.find_checkpoint(store, runtime)
        source = StoredWeights.open(config.init_from) if config.init_from and not self.checkpoint else None
        if origin := source.folder if source else self.checkpoint:
            task.load_assets(origin, training=True)

        seed_globals(derive_seed(config.seed, "data"))
        dataset = get_dataset(task, "train")
        if dataset is None:
            raise UsageError("The training data set is empty.")
        self.train_data, self.held_out = dataset, HeldOut.of(task)
        self.plan = plan = Plan(config, len(dataset), runtime.world_size, launcher.accumulation())
        runtime.wait_for_all()  # Without a timeout, since preparing the data may take one process much longer.

        seed_globals(derive_seed(config.seed, "model"), runtime.device)
        self.model = model = task.build_model().train()
        if source:
            task.load_weights(model, source.tensors())
            log.info("Stage '%s' begins from the weights in %s.", resume.stage_name(task), source.folder)
        identity = resume.identity(task, model, len(dataset))
        if self.checkpoint:
            resume.require_same_run(self.checkpoint, identity)

        wrapped = runtime.prepare(model, plan.total_steps)
        optimizer = Optimizer.for_task(task, model, runtime.has_fast_bf16, runtime.world_size)
        self.schedule = task.build_schedule(plan.total_steps) or Schedule(config.schedule, plan)
        self.step = Step(task, model, wrapped, optimizer, runtime)
        if config.micro_batch_size == "auto":
            plan.micro_batch_size = fitting_micro_batch(self.step, dataset, plan)
        self.state = TrainState(task, model, optimizer, runtime.scaler, identity)
        eval_batch_size = config.eval.batch_size or task.eval_batch_size(plan.micro_batch_size)
        self.evaluation = Evaluation(task, model, runtime, eval_batch_size, stop.requested)

        record = make_record(task, plan, runtime, optimizer.lr)
        self.saver = Saver(self.state, store, runtime, record)
        self.reporter = Reporter(task, plan, runtime, store.run, record)
        self.selection = Selection(self.held_out, self.evaluation, self.state, plan, self.reporter)

    def run(self, transcript: Transcript) -> dict[str, Any]:
        if self.checkpoint is None:
            self._begin()
        elif (summary := self._resume(self.checkpoint)) is not None:
            log.info("%s is already %s; there is nothing to do.", self.store.run, summary["status"].replace("_", " "))
            return summary

        state, reporter = self.state, self.reporter
        resumed_from = state.counters.step if self.checkpoint else None
        facts = {
            "stage": resume.stage_name(self.task),
            "init_from": self.config.init_from,
            "resumed_from": resumed_from,
        }
        reporter.open(self.model, state.counters, state.run_id, transcript, **facts)
        if self.checkpoint:
            reporter.event(state.counters.step, "resume", world_size=self.runtime.world_size)
        if best := self.saver.best():
            reporter.summary["metrics"] = best.record["metrics"]
        if self.held_out.val is None:
            log.warning("There is no validation data, so there are no best weights; the last ones are the result.")
        reporter.exhibit(self.model, "start", state.counters.step)

        with out_of_memory("training", remedy_for(self.plan)):
            completed = self._train()
        if completed and self._test():
            status, reason = self._ending()
        else:
            self.saver.wait()
            status, reason = "preempted", self.stop.accept()
        self.saver.writer.close()
        return reporter.close(state.counters, status, reason)

    def _begin(self) -> None:
        """Claim the folder and save the initial state, so that there is always a checkpoint to go back to."""
        if not self.config.debug:
            self.runtime.on_main(self.store.lock)
            if resume.find_checkpoint(self.store, self.runtime):
                raise UsageError(f"Another job began a run in {self.store.run} just now. Run this again to resume it.")
            self.saver.save(checkpoint=True)
            self.saver.wait()
            self.saver.writer.release()  # The next save may be a long way off.

    def _resume(self, checkpoint: Path) -> dict[str, Any] | None:
        """Load the checkpoint. If the run has nothing left to do, return its summary."""
        self.state.restore(checkpoint)
        step, total = self.state.counters.step, self.plan.total_steps
        summary = self.runtime.on_main(
            lambda: resume.completed(self.store.run, step, total, self.selection.out_of_patience())
        )
        if summary is None:
            changes = resume.changed_settings(checkpoint, self.task)
            factor = self.schedule(min(step, total - 1))
            resume.announce(checkpoint, step, total, factor * self.state.optimizer.lr, changes)
            if changes:  # They may be the cure for a divergence, so they get their own rollbacks.
                self.state.counters.health.rollbacks = 0
        return summary

    def _train(self) -> bool:
        """Take updates until the run is done; False if it was asked to stop first. Either way it is saved."""
        # A stop may have interrupted the evaluation of the checkpoint's own update.
        if self.checkpoint and (self.selection.due() or self._done()) and not self._after_update():
            return False
        while not self._done():
            counters = self.state.counters
            draws = training_draws(self.plan, self.config.seed, self.runtime.rank, counters.step, counters.position)
            with closing(load(self.task, self.train_data, draws, self.runtime)) as batches:
                while not self._done():
                    if reason := self._update(batches):
                        self._roll_back(reason)
                        break  # The loader has fetched ahead for the updates that were abandoned.
                    if not self._after_update():
                        return False
        return True

    def _update(self, batches: Iterator[tuple[Draw, Batch]]) -> str | None:
        """Take one update, or skip it. Returns the reason for a rollback, if one is needed."""
        began, counters = time.perf_counter(), self.state.counters
        lr_factor = self.schedule(counters.step)
        update = self.step.measure(batches, self.plan.accumulation)
        fault = guard.judge(update, self.config.guard, counters.health)
        if fault is None:
            self.saver.prove()
            self.step.apply(update, lr_factor)
            self.state.ema.update()
        else:
            self.step.discard(update)

        seconds = time.perf_counter() - began
        counters.train_seconds += seconds
        counters.advance(self.plan.batch_size, update.sums, applied=fault is None)
        self.reporter.update(counters, update, self.state.optimizer.lr * lr_factor, seconds, fault)
        return guard.rollback_reason(fault, self.config.guard, counters.health)

    def _after_update(self) -> bool:
        """Evaluate and save, as due. False means that the run must stop."""
        counters = self.state.counters
        metrics, beaten = self.selection.validate() if self.selection.due() else ({}, [])
        stopping, overdue = self.runtime.any(self.stop.requested_here(), self.saver.overdue())
        checkpoint = stopping or overdue or self._done() or self.plan.checkpoint.due(counters.step)
        with self.reporter.times.while_saving():
            self.saver.save(checkpoint=checkpoint, beaten=beaten, metrics=metrics)
        # With a moving average, validation says nothing about the weights that are being trained.
        if not self.config.ema.decay and guard.is_sane(metrics.get("val/loss", math.nan), self.config.guard):
            self.saver.prove()
        if (checkpoint or beaten) and not stopping:
            self.reporter.refresh(counters)
        return not stopping

    def _roll_back(self, reason: str) -> None:
        failed = self.state.counters
        if self.config.debug:
            raise DivergedError(f"The run diverged at update {failed.step}: {reason}.")
        self.saver.restore_good()
        counters = self.state.counters
        if failed.health.rollbacks >= self.config.guard.max_rollbacks:
            self.saver.save(checkpoint=True)  # So that last/ is good too.
            good, self.state.counters = self.store.folder(counters.step), failed
            raise DivergedError(
                f"The run diverged at update {failed.step}, after {failed.health.rollbacks} rollback(s): {reason}. "
                f"The last good checkpoint is {good}; the same command with a lower --optim.lr goes on from it."
            )
        self.reporter.rollback(failed.step, counters.step, reason, failed.position - counters.position)
        counters.position = failed.position
        counters.health.rollbacks += 1
        self.saver.save(checkpoint=True)  # So that a resume passes over the same data.

    def _test(self) -> bool:
        """Score the test split with the best weights and let the task conclude; False if a stop interrupts it."""
        counters, summary = self.state.counters, self.reporter.summary
        self.saver.wait()
        best = self.saver.best()
        self.state.load_weights(best.tensors(self.state.rows) if best else self.state.ema.weights())
        if best:
            summary["metrics"], summary["best_step"] = best.record["metrics"], best.record["step"]
        elif self.held_out.val is not None and not self.config.debug:
            log.warning("No validation gave a finite %s, so the last weights are the result.", self.config.eval.metric)
        if self.held_out.test is not None and not self.config.debug:
            scores = self.evaluation.score("test", self.held_out.test, self.plan.progress(counters.step))
            if scores is None:
                return False
            self.reporter.scores(counters.step, scores.metrics, scores.batches, scores.seconds)
            summary["metrics"] = summary["metrics"] | scores.metrics
        seed_globals(derive_seed(self.config.seed, "conclude"), self.runtime.device)
        folder = None if self.config.debug else self.store.run
        with inference(self.model):
            summary |= self.runtime.on_main(lambda: self.task.conclude(self.model, summary["metrics"], folder))
        self.reporter.exhibit(self.model, "end", counters.step)
        return True

    def _done(self) -> bool:
        return self.state.counters.step >= self.plan.total_steps or self.selection.out_of_patience()

    def _ending(self) -> tuple[str, str]:
        if self.state.counters.step >= self.plan.total_steps:
            return "finished", "duration reached"
        return "early_stopped", f"no better {self.config.eval.metric} in {self.config.eval.patience} evaluation(s)"

    def record_failure(self, failure: Failure) -> None:
        self.saver.writer.close()
        if self.reporter.summary.get("status") == "running":
            log.error("%s", failure.details)
            with suppress(RunError):  # The disk may be the failure.
                self.reporter.close(self.state.counters, failure.status, failure.reason)
