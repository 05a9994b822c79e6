"""CUDA graphs for a small model, whose update is otherwise spent launching its hundreds of kernels."""

import logging
from typing import Any

import torch
from torch import Tensor

from accel_trainer.loop.auto_batch import dry_run
from accel_trainer.loop.step import Step
from accel_trainer.machine import size_in_bytes
from accel_trainer.runtime.compiling import agrees_with_plain
from accel_trainer.task import Dataset
from accel_trainer.updates import Plan

log = logging.getLogger(__name__)

SMALL_BYTES = 2**26
CALLS_UNTIL_REPLAY = 3  # The first call warms up, and the second records.
TOLERANCE = 0.01
#: A graph would otherwise be recorded, and kept, for each shape of batch.
GRAPH_OPTIONS: dict[str, Any] = {"triton.cudagraphs": True, "triton.cudagraph_skip_dynamic_graphs": True}


def would_pay(step: Step, plan: Plan) -> bool:
    """A graph's gradients are overwritten by its next replay, so they can be neither accumulated nor left to DDP."""
    runtime = step.runtime
    is_compiled_whole = runtime.compiled and step.wrapped is not step.model
    has_one_pass = runtime.world_size == 1 and not runtime.sharded and plan.accumulation == 1
    has_one_pass = has_one_pass and not step.task.makes_batches
    is_small = size_in_bytes(step.model.parameters()) < SMALL_BYTES
    is_left_to_us = not runtime.launcher.compiling().options
    return runtime.device.type == "cuda" and is_compiled_whole and has_one_pass and is_small and is_left_to_us


def try_out(step: Step, data: Dataset, plan: Plan) -> None:
    """Give `step` the model with graphs, if a replayed update has the loss and gradient norm of one without."""
    without_graphs = step.wrapped

    def update() -> list[Tensor]:
        measurement = dry_run(step, data, plan, plan.micro_batch_size, accumulation=1)
        # Under fp16 the first gradients often overflow, in both alike.
        return [torch.tensor(measurement.loss), torch.tensor(measurement.grad_norm).nan_to_num(0, 0, 0)]

    def replayed_update() -> list[Tensor]:
        step.wrapped = torch.compile(step.model, options=GRAPH_OPTIONS)  # type: ignore[assignment]
        return [update() for _ in range(CALLS_UNTIL_REPLAY)][-1]

    if agrees_with_plain("Replaying CUDA graphs", replayed_update, update, TOLERANCE):
        log.info("Updates are replayed as CUDA graphs.")
    else:
        step.wrapped = without_graphs
        step.model.zero_grad()
