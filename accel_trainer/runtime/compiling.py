"""What is compiled, and what is not."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def never_compiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """As `torch.compiler.disable`, which takes two seconds to import the compiler even if nothing is compiled."""

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        compiler_is_loaded = "torch._dynamo" in sys.modules
        eager = torch.compiler.disable(function) if compiler_is_loaded else function
        return eager(*arguments, **keywords)

    return call
