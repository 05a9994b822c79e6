"""peft's LoRA layers: a quicker forward pass, and switching them off."""

import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def add_updates_in_place(model: nn.Module, adapter: str) -> None:
    """peft writes B A x, scales it and adds it: three passes over a layer's output, where one product can do all.

    This can go when peft adds its update in place.
    """
    from peft.tuners.lora import Linear

    def forward(layer: Any, x: Tensor) -> Tensor:
        trains_on_a_cpu = x.is_cpu and torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if not trains_on_a_cpu or layer.disable_adapters or layer.merged:
            return Linear.forward(layer, x)
        return _in_place(layer, x, adapter)

    for layer in model.modules():
        if type(layer) is Linear and adapter not in layer.lora_variant and layer.lora_B[adapter].bias is None:
            layer.forward = types.MethodType(forward, layer)  # type: ignore[method-assign]


def _in_place(layer: Any, x: Tensor, adapter: str) -> Tensor:
    if torch.is_autocast_enabled("cpu"):
        x = x.to(torch.get_autocast_dtype("cpu"))  # Or each of its two products would keep a copy.
    rows = x.flatten(0, -2)
    result = layer.base_layer(rows)
    low_rank = layer.lora_A[adapter](layer.lora_dropout[adapter](rows)) * layer.scaling[adapter]
    result.addmm_(low_rank, layer.lora_B[adapter].weight.to(result.dtype).T)
    return result.unflatten(0, x.shape[:-1])


@contextmanager
def without_adapters(model: nn.Module) -> Iterator[None]:
    """Within this the model is its base. peft's own switch also changes what trains, which DDP and FSDP have noted."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers = [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer)]
    for layer in layers:
        layer._disable_adapters = True  # noqa: SLF001
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False  # noqa: SLF001
