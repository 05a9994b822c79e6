"""When things happen. Every process runs this same code and takes the same decisions."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from accel_trainer.checkpoint import resume
from accel_trainer.checkpoint.checkpointer import Checkpointer
from accel_trainer.checkpoint.storage.run_folder import RunFolder
from accel_trainer.config.naming import run_path
from accel_trainer.config.schema import Config
from accel_trainer.config.secrets import masked_text
from accel_trainer.config.validation import check, given_secrets
from accel_trainer.counters import Measurement
from accel_trainer.data.loader import FetchingAhead, MicroBatch, load, training_draws, with_fakes_for_failures
from accel_trainer.errors import AnotherRunError, DivergedError, RunError, TransientError, UsageError, out_of_memory
from accel_trainer.hf.loading import hub_kernels_only_if
from accel_trainer.io import ownership
from accel_trainer.loop.auto_batch import remedy_for
from accel_trainer.loop.guard import Fault, Guard
from accel_trainer.loop.selection import Selection, Validation
from accel_trainer.loop.setup import set_up
from accel_trainer.loop.summary import Summary
from accel_trainer.reporting.console import Transcript, forgiving_console, start_logging
from accel_trainer.reporting.record import introduce, make_record
from accel_trainer.reporting.reporter import Reporter
from accel_trainer.reporting.trackers import require_libraries
from accel_trainer.runtime.failures import Failure, FailureWatch
from accel_trainer.runtime.launch import launcher
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.runtime.seeding import derive_seed, seed_globals
from accel_trainer.runtime.sharding.fsdp import inference
from accel_trainer.runtime.stopping import StopRequests, tell_the_launcher
from accel_trainer.task import Moment, Task, change_mode

log = logging.getLogger(__name__)

DEBUG_UPDATES = 3
DEBUG_EXAMPLES = 32
# A stop waits this long for what comes before the first update, so that a start that is nearly ready is not wasted.
START_GRACE_SECONDS = 10.0


class Next(Enum):
    GO_ON = auto()
    STOP = auto()  # Someone asked for it, and the state is saved.


class Outcome(NamedTuple):
    summary: dict[str, Any]
    stop_reason: str | None  # If a stop was asked for, even too late to cut the run short.


def train(task: Task[Any]) -> dict[str, Any]:
    """Train, or resume, the run that `task.config` describes. Returns the content of summary.json."""
    return _run(task, is_a_trial=False).summary


def train_trial(task: Task[Any]) -> Outcome:
    """Train one of several runs. If it diverges this returns too, and all its processes live on."""
    return _run(task, is_a_trial=True)


def train_if_it_is_the_same_run(task: Task[Any]) -> dict[str, Any] | None:
    """Train, or return None if the folder holds another run. All processes then live on."""
    return _run(task, is_a_trial=False, may_be_another=True).summary or None


@forgiving_console()
def _run(task: Task[Any], is_a_trial: bool, may_be_another: bool = False) -> Outcome:
    transcript = start_logging(is_main=launcher.rank() == 0)
    transcript.shows_details = task.config.debug  # There will be no train.log.
    transcript.secrets = given_secrets(task.config)
    check(task.config)
    require_libraries(task.config)
    run_folder = RunFolder(run_path(task.name, task.config), task.written_names)
    runtime = Runtime(_shortened(task.config) if task.config.debug else task.config)
    runtime.launcher.config.check()  # The launcher's settings may not go with the task's.
    runtime.launcher.log_unused()
    try:
        with StopRequests(runtime, run_folder.path, task.config.time_limit) as stop, FailureWatch(runtime) as watch:
            try:
                trainer = Trainer(task, runtime, run_folder, stop)
                watch.record = trainer.record_failure
                with hub_kernels_only_if(task.config.trust_code):
                    summary = trainer.run(transcript, is_a_trial)
            except AnotherRunError:  # All processes raise either together.
                if not may_be_another or runtime.sharded:
                    raise
                return Outcome({}, None)
            except DivergedError as error:
                if not is_a_trial:
                    raise
                log.warning("%s", error)
                summary = trainer.end("diverged", str(error))
            mirror = trainer.setup.mirror
            mirror_problem = runtime.on_main(lambda: mirror and mirror.shortfall)
            stop_reason = summary["stop_reason"] if summary["status"] == "preempted" else None
            if is_a_trial and stop_reason is None and stop.requested():
                stop_reason = stop.accept()
    finally:
        transcript.write_to(None)
        run_folder.unlock()

    if not is_a_trial:
        tell_the_launcher(stop_reason)  # A job that is started again sends the rest to its mirror.
    if mirror_problem:
        raise TransientError(mirror_problem)
    return Outcome(summary, stop_reason)


def _shortened(config: Config) -> Config:
    """What the loop follows under --debug. The task keeps the config that it was given."""
    evaluation = replace(config.eval, every=0, max_examples=DEBUG_EXAMPLES)
    return replace(config, duration=DEBUG_UPDATES, eval=evaluation, log=replace(config.log, every=1))


class Trainer:
    summary: Summary  # From the moment that the run has something to do.

    def __init__(self, task: Task[Any], runtime: Runtime, run_folder: RunFolder, stop: StopRequests) -> None:
        self.task = task
        self.config = runtime.config
        self.runtime = runtime
        self.run_folder = run_folder
        self.stop = stop
        # A GPU is still taking its step when an update returns. So time runs on into the next, unless other work does.
        self._update_ended: float | None = None

        self.setup = set_up(task, runtime, run_folder, stop)
        self.plan = self.setup.plan
        self.state = self.setup.state
        self.record = make_record(task.name, self.plan, runtime, self.state.optimizer.lr)
        self.guard = Guard(self.config.guard, self.state, self.setup.probe, task.harmless_loss)
        self.selection = Selection(self.config.eval, self.setup.held_out, self.setup.evaluation, self.state, self.plan)
        self.checkpointer = Checkpointer(
            self.state, run_folder, runtime, self.record, self.setup.mirror, self.setup.probe.behaviour
        )
        self.reporter = Reporter(
            self.plan, runtime, run_folder.path, self.record, task.unit, task.unit_label, task.progress_metrics
        )

    def run(self, transcript: Transcript, is_a_trial: bool) -> dict[str, Any]:
        self.stop.is_set_up = True
        checkpoint = self.setup.checkpoint
        if checkpoint is None:
            self._begin()
        else:
            if summary := self._summary_if_completed(checkpoint, is_a_trial):
                self.checkpointer.start_mirror()  # It may have been left behind.
                self.checkpointer.wait_for_mirror()
                return summary
            self._resume(checkpoint)
        self._open_reports(transcript)
        if self.setup.accepted_changes:
            self.checkpointer.save()  # So that neither a rollback nor the next start meets what was before.
        self.checkpointer.start_mirror()

        with out_of_memory("training", remedy_for(self.plan)):
            outcome = self._train()
        if outcome is Next.GO_ON:
            outcome = self._test_and_conclude()

        if outcome is Next.STOP:
            self.checkpointer.wait()
            reason = self.stop.accept()
            self._warn_if_no_further()
            return self.end("preempted", reason)
        if self.state.counters.step >= self.plan.total_steps:
            return self.end("finished", "duration reached")
        return self.end("early_stopped", str(self.selection.early_stop_reason()))

    # Starting

    def _begin(self) -> None:
        if self.config.debug:
            return
        self.runtime.on_main(self.run_folder.lock)
        if resume.find_checkpoint(self.run_folder, self.runtime):
            folder = self.run_folder.path
            raise UsageError(f"Another job began a run in {folder} just now. Run this again to resume it.")
        self.runtime.on_main(lambda: ownership.take_names(self.run_folder.path, self.run_folder.task_names))
        if self.setup.starting_pass is None:  # Otherwise the checkpoint waits for its values.
            self.checkpointer.save_initial()

    def _summary_if_completed(self, checkpoint: Path, is_a_trial: bool) -> dict[str, Any] | None:
        """The summary of a completed run, if it is the result of this command with these settings."""
        folder = self.run_folder.path
        step = self.state.counters.step
        stopped_early = self.selection.early_stop_reason() is not None
        completed = partial(resume.completed, folder, step, self.plan.total_steps, stopped_early, is_a_trial)
        summary = self.runtime.on_main(completed)
        if summary is None:
            return None
        changed = resume.changed_settings(checkpoint, self.config)
        if summary["total_steps"] == self.plan.total_steps:
            changed.pop("duration", None)  # It is only spelled otherwise.
        if changed and not self.config.accept_changes:
            raise resume.another_run(checkpoint, resume.listed(changed))
        self.setup.accepted_changes += resume.listed(changed)
        if self.setup.accepted_changes:
            return None
        log.info("%s is already %s; there is nothing to do.", folder, summary["status"].replace("_", " "))
        return summary

    def _resume(self, checkpoint: Path) -> None:
        step = self.state.counters.step
        changes = resume.listed(resume.changed_settings(checkpoint, self.config))
        next_lr = self.state.optimizer.lr_at(self.setup.schedule(max(0, min(step, self.plan.total_steps - 1))))
        resume.announce(checkpoint, step, self.plan.total_steps, next_lr, changes)
        if changes:
            self.guard.forget_rollbacks()
        if accepted := self.setup.accepted_changes:
            log.warning(
                "The run goes on with these changes: %s. Scores from before do not compare, so the search for the "
                "best weights begins again.",
                "; ".join(accepted),
            )
            self.selection.forget_best()
            self.guard.begin_again()

    def _open_reports(self, transcript: Transcript) -> None:
        step = self.state.counters.step
        resumed = self.setup.checkpoint is not None
        self.summary = Summary(self.state, self.plan, self.runtime, resumed_from=step if resumed else None)
        introduce(self.record, self.state.model)
        self.run_folder.sign()
        self.reporter.open(self.summary.content(), self.state.run_id, transcript)
        if resumed:
            self.reporter.event(step, "resume", world_size=self.runtime.world_size)
        if best := self.selection.recover_best(self.checkpointer):
            self.summary.set_metrics(best.record["metrics"])
        if resumed and not self.setup.accepted_changes:
            self.selection.note_best_on_disk(self.checkpointer)
        if not self.setup.held_out.val:
            log.warning("There is no validation data, so there are no best weights; the last ones are the result.")
        self.selection.warn_of_a_doubtful_direction()
        self._exhibit("start")

    # Training

    def _train(self) -> Next:
        """Take updates until the run is done, or is asked to stop. Either way it is saved."""
        interrupted = self._stop_after_grace()
        if self._run_starting_pass(interrupted) is Next.STOP:
            return Next.STOP
        if self.selection.due_at_start() and self._validate_at_start(interrupted) is Next.STOP:
            return Next.STOP
        # A stop may have interrupted the evaluation of the checkpoint's own update.
        unfinished = self._done() or (self.setup.checkpoint is not None and self.selection.due())
        if unfinished and self._validate_and_save() is Next.STOP:
            return Next.STOP

        while not self._done():
            counters = self.state.counters
            draws = training_draws(self.plan, self.config.seed, self.runtime.rank, counters.step, counters.position)
            with closing(load(self.task, self.setup.train_data, draws, self.runtime)) as loaded:
                ahead = FetchingAhead(loaded, self.runtime.device)
                micro_batches = with_fakes_for_failures(ahead, self.stop.because_of)
                while not self._done():
                    fault = self._update(micro_batches, meanwhile=ahead.fetch)
                    if reason := self.guard.rollback_reason(fault, self.plan.total_steps):
                        self._roll_back(reason)
                        break  # The loader has fetched ahead for the updates that were abandoned.
                    if self._validate_and_save() is Next.STOP:
                        return Next.STOP
        return Next.GO_ON

    def _done(self) -> bool:
        return self.state.counters.step >= self.plan.total_steps or self.selection.early_stop_reason() is not None

    def _update(self, micro_batches: Iterator[MicroBatch], meanwhile: Callable[[], None]) -> Fault | None:
        """Take one update, or skip it. One whose batches cannot be had is abandoned, and the run then stops."""
        began = self._update_ended or time.perf_counter()
        counters = self.state.counters
        lr_factor = self.setup.schedule(counters.step)

        measurement = self.setup.step.forward_backward(micro_batches, self.plan.accumulation, meanwhile)
        if math.isnan(measurement.loss) and self.stop.has_error():
            self.setup.step.abandon(measurement)
            return None
        fault = self.guard.judge(measurement)
        if fault is None:
            if self.guard.is_healthy(measurement.loss):
                self.guard.mark_good(self.checkpointer)
            self.setup.step.apply(measurement, lr_factor)
            self.state.ema.update()
            counters.add_losses(measurement.sums)
        else:
            self.setup.step.discard(measurement)

        self._update_ended = time.perf_counter()
        seconds = self._update_ended - began
        self.stop.has_advanced = True
        counters.advance(self.plan.batch_size, measurement.sums, seconds)
        self.reporter.update(counters.step, measurement, seconds, fault)
        self._log_means(measurement, lr_factor)
        return fault

    def _log_means(self, measurement: Measurement, lr_factor: float) -> None:
        counters = self.state.counters
        if self.plan.log.due(counters.step) or counters.step == self.plan.total_steps:
            means = self.task.training_metrics(counters.end_log_period().means())
            self.reporter.training(counters.step, means, measurement, lr=self.state.optimizer.lr_at(lr_factor))
        if self.plan.epoch.due(counters.step):
            epoch = counters.end_epoch()
            self.reporter.epoch(counters.step, self.task.training_metrics(epoch.sums.means()), epoch.seconds)

    def _validate_and_save(self) -> Next:
        """Validate and save, each only if it is due."""
        validation = self._validate() if self.selection.due() else Validation()
        self.checkpointer.raise_if_failed()
        stopping, overdue = self.runtime.any(self.stop.requested_here(), self.checkpointer.overdue())
        checkpoint_due = stopping or overdue or self._done() or self.plan.checkpoint.due(self.state.counters.step)
        if checkpoint_due:
            self.guard.note_checkpoint()  # First, since the checkpoint holds the guard's memory.
            with self.reporter.timing_a_save():
                self.checkpointer.save(validation.improved, validation.metrics)
        elif validation.improved:
            with self.reporter.timing_a_save():
                self.checkpointer.save_best(validation.improved, validation.metrics)

        # With a moving average, validation says nothing about the weights that are being trained.
        if not self.config.ema.decay and self.guard.is_healthy(validation.metrics.get("val/loss", math.nan)):
            self.guard.mark_good(self.checkpointer)
        if stopping:
            return Next.STOP
        if checkpoint_due or validation.scores:
            self._update_ended = None
        if checkpoint_due or validation.improved:
            self.reporter.refresh(self.summary.content(self.reporter.usage_so_far()))
        return Next.GO_ON

    def _stop_after_grace(self) -> Callable[[], bool]:
        """Whether to stop, which all processes ask together. The answer is no for a while."""
        deadline = time.monotonic() + START_GRACE_SECONDS

        def interrupted() -> bool:
            (stopping,) = self.runtime.any(self.stop.requested_here() and time.monotonic() > deadline)
            return stopping

        return interrupted

    def _run_starting_pass(self, interrupted: Callable[[], bool]) -> Next:
        runner = self.setup.starting_pass
        if runner is None:
            return Next.GO_ON
        began = time.perf_counter()
        self.stop.has_advanced = True  # The pass keeps what it computes, and has its grace.
        if self.config.debug:
            runner.run_for_debugging(self.setup.train_data, self.plan)
        elif not runner.run(interrupted):
            return Next.STOP
        self.summary.add({"starting_pass_seconds": time.perf_counter() - began})
        self.checkpointer.save_initial()
        return Next.GO_ON

    def _validate_at_start(self, interrupted: Callable[[], bool]) -> Next:
        scores = self.selection.score_at_start(interrupted)
        if scores is None:
            return Next.STOP
        self.reporter.scores(0, scores)
        return Next.GO_ON

    def _validate(self) -> Validation:
        with self.state.ema.applied():
            found = self.selection.score()
            if found is None:
                return Validation()
            self._exhibit("evaluation")
        self.stop.has_advanced = True
        validation = self.selection.consider(found)
        for split, scores in validation.scores.items():
            is_best = split == "val" and split in validation.improved
            self.reporter.scores(self.state.counters.step, scores, is_best)
            if is_best:
                self.summary.set_metrics(scores.metrics)
        self.selection.ask_the_task(validation)
        return validation

    def _roll_back(self, reason: str) -> None:
        if self.config.debug:
            raise DivergedError(f"The run diverged at update {self.state.counters.step}: {reason}.")
        self._update_ended = None
        rollback = self.guard.roll_back(self.checkpointer, reason)
        self.reporter.rollback(rollback.from_step, rollback.to_step, reason, rollback.examples_passed_over)
        self.checkpointer.save()  # So that a resume passes over the same data.

    def _exhibit(self, moment: Moment) -> None:
        def show() -> None:
            seed_globals(derive_seed(self.config.seed, "exhibits"), self.runtime.device)
            exhibits = self.task.exhibits(self.state.model, moment)
            self.summary.add_exhibits(self.reporter.exhibit(self.state.counters.step, exhibits))

        with inference(self.state.model):
            self.runtime.on_main(show)

    # Ending

    def _warn_if_no_further(self) -> None:
        if not self.stop.has_advanced:
            log.warning(
                "This start was stopped before it had taken an update or finished an evaluation, and the next will "
                "begin at the same place. Give the job more time, or validate on fewer with --eval.max-examples."
            )

    def _load_result(self) -> None:
        """Give the model its best weights or, if there are none, those that would have been validated."""
        self.checkpointer.wait()
        if best := self.selection.recover_best(self.checkpointer):
            self.state.load_weights(best.in_pieces(self.state.rows))
            self.summary.set_metrics(best.record["metrics"])
            self.summary.add({"best_step": best.record["step"]})
            return
        self.state.load_weights(self.state.ema.weights())
        if self.setup.held_out.val and not self.config.debug:
            log.warning("No validation gave a finite %s, so the last weights are the result.", self.config.eval.metric)

    def _test_and_conclude(self) -> Next:
        self._load_result()
        change_mode(self.task, validation=dict(self.summary.metrics))
        step = self.state.counters.step
        test_data = self.setup.held_out.test
        if test_data and not self.config.debug:
            scores = self.setup.evaluation.score("test", test_data, self.plan.progress(step))
            if scores is None:
                return Next.STOP
            self.reporter.test_scores(step, scores)
            self.summary.set_metrics(self.summary.metrics | scores.metrics)

        self.selection.warn_if_worse_than_at_start(self.summary.metrics)
        model = self.state.model
        folder = None if self.config.debug else self.run_folder.path
        seed_globals(derive_seed(self.config.seed, "conclude"), self.runtime.device)
        with inference(model):
            results = self.runtime.on_main(lambda: self.task.conclude(model, self.summary.metrics, folder))
        self.summary.add_conclusion(results)
        self._exhibit("end")
        return Next.GO_ON

    def end(self, status: str, reason: str) -> dict[str, Any]:
        self.checkpointer.close()
        usage = self.reporter.stop_measuring()
        self.summary.end(status, masked_text(reason, given_secrets(self.config)))
        if status != "diverged" and (message := self.guard.blow_up_message(self.checkpointer)):
            log.warning("%s", message)
        content = self.summary.content(usage)
        self.reporter.close(content)
        self.checkpointer.wait_for_mirror()
        return content

    def record_failure(self, failure: Failure) -> None:
        self.checkpointer.close()
        if self.reporter.opened and self.summary.running:
            log.error("%s", failure.details)
            with suppress(RunError):  # The disk may be the failure.
                self.end(failure.status, failure.reason)
