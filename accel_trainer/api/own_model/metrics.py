"""`fit(metrics=...)`: a function of all of a split's predictions and targets."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_trainer.api.own_model.model_call import PADDING, ModelCall
from accel_trainer.counters import Sums
from accel_trainer.errors import UsageError
from accel_trainer.task import Batch, Evaluator

Metrics = Callable[[Tensor, Tensor], Mapping[str, float]]


def check_metrics(metrics: Metrics, eval_settings: object) -> None:
    """Catch two habits from Trainer: a function of one argument, and a direction that goes by the name."""
    try:
        inspect.signature(metrics).bind("predictions", "targets")
    except TypeError:
        raise UsageError("`metrics` must take two tensors, the predictions and the targets.") from None
    if isinstance(eval_settings, Mapping) and "mode" not in eval_settings:
        name = str(eval_settings.get("metric", "loss"))
        if not name.endswith("loss"):
            raise UsageError(f'Say which way {name} improves: eval={{"metric": "{name}", "mode": "max"}}, or "min".')


class _Scored(NamedTuple):
    """One batch."""

    sums: Sums
    predictions: Tensor
    targets: Tensor


class MetricsEvaluator(Evaluator):
    def __init__(self, call: ModelCall, metrics: Metrics) -> None:
        self.call = call
        self.metrics = metrics
        self.batches: list[_Scored] = []

    def update(self, model: nn.Module, batch: Batch) -> None:
        loss, output = self.call(model, batch)
        targets = self.call.targets_of(batch)
        if not isinstance(targets, Tensor):
            raise UsageError("`metrics` needs a tensor of targets: a batch's last item, or its key `labels`.")
        sums = Sums(float(loss.total), float(loss.count), {name: float(part) for name, part in loss.parts.items()})
        # Copies, since a tensor from a loader's worker keeps a file open.
        self.batches.append(_Scored(sums, _predictions_in(output).to("cpu", copy=True), targets.to("cpu", copy=True)))

    def state(self) -> list[_Scored]:
        return self.batches

    def compute(self, states: Sequence[list[_Scored]]) -> dict[str, float]:
        # The processes took the batches in turns.
        batches = [batch for turn in itertools.zip_longest(*states) for batch in turn if batch is not None]
        sums = Sums()
        for batch in batches:
            sums.add(batch.sums)
        predictions = _joined([batch.predictions for batch in batches])
        found = self.metrics(predictions, _joined([batch.targets for batch in batches]))
        if not isinstance(found, Mapping):
            raise UsageError(f"`metrics` gave a {type(found).__name__}. Return a dict, such as {{'accuracy': 0.9}}.")
        return sums.means() | {name: float(value) for name, value in found.items()}


def _predictions_in(output: Any) -> Tensor:
    if isinstance(output, Mapping):
        output = [output["logits"]] if "logits" in output else list(output.values())
    for item in output if isinstance(output, tuple | list) else [output]:
        if isinstance(item, Tensor) and item.ndim:
            return item
    raise UsageError("`metrics` needs the model's predictions, and it returns only a loss. Return (logits, loss).")


def _joined(batches: list[Tensor]) -> Tensor:
    """Batches of sequences may differ in their second size, and are padded to the longest."""
    if batches[0].ndim < 2:
        return torch.cat(batches)
    longest = max(batch.shape[1] for batch in batches)
    later_sizes_as_they_are = (0, 0) * (batches[0].ndim - 2)
    paddings = [(*later_sizes_as_they_are, 0, longest - batch.shape[1]) for batch in batches]
    return torch.cat([F.pad(batch, padding, value=PADDING) for batch, padding in zip(batches, paddings, strict=True)])
