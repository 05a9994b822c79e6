"""Making a backbone's convolutions quicker to train on a CPU. Its weights, their names and its results stay the same.

A batch norm that keeps its statistics is a scale and a shift, which the convolution before it can take into its filter.

For depthwise convolutions, oneDNN has a quick kernel for the filter's gradient only up to a width of 3, and none for
the input's in bf16 with a stride. `_Depthwise` can go when it has both.
"""

import types
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

QUICK_WIDTH = 3


def use_quick_convolutions(body: nn.Module, trial_images: Tensor) -> None:
    """Turn the plain convolutions of a timm model into `QuickConv2d`, in place."""
    from timm.models._efficientnet_blocks import SqueezeExcite

    for layer in body.modules():
        if type(layer) is SqueezeExcite:
            layer.forward = types.MethodType(_squeeze_and_excite, layer)  # type: ignore[method-assign]
        if type(layer) is nn.Conv2d and layer.padding_mode == "zeros" and isinstance(layer.padding, tuple):
            layer.__class__ = QuickConv2d
    for convolution, norm in _pairs(body, trial_images):
        convolution.norms = (norm,)
        norm.forward = types.MethodType(_norm_unless_folded, norm)  # type: ignore[method-assign]


def _trains_on_a_cpu(x: Tensor) -> bool:
    return x.is_cpu and torch.is_grad_enabled() and not torch.compiler.is_compiling()


class QuickConv2d(nn.Conv2d):
    is_quick_in_bf16 = True  # `--precision auto` asks.
    norms: tuple[Any, ...] = ()  # Any that alone reads its output. In a tuple it does not become a child.

    def forward(self, x: Tensor) -> Tensor:
        if not _trains_on_a_cpu(x):
            return super().forward(x)
        weight: Tensor = self.weight
        bias: Tensor | None = self.bias
        for norm in self.norms:
            if not norm.training:
                scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
                weight = weight * scale[:, None, None, None]
                bias = norm.bias + scale * (-norm.running_mean if bias is None else bias - norm.running_mean)
        is_depthwise = 1 < self.groups == self.in_channels == self.out_channels
        if not is_depthwise or self.dilation != (1, 1):
            return F.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        return _Depthwise.apply(x.to(dtype), weight.to(dtype), bias, self.stride, self.padding)


def _norm_unless_folded(norm: Any, x: Tensor) -> Tensor:
    if norm.training or not _trains_on_a_cpu(x):
        return type(norm).forward(norm, x)
    return x if type(norm) is nn.BatchNorm2d else norm.act(norm.drop(x))


def _squeeze_and_excite(layer: Any, x: Tensor) -> Tensor:
    """timm takes a mean, whose gradient is not channels-last, and so is slow to add to the other."""
    if not _trains_on_a_cpu(x):
        return type(layer).forward(layer, x)
    squeezed = F.avg_pool2d(x, x.shape[2:])
    return x * layer.gate(layer.conv_expand(layer.act1(layer.conv_reduce(squeezed))))


def _pairs(body: nn.Module, trial_images: Tensor) -> list[tuple[QuickConv2d, nn.BatchNorm2d]]:
    """Each convolution whose output goes to a batch norm beside it and nowhere else, as a trial's graph shows."""
    from timm.layers import BatchNormAct2d

    node_of: dict[nn.Module, Any] = {}  # In the graph: a convolution's output, or a norm's input.
    hooks = []
    for layer in body.modules():
        if isinstance(layer, QuickConv2d):
            hooks.append(layer.register_forward_hook(lambda layer, _, out: node_of.update({layer: out.grad_fn})))
        elif type(layer) in (nn.BatchNorm2d, BatchNormAct2d) and layer.affine and layer.track_running_stats:
            hooks.append(layer.register_forward_pre_hook(lambda layer, x: node_of.update({layer: x[0].grad_fn})))
    with torch.enable_grad():
        readers = _count_readers([level.grad_fn for level in body.eval()(trial_images)])
    for hook in hooks:
        hook.remove()

    pairs = []
    for parent in body.modules():
        if isinstance(parent, nn.ModuleList):  # FSDP gathers its members one at a time.
            continue
        children = [child for child in parent.children() if readers[node_of.get(child)] == 1]
        norms = {node_of[child]: child for child in children if isinstance(child, nn.BatchNorm2d)}
        pairs += [
            (each, norms[node_of[each]])
            for each in children
            if isinstance(each, QuickConv2d) and node_of[each] in norms
        ]
    return pairs


def _count_readers(nodes: list[Any]) -> Counter[Any]:
    """For each node of the graph that leads to `nodes`, how many others take its result. Being among them counts."""
    readers: Counter[Any] = Counter()
    while nodes:
        if (node := nodes.pop()) is not None:
            readers[node] += 1
            if readers[node] == 1:
                nodes += [earlier for earlier, _ in node.next_functions]
    return readers


class _Depthwise(torch.autograd.Function):
    """`x` is (batch, channels, height, width), and `weight` is (channels, 1, rows, columns)."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: tuple[int, int], padding: tuple[int, int]
    ) -> Tensor:
        context.save_for_backward(x, weight)
        context.stride = stride
        context.padding = padding
        return F.conv2d(x, weight, bias, stride, padding, groups=len(weight))

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = context.saved_tensors
        outer = outer.contiguous(memory_format=torch.channels_last)
        of_x = of_weight = None
        if context.needs_input_grad[0]:
            dtype = x.dtype if context.stride == (1, 1) else torch.promote_types(x.dtype, torch.float32)
            of_x = _input_gradient(outer.to(dtype), x, weight.to(dtype), context.stride, context.padding).to(x.dtype)
        if context.needs_input_grad[1]:
            of_weight = _weight_gradient(outer, x, weight, context.stride, context.padding)
        of_bias = outer.sum((0, 2, 3)) if context.needs_input_grad[2] else None
        return of_x, of_weight, of_bias, None, None


def _input_gradient(
    outer: Tensor, x: Tensor, weight: Tensor, stride: tuple[int, int], padding: tuple[int, int]
) -> Tensor:
    like_x = torch.empty_like(x, dtype=outer.dtype)  # Only its shape and layout are read.
    wanted = (True, False, False)
    gradients = torch.ops.aten.convolution_backward(
        outer, like_x, weight, None, stride, padding, (1, 1), False, (0, 0), len(weight), wanted
    )
    return gradients[0]


def _weight_gradient(
    outer: Tensor, x: Tensor, weight: Tensor, stride: tuple[int, int], padding: tuple[int, int]
) -> Tensor:
    """A wide filter is taken in strips of a few columns, each of which is a narrow filter on the shifted input."""
    channels, _, rows, columns = weight.shape
    if columns <= QUICK_WIDTH:
        return conv2d_weight(x, weight.shape, outer, stride, padding, groups=channels)
    padded = F.pad(x, (padding[1], padding[1] + QUICK_WIDTH, padding[0], padding[0]))
    width_read = (outer.shape[3] - 1) * stride[1] + QUICK_WIDTH
    strips = []
    for first in range(0, columns, QUICK_WIDTH):
        shifted = padded[..., first : first + width_read].contiguous(memory_format=torch.channels_last)
        strips.append(conv2d_weight(shifted, (channels, 1, rows, QUICK_WIDTH), outer, stride, groups=channels))
    return torch.cat(strips, 3)[..., :columns]
