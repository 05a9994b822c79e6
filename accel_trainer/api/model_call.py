"""Getting a Loss out of an ordinary model and batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from accel_trainer.errors import UsageError
from accel_trainer.task import Batch, Loss

TARGET_KEYS = ("labels", "label", "targets", "target", "y")


@dataclass
class Calling:
    """A mapping is passed as keywords and a tuple by position. With `loss`, the targets go to it instead."""

    plain: nn.Module
    loss: Callable[[Any, Any], Tensor | Loss] | None = None
    count: Callable[[Batch], Tensor | float] | None = None

    def __call__(self, model: nn.Module, batch: Batch) -> tuple[Loss, Any]:
        """Also returns the model's output."""
        inputs, options, targets = [batch], {}, None
        if isinstance(batch, Mapping):
            key = next((key for key in TARGET_KEYS if key in batch), None)
            inputs, targets = [], batch.get(key)
            options = {name: value for name, value in batch.items() if self.loss is None or name != key}
        elif isinstance(batch, list | tuple):
            targets = batch[-1] if len(batch) > 1 else None
            inputs = list(batch if self.loss is None or targets is None else batch[:-1])
        if self.loss is not None and targets is None:
            raise UsageError(f"`loss` needs targets: a batch's last item, or its key {', '.join(TARGET_KEYS)}.")
        try:
            output = model(*inputs, **options)
        except TypeError as error:
            if "forward()" not in str(error):
                raise
            raise UsageError(
                f"{error}. A model is given the whole batch; if it takes no targets, pass `loss`."
            ) from None

        value = _own_loss(output) if self.loss is None else self.loss(output, targets)
        if isinstance(value, Loss):
            return value, output
        if not isinstance(value, Tensor):
            raise UsageError(f"The loss is a {type(value).__name__}, and has no gradient. Return the tensor itself.")
        count = self.count(batch) if self.count else self._count(targets, [*inputs, *options.values()])
        if getattr(self.loss, "reduction", "mean") == "sum":
            return Loss(value, count), output
        if (
            value.numel() > 1
            and isinstance(targets, Tensor)
            and value.shape == targets.shape
            and not targets.is_floating_point()
        ):
            return Loss(value.sum(), count), output
        # The mean over no targets is NaN, and must not count.
        return Loss((value.mean() * count).where(value.new_ones(()) * count > 0, 0.0), count), output

    def _count(self, targets: Any, inputs: list[Any]) -> Tensor | float:
        """What a mean loss is the mean over, so that unequal micro-batches are weighted rightly."""
        if isinstance(targets, Tensor) and not targets.is_floating_point():
            is_causal = getattr(self.plain, "can_generate", bool)() and not self.plain.config.is_encoder_decoder  # type: ignore[union-attr]
            targets = targets[..., 1:] if is_causal else targets  # transformers shifts the labels itself.
            counted = (targets >= 0) & (targets != getattr(self.loss, "ignore_index", -1))
            if isinstance(self.loss, nn.CrossEntropyLoss | nn.NLLLoss) and self.loss.weight is not None:
                return (self.loss.weight[targets * counted] * counted).sum()
            return counted.sum()
        sized = next((value for value in (targets, *inputs) if isinstance(value, Tensor | list)), None)
        if sized is None:
            raise UsageError("The batch has no tensor to count its examples by. Pass `count`, a function of the batch.")
        return len(sized)


def _own_loss(output: Any) -> Any:
    if isinstance(output, Mapping) and output.get("loss") is not None:
        return output["loss"]
    items = output if isinstance(output, tuple | list) else [output]
    single = [item for item in items if isinstance(item, Loss) or (isinstance(item, Tensor) and item.ndim == 0)]
    if len(single) != 1:
        raise UsageError(
            "The model must return a mapping with `loss`, or (logits, loss), or the loss alone. "
            "For a model that returns only predictions, pass a function as `loss`."
        )
    return single[0]
