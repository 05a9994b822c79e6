"""Holding the frozen weights under LoRA in bf16, or in the four bits of NF4 (Dettmers et al., 2023).

A layer unpacks its weight for each product, forward and backward, and keeps only the packed one in between.
"""

import logging
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_trainer import replace_parameters, require_extra, transformed

log = logging.getLogger(__name__)

Held = Literal["fp32", "bf16", "nf4"]

NF4_BLOCK = 64  # Weights that share a scale.
CODES_IN_A_BYTE = 2
SCALE_BYTES = 2
BYTES_PER_WEIGHT = {"fp32": 4, "bf16": 2, "nf4": 1 / CODES_IN_A_BYTE + SCALE_BYTES / NF4_BLOCK}


# A row in NF4 is one row of bytes: its codes, and then its scales in bf16. So FSDP splits and gathers it as any other.


def pack_nf4(weight: Tensor) -> Tensor:
    rows, columns = weight.shape
    if rows == 0:  # This process's share may be none.
        return torch.empty(0, _packed_width(columns), dtype=torch.uint8)
    in_bf16 = weight.to(torch.bfloat16).contiguous()  # A scale is one of the weights, so 16 bits then hold it exactly.
    codes, scales = torch.ops.bitsandbytes.quantize_4bit(in_bf16, NF4_BLOCK, "nf4", torch.uint8)
    scales_as_bytes = scales.view(rows, -1).to(torch.bfloat16).view(torch.uint8)
    return torch.cat([codes.view(rows, -1), scales_as_bytes], 1)


def unpack_nf4(packed: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    packed = packed.to(torch.uint8)  # An older FSDP may gather bytes as bf16, which holds each of them exactly.
    code_bytes = columns // CODES_IN_A_BYTE
    codes = packed[:, :code_bytes].contiguous().view(-1, 1)
    scales = packed[:, code_bytes:].contiguous().view(torch.bfloat16).float().flatten()
    return torch.ops.bitsandbytes.dequantize_4bit(codes, scales, NF4_BLOCK, "nf4", (len(packed), columns), dtype)


def _packed_width(columns: int) -> int:
    return columns // CODES_IN_A_BYTE + SCALE_BYTES * columns // NF4_BLOCK


def _unpacked(weight: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    is_nf4 = weight.shape[1] != columns
    return unpack_nf4(weight, columns, dtype) if is_nf4 else weight.to(dtype)


class _Product(torch.autograd.Function):
    """x W^T, or x W if the weight is stored transposed."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, columns: int, transposed: bool) -> Tensor:
        context.save_for_backward(weight)
        context.columns = columns
        context.transposed = transposed
        matrix = _unpacked(weight, columns, x.dtype)
        return x @ matrix if transposed else F.linear(x, matrix)

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (weight,) = context.saved_tensors
        matrix = _unpacked(weight, context.columns, outer.dtype)
        return F.linear(outer, matrix) if context.transposed else outer @ matrix, None, None, None


class FrozenLinear(nn.Linear):
    """What an nn.Linear or GPT-2's Conv1D is turned into, in place, since hooks and adapters refer to the module."""

    plain_class: type[nn.Module]
    columns: int  # Of the weight, unpacked.

    @property
    def packed_parameters(self) -> int:
        """How many more there are than its tensors have elements."""
        rows, stored_columns = self.weight.shape
        return rows * (self.columns - stored_columns)

    def forward(self, x: Tensor) -> Tensor:
        device = x.device.type
        if torch.is_autocast_enabled(device):
            x = x.to(torch.get_autocast_dtype(device))
        product = _Product.apply(x, self.weight, self.columns, self.plain_class is not nn.Linear)
        return product if self.bias is None else product + self.bias.to(product.dtype)

    def extra_repr(self) -> str:
        return f"{len(self.weight)} x {self.columns} in {'nf4' if self.packed_parameters else 'bf16'}"


def hold_frozen(model: Any, held: Held, precision: str) -> None:
    """Embeddings, the head and stacked experts are never in less than bf16, and vectors stay in fp32."""
    if held == "fp32":
        return
    if held == "nf4":
        require_extra("--model.dtype nf4", "nf4", "bitsandbytes")  # Adding the adapters has imported it.

    tables = {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}
    packed: dict[Tensor, Tensor] = {}
    in_bf16 = []  # The layers that NF4 was asked for, and does not suit.
    for name, module in model.named_modules():
        for weight in module.parameters(recurse=False):
            if weight.requires_grad or weight.ndim < 2:
                continue
            if _is_linear(module):
                wants_nf4 = held == "nf4" and weight not in tables
                in_nf4 = wants_nf4 and weight.shape[1] % NF4_BLOCK == 0
                if wants_nf4 and not in_nf4:
                    in_bf16.append(name)
                packed[weight] = _as_nf4(weight) if in_nf4 else weight.to(torch.bfloat16)
                _freeze_linear(module)
            elif isinstance(module, nn.Embedding):
                packed[weight] = weight.to(torch.bfloat16)
                module.register_forward_hook(_in_the_models_type, prepend=True)
            elif weight.ndim > 2 and "experts" in name:
                # Their own code multiplies by them, and only autocast lets it mix types.
                packed[weight] = weight.to(torch.bfloat16) if precision == "bf16" else weight.bfloat16().float()
                if held == "nf4":
                    in_bf16.append(name)
        if hasattr(module, "cast_input_dtype_enabled"):  # peft would copy each adapter's input into fp32.
            module.cast_input_dtype_enabled = False
    replace_parameters(model, lambda weight: packed.get(weight, weight))
    if in_bf16:
        log.warning(
            "%d layers, such as %s, are held in bf16: NF4 is for matrices whose rows are multiples of %d long.",
            len(in_bf16),
            in_bf16[0],
            NF4_BLOCK,
        )


def unpack_frozen(model: nn.Module) -> None:
    """Make it a plain model in fp32 again, with the values that the rounded weights stand for."""
    unpacked: dict[Tensor, Tensor] = {}
    for module in model.modules():
        if isinstance(module, FrozenLinear):
            unpacked[module.weight] = _unpacked(module.weight, module.columns, torch.float32)
            module.__class__ = module.plain_class  # type: ignore[assignment]
    replace_parameters(model, lambda weight: unpacked.get(weight, weight).float())


def held_like(weight: Tensor, own: Tensor) -> Tensor:
    """A plain weight, in the form in which the model holds `own`."""
    return _as_nf4(weight) if own.dtype == torch.uint8 else weight.to(own.dtype)


def _is_linear(module: nn.Module) -> bool:
    """A subclass may compute something else."""
    return type(module) is nn.Linear or type(module).__name__ == "Conv1D"


def _freeze_linear(module: Any) -> None:
    module.plain_class = type(module)
    module.columns = module.weight.shape[1]
    module.__class__ = FrozenLinear


def _as_nf4(weight: Tensor) -> Tensor:
    rows, columns = weight.shape
    like = torch.empty(rows, _packed_width(columns), dtype=torch.uint8, device="meta")
    return transformed(weight, pack_nf4, like)


def _in_the_models_type(embedding: nn.Module, inputs: object, vectors: Tensor) -> Tensor:
    device = vectors.device.type
    computes_in_bf16 = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.bfloat16
    return vectors if computes_in_bf16 else vectors.float()
