"""A transformers detector's own loss, as a sum over images.

It divides by the batch's boxes, or by the queries, and some families agree on that count with the other processes.
Either would make the gradient depend on how the batch is split. So it is taken of each image alone.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from accel_trainer.tasks.detection.data.batches import Targets

Labels = Sequence[Mapping[str, Tensor]]

#: By these, transformers' losses ask whether there are other processes.
_ASKING_FOR_PROCESSES = ("is_accelerate_available", "_is_torch_distributed_initialized")
_DENOISING = "denoising_meta_values"


def labels_of(targets: Targets, height: int, width: int) -> Labels:
    """As transformers takes them: centres and sizes, as fractions. It knows no ignored boxes."""
    top_left, bottom_right = (targets.boxes / targets.boxes.new_tensor([width, height] * 2)).split(2, 2)
    boxes = torch.cat([(top_left + bottom_right) / 2, bottom_right - top_left], 2)
    images = zip(boxes, targets.labels, targets.real, strict=True)
    return [{"boxes": own[real], "class_labels": labels[real]} for own, labels, real in images]


def weight_of(image: Mapping[str, Tensor]) -> int:
    """What transformers divides that image's loss by."""
    return max(1, len(image["class_labels"]))


class SummedLoss:
    """Takes the place of a model's `loss_function`."""

    def __init__(self, own_loss: Callable[..., Any]) -> None:
        self.own_loss = own_loss

    def __call__(self, logits: Tensor, labels: Labels, *others: Any, **named: Any) -> tuple[Tensor, None, None]:
        tensors = [value for value in (logits, *others) if isinstance(value, Tensor)]
        if any(value.isnan().any() for value in tensors):  # Its matcher would raise, where the guard can skip.
            return logits.sum() * torch.nan, None, None

        # RT-DETR and its kin put the decoder's layers after the batch, and the others before it.
        layers_come_first = _DENOISING not in named
        total = logits.new_zeros((), dtype=torch.float32)
        with _as_the_only_process(), torch.autocast(logits.device.type, enabled=False):
            for index, image in enumerate(labels):
                own_logits, *own_others = _of_image([logits, *others], index, layers_come_first)
                own_named = dict(zip(named, _of_image(list(named.values()), index, layers_come_first), strict=True))
                if denoising := named.get(_DENOISING):
                    own_named[_DENOISING] = denoising | {"dn_positive_idx": [denoising["dn_positive_idx"][index]]}
                loss, _, _ = self.own_loss(own_logits, [image], *own_others, **own_named)
                total = total + weight_of(image) * loss
        return total, None, None


def _of_image(values: Sequence[Any], index: int, layers_come_first: bool) -> list[Any]:
    """Tensors become a batch of that one image, in fp32."""
    own = []
    for value in values:
        if isinstance(value, Tensor):
            has_layers = value.ndim == 4
            own.append(value.narrow(1 if has_layers and layers_come_first else 0, index, 1).float())
        else:
            own.append(value)
    return own


@contextmanager
def _as_the_only_process() -> Iterator[None]:
    losses = [module for name, module in list(sys.modules.items()) if name.startswith("transformers.loss.")]
    with ExitStack() as stack:
        for module in losses:
            for name in vars(module).keys() & _ASKING_FOR_PROCESSES:
                stack.enter_context(patch.object(module, name, lambda *_: False))
        yield
