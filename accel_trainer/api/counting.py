"""What a mean loss over whole-number targets is the mean over: all of them, but for those that it ignores."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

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
        """As the first cross-entropy that was computed says, if there was one."""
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
