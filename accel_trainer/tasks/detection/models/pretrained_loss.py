"""A transformers detector's own loss, as a sum over images.

It divides by the batch's boxes, or by the queries, and some families agree on that count with the other processes.
Either would make the gradient depend on how the batch is split. So it is taken of each image alone.

It is taken on the host. Its matching is done there in any case, and on a GPU it would wait for the device some thirty
times for each image.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from accel_trainer import never_compiled
from accel_trainer.hf.private import losses_of_one_process
from accel_trainer.tasks.detection.data.batches import ImageBatch

Labels = Sequence[Mapping[str, Tensor]]

_DENOISING = "denoising_meta_values"


def labels_of(batch: ImageBatch) -> Labels:
    """The boxes as transformers takes them: centres and sizes, as fractions. It knows no ignored boxes."""
    targets = batch.targets
    height, width = batch.pixels.shape[1:3]
    size = torch.tensor([width, height] * 2).to(targets.boxes.device, non_blocking=True)
    top_left, bottom_right = (targets.boxes / size).split(2, 2)
    boxes = torch.cat([(top_left + bottom_right) / 2, bottom_right - top_left], 2)
    # Picking by the mask would wait for the device, once for each image.
    real_first = targets.real.int().argsort(dim=1, descending=True, stable=True)
    boxes = boxes.take_along_dim(real_first[..., None], 1)
    images = zip(boxes, targets.labels.take_along_dim(real_first, 1), batch.object_counts, strict=True)
    return [{"boxes": own[:count], "class_labels": labels[:count]} for own, labels, count in images]


class SummedLoss:
    """A sum of each image's loss, which takes the place of a model's `loss_function`."""

    def __init__(self, own_loss: Callable[..., Any]) -> None:
        self.own_loss = own_loss

    @never_compiled
    def __call__(self, logits: Tensor, labels: Labels, *others: Any, **named: Any) -> tuple[Tensor, None, None]:
        arguments = [logits, labels, others, named]
        if not logits.is_cuda:
            return self._summed(logits, labels, others, named), None, None
        tensors: list[Tensor] = []
        _mapped(lambda tensor: tensors.append(tensor.float() if tensor.is_floating_point() else tensor), arguments)

        def of_copies(copies: Iterator[Tensor]) -> Tensor:
            return self._summed(*_mapped(lambda tensor: next(copies), arguments))

        return _OnTheHost.apply(of_copies, *tensors), None, None

    def _summed(self, logits: Tensor, labels: Labels, others: Sequence[Any], named: Mapping[str, Any]) -> Tensor:
        tensors = [value for value in (logits, *others) if isinstance(value, Tensor)]
        if any(value.isnan().any() for value in tensors):  # Its matcher would raise, where the guard can skip.
            return logits.sum() * torch.nan

        # RT-DETR and its kin put the decoder's layers after the batch, and the others before it.
        layers_come_first = _DENOISING not in named
        total = logits.new_zeros((), dtype=torch.float32)
        with losses_of_one_process(), torch.autocast("cpu", enabled=False):
            for index, image in enumerate(labels):
                own_logits = _of_image(logits, index, layers_come_first)
                own_others = [_of_image(value, index, layers_come_first) for value in others]
                own_named = {name: _of_image(value, index, layers_come_first) for name, value in named.items()}
                if denoising := named.get(_DENOISING):
                    own_named[_DENOISING] = denoising | {"dn_positive_idx": [denoising["dn_positive_idx"][index]]}
                loss, _, _ = self.own_loss(own_logits, [image], *own_others, **own_named)
                divisor = max(1, len(image["class_labels"]))  # What transformers has divided this image's loss by.
                total = total + divisor * loss
        return total


def _mapped(convert: Callable[[Tensor], Any], value: Any) -> Any:
    """The value with each tensor converted, at any depth, and the host in the place of any device."""
    if isinstance(value, Tensor):
        return convert(value)
    if isinstance(value, dict):
        return {key: _mapped(convert, each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_mapped(convert, each) for each in value]
    return torch.device("cpu") if isinstance(value, torch.device) else value


class _OnTheHost(torch.autograd.Function):
    """A number and its gradients, computed from copies on the host, for one wait in all."""

    @staticmethod
    def forward(context: Any, compute: Callable[[Iterator[Tensor]], Tensor], *tensors: Tensor) -> Tensor:
        device = tensors[0].device
        copies = [
            tensor.to("cpu", non_blocking=True, copy=True).requires_grad_(tensor.requires_grad) for tensor in tensors
        ]
        torch.cuda.current_stream().synchronize()
        with torch.enable_grad():
            result = compute(iter(copies))
        if result.requires_grad:
            result.backward()
        context.gradients = [None if copy.grad is None else copy.grad.to(device, non_blocking=True) for copy in copies]
        return result.detach().to(device, non_blocking=True)

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, *(None if gradient is None else gradient * outer for gradient in context.gradients)


def _of_image(value: Any, index: int, layers_come_first: bool) -> Any:
    """Cut a tensor down to a batch of one image, in fp32. Any other value stays as it is."""
    if not isinstance(value, Tensor):
        return value
    has_layers = value.ndim == 4
    return value.narrow(1 if has_layers and layers_come_first else 0, index, 1).float()
