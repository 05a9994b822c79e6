"""Taking up a checkpoint, if this command is the run that wrote it or the user accepts that it is not."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from accel_trainer.checkpoint import resume
from accel_trainer.checkpoint.behaviour import Behaviour
from accel_trainer.checkpoint.storage.run_folder import RunFolder
from accel_trainer.checkpoint.train_state import TrainState, read_state
from accel_trainer.checkpoint.weights import StoredWeights
from accel_trainer.config.schema import Config
from accel_trainer.config.tree import to_tree
from accel_trainer.io.files import finite, read_json
from accel_trainer.io.statuses import CONCLUDED
from accel_trainer.loop.evaluation import Evaluation, Part
from accel_trainer.loop.probe import Probe
from accel_trainer.plan import Plan

#: The key under which a task's state has what only orders the data or sets the rate, and so changes no score.
OF_THE_LOOP = "of_the_loop"


def take_up(
    checkpoint: Path,
    state: TrainState,
    probe: Probe,
    evaluation: Evaluation,
    val: list[Part],
    plan: Plan,
    of_identity: Mapping[str, str],
) -> list[str]:
    """Load it into `state`. Returns the changes that it goes on with, which were accepted or are explained."""
    runtime = probe.runtime
    status = runtime.on_main(lambda: RunFolder(checkpoint.parent.parent).summary().get("status"))
    sections = {key.partition(".")[0] for key in resume.changed_settings(checkpoint, runtime.config)}
    stored = Behaviour.read(checkpoint)
    probe.first_loss = stored.first_loss
    state.load_model(checkpoint)
    now = replace(probe.fixed, loss=None if stored.loss is None else _repeatable_loss(probe, stored))

    of_data_and_code = runtime.on_main(lambda: stored.other_data(now) or stored.other_code(now))
    of_rates = [] if "optim" in sections else stored.other_optimizer(now)
    if not sections and not of_rates:
        of_rates = stored.other_schedule(now)
    needs_a_second_look = (status in CONCLUDED or stored.loss is None) and not probe.task.digests_its_data
    if needs_a_second_look and not (of_identity or of_data_and_code or sections):
        evaluation = replace(evaluation, interrupted=lambda: False)
        of_data_and_code = _other_scores(checkpoint, stored, now, state, evaluation, val, plan)

    refused = [f"{key}: {change}" for key, change in of_identity.items()]
    explained: list[str] = []
    if not sections - to_tree(Config()).keys():
        refused += of_data_and_code
        (explained if status == "diverged" else refused).extend(of_rates)  # Another rate is the cure for that.
    elif not probe.task.digests_its_data:  # A flag of the task's own has changed, which may bear on anything.
        explained = of_data_and_code + of_rates
    if refused and not runtime.config.accept_changes:
        raise resume.another_run(checkpoint, refused)

    is_of_one_kind = stored.optimizer.get("kind") in (None, now.optimizer["kind"])
    state.load_progress(checkpoint, with_optimizer=is_of_one_kind and not of_identity.keys() & resume.OPTIMIZER_KINDS)
    return refused + explained


def _repeatable_loss(probe: Probe, stored: Behaviour) -> float | None:
    """None for a model that draws from a generator of its own even in evaluation mode."""
    loss = probe.loss()
    if loss is None or stored.loss is None or stored.agrees(stored.loss, loss, probe.fixed.conditions):
        return loss
    again = probe.loss()
    return loss if again is not None and stored.agrees(loss, again, stored.conditions) else None


def _other_scores(
    checkpoint: Path,
    stored: Behaviour,
    now: Behaviour,
    state: TrainState,
    evaluation: Evaluation,
    val: list[Part],
    plan: Plan,
) -> list[str]:
    """Validate the best weights again. That also shows an edit to a metric, and to any of the validation data."""
    runtime = evaluation.runtime
    best = runtime.on_main(lambda: StoredWeights.if_intact(checkpoint.parent.parent / "best"))
    if best is None or not val:
        return []
    # Scores may also depend on how examples are batched, and on values of the task's that have since moved on.
    is_batched_alike = read_json(best.folder / "config.json")["resolved"]["micro_batch_size"] == plan.micro_batch_size
    is_the_latest = best.record["step"] == read_state(checkpoint)["counters"]["step"]
    if not is_batched_alike or (state.task.state_dict().keys() - {OF_THE_LOOP} and not is_the_latest):
        return []

    def scored() -> dict[str, float]:
        scores = evaluation.score("val", val, plan.progress(best.record["step"]), state.task.config.eval.max_examples)
        return {} if scores is None else finite(scores.metrics)

    def differing(before: Mapping[str, float | None], found: Mapping[str, float | None]) -> set[str]:
        """A count of right answers jumps when rounding changes, so under other conditions only the loss compares."""
        names = before.keys() & found.keys() if now.conditions == stored.conditions else {"val/loss"}
        pairs = {name: (before.get(name), found.get(name)) for name in names}
        return {
            name
            for name, (a, b) in pairs.items()
            if a is not None and b is not None and not stored.agrees(a, b, now.conditions)
        }

    state.load_weights(best.in_pieces(state.rows))
    noted = {name: value for name, value in best.record["metrics"].items() if name.startswith("val/")}
    found = scored()
    changed = differing(noted, found)
    if changed:
        changed -= differing(found, scored())  # A score that is drawn or timed says nothing.
    state.load_model(checkpoint)
    changes = [
        f"{name}: the best weights gave {noted[name]:.6g}, and now give {found[name]:.6g}" for name in sorted(changed)
    ]
    return changes + [f"{name}: it is a new score" for name in sorted(found.keys() - noted.keys())]
