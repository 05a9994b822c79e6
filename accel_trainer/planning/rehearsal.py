"""One update and one batch of evaluation, by the loop's own code, with the memory counted."""

import copy
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from accel_trainer.checkpoint.weights import StoredWeights
from accel_trainer.data.loader import MicroBatch, get_dataset, load
from accel_trainer.data.order import example_seeds
from accel_trainer.errors import RunError, UsageError
from accel_trainer.io.splits import Split
from accel_trainer.loop.setup import new_model, training_data
from accel_trainer.loop.step import Step
from accel_trainer.machine import are_large, size_in_bytes
from accel_trainer.optim.ema import Ema
from accel_trainer.optim.optimizer import Optimizer
from accel_trainer.planning.fake_runtime import FakeRuntime
from accel_trainer.planning.gpus import Gpus
from accel_trainer.planning.meter import Meter
from accel_trainer.runtime import compat
from accel_trainer.runtime.activation_checkpointing import recomputable_parts
from accel_trainer.runtime.hardware import cpu_standing_for_a_gpu
from accel_trainer.runtime.modes import training_mode
from accel_trainer.runtime.seeding import derive_seed, seed_globals
from accel_trainer.runtime.sharding.deferred import is_deferred
from accel_trainer.runtime.sharding.dtensor import local
from accel_trainer.runtime.sharding.fsdp import inference
from accel_trainer.runtime.sharding.placement import count_parameters
from accel_trainer.task import Dataset, Draw, Task, change_mode
from accel_trainer.updates import Plan

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Peak:
    """Peak memory in bytes, of one process."""

    weights: int
    gradients: int
    optimizer: int  # With any moving average.
    total: int
    offloaded: int = 0  # Kept on the host, and not in the others.

    @property
    def state(self) -> int:
        """What sharding divides."""
        return self.weights + self.gradients + self.optimizer

    @property
    def activations(self) -> int:
        """The bytes of activations, with gathered weights, and all else that comes and goes."""
        return self.total - self.state


@dataclass(frozen=True)
class Footprint:
    plan: Plan
    precision: str
    shards: int
    eval_batch_size: int
    parameters: int
    trained_parameters: int
    training: Peak
    evaluation: Peak
    could_recompute: bool  # Whether activation checkpointing is still to be had.
    loading_bytes: int  # Of the host's memory, in each process.
    checkpoint_bytes: int
    flops: float  # Of one update, on all processes.

    @property
    def peak_bytes(self) -> int:
        return max(self.training.total, self.evaluation.total)


class _NeedsValuesError(Exception):
    """The task's code does not run on fake tensors."""


def rehearse(task: Task[Any], gpus: Gpus) -> Footprint:
    """`task` must be unused, and stays so."""
    try:
        return _Rehearsal(_spare_copy(task), gpus).run(is_fake=True)
    except _NeedsValuesError:
        log.info("What this task computes depends on the values, so the plan is made with real tensors.")
    return _Rehearsal(_spare_copy(task), gpus).run(is_fake=False)


def _spare_copy(task: Task[Any]) -> Task[Any]:
    """A copy with its own copies of any models that the task holds, since a rehearsal uses them up."""
    spare = copy.copy(task)
    vars(spare).update(
        {name: copy.deepcopy(value) for name, value in vars(task).items() if isinstance(value, nn.Module)}
    )
    return spare


class _Rehearsal:
    def __init__(self, task: Task[Any], gpus: Gpus) -> None:
        self.task = task
        self.config = task.config
        self.runtime = FakeRuntime(task.config, gpus)
        change_mode(task, machine=self.runtime.machine())
        if self.config.init_from:
            task.load_assets(StoredWeights.open(self.config.init_from).folder, training=True)

        seed_globals(derive_seed(self.config.seed, "data"))
        self.train_data = training_data(task)
        self.plan = Plan(self.config, len(self.train_data), gpus.count)
        if self.config.micro_batch_size == "auto":  # It fits if the smallest does.
            self.plan.micro_batch_size = 1
        self.eval_batch_size = self.config.eval.batch_size or task.eval_batch_size(self.plan.micro_batch_size)

    def run(self, is_fake: bool) -> Footprint:
        model = training_mode(new_model(self.task))
        self.frozen = self.task.frozen_models()
        has_no_values = is_deferred(model) and are_large(model.parameters())
        training_batch = self._batch("train", self.train_data, self.plan.micro_batch_size)
        val_data = get_dataset(self.task, "val")
        split: Split = "train" if val_data is None else "val"
        scored = val_data or self.train_data
        evaluation_batch = self._batch(split, scored, min(self.eval_batch_size, len(scored)))

        if is_fake:
            self.runtime.use_fake_tensors()
        try:
            with compat.fake_group(self.runtime.world_size), cpu_standing_for_a_gpu():
                return self._measure(model, training_batch, split, evaluation_batch)
        except RunError:
            raise
        except Exception as error:  # Whatever the model's code makes of a tensor without values.
            if not is_fake:
                raise
            if not has_no_values:
                raise _NeedsValuesError from error
            raise UsageError(
                f"This model cannot be planned, since its code needs real values: {type(error).__name__}: {error}"
            ) from error

    def _batch(self, split: Split, dataset: Dataset, size: int) -> MicroBatch:
        places = np.arange(size)
        seeds = example_seeds(self.config.seed, split, places)
        draw = Draw(places % len(dataset), np.zeros_like(places), seeds, self.plan.progress(0), positions=places)
        largest = self.task.largest_batch(split, size)
        (micro_batch,) = (
            load(self.task, dataset, [draw], self.runtime) if largest is None else [MicroBatch(draw, largest)]
        )
        return micro_batch

    def _measure(self, model: nn.Module, training_batch: MicroBatch, split: Split, scored: MicroBatch) -> Footprint:
        runtime = self.runtime
        loading_bytes = _loading_bytes(model)
        wrapped = runtime.prepare(model, frozen=self.frozen)
        held = nn.ModuleList([model, *self.frozen])
        meter = Meter(runtime.is_fake)
        with runtime.tensors, meter.running():
            meter.watch([*held.parameters(), *held.buffers()])
            optimizer = Optimizer.for_task(self.task, model, runtime.has_fast_bf16, runtime.world_size)
            step = Step(self.task, model, wrapped, optimizer, runtime)
            averages = list(Ema(model, self.config.ema).averages.values())
            buckets = self._as_in_a_later_update(optimizer)
            kept = [*optimizer.state_dict().values(), *averages]

            def peak_now() -> Peak:
                gradients = [weight.grad for weight in optimizer.parameters if weight.grad is not None]
                peak = Peak(
                    weights=size_in_bytes(map(local, held.parameters())),
                    gradients=meter.bytes_at_peak([*gradients, *buckets]),
                    optimizer=size_in_bytes(map(local, kept)),
                    total=meter.peak_bytes,
                )
                return Peak(0, 0, 0, peak.activations, offloaded=peak.state) if runtime.offloads else peak

            meter.start_again()
            measurement = step.forward_backward(iter([training_batch]), accumulation=1)
            flops_of_a_pass = measurement.flops or meter.flops
            if not runtime.offloads:  # There the host takes the step.
                optimizer.step(lr_factor=0.0)
            training = peak_now()
            step.discard(measurement)

            meter.start_again()
            with inference(model):
                self.task.evaluator(split, self.plan.progress(0)).update(model, scored.batch)
            evaluation = peak_now()

            return Footprint(
                self.plan,
                runtime.precision,
                runtime.shards,
                self.eval_batch_size,
                parameters=count_parameters(model),
                trained_parameters=sum(weight.numel() for weight in optimizer.parameters),
                training=training,
                evaluation=evaluation,
                could_recompute=not runtime.config.activation_checkpointing and bool(recomputable_parts(model)),
                loading_bytes=loading_bytes,
                checkpoint_bytes=size_in_bytes([*model.state_dict().values(), *kept]),
                flops=flops_of_a_pass * self.plan.accumulation * runtime.world_size,
            )

    def _as_in_a_later_update(self, optimizer: Optimizer) -> list[Tensor]:
        """Give the optimizer its state, and the weights any gradients that a pass finds. Returns DDP's buckets."""
        for weight in optimizer.parameters:
            weight.grad = torch.zeros_like(weight)
        optimizer.step(lr_factor=0.0)
        uses_ddp = self.runtime.world_size > 1 and not self.runtime.sharded
        # Offloaded gradients are there from the start, so that all that the host holds is the same throughout.
        if self.plan.accumulation > 1 or self.runtime.offloads:
            return _zeros_like(optimizer.parameters) if uses_ddp else []
        if uses_ddp:  # Each gradient moves into its bucket as soon as it is made.
            return [weight.grad for weight in optimizer.parameters if weight.grad is not None]
        for weight in optimizer.parameters:
            weight.grad = None
        return []


def _zeros_like(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(tensor) for tensor in tensors]


def _loading_bytes(model: nn.Module) -> int:
    """The host's bytes while loading. A deferred model takes one weight as it is stored, and once more in fp32."""
    if is_deferred(model):
        return 2 * 4 * max(weight.numel() for weight in model.parameters())
    return size_in_bytes(model.parameters())
