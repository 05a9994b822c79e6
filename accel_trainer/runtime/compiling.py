"""What is compiled, and what is not."""

import functools
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

log = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Results = Callable[[], Sequence[Tensor]]


def never_compiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Like `torch.compiler.disable`, which takes two seconds to import the compiler even if nothing is compiled."""

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        compiler_is_loaded = "torch._dynamo" in sys.modules
        eager = torch.compiler.disable(function) if compiler_is_loaded else function
        return eager(*arguments, **keywords)

    return call


@functools.cache
def always_compiled(function: Callable[..., Any], dynamic: bool | None = None) -> Callable[..., Any]:
    """Compile a kernel even where the model is not, as in the trials of --micro-batch-size auto."""
    compiled = torch.compile(function, dynamic=dynamic)

    @never_compiled  # A stance cannot be set from within compiled code.
    def call(*arguments: Any, **keywords: Any) -> Any:
        with torch.compiler.set_stance("default"):
            return compiled(*arguments, **keywords)

    return call


def compile_block(block: nn.Module, options: Mapping[str, Any]) -> None:
    """Compile a block for training. Blocks of one class share a graph; checkpointing and FSDP's hooks stay outside."""
    plain = block.forward
    compiled = torch.compile(plain, **options)

    @functools.wraps(plain)
    def forward(*inputs: Any, **keywords: Any) -> Any:
        return compiled(*inputs, **keywords) if block.training else plain(*inputs, **keywords)

    block.forward = forward


def agrees_with_plain(name: str, fast: Results, plain: Results, tolerance: float) -> bool:
    """Try a fast path, and warn if it cannot be used. `tolerance` is a share of each plain result's norm."""
    expected = plain()
    try:
        errors = [_relative_error(found, wanted) for found, wanted in zip(fast(), expected, strict=True)]
    except Exception as error:  # Compilers and kernels have errors of their own.
        problem = f"failed ({type(error).__name__}: {' '.join(str(error).split())[:200]})"
    else:
        if all(error <= tolerance for error in errors):
            return True
        problem = f"differs from the plain computation by {torch.tensor(errors).max():.2g} of its size"
    log.warning("%s %s, so it is not used. The run is slower, and otherwise the same.", name, problem)
    return False


def _relative_error(found: Tensor, expected: Tensor) -> float:
    expected = expected.detach().double()
    return float((found.detach().double() - expected).norm() / expected.norm().clamp(min=1e-30))
