"""Finding out how a run behaves, and taking up a checkpoint only if this command is the run that wrote it."""

import copy
import logging
import math
import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import nn

from accel_trainer.checkpoint import resume
from accel_trainer.checkpoint.behaviour import Behaviour
from accel_trainer.checkpoint.storage.run_folder import RunFolder
from accel_trainer.checkpoint.storage.values import pack
from accel_trainer.checkpoint.train_state import TrainState, read_state
from accel_trainer.checkpoint.weights import StoredWeights
from accel_trainer.config.schema import Config
from accel_trainer.config.tree import to_tree
from accel_trainer.data.loader import fetch, get_dataset
from accel_trainer.data.sketch import AT_THE_START, Sketch, can_be_sampled, draw_of, sketch_of
from accel_trainer.io.files import finite, read_json
from accel_trainer.io.splits import SPLITS, Split
from accel_trainer.io.statuses import CONCLUDED
from accel_trainer.loop.evaluation import Evaluation, Part
from accel_trainer.optim.optimizer import Optimizer
from accel_trainer.runtime.activation_checkpointing import with_spare_buffers
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.runtime.seeding import own_randomness
from accel_trainer.runtime.sharding.fsdp import inference
from accel_trainer.task import Batch, Dataset, Task
from accel_trainer.updates import Plan

log = logging.getLogger(__name__)


# Finding out how a run behaves: a sample of its data, its optimizer's settings, and the loss of one fixed batch.

BATCH_SIZE = 4
SCHEDULE_PARTS = 10
STEPS_IN_A_PART = 100
LATEST_SCHEDULE_STEP = 200_000  # A torch scheduler must be stepped all the way there.


def sketches(task: Task[Any], datasets: dict[Split, Dataset] | None = None) -> dict[str, Sketch]:
    """A sketch of each split, unless the task's identity has a digest of them."""
    if task.digests_its_data:
        return {}
    with _leaving_no_trace(task):
        found = {split: sketch_of(task, data, split) for split, data in (datasets or _datasets_of(task)).items()}
    return {split: sketch for split, sketch in found.items() if sketch is not None}


def _datasets_of(task: Task[Any]) -> dict[Split, Dataset]:
    return {split: data for split in SPLITS if (data := get_dataset(task, split)) is not None}


@contextmanager
def _leaving_no_trace(task: Task[Any], device: torch.device | None = None) -> Iterator[None]:
    before = copy.deepcopy(task.state_dict())
    with own_randomness(0, device):
        yield
    if not _are_equal(task.state_dict(), before):  # Loading would restart a stream.
        task.load_state_dict(before)


def _are_equal(state: dict[str, Any], other: dict[str, Any]) -> bool:
    tensors: dict[str, torch.Tensor] = {}
    others: dict[str, torch.Tensor] = {}
    return pack(state, tensors) == pack(other, others) and all(map(torch.equal, tensors.values(), others.values()))


class Probe:
    """All processes call each method together."""

    def __init__(
        self, task: Task[Any], model: nn.Module, runtime: Runtime, optimizer: Optimizer, datasets: dict[Split, Dataset]
    ) -> None:
        self.task = task
        self.model = model
        self.runtime = runtime
        self.datasets = datasets
        self.first_loss: float | None = None
        self._fixed = Behaviour(
            data=sketches(task, datasets),
            optimizer=optimizer.own_settings(),
            schedule=[],
            dropout=None if task.digests_its_data else _dropout_rates(model),
            conditions=_conditions(runtime),
        )

    def note_schedule(self, rate_at: Callable[[int], float], total_steps: int) -> None:
        """Note the rates of a schedule that is the user's own."""
        steps = np.linspace(0, min(total_steps - 1, LATEST_SCHEDULE_STEP), SCHEDULE_PARTS * STEPS_IN_A_PART).round()
        rates = np.array([float(rate_at(int(step))) for step in steps])
        self._fixed = replace(self._fixed, schedule=rates.reshape(SCHEDULE_PARTS, -1).mean(1).tolist())

    @property
    def fixed(self) -> Behaviour:
        """All that does not change as the run trains."""
        return replace(self._fixed, first_loss=self.first_loss)

    def behaviour(self, step: int) -> Behaviour:
        """Under the present weights, which are those of update `step`."""
        loss = self.loss()
        if step == 0:
            self.first_loss = loss
        return replace(self.fixed, loss=loss)

    def loss(self) -> float | None:
        """Process 0's, in evaluation mode. None if there is none, as for a model that has a loss only in training."""
        runtime = self.runtime
        found = math.nan
        batch = self._batch
        with _leaving_no_trace(self.task, runtime.device), inference(self.model), with_spare_buffers(self.model):
            try:
                if batch is not None:  # A copy, since a loss may change its batch.
                    placed = send_to_device(copy.deepcopy(batch), runtime.device)
                    loss = self.task.loss(self.model, placed, AT_THE_START)
                    found = float(loss.total) / (float(loss.count) or 1.0)
            except Exception as error:  # The user's code may raise anything. If it is a fault, training will show it.
                log.debug("The fixed batch has no loss in evaluation mode: %s", error)
        found = runtime.on_main(lambda: found)
        return found if math.isfinite(found) else None

    @cached_property
    def _batch(self) -> Batch | None:
        """The fixed batch, of the first split that gives the same examples each time."""
        if self.task.makes_batches:  # Under other rounding a model may sample something else.
            return None
        for split, dataset in self.datasets.items():
            if can_be_sampled(dataset) and (self.task.digests_its_data or split in self._fixed.data):
                places = np.arange(min(BATCH_SIZE, self.task.config.batch_size))
                try:
                    with _leaving_no_trace(self.task):
                        return fetch(self.task, dataset, draw_of(dataset, split, places))
                except Exception as error:  # The run meets it in its turn, when it can save first.
                    log.debug("There is no fixed batch of the %s data: %s", split, error)
        return None


def _dropout_rates(model: nn.Module) -> list[float]:
    """The rates of dropout layers of any kind, and of those that have such a setting, as attention and LSTMs do."""
    rates = (getattr(layer, "p" if "Dropout" in type(layer).__name__ else "dropout", None) for layer in model.modules())
    return [float(rate) for rate in rates if isinstance(rate, int | float) and rate]


def _conditions(runtime: Runtime) -> dict[str, Any]:
    described = runtime.describe()
    rounds_products = runtime.device.type == "cuda" and runtime.config.tf32 and runtime.precision == "fp32"
    arithmetic = "tf32" if rounds_products else runtime.precision
    conditions = {"arithmetic": arithmetic, "hardware": described["hardware"], "torch": str(torch.__version__)}
    if arithmetic != "fp32":  # In fewer bits, any change in the order of a sum shows.
        conditions |= {name: described[name] for name in ("threads", "shards")}
        conditions |= {"machine": platform.node(), "padded": runtime.machine().wants_fixed_shapes}
    return conditions


# Taking up a checkpoint, if this command is the run that wrote it or the user accepts that it is not.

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
    """The fixed loss, or None for a model that draws from a generator of its own even in evaluation mode."""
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
