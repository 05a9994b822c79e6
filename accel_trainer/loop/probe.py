"""Finding out how a run behaves: a sample of its data, its optimizer's settings, and the loss of one fixed batch."""

import copy
import logging
import math
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import nn

from accel_trainer.checkpoint.behaviour import Behaviour
from accel_trainer.checkpoint.storage.values import pack
from accel_trainer.data.loader import fetch, get_dataset
from accel_trainer.data.sketch import AT_THE_START, Sketch, can_be_sampled, draw_of, sketch_of
from accel_trainer.io.splits import SPLITS, Split
from accel_trainer.optim.optimizer import Optimizer
from accel_trainer.runtime.fsdp import inference
from accel_trainer.runtime.recomputing import with_spare_buffers
from accel_trainer.runtime.runtime import Runtime
from accel_trainer.runtime.seeding import own_randomness
from accel_trainer.task import Batch, Dataset, Task

log = logging.getLogger(__name__)

BATCH_SIZE = 4
SCHEDULE_PARTS = 10
STEPS_IN_A_PART = 100
LATEST_SCHEDULE_STEP = 200_000  # A torch scheduler must be stepped all the way there.


def sketches(task: Task[Any], datasets: dict[Split, Dataset] | None = None) -> dict[str, Sketch]:
    """Of each split, unless the task's identity has a digest of them."""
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
        """For a schedule of the user's own."""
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
                    loss = self.task.loss(
                        self.model, send_to_device(copy.deepcopy(batch), runtime.device), AT_THE_START
                    )
                    found = float(loss.total) / (float(loss.count) or 1.0)
            except Exception as error:  # The user's code may raise anything. If it is a fault, training will show it.
                log.debug("The fixed batch has no loss in evaluation mode: %s", error)
        found = runtime.on_main(lambda: found)
        return found if math.isfinite(found) else None

    @cached_property
    def _batch(self) -> Batch | None:
        """Of the first split that gives the same examples each time."""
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
    """Of dropout layers of any kind, and of those that have such a setting, as attention and LSTMs do."""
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
