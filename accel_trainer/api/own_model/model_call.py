"""Getting a Loss out of an ordinary model and batch."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from accel_trainer.errors import UsageError
from accel_trainer.task import Batch, Loss

# What a mean loss over whole-number targets is the mean over: all of them, but for those that it ignores.

PADDING = -100  # As in torch and transformers.


@dataclass(frozen=True)
class Counting:
    ignored: int = PADDING
    ignores_negatives: bool = False  # If the loss masks them itself.
    class_weights: Tensor | None = None

    def count(self, targets: Tensor) -> Tensor:
        counted = torch.ones_like(targets, dtype=torch.bool)
        if targets.is_signed() or self.ignored >= 0:  # In a byte, -100 is 156.
            counted &= targets != self.ignored
        if self.ignores_negatives:
            counted &= targets >= 0
        if self.class_weights is None:
            return counted.sum()
        weights = self.class_weights.to(targets.device)[targets.long().clamp(0, len(self.class_weights) - 1)]
        return (weights * counted).sum()


class _Watch(TorchFunctionMode):
    """torch's own functions pass every argument but the first two by name."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Tensor, dict[str, Any]]] = []

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (F.cross_entropy, F.nll_loss):
            self.calls.append((args[1], kwargs))
        return function(*args, **(kwargs or {}))

    def counting(self, targets: Tensor) -> Counting:
        """Count targets as the first cross-entropy that was computed says, if there was one."""
        if not self.calls:
            return Counting()
        given, options = self.calls[0]
        is_unchanged = given.numel() == targets.numel() and torch.equal(given.flatten(), targets.clamp(min=0).flatten())
        are_signs = bool((targets.abs() == 1).all())
        masks_itself = given.numel() < targets.numel() or (
            options["reduction"] != "mean" and is_unchanged and not are_signs
        )
        weights = options["weight"]
        return Counting(options["ignore_index"], masks_itself, None if weights is None else weights.detach())


@contextmanager
def watching_the_loss() -> Iterator[_Watch]:
    """Around the first call of a model and its loss. Compiled blocks run as they are written, where that is safe."""
    may_be_compiled = "torch._dynamo" in sys.modules and not torch.is_grad_enabled()
    with torch.compiler.set_stance("force_eager") if may_be_compiled else nullcontext(), _Watch() as watch:
        yield watch


# Calling the model

TARGET_KEYS = ("labels", "label", "targets", "target", "y")


class Called(NamedTuple):
    loss: Loss
    output: Any  # What the model returned.


class _Arguments(NamedTuple):
    positional: list[Any]
    keywords: dict[str, Any]
    targets: Any


@dataclass
class ModelCall:
    """A mapping is passed as keywords and a tuple by position. With `loss`, the targets go to it instead."""

    plain_model: Any  # Not wrapped for DDP or compiled.
    loss: Callable[[Any, Any], Tensor | Loss] | None = None
    count: Callable[[Batch], Tensor | float] | None = None
    _counting: Counting | None = None  # Once the loss has been watched.

    def __post_init__(self) -> None:
        if isinstance(self.loss, nn.Module):
            trained = {weight for weight in self.loss.parameters() if weight.requires_grad}
            if trained - set(self.plain_model.parameters()):
                raise UsageError(
                    "`loss` has parameters of its own, which would be neither trained nor saved. Make it a part of "
                    "the model, and call it in the model's forward; or freeze them with requires_grad_(False)."
                )

    def targets_of(self, batch: Batch) -> Any:
        return self._arguments(batch).targets

    def __call__(self, model: nn.Module, batch: Batch) -> Called:
        arguments = self._arguments(batch)
        if self.loss is not None and arguments.targets is None:
            raise UsageError(f"`loss` needs targets: a batch's last item, or its key {', '.join(TARGET_KEYS)}.")
        if self._counting is None and self.count is None and _are_classes(arguments.targets):
            with watching_the_loss() as watch:
                output, value = self._output_and_loss(model, arguments)
            self._counting = watch.counting(arguments.targets)
            if isinstance(ignored := getattr(self.loss, "ignore_index", None), int):
                self._counting = replace(self._counting, ignored=ignored)
        else:
            output, value = self._output_and_loss(model, arguments)
        if isinstance(value, Loss):
            return Called(value, output)
        if not isinstance(value, Tensor):
            raise UsageError(f"The loss is a {type(value).__name__}, and has no gradient. Return the tensor itself.")
        count = self.count(batch) if self.count else self._count(arguments)
        return Called(Loss(self._total(value, count, arguments.targets), count), output)

    def _output_and_loss(self, model: nn.Module, arguments: _Arguments) -> tuple[Any, Any]:
        try:
            output = model(*arguments.positional, **arguments.keywords)
        except TypeError as error:
            if "forward()" not in str(error):
                raise
            advice = "A model is given the whole batch; if it takes no targets, pass `loss`."
            raise UsageError(f"{error}. {advice}") from None
        return output, _own_loss(output) if self.loss is None else self.loss(output, arguments.targets)

    def _arguments(self, batch: Batch) -> _Arguments:
        model_takes_targets = self.loss is None
        if isinstance(batch, Mapping):
            target_key = next((key for key in TARGET_KEYS if key in batch), None)
            keywords = {key: value for key, value in batch.items() if model_takes_targets or key != target_key}
            return _Arguments([], keywords, batch.get(target_key))
        if not isinstance(batch, list | tuple):
            return _Arguments([batch], {}, None)
        if len(batch) < 2:
            return _Arguments(list(batch), {}, None)
        return _Arguments(list(batch if model_takes_targets else batch[:-1]), {}, batch[-1])

    def _total(self, value: Tensor, count: Tensor | float, targets: Any) -> Tensor:
        """The summed loss, from one that may be a sum, a mean or a value for each target."""
        if getattr(self.loss, "reduction", "mean") == "sum":
            return value
        if _are_classes(targets) and value.numel() > 1 and value.shape == targets.shape:
            return value.sum()
        # The mean over no targets is NaN, and must not count. The test is made on the device, so as not to wait.
        has_targets = value.new_ones(()) * count > 0
        return (value.mean() * count).where(has_targets, 0.0)

    def _count(self, arguments: _Arguments) -> Tensor | float:
        """What a mean loss is the mean over, so that unequal micro-batches are weighted rightly."""
        if _are_classes(arguments.targets):
            return self._count_classes(arguments.targets)
        for value in (arguments.targets, *arguments.positional, *arguments.keywords.values()):
            if isinstance(value, Tensor | list):
                return len(value)
        raise UsageError("The batch has no tensor to count its examples by. Pass `count`, a function of the batch.")

    def _count_classes(self, targets: Tensor) -> Tensor:
        if _is_causal_language_model(self.plain_model):
            targets = targets[..., 1:]  # transformers shifts the labels itself.
        assert self._counting is not None
        return self._counting.count(targets)


def _are_classes(targets: Any) -> bool:
    return isinstance(targets, Tensor) and not targets.is_floating_point()


def _is_causal_language_model(model: Any) -> bool:
    return hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder


def _own_loss(output: Any) -> Any:
    if isinstance(output, Mapping) and output.get("loss") is not None:
        return output["loss"]
    items = output if isinstance(output, tuple | list) else [output]
    losses = [item for item in items if isinstance(item, Loss) or (isinstance(item, Tensor) and item.ndim == 0)]
    if len(losses) != 1:
        raise UsageError(
            "The model must return a mapping with `loss`, or (logits, loss), or the loss alone. "
            "For a model that returns only predictions, pass a function as `loss`."
        )
    return losses[0]
