"""Getting the most from a CPU: its quickest matrix products, and the models for which bf16 pays on it."""

import functools
import platform
from pathlib import Path

import torch
from torch import nn

from accel_trainer.runtime import compat

# bf16 and oneDNN make products quicker and add a cost to each call, so they pay only in models with enough wide layers.
# docs/benchmarks.md has the measurements on either side.
FEWEST_WEIGHTS = 2**17
NARROWEST_FOR_BF16 = 32
NARROWEST_FOR_ONEDNN = 192
FP32_ERROR = 1e-5  # Of a product, as a share of its size. One in bf16 has hundreds of times that.


def has_bf16() -> bool:
    """Whether it has instructions for bf16. Without them bf16 is slower than fp32, by up to 30 times."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return compat.onednn_has_bf16()
    return compat.cpu_has_amx() or compat.cpu_has_avx512_bf16()


def gains_from_bf16(model: nn.Module) -> bool:
    """Whether its updates are quicker in bf16. It is a rule and not a timing, so that a command has one answer."""
    return _has_wide_layers(model, NARROWEST_FOR_BF16) and not any(map(_is_slow_in_bf16, model.modules()))


def _has_wide_layers(model: nn.Module, width: int) -> bool:
    """A convolution has its channels in its first two axes, and a stack of matrices has them in its last two."""
    layers = [module for module in model.modules() if not isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    shapes = [weight.shape for layer in layers for weight in layer.parameters(recurse=False) if weight.ndim >= 2]
    wide = [shape for shape in shapes if max(min(shape[:2]), min(shape[-2:])) >= width]
    return sum(shape.numel() for shape in wide) >= FEWEST_WEIGHTS


def _is_slow_in_bf16(layer: nn.Module) -> bool:
    """Recurrent layers take many small steps, and oneDNN lacks quick gradients for most grouped convolutions."""
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return layer.groups > 1 and not getattr(layer, "is_quick_in_bf16", False)
    return isinstance(layer, nn.RNNBase | nn.RNNCellBase)


def choose_fp32_products(model: nn.Module) -> None:
    """torch gives fp32 products to MKL, which on AMD's processors runs at half of oneDNN's speed.

    Its only switch for oneDNN also allows fewer bits. oneDNN takes that up only where there is AMX, which is checked.
    The switch is for GPUs too, so it is left alone where there is one.
    This can go when torch chooses the library by the processor.
    """
    if _is_amd() and not torch.cuda.is_available() and compat.onednn_has_bf16() and _onednn_keeps_to_fp32():
        torch.set_float32_matmul_precision("medium" if _has_wide_layers(model, NARROWEST_FOR_ONEDNN) else "highest")


def _is_amd() -> bool:
    processors = Path("/proc/cpuinfo")
    return processors.exists() and b"AuthenticAMD" in processors.read_bytes()


@functools.cache
def _onednn_keeps_to_fp32() -> bool:
    matrix = torch.randn(128, 128, generator=torch.Generator().manual_seed(0))
    exact = matrix.double() @ matrix.double()
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    error = (matrix @ matrix - exact).norm() / exact.norm()
    torch.set_float32_matmul_precision(before)
    return bool(error < FP32_ERROR)
